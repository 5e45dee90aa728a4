"""An explanation in the terminal and in HTML: tokens coloured by their attribution, and a bar for each feature."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gradproof._views import html, terminal
from gradproof._views.terminal import StyledLine, printable

_MOST_ROWS_IN_TERMINAL = 20
_MOST_ROWS_ON_PAGE = 2000
_MOST_CLASSES_SUMMARISED = 10
_MOST_TOKENS_SUMMARISED = 10

_TOKENS_INDENT = ("     ", "")
_TOKENS_WIDTH = terminal.WIDTH - 8
_DEEPEST_TINT = 170
"""How far the strongest token's colour is from white, out of 255. Black text must stay legible on it."""

Data = Mapping[str, Any]
"""`Explanation.to_dict()`, or one of its rows, features or tokens."""

Bars = list[tuple[str, float]]


@dataclass(frozen=True)
class _ClassSummary:
    """Charts by title, over the `count` rows in which one class was explained."""

    label: str
    count: int
    charts: dict[str, Bars]


def lines(data: Data, coloured: bool) -> Iterator[StyledLine]:
    """Without colour, each token has its number behind it."""
    yield from terminal.lines(data)
    rows = data["rows"]
    for row in rows[:_MOST_ROWS_IN_TERMINAL]:
        yield []
        yield from _row_lines(row, coloured)
    if len(rows) > _MOST_ROWS_IN_TERMINAL:
        yield []
        yield [(f"  {len(rows) - _MOST_ROWS_IN_TERMINAL:,} more are in the output of --html and --json.", "dim")]
    for summary in _summaries(rows):
        yield []
        yield from _summary_lines(summary)


def page(data: Data) -> str:
    """The explanation as a whole document."""
    rows = [
        row | {"heading": _heading(row), "figures": _figures(row), "largest_score": _largest_score(row)}
        for row in data["rows"][:_MOST_ROWS_ON_PAGE]
    ]
    text: str = html.template("explanation.html").render(
        report=data,
        rows=rows,
        hidden=len(data["rows"]) - len(rows),
        summaries=_summaries(data["rows"]),
        share=_share,
        style=html.asset("report.css"),
    )
    return text


def _summaries(rows: list[Data]) -> list[_ClassSummary]:
    """For the classes with several rows, the most frequent first."""
    by_label: dict[str, list[Data]] = {}
    for row in rows:
        by_label.setdefault(row["label"], []).append(row)
    groups = sorted(by_label.values(), key=len, reverse=True)
    return [_summary(group) for group in groups[:_MOST_CLASSES_SUMMARISED] if len(group) > 1]


def _summary(rows: list[Data]) -> _ClassSummary:
    features = [feature for row in rows for feature in row["features"] if math.isfinite(feature["total"])]
    has_several_features = len(rows[0]["features"]) != 1
    charts = {}
    if sizes := _mean_sizes(features, len(rows)):
        charts["mean size of each feature"] = sizes
    if strongest := _strongest_tokens(features, len(rows), name_the_feature=has_several_features):
        charts["strongest tokens or columns (mean over all rows)"] = strongest
    return _ClassSummary(rows[0]["label"], len(rows), charts)


def _mean_sizes(features: list[Data], rows: int) -> Bars:
    means: dict[str, float] = defaultdict(float)
    for feature in features:
        means[feature["name"]] += abs(feature["total"]) / rows
    return list(means.items())


def _strongest_tokens(features: list[Data], rows: int, name_the_feature: bool) -> Bars:
    """A word keeps its sign. That of a column changes with the column's value, so there the sizes are averaged."""
    means: dict[str, float] = defaultdict(float)
    for feature in features:
        prefix = f"{feature['name']} " if name_the_feature else ""
        for token in feature["tokens"]:
            score = abs(token["score"]) if feature["columns"] else token["score"]
            means[prefix + token["text"]] += score / rows
    strongest = sorted(means, key=lambda text: -abs(means[text]))[:_MOST_TOKENS_SUMMARISED]
    return [(text, means[text]) for text in strongest if means[text]]


def _heading(row: Data) -> str:
    return printable(f"Row {row['row']}: {row['label']}")


def _figures(row: Data) -> str:
    return f"{row['value']:.4g}, from {row['baseline_value']:.4g} at the baseline; delta {row['delta']:.2%}"


def _largest_score(row: Data) -> float:
    return max((abs(token["score"]) for feature in row["features"] for token in feature["tokens"]), default=0.0)


def _share(value: float, largest: float) -> float:
    """The strength of a colour or the length of a bar, from 0 to 1."""
    share = abs(value) / largest if largest else 0.0
    return min(share, 1.0) if math.isfinite(share) else 0.0


def _row_lines(row: Data, coloured: bool) -> Iterator[StyledLine]:
    yield [(f"  {_heading(row)}", "bold"), (f"  {_figures(row)}", "dim")]
    largest = _largest_score(row)
    for feature in row["features"]:
        yield [(f"    {printable(feature['name'])}  ", "dim"), (f"{feature['total']:+.3g}", "")]
        yield from _wrapped([_styled_token(token, largest, coloured) for token in feature["tokens"]])


def _summary_lines(summary: _ClassSummary) -> Iterator[StyledLine]:
    yield [(f"  {printable(summary.label)}, over {summary.count:,} rows", "bold")]
    for title, bars in summary.charts.items():
        values = ", ".join(f"{name} {value:+.3g}" for name, value in bars)
        yield from terminal.paragraph(f"{title}: {values}", indent=4, hanging=2)


def _styled_token(token: Data, largest: float, coloured: bool) -> tuple[str, str]:
    text, score = printable(token["text"]), token["score"]
    if coloured:
        return text, f"black on {_background(score, largest)}"
    if score:
        return f"{text} ({score:+.2g})", ""
    return text, ""


def _background(score: float, largest: float) -> str:
    """From white towards blue for a token that raises the target, and towards orange for one that lowers it."""
    faded = round(255 - _DEEPEST_TINT * _share(score, largest))
    if score > 0:
        return f"rgb({faded},{(255 + faded) // 2},255)"
    return f"rgb(255,{(255 + 2 * faded) // 3},{faded})"


def _wrapped(tokens: StyledLine) -> Iterator[StyledLine]:
    """The tokens with spaces between them, on as many lines as they need."""
    line: StyledLine = []
    width = 0
    for text, style in tokens:
        if line and width + len(text) > _TOKENS_WIDTH:
            yield [_TOKENS_INDENT, *line]
            line = []
            width = 0
        line += [(" ", ""), (text, style)]
        width += len(text) + 1
    if line:
        yield [_TOKENS_INDENT, *line]
