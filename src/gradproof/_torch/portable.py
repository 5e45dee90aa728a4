"""Operators that torch has only for some devices or dtypes, written in operators that run anywhere in float64."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, *_: Any) -> Tensor:
    if offs is None:
        result = a @ b
    else:
        ends = offs.tolist()
        parts = list(enumerate(map(slice, [0, *ends], ends)))
        if a.ndim == b.ndim:
            result = torch.stack([a[:, part] @ b[part] for _, part in parts])
        elif a.ndim == 2:
            result = torch.cat([a[part] @ b[i] for i, part in parts] + [a.new_zeros(len(a) - ends[-1], b.shape[2])])
        else:
            rest = a.new_zeros(a.shape[1], b.shape[1] - ends[-1])
            result = torch.cat([a[i] @ b[:, part] for i, part in parts] + [rest], 1)
    return result if bias is None else result + bias


def _linear_backward(x: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]) -> list[Tensor]:
    rows = grad.reshape(-1, grad.shape[-1])
    gradients = [grad @ weight, rows.T @ x.reshape(-1, x.shape[-1]), rows.sum(0)]
    return [gradient for gradient, flag in zip(gradients, wanted, strict=True) if flag]


def _max_pool2d_backward(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    places = aten.max_pool2d_with_indices(x, *options)[1].flatten(-2)
    return x.new_zeros(x.shape).flatten(-2).scatter_add(-1, places, grad.flatten(-2)).view(x.shape)


PORTABLE: dict[str, Callable[..., Any]] = {
    "_grouped_mm": _grouped_mm,  # no float64 kernel
    "linear_backward": _linear_backward,  # only on MPS
    "max_pool2d_backward": _max_pool2d_backward,  # only on MPS
}
"""By the operator's name. Each takes the operator's arguments."""
