"""Calls a kernel or a reference, forward and backward, and lists what comes back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradproof import _torch
from gradproof._conformance import layouts
from gradproof._conformance.cases import OpArguments
from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import tree, user_code
from gradproof._sources.arrays import to_tensor

_NOT_NUMBERS = "OSUMm"
"""NumPy's letters for objects, strings and times."""

OpResults = list[Tensor | None]
"""The outputs, then the arguments that the reference changes in place, then the gradient of each argument."""


def named_outputs(result: Any) -> list[tuple[str, Tensor]]:
    """Each tensor, array or number that a call returned, as a tensor with its name."""
    found = []
    for name, part in tree.walk(result, "output"):
        if isinstance(part, np.ndarray | np.generic | float | complex):
            if np.asarray(part).dtype.kind not in _NOT_NUMBERS:
                found.append((name, to_tensor(part)))
        elif isinstance(part, Tensor) and (sort := unsupported_sort(part)):
            raise GradproofError(f"The {name} is {sort}, which check_op cannot compare. Return plain tensors.")
        elif isinstance(part, Tensor | int):
            found.append((name, torch.as_tensor(part)))
    return found


def unsupported_sort(tensor: Tensor) -> str | None:
    """What sort of tensor it is, if that can be neither copied into a layout nor compared element by element."""
    if tensor.is_nested:
        return "a nested or jagged tensor"
    if tensor.is_quantized:
        return "a quantized tensor"
    if tensor.is_mkldnn:
        return "an MKL-DNN tensor"
    return "a lazy module's parameter" if torch.nn.parameter.is_lazy(tensor) else None


def forward(
    function: Callable[..., Any], inputs: OpArguments, written: Sequence[int], who: str, keep_strides: bool = False
) -> list[Tensor]:
    """Call a function. Returns its outputs, and then the tensors numbered in `written`, which it changes in place."""
    tensors = list(inputs.tensors)
    for index in written:
        if tensors[index].requires_grad:  # autograd refuses writes into a leaf
            tensors[index] = _same_strides(tensors[index]) if keep_strides else tensors[index].clone()
    result = inputs.replaced(tensors).given_to(function, who)
    return [output for _, output in named_outputs(result)] + [tensors[index] for index in written]


def _same_strides(tensor: Tensor) -> Tensor:
    """A copy within the graph. `clone` would close the gaps between the rows."""
    return layouts.copy_with_layout(tensor, layouts.GIVEN).copy_(tensor)


def backward(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor], tensors: Sequence[Tensor], retain: bool = False
) -> OpResults:
    """The gradient of each tensor; None for one that requires none or gets none."""
    matching = [
        cotangent.to(output.device).to(output.dtype) for cotangent, output in zip(cotangents, outputs, strict=True)
    ]
    dense_outputs = [measures.dense(output) for output in outputs]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    gradients = iter(user_code.backward(dense_outputs, matching, leaves, retain=retain))
    return [next(gradients) if tensor.requires_grad else None for tensor in tensors]


def is_missing_backward(error: user_code.SubjectError) -> bool:
    """Whether a backward's error says that it was never written."""
    cause = error.__cause__
    return isinstance(cause, NotImplementedError) or _torch.is_missing_formula(cause)


def identical(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether two tensors are equal in every element, NaN included."""
    if a is None or b is None:
        return a is b
    a, b = _comparable(a), _comparable(b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


def _comparable(tensor: Tensor) -> Tensor:
    """Sparse, float8 and complex32 tensors lack the operators that compare."""
    tensor = measures.dense(tensor.detach())
    if tensor.dtype == torch.complex32:
        return tensor.to(torch.complex64)
    is_float8 = tensor.dtype.itemsize == 1 and tensor.is_floating_point()
    return tensor.view(torch.uint8) if is_float8 else tensor
