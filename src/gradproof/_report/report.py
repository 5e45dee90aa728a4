"""`Report` and `Finding`, and how they are written to files."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from gradproof._report.coverage import Phase
from gradproof._report.errors import GradproofError
from gradproof._views import html, terminal

JSON_VERSION = 1

Verdict = Literal["pass", "fail", "inconclusive"]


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

    Example:
        >>> import gradproof as gp
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
        >>> (finding,) = gp.check_ties(model, expected=[["0.weight", "1.weight"]]).findings
        >>> finding.kind, finding.site, finding.names
        ('lost-tie', '1', ('0.weight', '1.weight'))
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
        # The checks pass a member of `Kind`, and users get a plain string.
        object.__setattr__(self, "kind", str(self.kind))


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The result of a check. It is true only on a pass, so `assert check(...)` works.

    Attributes:
        title: What was checked.
        verdict: "fail" beats "inconclusive" beats "pass".
        summary: The verdict in one sentence: how fine a pass is, or why the check cannot tell.
        findings: The cause first. Empty unless the verdict is "fail".
        warnings: What is probably a mistake, but may be meant. They leave the verdict alone.
        notes: Worth knowing, but not wrong.
        resolution: The smallest relative error that the check would have seen, at its coarsest part.
        coverage: What became of each output, tensor and call site: dicts with "part", "name", "phase", "status",
            "resolution" and "reason". A pass has something "verified", and nothing that is "not checked".
        sites: The call sites in the order of execution, each a dict with "site", "type" and "depth". A comparison
            adds "status", and where measured "error", "honest" and "gap".
        drift: For two recorded runs, how far apart they are at each step: dicts with "step", and where measured
            "weights", "output" and "gradients".
        ties: For an audit of ties, each group as a dict with "names" and "how", and given inputs "shares".
        grid: For a sweep of an operator, dicts with "dtype", "device" and "varied", and how many of those cases
            "passed", "failed", were "unsupported" or are "known" failures.
        history: For a watched training run, dicts with a rising "step", and where measured "loss", "rate" (the
            learning rate), "gradient_norm" and "updates", which maps each layer's name to its update-to-weight ratio.

    Example:
        >>> import gradproof as gp
        >>> from torch import nn
        >>> report = gp.check_ties(nn.Linear(2, 2))
        >>> report
        <Report pass: The model has no tied weights and no half tie.>
        >>> bool(report), report.findings
        (True, [])
    """

    title: str
    verdict: Verdict
    summary: str
    findings: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    resolution: float | None = None
    coverage: list[dict[str, Any]] = field(default_factory=list)
    sites: list[dict[str, Any]] = field(default_factory=list)
    drift: list[dict[str, Any]] = field(default_factory=list)
    ties: list[dict[str, Any]] = field(default_factory=list)
    grid: list[dict[str, Any]] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)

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
        return {"version": JSON_VERSION, **_for_json(asdict(self))}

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
    fields = dict(data)
    del fields["version"]
    for key in ("findings", "warnings"):
        fields[key] = [Finding(**finding | {"names": tuple(finding["names"])}) for finding in data[key]]
    return Report(**fields)


def is_json(path: str | os.PathLike[str]) -> bool:
    """Whether a file's name asks for JSON rather than HTML."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".json", ".html", ".htm"):
        raise GradproofError(f"Cannot save a report as {os.fspath(path)!r}: end the name in .html or .json.")
    return suffix == ".json"


def to_json(report: Report, more: dict[str, Any] | None = None) -> str:
    """The text of the JSON view, with `more` fields."""
    return json.dumps(report.to_dict() | _for_json(more or {}), indent=2, allow_nan=False) + "\n"


def to_html(report: Report) -> str:
    """The text of the HTML view."""
    return html.page(report.to_dict())


def write(text: str, path: Path) -> None:
    """Write a view to `path`, whatever its suffix."""
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise GradproofError(f"Cannot write the report to {path}: {error.strerror}. Choose another path.") from error


def _for_json(value: Any) -> Any:
    """As strict JSON can hold it, which has no complex numbers, NaN or infinity."""
    if isinstance(value, dict):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, complex):
        return {"real": _for_json(value.real), "imag": _for_json(value.imag)}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
