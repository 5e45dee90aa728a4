"""Hands each fault that the search found in the shadow to the diagnosis, with the line that is likely at fault."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._compare.alignment import CallPair
from gradproof._compare.changed_weights import blame_weights, weights_at_fault
from gradproof._compare.common_causes import OverwritesGradient
from gradproof._compare.diagnosis import WrongBackward, diagnose
from gradproof._compare.discrepancy import Cause, Describable, Discrepancy, TensorName
from gradproof._compare.exact.backward import BackwardFault, Overwrite
from gradproof._compare.exact.forward import ForwardFault
from gradproof._compare.exact.precision import LocalError
from gradproof._compare.exact.shadows import Shadows, ShadowValues
from gradproof._compare.mismatch import Mismatch, Symptom
from gradproof._compare.roles import CANDIDATE, REFERENCE, Both
from gradproof._numerics import masks, measures, patterns
from gradproof._report import Kind
from gradproof._report.words import amount
from gradproof._run import evidence
from gradproof._run.distance import Distance
from gradproof._run.values import Value
from gradproof._shadow.calls import mark_of
from gradproof._shadow.tape import Node, Op, Ref

_PURE_FACTOR = 1e-6
"""In exact arithmetic a stray factor leaves no more than this share of the error unexplained."""


@dataclass(frozen=True)
class OtherFormula(Cause):
    """The general cause of a forward that differs in the shadow."""

    kind = Kind.DIFFERENT_CODE
    next_step = "Compare its forward with the reference's."
    symptom: Symptom

    def describe(self) -> str:
        return f"This site's own code is at fault: on the same inputs and in exact arithmetic, {self.symptom}."


@dataclass(frozen=True)
class Excess:
    """How far a tensor is off in the real run, beside what rounding to a dtype costs the reference."""

    error: float
    honest: float
    dtype: torch.dtype

    def describe(self) -> str:
        """Finish the sentence "The tensor ..."."""
        times = f"{self.error / self.honest:,.0f} times"
        return f"is off by {amount(self.error)}, {times} what {measures.dtype_name(self.dtype)} costs the reference"


@dataclass(frozen=True)
class LostPrecision(Cause):
    """The formula is the same, and the real run is less accurate."""

    kind = Kind.LOST_PRECISION
    symptom: Symptom

    def describe(self) -> str:
        return f"The formula is the same, but this site loses precision: {self.symptom}. Compute it in a wider dtype."


@dataclass(frozen=True)
class OpaqueOutput(Cause):
    """The real run is off, in a site that the shadow cannot follow."""

    kind = Kind.DIFFERENT_CODE
    symptom: Symptom

    def describe(self) -> str:
        return (
            f"On the same inputs {self.symptom}. Part of it runs outside torch, so formula and rounding cannot be told "
            "apart."
        )


class OpaqueGradient(OpaqueOutput):
    """The same for a gradient."""

    kind = Kind.DIFFERENT_GRADIENT


class _NotZero:
    def describe(self) -> str:
        return "is not zero, and the reference's is"


def of_forward(shadows: Shadows, fault: ForwardFault, expected: ShadowValues) -> Discrepancy:
    """The cause of a tensor that differs in exact arithmetic."""
    pair, (at, tensor) = fault.pair, fault.seen
    right = expected[mark_of(tensor.reference)]
    weights = shadows.weights.sites[pair]
    mismatch = Mismatch(
        alignment=shadows.alignment,
        pair=pair,
        tensor=TensorName(tensor.name, child=None if at is pair else at.site),
        effect=_forward_effect(fault, right),
        error=fault.error,
        values=None if fault.got is None else Both(right, fault.got).map(Value.of),
        precision=shadows.precision,
        changed_weights=weights.changed,
        spare_weights=weights.spare,
        regrouped=weights.regrouped,
        source=parting_line(shadows, pair),
        evidence={"gap": fault.error, **({} if fault.got is None else worst_element(fault.got, right))},
    )
    return diagnose(mismatch, OtherFormula(mismatch.symptom))


def of_backward(shadows: Shadows, fault: BackwardFault) -> Discrepancy:
    """The cause of a gradient that differs in exact arithmetic."""
    node = _last_custom_node(shadows, fault.pair)
    facts: dict[str, Any] = {} if node is None else {"node": node.name}
    if isinstance(fault, Overwrite):
        return Discrepancy(OverwritesGradient(), "backward", fault.pair, source=_line_of(fault.op), evidence=facts)
    expected, got = values = fault.values
    mismatch = Mismatch(
        alignment=shadows.alignment,
        pair=fault.pair,
        tensor=fault.tensor,
        effect=patterns.find(got, expected, [("that tensor", tuple(got.shape))])
        if measures.norm(expected)
        else _NotZero(),
        error=fault.error,
        values=values.map(Value.of),
        precision=shadows.precision,
        names=fault.weights,
        source=_backward_line(shadows, fault.pair, node),
        evidence=facts | {"gap": fault.error, **measures.worst_element(got, expected)},
    )
    return diagnose(mismatch, WrongBackward(mismatch.symptom))


def of_local_error(shadows: Shadows, each: LocalError, opaque: bool) -> Discrepancy:
    """The cause of a site that is less accurate than the reference in the same precision."""
    if changed := weights_at_fault(shadows.alignment, each.pair, shadows.weights.sites[each.pair].changed, each.error):
        return blame_weights(shadows.alignment, changed, each.pair)
    symptom = Symptom(each.tensor, Excess(each.error, each.honest, shadows.precision))
    cause: Cause = LostPrecision(symptom)
    if each.tensor.gradient and (opaque or any(node.opaque for node in shadows.own_nodes(each.pair, CANDIDATE))):
        cause = OpaqueGradient(symptom)
    elif opaque:
        cause = OpaqueOutput(symptom)
    return Discrepancy(
        cause=cause,
        phase="backward" if each.tensor.gradient else "forward",
        pair=each.pair,
        source=parting_line(shadows, each.pair),
        error=each.error,
        evidence={"tensor": each.tensor.label, "error": each.error, "honest": each.honest, **each.evidence},
    )


def _forward_effect(fault: ForwardFault, expected: Tensor) -> Describable:
    if fault.got is not None and fault.got.is_floating_point():
        got = fault.got.to(expected.device)
        factor, error = patterns.best_factor(got, expected), measures.distance(got, expected)
        if factor and measures.distance(got, factor * expected) < _PURE_FACTOR * error:
            return patterns.scaled(factor, [("that tensor", tuple(expected.shape))])
    if not measures.is_float(expected.dtype):
        return Distance(changed=fault.error)
    return Distance(error=fault.error, size=1.0)


def worst_element(got: Tensor, expected: Tensor) -> dict[str, Any]:
    """The evidence of a forward's finding, for tensors of any dtype."""
    got = got.to(expected.device)
    if not measures.is_float(got.dtype):
        return evidence.worst_element(Value.of(expected), Value.of(got))
    both = masks.without_masks(got, expected) if masks.has_mask(expected) else (got, expected)
    return measures.worst_element(*both)


def _line_of(op: Op) -> str | None:
    return None if op.place.line is None else str(op.place.line)


def parting_line(shadows: Shadows, pair: CallPair) -> str | None:
    """The candidate's first line that runs an operator which the reference does not run at that point."""
    ops = Both(shadows.own_ops(pair, REFERENCE), shadows.own_ops(pair, CANDIDATE))
    ours, theirs = ops.map(lambda side: [op for op in side if _torch.schema(op.func).name not in _torch.COPIES])
    for index, op in enumerate(theirs):
        if index >= len(ours) or gist(op) != gist(ours[index]):
            return _line_of(op)
    return shadows.alignment.modules(pair).candidate.source or next(map(_line_of, theirs), None)


def gist(op: Op) -> Hashable:
    """An operator with its plain arguments and the shapes of its tensors."""
    return op.func, _plain(op.args), _plain([op.kwargs[key] for key in sorted(op.kwargs)])


def _plain(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, Ref):
        return value.shape
    return value if isinstance(value, int | float | str) else None


def _last_custom_node(shadows: Shadows, pair: CallPair) -> Node | None:
    """Of the pair's own code, or else of any site within it."""
    own = [node for node in shadows.own_nodes(pair, CANDIDATE) if node.custom]
    nodes = own or [node for inner in pair.walk() for node in shadows.own_nodes(inner, CANDIDATE) if node.custom]
    return nodes[-1] if nodes else None


def _backward_line(shadows: Shadows, pair: CallPair, custom: Node | None) -> str | None:
    """The custom backward, or else a hook that ran in the site's backward, or else the site's `forward`."""
    if custom is not None:
        return None if custom.defined_at is None else str(custom.defined_at)
    tape = shadows.models.candidate.tape
    for op in tape.ops(range(tape.forward_end, len(tape.entries))):
        if op.node is not None and op.place.line != op.node.place.line and pair.site in op.place.stack:
            return _line_of(op)
    return shadows.alignment.modules(pair).candidate.source
