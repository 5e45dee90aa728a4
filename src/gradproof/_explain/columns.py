"""The names of a table's columns: from `columns=`, or from a data frame among the arguments."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradproof._explain.inputs import NamedInputs
from gradproof._report import GradproofError, closest

ColumnNames = dict[str, list[str]]
"""By the name of an input, such as `args[0]`."""


def without_frames(args: Any, kwargs: Any, model: nn.Module) -> tuple[Any, Any, ColumnNames]:
    """The arguments with a tensor in place of each data frame, and the names of those frames' columns."""
    found: ColumnNames = {}

    def converted(name: str, value: Any) -> Any:
        if not _is_frame(value):
            return value
        found[name] = [str(column) for column in value.columns]
        return _as_tensor(value, name, model)

    if _is_frame(args):
        args = (args,)
    if isinstance(args, tuple | list):
        args = tuple(converted(f"args[{position}]", value) for position, value in enumerate(args))
    if isinstance(kwargs, Mapping):
        kwargs = {key: converted(f"kwargs[{key!r}]", value) for key, value in kwargs.items()}
    return args, kwargs, found


def _is_frame(value: Any) -> bool:
    """True of pandas' and Polars', neither of which is imported for the answer."""
    return hasattr(value, "columns") and hasattr(value, "to_numpy")


def _as_tensor(frame: Any, name: str, model: nn.Module) -> Tensor:
    """In the dtype of the model's weights, and on their device."""
    try:
        values = torch.tensor(np.array(frame.to_numpy(), dtype=np.float64, order="C"))
    except (TypeError, ValueError) as error:
        raise GradproofError(f"{name} has a column that does not hold numbers ({error}). Encode or drop it.") from error
    weights = (weight for weight in model.parameters() if weight.is_floating_point())
    return values.to(next(weights, torch.empty(0)))


def given_columns(inputs: NamedInputs, columns: Any) -> ColumnNames:
    """`columns=`, which is a list for the one table among the inputs, or a dict of lists by the arguments' names."""
    if columns is None:
        return {}
    tables = {
        name: tensor.shape[1]
        for name, tensor in inputs.tensors.items()
        if tensor.ndim == 2 and tensor.is_floating_point() and inputs.has_rows(name)
    }
    if not isinstance(columns, Mapping):
        names = _as_names(columns)
        return {_only_table(tables, len(names)): names}

    found = {}
    for key, value in columns.items():
        table = _table_called(key, tables, inputs)
        found[table] = _as_names(value)
        if len(found[table]) != tables[table]:
            raise GradproofError(f"columns= has {len(found[table])} names for the {tables[table]} columns of {table}.")
    return found


def _as_names(value: Any) -> list[str]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise GradproofError(f"columns= takes a list of names such as ['age', 'income'], not {value!r:.60}.")
    return [str(name) for name in value]


def _only_table(widths: dict[str, int], width: int) -> str:
    fitting = [name for name in widths if widths[name] == width]
    if not fitting:
        raise GradproofError(f"columns= has {width} names, but no float input has the shape [rows, {width}].")
    if len(fitting) > 1:
        raise GradproofError(f"columns= fits both {fitting[0]} and {fitting[1]}. Give a dict by the arguments' names.")
    return fitting[0]


def _table_called(key: object, tables: Iterable[str], inputs: NamedInputs) -> str:
    """`key` is a name such as "args[0]", or that of the model's parameter."""
    for name in tables:
        if key == name or inputs.as_keyword(name) == f"kwargs[{key!r}]":
            return name
    raise GradproofError(f"columns= names {key!r:.60}, which is no input of [rows, columns]." + closest(key, tables))
