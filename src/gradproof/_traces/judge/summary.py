"""Gathers the results of the steps into one report, in which each thing is said once."""

from dataclasses import replace
from typing import NamedTuple

from gradproof._compare import site_table
from gradproof._compare.drift.items import Reason
from gradproof._compare.drift.step import StepComparison, median
from gradproof._compare.site_table import SiteError
from gradproof._report import Finding, ReportBuilder
from gradproof._report.coverage import Coverage, Item, Part, Status
from gradproof._report.words import amounts, listing, steps_text
from gradproof._traces.judge import coverage, curve, notes, results

_COARSE, _COARSER_THAN_USUAL = 0.3, 10.0
"""A pass gets a note if its resolution is beyond the first, or this many times that of a typical site."""

_WORTH_A_NOTE = (
    Reason.ZERO_GRADIENT,
    results.NOT_RECORDED,
    results.ONE_SIDE,
    coverage.IDLE_BUFFER,
    coverage.UNSTORABLE,
    coverage.SUMMED,
)
"""The reasons for not comparing something that a user would not expect."""

_NOTHING_ALIKE = "The runs hold no output, gradient or update that could be compared. Record both in the same way."
_TOO_FAR = (
    "Most of its tensors are NaN, empty, or have drifted too far to show a fault. Compare the earlier steps alone."
)


class StepResult(NamedTuple):
    """What the comparison of one step has found.

    Attributes:
        builder: Its notes and doubts. Its coverage is the `step`'s.
        errors: Of the outputs of its sites.
        point: On the curve of drift.
    """

    step: StepComparison
    findings: list[Finding]
    builder: ReportBuilder
    errors: list[SiteError]
    point: curve.Point | None = None


class StepSummary:
    """Writes to `builder`. It keeps no step, and of each only a few numbers."""

    def __init__(self, builder: ReportBuilder) -> None:
        self._builder = builder
        self._usual_resolutions: list[tuple[int, float]] = []
        self._notes: dict[str, str] = {}
        self._cut_short: dict[int, Coverage] = {}
        self._ran = self._is_unverified = False

    def add(self, result: StepResult) -> None:
        """A step has been judged. A live reference adds each micro-batch by itself."""
        builder, step = self._builder, result.step
        self._account_for_step(result)
        builder.absorb(result.builder)
        builder.coverage.absorb(step.coverage)
        if any(run.interrupted for run in step.runs):
            self._cut_short.setdefault(step.number, Coverage()).absorb(step.coverage)
        builder.sites = _rows(result) or builder.sites
        if result.point is not None:
            builder.drift.append(result.point)
        builder.findings += result.findings
        for topic, text in notes.of_step(step, passed=not result.findings):
            self._notes.setdefault(topic, text)

    def finish(self, same_bits: bool) -> str:
        """Add the notes, and return what a pass says."""
        builder = self._builder
        if same_bits and not builder.findings:
            self._make_exact()
        else:
            self._note_drift()
            self._note_resolution()
        if not (self._usual_resolutions or builder.findings or builder.doubts or self._is_unverified):
            builder.doubt(_NOTHING_ALIKE if self._ran else coverage.NEVER_RAN)
        for text in self._notes.values():
            builder.note(text)
        self._note_skipped()
        how = "have the same bits" if same_bits else "differ by rounding alone"
        return f"The runs {how} in {self._verified_steps()}" if self._usual_resolutions else ""

    def _verified_steps(self) -> str:
        """A step that an exception ended may lack some phases, and is then named by itself."""
        by_phases: dict[str, list[int]] = {}
        usual = _verified_phases(self._builder.coverage)
        for number in dict.fromkeys(number for number, _ in self._usual_resolutions):
            phases = _verified_phases(self._cut_short[number]) if number in self._cut_short else usual
            by_phases.setdefault(phases, []).append(number)
        return " and ".join(f"{steps_text(steps)} ({phases})" for phases, steps in by_phases.items())

    def _account_for_step(self, result: StepResult) -> None:
        step, account = result.step, self._builder.coverage
        item = [coverage.of_step(step.number)]
        verified, unverified = _of_passes(step.coverage, Status.VERIFIED), _of_passes(step.coverage, Status.NOT_CHECKED)
        if result.findings:
            account.fail(item)
        elif len(unverified) > len(verified):
            account.miss(item, _TOO_FAR)
        elif verified:
            usual = median(step.coverage.entries[each].resolution or 0.0 for each in verified)
            self._usual_resolutions.append((step.number, usual))
            account.verify(item, usual)
        else:
            account.skip(item, coverage.IDLE_STEP)
        self._ran |= all(run.ran for run in step.runs)
        self._is_unverified |= bool(unverified)

    def _make_exact(self) -> None:
        """Equal bits leave no room for any fault, whatever the limits were."""
        entries = self._builder.coverage.entries
        for item in self._builder.coverage.verified():
            entries[item] = replace(entries[item], resolution=0.0)

    def _note_drift(self) -> None:
        builder = self._builder
        healthy = builder.drift[:-1] if builder.findings else builder.drift
        if len(builder.drift) > 1 and (text := curve.describe(healthy)):
            builder.note(text)

    def _note_resolution(self) -> None:
        builder, account = self._builder, self._builder.coverage
        coarsest, usual = account.resolution or 0.0, median(each for _, each in self._usual_resolutions)
        if not builder.findings and (coarsest > _COARSE or coarsest > _COARSER_THAN_USUAL * usual > 0):
            typical, worst = amounts([usual, coarsest])
            item = next(each for each in reversed(account.verified()) if account.entries[each].resolution == coarsest)
            builder.note(f"A fault of up to {typical} could hide in a typical site, and {worst} in {_label(item)}.")

    def _note_skipped(self) -> None:
        account = self._builder.coverage
        for reason in _WORTH_A_NOTE if not self._builder.findings else ():
            skipped = [each for each in account.having(Status.NOT_APPLICABLE) if account.entries[each].reason == reason]
            if skipped:
                self._builder.note(f"Not compared: {listing(list(map(_label, skipped)))}. {reason}")


def _of_passes(account: Coverage, status: Status) -> list[Item]:
    """The items that show the model at work. Weights have values even if it never runs."""
    parts = (Part.SITE, Part.OUTPUT)
    return [item for item in account.having(status) if item.part in parts or item.phase in ("backward", "update")]


def _verified_phases(account: Coverage) -> str:
    """Such as "forward, backward and update". The gradients of weights alone are not the whole backward."""
    phases = {
        "forward": account.verified(Part.SITE, "forward") or account.verified(Part.OUTPUT),
        "backward" if account.verified(Part.SITE, "backward") else "gradients": account.verified(phase="backward"),
        "update": account.verified(phase="update"),
    }
    *others, last = [phase for phase, verified in phases.items() if verified]
    return f"{', '.join(others)} and {last}" if others else f"{last} only"


def _label(item: Item) -> str:
    if item.part is Part.SITE:
        return f"the {item.phase} of {item.name or 'the root'}"
    prefixes = {"backward": "the gradient of ", "update": "the update of "}
    return prefixes.get(item.phase or "", "") + item.name


def _rows(result: StepResult) -> list[site_table.Row]:
    rows = site_table.table(result.step.alignment, result.errors)
    for finding in result.findings:
        if finding.site in rows:
            rows[finding.site]["status"] = "differs"
    return list(rows.values())
