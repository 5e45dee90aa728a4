"""The float64 form of one operator.

Mostly that is the same operator on float64 tensors. This file has the exceptions: the arguments that name a dtype, the
operators that would fall back on the default dtype, and fused attention.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._numerics.tolerances.masks import MASK_LEVEL
from gradproof._run import memory
from gradproof._shadow import operators
from gradproof._shadow.operands import flatten, substitute
from gradproof._shadow.tape import Op, Ref

aten = torch.ops.aten

_PREALLOCATED = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.add.Tensor, aten.mul.Tensor}
"""The operators that make most of a model's large tensors, and take `out=`."""

_MASK_SATURATION = 1e25
"""Takes a mask at `MASK_LEVEL` so far down that no score survives beside it in float64 either."""


class NoFloat64Error(Exception):
    """An operator cannot run in float64. In a stock backward, `forward` names the operator that made the node."""

    def __init__(self, name: str, reason: str, forward: str | None = None) -> None:
        super().__init__(f"{name}: {reason}")
        self.name = name
        self.forward = forward


def run(op: Op, tensors: list[Tensor]) -> list[Tensor]:
    """Run `op` with `tensors` in place of its reads."""
    schema = _torch.schema(op.func)
    args, kwargs = _float64_arguments(op, schema, tensors)
    func = _torch.PORTABLE.get(schema.name, op.func)
    out = _preallocated_result(op, tensors) if op.func in _PREALLOCATED else None
    if out is not None:
        func = _torch.overloads(op.func)
        kwargs["out"] = out
    try:
        results = flatten(func(*args, **kwargs))
    except (RuntimeError, IndexError, TypeError) as error:
        if memory.is_failed_allocation(error):
            raise
        first_line = str(error).partition("\n")[0]
        raise NoFloat64Error(schema.name, first_line, _forward_of(op)) from error
    if operators.is_uninitialised(schema):
        return [tensor.zero_() for tensor in results]
    return results


def without_out(op: Op) -> Op | None:
    """The same call without its `out=` arguments, if it has any."""
    outs = _torch.schema(op.func).outs
    if not outs:
        return None
    kwargs = {name: value for name, value in op.kwargs.items() if name not in outs}
    reads = op.reads[: len(op.reads) - len(op.writes)]  # `out=` tensors come last
    return dataclasses.replace(op, func=_torch.overloads(op.func), kwargs=kwargs, reads=reads, writes=[], outs=[])


def _float64_arguments(op: Op, schema: _torch.Schema, tensors: list[Tensor]) -> tuple[list[Any], dict[str, Any]]:
    """Fresh arguments for `op`, with `tensors` for its refs and with nothing left that asks for a narrower dtype."""
    supply = iter(tensors)
    args, kwargs = without_narrow_dtypes(schema, *substitute((op.args, op.kwargs), Ref, lambda _: next(supply)))
    if "attention" in schema.name:
        if not all(tensor.is_cpu for tensor in tensors):  # cuDNN's kernel takes float64 without a word, and gives NaN
            raise NoFloat64Error(schema.name, "fused attention on a GPU has no float64 form")
        _change_argument(schema, args, kwargs, "attn_mask", _saturated)
    result = op.outs[0] if op.outs else None
    if result is not None and not _any_float(tensors):
        avoid_default_dtype(schema, args, kwargs, result.dtype)
    return args, kwargs


def without_narrow_dtypes(schema: _torch.Schema, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Fresh arguments, of which none asks for less than float64."""
    wide_args, wide_kwargs = substitute((list(args), kwargs), torch.dtype, measures.wide_dtype)
    # This is softmax's way to ask for float32.
    _change_argument(schema, wide_args, wide_kwargs, "half_to_float", lambda _: False)
    return wide_args, wide_kwargs


def _change_argument(
    schema: _torch.Schema, args: list[Any], kwargs: dict[str, Any], name: str, change: Callable[[Any], Any]
) -> None:
    """Apply `change` to the argument called `name`, if it was passed."""
    if name in kwargs:
        kwargs[name] = change(kwargs[name])
    elif name in schema.arguments[: len(args)]:
        position = schema.arguments.index(name)
        args[position] = change(args[position])


def _any_float(tensors: list[Tensor]) -> bool:
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)


def avoid_default_dtype(schema: _torch.Schema, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> None:
    """With no floating-point tensor to follow, `torch.ones(3)` or `count / 3` would give float32.

    `dtype` is that of the real run's result.
    """
    if "dtype" in schema.arguments[len(args) :] and kwargs.get("dtype") is None:
        kwargs["dtype"] = measures.wide_dtype(dtype)
    elif "pointwise" in schema.tags and dtype.is_floating_point and args and isinstance(args[0], Tensor):
        args[0] = args[0].double()


def _saturated(mask: Tensor | None) -> Tensor | None:
    """A mask that swallows the scores in float64 as it does in the real run, where a fused backward goes wrong."""
    if mask is None or not mask.is_floating_point() or not mask.numel() or mask.min() > MASK_LEVEL:
        return mask
    return torch.where(mask <= MASK_LEVEL, mask * _MASK_SATURATION, mask)


def _preallocated_result(op: Op, tensors: list[Tensor]) -> Tensor | None:
    """Memory for an operator's result, if that is large, since torch's own is slow to fill."""
    ref = op.outs[0]
    if ref is None or not _is_large_and_packed(ref):
        return None
    if torch.is_grad_enabled():  # autograd refuses `out=`
        return None
    if not all(tensor.dtype == torch.float64 and _torch.is_dense(tensor) for tensor in tensors):
        return None
    return memory.empty([ref.buffer.size], torch.float64, ref.buffer.device).as_strided(ref.shape, ref.stride)


def _is_large_and_packed(ref: Ref) -> bool:
    buffer = ref.buffer
    if buffer.whole or not ref.dtype.is_floating_point:
        return False
    return buffer.size * torch.float64.itemsize >= memory.HUGE_BYTES and buffer.size == math.prod(ref.shape)


def _forward_of(op: Op) -> str | None:
    """For an operator in a stock backward, the name of the forward operator that made its node."""
    if op.node is None or op.node.op is None:
        return None
    return _torch.schema(op.node.op.func).name
