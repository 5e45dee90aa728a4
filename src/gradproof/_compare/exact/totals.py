"""The whole gradient of each weight and input. It tells whether the backward needs a closer look at all."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from gradproof._compare.alignment import CallPair
from gradproof._compare.discrepancy import Cause, Discrepancy
from gradproof._compare.exact import gradient_flow
from gradproof._compare.exact.backward import BackwardResult
from gradproof._compare.exact.models import TapedWeight
from gradproof._compare.exact.shadows import Shadows, ShadowValues
from gradproof._compare.exact.weights import CheckedSite, CheckedWeights
from gradproof._compare.roles import CANDIDATE, REFERENCE, Both, Role
from gradproof._numerics import measures
from gradproof._numerics.masks import relative_error
from gradproof._numerics.tolerances import EXACT
from gradproof._numerics.tolerances.comparison import EXACT_CANCELLED_SHARE, ZERO_GRADIENT_SHARE, whole_gradient_limit
from gradproof._report import Kind

_NAMED_SHARE = 0.01
"""A weight is named if its error is at least this share of the worst one's."""


@dataclass(frozen=True)
class DiffersAtTheWeight(Cause):
    """Every site sends on the right gradient, so the difference lies in what happens at the weight itself."""

    kind = Kind.DIFFERENT_GRADIENT
    name: str
    regrouped: bool = False

    def describe(self) -> str:
        if self.regrouped:
            return (
                f"The regrouped weights of this site, such as {self.name}, get other gradients than the weights that "
                "they replace. Look for a detach, a hook or a custom backward on them."
            )
        return (
            f"Each use of {self.name} agrees, but its gradient differs. Look for a weight that is tied in only one of "
            "the models, for a hook on it, or at the backward that computes it."
        )

    def signature(self) -> Hashable:
        return self.name


def measure(shadows: Shadows, values: Both[ShadowValues]) -> dict[str, float]:
    """How far the gradient of each weight and input is off in the shadow. Those that are zero in both are left out."""
    ends = [leaf.gradient for leaf in shadows.models.candidate.recording.leaves if leaf.gradient is not None]
    sizes = {mark: measures.rms(value) for mark, value in values.candidate.items()}
    least_rms = EXACT_CANCELLED_SHARE * max(sizes.values(), default=0.0)
    zero = ZERO_GRADIENT_SHARE * max((sizes[mark] for mark in ends), default=0.0)

    def is_zero(weight: TapedWeight) -> bool:
        leaf = shadows.graphs.candidate.leaf(weight)
        return leaf is None or leaf.gradient is None or sizes[leaf.gradient] <= zero

    def gradient(weight: TapedWeight, role: Role) -> Tensor | None:
        leaf = shadows.graphs[role].leaf(weight)
        return None if leaf is None or leaf.gradient is None else values[role][leaf.gradient]

    def of_pair(each: CheckedWeights) -> float:
        gradients = Both(gradient(each.reference, REFERENCE), gradient(each.candidate, CANDIDATE))
        both = gradient_flow.comparable(gradients, each)
        return 0.0 if both is None else relative_error(both.candidate, both.reference, least_rms)

    errors = {each.candidate.name: of_pair(each) for each in shadows.weights.pairs if _are_trained(each)}
    for site in _regrouped_and_trained(shadows):
        gradients = Both(*([gradient(weight, role) for weight in site.spare[role]] for role in Role))
        errors |= dict.fromkeys((weight.name for weight in site.spare.candidate), _of_regrouped(gradients, least_rms))
    zeros = {weight.name for weight in shadows.models.candidate.tensors if is_zero(weight)}
    return {name: error for name, error in errors.items() if error > EXACT or name not in zeros}


def differing(errors: dict[str, float]) -> dict[str, float]:
    """Those of the measured errors that the shadow's rounding does not explain."""
    return {name: error for name, error in errors.items() if error > EXACT}


def _of_regrouped(gradients: Both[list[Tensor | None]], least_rms: float) -> float:
    """Their elements lie in another order, so only sums over all of them can be compared.

    The norm shows a wrong scale. The sum of cubes keeps the signs.
    """
    present = gradients.map(lambda side: [measures.real(each) for each in side if each is not None])
    norms = present.map(lambda side: measures.total(map(measures.norm, side)))
    cubes = present.map(lambda side: sum(float(each.pow(3).sum()) for each in side))
    size = max(norms.reference, least_rms) or 1.0
    return max(abs(norms.reference - norms.candidate) / size, abs(cubes.reference - cubes.candidate) / size**3)


def beyond_their_parts(shadows: Shadows, errors: dict[str, float], located: BackwardResult) -> dict[str, float]:
    """The weights whose gradients differ though every part of them agrees, which no site's difference explains."""

    def parts_agree(weight: TapedWeight, role: Role) -> bool:
        leaf = shadows.graphs[role].leaf(weight)
        return leaf is not None and located.agreed.issuperset(shadows.graphs[role].parts(leaf))

    sound = {
        each.candidate.name
        for each in shadows.weights.pairs
        if parts_agree(each.reference, REFERENCE) and parts_agree(each.candidate, CANDIDATE)
    }
    return {name: error for name, error in differing(errors).items() if name in sound}


def blame_weights_themselves(shadows: Shadows, errors: dict[str, float]) -> list[Discrepancy]:
    """For gradients that differ although no site is at fault."""
    nodes = [node for model in shadows.models for node in model.tape.nodes]
    worst = max(errors.values(), default=0.0)
    if any(node.opaque for node in nodes) or worst < whole_gradient_limit(any(node.custom for node in nodes)):
        return []
    names = tuple(name for name, error in errors.items() if error > _NAMED_SHARE * worst)
    site = _first_reader(shadows, names[0])
    regrouped = any(weight.name == names[0] for weight in shadows.weights.sites[site].spare.candidate)
    return [
        Discrepancy(
            DiffersAtTheWeight(names[0], regrouped), "backward", site, names, evidence={"gap": errors[names[0]]}
        )
    ]


def _are_trained(each: CheckedWeights) -> bool:
    return each.reference.trainable and each.candidate.trainable and each.layout is not None


def _regrouped_and_trained(shadows: Shadows) -> list[CheckedSite]:
    sites = [site for site in shadows.weights.sites.values() if site.regrouped]
    return [site for site in sites if all(weight.trainable for side in site.spare for weight in side)]


def _first_reader(shadows: Shadows, name: str) -> CallPair:
    for pair, site in shadows.weights.sites.items():
        if any(weight.name == name for weight in [*site.spare.candidate, *(each.candidate for each in site.pairs)]):
            return pair
    return shadows.root
