"""The float64 form of one operator."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._run import memory
from gradproof._shadow import operators
from gradproof._shadow.tape import Op, Ref, flatten, substitute

aten = torch.ops.aten

_COMMON = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.add.Tensor, aten.mul.Tensor}


class NoFloat64Error(Exception):
    """An operator cannot run in float64. In a stock backward, `forward` names the operator that made the node."""

    def __init__(self, name: str, reason: str, forward: str | None = None) -> None:
        super().__init__(f"{name}: {reason}")
        self.name, self.forward = name, forward


def run(op: Op, tensors: list[Tensor]) -> list[Tensor]:
    """Run `op` with `tensors` in place of its reads."""
    info, supply = _torch.schema(op.func), iter(tensors)
    args, kwargs = substitute((list(op.args), op.kwargs), Ref, lambda _: next(supply))
    args, kwargs = substitute((args, kwargs), torch.dtype, measures.wide_dtype)

    def change(name: str, how: Any) -> None:
        if name in kwargs:
            kwargs[name] = how(kwargs[name])
        elif name in info.arguments[: len(args)]:
            args[info.arguments.index(name)] = how(args[info.arguments.index(name)])

    change("half_to_float", lambda _: False)
    if "attention" in info.name:
        if not all(tensor.is_cpu for tensor in tensors):  # cuDNN's kernel takes float64 without a word, and gives NaN
            raise NoFloat64Error(info.name, "fused attention on a GPU has no float64 form")
        change("attn_mask", _saturated)
    if op.outs and op.outs[0] is not None and "dtype" in info.arguments[len(args) :] and kwargs.get("dtype") is None:
        if not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
            kwargs["dtype"] = measures.wide_dtype(op.outs[0].dtype)  # instead of the default dtype
    elif "pointwise" in info.tags and op.outs and op.outs[0] is not None and op.outs[0].dtype.is_floating_point:
        args = _promoted(args, tensors)
    func = _torch.PORTABLE.get(info.name, op.func)
    if (room := _room(op, tensors)) is not None:
        func, kwargs = _torch.overloads(op.func), kwargs | {"out": room}
    try:
        result = flatten(func(*args, **kwargs))
    except (RuntimeError, IndexError, TypeError) as error:
        raise NoFloat64Error(info.name, str(error).partition("\n")[0], _forward_of(op)) from error
    return [tensor.zero_() for tensor in result] if operators.is_uninitialised(info) else result


def without_out(op: Op) -> Op | None:
    """The same call without its `out=` arguments, if it has any."""
    outs = _torch.schema(op.func).outs
    if not outs:
        return None
    kwargs = {name: value for name, value in op.kwargs.items() if name not in outs}
    reads = op.reads[: len(op.reads) - len(op.writes)]
    return dataclasses.replace(op, func=_torch.overloads(op.func), kwargs=kwargs, reads=reads, writes=[], outs=[])


def _forward_of(op: Op) -> str | None:
    origin = op.node.op if op.node is not None else None
    return None if origin is None else _torch.schema(origin.func).name


def _room(op: Op, tensors: list[Tensor]) -> Tensor | None:
    """Memory for the large result of a common operator, since torch's own is slow to fill."""
    if op.func not in _COMMON or (ref := op.outs[0]) is None or ref.buffer.whole or not ref.dtype.is_floating_point:
        return None
    if 8 * ref.buffer.size < memory.HUGE_BYTES or ref.buffer.size != math.prod(ref.shape) or torch.is_grad_enabled():
        return None
    if not all(tensor.dtype == torch.float64 and _torch.is_dense(tensor) for tensor in tensors):
        return None
    return memory.empty([ref.buffer.size], torch.float64, ref.buffer.device).as_strided(ref.shape, ref.stride)


def _promoted(args: list[Any], tensors: list[Tensor]) -> list[Any]:
    """Arithmetic on integers alone, such as `count / 3`, would give the default dtype."""
    if not tensors or any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
        return args
    return [args[0].double(), *args[1:]] if isinstance(args[0], Tensor) else args


def _saturated(mask: Tensor | None) -> Tensor | None:
    """A mask that swallows the scores in float64 as it does in the real run, where a fused backward goes wrong."""
    if mask is None or not mask.is_floating_point() or not mask.numel() or mask.min() > operators.MASK_LEVEL:
        return mask
    return torch.where(mask <= operators.MASK_LEVEL, mask * 1e25, mask)
