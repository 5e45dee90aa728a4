"""The whole gradient of each weight and input. It tells whether the backward needs a closer look at all."""

from collections.abc import Hashable
from dataclasses import dataclass

from gradproof._compare.alignment import CallPair
from gradproof._compare.discrepancy import Cause, Discrepancy
from gradproof._compare.exact import leaf_gradients
from gradproof._compare.exact.backward import BackwardResult
from gradproof._compare.exact.leaf_gradients import LeafGradients
from gradproof._compare.exact.models import TapedWeight
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.exact.weights import CheckedSite, CheckedWeights
from gradproof._compare.roles import CANDIDATE, REFERENCE, Both, Role
from gradproof._numerics import measures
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


def measure(shadows: Shadows, gradients: Both[LeafGradients], output_size: float = 0.0) -> dict[str, float]:
    """How far the gradient of each weight and input is off in the shadow. Those that are zero in both are left out."""
    sizes = gradients.candidate.sizes
    least_rms = EXACT_CANCELLED_SHARE * max([output_size, *sizes.values()])
    zero = ZERO_GRADIENT_SHARE * max(sizes.values(), default=0.0)

    def is_zero(weight: TapedWeight) -> bool:
        mark = leaf_gradients.mark_of_gradient(shadows, CANDIDATE, weight)
        return mark is None or sizes[mark] <= zero

    def of_pair(each: CheckedWeights) -> float:
        return leaf_gradients.error_between(gradients.map(lambda side: side.of_pairs.get(each)), least_rms)

    errors = {each.candidate.name: of_pair(each) for each in shadows.weights.pairs if are_trained(each)}
    for site in _regrouped_and_trained(shadows):
        moments = Both(*([gradients[role].moments.get(each, (0.0, 0.0)) for each in site.spare[role]] for role in Role))
        errors |= dict.fromkeys((weight.name for weight in site.spare.candidate), _of_regrouped(moments, least_rms))
    zeros = {weight.name for weight in shadows.models.candidate.tensors if is_zero(weight)}
    return {name: error for name, error in errors.items() if error > EXACT or name not in zeros}


def differing(errors: dict[str, float]) -> dict[str, float]:
    """Those of the measured errors that the shadow's rounding does not explain."""
    return {name: error for name, error in errors.items() if error > EXACT}


def _of_regrouped(moments: Both[list[tuple[float, float]]], least_rms: float) -> float:
    """Their elements lie in another order, so only sums over all of them can be compared.

    The norm shows a wrong scale. The sum of cubes keeps the signs.
    """
    norms = moments.map(lambda side: measures.total(norm for norm, _ in side))
    cubes = moments.map(lambda side: sum(cubes for _, cubes in side))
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


def are_trained(each: CheckedWeights) -> bool:
    """Whether two weights are equal and both trainable, so that their gradients can be compared."""
    return each.reference.trainable and each.candidate.trainable and each.layout is not None


def _regrouped_and_trained(shadows: Shadows) -> list[CheckedSite]:
    sites = [site for site in shadows.weights.sites.values() if site.regrouped]
    return [site for site in sites if all(weight.trainable for side in site.spare for weight in side)]


def _first_reader(shadows: Shadows, name: str) -> CallPair:
    for pair, site in shadows.weights.sites.items():
        if any(weight.name == name for weight in [*site.spare.candidate, *(each.candidate for each in site.pairs)]):
            return pair
    return shadows.root
