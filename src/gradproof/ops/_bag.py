"""An embedding bag with weighted combiners, on torch's fused kernel.

That kernel can weigh only a plain sum, so "mean" and "sqrtn" are a weighted sum times a scale for each bag.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gradproof._report import GradproofError
from gradproof.ops import _checks, _half_sums


def embedding_bag(
    indices: Tensor,
    table: Tensor,
    offsets: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    combiner: str = "sum",
    padding_idx: int | None = None,
    sparse: bool = False,
) -> Tensor:
    """Look up bags of rows in a table, and combine each bag into one row.

    An empty bag, or one whose denominator is zero, gives zeros and sends back no gradient. Half precision is summed
    in float32, in the backward too.

    Args:
        indices: int32 or int64. A matrix with a bag in each row, or a vector that `offsets` cuts into bags.
        table: One row for each index.
        offsets: Where each bag starts, from 0. The last bag runs to the end.
        weights: One for each index; 1 when left out.
        combiner: "sum" is Σwe, "mean" is Σwe / Σw, "sqrtn" is Σwe / √Σw², and "max" takes no weights.
        padding_idx: Entries with this index count neither in the sum nor in the denominator.
        sparse: Give the table a sparse gradient.

    Returns:
        One row for each bag, in the table's dtype.

    Raises:
        GradproofError: An argument is invalid. For an index out of range it is an `IndexError` too.

    Example:
        >>> import torch
        >>> import gradproof as gp
        >>> table = torch.tensor([[0.0, 1.0], [4.0, 5.0], [8.0, 9.0]])
        >>> indices, offsets = torch.tensor([0, 1, 2]), torch.tensor([0, 2])  # the bags [0, 1] and [2]
        >>> gp.ops.embedding_bag(indices, table, offsets, weights=torch.tensor([3.0, 1.0, 2.0]), combiner="mean")
        tensor([[1., 2.],
                [8., 9.]])
    """
    _checks.check_tensors(indices, table, offsets, weights)
    padding_idx = _checks.check_options(combiner, padding_idx, len(table))
    if combiner == "max" and weights is not None:
        raise GradproofError("combiner='max' takes no weights. Leave them out, or use 'sum', 'mean' or 'sqrtn'.")
    indices, offsets = _checks.in_range(indices, offsets, len(table))
    indices, offsets = _as_vectors(indices, offsets)
    sum_dtype = torch.promote_types(table.dtype, torch.float32)
    if weights is not None:
        weights = weights.reshape(-1).to(sum_dtype).contiguous()
    if not (len(indices) and len(offsets) and table.shape[1]):
        return _zeros(table, weights, len(offsets), sparse)

    mode = "max" if combiner == "max" else "sum"
    result = _fused_bags(indices, table, offsets, weights, mode, padding_idx, sparse, sum_dtype)
    if combiner in ("mean", "sqrtn"):
        terms = _denominator_terms(indices, weights, padding_idx)
        result = result * _scales(offsets, len(indices), terms, combiner == "sqrtn", sum_dtype)[:, None]
    return result.to(table.dtype)


def _as_vectors(indices: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Flat indices and their offsets, in one dtype and contiguous, which is how the fused kernels read them."""
    if offsets is None:
        offsets = torch.arange(len(indices), device=indices.device) * indices.shape[1]
    return indices.reshape(-1).contiguous(), offsets.to(indices.dtype).contiguous()


def _fused_bags(
    indices: Tensor,
    table: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    mode: str,
    padding_idx: int | None,
    sparse: bool,
    sum_dtype: torch.dtype,
) -> Tensor:
    """The weighted sum or the maximum of each bag, in `sum_dtype`."""
    if mode == "sum" and weights is None and not sparse and _half_sums.applies(indices, table):
        return _half_sums.bag_sums(indices, table, offsets, padding_idx)
    # Torch sums the table's gradient in the table's dtype, and has no sparse gradient for "max". A small table of the
    # rows in use gets around both.
    if table.dtype != sum_dtype or (sparse and mode == "max"):
        used, indices = _rows_in_use(indices, len(table), padding_idx)
        table = F.embedding(used, table, padding_idx, sparse=sparse).to(sum_dtype)
        offsets = offsets.long()
        sparse = False
        if padding_idx is not None:
            padding_idx = 0
    return F.embedding_bag(
        indices, table, offsets, mode=mode, sparse=sparse, per_sample_weights=weights, padding_idx=padding_idx
    )


def _zeros(table: Tensor, weights: Tensor | None, bags: int, sparse: bool) -> Tensor:
    """The result when there is nothing to look up, still part of the graph."""
    nothing = F.embedding(table.new_zeros(0, dtype=torch.int64), table, sparse=sparse and table.shape[1] > 0).sum()
    if weights is not None:
        nothing = nothing + weights[:0].sum().to(table.dtype)
    return nothing + table.new_zeros(bags, table.shape[1])


def _rows_in_use(indices: Tensor, rows: int, padding_idx: int | None) -> tuple[Tensor, Tensor]:
    """The rows in use, each once and the padding first, and the indices into that list.

    The gradient of a repeated index is then summed in the list's dtype, and reaches the table once.
    """
    keys = indices.long()
    if padding_idx is not None:  # as -1 it sorts first, and one is put in front in case no bag has any
        keys = F.pad(torch.where(keys == padding_idx, -1, keys), (1, 0), value=-1)
    if torch.compiler.is_compiling():
        used, places = _unique_with_fixed_size(keys, min(rows, len(keys)))
    else:
        used, places = keys.unique(return_inverse=True)
    if padding_idx is None:
        return used, places
    return torch.where(used < 0, padding_idx, used), places[1:]


def _unique_with_fixed_size(keys: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """`unique` with its inverse, where shapes must not depend on values. Spare places repeat the smallest key."""
    ordered, order = keys.sort()
    ranks = (ordered.diff(prepend=ordered[:1]) != 0).cumsum(0)
    return ordered[:1].repeat(size).scatter(0, ranks, ordered), ranks.scatter(0, order, ranks)


def _denominator_terms(indices: Tensor, weights: Tensor | None, padding_idx: int | None) -> Tensor | None:
    """The weight with which each entry counts in its bag's denominator. None if all count as 1."""
    if padding_idx is None:
        return weights
    kept = indices != padding_idx
    return kept if weights is None else torch.where(kept, weights, 0)


def _scales(offsets: Tensor, index_count: int, terms: Tensor | None, sqrtn: bool, dtype: torch.dtype) -> Tensor:
    """One over each bag's denominator, or 0 where that is 0."""
    lengths = offsets.diff(append=offsets.new_full((1,), index_count))
    wide = dtype if offsets.is_mps else torch.float64  # squares of float32 weights may leave its range
    if terms is None:
        totals = lengths
    else:
        terms = terms.to(wide).square() if sqrtn else terms.to(wide)
        bag_of_entry = torch.repeat_interleave(lengths, output_size=index_count)
        totals = terms.new_zeros(len(offsets)).index_add(0, bag_of_entry, terms)
    safe = torch.where(totals == 0, 1, totals).to(wide)  # 1/0 would give a NaN gradient, even where it is not used
    return torch.where(totals == 0, 0, safe.rsqrt() if sqrtn else safe.reciprocal()).to(dtype)
