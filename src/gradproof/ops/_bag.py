"""An embedding bag with weighted combiners, on torch's fused kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gradproof._report import GradproofError
from gradproof.ops import _checks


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
    """
    _checks.forms(indices, table, offsets, weights)
    padding_idx = _checks.settings(combiner, padding_idx, len(table))
    if combiner == "max" and weights is not None:
        raise GradproofError("combiner='max' takes no weights. Leave them out, or use 'sum', 'mean' or 'sqrtn'.")
    indices, offsets = _checks.in_range(indices, offsets, len(table))
    if offsets is None:
        offsets = torch.arange(len(indices), device=indices.device) * indices.shape[1]
    # The fused kernels read these as packed memory.
    indices = indices.reshape(-1).contiguous()
    offsets = offsets.to(indices.dtype).contiguous()
    dtype, wide = table.dtype, torch.promote_types(table.dtype, torch.float32)
    weights = None if weights is None else weights.reshape(-1).to(wide).contiguous()
    if not (len(indices) and len(offsets) and table.shape[1]):
        return _zeros(table, weights, len(offsets), sparse)

    kept = None if padding_idx is None else indices != padding_idx
    if dtype != wide or (sparse and combiner == "max"):
        used, indices = _distinct(indices, len(table), padding_idx)
        table = F.embedding(used, table, padding_idx, sparse=sparse).to(wide)
        offsets, padding_idx, sparse = offsets.long(), None if padding_idx is None else 0, False
    mode = "max" if combiner == "max" else "sum"
    result = F.embedding_bag(
        indices, table, offsets, mode=mode, sparse=sparse, per_sample_weights=weights, padding_idx=padding_idx
    )
    if combiner in ("mean", "sqrtn"):
        result = result * _scales(offsets, len(indices), weights, kept, combiner == "sqrtn", wide)[:, None]
    return result.to(dtype)


def _zeros(table: Tensor, weights: Tensor | None, bags: int, sparse: bool) -> Tensor:
    """The result when there is nothing to look up, still part of the graph."""
    nothing = F.embedding(table.new_zeros(0, dtype=torch.int64), table, sparse=sparse and table.shape[1] > 0).sum()
    if weights is not None:
        nothing = nothing + weights[:0].sum().to(table.dtype)
    return nothing + table.new_zeros(bags, table.shape[1])


def _distinct(indices: Tensor, rows: int, padding_idx: int | None) -> tuple[Tensor, Tensor]:
    """The rows in use, each once and the padding first, and the indices into that list.

    The gradient of a repeated index is then summed in the list's dtype, and reaches the table once.
    """
    keys = indices.long()
    if padding_idx is not None:
        keys = F.pad(torch.where(keys == padding_idx, -1, keys), (1, 0), value=-1)
    if torch.compiler.is_compiling():  # shapes must not depend on values, so the list keeps spare places
        ordered, order = keys.sort()
        ranks = (ordered.diff(prepend=ordered[:1]) != 0).cumsum(0)
        used = ordered[:1].repeat(min(rows, len(keys))).scatter(0, ranks, ordered)
        places = ranks.scatter(0, order, ranks)
    else:
        used, places = keys.unique(return_inverse=True)
    return (used, places) if padding_idx is None else (torch.where(used < 0, padding_idx, used), places[1:])


def _scales(
    offsets: Tensor, count: int, weights: Tensor | None, kept: Tensor | None, root: bool, dtype: torch.dtype
) -> Tensor:
    """One over each bag's denominator, or 0 where that is 0."""
    totals = lengths = offsets.diff(append=offsets.new_full((1,), count))
    exact = dtype if offsets.is_mps else torch.float64  # squares of float32 weights may leave its range
    terms = kept if weights is None else weights if kept is None else torch.where(kept, weights, 0)
    if terms is not None:
        terms = terms.to(exact).square() if root else terms.to(exact)
        bags = torch.repeat_interleave(lengths, output_size=count)
        totals = terms.new_zeros(len(offsets)).index_add(0, bags, terms)
    safe = torch.where(totals == 0, 1, totals).to(exact)
    return torch.where(totals == 0, 0, safe.rsqrt() if root else safe.reciprocal()).to(dtype)
