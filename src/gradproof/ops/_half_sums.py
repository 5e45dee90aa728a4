"""Unweighted bags over a half-precision table on the CPU, summed in float32 a block at a time.

A float32 copy of all the rows in use, and then of their gradients, takes longer to allocate and fill than the sums
take. A block stays in the cache. Torch's forward kernel for bfloat16 also sums in float32, but it returns the sum
rounded, which is too early for a mean, and on x86 it rounds ties away from zero, which is a bias.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradproof import _torch

BLOCK_ELEMENTS = 2**20
"""4 MiB in float32. In smaller blocks the calls cost more than the cache saves."""

_USES_PER_ROW = 2
"""From this many entries for each row on, it is quicker to widen the whole table than each entry's row."""

_MOST_ROWS_PER_ENTRY = 8
"""The backward visits every row of the table. With fewer entries it is quicker to copy the rows in use."""


def applies(indices: Tensor, table: Tensor) -> bool:
    """Whether `bag_sums` can be used, and pays."""
    # The blocks' bounds depend on the indices, so no graph can hold them, and a GPU would be waited for at each.
    if torch.compiler.is_compiling() or _torch.is_tracing() or not table.is_cpu:
        return False
    return table.dtype in (torch.bfloat16, torch.float16) and len(table) <= _MOST_ROWS_PER_ENTRY * len(indices)


def bag_sums(indices: Tensor, table: Tensor, offsets: Tensor, padding_idx: int | None) -> Tensor:
    """The sum of each bag in float32. The table's gradient is dense, and is rounded once."""
    if padding_idx is not None:
        indices, offsets = _without_padding(indices, offsets, padding_idx)
    sums: Tensor = _BagSums.apply(table, indices, offsets.long())  # type: ignore[no-untyped-call]
    return sums


def _without_padding(indices: Tensor, offsets: Tensor, padding_idx: int) -> tuple[Tensor, Tensor]:
    kept = indices != padding_idx
    kept_before = F.pad(kept.cumsum(0), (1, 0))
    return indices[kept], kept_before[offsets]


class _BagSums(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(table: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        if len(indices) >= _USES_PER_ROW * len(table):
            return F.embedding_bag(indices, table.float(), offsets, mode="sum")
        return _sums_by_block(table, indices, offsets)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
        table, indices, offsets = inputs
        ctx.save_for_backward(indices, offsets)
        ctx.table_shape, ctx.table_dtype = table.shape, table.dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        indices, offsets = ctx.saved_tensors
        table_grad = grad.new_empty(ctx.table_shape, dtype=ctx.table_dtype)
        _write_row_gradients(table_grad, grad.contiguous(), indices, offsets)
        return table_grad, None, None


def _sums_by_block(table: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """Widen the rows of one block of entries at a time. A bag may span several blocks."""
    sums = table.new_zeros(len(offsets), table.shape[1], dtype=torch.float32)
    bag_of_entry, step = _bag_of_entry(offsets, len(indices)), _rows_per_block(table)
    for start in range(0, len(indices), step):
        rows = table.index_select(0, indices[start : start + step]).float()
        bags = slice(int(bag_of_entry[start]), int(bag_of_entry[start + len(rows) - 1]) + 1)
        starts = (offsets[bags] - start).clamp(min=0)
        sums[bags].add_(F.embedding_bag(torch.arange(len(rows), device=rows.device), rows, starts, mode="sum"))
    return sums


def _write_row_gradients(table_grad: Tensor, grad: Tensor, indices: Tensor, offsets: Tensor) -> None:
    """A row's gradient is itself a bag: the sum of `grad` over the bags that hold the row. Sorting groups those."""
    bags = _bag_of_entry(offsets, len(indices)).index_select(0, indices.argsort(stable=True))
    bounds = F.pad(indices.bincount(minlength=len(table_grad)).cumsum(0), (1, 0))
    step = _rows_per_block(table_grad)
    for first in range(0, len(table_grad), step):
        last = min(first + step, len(table_grad))
        start, end = int(bounds[first]), int(bounds[last])
        table_grad[first:last] = F.embedding_bag(bags[start:end], grad, bounds[first:last] - start, mode="sum")


def _bag_of_entry(offsets: Tensor, index_count: int) -> Tensor:
    lengths = offsets.diff(append=offsets.new_full((1,), index_count))
    return torch.repeat_interleave(lengths, output_size=index_count)


def _rows_per_block(table: Tensor) -> int:
    return max(1, BLOCK_ELEMENTS // table.shape[1])
