"""The `ReportBuilder` that a check fills in on its way, and how its coverage becomes a verdict."""

from dataclasses import dataclass, field
from typing import Any

from gradproof._report.coverage import Coverage, Item, Part, Status
from gradproof._report.kinds import Kind
from gradproof._report.report import Finding, Report, Verdict
from gradproof._report.words import counted, listing

_STOPPED_AT_A_FAULT = "A fault that was found stood in the way."
_NEVER_REACHED = "No part of the check reached it."


@dataclass
class ReportBuilder:
    """A report in the making. It becomes a pass only if `coverage` has something verified and nothing left over.

    Attributes:
        doubts: Why parts of the check cannot tell, where that concerns no single item of `coverage`.
        accepted: The differences that `allow=` accepted.

    The other attributes become those of the `Report`.
    """

    findings: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    sites: list[dict[str, Any]] = field(default_factory=list)
    drift: list[dict[str, Any]] = field(default_factory=list)
    ties: list[dict[str, Any]] = field(default_factory=list)
    grid: list[dict[str, Any]] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        """Add something worth knowing, once."""
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, warning: Finding) -> None:
        """Add, once, what is probably a mistake but may be meant."""
        if warning not in self.warnings:
            self.warnings.append(warning)

    def accept(self, what: str) -> None:
        """Note a difference that `allow=` accepts."""
        self.note(f"Accepted by allow=: {what}.")
        self.accepted.append(what)

    def note_idle(self, allow: tuple[str, ...], what: str) -> None:
        """Say so if `allow=` was given and accepted no such thing."""
        if allow and not self.accepted:
            self.note(f"allow={list(allow)} matched no {what}.")

    def doubt(self, text: str) -> None:
        """Say why a part of the check cannot tell. The verdict is then inconclusive, unless it is a fail."""
        if text not in self.doubts:
            self.doubts.append(text)

    def absorb(self, other: "ReportBuilder") -> None:
        """Take over what another builder holds, apart from its drift, its grid and its history."""
        self.findings += other.findings
        self.coverage.absorb(other.coverage)
        self.sites += other.sites
        self.ties += other.ties
        self.accepted += other.accepted
        self.warnings += [warning for warning in other.warnings if warning not in self.warnings]
        self.notes += [note for note in other.notes if note not in self.notes]
        self.doubts += [doubt for doubt in other.doubts if doubt not in self.doubts]

    def finish(self, title: str, claim: str) -> Report:
        """Settle the verdict. `claim` is what a pass says, and may speak only of what `coverage` has verified."""
        for finding in self.findings:
            self.coverage.fail(self._blamed_by(finding))
        rows = self._coverage_rows()
        verdict: Verdict
        resolution = None
        notes = self.doubts + self.notes
        if self.findings:
            verdict = "fail"
            summary = f"{counted(len(self.findings), 'finding')}."
        elif gaps := self.doubts + _gaps(rows, told=self.doubts):
            verdict = "inconclusive"
            summary, notes = gaps[0], gaps[1:] + self.notes
        elif (resolution := self.coverage.resolution) is None:
            verdict = "inconclusive"
            summary = "Nothing was compared."
        else:
            verdict = "pass"
            summary = f"{claim}, at a resolution of {resolution:.0e}." if resolution else f"{claim}."
            if self.warnings:
                summary += f" See {counted(len(self.warnings), 'warning')}."
        return Report(
            title=title,
            verdict=verdict,
            summary=summary,
            findings=self.findings,
            warnings=self.warnings,
            notes=notes,
            resolution=resolution,
            coverage=rows,
            sites=self.sites,
            drift=self.drift,
            ties=self.ties,
            grid=self.grid,
            history=self.history,
        )

    def _blamed_by(self, finding: Finding) -> list[Item]:
        """What a finding names, in its phase. A cut lies in the forward, and shows in the backward's items."""
        sites = finding.evidence.get("sites", [finding.site])
        named = [
            item for item in self.coverage.entries if item.name in (sites if item.part is Part.SITE else finding.names)
        ]
        phase = "backward" if finding.kind == Kind.CUT_GRADIENT else finding.phase
        return [item for item in named if item.phase in (phase, None)] or named

    def _coverage_rows(self) -> list[dict[str, Any]]:
        """The entries, and one more for each doubt that explains none of them."""
        default_reason = _STOPPED_AT_A_FAULT if self.findings else next(iter(self.doubts), _NEVER_REACHED)
        rows = list(self.coverage.rows(default_reason))
        explained = {row["reason"] for row in rows}
        for doubt in self.doubts:
            if doubt not in explained:
                whole_run = Coverage()
                whole_run.miss([Item(Part.RUN, "")], doubt)
                rows += whole_run.rows(doubt)
        return rows


def _gaps(rows: list[dict[str, Any]], told: list[str]) -> list[str]:
    """A sentence for each reason why something was not checked, unless it is among those already `told`."""
    by_reason: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        if row["status"] == Status.NOT_CHECKED and row["reason"] not in told:
            by_reason.setdefault(row["reason"], []).append(row)
    return [f"Not checked: {listing(list(map(_label, group)))}. {reason}" for reason, group in by_reason.items()]


def _label(row: dict[str, Any]) -> str:
    """Such as "the gradient of fc.weight" or "the backward of 'norm'"."""
    if row["part"] == Part.SITE:
        site = repr(row["name"]) if row["name"] else "the root"
        return f"the {row['phase']} of {site}" if row["phase"] else site
    name: str = row["name"] or f"the {row['part']}"
    return {"backward": f"the gradient of {name}", "update": f"the update of {name}"}.get(row["phase"], name)
