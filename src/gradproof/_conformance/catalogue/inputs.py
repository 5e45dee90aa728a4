"""The inputs of the catalogue's operators.

Rare options go by keyword and only where they differ from torch's default, so a kernel that lacks one still gets the
other cases. `magnitude` scales the values: small ones show a wrong `eps`, and large ones an overflow.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gradproof._conformance.generated import Make

MaybeCall = tuple[tuple[Any, ...], dict[str, Any]] | None
"""The arguments and keywords of a call. None where the sizes and options do not go together."""

_RENORM_MAX_NORM = 0.75
"""`maxnorm`, as a share of the usual norm of a slice."""

_RENORM_SLICE_SCALES = (2.0, 0.25)
"""Slices are scaled by these in turn, so that they lie well above and well below `maxnorm`."""

_ROPE_BASE = 10_000.0
_ROPE_LATEST_START = 1000
_SMALLEST_BAG_WEIGHT = 0.25
"""Positive weights stay away from 0, so that no bag's denominator is tiny."""

_TORCHS_IGNORE_INDEX = -100


def _extra_dims(ndim: int) -> tuple[int, ...]:
    """Small sizes for the dimensions beyond the two that are swept."""
    return (2, 3)[: ndim - 2]


def _shape(ndim: int, rows: int, width: int) -> tuple[int, ...]:
    return (width,) if ndim == 1 else (*_extra_dims(ndim), rows, width)


def _unless_default(**pairs: tuple[Any, Any]) -> dict[str, Any]:
    """Keywords from `name=(value, default)`, without those that have their default."""
    return {name: value for name, (value, default) in pairs.items() if isinstance(value, Tensor) or value != default}


def gelu(make: Make, rows: int, width: int, approximate: str, ndim: int, magnitude: float) -> MaybeCall:
    return (make(_shape(ndim, rows, width), scale=magnitude),), _unless_default(approximate=(approximate, "none"))


def swiglu(make: Make, rows: int, width: int, ndim: int, magnitude: float) -> MaybeCall:
    return (make(_shape(ndim, rows, width), scale=magnitude), make(_shape(ndim, rows, width))), {}


def softmax(make: Make, rows: int, width: int, dim: int, ndim: int, magnitude: float) -> MaybeCall:
    if dim >= ndim:
        return None
    return (make(_shape(ndim, rows, width), scale=magnitude), dim), {}


def rms_norm(
    make: Make, rows: int, width: int, weight: bool, eps: float, normalized_dims: int, ndim: int, magnitude: float
) -> MaybeCall:
    if normalized_dims > ndim:
        return None
    shape = _shape(ndim, rows, width)
    scales = make(shape[-normalized_dims:], special=False) if weight else None
    return (make(shape, scale=magnitude), list(shape[-normalized_dims:]), scales, eps), {}


def layer_norm(make: Make, bias: bool, mean: float, **others: Any) -> MaybeCall:
    made = rms_norm(make, **others)
    if made is None:
        return None
    (x, shape, weight, eps), _ = made
    # Far from zero, a variance that is computed as E[x²] - E[x]² cancels.
    shifted = (x.detach() + mean * others["magnitude"]).requires_grad_()
    if not shifted.isfinite().all():
        return None
    biases = make(shape, special=False) if bias else None
    return (shifted, shape, weight, biases, eps), {}


def renorm(make: Make, slices: int, length: int, p: float, dim: int, ndim: int, magnitude: float) -> MaybeCall:
    slice_shape = [*_extra_dims(ndim), length]
    shape = slice_shape.copy()
    shape.insert(dim % ndim, slices)
    x = make(shape, scale=magnitude).detach()
    scales = torch.tensor(_RENORM_SLICE_SCALES, device=make.device).repeat(slices)[:slices].to(make.dtype)
    x = (x.movedim(dim, -1) * scales).movedim(-1, dim).contiguous().requires_grad_()
    max_norm = _RENORM_MAX_NORM * magnitude * max(math.prod(slice_shape), 1) ** (1 / p)
    return (x, p, dim, max_norm), {}


def cross_entropy(
    make: Make,
    rows: int,
    classes: int,
    reduction: str,
    ignored: int | None,
    label_smoothing: float,
    weight: bool,
    target: str,
    ndim: int,
    magnitude: float,
) -> MaybeCall:
    if not classes:
        return None
    logits = make(rows, classes, *_extra_dims(ndim), scale=magnitude)
    labels = make.indices(classes, rows, *_extra_dims(ndim))
    if target == "probabilities":
        if ignored is not None:
            return None
        labels = make(logits.shape, grad=False, special=False).softmax(1)
    elif ignored is not None:
        labels[1::3] = ignored
    scales = make(classes, low=0.5, high=2, grad=False, special=False) if weight else None
    return (logits, labels), _unless_default(
        weight=(scales, None),
        ignore_index=(_TORCHS_IGNORE_INDEX if ignored is None else ignored, _TORCHS_IGNORE_INDEX),
        reduction=(reduction, "mean"),
        label_smoothing=(label_smoothing, 0.0),
    )


def rope(make: Make, batch: int, heads: int, positions: int, width: int, interleaved: bool, tables: str) -> MaybeCall:
    if width % 2:
        return None
    start = make.indices(_ROPE_LATEST_START, (batch, 1, 1, 1) if tables == "for each row" else (1, 1))
    steps = _ROPE_BASE ** -torch.arange(0, 1, 2 / max(width, 1), device="cpu", dtype=torch.float64)[: width // 2]
    angles = (start.cpu() + torch.arange(positions, device="cpu")[:, None]) * steps
    angles = angles.repeat_interleave(2, -1) if interleaved else torch.cat([angles, angles], -1)
    cos, sin = (table.to(make.dtype).to(make.device) for table in (angles.cos(), angles.sin()))
    args = make(batch, heads, positions, width), cos, sin
    return args, _unless_default(interleaved=(interleaved, False))


def attention(
    make: Make,
    batch: int,
    heads: int,
    queries: int,
    width: int,
    is_causal: bool,
    mask: str | None,
    groups: int,
    keys: str,
    scale: float | None,
    magnitude: float,
) -> MaybeCall:
    if (is_causal and mask) or not width or not heads:
        return None
    count = {"as many": queries, "more": 2 * queries + 3, "fewer": (queries + 1) // 2}[keys]
    query = make(batch, heads * groups, queries, width, scale=magnitude)
    key = make(batch, heads, count, width, scale=magnitude)
    value = make(batch, heads, count, width)
    attn_mask = None if mask is None else _attention_mask(make, mask, batch, queries, count)
    return (query, key, value), _unless_default(
        attn_mask=(attn_mask, None), is_causal=(is_causal, False), scale=(scale, None), enable_gqa=(groups > 1, False)
    )


def _attention_mask(make: Make, form: str, batch: int, queries: int, keys: int) -> Tensor:
    """A mask that hides a third of the keys. Each query sees the last key, unless the form asks for an empty row."""
    visible = make.indices(3, (queries, keys) if form == "boolean" else (batch, 1, queries, keys)) > 0
    visible[..., -1:] = True
    visible[..., :1, : keys // 2] = False  # as left padding does, which hides whole blocks of keys
    if form == "with an empty row":
        visible[..., -1:, :] = False
    if form == "additive":
        return make(visible.shape, grad=False, special=False).masked_fill(~visible, -math.inf)
    return visible


def matmul(make: Make, m: int, k: int, n: int, operands: str, signs: str) -> MaybeCall:
    left, right = {
        "matrices": ((m, k), (k, n)),
        "batches": ((3, m, k), (3, k, n)),
        "batch and matrix": ((2, m, k), (k, n)),
        "broadcast batches": ((2, 1, m, k), (1, 3, k, n)),
        "matrix and vector": ((m, k), (k,)),
        "vector and matrix": ((k,), (k, n)),
        "vectors": ((k,), (k,)),
    }[operands]
    if signs == "positive":  # then a sum in too narrow a dtype stops growing
        return (make(left, low=0, high=1), make(right, low=0, high=1)), {}
    return (make(left), make(right)), {}


def _bags(
    make: Make, rows: int, bags: int, length: int, form: str, index_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """The indices and the offsets of bags that have about `length` entries each."""
    if form == "rows":
        return make.indices(rows, bags, length, dtype=index_dtype), None
    lengths = make.indices(length + 1, bags) + length // 2
    if form == "offsets with empty bags":
        lengths[::3] = lengths[-1:] = 0
    return make.indices(rows, int(lengths.sum()), dtype=index_dtype), (lengths.cumsum(0) - lengths).to(index_dtype)


def embedding_bag(
    make: Make,
    rows: int,
    width: int,
    bags: int,
    length: int,
    mode: str,
    weighted: bool,
    form: str,
    include_last_offset: bool,
    padding_idx: int | None,
    index_dtype: torch.dtype,
    sparse: bool,
) -> MaybeCall:
    torch_refuses = (weighted and mode != "sum") or (sparse and mode == "max")
    if not rows or torch_refuses or (include_last_offset and form == "rows"):
        return None
    indices, offsets = _bags(make, rows, bags, length, form, index_dtype)
    if include_last_offset and offsets is not None:
        offsets = torch.cat([offsets, offsets.new_tensor([len(indices)])])
    weights = make(indices.shape) if weighted else None
    return (indices, make(rows, width), offsets), {"mode": mode} | _unless_default(
        per_sample_weights=(weights, None),
        include_last_offset=(include_last_offset, False),
        padding_idx=(padding_idx, None),
        sparse=(sparse, False),
    )


def weighted_embedding_bag(
    make: Make,
    rows: int,
    width: int,
    bags: int,
    length: int,
    combiner: str,
    weights: str | None,
    form: str,
    padding_idx: int | None,
    index_dtype: torch.dtype,
    sparse: bool,
) -> MaybeCall:
    if not rows:
        return None
    indices, offsets = _bags(make, rows, bags, length, form, index_dtype)
    scales = None
    if weights is not None and combiner != "max":
        scales = (
            make(indices.shape) if weights == "of both signs" else make(indices.shape, low=_SMALLEST_BAG_WEIGHT, high=2)
        )
    return (indices, make(rows, width), offsets), {"combiner": combiner} | _unless_default(
        weights=(scales, None), padding_idx=(padding_idx, None), sparse=(sparse, False)
    )
