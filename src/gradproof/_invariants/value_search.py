"""Finds the call at which two jobs part, by values alone, so that no axes have to be matched.

In the plain job, the elements that *count* are those with a gradient from the outputs that were compared. A call is
right if each of those occurs among the values of its module in the varied job. From the root, the search opens the
first wrong child. If that was given wrong values, its parent is to blame.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gradproof._invariants import outcomes
from gradproof._invariants.call_values import LiveCall
from gradproof._invariants.inputs import select
from gradproof._numerics import measures
from gradproof._run.model import Port

Side = Literal["inputs", "outputs"]


def all_calls(calls: Iterable[LiveCall]) -> Iterator[LiveCall]:
    """These and all within them."""
    return (call for top in calls for call in top.walk())


def ports(call: LiveCall, side: Side) -> list[Port]:
    """Its inputs or its outputs."""
    named: Mapping[str, Port] = getattr(call, side)
    return list(named.values())


class Pools:
    """All values that each module took or gave in the varied job, or with `gradients` the gradients of those."""

    def __init__(self, calls: Iterable[LiveCall], tolerance: float, gradients: bool = False) -> None:
        self._tolerance = tolerance
        self._tensors: defaultdict[tuple[str, Side], list[Tensor]] = defaultdict(list)
        self._sorted: dict[tuple[str, Side], Tensor] = {}
        for call in all_calls(calls):
            for side in ("inputs", "outputs"):
                values = (port.gradient if gradients else port.value for port in ports(call, side))
                self._tensors[call.path, side] += [value.tensor() for value in values if value is not None]

    def has_all(self, call: LiveCall, side: Side, tensor: Tensor) -> bool:
        """Whether each finite element occurs."""
        wanted, pool = _flat(tensor), self._pool(call.path, side)
        wanted = wanted[wanted != 0]
        if not len(wanted) or not len(pool):
            return not len(wanted)
        above = torch.searchsorted(pool, wanted).clamp(max=len(pool) - 1)
        distance = torch.minimum((pool[above] - wanted).abs(), (pool[(above - 1).clamp(min=0)] - wanted).abs())
        return bool((distance <= self._tolerance * (wanted.abs() + outcomes.typical_size(wanted))).all())

    def is_empty(self, call: LiveCall, side: Side) -> bool:
        """Whether the varied job has nothing there."""
        return not self._tensors[call.path, side]

    def _pool(self, path: str, side: Side) -> Tensor:
        if (path, side) not in self._sorted:
            parts = [torch.empty(0, dtype=torch.float64, device="cpu"), *map(_flat, self._tensors[path, side])]
            self._sorted[path, side] = torch.cat(parts).sort().values
        return self._sorted[path, side]


def _flat(tensor: Tensor) -> Tensor:
    values = measures.real(tensor).flatten().cpu().double()
    return values[values.isfinite()]


@dataclass(frozen=True)
class Counting:
    """Which elements of the plain job count.

    Attributes:
        by_gradient: Only those with a gradient. Otherwise no gradients are known.
        unchanged: Where both jobs have the same shapes: the size of the axis along which their inputs differ, and the
            places on it where they do not. No tensor's axes are known, so each dim of that size is cut to those.
        fewest_indices: Integers count too if there are this many, as there are of positions.
        skips_scalars: A single number does not count, since a micro-batch's loss is rightly not the batch's.
    """

    by_gradient: bool
    unchanged: tuple[int, Sequence[int]] | None = None
    fewest_indices: int | None = None
    skips_scalars: bool = False

    def elements(self, port: Port, gradient_port: Port) -> Tensor | None:
        """Those of a port that count, by the gradient of `gradient_port`. None if there is none."""
        tensor = port.value.tensor()
        if not measures.is_float(tensor.dtype) or (self.skips_scalars and tensor.numel() == 1):
            return None
        if not self.by_gradient:
            return self._unchanged_part(tensor)
        if gradient_port.gradient is None:
            return None
        counted = self._unchanged_part(tensor)[self._unchanged_part(gradient_port.gradient.tensor()).abs() > 0]
        return counted if len(counted) else None

    def _unchanged_part(self, tensor: Tensor) -> Tensor:
        if self.unchanged is not None:
            size, places = self.unchanged
            for dim in [dim for dim, each in enumerate(tensor.shape) if each == size]:
                tensor = select(tensor, dim, places)
        return tensor


class ForwardSearch:
    """The search of this file's docstring, among some outermost calls of the plain job."""

    def __init__(self, calls: Sequence[LiveCall], pools: Pools, counting: Counting) -> None:
        self._calls = calls
        self._pools = pools
        self._counting = counting
        self._harmless: set[type] = set()
        self._harmless_values: list[Tensor] = []
        for parent in all_calls(calls):
            self._find_harmless(parent)

    def first_wrong(self, calls: Sequence[LiveCall]) -> LiveCall | None:
        """Among siblings. Where a call may return only a loss, it is wrong if any within it is."""
        for call in (call for call in calls if type(call.module) not in self._harmless):
            parts = call.walk() if self._counting.skips_scalars else [call]
            if any(self.is_wrong(part, "outputs") for part in parts):
                return call
        return None

    def descend(self, top: LiveCall) -> list[LiveCall]:
        """From a wrong call down to the one that is to blame."""
        stack = [top]
        while (child := self.first_wrong(stack[-1].children)) is not None and not self.is_wrong(child, "inputs"):
            stack.append(child)
        if not stack[-1].children:  # a table that is given wrong positions is not to blame
            while len(stack) > 1 and self._has_wrong_indices(stack[-1]):
                stack.pop()
        return stack

    def right_calls(self) -> list[LiveCall]:
        """Those that have elements that count, all of which occur."""
        return list(filter(self._is_right, all_calls(self._calls)))

    def is_wrong(self, call: LiveCall, side: Side) -> bool:
        """Whether some element that counts does not occur."""
        for port in ports(call, side):
            if side == "inputs" and any(_are_same(port.value.tensor(), each) for each in self._harmless_values):
                continue
            values = self._counting.elements(port, _gradient_port(call, port))
            if values is not None and not self._pools.has_all(call, side, values):
                return True
        return False

    def _is_right(self, call: LiveCall) -> bool:
        has_any = any(self._counting.elements(port, port) is not None for port in call.outputs.values())
        return has_any and not self.is_wrong(call, "outputs")

    def _find_harmless(self, parent: LiveCall) -> None:
        """Rotary angles differ under left padding, and yet the attention around them or after them is right."""
        for index, child in enumerate(parent.children):
            is_table = not child.children and next(child.module.parameters(), None) is None
            if not is_table or not self.is_wrong(child, "outputs") or self.is_wrong(child, "inputs"):
                continue
            users = [parent, *(each for each in parent.children[index + 1 :] if _takes_output_of(each, child))]
            if any(map(self._is_right, users)):
                self._harmless.add(type(child.module))
                self._harmless_values += [port.value.tensor() for port in child.outputs.values()]

    def _has_wrong_indices(self, call: LiveCall) -> bool:
        fewest = self._counting.fewest_indices
        tensors = [port.value.tensor() for port in call.inputs.values()]
        indices = [each for each in tensors if not measures.is_float(each.dtype) and each.dtype != torch.bool]
        return any(
            not self._pools.has_all(call, "inputs", each) for each in indices if fewest and each.numel() >= fewest
        )


def _gradient_port(call: LiveCall, port: Port) -> Port:
    """An input that a call changes in place hears of no gradient, so its output stands in."""
    if port.gradient is not None or not port.requires_grad or not getattr(call.module, "inplace", False):
        return port
    return next((each for each in call.outputs.values() if each.value.shape == port.value.shape), port)


def _are_same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype and torch.equal(first, second)


def _takes_output_of(call: LiveCall, other: LiveCall) -> bool:
    outputs = [port.value.tensor() for port in other.outputs.values()]
    return any(_are_same(port.value.tensor(), output) for port in call.inputs.values() for output in outputs)


def in_backward(calls: Sequence[LiveCall], gradients: Pools) -> list[LiveCall]:
    """From an outermost call down to the last that sends back a wrong gradient. If it was given one, its parent."""

    def has_wrong_gradient(call: LiveCall) -> bool:
        return any(is_wrong_gradient(each, side, gradients) for each in call.walk() for side in ("inputs", "outputs"))

    stack: list[LiveCall] = []
    while child := next(filter(has_wrong_gradient, reversed(stack[-1].children if stack else calls)), None):
        if is_wrong_gradient(child, "outputs", gradients):
            break
        stack.append(child)
    return stack


def is_wrong_gradient(call: LiveCall, side: Side, gradients: Pools, with_scalars: bool = False) -> bool:
    """Whether an element of the gradients at one side of a call does not occur."""
    if side == "inputs" and gradients.is_empty(call, side):  # none was asked for, so the cut lies further back
        return False
    tensors = [port.gradient.tensor() for port in ports(call, side) if port.gradient is not None]
    return any(not gradients.has_all(call, side, each) for each in tensors if with_scalars or each.numel() > 1)
