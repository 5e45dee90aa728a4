"""What the recorder must know about single operators, beyond what their schemas declare."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures, placement
from gradproof._shadow.tape import flatten
from gradproof._torch import Schema

MASK_LEVEL = -1e8
"""An added constant at or below this is a mask: no score survives beside it in float32."""

_RUNNING_STATISTICS = ("running_mean", "running_var")


def is_uninitialised(info: Schema) -> bool:
    """Whether it returns memory that nothing has written."""
    return info.stock and info.name.removeprefix("new_").startswith("empty")


def is_random(info: Schema, args: Any, kwargs: Any) -> bool:
    """Whether this call draws random numbers."""
    if "nondeterministic_seeded" not in info.tags:
        return False
    if "dropout_p" in info.arguments:
        return bool(info.argument("dropout_p", args, kwargs))
    return bool(info.argument("training", args, kwargs)) if "training" in info.arguments else True


def drops_gradient(info: Schema, followed: bool) -> bool:
    """Whether this random operator sends no gradient to the parameters of its distribution."""
    if info.name == _torch.GAMMA_SAMPLER:
        return not followed
    return info.name.removesuffix("_") in _torch.SAMPLERS


def running_statistics(info: Schema, args: Any, kwargs: Any) -> list[Tensor]:
    """The running mean and variance of batch norm, which it updates without always declaring it."""
    if "batch_norm" not in info.name or "backward" in info.name or "running_mean" not in info.arguments:
        return []
    return flatten([info.argument(name, args, kwargs) for name in _RUNNING_STATISTICS])


def steering(info: Schema, tensors: list[Tensor]) -> list[int]:
    """Which of its tensors decide a shape. A replay must see these as the real run did."""
    if info.name in _torch.BOOLEAN_INDEXING:
        return [i for i, tensor in enumerate(tensors) if i and tensor.dtype == torch.bool]
    if "dynamic_output_shape" not in info.tags:
        return []
    by_value = "nonzero" in info.name or "unique" in info.name
    return [i for i, tensor in enumerate(tensors) if by_value or not measures.is_float(tensor.dtype)]


def softened_mask(info: Schema, tensors: list[Tensor], live: list[bool]) -> tuple[int, Tensor] | None:
    """For an addition of a mask, which tensor that is, and a gentler one with the same effect on a softmax.

    Beside a mask of -1e9 even float64 has no room for a small step, so a fully masked row would look like noise.
    """
    if info.name not in ("add", "add_", "baddbmm") or len(tensors) < 2 or live.count(False) != 1:
        return None
    index = live.index(False)
    mask = tensors[index]
    if index != 1 if info.name == "add_" else index != 0 and info.name == "baddbmm":
        return None
    if not mask.is_floating_point() or mask.numel() < 2 or mask.layout != torch.strided or mask.dtype.itemsize < 2:
        return None
    low, high = (float(end) for end in mask.aminmax())
    if not low <= MASK_LEVEL < high:
        return None
    mask = measures.wide(mask)
    hidden = (mask <= MASK_LEVEL) & mask.isfinite()
    if not hidden.any():
        return None
    scores = max(measures.peak(measures.finite(tensor)) for i, tensor in enumerate(tensors) if i != index)
    return index, torch.where(hidden, -(1e3 + 4 * scores) * (1 + (mask / MASK_LEVEL).log()), mask)


def altered_gradient(info: Schema, args: Any, kwargs: Any) -> tuple[str, Callable[[Tensor], Tensor]] | None:
    """For an operator that alters the gradient of its first argument on purpose: the feature, and the alteration."""
    if info.name in _torch.ON_SYMMETRIC_MATRICES:
        return "a matrix that is taken to be symmetric", lambda change: (change + change.mH) / 2
    if info.name not in _torch.EMBEDDINGS:
        return None
    weight, indices = args[0], placement.moved(args[1]).reshape(-1).long()
    padding = info.argument("padding_idx", args, kwargs) if info.name == "embedding" else None
    padded = padding is not None and padding >= 0 and bool((indices == padding).any())
    by_frequency = bool(info.argument("scale_grad_by_freq", args, kwargs))
    if not (padded or by_frequency):
        return None
    factor = torch.ones(len(weight), dtype=torch.float64, device=indices.device)
    if by_frequency:
        factor /= indices.bincount(minlength=len(weight)).clamp(min=1)
    if padded:
        factor[padding] = 0
    return " and ".join(["padding_idx"] * padded + ["scale_grad_by_freq"] * by_frequency), factor[:, None].mul
