"""Faults that show at several sites in other ways, and are one finding: a wrong fold, a missing `create_graph`."""

from dataclasses import dataclass, replace

from gradproof._compare.alignment import CallPair
from gradproof._compare.changed_weights import OtherWeights
from gradproof._compare.diagnosis import StoppedGradient, WrongBackward
from gradproof._compare.discrepancy import Cause, Discrepancy
from gradproof._compare.exact import folds
from gradproof._compare.exact.faults import OtherFormula
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.roles import CANDIDATE
from gradproof._compare.weight_changes import Change
from gradproof._numerics.masks import relative_error
from gradproof._report import Kind
from gradproof._report.words import amount, listing
from gradproof._run.model import Call

_CREATE_GRAPH = "create_graph"


@dataclass(frozen=True)
class WrongFold(Cause):
    """A norm is gone and the layer before it has other `weights`, which do not make up for it.

    Attributes:
        error: How far the folded layer's real output is from that of the reference's norm.
    """

    kind = Kind.DIFFERENT_WEIGHTS
    norm: str
    weights: tuple[str, ...]
    error: float

    def describe(self) -> str:
        return (
            f"The reference's {self.norm} seems to be folded into this layer, but the result is {amount(self.error)} "
            f"from what the two compute together. Check {listing(list(self.weights))}: with s = gamma / "
            "sqrt(running_var + eps), the fold's weight is s * weight and its bias s * (bias - running_mean) + beta."
        )


@dataclass(frozen=True)
class NoCreateGraph(Cause):
    """Only the candidate's forward takes a gradient that has no graph."""

    kind = Kind.CUT_GRADIENT

    def describe(self) -> str:
        return (
            "This line takes a gradient without create_graph=True, and the reference with it. So nothing learns from "
            "what is computed from that gradient, such as a penalty. Pass create_graph=True."
        )


def with_folds_joined(shadows: Shadows, found: list[Discrepancy]) -> list[Discrepancy]:
    """Both halves of a wrong fold differ. The layer stands for them, since the norm that is gone has nothing to fix."""
    by_pair = {each.pair: each for each in found if each.pair is not None and each.phase == "forward"}
    for first, second in folds.likely(shadows, list(by_pair)).items():
        layer, gone, norm = by_pair[first], by_pair[second], _lost_batch_norm(shadows, first, second)
        if norm is None or not (isinstance(layer.cause, OtherWeights) and isinstance(gone.cause, OtherFormula)):
            continue
        joined = layer
        if not _was_never_loaded(shadows, first, layer.cause):
            cause = WrongFold(norm.path, layer.names, _error_of_fold(first.candidate, norm))
            evidence = {"tensor": layer.names[0], "gap": gone.error, "error": cause.error, "folded": norm.site}
            joined = replace(layer, cause=cause, hints=(), evidence=evidence)
        found = [joined if each is layer else each for each in found if each is not gone]
    return found


def _error_of_fold(layer: Call, norm: Call) -> float:
    """Each half alone is far off even in a right fold, so only this says how much it matters."""
    got, expected = (next(iter(call.outputs.values())).value.tensor() for call in (layer, norm))
    return relative_error(got.reshape(expected.shape) if got.numel() == expected.numel() else got, expected)


def _was_never_loaded(shadows: Shadows, layer: CallPair, cause: OtherWeights) -> bool:
    """Only a matrix tells, since even a rightly folded bias is unrelated to the reference's."""
    matrices = {each.name for each in shadows.weights.sites[layer].changed if len(each.candidate.value.shape) > 1}
    return cause.name in matrices and cause.signature() == Change.UNRELATED.label


def _lost_batch_norm(shadows: Shadows, first: CallPair, second: CallPair) -> Call | None:
    """A norm with running statistics that only the reference has in `second`, and calls after `first`."""
    spare = shadows.weights.sites[second].spare
    owners = {weight.name.removesuffix(".running_var") for weight in spare.reference if weight.buffer}
    calls = list(shadows.root.reference.walk())
    after = calls[calls.index(first.reference) + len(list(first.reference.walk())) :]
    following = next((call for call in after if not call.children), None)
    return following if following is not None and following.path in owners and not spare.candidate else None


def with_create_graph_joined(shadows: Shadows, found: list[Discrepancy]) -> list[Discrepancy]:
    """A gradient without a graph changes that of every site which it was taken through."""
    ours, theirs = (
        [cut for cut in model.tape.cuts if cut.how == _CREATE_GRAPH and cut.reads] for model in shadows.models
    )
    effects = [each for each in found if _may_follow_from_it(shadows, each)]
    if ours or not theirs or not effects:
        return found
    place, pairs = theirs[0].place, {pair.site: pair for pair in shadows.root.walk()}
    joined = replace(
        effects[0],
        cause=NoCreateGraph(),
        pair=next((pairs[site] for site in reversed(place.stack) if site in pairs), shadows.root),
        names=tuple(dict.fromkeys(name for each in effects for name in each.names)),
        source=None if place.line is None else str(place.line),
        hints=(),
    )
    return [*(each for each in found if not _may_follow_from_it(shadows, each)), joined]


def _may_follow_from_it(shadows: Shadows, found: Discrepancy) -> bool:
    """Another cut or a custom backward may be a fault of its own."""
    if isinstance(found.cause, StoppedGradient):
        return found.cause.how == _CREATE_GRAPH
    is_custom = found.pair is not None and any(node.custom for node in shadows.own_nodes(found.pair, CANDIDATE))
    return isinstance(found.cause, WrongBackward) and not is_custom
