"""Two stored runs, step by step: batch, weights, forward, backward, update. The first difference ends the walk."""

from typing import NamedTuple

from gradproof._compare import matching
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.drift import backward, culprits, unrecorded, weight_gradients, weights
from gradproof._compare.drift.forward import DriftSearch
from gradproof._compare.drift.gradients import GradientJudge
from gradproof._compare.drift.history import History
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.names import NameMap
from gradproof._compare.roles import Both, Role
from gradproof._compare.site_table import SiteError
from gradproof._numerics.tolerances.drift import noise
from gradproof._overrides import announce
from gradproof._report import Kind, ReportBuilder
from gradproof._run.model import Run
from gradproof._traces.judge import (
    advice,
    batches,
    coverage,
    curve,
    lost_state,
    micro_batches,
    missing_stages,
    padding,
    parallel,
    results,
    resume,
    scaler,
    update,
)
from gradproof._traces.judge.micro_batches import LinedUp
from gradproof._traces.judge.resume import Timeline
from gradproof._traces.judge.summary import StepResult, StepSummary
from gradproof._traces.store.foreign import Flat
from gradproof._traces.store.sources import Source


class _Outcome(NamedTuple):
    found: Discrepancy | None
    errors: list[SiteError]


def run(sources: Both[Source], names: NameMap, exact: bool, builder: ReportBuilder) -> str:
    """Fill in the report, and return what a pass says. One step is in memory at a time."""
    for role, source in zip(Role, sources, strict=True):
        if isinstance(source, Flat) and sources[role.other].steps:  # a flat file does not number its one step
            source.steps = sources[role.other].steps[:1]
    timeline, history, summary = resume.line_up(sources, builder), History(), StepSummary(builder)
    for number in coverage.common_steps(timeline, builder):
        announce(f"comparing step {number}")
        runs = timeline.read_both(number)
        if any(coverage.is_blind(each, builder) for each in runs):
            break
        result = _compare_step(runs, names, history.copy(), exact, timeline)
        if not exact and _may_be_padding(result) and (blanked := padding.blanked(runs)):
            result = _past_padding(result, _compare_step(blanked, names, history, exact, timeline))
        is_explained = result.findings and all(each.ran for each in runs)
        if not is_explained and (reason := missing_stages.why_incomparable(runs)):
            builder.doubt(reason)
            break
        summary.add(result)
        history = result.step.history
        if result.findings:
            break
    return summary.finish(history.same_bits)


def _may_be_padding(result: StepResult) -> bool:
    return any(each.kind in (Kind.DIFFERENT_CODE, Kind.LOST_PRECISION) for each in result.findings)


def _past_padding(first: StepResult, second: StepResult) -> StepResult:
    """The `second` attempt left out the padded positions. It counts unless it blames the same site."""
    site = first.findings[0].site
    if any(each.site == site and each.phase == "forward" for each in second.findings):
        return first
    second.builder.note(padding.NOTE.format(site or "the root"))
    second.step.history.same_bits = False
    return second


def _compare_step(runs: Both[Run], names: NameMap, history: History, exact: bool, timeline: Timeline) -> StepResult:
    builder = ReportBuilder()
    runs = micro_batches.without_lone_root(runs, builder)
    lined_up = micro_batches.line_up(runs, builder)
    for both in lined_up.pairs if _is_as_recorded(runs, lined_up) else ():
        results.add_numbers(both)
    step = StepComparison(matching.align_micro_batches(runs, lined_up.pairs, names), history, exact)
    found = scaler.skipped_earlier(step) or batches.first_fault(step, lined_up.pairs, timeline.read)
    errors: list[SiteError] = []
    point = None
    if found is None:
        found, errors = _compare_model(step, lined_up, builder)
        point = curve.point(step)
    found = missing_stages.with_missing_step(step, found)
    found = parallel.with_ranks(step, found and advice.with_advice(step, found, lined_up.joiner), builder)
    for each in runs:
        each.verify()
    findings = [step.locate(each).finding() for each in lost_state.all_causes(step, found, timeline)]
    coverage.account_for_rest(step, passed=not (findings or builder.doubts))
    if not findings:
        # A step that an exception ended is a run's last, and may lack its update.
        history.weights = {} if any(run.interrupted for run in runs) else weights.final_states(step)
        history.last_step = step.number
        history.output_error = curve.output_error(step)
        history.same_bits &= step.meter.all_same_bits
    return StepResult(step, findings, builder, errors, point)


def _is_as_recorded(runs: Both[Run], lined_up: LinedUp) -> bool:
    """Whether each call is one that a process made, and not joined from several with their own rows."""
    return lined_up.joiner is None and all(run.complete and run.rank is None for run in runs)


def _compare_model(step: StepComparison, lined_up: LinedUp, builder: ReportBuilder) -> _Outcome:
    if found := _compare_weights(step, builder):
        return _Outcome(found, [])
    forward = DriftSearch(step, builder)
    judge = GradientJudge(step, forward.inherited, builder)
    found = _compare_passes(step, lined_up, forward, judge, builder)
    if found is None:
        step.history.inherited = {pair.label: noise(each.error, each.eps) for pair, each in forward.inherited.items()}
        found = weights.buffers_after_forward(step) or _compare_update(step, judge)
    return _Outcome(found, forward.errors)


def _compare_weights(step: StepComparison, builder: ReportBuilder) -> Discrepancy | None:
    if step.exact:
        return weights.with_other_bits(step)
    if step.number == 0:
        return weights.at_first_step(step)
    if step.history.last_step == step.number - 1:
        return weights.since_last_step(step)
    return unrecorded.judge(step, builder)


def _compare_passes(
    step: StepComparison,
    lined_up: LinedUp,
    forward: DriftSearch,
    judge: GradientJudge,
    builder: ReportBuilder,
) -> Discrepancy | None:
    """The forward and the backward of each micro-batch. With several optimizers, an update may come in between."""
    for top, both in zip(step.tops, lined_up.pairs, strict=True):
        updated = any(batch.groups_updated for batch in both)
        found = forward.first_fault(top, updated)
        if found is None and step.complete:
            found = results.first_fault(step, top, _is_as_recorded(step.runs, lined_up))
        if found is None and not step.overflowed:
            found = culprits.frozen(step) or backward.first_fault(judge, top, builder)
            if found is not None and found.site is None:
                # A gradient from outside may have passed through weights that were updated after this call.
                return update.early_fault(step) or update.with_outcome(step, found)
        if found is not None:
            return (update.early_fault(step) if updated else None) or found
    return None


def _compare_update(step: StepComparison, judge: GradientJudge) -> Discrepancy | None:
    if step.overflowed:
        return scaler.first_skip(step)
    if found := missing_stages.backward_fault(step):
        return found
    if found := weight_gradients.first_fault(judge):
        return update.early_fault(step) or found
    return update.first_fault(step)
