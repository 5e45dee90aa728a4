"""One comparison of two live models, stage by stage: record, match, compare the formulas, compare the precision."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from gradproof._compare import matching, site_table
from gradproof._compare.alignment import Alignment, CallPair
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.exact import (
    allowance,
    coverage,
    far_off,
    faults,
    first_call,
    formulas,
    grouping,
    notes,
    one_cause,
    own_code,
    plain_outputs,
    precision,
    preconditions,
    same_model,
    weights,
    zero_weights,
)
from gradproof._compare.exact.compared_subject import ComparedSubject, compared
from gradproof._compare.exact.draws import Draws
from gradproof._compare.exact.formulas import FormulaResult
from gradproof._compare.exact.forward import ForwardResult
from gradproof._compare.exact.models import OPTIONS, RecordedModel, record_model
from gradproof._compare.exact.precision import LocalError
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.exact.zero_weights import Replacement
from gradproof._compare.names import NameMap
from gradproof._compare.roles import Both, Role
from gradproof._compare.site_table import Row, SiteError
from gradproof._overrides import announce
from gradproof._report import Finding, ReportBuilder
from gradproof._report.coverage import Item, Part
from gradproof._report.words import listing
from gradproof._shadow.float64_ops import NoFloat64Error
from gradproof._shadow.options import Options
from gradproof._shadow.recording import wider_options


class Comparison(NamedTuple):
    """The outcome of a search.

    Attributes:
        rerouted: The shadows, if rounding changed which experts or branches run, so that some sites were not judged.
        zeros: Other values for the zero weights that hide a part of the models, if there are such.
        partly_right: A site is at fault whose tensor differs in only some elements, which may be padding.
        could_backward: The candidate has a backward, and the user asked to compare it.
        non_finite: The side whose NaN or infinity ended the comparison.
        graph_writes: The arguments that the reference wrote a differentiable result into, and did not return.
        first_call: A finding, if the candidate's first call was unlike later ones. No further search sees that call.
    """

    builder: ReportBuilder
    rerouted: Shadows | None = None
    zeros: Replacement | None = None
    partly_right: bool = False
    could_backward: bool = False
    non_finite: Role | None = None
    graph_writes: tuple[str, ...] = ()
    first_call: Finding | None = None


class Request(NamedTuple):
    """What the user asked for. `trained` are the places of the input tensors that were passed requiring a gradient."""

    names: NameMap
    allow: tuple[str, ...]
    trained: frozenset[int] = frozenset()


def run(subjects: Both[ComparedSubject], request: Request) -> Comparison:
    """Record again, with more left to the real run, for as long as some operator has no float64 form."""
    options, draws = OPTIONS, Draws()
    while True:
        try:
            comparison = _compare(_record(subjects, draws, options), request, draws)
            return comparison._replace(graph_writes=subjects.reference.graph_writes)
        except NoFloat64Error as error:
            options = wider_options(options, error)


def _record(subjects: Both[ComparedSubject], draws: Draws, options: Options) -> Both[RecordedModel]:
    announce("recording both models")
    return subjects.map(lambda subject: record_model(subject, draws, options))


def _compare(models: Both[RecordedModel], request: Request, draws: Draws) -> Comparison:
    preconditions.require_results(models, models.map(plain_outputs.returns_values))
    alignment = matching.align_models(models.map(lambda model: model.run), request.names, weights.WeightsRead(models))
    if misshapen := preconditions.other_shapes(alignment.tops[0]):
        return Comparison(_stopped_by([misshapen.finding()], alignment))
    for role in Role:
        if obstacles := preconditions.non_finite(models[role], role, draws):
            return Comparison(_stopped_by(obstacles, alignment), non_finite=role)
    preconditions.require_room(models)
    builder = ReportBuilder()
    if warning := same_model.warning(models):
        builder.warn(warning)
    unlike_later = _judge_first_calls(models, request.allow, builder)
    shadows = Shadows(models, alignment, weights.share(models, alignment))
    forward, rerouted = _search(shadows, request.allow, draws, builder)
    return Comparison(
        builder,
        rerouted=shadows if rerouted else None,
        zeros=zero_weights.replacement(shadows, request.trained, builder),
        could_backward=torch.is_grad_enabled() and not _is_outside_autograd(models.candidate),
        partly_right=any(fault.seen.tensor in forward.partly_right for fault in forward.faults),
        first_call=unlike_later,
    )


def _judge_first_calls(models: Both[RecordedModel], allow: tuple[str, ...], builder: ReportBuilder) -> Finding | None:
    """The candidate's finding. That of the reference is a warning, since it is not under test."""
    ours, theirs = (first_call.finding(models[role], compared(models[role].subject).first, role) for role in Role)
    models.candidate.subject.guard.reset()
    if ours is not None:
        builder.warn(ours)
    if theirs is not None and models.candidate.subject.sites.matches(theirs.site or "", allow):
        builder.accept(f"the first call of {theirs.site or '(root)'}")
        return None
    return theirs


def _stopped_by(obstacles: list[Finding], alignment: Alignment) -> ReportBuilder:
    builder = ReportBuilder(findings=obstacles, sites=list(site_table.table(alignment).values()))
    builder.coverage.expect(Item(Part.SITE, row["site"], "forward") for row in builder.sites)
    return builder


def _why_no_backward(models: Both[RecordedModel]) -> str | None:
    """None if there is one to compare. A backward that delivers nothing has compared nothing."""
    if not torch.is_grad_enabled():
        return "backward=False leaves it out."
    if not models.candidate.recording.outputs or _is_outside_autograd(models.candidate):
        return "The candidate's outputs do not come from torch's autograd, so it has no backward to compare."
    if all(leaf.gradient is None for leaf in models.reference.recording.leaves):
        return "No gradient reaches a weight or an input of the reference, so only the forward says anything."
    return None


def _is_outside_autograd(model: RecordedModel) -> bool:
    """A model that merely detaches its outputs has cut a gradient, which is a finding."""
    has_graph = any(output.edge is not None for output in model.recording.outputs)
    return not has_graph and bool(model.tape.exits or model.tape.hidden_writes)


class _RealRun(NamedTuple):
    """What the real run of each site showed.

    Attributes:
        rerouted: The pairs whose routing rounding has changed. Their `errors` are left out.
        opaque: Those that only their real errors can judge.
    """

    found: list[Discrepancy]
    errors: list[LocalError]
    rerouted: set[CallPair]
    opaque: list[CallPair]


def _search(
    shadows: Shadows, allow: tuple[str, ...], draws: Draws, builder: ReportBuilder
) -> tuple[ForwardResult, set[CallPair]]:
    """Report on the formulas and the precision. Also returns the pairs whose routing rounding has changed."""
    no_backward = _why_no_backward(shadows.models)
    if no_backward is not None and torch.is_grad_enabled():
        builder.note(no_backward)
    result = formulas.compare(shadows, no_backward is None, builder)
    real = _judge_precision(shadows, result, draws, builder)
    found = result.found + real.found

    is_allowed = _allowed_by(allow, shadows, _sites_of(found))
    _add_findings(shadows, result.forward, [each for each in found if not is_allowed(each.pair)], builder)
    builder.findings += _not_allowed(shadows, result.in_real_run, allow)
    account = coverage.Account(shadows, result, real.errors, found, is_allowed, no_backward, builder.coverage)
    account.enter_all()
    if not found:
        far_off.miss_lost_gradients(shadows, builder)
    statuses = {pair: "allowed" if is_allowed(pair) else "differs" for pair in _sites_of(found)}
    rows = _rows(shadows, result.forward, real.errors, statuses)
    _add_remarks(shadows, rows, statuses, real.rerouted, real.opaque, builder)
    builder.notes += notes.of_idle_differences(account.idle)
    builder.notes += notes.of_shortcut(result.proof.pairs if result.proof else [])
    return result.forward, real.rerouted


def _judge_precision(shadows: Shadows, result: FormulaResult, draws: Draws, builder: ReportBuilder) -> _RealRun:
    announce("measuring the rounding of each site")
    forward = result.forward
    rerouted = {pair for pair in forward.excused if allowance.is_rerouted(shadows, pair, forward.rerouted)}
    opaque = [pair for pair, allowed in forward.excused.items() if allowed == math.inf and pair not in rerouted]
    measured = _local_errors(shadows, result, set(opaque), draws, builder)
    measured = [each for each in measured if each.tensor.gradient or each.pair not in forward.idle]
    errors = [each for each in measured if each.pair not in rerouted]
    too_large = precision.at_fault(errors, forward, _sites_of(result.found))
    found = [faults.of_local_error(shadows, each, each.pair in opaque) for each in too_large]

    # A site that is less accurate than the reference already explains an output that is far off.
    far = {} if any(not each.tensor.gradient for each in too_large) else result.far_off
    named = _sites_of(result.found + found)
    found += far_off.blame(shadows, [each for each in measured if each.pair not in named], far, builder)
    return _RealRun(found, errors, rerouted, opaque)


def _local_errors(
    shadows: Shadows, result: FormulaResult, opaque: set[CallPair], draws: Draws, builder: ReportBuilder
) -> list[LocalError]:
    """Sites that run the same operators in the same dtypes are as accurate as one another."""
    if result.proof is None:
        return precision.of_candidate(shadows, result.forward.usable, result.flow, opaque, draws, builder)
    pairs, only_these = result.proof
    measured = precision.of_candidate(only_these, result.forward.usable, result.flow, opaque, draws, builder)
    within = set(pairs)
    return [each for each in measured if each.pair in within]


def _not_allowed(shadows: Shadows, found: Sequence[Discrepancy], allow: tuple[str, ...]) -> list[Finding]:
    sites = shadows.models.candidate.subject.sites
    return [each.finding() for each in found if not sites.matches(each.site or "", allow)]


def _sites_of(found: list[Discrepancy]) -> set[CallPair]:
    return {each.pair for each in found if each.pair is not None}


def _allowed_by(allow: tuple[str, ...], shadows: Shadows, faulty: set[CallPair]) -> Callable[[CallPair | None], bool]:
    """A glob names a faulty site, or one around it that has no difference of its own."""
    sites = shadows.models.candidate.subject.sites

    def is_allowed(pair: CallPair | None) -> bool:
        if pair is None:
            return False
        standing_for_it = [pair, *(outer for outer in pair.ancestors() if outer not in faulty)]
        return any(sites.matches(each.site, allow) for each in standing_for_it)

    return is_allowed


def _add_findings(shadows: Shadows, forward: ForwardResult, found: list[Discrepancy], builder: ReportBuilder) -> None:
    """First the forward's in the order of execution, and then the backward's in the order of the backward."""
    first_seen = {fault.pair: fault.seen.position for fault in forward.faults}

    def order(each: Discrepancy) -> tuple[int, int]:
        pair = each.pair or shadows.root
        return (1, -own_code.end(pair)) if each.phase == "backward" else (0, first_seen.get(pair, own_code.end(pair)))

    joined = one_cause.with_folds_joined(shadows, sorted(found, key=order))
    builder.findings += [each.finding() for each in grouping.merged(shadows.alignment, joined)]


def _rows(
    shadows: Shadows, forward: ForwardResult, errors: list[LocalError], statuses: dict[CallPair, str]
) -> dict[str, Row]:
    outputs = [SiteError(each.pair.site, each.error, each.honest) for each in errors if not each.tensor.gradient]
    rows = site_table.table(shadows.alignment, outputs)
    for fault in forward.faults:
        rows[fault.pair.site]["gap"] = site_table.finite(fault.error)
    for pair, status in statuses.items():
        rows[pair.site]["status"] = status
    return rows


def _add_remarks(
    shadows: Shadows,
    rows: dict[str, Row],
    statuses: dict[CallPair, str],
    rerouted: set[CallPair],
    opaque: list[CallPair],
    builder: ReportBuilder,
) -> None:
    builder.sites += rows.values()
    builder.notes += notes.of_precision(shadows, rows)
    if accepted := notes.site_names(pair for pair, status in statuses.items() if status == "allowed"):
        builder.accept(listing(sorted(accepted)))
    builder.notes += notes.of_matching(shadows, rerouted)
    if opaque:
        coarse = listing(notes.site_names(opaque))
        builder.note(f"Judged only to the precision of the real run, because of code outside torch: {coarse}.")
    builder.notes += notes.of_idle_settings(shadows, set(statuses))
    builder.notes += notes.of_what_was_left_out(shadows)
