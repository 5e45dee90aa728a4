"""Inputs made from one of the user's samples, by changing its dtype and those sizes that the reference lets change."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._conformance import resizing
from gradproof._conformance.cases import Case, Inputs, Space
from gradproof._numerics import measures
from gradproof._run import user_code

_MOST_MEMBERS = 7


class Axis(NamedTuple):
    """Dimensions that change together, as (tensor, dim), and whether plain integers of that size follow them."""

    size: int
    members: frozenset[tuple[int, int]]
    numbers: bool = False


@dataclass(kw_only=True)
class Sampled(Space):
    """One sample and its variations."""

    sample: Inputs
    axes: list[Axis] = field(default_factory=list)

    def is_sample(self, case: Case) -> bool:
        same = case.sizes == tuple(self.sizes.values()) and not any(case.starts) and not case.draw
        return same and getattr(torch, case.dtype) == self.given[0]

    def cost(self, sizes: Sequence[int]) -> float:
        elements = sum(math.prod(shape) for shape in self._along(sizes, None))
        return max(elements, math.prod(sorted(max(size, 1) for size in sizes)[-3:]) / 64)

    def build(self, case: Case) -> Inputs | None:
        generator = torch.Generator().manual_seed(hash((self.seed, case.draw)) % 2**63)
        # Another draw starts elsewhere in the sample, so that rows keep their company.
        starts = [start + case.draw * (1 + axis.size // 3) for start, axis in zip(case.starts, self.axes, strict=True)]
        tensors, moves = [], case.device != self.sample.device
        for (_, given), shape, begins in zip(
            self.sample.tensors(), self._along(case.sizes, None), self._along(starts, 0), strict=True
        ):
            tensor: Tensor | None = given.detach()
            if _torch.is_dense(given) and (given.numel() or shape != list(given.shape)):
                tensor = self._resized(given.detach().cpu(), shape, begins, case, generator)
            if (
                tensor is not None
                and case.draw
                and _torch.is_dense(given)
                and given.ndim
                and measures.is_float(given.dtype)
                and not self.axes
            ):
                tensor = tensor.roll(case.draw, 0)
            if tensor is not None and measures.is_float(given.dtype) and given.dtype == self.given[0]:
                tensor = _cast(tensor, getattr(torch, case.dtype))
            if tensor is None:
                return None
            tensors.append(tensor.to(case.device if moves else given.device).requires_grad_(given.requires_grad))
        numbers = {axis.size: size for axis, size in zip(self.axes, case.sizes, strict=True) if axis.numbers}
        made = self.sample.replaced(tensors)
        return Inputs(
            _renumbered(made.args, numbers), {key: _renumbered(value, numbers) for key, value in made.kwargs.items()}
        )

    def _along(self, values: Sequence[int], default: int | None) -> list[list[int]]:
        """For each tensor and dim, the value of its axis; otherwise the default, or its size."""
        found = {member: value for axis, value in zip(self.axes, values, strict=True) for member in axis.members}
        return [
            [found.get((i, dim), size if default is None else default) for dim, size in enumerate(tensor.shape)]
            for i, (_, tensor) in enumerate(self.sample.tensors())
        ]

    def _resized(
        self, tensor: Tensor, shape: list[int], starts: list[int], case: Case, generator: torch.Generator
    ) -> Tensor | None:
        if not tensor.numel():
            return tensor.new_empty(shape)
        if measures.is_float(tensor.dtype):
            return resizing.floats(tensor, shape, starts, generator)
        # Integers are taken for indices into the smallest size that holds them, unless they are far below it.
        top = int(tensor.long().max())
        pairs = [(axis.size, size) for axis, size in zip(self.axes, case.sizes, strict=True) if 0 < top <= axis.size]
        pairs = [pair for pair in pairs if pair[0] <= 8 * (top + 1)] or [(old, min(old, new)) for old, new in pairs]
        is_index = tensor.dtype in (torch.int32, torch.int64) and pairs
        return resizing.integers(tensor, shape, starts, min(pairs) if is_index else None)


def space_of(sample: Inputs, number: int, seed: int, reference: Callable[..., Any]) -> Sampled:
    """Find the sizes of a sample that can change by themselves, by trying them on the reference."""
    tensors = [tensor for _, tensor in sample.tensors()]
    lead = lead_of(sample)
    device = "cpu" if _on_cpu(reference, sample) else sample.device
    space = Sampled(number=number, seed=seed, sizes={}, given=(lead,), sample=sample, fixed=_named(sample, reference))
    groups: dict[int, list[tuple[int, int]]] = {}
    for i, tensor in enumerate(tensors):
        for dim, size in enumerate(tensor.shape if _torch.is_dense(tensor) else ()):
            if size > 1:
                groups.setdefault(size, []).append((i, dim))

    def works(axis: Axis) -> bool:
        space.axes = [axis]
        for size in (axis.size - 1, axis.size // 2, axis.size + 2):
            case = Case(number, measures.dtype_name(lead), device, (size,), (), (0,))
            if size > 1 and (inputs := space.build(case)) is not None and _accepts(reference, inputs):
                return True
        return False

    axes = [axis for size, members in groups.items() for axis in _split(size, members, works)]
    names = [name for name, _ in sample.tensors()]
    space.axes = axes
    space.sizes = {f"{names[min(a.members)[0]]}.shape[{min(a.members)[1]}]": a.size for a in axes}
    return space


def lead_of(sample: Inputs) -> torch.dtype:
    """The dtype that is varied: that of the first floating-point tensor. Tensors in other dtypes keep theirs."""
    tensors = [tensor for _, tensor in sample.tensors()]
    floats = [tensor for tensor in tensors if measures.is_float(tensor.dtype)]
    return next((tensor for tensor in floats if tensor.ndim), (floats or tensors)[0]).dtype


def _on_cpu(reference: Callable[..., Any], sample: Inputs) -> bool:
    """Whether sizes can be tried on the CPU, where an index out of range is only an exception."""
    return sample.device == "cpu" or _accepts(reference, sample.replaced([t.cpu() for _, t in sample.tensors()]))


def _accepts(reference: Callable[..., Any], inputs: Inputs) -> bool:
    try:
        with _torch.eager_if_compiled(), _torch.CheckedSizes():
            inputs.copied().given_to(reference, "The reference")
    except user_code.SubjectError:
        return False
    return True


def _split(size: int, members: list[tuple[int, int]], works: Callable[[Axis], bool]) -> Iterator[Axis]:
    """The smallest sets of dimensions of one size that can change without the others."""
    left = set(members)
    counts = range(1, len(members) + 1) if len(members) <= _MOST_MEMBERS else [len(members)]
    for numbers, count in itertools.product((False, True), counts):
        for chosen in itertools.combinations(sorted(left), count):
            if left.issuperset(chosen) and works(axis := Axis(size, frozenset(chosen), numbers)):
                left -= axis.members
                yield axis


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The tensor in another dtype, unless that cannot hold its values."""
    if dtype == tensor.dtype:
        return tensor
    values, info = measures.finite(measures.wide(tensor)), torch.finfo(dtype)
    if measures.peak(values) > info.max or 0 < measures.rms(values) < info.tiny:
        return None
    return tensor.to(dtype)


def _renumbered(value: Any, numbers: dict[int, int]) -> Any:
    if type(value) in (tuple, list, torch.Size):
        return type(value)([_renumbered(item, numbers) for item in value])
    return numbers.get(value, value) if type(value) is int else value


def _named(sample: Inputs, reference: Callable[..., Any]) -> dict[str, Any]:
    """The arguments that are not tensors, under the reference's names for them."""
    named = {f"args[{i}]": value for i, value in enumerate(sample.args)} | sample.kwargs
    try:
        bound = inspect.signature(reference).bind(*sample.args, **sample.kwargs)
        if not any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in bound.signature.parameters.values()):
            bound.apply_defaults()
            named = dict(bound.arguments)
    except (TypeError, ValueError):
        pass
    return {key: value for key, value in named.items() if isinstance(value, str | int | float | torch.dtype | None)}
