"""The history of a training run, arranged for `history.js` to draw."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gradproof._views import terminal

Point = Mapping[str, Any]


def for_script(report: Mapping[str, Any]) -> dict[str, Any]:
    """The "plots", each with its "steps" and its "lines" of one value for each step, and the "marks" across them."""
    history = report["history"]
    plots = {key: _plot_of_one_line(history, key) for key in ("loss", "rate", "gradient_norm")}
    plots["updates"] = _plot_of_layers(report)
    return {"first": history[0]["step"], "last": history[-1]["step"], "plots": plots, "marks": _marks(report)}


def _plot_of_one_line(history: Sequence[Point], key: str) -> dict[str, Any]:
    measured = [point for point in history if point.get(key) is not None]
    line = {"values": [_rounded(point[key]) for point in measured]}
    return {"steps": [point["step"] for point in measured], "lines": [line] if measured else []}


def _plot_of_layers(report: Mapping[str, Any]) -> dict[str, Any]:
    measured = [point for point in report["history"] if point.get("updates")]
    named_by = dict.fromkeys(_named_layers(report["warnings"]), "warning")
    named_by |= dict.fromkeys(_named_layers(report["findings"]), "finding")
    layers = dict.fromkeys(layer for point in measured for layer in point["updates"])
    lines: list[dict[str, Any]] = [
        {
            "name": terminal.printable(layer) or "(root)",
            "namedBy": named_by.get(layer),
            "values": [_rounded(point["updates"].get(layer)) for point in measured],
        }
        for layer in layers
    ]
    # A later line covers an earlier one.
    lines.sort(key=lambda line: [None, "warning", "finding"].index(line["namedBy"]))
    return {"steps": [point["step"] for point in measured], "lines": lines}


def _named_layers(findings: Iterable[Mapping[str, Any]]) -> set[str]:
    """The sites of `findings`, and the owners of their tensors: "fc" for "fc.weight"."""
    layers: set[str] = set()
    for finding in findings:
        paths = [site for site in terminal.sites_of(finding) if site is not None]
        paths += [name.rpartition(".")[0] for name in finding["names"]]
        layers.update(paths)
        if model := finding["evidence"].get("model"):  # with several models, a layer's name begins with its model's
            layers.update(f"{model}.{path}" for path in paths)
    return layers


def _marks(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A mark for each finding that has a step, and one for all the warnings of one kind and step."""
    marks = [
        {"step": finding["step"], "of": "finding", "label": f"{number}. {finding['kind']}"}
        for number, finding in enumerate(report["findings"], 1)
        if finding["step"] is not None
    ]
    warnings = Counter((each["step"], each["kind"]) for each in report["warnings"] if each["step"] is not None)
    for (step, kind), count in warnings.items():
        label = f"warning: {kind}" if count == 1 else f"{count} warnings: {kind}"
        marks.append({"step": step, "of": "warning", "label": label})
    return marks


def _rounded(value: float | str | None) -> float | str | None:
    """To six digits, which halves the size of a page with many layers. "nan", "inf", "-inf" and None stay."""
    return float(f"{value:.6g}") if isinstance(value, float) else value
