"""One pair of models may take several searches: from written arguments, behind zeros, without padding, in float32.

Each is made only if the one before calls for it, so most comparisons need a single search.
"""

from dataclasses import replace

from torch import Tensor

from gradproof._compare.exact import constant_inputs, inputs, padding, search, widening
from gradproof._compare.exact.inputs import Task
from gradproof._compare.exact.search import Comparison, Request
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.exact.zero_weights import Replacement
from gradproof._compare.roles import REFERENCE
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.coverage import Coverage, Item, Part, Status
from gradproof._report.words import listing
from gradproof._run import tree, user_code
from gradproof._run.guard import Guard

_OF_GRADIENTS = (Kind.DIFFERENT_GRADIENT, Kind.CUT_GRADIENT)


def compare(task: Task, request: Request, guard: Guard) -> ReportBuilder:
    """All that there is to say about one pair of models, or of parts."""
    trained = frozenset(place for place, tensor in enumerate(_tensors(task)) if tensor.requires_grad)
    request = request._replace(trained=trained)
    first = _without_padding(task, request, guard)
    builder = _also_behind_zeros(task, request, first, guard)
    if first.graph_writes and task.loss is None and not builder.findings:
        _add_backward_from_writes(task._replace(returned_writes=first.graph_writes), request, guard, builder)
    is_quiet = not (builder.findings or builder.accepted)
    if task.loss is not None and first.could_backward and is_quiet and not builder.coverage.verified(phase="backward"):
        builder.doubt("loss= gives no gradient, so there is no backward to compare. Use another loss.")
    return builder


def _add_backward_from_writes(task: Task, request: Request, guard: Guard, builder: ReportBuilder) -> None:
    """What a model writes into an argument has a backward of its own, which no output may lead to."""
    guard.reset()
    second = _also_behind_zeros(task, request, _without_padding(task, request, guard), guard)
    if not builder.coverage.verified(phase="backward"):  # its notes say that there was no backward
        builder.notes = second.notes
    builder.findings += second.findings
    builder.doubts += [doubt for doubt in second.doubts if doubt not in builder.doubts]
    gradients = {item: entry for item, entry in second.coverage.entries.items() if item.phase == "backward"}
    builder.coverage.absorb(Coverage(gradients))


def _also_behind_zeros(task: Task, request: Request, first: Comparison, guard: Guard) -> ReportBuilder:
    if first.zeros is None:
        return first.builder
    second = _behind_zeros(task, request, first.zeros, guard)
    if second is not None:
        return _merged(first.builder, second, first.zeros.names)
    first.builder.coverage.miss(
        [Item(Part.WEIGHT, name, "forward") for name in first.zeros.names],
        "It is zero, which hides what lies before it, and the reference does not work with random values there. Give "
        "both models other values there yourself.",
    )
    return first.builder


def _tensors(task: Task) -> list[Tensor]:
    return [tensor for _, tensor in tree.tensors(task.inputs)]


def _behind_zeros(task: Task, request: Request, zeros: Replacement, guard: Guard) -> ReportBuilder | None:
    """Compare with random values in the place of zeros. None if the reference cannot take those."""
    given = _tensors(task)
    values = {id(given[place]): each.to(given[place]).requires_grad_() for place, each in zeros.arguments.items()}
    task = task._replace(inputs=tree.replace(task.inputs, lambda tensor: values.get(id(tensor), tensor)))
    try:
        with guard.starting_from(zeros.weights):
            result = _without_padding(task, request, guard)
    except user_code.SubjectError:
        return None
    return None if result.non_finite is REFERENCE else result.builder


def _merged(first: ReportBuilder, second: ReportBuilder, zeros: list[str]) -> ReportBuilder:
    """A hidden fault shows at first only in the zero weight's own gradient, so the second search knows better where."""
    at_first = {(each.kind, each.site): each for each in first.findings}
    findings = [at_first.get((each.kind, each.site)) or _once_trained(each, zeros) for each in second.findings]
    named = {each.site for each in findings}
    is_explained = bool(second.findings or second.accepted)
    findings += [
        each for each in first.findings if each.site not in named and not (is_explained and each.kind in _OF_GRADIENTS)
    ]
    second.findings = findings
    second.coverage.absorb(_only(first.coverage, Status.NOT_CHECKED))
    second.doubts += [doubt for doubt in first.doubts if doubt not in second.doubts]
    second.note(
        f"Zero weights hide what lies before them, so these were also compared with random values: {listing(zeros)}."
    )
    return second


def _once_trained(finding: Finding, zeros: list[str]) -> Finding:
    which = f"{zeros[0]} is" if len(zeros) == 1 else f"weights such as {zeros[0]} are"
    return replace(finding, message=f"{finding.message} This shows once {which} no longer zero.")


def _only(coverage: Coverage, status: Status) -> Coverage:
    return Coverage({item: coverage.entries[item] for item in coverage.having(status)})


def _without_padding(task: Task, request: Request, guard: Guard) -> Comparison:
    """If a site differs in only some elements, those may be padding. Then compare again without it."""
    result = first = _with_steady_routing(task, request, guard)
    may_be_padding = first.builder.findings and first.partly_right
    if may_be_padding and (positions := padding.real_positions(task.functions.reference, *task.inputs)) is not None:
        guard.reset()
        result = _with_steady_routing(task._replace(real_positions=positions), request, guard)
        result.builder.note("The outputs were compared only at the positions that the mask does not mark as padding.")
        if excused := _sites_at_fault(first) - _sites_at_fault(result):
            result = _unless_wrong_unpadded(task, request, guard, result, excused)
    if first.first_call is not None:
        result.builder.findings.insert(0, first.first_call)
    return result


def _unless_wrong_unpadded(
    task: Task, request: Request, guard: Guard, padded: Comparison, excused: set[str | None]
) -> Comparison:
    """A dim of classes, or of another sequence, may be as long as the mask. What differs there needs no padding."""
    guard.reset()
    try:
        unpadded = task._replace(inputs=padding.removed(task.functions.reference, *task.inputs))
        result = _with_steady_routing(unpadded, request, guard)
    except user_code.SubjectError:
        return padded
    named = _sites_at_fault(result)
    if excused.isdisjoint(named):
        return padded
    result.builder.findings += [each for each in padded.builder.findings if each.site not in named]
    result.builder.note("The models also differ when the mask marks nothing as padding. The figures are from that run.")
    return result


def _sites_at_fault(result: Comparison) -> set[str | None]:
    forward = [each for each in result.builder.findings if each.phase == "forward"]
    return {site for each in forward for site in each.evidence.get("sites", [each.site])}


def _with_steady_routing(task: Task, request: Request, guard: Guard) -> Comparison:
    task, result = _with_bearable_inputs(task, request, guard)
    if result.rerouted is not None:
        _compare_in_float32(task, result.rerouted, request, result.builder)
    return result._replace(rerouted=None)


def _with_bearable_inputs(task: Task, request: Request, guard: Guard) -> tuple[Task, Comparison]:
    """A loss need not be differentiable in its target. If a gradient that we added does harm, compare without it."""
    try:
        result = search.run(inputs.subjects(task, guard), request)
    except user_code.SubjectError:
        if not (harms := constant_inputs.find(task, guard)):
            raise
    else:
        if not _has_no_slope(result) or not (harms := constant_inputs.find(task, guard)):
            return task, result
    task = task._replace(constants=frozenset(harms))
    result = search.run(inputs.subjects(task, guard), request)
    for name, harm in harms.items():
        result.builder.note(constant_inputs.note(name, harm))
    return task, result


def _has_no_slope(result: Comparison) -> bool:
    kinds = {finding.kind for finding in result.builder.findings}
    return result.non_finite is REFERENCE and Kind.NON_FINITE_GRADIENT in kinds


def _compare_in_float32(task: Task, shadows: Shadows, request: Request, first: ReportBuilder) -> None:
    """Rounding changed the routing, so compare the formulas again. Of the `first` try only the precision counts."""
    candidate = shadows.models.candidate.subject
    second: Comparison | None
    try:
        with widening.widened(shadows), Guard(task.seed) as guard:
            again = task._replace(inputs=(candidate.args, candidate.kwargs))
            second = search.run(inputs.subjects(again, guard), request)
    except user_code.SubjectError:
        second = None
    if second is None or second.rerouted is not None:
        cause = "Rounding, or the difference that allow= accepts," if first.accepted else "Rounding"
        first.doubt(f"{cause} changes which experts or branches run, even in float32. Try fewer or other inputs.")
        return
    named = {finding.site for finding in second.builder.findings}
    imprecise = [each for each in first.findings if each.kind == Kind.LOST_PRECISION and each.site not in named]
    first.findings = second.builder.findings + imprecise
    first.doubts += second.builder.doubts
    first.coverage, far_off = second.builder.coverage, _only(first.coverage, Status.NOT_CHECKED).entries
    first.coverage.absorb(
        Coverage({item: entry for item, entry in far_off.items() if item.part is Part.OUTPUT and not entry.provisional})
    )
    for what in second.builder.accepted:
        first.accept(what)
    first.note("Rounding changes which experts or branches run, so the formulas were compared in float32.")
