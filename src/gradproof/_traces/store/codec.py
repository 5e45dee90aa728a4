"""Steps to JSON and back, led by the dataclasses' annotations. A `Value` is its number in the step's table."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from gradproof._run.model import Value

T = TypeVar("T")


class MalformedError(Exception):
    """The data do not have the form that the format demands."""


def encode(record: Any, numbers: Mapping[Value, int]) -> dict[str, Any]:
    """A dataclass as plain data, without the fields that have their default."""

    def plain(value: Any) -> Any:
        if value is None or type(value) in (str, int, float, bool):
            return value
        if isinstance(value, Value):
            return numbers[value]
        if dataclasses.is_dataclass(value):
            return encode(value, numbers)
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, list) else value

    fields = _fields(type(record))  # type: ignore[arg-type]
    return {name: plain(v) for name, (_, default) in fields.items() if (v := getattr(record, name)) != default}


def decode(kind: type[T], data: Any, values: Sequence[Value] = ()) -> T:
    """A dataclass from plain data, with every type checked."""
    if not isinstance(data, dict):
        raise MalformedError(f"a {kind.__name__} is not an object")
    found = {}
    for name, (hint, default) in _fields(kind).items():  # type: ignore[arg-type]
        if name in data:
            found[name] = _typed(hint, data[name], values, name)
        elif default is dataclasses.MISSING:
            raise MalformedError(f"a {kind.__name__} has no {name!r}")
    return kind(**found)


def _typed(hint: Any, data: Any, values: Sequence[Value], name: str) -> Any:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any or (origin is Literal and data in parts):
        return data
    if origin in (types.UnionType, typing.Union):
        return None if data is None else _typed(parts[0], data, values, name)
    if origin is list and isinstance(data, list):
        return [_typed(parts[0], item, values, name) for item in data]
    if origin is dict and isinstance(data, dict):
        return {key: _typed(parts[1], item, values, name) for key, item in data.items()}
    if hint is Value:
        if type(data) is int and 0 <= data < len(values):
            return values[data]
    elif isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return decode(hint, data, values)
    elif hint is float and type(data) in (int, float) and 0 <= data <= 1e300:
        return float(data)
    elif hint in (str, bool, int) and type(data) is hint and (hint is not int or 0 <= data < 2**63):
        return data
    raise MalformedError(f"{name!r} holds {data!r:.40}")


@functools.cache
def _fields(kind: Any) -> dict[str, tuple[Any, Any]]:
    """The stored fields, each with its type and its default."""
    hints = typing.get_type_hints(kind)
    return {
        f.name: (hints[f.name], f.default if f.default_factory is dataclasses.MISSING else f.default_factory())
        for f in dataclasses.fields(kind)
        if f.metadata.get("stored", True)
    }


def strict(value: Any) -> Any:
    """A setting as strict JSON holds it."""
    if isinstance(value, tuple | list):
        return [strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
