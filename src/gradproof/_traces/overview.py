"""One trace by itself, for `gradproof show`: what it holds, and what is wrong in it that needs no reference."""

from collections.abc import Iterator
from typing import NamedTuple

from gradproof._compare import site_table
from gradproof._compare.drift import items
from gradproof._overrides import announce
from gradproof._report import Finding, GradproofError, Kind, Report, ReportBuilder
from gradproof._report.coverage import Item, Part
from gradproof._report.words import counted, steps_text
from gradproof._run.model import Run
from gradproof._traces import non_finite, replicas
from gradproof._traces.judge import coverage, results
from gradproof._traces.store.ranks import Ranked
from gradproof._traces.store.sources import Source, open_source
from gradproof._traces.trace import summary

_NON_FINITE = {Kind.NON_FINITE_VALUE, Kind.NON_FINITE_GRADIENT}


class _Steps(NamedTuple):
    shown: Run
    last: Run


def overview(path: str, number: int | None) -> Report:
    """Read every step, and list the sites of one: the chosen one, or else the first with a finding, or the first."""
    source, builder = open_source(path), ReportBuilder()
    if number is not None and number not in source.steps:
        known = steps_text(source.steps) if source.steps else "none"
        raise GradproofError(f"{path} has no step {number}. It has {known}.")
    coverage.doubt_unfinished(source, builder)
    if not source.steps:
        builder.doubt("The trace has no finished step.")
        return builder.finish(path, "")
    shown, last = _read_all(source, number, builder)
    if not (builder.coverage.verified(Part.STEP) or builder.findings or builder.doubts):
        builder.doubt(coverage.NEVER_RAN)
    if last.skips:
        builder.note(f"The gradient scaler skipped {steps_text(last.skips)}.")
    _describe(shown, builder)
    claim = f"A {source.detail} trace of {steps_text(source.steps)}, intact and without NaN"
    if isinstance(source, Ranked) and shown.rank is not None:
        grid = f"{shown.rank.data_size} data-parallel by {shown.rank.model_size} model-parallel"
        builder.notes.insert(0, f"It has {source.size} ranks: {grid}.")
        if len(source.parts(shown.step)) > 1:
            claim += ", whose replicas agree"
    return builder.finish(path, claim)


def _read_all(source: Source, wanted: int | None, builder: ReportBuilder) -> _Steps:
    audit = replicas.Audit() if isinstance(source, Ranked) else None
    shown = None
    for number in source.steps:
        announce(f"reading step {number}")
        run, was_clean = source.read(number), not builder.findings
        _check(run, audit, builder)
        has_first_finding = was_clean and bool(builder.findings)
        if number == wanted or (wanted is None and (shown is None or has_first_finding)):
            shown = run
    assert shown is not None
    return _Steps(shown, run)


def _check(run: Run, audit: replicas.Audit | None, builder: ReportBuilder) -> None:
    run.verify()
    found = [*([] if audit is None else audit.findings(run)), non_finite.birth(run)]
    if not coverage.is_blind(run, builder):
        _account_for(run, builder, is_clean=not any(found))
    builder.findings += [new for new in filter(None, found) if not _is_inherited(new, builder.findings)]
    for note in run.notes:
        builder.note(note)
    if run.interrupted:
        builder.note(f"An exception ended step {run.step}.")


def _account_for(run: Run, builder: ReportBuilder, is_clean: bool) -> None:
    """Here "verified" means that a tensor is intact and holds no NaN."""
    account, step = builder.coverage, [coverage.of_step(run.step)]
    coverage.account_for_recording(run, account)
    if not is_clean:
        account.fail(step)
        account.expect(_recorded(run))
        return
    account.verify(_recorded(run), 0.0)
    if run.ran:
        account.verify(step, 0.0)
    else:
        account.skip(step, coverage.IDLE_STEP)
    for call in (call for batch in run.micro_batches for call in batch.calls):
        account.skip([items.of_output(call.site, name) for name in results.not_recorded(call)], results.NOT_RECORDED)


def _recorded(run: Run) -> Iterator[Item]:
    """The gradients of a step that the scaler skipped are expected to overflow, and are not looked at."""
    for batch in run.micro_batches:
        if run.complete:
            yield from (items.of_output(call.site, name) for call in batch.calls for name in call.outputs)
        yield from (Item(Part.SITE, call.site, "forward") for call in batch.walk() if call.outputs)
        yield from (
            Item(Part.SITE, call.site, "backward") for call in batch.walk() if call.got_gradient and not run.skipped
        )
    for weight in run.weights:
        yield items.of_weight(weight, "forward")
        if weight.gets_gradient and not run.skipped:
            yield items.of_weight(weight, "backward")
        if weight.changed and not weight.buffer:
            yield items.of_weight(weight, "update")


def _is_inherited(new: Finding, earlier: list[Finding]) -> bool:
    """A later step only inherits a finding of the same sort."""
    return any(old.kind == new.kind or {old.kind, new.kind} <= _NON_FINITE for old in earlier)


def _describe(run: Run, builder: ReportBuilder) -> None:
    """The table of the sites of one step's first micro-batch, and notes on the rest."""
    if run.environment:
        builder.note("Recorded with " + ", ".join(f"{key} {value}" for key, value in run.environment.items()) + ".")
    training = run.training_batches()
    for batch in training[:1]:
        for row, call in zip(site_table.rows(run, batch.calls), batch.walk(), strict=True):
            output = next(iter(call.outputs.values()), None)
            builder.sites.append(row if output is None else row | summary(output, run.scale))
    calls = f"{counted(len(training), 'micro-batch', 'micro-batches')} of {len(builder.sites)} call sites"
    if others := len(run.micro_batches) - len(training):
        calls += f", {counted(others, 'other call')} of the model"
    builder.notes.insert(0, f"Step {run.step} has {calls}, and {len(run.weights)} parameters and buffers.")
