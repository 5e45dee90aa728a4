"""Calls a kernel or a reference, forward and backward, and lists what comes back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradproof._conformance.cases import Inputs
from gradproof._numerics import measures
from gradproof._run import tree, user_code

Results = list[Tensor | None]
"""The outputs, then the arguments that the reference changes in place, then the gradient of each argument."""


def outputs_of(result: Any) -> list[tuple[str, Tensor]]:
    """Each tensor, array or number that a call returned."""
    found = []
    for name, part in tree.walk(result, "output"):
        if isinstance(part, np.ndarray | np.generic):
            found.append((name, torch.from_numpy(np.array(part))))
        elif isinstance(part, Tensor | int | float):
            found.append((name, torch.as_tensor(part, dtype=torch.float64 if isinstance(part, float) else None)))
    return found


def evaluate(
    function: Callable[..., Any], inputs: Inputs, written: Sequence[int], what: str
) -> list[tuple[str, Tensor]]:
    """Call a function, and count the arguments that it should change among its outputs."""
    names = [name for name, _ in inputs.tensors()]
    tensors = [t.clone() if i in written and t.requires_grad else t for i, (_, t) in enumerate(inputs.tensors())]
    result = inputs.replaced(tensors).given_to(function, what)
    return outputs_of(result) + [(names[i], tensors[i]) for i in written]


def pull(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor], tensors: Sequence[Tensor], retain: bool = False
) -> Results:
    """The gradient of each tensor that requires one."""
    cotangents = [seed.to(output.device).to(output.dtype) for seed, output in zip(cotangents, outputs, strict=True)]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    found = iter(user_code.backward([measures.dense(output) for output in outputs], cotangents, leaves, retain=retain))
    return [next(found) if tensor.requires_grad else None for tensor in tensors]


def is_refusal(error: user_code.SubjectError) -> bool:
    """Whether a backward's error says that it was never written. For a `custom_op`, torch has no type for that."""
    cause = error.__cause__
    return isinstance(cause, NotImplementedError) or "no autograd formula was registered" in str(cause)


def same(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether two tensors are equal in every element, NaN included."""
    if a is None or b is None:
        return a is b
    a, b = (measures.dense(t.detach()) for t in (a, b))
    a, b = (t.view(torch.uint8) if t.dtype.itemsize == 1 and t.is_floating_point() else t for t in (a, b))
    return (
        a.shape == b.shape
        and a.dtype == b.dtype
        and (torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all()))
    )
