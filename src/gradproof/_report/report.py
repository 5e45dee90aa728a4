"""`Report` and `Finding`, and the draft that a check fills in on its way."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from gradproof._report.errors import GradproofError
from gradproof._views import html, terminal

JSON_VERSION = 1

Verdict = Literal["pass", "fail", "inconclusive"]
Phase = Literal["input", "forward", "backward", "update"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause of trouble. What merely inherits it is not a finding of its own.

    Attributes:
        kind: A stable id such as "wrong-gradient".
        message: One sentence to act on.
        site: The innermost call site: "" for the root, None when none can be named.
        names: The tensors at fault, such as "args[1]" or "lm_head.weight".
        phase: Where the fault happens.
        step: The training step, for findings about a recorded run.
        source: "file.py:42", where known.
        evidence: Plain data. A wrong gradient has at least "index", "got" and "expected".
    """

    kind: str
    message: str
    site: str | None = None
    names: tuple[str, ...] = ()
    phase: Phase | None = None
    step: int | None = None
    source: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", str(self.kind))


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The result of a check. It is true only on a pass, so `assert check(...)` works.

    Attributes:
        title: What was checked.
        verdict: "fail" beats "inconclusive" beats "pass".
        summary: The verdict in one sentence: how fine a pass is, or why the check cannot tell.
        findings: The cause first. Empty unless the verdict is "fail".
        notes: Worth knowing, but not wrong.
        resolution: The smallest relative error that the check would have seen, at its coarsest part.
        sites: The call sites in the order of execution, each a dict with "site", "type" and "depth". A comparison
            adds "status", and where measured "error", "honest" and "gap".
        drift: For two recorded runs, how far apart they are at each step: dicts with "step", and where measured
            "weights", "output" and "gradients".
        ties: For an audit of ties, each group as a dict with "names" and "how", and given inputs "shares".
        grid: For a sweep of an operator, dicts with "dtype", "device" and "varied", and how many of those cases
            "passed", "failed", were "unsupported" or are "known" failures.
    """

    title: str
    verdict: Verdict
    summary: str
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    resolution: float | None = None
    sites: list[dict[str, Any]] = field(default_factory=list)
    drift: list[dict[str, Any]] = field(default_factory=list)
    ties: list[dict[str, Any]] = field(default_factory=list)
    grid: list[dict[str, Any]] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the verdict is "pass"."""
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        return self.ok

    def raise_if_failed(self) -> None:
        """Raise an `AssertionError` that holds the whole report, unless the verdict is "pass"."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """The report as data that strict JSON can hold, with the version of its layout."""
        return {"version": JSON_VERSION, **_plain(asdict(self))}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to an `.html` or a `.json` file."""
        write(to_json(self) if is_json(path) else to_html(self), Path(path))

    def __str__(self) -> str:
        return terminal.plain(terminal.lines(self.to_dict()))

    def __repr__(self) -> str:
        return terminal.printable(f"<Report {self.verdict}: {self.summary}>")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return html.frame(to_html(self))


def from_dict(data: dict[str, Any]) -> Report:
    """The report that another process of this release wrote as JSON."""
    findings = [Finding(**finding | {"names": tuple(finding["names"])}) for finding in data["findings"]]
    fields: dict[str, Any] = {key: value for key, value in data.items() if key != "version"} | {"findings": findings}
    return Report(**fields)


def is_json(path: str | os.PathLike[str]) -> bool:
    """Whether a file's name asks for JSON rather than HTML."""
    if Path(path).suffix.lower() not in (".json", ".html", ".htm"):
        raise GradproofError(f"Cannot save a report as {os.fspath(path)!r}: end the name in .html or .json.")
    return Path(path).suffix.lower() == ".json"


def to_json(report: Report, more: dict[str, Any] | None = None) -> str:
    """The text of the JSON view, with `more` fields."""
    return json.dumps(report.to_dict() | _plain(more or {}), indent=2, allow_nan=False) + "\n"


def to_html(report: Report) -> str:
    """The text of the HTML view."""
    return html.page(report.to_dict())


def write(text: str, path: Path) -> None:
    """Write a view to `path`, whatever its suffix."""
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise GradproofError(f"Cannot write the report to {path}: {error.strerror}. Choose another path.") from error


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, complex):
        return {"real": _plain(value.real), "imag": _plain(value.imag)}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


@dataclass
class ReportBuilder:
    """A report in the making. Without a recorded comparison it cannot become a pass."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    resolutions: list[float] = field(default_factory=list)
    sites: list[dict[str, Any]] = field(default_factory=list)
    drift: list[dict[str, Any]] = field(default_factory=list)
    ties: list[dict[str, Any]] = field(default_factory=list)
    grid: list[dict[str, Any]] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        """Add something worth knowing, once."""
        if text not in self.notes:
            self.notes.append(text)

    def accept(self, what: str) -> None:
        """Note a difference that `allow=` accepts."""
        self.note(f"Accepted by allow=: {what}.")
        self.accepted.append(what)

    def note_idle(self, allow: tuple[str, ...], what: str) -> None:
        """Say so if `allow=` was given and accepted no such thing."""
        if allow and not self.accepted:
            self.note(f"allow={list(allow)} matched no {what}.")

    def doubt(self, text: str) -> None:
        """Say why a part of the check cannot tell."""
        if text not in self.doubts:
            self.doubts.append(text)

    def compared(self, resolution: float) -> None:
        """Record a comparison that held, and how fine it was."""
        self.resolutions.append(resolution)

    def absorb(self, other: "ReportBuilder") -> None:
        """Take over all that another draft holds."""
        self.findings += other.findings
        self.resolutions += other.resolutions
        self.sites += other.sites
        self.ties += other.ties
        self.accepted += other.accepted
        self.notes += [note for note in other.notes if note not in self.notes]
        self.doubts += [doubt for doubt in other.doubts if doubt not in self.doubts]

    def finish(self, title: str, claim: str) -> Report:
        """Settle the verdict. `claim` is what a pass says, without its resolution."""
        verdict: Verdict
        resolution = None
        if self.findings:
            count = len(self.findings)
            verdict, summary = "fail", f"{count} finding{'s' * (count > 1)}."
            notes = self.doubts + self.notes
        elif self.doubts or not self.resolutions:
            verdict, summary = "inconclusive", self.doubts[0] if self.doubts else "Nothing was compared."
            notes = self.doubts[1:] + self.notes
        else:
            resolution = max(self.resolutions)
            verdict, summary = "pass", f"{claim}, at a resolution of {resolution:.0e}." if resolution else f"{claim}."
            notes = self.notes
        return Report(
            title=title,
            verdict=verdict,
            summary=summary,
            findings=self.findings,
            notes=notes,
            resolution=resolution,
            sites=self.sites,
            drift=self.drift,
            ties=self.ties,
            grid=self.grid,
        )
