"""Turns what the laws have seen into a `Report`."""

from collections.abc import Sequence

from gradproof._report import Finding, Item, Kind, Part, Report, ReportBuilder, closest
from gradproof._report.words import counted, listing
from gradproof._watch.history import History
from gradproof._watch.law import Law, WatchedRun

_LIKE_A_KIND = 0.8


def report(
    run: WatchedRun, laws: Sequence[Law], history: History, backwards: int, doubts: list[str], allow: tuple[str, ...]
) -> Report:
    """It can be made at any time, and changes nothing."""
    builder = ReportBuilder(history=history.points(), doubts=list(doubts), notes=list(run.findings.notes))
    builder.findings = [finding for finding in run.findings.told if finding.evidence["certain"]]
    builder.warnings = [finding for finding in run.findings.told if not finding.evidence["certain"]]
    for what in run.findings.accepted:
        builder.accept(what)
    builder.note_idle(allow, "finding or warning")
    for glob in () if run.findings.accepted else set(allow) - set(Kind):
        if hint := closest(glob, map(str, Kind), _LIKE_A_KIND):
            builder.note(f"{glob!r} is no kind of finding.{hint}")
    if not run.has_stepped and not doubts:
        builder.doubt(_why_no_step(run, backwards))
    if run.spoiled:
        builder.note("No law was tested after NaN or infinity reached the weights.")
    for law in laws:
        _account_for(law, run.findings.told, builder)
    steps = max(run.clock.step, int(run.has_stepped))
    held = len(builder.coverage.verified(Part.LAW))
    looks = min(run.clock.looks, steps)
    claim = f"{counted(held, 'law')} held over {counted(steps, 'step')}. Weights were read in {looks} of those steps"
    return builder.finish(f"training of {listing(run.registry.trained) or 'no model'}", claim)


def _why_no_step(run: WatchedRun, backwards: int) -> str:
    if run.has_other_steps:
        return "Optimizers stepped, but none for the model= or optimizer= that was given."
    if backwards:
        return f"No optimizer stepped in {counted(backwards, 'backward')}. Only a torch.optim.Optimizer is seen."
    return "No training step was seen. A loop in another process needs a gp.watch of its own, or torchrun."


def _account_for(law: Law, standing: list[Finding], builder: ReportBuilder) -> None:
    item = [Item(Part.LAW, law.title)]
    told = [finding for finding in law.told if any(finding is each for each in standing)]
    if any(finding.evidence["certain"] for finding in told):
        builder.coverage.fail(item)
    elif doubt := law.doubt():
        builder.coverage.miss(item, doubt)
    elif told:
        builder.coverage.exclude(item, "It broke in a way that may be meant. See the warning.")
    elif law.was_allowed:
        builder.coverage.exclude(item, "It broke, and allow= accepts that.")
    elif law.tested:
        builder.coverage.verify(item, 0.0)
    else:
        builder.coverage.skip(item, law.untested)
