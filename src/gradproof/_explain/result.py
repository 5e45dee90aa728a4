"""`Explanation`, and the plain data that its views show."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from gradproof._report import Report, ReportBuilder
from gradproof._report.report import is_json, to_json, write
from gradproof._report.words import amount, percent
from gradproof._views import explanation, html, terminal

_MOST_TOKENS = 4096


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
    _reasons: list[str | None]
    _tokens: Callable[[str, int], list[str | None] | None]
    _label: Callable[[int], str]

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
        write(
            to_json(self.report, {"rows": list(self._rows())}) if is_json(path) else explanation.page(self.to_dict()),
            Path(path),
        )

    def __str__(self) -> str:
        return terminal.plain(explanation.lines(self.to_dict(), coloured=False))

    def __repr__(self) -> str:
        return f"<Explanation of {list(self.attributions)}: {self.report.summary}>"

    def _repr_html_(self) -> str:
        return html.frame(explanation.page(self.to_dict()))

    def _rows(self) -> Iterator[dict[str, Any]]:
        rows = len(self.delta)
        figures = {
            key: getattr(self, key).reshape(rows, -1).tolist() for key in ("target", "value", "baseline_value", "delta")
        }
        for row in range(rows):
            for column, target in enumerate(figures["target"][row]):
                features = [self._feature(name, row, column) for name in self.per_token]
                found = {key: values[row][column] for key, values in figures.items()}
                reason = self._reasons[row * len(figures["target"][row]) + column]
                yield {"row": row, **found, "reason": reason, "label": self._label(target), "features": features}

    def _feature(self, name: str, row: int, column: int) -> dict[str, Any]:
        scores = self.per_token[name][row]
        scores = (scores[column] if self.delta.ndim > 1 else scores).reshape(-1)
        texts = self._tokens(name, row)
        columns = texts is None
        if texts is None:
            texts = [f"[{index}]" for index in range(len(scores))] if 1 < len(scores) <= 64 else []
        shown = zip(texts, scores.tolist(), strict=True) if 0 < len(texts) <= _MOST_TOKENS else ()
        tokens = [{"text": text or "", "score": score} for text, score in shown if text is not None or score]
        return {"name": name, "total": float(scores.sum()), "tokens": tokens, "columns": columns}


def conclude(rows: list[tuple[int, float, str | None]], tolerance: float, builder: ReportBuilder, title: str) -> Report:
    """The report for each (row, delta, reason why that is too large)."""
    failing = [row for row in rows if row[2]]
    if failing:
        numbers, delta = list(dict.fromkeys(str(number) for number, _, _ in failing)), max(row[1] for row in failing)
        miss = f"by up to {percent(delta)}" if math.isfinite(delta) else "altogether"
        where = f"row{'s' * (len(numbers) > 1)} {terminal.listing(numbers)}"
        builder.doubt(f"The attributions of {where} miss the change of the target {miss}. {failing[0][2]}")
    builder.compared(0.0)
    count = len({row[0] for row in rows})
    claim = f"The attributions of {count:,} row{'s' * (count > 1)} add up to the change of the target"
    return builder.finish(title, f"{claim}, within {amount(tolerance)}")
