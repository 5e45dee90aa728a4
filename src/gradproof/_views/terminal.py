"""The terminal view. Text from the user's code is never read as markup or as an escape sequence."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gradproof._views import coverage, prefixes

if TYPE_CHECKING:
    from rich.text import Text

WIDTH = 100
_COLOURS = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_GRID_WORDS = {"failed": "FAILED", "passed": "ok", "known": "known", "unsupported": "refused"}
_MOST_RANKS_SHOWN = 16
_WHERE_THE_SCRIPT_IS = 'with the script in evidence["script"], which --json and --html also hold'

StyledLine = list[tuple[str, str]]
"""Pieces of text, each with a style as rich writes it, or with ""."""

Fact = tuple[str, str]
"""A label and its value, shown under a finding's message."""


def plain(styled_lines: Iterable[StyledLine]) -> str:
    """Lines without colour."""
    return "\n".join("".join(text for text, _ in line) for line in styled_lines)


def styled(styled_lines: Iterable[StyledLine]) -> "Text":
    """Lines in colour, for a rich console."""
    from rich.text import Text

    return Text("\n").join(Text.assemble(*line) for line in styled_lines)


def printable(text: str) -> str:
    """`text` with its control characters spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def listing(items: Sequence[str], most: int = 4) -> str:
    """The first few of `items`, and how many more there are."""
    if len(items) <= most + 1:
        return ", ".join(items)
    return f"{', '.join(items[:most])} and {len(items) - most} more"


def site_table(sites: Sequence[Mapping[str, Any]]) -> str:
    """The call sites of a trace, each with its first output."""
    names = [site["site"] for site in sites]
    prefix = prefixes.choose(set(names), " ".join(names))
    if prefix is not None:
        sites = [{**site, "site": prefixes.shorten(site["site"], prefix)} for site in sites]
    text = table([["site", "class", "output", "rms", "gradient rms"], *map(_site_row, sites)])
    return text if prefix is None else f"{text}\n{printable(prefixes.legend(prefix))}"


def _site_row(site: Mapping[str, Any]) -> list[str]:
    name = "  " * site["depth"] + printable(_site_name(site["site"]))
    output = f"{site['dtype']} {site['shape']}" if "dtype" in site else ""
    sizes = ["" if site.get(key) is None else f"{site[key]:.3g}" for key in ("rms", "gradient_rms")]
    return [name, printable(site["type"]), output, *sizes]


def _site_name(site: str) -> str:
    return site or "(root)"


def grid(cells: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """A sweep as rows of text: a column for each dtype and device, and a row for each thing that was varied."""
    columns = list(dict.fromkeys((cell["dtype"], cell["device"]) for cell in cells))
    rows = {"": _column_titles(columns)}
    for cell in cells:
        row = rows.setdefault(cell["varied"], ["-"] * len(columns))
        row[columns.index((cell["dtype"], cell["device"]))] = _cell_text(cell)
    return [[label, *row] for label, row in rows.items()]


def _column_titles(columns: list[tuple[str, str]]) -> list[str]:
    several_devices = len({device for _, device in columns}) > 1
    return [f"{dtype} {device}" if several_devices else dtype for dtype, device in columns]


def _cell_text(cell: Mapping[str, Any]) -> str:
    """Such as "2 FAILED, 10 ok"."""
    return ", ".join(f"{cell[key]} {word}" for key, word in _GRID_WORDS.items() if cell[key])


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def lines(report: Mapping[str, Any]) -> Iterator[StyledLine]:
    """The whole report, with a long prefix of its names shortened."""
    prefix = prefixes.choose(prefixes.names_in(report), plain(_body(report)))
    if prefix is not None:
        report = prefixes.shortened(report, prefix)
    yield from _heading(report)
    if prefix is not None:
        yield [("  " + printable(prefixes.legend(prefix)), "dim")]
    yield from _body(report)


def _heading(report: Mapping[str, Any]) -> Iterator[StyledLine]:
    verdict = report["verdict"]
    yield [(verdict.upper(), _COLOURS[verdict]), ("  " + printable(report["title"]), "bold")]
    yield from paragraph(report["summary"], indent=2)
    if report["coverage"]:
        yield [(f"  coverage: {coverage.one_line(report['coverage'])}", "dim")]


def _body(report: Mapping[str, Any]) -> Iterator[StyledLine]:
    for number, finding in enumerate(report["findings"], 1):
        yield []
        yield from _finding_lines(f"{number}.", "bold red", finding)
    for warning in report["warnings"]:
        yield []
        yield from _finding_lines("warning:", "bold yellow", warning)
    if report["grid"]:
        yield []
        for line in table(grid(report["grid"])).splitlines():
            yield [("  " + line, "")]
    if report["notes"]:
        yield []
        for note in report["notes"]:
            yield from paragraph(note, indent=2, label="note: ", style="dim")


def _finding_lines(label: str, style: str, finding: Mapping[str, Any]) -> Iterator[StyledLine]:
    yield [(f"  {label} ", ""), (finding["kind"], style)]
    yield from paragraph(finding["message"], indent=5)
    for label, value in facts(finding):
        yield [(f"     {label:<11}", "dim"), (printable(value), "")]
    if "script" in finding["evidence"]:
        yield [(f"     {'reproduce':<11}", "dim"), (_WHERE_THE_SCRIPT_IS, "")]


def paragraph(text: str, *, indent: int, label: str = "", hanging: int = 0, style: str = "") -> list[StyledLine]:
    """Text wrapped to the width. Later lines are indented past the first one's `label`, and by `hanging` more."""
    wrapped = textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=" " * indent + label,
        subsequent_indent=" " * (indent + len(label) + hanging),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [[(line, style)] for line in wrapped]


def facts(finding: Mapping[str, Any]) -> Iterator[Fact]:
    """The labelled lines under a finding's message."""
    yield from _facts_of_place(finding, finding["evidence"])
    yield from _facts_of_values(finding["evidence"])
    yield from _facts_of_code(finding, finding["evidence"])


def _facts_of_place(finding: Mapping[str, Any], evidence: Mapping[str, Any]) -> Iterator[Fact]:
    if finding["step"] is not None:
        micro_batch = f", micro-batch {evidence['micro_batch']}" if "micro_batch" in evidence else ""
        phase = f" ({finding['phase']})" if finding["phase"] else ""
        yield "step", f"{finding['step']}{micro_batch}{phase}"
    if "property" in evidence:
        also = f" (and so {', '.join(evidence['also_breaks'])})" if "also_breaks" in evidence else ""
        yield "property", evidence["property"] + also
    if "ranks" in evidence:
        yield "ranks", listing(list(map(str, evidence["ranks"])), _MOST_RANKS_SHOWN)
    if "model" in evidence:
        yield "model", str(evidence["model"])
    if finding["site"] is not None:
        yield "site", listing([_site_name(site) for site in sites_of(finding)])
    if finding["names"] and list(finding["names"]) != sites_of(finding):
        yield "tensors", listing(finding["names"])


def sites_of(finding: Mapping[str, Any]) -> list[Any]:
    """All call sites of a finding. One cause in a repeated module has several."""
    return list(finding["evidence"].get("sites", [finding["site"]]))


def _facts_of_values(evidence: Mapping[str, Any]) -> Iterator[Fact]:
    if "input" in evidence:
        yield "input", evidence["input"]
    if "index" in evidence:
        values = f"got {_number(evidence['got'])}"
        if "expected" in evidence:
            values += f", expected {_number(evidence['expected'])}"
        yield "element", f"{evidence['tensor']} at {evidence['index']}: {values}"


def _facts_of_code(finding: Mapping[str, Any], evidence: Mapping[str, Any]) -> Iterator[Fact]:
    if evidence.get("reference_site") not in (None, finding["site"]):
        yield "reference", _site_name(evidence["reference_site"])
    if "node" in evidence:
        yield "node", evidence["node"]
    if "candidate" in evidence and ("reference_site" not in evidence or "candidate_source" in evidence):
        yield "candidate", _site_name(evidence["candidate"]) + _at(evidence.get("candidate_source"), finding["source"])
    if evidence.get("nodes", []) not in ([], [evidence.get("candidate")]):
        yield "nodes", listing(evidence["nodes"], 3)
    if finding["source"]:
        yield "source", finding["source"]
    if evidence.get("called_at") not in (None, finding["source"]):
        yield "called at", evidence["called_at"]


def _at(line: str | None, shown: str | None) -> str:
    return "" if line in (None, shown) else f" at {line}"


def _number(value: Any) -> str:
    if isinstance(value, Mapping):  # a complex number, as JSON holds it
        return f"({_number(value['real'])}, {_number(value['imag'])}j)"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
