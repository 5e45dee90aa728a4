"""Do the two models compute the same in exact arithmetic, forward and backward?"""

from dataclasses import dataclass, replace

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.changed_weights import OtherWeights, blame_weights
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.exact import backward, faults, gradient_flow, notes, real_run, totals
from gradproof._compare.exact.forward import ForwardResult, ForwardSearch
from gradproof._compare.exact.gradient_flow import Flow
from gradproof._compare.exact.shadows import Shadows, ShadowValues, keep, new_watch, watch_routing
from gradproof._compare.roles import CANDIDATE, REFERENCE, Both
from gradproof._compare.weight_changes import CONVENTIONS, WeightChange
from gradproof._numerics.tolerances import EXACT
from gradproof._numerics.tolerances.comparison import OTHER_FORMULA
from gradproof._overrides import announce
from gradproof._report import ReportBuilder
from gradproof._shadow.calls import mark_of
from gradproof._shadow.tape import Mark


@dataclass(frozen=True)
class FormulaResult:
    """The outcome of the comparison in the shadow.

    Attributes:
        found: The differences between the two formulas.
        in_real_run: Those between the candidate's real run and its own formula.
        flow: The gradients that could be judged.
    """

    found: list[Discrepancy]
    in_real_run: list[Discrepancy]
    forward: ForwardResult
    flow: Flow


def compare(shadows: Shadows, builder: ReportBuilder) -> FormulaResult:
    """The reference's values at every boundary are held in memory until this returns."""
    announce("running both in the float64 shadow")
    rerouted: set[Mark] = set()
    expected = _replay_reference(shadows, rerouted)
    search = ForwardSearch(shadows, expected, rerouted)
    gradient_errors, in_real_run = _first_pass(shadows, search, expected, builder)

    announce("looking for the cause")
    forward = search.finish()
    found = [faults.of_forward(shadows, fault, expected) for fault in forward.faults]
    found += _unused_differences(shadows, forward)
    result = FormulaResult(found, in_real_run, forward, _flow(shadows, forward.usable))
    return _with_backward(shadows, expected, result, gradient_errors, builder) if gradient_errors else result


def _flow(shadows: Shadows, usable: set[TensorPair]) -> Flow:
    weights = {pair: site.pairs for pair, site in shadows.weights.sites.items()}
    return gradient_flow.flow(shadows.root, shadows.graphs, usable, weights)


def _replay_reference(shadows: Shadows, rerouted: set[Mark]) -> ShadowValues:
    tensors = {tensor for pair in shadows.root.walk() for tensor in pair.tensors}
    marks = [mark_of(tensor.reference) for tensor in tensors] + shadows.models.reference.ends
    watch = new_watch()
    watch_routing(shadows.models.reference.tape, rerouted, watch)
    expected = keep(marks + gradient_flow.reference_marks(_flow(shadows, tensors)), watch)
    shadows.replay(REFERENCE, watch, backward=True)
    return expected


def _first_pass(
    shadows: Shadows, search: ForwardSearch, expected: ShadowValues, builder: ReportBuilder
) -> tuple[dict[str, float], list[Discrepancy]]:
    """Replay the whole candidate as it is. Returns the gradients that differ, and the faults of its real run."""
    watch = search.listeners()
    exact = keep(shadows.models.candidate.ends, watch)
    shadows.replay(CANDIDATE, watch, backward=True)
    gradient_errors = totals.differing(shadows, Both(expected, exact))
    announce("running the candidate as it is")
    in_real_run = real_run.check(shadows, exact, builder)
    for note in notes.of_cast_output(shadows, expected):
        builder.note(note)
    return gradient_errors, in_real_run


def _unused_differences(shadows: Shadows, forward: ForwardResult) -> list[Discrepancy]:
    """Parameters that differ where these inputs do not look, such as other rows of an embedding."""
    faulty = {fault.pair for fault in forward.faults}
    found = [
        blame_weights(shadows.alignment, site.changed, pair)
        for pair, site in shadows.weights.sites.items()
        if any(not each.candidate.buffer for each in site.changed)
        and pair not in faulty
        and _is_same_layer(shadows, pair, forward)
    ]
    return [each for each in found if not _is_convention(each)]


def _is_same_layer(shadows: Shadows, pair: CallPair, forward: ForwardResult) -> bool:
    agrees = all(forward.errors[tensor] <= EXACT for tensor in pair.tensors)
    return agrees and shadows.alignment.same_class(pair) and not pair.children


def _is_convention(found: Discrepancy) -> bool:
    change = found.cause.change if isinstance(found.cause, OtherWeights) else None
    return isinstance(change, WeightChange) and change.change in CONVENTIONS


def _with_backward(
    shadows: Shadows, expected: ShadowValues, result: FormulaResult, errors: dict[str, float], builder: ReportBuilder
) -> FormulaResult:
    """Some whole gradients differ by `errors`. Add whatever the forward's differences do not explain."""
    forward = result.forward
    explained = {each.pair for each in result.found if each.pair is not None} | forward.conventions
    explained |= {pair for pair, allowed in forward.excused.items() if allowed > OTHER_FORMULA}
    repeated = backward.recomputed_after(explained)
    if repeated:
        builder.note(
            f"Checkpointing repeats a differing site, so the backward of {len(repeated)} sites was not judged."
        )
    located = backward.search(shadows, expected, forward, result.flow, explained | repeated)
    for pair in located.unjudged:
        builder.note(
            f"The output of {pair.site} is changed in place before a difference, so its backward was not judged."
        )
    found = [faults.of_backward(shadows, fault) for fault in located.faults]
    if found or explained or forward.excused:
        errors = totals.beyond_their_parts(shadows, expected, located)
    found += totals.blame_weights_themselves(shadows, errors)
    unjudged = repeated.union(located.unjudged)
    flow = {pair: site for pair, site in result.flow.items() if pair not in unjudged}
    return replace(result, found=result.found + found, flow=flow)
