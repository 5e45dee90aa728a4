"""An explanation in the terminal and in HTML: tokens coloured by their attribution, and a bar for each feature."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from gradproof._views import html, terminal
from gradproof._views.terminal import Line, printable

_TERMINAL_ROWS, _PAGE_ROWS, _TOP = 20, 2000, 10

Data = Mapping[str, Any]


def lines(data: Data, coloured: bool) -> Iterator[Line]:
    """Without colour, each token has its number behind it."""
    yield from terminal.lines(data)
    rows = data["rows"]
    for row in rows[:_TERMINAL_ROWS]:
        yield []
        yield [(f"  {_heading(row)}", "bold"), (f"  {_figures(row)}", "dim")]
        for feature in row["features"]:
            yield [(f"    {printable(feature['name'])}  ", "dim"), (f"{feature['total']:+.3g}", "")]
            yield from _token_lines(feature["tokens"], _loudest(row), coloured)
    if len(rows) > _TERMINAL_ROWS:
        yield from [[], [(f"  {len(rows) - _TERMINAL_ROWS:,} more are in the output of --html and --json.", "dim")]]
    for label, summary in summaries(rows).items():
        yield from [[], [(f"  {printable(label)}, over {summary['count']:,} rows", "bold")]]
        for title, bars in summary["charts"].items():
            yield from terminal.paragraph(
                f"{title}: " + ", ".join(f"{n} {v:+.3g}" for n, v in bars), "    ", "      ", ""
            )


def page(data: Data) -> str:
    """The explanation as a whole document."""
    rows = [
        row | {"heading": _heading(row), "figures": _figures(row), "loudest": _loudest(row)}
        for row in data["rows"][:_PAGE_ROWS]
    ]
    text: str = html.template("explanation.html").render(
        report=data,
        rows=rows,
        hidden=len(data["rows"]) - len(rows),
        summaries=summaries(data["rows"]),
        share=_share,
        style=html.asset("report.css"),
    )
    return text


def summaries(rows: list[Data]) -> dict[str, dict[str, Any]]:
    """For each class with several rows: the mean size of each feature, and the tokens that weigh most in all."""
    groups: dict[str, list[Data]] = {}
    for row in rows:
        groups.setdefault(row["label"], []).append(row)
    found = {}
    several = [item for item in groups.items() if len(item[1]) > 1]
    for label, group in sorted(several, key=lambda item: -len(item[1]))[:_TOP]:
        features: dict[str, float] = {}
        tokens: dict[str, float] = {}
        for feature in (feature for row in group for feature in row["features"] if math.isfinite(feature["total"])):
            features[feature["name"]] = features.get(feature["name"], 0.0) + abs(feature["total"]) / len(group)
            for token in feature["tokens"]:
                key = token["text"] if len(group[0]["features"]) == 1 else f"{feature['name']} {token['text']}"
                score = abs(token["score"]) if feature["columns"] else token["score"]
                tokens[key] = tokens.get(key, 0.0) + score / len(group)
        strongest = sorted((item for item in tokens.items() if item[1]), key=lambda item: -abs(item[1]))[:_TOP]
        charts = {
            "mean size of each feature": list(features.items()),
            "strongest tokens (mean) or columns (mean size)": strongest,
        }
        found[label] = {"count": len(group), "charts": {title: bars for title, bars in charts.items() if bars}}
    return found


def _heading(row: Data) -> str:
    return printable(f"Row {row['row']}: {row['label']}")


def _figures(row: Data) -> str:
    return f"{row['value']:.4g}, from {row['baseline_value']:.4g} at the baseline; delta {row['delta']:.2%}"


def _loudest(row: Data) -> float:
    return max((abs(token["score"]) for feature in row["features"] for token in feature["tokens"]), default=0.0)


def _share(value: float, largest: float) -> float:
    share = abs(value) / largest if largest else 0.0
    return min(share, 1.0) if math.isfinite(share) else 0.0


def _token_lines(tokens: list[Data], loudest: float, coloured: bool) -> Iterator[Line]:
    line: Line = []
    width = 0
    for token in tokens:
        text, fade = printable(token["text"]), round(255 - 170 * _share(token["score"], loudest))
        colour = (
            f"rgb({fade},{(255 + fade) // 2},255)" if token["score"] > 0 else f"rgb(255,{(255 + 2 * fade) // 3},{fade})"
        )
        part = (
            (text, f"black on {colour}")
            if coloured
            else (f"{text} ({token['score']:+.2g})" if token["score"] else text, "")
        )
        if line and width + len(part[0]) > terminal.WIDTH - 8:
            yield [("     ", ""), *line]
            line, width = [], 0
        line += [(" ", ""), part]
        width += len(part[0]) + 1
    if line:
        yield [("     ", ""), *line]
