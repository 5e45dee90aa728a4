"""The terminal view. Text from the user's code is never read as markup or as an escape sequence."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.text import Text

WIDTH = 100
_COLOURS = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}

Line = list[tuple[str, str]]


def plain(found: Iterable[Line]) -> str:
    """Lines without colour."""
    return "\n".join("".join(text for text, _ in line) for line in found)


def styled(found: Iterable[Line]) -> "Text":
    """Lines in colour, for a rich console."""
    from rich.text import Text

    return Text("\n").join(Text.assemble(*line) for line in found)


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
    rows = [["site", "class", "output", "rms", "gradient rms"]]
    for site in sites:
        form = f"{site['dtype']} {site['shape']}" if "dtype" in site else ""
        sizes = ["" if site.get(key) is None else f"{site[key]:.3g}" for key in ("rms", "gradient_rms")]
        rows.append(["  " * site["depth"] + printable(site["site"] or "(root)"), printable(site["type"]), form, *sizes])
    return table(rows)


def grid(cells: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """A sweep as rows of text: a column for each dtype and device, and a row for each thing that was varied."""
    columns = list(dict.fromkeys((cell["dtype"], cell["device"]) for cell in cells))
    several = len({device for _, device in columns}) > 1
    rows: dict[str, list[str]] = {"": [f"{dtype} {device}" if several else dtype for dtype, device in columns]}
    for cell in cells:
        words = {"failed": "FAILED", "passed": "ok", "known": "known", "unsupported": "refused"}
        text = ", ".join(f"{cell[key]} {word}" for key, word in words.items() if cell[key])
        rows.setdefault(cell["varied"], ["-"] * len(columns))[columns.index((cell["dtype"], cell["device"]))] = text
    return [[label, *row] for label, row in rows.items()]


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def lines(report: Mapping[str, Any]) -> Iterator[Line]:
    """The report as lines of (text, style)."""
    verdict = report["verdict"]
    yield [(verdict.upper(), _COLOURS[verdict]), ("  " + printable(report["title"]), "bold")]
    yield from paragraph(report["summary"], "  ", "  ", "")
    for number, finding in enumerate(report["findings"], 1):
        yield []
        yield [(f"  {number}. ", ""), (finding["kind"], "bold red")]
        yield from paragraph(finding["message"], "     ", "     ", "")
        for label, value in facts(finding):
            yield [(f"     {label:<11}", "dim"), (printable(value), "")]
    if report["grid"]:
        yield []
        yield from ([("  " + line, "")] for line in table(grid(report["grid"])).splitlines())
    if report["notes"]:
        yield []
    for note in report["notes"]:
        yield from paragraph(note, "  note: ", "        ", "dim")


def paragraph(text: str, first: str, rest: str, style: str) -> Iterator[Line]:
    """Text wrapped to the width, with one indent for the first line and one for the rest."""
    wrapped = textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return ([(line, style)] for line in wrapped)


def facts(finding: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The labelled lines under a finding's message."""
    evidence = finding["evidence"]
    if finding["step"] is not None:
        part = f", micro-batch {evidence['micro_batch']}" if "micro_batch" in evidence else ""
        yield "step", f"{finding['step']}{part} ({finding['phase']})"
    if "ranks" in evidence:
        yield "ranks", listing([str(rank) for rank in evidence["ranks"]], 16)
    if finding["site"] is not None:
        yield "site", listing([site or "(root)" for site in evidence.get("sites", [finding["site"]])])
    if finding["names"]:
        yield "tensors", listing(finding["names"])
    if "input" in evidence:
        yield "input", evidence["input"]
    if "index" in evidence:
        values = f"got {_number(evidence['got'])}"
        if "expected" in evidence:
            values += f", expected {_number(evidence['expected'])}"
        yield "element", f"{evidence['tensor']} at {evidence['index']}: {values}"
    if evidence.get("reference_site") not in (None, finding["site"]):
        yield "reference", evidence["reference_site"] or "(root)"
    if "node" in evidence:
        yield "node", evidence["node"]
    if finding["source"]:
        yield "source", finding["source"]
    if evidence.get("called_at") not in (None, finding["source"]):
        yield "called at", evidence["called_at"]


def _number(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"({_number(value['real'])}, {_number(value['imag'])}j)"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
