"""Picks the floating-point values out of whatever a function returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import tree


def float_outputs(result: Any, written: Sequence[tuple[str, Tensor]] = ()) -> list[tuple[str, Tensor]]:
    """Each floating-point tensor of a result once, with its name, and then those that were `written` elsewhere."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in [*tree.tensors(result, "output"), *written]:
        refuse_nested(name, tensor)
        if measures.is_float(tensor.dtype):
            found.setdefault(id(tensor), (name, tensor))
    return [(name, measures.dense(tensor)) for name, tensor in found.values()]


def plain_floats(result: Any) -> list[str]:
    """The names of the floating-point numbers and NumPy arrays in a result."""
    return [name for name, part in tree.walk(result, "output") if _is_plain_float(part)]


def _is_plain_float(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return np.issubdtype(value.dtype, np.inexact)
    return isinstance(value, float | complex)


def refuse_nested(name: str, tensor: Tensor) -> None:
    """The tape knows a tensor by its shape and strides, and a nested one has neither."""
    if tensor.is_nested:
        raise GradproofError(
            f"{name} is a nested tensor, which gradproof cannot follow. Check the same code on a padded batch with a "
            "mask, or on one sequence at a time."
        )
