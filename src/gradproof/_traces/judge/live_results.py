"""The numbers, arrays and sparse tensors that a live reference returns. They come from a plain run, not the shadow."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradproof._compare.alignment import CallPair
from gradproof._compare.discrepancy import Cause, Discrepancy
from gradproof._compare.drift import items
from gradproof._compare.drift.items import Reason
from gradproof._compare.drift.step import StepComparison
from gradproof._numerics import measures
from gradproof._numerics.tolerances import drift as rules
from gradproof._report import Kind
from gradproof._run import layout
from gradproof._run.distance import Distance, distance
from gradproof._run.values import Value
from gradproof._traces.judge import results


@dataclass(frozen=True)
class OtherResult(Cause):
    """A result that is no tensor differs."""

    kind = Kind.DIFFERENT_CODE
    name: str
    effect: Distance

    def describe(self) -> str:
        return f"On the same inputs and weights, its {self.name} {self.effect.describe()}."


def has_any(root: CallPair) -> bool:
    """Whether the traced model returned something that only a plain run can be held to."""
    nesting = root.candidate.output_layout
    has_class = any(isinstance(part, dict) and "class" in part for _, part in layout.parts(nesting, "output"))
    has_plain = bool(results.numbers(nesting) or results.texts(nesting))
    return has_class or has_plain or len(root.outputs) < len(root.candidate.outputs)


def first_fault(step: StepComparison, root: CallPair, result: Any) -> Discrepancy | None:
    """Hold the trace to the reference's `result`. The tensors in it tell how far the two runs have drifted."""
    tensors: dict[str, Tensor] = {}
    nesting = layout.flatten_result(result, tensors, is_models=True)
    ours = {name: Value.of(each) for name, each in tensors.items() if not each.is_nested} | results.numbers(nesting)
    traced = root.candidate
    theirs = {name: port.value for name, port in traced.outputs.items()} | results.numbers(traced.output_layout)
    return (
        _other_value(step, root, ours, theirs)
        or results.other_class(root, nesting)
        or results.other_text(step, root, nesting)
    )


def _other_value(
    step: StepComparison, root: CallPair, ours: dict[str, Value], theirs: dict[str, Value]
) -> Discrepancy | None:
    """The first number or array that is further off than the drift of the tensors beside it explains."""
    apart = {
        name: distance(ours[name], each)
        for name, each in theirs.items()
        if name in ours and ours[name].shape == each.shape
    }
    judged = {tensor.name for tensor in root.outputs}
    drift = max((apart[name].relative for name in judged & apart.keys()), default=0.0)
    scale = max((theirs[name].rms for name in judged if theirs[name].is_float), default=0.0)
    limit = rules.forward_limit(measures.eps(step.precision(root)), drift, rules.MOST_INNER_GAIN)
    for name in (name for name in apart if name not in judged):
        item, each = [items.of_output(root.site, name)], apart[name]
        # A small number may be what is left of a sum over larger ones.
        allowed = limit * max(1.0, scale / each.size) if each.size and theirs[name].is_float else 0.0
        if theirs[name].count <= theirs[name].non_finite:
            step.coverage.expect(item, Reason.NOTHING_FINITE)
        elif each.relative <= allowed and ours[name].non_finite == theirs[name].non_finite:
            step.agreed(item, each.relative, allowed)
        elif each.changed and drift:
            step.coverage.miss(item, Reason.UNLIKELY_FLIP)
        else:
            return Discrepancy(
                OtherResult(name, each), "forward", root, evidence={"tensor": name, "error": each.relative}
            )
    return None
