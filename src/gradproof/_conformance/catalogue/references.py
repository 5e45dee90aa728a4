"""The catalogue's operators, written to be read. They take torch's arguments."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_GELU_CUBIC = 0.044715
"""The coefficient of x³ in GELU's approximation by tanh."""

_RENORM_EPS = 1e-7
"""What torch adds to a norm before it divides by it."""


def in_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compute half precision in float32 and round once at the end, as a good kernel does."""

    @functools.wraps(function)
    def widened(*args: Any, **kwargs: Any) -> Tensor:
        floats = [
            value for value in (*args, *kwargs.values()) if isinstance(value, Tensor) and value.is_floating_point()
        ]
        wide = torch.promote_types(floats[0].dtype, torch.float32)

        def widen(value: Any) -> Any:
            return value.to(wide) if isinstance(value, Tensor) and value.is_floating_point() else value

        result = function(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()})
        return result.to(kwargs.get("dtype") or floats[0].dtype)

    return widened


@in_float32
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """`torch.matmul`."""
    return input @ other


@in_float32
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`F.gelu`."""
    if approximate == "tanh":
        return input * (1 + torch.tanh(math.sqrt(2 / math.pi) * (input + _GELU_CUBIC * input**3))) / 2
    return input * (1 + torch.erf(input / math.sqrt(2))) / 2


@in_float32
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`F.silu(gate) * up`."""
    return gate * torch.sigmoid(gate) * up


def _minus_max(input: Tensor, dim: int) -> Tensor:
    """A shift that keeps `exp` from overflowing, and changes no softmax."""
    return input - input.detach().amax(dim, keepdim=True) if input.numel() else input


@in_float32
def log_softmax(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """`F.log_softmax`."""
    shifted = _minus_max(input, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@in_float32
def softmax(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """`F.softmax`."""
    powers = _minus_max(input, dim).exp()
    return powers / powers.sum(dim, keepdim=True)


@in_float32
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`F.layer_norm`."""
    dims = list(range(-len(normalized_shape), 0))
    result = rms_norm(input - input.mean(dims, keepdim=True), normalized_shape, weight, eps)
    return result if bias is None else result + bias


@in_float32
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`F.rms_norm`."""
    if tuple(normalized_shape) != input.shape[-len(normalized_shape) :]:
        raise ValueError(f"normalized_shape {list(normalized_shape)} is not the end of the shape {list(input.shape)}")
    dims = list(range(-len(normalized_shape), 0))
    if eps is None:
        eps = torch.finfo(input.dtype).eps
    result = input * (input.square().mean(dims, keepdim=True) + eps).rsqrt()
    return result if weight is None else result * weight


@in_float32
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """`torch.renorm`: scale down each slice along `dim` whose norm is above `maxnorm`."""
    others = [other for other in range(input.ndim) if other != dim % input.ndim]
    norms = torch.linalg.vector_norm(input, p, others, keepdim=True)
    return input * torch.where(norms > maxnorm, maxnorm / (norms + _RENORM_EPS), 1.0)


@in_float32
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.cross_entropy`, for class indices and for probabilities."""
    class_dim = min(1, input.ndim - 1)
    surprise = -log_softmax(input, class_dim).movedim(class_dim, -1)
    classes = surprise.shape[-1]
    weight = surprise.new_ones(classes) if weight is None else weight
    if target.is_floating_point():
        smoothed = target.movedim(class_dim, -1) * (1 - label_smoothing) + label_smoothing / classes
        losses = (surprise * weight * smoothed).sum(-1)
        total = losses.new_tensor(losses.numel())
    else:
        counted = target != ignore_index
        labels = torch.where(counted, target, 0)
        losses = surprise.gather(-1, labels[..., None])[..., 0] * weight[labels]
        if label_smoothing:
            losses = (1 - label_smoothing) * losses + label_smoothing * (surprise * weight).mean(-1)
        losses = torch.where(counted, losses, 0)
        total = (weight[labels] * counted).sum()
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / total}[reduction]


@in_float32
def rope(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotary embedding. `cos` and `sin` broadcast against `input`, as in transformers' `apply_rotary_pos_emb`.

    Element i of the last dimension turns with element i + width / 2, or with its neighbour if `interleaved`.
    """
    if interleaved:
        turned = torch.stack([-input[..., 1::2], input[..., 0::2]], -1).flatten(-2)
    else:
        half = input.shape[-1] // 2
        turned = torch.cat([-input[..., half:], input[..., :half]], -1)
    return input * cos + turned * sin


@in_float32
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention` without dropout. A query that sees no key gives zeros."""
    if dropout_p:
        raise ValueError("dropout is random, so it has no reference; pass dropout_p=0")
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    visible = torch.ones_like(scores, dtype=torch.bool)
    if is_causal:
        visible = visible.tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = visible & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
        visible = visible & (attn_mask != -math.inf)
    blind = ~visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible, -math.inf).masked_fill(blind, 0)  # a row of -inf would give NaN
    return softmax(scores, -1).masked_fill(blind, 0) @ value


@in_float32
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """`F.embedding_bag`."""
    if include_last_offset and offsets is not None:
        offsets = offsets[:-1]
    return _bags(input, weight, offsets, per_sample_weights, mode, padding_idx)


def weighted_embedding_bag(
    indices: Tensor,
    table: Tensor,
    offsets: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    combiner: str = "sum",
    padding_idx: int | None = None,
    sparse: bool = False,
) -> Tensor:
    """`gp.ops.embedding_bag`."""
    return in_float32(_bags)(indices, table, offsets, weights, combiner, padding_idx)


def _bags(
    indices: Tensor,
    table: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    combiner: str,
    padding_idx: int | None,
) -> Tensor:
    if offsets is None:
        offsets = torch.arange(len(indices), device=table.device) * indices.shape[1]
    indices = indices.flatten().long()
    weights = table.new_ones(len(indices)) if weights is None else weights.flatten()
    bag = torch.bucketize(torch.arange(len(indices), device=table.device), offsets.long().contiguous(), right=True) - 1
    kept = bag >= 0 if padding_idx is None else (bag >= 0) & (indices != padding_idx % len(table))
    rows = table.index_select(0, indices[kept])
    weights = weights[kept, None]
    bag = bag[kept]

    def per_bag(values: Tensor) -> Tensor:
        return values.new_zeros(len(offsets), values.shape[1]).index_add(0, bag, values)

    if combiner == "max":
        tops = rows.new_full((len(offsets), rows.shape[1]), -math.inf)
        return torch.where(per_bag(weights) > 0, tops.scatter_reduce(0, bag[:, None].expand_as(rows), rows, "amax"), 0)
    if combiner == "sum":
        return per_bag(weights * rows)
    total = per_bag({"mean": weights, "sqrtn": weights.square()}[combiner])
    safe = torch.where(total == 0, 1, total)  # dividing by 0 would give a NaN gradient, even where it is not used
    return torch.where(total == 0, 0, per_bag(weights * rows) / (safe if combiner == "mean" else safe.sqrt()))
