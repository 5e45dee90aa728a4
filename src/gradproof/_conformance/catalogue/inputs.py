"""The inputs of the catalogue's operators.

Rare options go by keyword and only where they differ from torch's default, so a kernel that lacks one still gets the
other cases. `magnitude` scales the values: small ones show a wrong `eps`, and large ones an overflow.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gradproof._conformance.generated import Make

Call = tuple[tuple[Any, ...], dict[str, Any]] | None


def _shape(ndim: int, rows: int, width: int) -> tuple[int, ...]:
    return (width,) if ndim == 1 else (*(2, 3)[: ndim - 2], rows, width)


def _unusual(**pairs: tuple[Any, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, (value, default) in pairs.items()
        if value is not default and (isinstance(value, Tensor) or value != default)
    }


def gelu(make: Make, rows: int, width: int, approximate: str, ndim: int, magnitude: float) -> Call:
    return (make(_shape(ndim, rows, width), scale=magnitude),), _unusual(approximate=(approximate, "none"))


def swiglu(make: Make, rows: int, width: int, ndim: int, magnitude: float) -> Call:
    return (make(_shape(ndim, rows, width), scale=magnitude), make(_shape(ndim, rows, width))), {}


def softmax(make: Make, rows: int, width: int, dim: int, ndim: int, magnitude: float) -> Call:
    return ((make(_shape(ndim, rows, width), scale=magnitude), dim), {}) if dim < ndim else None


def rms_norm(
    make: Make, rows: int, width: int, weight: bool, eps: float, normalized_dims: int, ndim: int, magnitude: float
) -> Call:
    if normalized_dims > ndim:
        return None
    shape = _shape(ndim, rows, width)
    scales = make(shape[-normalized_dims:], special=False) if weight else None
    return (make(shape, scale=magnitude), list(shape[-normalized_dims:]), scales, eps), {}


def layer_norm(make: Make, bias: bool, mean: float, **others: Any) -> Call:
    made = rms_norm(make, **others)
    if made is None:
        return None
    x, shape, weight, eps = made[0]
    shifted = (x.detach() + mean * others["magnitude"]).requires_grad_()
    return (
        ((shifted, shape, weight, make(shape, special=False) if bias else None, eps), {})
        if shifted.isfinite().all()
        else None
    )


def renorm(make: Make, slices: int, length: int, p: float, dim: int, ndim: int, magnitude: float) -> Call:
    shape = [*(2, 3)[: ndim - 2], length]
    shape.insert(dim % ndim, slices)
    x = make(shape, scale=magnitude).detach()
    # Slices lie well above and well below the limit in turn.
    sizes = torch.tensor([2.0, 0.25], device=make.device).repeat(slices)[:slices].to(make.dtype)
    x = (x.movedim(dim, -1) * sizes).movedim(-1, dim).contiguous().requires_grad_()
    return (x, p, dim, 0.75 * magnitude * max(length * math.prod((2, 3)[: ndim - 2]), 1) ** (1 / p)), {}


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
) -> Call:
    if not classes:
        return None
    extra = (2, 3)[: ndim - 2]
    logits, labels = make(rows, classes, *extra, scale=magnitude), make.indices(classes, rows, *extra)
    if target == "probabilities":
        if ignored is not None:
            return None
        labels = make(logits.shape, grad=False, special=False).softmax(1)
    elif ignored is not None:
        labels[1::3] = ignored
    scales = make(classes, low=0.5, high=2, grad=False, special=False) if weight else None
    return (logits, labels), _unusual(
        weight=(scales, None),
        ignore_index=(-100 if ignored is None else ignored, -100),
        reduction=(reduction, "mean"),
        label_smoothing=(label_smoothing, 0.0),
    )


def rope(make: Make, batch: int, heads: int, positions: int, width: int, interleaved: bool, tables: str) -> Call:
    if width % 2:
        return None
    start = make.indices(1000, (batch, 1, 1, 1) if tables == "for each row" else (1, 1))
    steps = 10_000.0 ** -torch.arange(0, 1, 2 / max(width, 1), device="cpu", dtype=torch.float64)[: width // 2]
    angles = (start.cpu() + torch.arange(positions, device="cpu")[:, None]) * steps
    angles = angles.repeat_interleave(2, -1) if interleaved else torch.cat([angles, angles], -1)
    cos, sin = (table.to(make.dtype).to(make.device) for table in (angles.cos(), angles.sin()))
    args = make(batch, heads, positions, width), cos, sin
    return args, _unusual(interleaved=(interleaved, False))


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
) -> Call:
    if (is_causal and mask) or not width or not heads:
        return None
    count = {"as many": queries, "more": 2 * queries + 3, "fewer": (queries + 1) // 2}[keys]
    query = make(batch, heads * groups, queries, width, scale=magnitude)
    key, value = make(batch, heads, count, width, scale=magnitude), make(batch, heads, count, width)
    attn_mask = None
    if mask is not None:
        attn_mask = make.indices(3, (queries, count) if mask == "boolean" else (batch, 1, queries, count)) > 0
        attn_mask[..., -1:] = True
        attn_mask[..., :1, : count // 2] = False  # as left padding does, which hides whole blocks of keys
        if mask == "with an empty row":
            attn_mask[..., -1:, :] = False
        if mask == "additive":
            attn_mask = make(attn_mask.shape, grad=False, special=False).masked_fill(~attn_mask, -math.inf)
    return (query, key, value), _unusual(
        attn_mask=(attn_mask, None), is_causal=(is_causal, False), scale=(scale, None), enable_gqa=(groups > 1, False)
    )


def matmul(make: Make, m: int, k: int, n: int, operands: str, signs: str) -> Call:
    left, right = {
        "matrices": ((m, k), (k, n)),
        "batches": ((3, m, k), (3, k, n)),
        "batch and matrix": ((2, m, k), (k, n)),
        "broadcast batches": ((2, 1, m, k), (1, 3, k, n)),
        "matrix and vector": ((m, k), (k,)),
        "vector and matrix": ((k,), (k, n)),
        "vectors": ((k,), (k,)),
    }[operands]
    low, high = (0.0, 1.0) if signs == "positive" else (None, None)  # then a narrow sum stops growing
    return (make(left, low=low, high=high), make(right, low=low, high=high)), {}


def _bags(
    make: Make, rows: int, bags: int, length: int, form: str, index_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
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
) -> Call:
    if (
        not rows
        or (weighted and mode != "sum")
        or (include_last_offset and form == "rows")
        or (sparse and mode == "max")
    ):
        return None
    indices, offsets = _bags(make, rows, bags, length, form, index_dtype)
    if include_last_offset and offsets is not None:
        offsets = torch.cat([offsets, offsets.new_tensor([len(indices)])])
    weights = make(indices.shape) if weighted else None
    return (indices, make(rows, width), offsets), {"mode": mode} | _unusual(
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
) -> Call:
    if not rows:
        return None
    indices, offsets = _bags(make, rows, bags, length, form, index_dtype)
    scales = None
    if weights is not None and combiner != "max":
        scales = make(indices.shape) if weights == "of both signs" else make(indices.shape, low=0.25, high=2)
    return (indices, make(rows, width), offsets), {"combiner": combiner} | _unusual(
        weights=(scales, None), padding_idx=(padding_idx, None), sparse=(sparse, False)
    )
