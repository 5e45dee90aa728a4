"""One comparison of two live models, stage by stage: record, match, compare the formulas, compare the precision."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from gradproof._compare import matching, site_table
from gradproof._compare.alignment import CallPair
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.exact import (
    allowance,
    faults,
    formulas,
    grouping,
    notes,
    own_code,
    precision,
    preconditions,
    weights,
)
from gradproof._compare.exact.draws import Draws
from gradproof._compare.exact.forward import ForwardResult
from gradproof._compare.exact.models import OPTIONS, RecordedModel, record_model
from gradproof._compare.exact.precision import LocalError
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.names import NameMap
from gradproof._compare.roles import Both
from gradproof._compare.site_table import Row, SiteError
from gradproof._numerics import measures
from gradproof._numerics.tolerances import EXACT
from gradproof._overrides import announce
from gradproof._report import Finding, ReportBuilder
from gradproof._report.words import listing
from gradproof._run.subject import Subject
from gradproof._shadow.float64_ops import NoFloat64Error
from gradproof._shadow.options import Options
from gradproof._shadow.recording import wider_options


class Comparison(NamedTuple):
    """The outcome of a search.

    Attributes:
        has_backward: The reference had gradients to compare.
        rerouted: The shadows, if rounding changed which experts or branches run, so that some sites were not judged.
    """

    builder: ReportBuilder
    has_backward: bool = False
    rerouted: Shadows | None = None


def run(subjects: Both[Subject], names: NameMap, allow: tuple[str, ...]) -> Comparison:
    """Record again, with more left to the real run, for as long as some operator has no float64 form."""
    options, draws = OPTIONS, Draws()
    while True:
        try:
            return _compare(_record(subjects, draws, options), names, allow, draws)
        except NoFloat64Error as error:
            options = wider_options(options, error)


def _record(subjects: Both[Subject], draws: Draws, options: Options) -> Both[RecordedModel]:
    announce("recording both models")
    return subjects.map(lambda subject: record_model(subject, draws, options))


def _compare(models: Both[RecordedModel], names: NameMap, allow: tuple[str, ...], draws: Draws) -> Comparison:
    alignment = matching.align_models(models.map(lambda model: model.run), names, weights.WeightsRead(models))
    misshapen = preconditions.other_shapes(alignment.tops[0])
    if obstacles := [misshapen.finding()] if misshapen else preconditions.non_finite(models, draws):
        return Comparison(ReportBuilder(findings=obstacles, sites=list(site_table.table(alignment).values())))
    preconditions.require_room(models, alignment.tops[0])
    builder = ReportBuilder()
    has_backward = _has_backward(models.reference, builder)
    shadows = Shadows(models, alignment, weights.share(models, alignment))
    rerouted = _search(shadows, allow, draws, builder)
    return Comparison(builder, has_backward, shadows if rerouted else None)


def _has_backward(reference: RecordedModel, builder: ReportBuilder) -> bool:
    """A backward that delivers nothing has compared nothing."""
    if not torch.is_grad_enabled():
        return False
    if any(gradient is not None and measures.norm(gradient) for gradient in reference.recording.native.gradients):
        return True
    if reference.subject.loss is not None:
        builder.doubt("loss= gives the reference no gradient, so there is no backward to compare. Use another loss.")
    else:
        builder.note("No gradient reaches a weight or an input of the reference, so only the forward says anything.")
    return False


def _search(shadows: Shadows, allow: tuple[str, ...], draws: Draws, builder: ReportBuilder) -> set[CallPair]:
    """Report on the formulas and the precision. Returns the pairs whose routing rounding has changed."""
    result = formulas.compare(shadows, builder)
    forward = result.forward

    announce("measuring the rounding of each site")
    rerouted = {pair for pair in forward.excused if allowance.is_rerouted(shadows, pair, forward.rerouted)}
    opaque = [pair for pair, allowed in forward.excused.items() if allowed == math.inf and pair not in rerouted]
    errors = precision.of_candidate(shadows, forward.usable, result.flow, set(opaque), draws, builder)
    errors = [each for each in errors if each.pair not in rerouted]
    too_large = precision.at_fault(errors, forward, _sites_of(result.found))
    found = result.found + [faults.of_local_error(shadows, each, each.pair in opaque) for each in too_large]

    is_allowed = _allowed_by(allow, shadows, _sites_of(found))
    _add_findings(shadows, forward, [each for each in found if not is_allowed(each.pair)], builder)
    builder.findings += _not_allowed(shadows, result.in_real_run, allow)
    builder.compared(max([EXACT, *filter(math.isfinite, forward.excused.values())]))
    builder.resolutions += [each.limit for each in errors if each.pair in opaque]
    statuses = {pair: "allowed" if is_allowed(pair) else "differs" for pair in _sites_of(found)}
    _add_remarks(shadows, _rows(shadows, forward, errors, statuses), statuses, rerouted, opaque, builder)
    return rerouted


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

    builder.findings += [each.finding() for each in grouping.merged(shadows.alignment, sorted(found, key=order))]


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
