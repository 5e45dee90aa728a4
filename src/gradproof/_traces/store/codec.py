"""The pieces that `schema.py` is written in. Each turns a value into JSON data, and checks data on the way back."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Any, NamedTuple

import torch

from gradproof._numerics import measures
from gradproof._run.values import Value

Numbers = Mapping[Value, int]
"""The number of each tensor in the step's table."""

_DTYPES = {measures.dtype_name(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_LARGEST_SIZE = 1e300


class MalformedError(Exception):
    """The data do not have the form that the format demands."""


class _WrongTypeError(Exception):
    """Raised where the key is not known. The record around it turns it into a `MalformedError`."""


class Codec:
    """A type of field. This base class takes any JSON as it is."""

    def write(self, value: Any, numbers: Numbers) -> Any:
        """The value as JSON data."""
        return value

    def read(self, data: Any, table: Sequence[Value]) -> Any:
        """The value that some JSON data stand for."""
        return data


@dataclass
class _Scalar(Codec):
    is_valid: Callable[[Any], bool]

    def read(self, data: Any, table: Sequence[Value]) -> Any:
        _require(self.is_valid(data), data)
        return data


class _Size(Codec):
    def read(self, data: Any, table: Sequence[Value]) -> float:
        _require(type(data) in (int, float) and 0 <= data <= _LARGEST_SIZE, data)
        return float(data)


class _Dtype(Codec):
    def write(self, value: torch.dtype, numbers: Numbers) -> str:
        return measures.dtype_name(value)

    def read(self, data: Any, table: Sequence[Value]) -> torch.dtype:
        _require(type(data) is str and data in _DTYPES, data)
        return _DTYPES[data]


class _Tensor(Codec):
    def write(self, value: Value, numbers: Numbers) -> int:
        return numbers[value]

    def read(self, data: Any, table: Sequence[Value]) -> Value:
        _require(type(data) is int and 0 <= data < len(table), data)
        return table[int(data)]


ANYTHING = Codec()
TEXT = _Scalar(lambda data: type(data) is str)
FLAG = _Scalar(lambda data: type(data) is bool)
COUNT = _Scalar(lambda data: type(data) is int and 0 <= data < 2**63)
SIZE = _Size()
DTYPE = _Dtype()
TENSOR = _Tensor()


class OneOf(_Scalar):
    """One of a few strings."""

    def __init__(self, *choices: str) -> None:
        super().__init__(lambda data: data in choices)


@dataclass
class OrNull(Codec):
    """A value or None."""

    inner: Codec

    def write(self, value: Any, numbers: Numbers) -> Any:
        return None if value is None else self.inner.write(value, numbers)

    def read(self, data: Any, table: Sequence[Value]) -> Any:
        return None if data is None else self.inner.read(data, table)


@dataclass
class ListOf(Codec):
    """A list of values."""

    inner: Codec

    def write(self, value: Any, numbers: Numbers) -> list[Any]:
        return [self.inner.write(item, numbers) for item in value]

    def read(self, data: Any, table: Sequence[Value]) -> list[Any]:
        _require(isinstance(data, list), data)
        return [self.inner.read(item, table) for item in data]


@dataclass
class DictOf(Codec):
    """Values by name."""

    inner: Codec

    def write(self, value: Any, numbers: Numbers) -> dict[str, Any]:
        return {key: self.inner.write(item, numbers) for key, item in value.items()}

    def read(self, data: Any, table: Sequence[Value]) -> dict[str, Any]:
        _require(isinstance(data, dict), data)
        return {key: self.inner.read(item, table) for key, item in data.items()}


class Field(NamedTuple):
    """A `key` on disk that holds an `attribute` in memory. It is left out when it has its default."""

    key: str
    attribute: str
    codec: Codec
    default: Any = MISSING


class Record(Codec):
    """An object of a class, as a JSON object. Keys that it does not know are skipped."""

    def __init__(self, kind: type, *fields: Field) -> None:
        self.kind, self.fields = kind, list(fields)

    def write(self, value: Any, numbers: Numbers) -> dict[str, Any]:
        return {
            field.key: field.codec.write(item, numbers)
            for field in self.fields
            if (item := getattr(value, field.attribute)) != field.default
        }

    def read(self, data: Any, table: Sequence[Value]) -> Any:
        if not isinstance(data, dict):
            raise MalformedError(f"a {self.kind.__name__} is not an object")
        return self.kind(**{field.attribute: self._read_field(field, data, table) for field in self.fields})

    def _read_field(self, field: Field, data: dict[str, Any], table: Sequence[Value]) -> Any:
        if field.key not in data:
            if field.default is MISSING:
                raise MalformedError(f"a {self.kind.__name__} has no {field.key!r}")
            return copy.copy(field.default)
        try:
            return field.codec.read(data[field.key], table)
        except _WrongTypeError as error:
            raise MalformedError(f"{field.key!r} holds {error}") from None


def _require(condition: bool, data: Any) -> None:
    if not condition:
        raise _WrongTypeError(f"{data!r:.40}")
