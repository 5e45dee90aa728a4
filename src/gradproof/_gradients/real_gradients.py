"""Compares the gradients of two real runs that ought to be the same."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._shadow.recording import Leaf, Recording

Gradients = Sequence[Tensor | None]


class ChangedGradient(NamedTuple):
    """A leaf whose gradient is another in the second run."""

    leaf: Leaf
    got: Tensor
    expected: Tensor
    relative_error: float

    def evidence(self) -> dict[str, Any]:
        """The element that shows it best."""
        return {"tensor": self.leaf.name, **measures.worst_element(self.got, self.expected)}


def changed(recording: Recording, got: Gradients, expected: Gradients) -> list[ChangedGradient]:
    """The leaves whose gradients differ by more than another order of the sums explains, the worst first."""
    if all(map(_have_same_bits, got, expected)):  # the usual case
        return []
    limit = tolerances.rounding_limit(measures.eps(recording.lowest_dtype))
    largest = max((measures.rms(measures.dense(each)) for each in expected if each is not None), default=0.0)
    found = []
    for leaf, one, other in zip(recording.leaves, got, expected, strict=True):
        if one is None and other is None:
            continue
        one, other = _or_zeros(one, leaf), _or_zeros(other, leaf)
        error = measures.distance(one, other)
        size = tolerances.gradient_size(measures.norm(other), other.numel(), largest)
        if error > limit * size:
            found.append(ChangedGradient(leaf, one, other, error / (size or error)))
    return sorted(found, key=lambda each: each.relative_error, reverse=True)


def names(changes: Sequence[ChangedGradient]) -> tuple[str, ...]:
    """As a finding lists them."""
    return tuple(each.leaf.name for each in changes)


def _or_zeros(gradient: Tensor | None, leaf: Leaf) -> Tensor:
    return torch.zeros_like(leaf.tensor) if gradient is None else measures.dense(gradient)


def _have_same_bits(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.layout == other.layout == torch.strided and one.device == other.device and torch.equal(one, other)
