"""What an embedding bag refuses, and how it says so."""

import torch
from torch import Tensor

from gradproof._report import GradproofError

COMBINERS = ("sum", "mean", "sqrtn", "max")
_INDEX_DTYPES = (torch.int32, torch.int64)
_TABLE_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class OutOfRangeError(GradproofError, IndexError):
    """An index or an offset points outside its tensor."""


def check_options(combiner: str, padding_idx: int | None, rows: int) -> int | None:
    """Validate the options. Returns `padding_idx`, counted from the first row."""
    if combiner not in COMBINERS:
        raise GradproofError(f"combiner must be 'sum', 'mean', 'sqrtn' or 'max', not {combiner!r}.")
    if padding_idx is None:
        return None
    if not isinstance(padding_idx, int) or not -rows <= padding_idx < rows:
        raise OutOfRangeError(f"padding_idx must be one of the table's {rows} rows, not {padding_idx!r}.")
    return padding_idx + rows if padding_idx < 0 else padding_idx


def check_tensors(indices: Tensor, table: Tensor, offsets: Tensor | None, weights: Tensor | None) -> None:
    """Validate types, shapes and devices."""
    if not _has_dtype(indices, _INDEX_DTYPES):
        raise GradproofError(
            f"indices, the first argument, must be an int32 or int64 tensor, not {_describe(indices)}."
        )
    if not _has_dtype(table, _TABLE_DTYPES) or table.ndim != 2:
        raise GradproofError(
            f"table must be a floating-point matrix with a row for each index, not {_describe(table)}."
        )
    _check_bags(indices, offsets)
    if weights is not None:
        _check_weights(weights, indices)
    for name, tensor in (("indices", indices), ("offsets", offsets), ("weights", weights)):
        if tensor is not None and tensor.device != table.device:
            raise GradproofError(f"{name} is on {tensor.device} and the table on {table.device}. Move one of them.")


def _check_bags(indices: Tensor, offsets: Tensor | None) -> None:
    if offsets is not None and not (_has_dtype(offsets, _INDEX_DTYPES) and offsets.ndim == 1):
        raise GradproofError(
            f"offsets must be an int32 or int64 vector, not {_describe(offsets)}. Pass weights by keyword."
        )
    if indices.ndim != (2 if offsets is None else 1):
        raise GradproofError(
            f"indices has shape {list(indices.shape)}. Pass a matrix with a bag in each row and no offsets, or a "
            "vector together with the offset at which each bag starts."
        )


def _check_weights(weights: Tensor, indices: Tensor) -> None:
    if not (isinstance(weights, Tensor) and weights.is_floating_point() and weights.shape == indices.shape):
        raise GradproofError(
            f"weights must be a floating-point tensor shaped like indices, {list(indices.shape)}, "
            f"not {_describe(weights)}."
        )


def _has_dtype(value: object, dtypes: tuple[torch.dtype, ...]) -> bool:
    return isinstance(value, Tensor) and value.dtype in dtypes


def in_range(indices: Tensor, offsets: Tensor | None, rows: int) -> tuple[Tensor, Tensor | None]:
    """The indices and offsets, once their values are known to be valid. On a GPU a bad one would end the process."""
    if torch.compiler.is_compiling():
        checked, starts = _checked_copies(indices, offsets, rows)
        return checked, None if offsets is None else starts
    if not indices.is_meta:
        _check_values(indices, offsets, rows)
    return indices, offsets


def _check_values(indices: Tensor, offsets: Tensor | None, rows: int) -> None:
    if indices.numel():
        _check_index_values(indices, rows)
    if offsets is not None and len(offsets):
        _check_offset_values(offsets, len(indices))


def _check_index_values(indices: Tensor, rows: int) -> None:
    low, high = torch.stack(indices.aminmax()).tolist()  # together, so that a GPU is waited for only once
    if low < 0 or high >= rows:
        where = ((indices < 0) | (indices.long() >= rows)).nonzero()[0].tolist()
        raise OutOfRangeError(
            f"indices{where} is {int(indices[tuple(where)])}, but the table has {rows} rows. Indices count from 0; "
            "to pad a bag, set a row aside as padding_idx."
        )


def _check_offset_values(offsets: Tensor, index_count: int) -> None:
    lengths = offsets.long().diff(append=offsets.new_full((1,), index_count, dtype=torch.int64))
    if (offsets[0] != 0) | (lengths.min() < 0):
        at = _first_bad_offset(offsets, lengths, index_count)
        raise OutOfRangeError(
            f"offsets[{at}] is {int(offsets[at])}. Offsets say where each bag starts, so they must begin at 0, "
            f"never fall, and stay within the {index_count} indices."
        )


def _first_bad_offset(offsets: Tensor, lengths: Tensor, index_count: int) -> int:
    if offsets[0] != 0:
        return 0
    # A bag has a negative length if it starts beyond the indices, or else if the next offset falls.
    bag = int((lengths < 0).nonzero()[0])
    return bag if offsets[bag] > index_count else bag + 1


@torch.library.custom_op("gradproof::checked_bags", mutates_args=())
def _checked_copies(indices: Tensor, offsets: Tensor | None, rows: int) -> tuple[Tensor, Tensor]:
    """The check as an operator. The compiler keeps it, and runs it first, because its results are used."""
    _check_values(indices, offsets, rows)
    return _copies(indices, offsets, rows)


def _copies(indices: Tensor, offsets: Tensor | None, rows: int) -> tuple[Tensor, Tensor]:
    # An operator may return neither its inputs nor None.
    return indices.clone(), indices.new_empty(0) if offsets is None else offsets.clone()


_checked_copies.register_fake(_copies)


def _describe(value: object) -> str:
    return f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
