"""`Explanation`, and the plain data that its views show."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from gradproof._explain.labels import ExplanationLabels
from gradproof._report import Item, Part, Report, ReportBuilder
from gradproof._report.report import is_json, to_json, write
from gradproof._report.words import listing, percent
from gradproof._views import explanation, html, terminal

_MOST_TOKENS_SHOWN = 4096
_MOST_COLUMNS_SHOWN = 64


class Completeness(NamedTuple):
    """For one class of one row: its `delta`, and why that is too large, if it is."""

    row: int
    delta: float
    reason: str | None


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Explanation:
    """Integrated gradients. Every tensor has the rows in dim 0, and with `target="all"` the classes in dim 1.

    Attributes:
        attributions: For each float input and then each call site in call order, a tensor like its value.
        per_token: The same, with a site's last dimension summed.
        delta: How far each row's attributions are from adding up to `value - baseline_value`, as a share of that.
        converged: Whether every `delta` is within the tolerance. If not, `reason` says why.
        evaluations: The points on the paths, each one forward and backward of one row.
        target: The class that was explained; 0 for a function.
        report: A pass if it converged, and else inconclusive.

    Example:
        >>> import torch
        >>> import gradproof as gp
        >>> explanation = gp.explain(lambda x: x[:, 0] * x[:, 1], torch.tensor([[2.0, 3.0]]))
        >>> explanation.converged, explanation.value.item(), explanation.baseline_value.item()
        (True, 6.0, 0.0)
        >>> explanation.per_token["args[0]"].round(decimals=3)
        tensor([[3., 3.]])
    """

    attributions: dict[str, Tensor]
    per_token: dict[str, Tensor]
    delta: Tensor
    converged: bool
    reason: str | None
    evaluations: int
    value: Tensor
    baseline_value: Tensor
    target: Tensor
    report: Report
    _completeness: list[Completeness]
    _labels: ExplanationLabels

    @property
    def per_feature(self) -> dict[str, Tensor]:
        """The sum of each input's or site's tokens."""
        return {name: tokens.reshape(*self.delta.shape, -1).sum(-1) for name, tokens in self.per_token.items()}

    @property
    def overall(self) -> dict[str, Tensor]:
        """Over all rows, the mean size of each of `per_feature`."""
        return {name: sums.abs().nanmean(0) for name, sums in self.per_feature.items()}

    def to_dict(self) -> dict[str, Any]:
        """The report, with "rows" that hold each feature's total and its tokens."""
        return self.report.to_dict() | {"rows": list(self._rows())}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the explanation to an `.html` or a `.json` file."""
        if is_json(path):
            write(to_json(self.report, {"rows": list(self._rows())}), Path(path))
        else:
            write(explanation.page(self.to_dict()), Path(path))

    def __str__(self) -> str:
        return terminal.plain(explanation.lines(self.to_dict(), coloured=False))

    def __repr__(self) -> str:
        return f"<Explanation of {list(self.attributions)}: {self.report.summary}>"

    def _repr_html_(self) -> str:
        return html.frame(explanation.page(self.to_dict()))

    def _rows(self) -> Iterator[dict[str, Any]]:
        """An entry for each class of each row."""
        targets = self.target.flatten().tolist()
        values = self.value.flatten().tolist()
        baseline_values = self.baseline_value.flatten().tolist()
        scores = {name: tensor.reshape(len(targets), -1) for name, tensor in self.per_token.items()}
        for index, (row, delta, reason) in enumerate(self._completeness):
            yield {
                "row": row,
                "target": targets[index],
                "value": values[index],
                "baseline_value": baseline_values[index],
                "delta": delta,
                "reason": reason,
                "label": self._labels.label(targets[index]),
                "features": [self._feature(name, scores[name][index], row) for name in scores],
            }

    def _feature(self, name: str, scores: Tensor, row: int) -> dict[str, Any]:
        """One input or site of one row. Where it has no tokens, its scores are those of columns."""
        texts = self._labels.tokens(name, row)
        tokens = _columns(scores, self._labels.column_names.get(name)) if texts is None else _tokens(scores, texts)
        return {"name": name, "total": float(scores.sum()), "tokens": tokens, "columns": texts is None}


def _columns(scores: Tensor, names: Sequence[str] | None) -> list[dict[str, Any]]:
    """Many columns without names are more likely pixels or a vector, and are not listed."""
    if names is not None:
        return _tokens(scores, names)
    if not 1 < len(scores) <= _MOST_COLUMNS_SHOWN:
        return []
    return [{"text": f"[{index}]", "score": score} for index, score in enumerate(scores.tolist())]


def _tokens(scores: Tensor, texts: Sequence[str | None]) -> list[dict[str, Any]]:
    """Padding, whose text is None, is shown only where it has a score."""
    if len(texts) > _MOST_TOKENS_SHOWN:
        return []
    scored = zip(texts, scores.tolist(), strict=True)
    return [{"text": text or "", "score": score} for text, score in scored if text is not None or score]


def conclude(results: Sequence[Completeness], tolerance: float, builder: ReportBuilder, title: str) -> Report:
    """A pass if all results are complete, and else inconclusive."""
    incomplete = [result for result in results if result.reason]
    if incomplete:
        doubt = _describe_miss(incomplete)
        builder.doubt(doubt)
        builder.coverage.expect(_items(results))  # so that they are listed in order
        builder.coverage.miss(_items(incomplete), doubt)
    builder.coverage.verify(_items(results), tolerance)
    count = len(builder.coverage.verified(Part.ROW))
    rows = "1 row" if count == 1 else f"{count:,} rows"
    return builder.finish(title, f"The attributions of {rows} add up to the change of the target")


def _items(results: Sequence[Completeness]) -> list[Item]:
    return [Item(Part.ROW, f"row {result.row}") for result in results]


def _describe_miss(incomplete: list[Completeness]) -> str:
    numbers = list(dict.fromkeys(str(result.row) for result in incomplete))
    noun = "row" if len(numbers) == 1 else "rows"
    worst = max(result.delta for result in incomplete)
    extent = f"by up to {percent(worst)}" if math.isfinite(worst) else "altogether"
    return (
        f"The attributions of {noun} {listing(numbers)} miss the change of the target {extent}. {incomplete[0].reason}"
    )
