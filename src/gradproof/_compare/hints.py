"""Further sentences for a finding whose cause is only known to lie in a site's own code."""

from dataclasses import dataclass

from gradproof._compare import settings
from gradproof._compare.alignment import Layout, WeightPair, nearest_layout, possible_layouts
from gradproof._compare.changed_weights import stores_transposed
from gradproof._compare.discrepancy import Describable
from gradproof._compare.mismatch import Mismatch
from gradproof._compare.roles import CANDIDATE, Both, Role
from gradproof._compare.settings import OtherSetting as OtherSetting
from gradproof._numerics.tolerances.drift import OTHER_TENSOR
from gradproof._report.words import listing
from gradproof._run.model import CodeLine


@dataclass(frozen=True)
class OtherClass:
    """The modules are of different classes."""

    types: Both[str]

    def describe(self) -> str:
        """The sentence."""
        return f"The candidate's class is {self.types.candidate}, and the reference's {self.types.reference}."


@dataclass(frozen=True)
class UnmatchedModules:
    """The site's own code includes that of modules which only the candidate has."""

    sites: list[str]

    def describe(self) -> str:
        """The sentence."""
        return f"The fault may also lie in {listing(list(map(repr, self.sites)))}, with no match in the reference."


@dataclass(frozen=True)
class SpareWeights:
    """Some of one side's parameters have no counterpart."""

    role: Role
    names: list[str]

    def describe(self) -> str:
        """The sentence."""
        return f"The {self.role}'s {listing(self.names)} {'has' if len(self.names) == 1 else 'have'} no counterpart."


@dataclass(frozen=True)
class RegroupedWeights:
    """The candidate holds the reference's numbers in other tensors."""

    names: list[str]

    def describe(self) -> str:
        """The sentence."""
        return f"The values of {listing(self.names)} are right, so look at their order and at the code."


@dataclass(frozen=True)
class NotTransposed:
    """A square matrix equals the reference's as it is, in a class that stores its other matrices transposed."""

    name: str

    def describe(self) -> str:
        """The sentence."""
        return f"That class stores its other matrices transposed, but {self.name} is not: transpose it when loading."


@dataclass(frozen=True)
class UnrecordedWeights:
    """A trace could not store some of the site's weights."""

    names: list[str]

    def describe(self) -> str:
        """The sentence."""
        return f"The cause may also lie in {listing(self.names)}, which could not be recorded."


@dataclass(frozen=True)
class ReferenceStops:
    """Only the reference takes values out of the graph."""

    stop: CodeLine | None

    def describe(self) -> str:
        """The sentence."""
        if self.stop is None:
            return "Only the reference stops a gradient here, as detach, .data or no_grad do."
        return f"Only the reference has {self.stop.what}, at {self.stop.source or 'this site'}."


def for_site(mismatch: Mismatch) -> list[Describable]:
    """All that is known to differ between the two sides of a site whose forward differs."""
    if mismatch.tensor.gradient or mismatch.pair.outside:
        return []
    found: list[Describable] = [*settings.hints(mismatch.alignment, mismatch.pair)]
    types = mismatch.modules.map(lambda module: module.type)
    if all(types) and types.reference != types.candidate:
        found += [OtherClass(types), *_about_square_matrices(mismatch)]
    found += _about_unmatched_modules(mismatch)
    return found + _about_spare_weights(mismatch) + _about_unrecorded_weights(mismatch)


def _about_unmatched_modules(mismatch: Mismatch) -> list[Describable]:
    sites = [call.site for call in mismatch.pair.own[CANDIDATE] if call is not mismatch.pair.candidate]
    return [UnmatchedModules(sites)] if sites else []


def _about_square_matrices(mismatch: Mismatch) -> list[Describable]:
    """Loading does not notice that a square matrix needs a transpose, since its shape fits either way."""
    alignment, site = mismatch.alignment, mismatch.pair
    if mismatch.error <= OTHER_TENSOR or not stores_transposed(alignment, site):
        return []
    return [NotTransposed(each.name) for each in alignment.site_weights[site].pairs if _is_square_as_it_is(each)]


def _is_square_as_it_is(weight: WeightPair) -> bool:
    layouts = possible_layouts(*(value.shape for value in weight.values))
    nearest = nearest_layout(*weight.values)
    return Layout.TRANSPOSED in layouts and nearest is not None and nearest[0] is Layout.SAME


def _about_spare_weights(mismatch: Mismatch) -> list[Describable]:
    names = mismatch.spare_weights.map(lambda weights: [weight.name for weight in weights if not weight.buffer])
    if mismatch.regrouped:
        return [RegroupedWeights(names.candidate)] if names.candidate else []
    return [SpareWeights(role, names[role]) for role in Role if names[role]]


def _about_unrecorded_weights(mismatch: Mismatch) -> list[Describable]:
    paths = {call.path for call in mismatch.pair.own[CANDIDATE]}
    names = [name for name in mismatch.alignment.runs.candidate.unrecorded if name.rpartition(".")[0] in paths]
    return [UnrecordedWeights(names)] if names else []
