"""What an embedding bag refuses, and how it says so."""

import torch
from torch import Tensor

from gradproof._report import GradproofError

COMBINERS = ("sum", "mean", "sqrtn", "max")
_INDEX_DTYPES = (torch.int32, torch.int64)
_TABLE_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class OutOfRangeError(GradproofError, IndexError):
    """An index or an offset points outside its tensor."""


def settings(combiner: str, padding_idx: int | None, rows: int) -> int | None:
    """Validate the options. Returns `padding_idx`, counted from the first row."""
    if combiner not in COMBINERS:
        raise GradproofError(f"combiner must be 'sum', 'mean', 'sqrtn' or 'max', not {combiner!r}.")
    if padding_idx is None:
        return None
    if not isinstance(padding_idx, int) or not -rows <= padding_idx < rows:
        raise OutOfRangeError(f"padding_idx must be one of the table's {rows} rows, not {padding_idx!r}.")
    return padding_idx + rows if padding_idx < 0 else padding_idx


def forms(indices: Tensor, table: Tensor, offsets: Tensor | None, weights: Tensor | None) -> None:
    """Validate types, shapes and devices."""
    if not isinstance(indices, Tensor) or indices.dtype not in _INDEX_DTYPES:
        raise GradproofError(f"indices, the first argument, must be an int32 or int64 tensor, not {_kind(indices)}.")
    if not isinstance(table, Tensor) or table.dtype not in _TABLE_DTYPES or table.ndim != 2:
        raise GradproofError(f"table must be a floating-point matrix with a row for each index, not {_kind(table)}.")
    if offsets is not None and not (
        isinstance(offsets, Tensor) and offsets.dtype in _INDEX_DTYPES and offsets.ndim == 1
    ):
        raise GradproofError(
            f"offsets must be an int32 or int64 vector, not {_kind(offsets)}. Pass weights by keyword."
        )
    if indices.ndim != (2 if offsets is None else 1):
        raise GradproofError(
            f"indices has shape {list(indices.shape)}. Pass a matrix with a bag in each row and no offsets, or a "
            "vector together with the offset at which each bag starts."
        )
    if weights is not None and not (
        isinstance(weights, Tensor) and weights.is_floating_point() and weights.shape == indices.shape
    ):
        raise GradproofError(
            f"weights must be a floating-point tensor shaped like indices, {list(indices.shape)}, not {_kind(weights)}."
        )
    for name, tensor in (("indices", indices), ("offsets", offsets), ("weights", weights)):
        if tensor is not None and tensor.device != table.device:
            raise GradproofError(f"{name} is on {tensor.device} and the table on {table.device}. Move one of them.")


def in_range(indices: Tensor, offsets: Tensor | None, rows: int) -> tuple[Tensor, Tensor | None]:
    """The indices and offsets, once their values are known to be valid. On a GPU a bad one would end the process."""
    if torch.compiler.is_compiling():
        checked, starts = _checked_copies(indices, offsets, rows)
        return checked, None if offsets is None else starts
    if not indices.is_meta:
        _check_values(indices, offsets, rows)
    return indices, offsets


def _check_values(indices: Tensor, offsets: Tensor | None, rows: int) -> None:
    low, high = torch.stack(indices.aminmax()).tolist() if indices.numel() else (0, -1)
    if low < 0 or high >= rows:
        where = ((indices < 0) | (indices.long() >= rows)).nonzero()[0].tolist()
        raise OutOfRangeError(
            f"indices{where} is {int(indices[tuple(where)])}, but the table has {rows} rows. Indices count from 0; "
            "to pad a bag, set a row aside as padding_idx."
        )
    if offsets is not None and len(offsets):
        lengths = offsets.long().diff(append=offsets.new_full((1,), len(indices), dtype=torch.int64))
        if (offsets[0] != 0) | (lengths.min() < 0):
            at = 0 if offsets[0] else int((lengths < 0).nonzero()[0])
            at += bool(lengths[at] < 0 and not offsets[0] and offsets[at] <= len(indices))  # the next one falls
            raise OutOfRangeError(
                f"offsets[{at}] is {int(offsets[at])}. Offsets say where each bag starts, so they must begin at 0, "
                f"never fall, and stay within the {len(indices)} indices."
            )


@torch.library.custom_op("gradproof::checked_bags", mutates_args=())
def _checked_copies(indices: Tensor, offsets: Tensor | None, rows: int) -> tuple[Tensor, Tensor]:
    """The check as an operator. The compiler keeps it, and runs it first, because its results are used."""
    _check_values(indices, offsets, rows)
    return _copies(indices, offsets, rows)


def _copies(indices: Tensor, offsets: Tensor | None, rows: int) -> tuple[Tensor, Tensor]:
    return indices.clone(), indices.new_empty(0) if offsets is None else offsets.clone()


_checked_copies.register_fake(_copies)


def _kind(value: object) -> str:
    return f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
