"""Gathers the results of the steps into one report, in which each thing is said once."""

from typing import NamedTuple

from gradproof._compare import site_table
from gradproof._compare.drift.step import StepComparison, median
from gradproof._compare.site_table import SiteError
from gradproof._report import Finding, ReportBuilder
from gradproof._report.words import amounts, steps_text
from gradproof._traces.judge import curve, notes

_COARSE, _COARSER_THAN_USUAL = 0.3, 10.0
"""A pass gets a note if its resolution is beyond the first, or this many times that of a typical site."""


class StepResult(NamedTuple):
    """What the comparison of one step has found.

    Attributes:
        builder: Its notes, doubts and resolutions.
        errors: Of the outputs of its sites.
        point: On the curve of drift.
    """

    step: StepComparison
    finding: Finding | None
    builder: ReportBuilder
    errors: list[SiteError]
    point: curve.Point | None = None


class StepSummary:
    """Writes to `builder`. It keeps no step, and of each only a few numbers."""

    def __init__(self, builder: ReportBuilder) -> None:
        self._builder = builder
        self._usual_resolutions: list[tuple[int, float]] = []
        self._coarsest: SiteError | None = None
        self._notes: dict[str, str] = {}

    def add(self, result: StepResult) -> None:
        """A step has been judged. A live reference adds each micro-batch by itself."""
        builder, step = self._builder, result.step
        self._usual_resolutions.append((step.number, median(result.builder.resolutions)))
        builder.absorb(result.builder)
        builder.resolutions = sorted(builder.resolutions)[-1:]
        candidates = result.errors if self._coarsest is None else [self._coarsest, *result.errors]
        self._coarsest = max(candidates, key=lambda each: each.honest, default=None)
        builder.sites = _rows(result) or builder.sites
        if result.point is not None:
            builder.drift.append(result.point)
        if result.finding is not None:
            builder.findings.append(result.finding)
        for topic, text in notes.of_step(step, passed=result.finding is None):
            self._notes.setdefault(topic, text)

    def finish(self, same_bits: bool) -> str:
        """Add the notes, and return what a pass says."""
        builder = self._builder
        if same_bits and not builder.findings:
            builder.resolutions = [0.0 for _ in builder.resolutions]
        else:
            self._note_drift()
        self._note_resolution()
        for text in self._notes.values():
            builder.note(text)
        steps = list(dict.fromkeys(number for number, _ in self._usual_resolutions))
        how = "have the same bits" if same_bits else "differ by rounding alone"
        return f"The runs {how} in {steps_text(steps)}" if steps else ""

    def _note_drift(self) -> None:
        builder = self._builder
        healthy = builder.drift[:-1] if builder.findings else builder.drift
        if len(builder.drift) > 1 and (text := curve.describe(healthy)):
            builder.note(text)

    def _note_resolution(self) -> None:
        builder = self._builder
        coarsest, usual = max(builder.resolutions, default=0.0), median(each for _, each in self._usual_resolutions)
        if not builder.findings and (coarsest > _COARSE or coarsest > _COARSER_THAN_USUAL * usual > 0):
            typical, worst = amounts([usual, coarsest])
            builder.note(
                f"A fault of up to {typical} could hide in a typical site, and {worst} in {self._worst_site()}."
            )
        if blind := [number for number, resolution in self._usual_resolutions if resolution >= 1]:
            builder.note(f"In {steps_text(blind)} the drift is so large that it would hide a fault in most sites.")

    def _worst_site(self) -> str:
        if self._coarsest is None or self._coarsest.honest < max(self._builder.resolutions):
            return "the worst"
        return f"the worst, {self._coarsest.site or 'the root'}"


def _rows(result: StepResult) -> list[site_table.Row]:
    rows = site_table.table(result.step.alignment, result.errors)
    if result.finding is not None and result.finding.site in rows:
        rows[result.finding.site]["status"] = "differs"
    return list(rows.values())
