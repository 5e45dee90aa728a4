"""Do the two models compute the same in exact arithmetic, forward and backward?"""

import math
from dataclasses import dataclass, field, replace

from torch import Tensor

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.changed_weights import OtherWeights, blame_weights
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.exact import (
    backward,
    far_off,
    faults,
    gradient_flow,
    notes,
    one_cause,
    plain_outputs,
    real_run,
    shortcut,
    sparse_state,
    stale_copies,
    totals,
    writes,
)
from gradproof._compare.exact.compared_subject import compared
from gradproof._compare.exact.expected import Expected
from gradproof._compare.exact.forward import ForwardResult, ForwardSearch
from gradproof._compare.exact.gradient_flow import Flow, GradInput
from gradproof._compare.exact.leaf_gradients import LeafGradients
from gradproof._compare.exact.outgoing import Outgoing
from gradproof._compare.exact.plain_outputs import PlainOutput
from gradproof._compare.exact.shadows import Shadows, ShadowValues, keep
from gradproof._compare.exact.writes import Judged, Write
from gradproof._compare.roles import CANDIDATE, Both
from gradproof._compare.weight_changes import CONVENTIONS, WeightChange
from gradproof._numerics import measures
from gradproof._numerics.masks import relative_error
from gradproof._numerics.tolerances import EXACT
from gradproof._numerics.tolerances.comparison import OTHER_FORMULA, VISIBLE
from gradproof._overrides import announce
from gradproof._report import ReportBuilder
from gradproof._run import scratch
from gradproof._shadow.calls import mark_of
from gradproof._shadow.tape import Mark


@dataclass(frozen=True)
class Gradients:
    """What was measured of the backward. Gradients that are zero in both models are left out, as they tell nothing.

    Attributes:
        totals: By name, the error of the whole gradient of each weight and input.
        sites: The error of what each pair sends back.
        limits: How far that may be off, if a search has judged it. It is infinite if another difference hides it.
        bypassed: Pairs whose gradient is wrong, and which the gradient of a later difference may have reached.
    """

    totals: dict[str, float]
    sites: dict[CallPair, float]
    limits: dict[CallPair, float] = field(default_factory=dict)
    bypassed: list[CallPair] = field(default_factory=list)


@dataclass(frozen=True)
class FormulaResult:
    """The outcome of the comparison in the shadow.

    Attributes:
        found: The differences between the two formulas.
        in_real_run: Those between the candidate's real run and its own formula.
        flow: The gradients that could be judged.
        far_off: The real outputs that are far off for all that, by how much.
        zeros: The outputs of sites that are zero in both models.
        proof: Set if the shortcut has settled it, so that only some sites ran in the shadow.
    """

    found: list[Discrepancy]
    in_real_run: list[Discrepancy]
    forward: ForwardResult
    flow: Flow
    gradients: Gradients
    writes: list[Judged]
    plain: list[PlainOutput]
    far_off: dict[str, float]
    zeros: set[TensorPair]
    proof: shortcut.Proof | None = None


def compare(shadows: Shadows, has_backward: bool, builder: ReportBuilder) -> FormulaResult:
    """Find each difference between the two formulas, and between the candidate's and its real run."""
    plain, written = plain_outputs.compare(shadows, builder), writes.find(shadows, builder)
    in_real_run = real_run.check(shadows, builder)
    result = None if any(each.differs for each in plain) else _by_shortcut(shadows, has_backward, plain, written)
    if result is None:
        result = _by_search(shadows, has_backward, plain, written, builder)
    return replace(result, in_real_run=in_real_run)


def _by_shortcut(
    shadows: Shadows, has_backward: bool, plain: list[PlainOutput], written: list[Write]
) -> FormulaResult | None:
    """For large models that differ in little. None unless that is enough to show that they agree."""
    if not shadows.is_large or any(each.tensor is None for each in written):
        return None
    announce("running the sites that differ in the float64 shadow")
    tensors = _all_tensors(shadows)
    flow = _flow(shadows, tensors) if has_backward else {}
    results = [*tensors, *(each.tensor for each in written if each.tensor is not None)]
    proof = shortcut.prove(shadows, results, flow)
    if proof is None or _is_really_far_off(shadows, plain):
        return None
    forward = ForwardResult.of_agreement(results, usable={tensor for pair in proof.pairs for tensor in pair.tensors})
    judged = _judge_writes(shadows, written, forward, {})
    if any(each.error > each.limit for each in judged):
        return None
    return FormulaResult(
        found=[],
        in_real_run=[],
        forward=forward,
        flow={pair: flow[pair] for pair in proof.pairs if pair in flow},
        gradients=_agreeing_gradients(shadows, flow) if has_backward else Gradients({}, {}),
        writes=judged,
        plain=plain,
        far_off={},
        zeros={tensor for tensor in tensors if tensor.reference.value.is_float and _is_really_zero(tensor)},
        proof=proof,
    )


def _is_really_far_off(shadows: Shadows, plain: list[PlainOutput]) -> bool:
    """With no shadow of the outputs, the reference's real ones stand in."""
    real = {mark_of(each.candidate): each.reference.value.tensor() for each in shadows.root.outputs}
    return bool(far_off.outputs(shadows, real, plain, formulas_agree=True))


def _judge_writes(
    shadows: Shadows, written: list[Write], forward: ForwardResult, expected: ShadowValues
) -> list[Judged]:
    sparse = shadows.models.map(lambda model: compared(model.subject).sparse)
    dense = [writes.judge(shadows, each, forward, expected) for each in written]
    return [*dense, *sparse_state.judge_writes(shadows, sparse, forward)]


def _agreeing_gradients(shadows: Shadows, flow: Flow) -> Gradients:
    """With no shadow to ask, the real run tells which of them are zero."""
    weights = [each.candidate for each in shadows.weights.pairs if totals.are_trained(each)]
    reached = [
        pair
        for pair, site in flow.items()
        if any(each.weights is None and each.reference for each in site.inputs)
        and any(each.reference.norm for each in site.outputs)
    ]
    return Gradients({each.name: 0.0 for each in weights if each.gets_gradient}, dict.fromkeys(reached, 0.0))


def _is_really_zero(tensor: TensorPair) -> bool:
    kept = mark_of(tensor.reference).kept
    return kept is not None and kept.is_zero()


def _by_search(
    shadows: Shadows, has_backward: bool, plain: list[PlainOutput], written: list[Write], builder: ReportBuilder
) -> FormulaResult:
    """The reference's values at every boundary are held until this returns."""
    announce("running both in the float64 shadow")
    scratch.park_gradients()
    by_both = {each.tensor: each for each in written if each.tensor is not None}
    rerouted: set[Mark] = set()
    tensors = _all_tensors(shadows)
    reference = Expected.of(shadows, [*tensors, *by_both], _flow(shadows, tensors), rerouted)
    expected = reference.values
    search = ForwardSearch(
        shadows, expected, rerouted, list(by_both), lambda each: writes.writers(shadows, by_both[each])
    )
    outputs, gradients = _first_pass(shadows, search, reference, has_backward)
    builder.notes += notes.of_cast_output(shadows, expected)

    announce("looking for the cause")
    gradients_differ = bool(totals.differing(gradients.totals))
    forward = search.finish(_suspects(shadows, search, written, plain, gradients_differ))
    found = [faults.of_forward(shadows, fault, expected) for fault in forward.faults]
    sparse = shadows.models.map(lambda model: compared(model.subject).sparse)
    found = [sparse_state.with_other_values(shadows, sparse, each) for each in found]
    found += _unused_differences(shadows, forward)
    result = FormulaResult(
        found=found,
        in_real_run=[],
        forward=forward,
        flow=_flow(shadows, forward.usable) if has_backward else {},
        gradients=gradients,
        writes=_judge_writes(shadows, written, forward, expected),
        plain=plain,
        far_off=far_off.outputs(shadows, outputs, plain, formulas_agree=not forward.faults),
        zeros=_zero_outputs(shadows, expected),
    )
    if gradients_differ:
        result = _with_backward(shadows, reference, result, builder)
    found = _with_stale_copies(shadows, result) if has_backward else result.found
    return replace(result, found=found + _beyond_tensors(shadows, result, expected))


def _with_stale_copies(shadows: Shadows, result: FormulaResult) -> list[Discrepancy]:
    """They take the place of what says only that the same weights' gradients differ."""
    stale = stale_copies.find(shadows, result.forward)
    names = {name for each in stale for name in each.names}
    return [each for each in result.found if not (each.names and names.issuperset(each.names))] + stale


def _flow(shadows: Shadows, usable: set[TensorPair]) -> Flow:
    weights = {pair: site.pairs for pair, site in shadows.weights.sites.items()}
    return gradient_flow.flow(shadows.root, shadows.graphs, usable, weights, shadows.folds)


def _all_tensors(shadows: Shadows) -> set[TensorPair]:
    return {tensor for pair in shadows.root.walk() for tensor in pair.tensors}


def _first_pass(
    shadows: Shadows, search: ForwardSearch, expected: Expected, has_backward: bool
) -> tuple[ShadowValues, Gradients]:
    """Replay the whole candidate as it is. Returns its outputs, and how far gradients are off."""
    watch, sites = search.listeners(), dict[CallPair, float]()

    def measure(pair: CallPair, _: GradInput, sums: Both[Tensor] | None, __: Tensor | None) -> None:
        if sums is not None and not (_is_zero(sums.reference) and _is_zero(sums.candidate)):
            sites[pair] = max(sites.get(pair, 0.0), relative_error(sums.candidate, sums.reference))

    outgoing = Outgoing(expected, measure)
    for pair, site in _flow(shadows, _all_tensors(shadows)).items():
        outgoing.add(pair, [each for each in site.inputs if each.weights is None], watch)
    leaves = LeafGradients.listening(shadows, CANDIDATE, watch)
    ends = [output.value for output in shadows.models.candidate.recording.outputs]
    outputs = keep([*ends, *(mark_of(tensor.candidate) for tensor in shadows.root.outputs)], watch)
    shadows.replay(CANDIDATE, watch, backward=True)
    outgoing.finish()
    if not has_backward:
        return outputs, Gradients({}, {})
    output_size = max((measures.rms(outputs[mark]) for mark in ends), default=0.0)
    return outputs, Gradients(totals.measure(shadows, Both(expected.leaves, leaves), output_size), sites)


def _is_zero(tensor: Tensor) -> bool:
    """One element settles it for nearly every tensor."""
    return not tensor[(0,) * tensor.ndim].item() and not tensor.any()


def _zero_outputs(shadows: Shadows, expected: ShadowValues) -> set[TensorPair]:
    outputs = [tensor for pair in shadows.root.walk() for tensor in pair.outputs if tensor.reference.value.is_float]
    return {tensor for tensor in outputs if _is_zero(expected[mark_of(tensor.reference)])}


def _suspects(
    shadows: Shadows, search: ForwardSearch, written: list[Write], plain: list[PlainOutput], gradients_differ: bool
) -> dict[CallPair, float]:
    """The pairs to look into even if their outputs agree, each with the error that it may be to blame for."""
    root = shadows.root
    # A backward is judged only between tensors that agree, so those that differ at padded positions are corrected.
    found = search.around_partly_right() if gradients_differ else {}
    for write in written:
        if write.tensor is not None and (error := search.error(write.tensor)) > VISIBLE:
            around = [outer for pair in writes.writers(shadows, write) for outer in pair.lineage()]
            found |= {pair: max(found.get(pair, 0.0), error) for pair in around}
    has_floats = any(tensor.candidate.value.is_float for tensor in root.outputs)
    if errors := [
        each.error if each.differs else 0.0 for each in plain if each.differs or (each.limit and not has_floats)
    ]:
        found[root] = max(found.get(root, 0.0), *errors)
    return found


def _beyond_tensors(shadows: Shadows, result: FormulaResult, expected: ShadowValues) -> list[Discrepancy]:
    """The writes and the plain outputs that differ, unless a fault of some site's outputs explains that."""
    forward = result.forward
    faulty = {fault.pair for fault in forward.faults}
    by_site: dict[CallPair, list[Judged]] = {}
    for each in result.writes:
        if each.error > each.limit and each.site not in faulty and each.write.tensor not in forward.inherited:
            by_site.setdefault(each.site, []).append(each)
    found = [writes.blame(shadows, wrong, forward, expected) for wrong in by_site.values()]
    if not faulty and (wrong := [each for each in result.plain if each.differs]):
        found.append(plain_outputs.blame(shadows, wrong))
    return found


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
    shadows: Shadows, expected: Expected, result: FormulaResult, builder: ReportBuilder
) -> FormulaResult:
    """Some whole gradients differ. Add whatever the forward's differences do not explain."""
    forward = result.forward
    explained = {each.pair for each in result.found if each.pair is not None}
    explained |= {pair for pair, allowed in forward.excused.items() if allowed == math.inf}
    explained |= {shadows.root for each in result.plain if each.differs and not forward.faults}
    rounded = {pair for pair, allowed in forward.excused.items() if allowed > OTHER_FORMULA}
    repeated = backward.recomputed_after(explained | rounded | set(forward.conventions))
    if repeated:
        builder.note(
            f"Checkpointing repeats a differing site, so the backward of {len(repeated)} sites was not judged."
        )
    located = backward.search(shadows, expected, forward, result.flow, explained | repeated)
    found = one_cause.with_create_graph_joined(shadows, [faults.of_backward(shadows, each) for each in located.faults])
    corrected = totals.measure(shadows, Both(expected.leaves, located.totals))
    unexplained = totals.differing(result.gradients.totals)
    if found or explained or forward.conventions or forward.excused or located.errors:
        unexplained = totals.beyond_their_parts(shadows, corrected, located)
    found += totals.blame_weights_themselves(shadows, unexplained)
    unjudged = repeated.union(located.unjudged)
    sites = {pair: 0.0 if pair in result.flow else error for pair, error in result.gradients.sites.items()}
    return replace(
        result,
        found=result.found + found,
        flow={pair: site for pair, site in result.flow.items() if pair not in unjudged},
        gradients=Gradients(corrected, sites | located.errors, located.limits, located.unjudged),
    )
