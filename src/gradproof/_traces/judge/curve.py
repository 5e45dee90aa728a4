"""`report.drift`: how far apart two runs are at each step."""

import math
from typing import Any

from gradproof._compare.drift.step import StepComparison, overall_error
from gradproof._report.words import amounts

Point = dict[str, Any]

_MOST_POINTS = 5


def point(step: StepComparison) -> Point | None:
    """The relative errors of the weights, the output and the gradients, as far as both runs have them."""
    found: Point = {}
    if step.parameters:
        found["weights"] = overall_error(map(step.values, step.parameters))
    if step.tops:
        found["output"] = output_error(step)
    if all(run.has_gradients for run in step.runs) and not step.overflowed:
        found["gradients"] = gradient_error(step)
    return {"step": step.number, **found} if found else None


def output_error(step: StepComparison) -> float:
    """The largest error in what the last call of a micro-batch returned."""
    return step.largest_error(tensor for top in step.tops for pair in top.children[-1:] for tensor in pair.outputs)


def gradient_error(step: StepComparison) -> float:
    """The error of all the parameters' gradients together."""
    return overall_error(step.weight_gradients(each) for each in step.weights if not each.candidate.buffer)


def describe(points: list[Point]) -> str | None:
    """A note with a few of the points, the last among them. None if there is no drift."""
    key, noun = ("weights", "weights") if any("weights" in each for each in points) else ("output", "outputs")
    points = [each for each in points if key in each]
    stride = max(1, math.ceil((len(points) - 1) / _MOST_POINTS))
    shown = points[:-1:stride] + points[-1:]
    if not any(each[key] for each in shown):
        return None
    sizes = amounts([each[key] for each in shown])
    figures = ", ".join(f"{size} at step {each['step']}" for size, each in zip(sizes, shown, strict=True))
    return f"The runs drift apart from rounding alone. The {noun} differ by {figures}."
