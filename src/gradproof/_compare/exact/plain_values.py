"""What a model returns beside dense tensors: numbers, arrays, strings, sparse tensors, the class of a distribution.

These are not on the tape, so they are taken from real runs.
"""

import contextlib
import copy
import dataclasses
import enum
import numbers
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._run import tree
from gradproof._run.subject import Subject
from gradproof._shadow.calls import State

_CONTAINERS = (Mapping, tuple, list, SimpleNamespace)
_NUMBERS = (numbers.Number, np.ndarray, np.generic)
_WORDS = (bool, str, bytes, enum.Enum, set, frozenset, type(None))


class ClassName(NamedTuple):
    """The class of a distribution or a transform, which its parameters do not tell."""

    name: str

    def __repr__(self) -> str:
        return f"a {self.name}"


class Unreadable(NamedTuple):
    """A tensor whose elements cannot be had."""

    kind: str


def of_run(subject: Subject) -> tuple[Any, dict[str, Any]]:
    """Call a subject. Returns its result, and by name each value that the model returns or leaves in an argument.

    Numbers become tensors.
    """
    values: dict[str, Any] = {}

    def around(site: str, module: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before = _in_arguments(args, kwargs)
        result = run(*args, **kwargs)
        if not isinstance(result, State):
            values.update({name: _kept(leaf) for name, leaf in _leaves(result, "output")})
            values.update(_changed(before, _in_arguments(args, kwargs)))
        return result

    return subject.call(around_root=around), values


def _in_arguments(args: Any, kwargs: Any) -> dict[str, Any]:
    """Without the tensors, whose writes the tape shows."""
    leaves = [*_leaves(dict(enumerate(args)), "args"), *_leaves(kwargs, "kwargs")]
    return {name: _kept(leaf) for name, leaf in leaves if not isinstance(leaf, Tensor)}


def _changed(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in after.items() if name not in before or not _is_same(before[name], value)}


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return type(a) is type(b) and a.shape == b.shape and bool(((a == b) | a.isnan()).all())
    return bool(a == b)


def _leaves(value: Any, name: str, in_object: bool = False, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """An object such as a cache also holds flags and names that are no result, so only its public numbers count."""
    if id(value) in above or len(above) > tree.MAX_DEPTH:
        return
    if isinstance(value, _WORDS) or _is_sequence_of(value, str):
        if not in_object:
            yield name, value
    elif isinstance(value, (Tensor, *_NUMBERS)) or _is_sequence_of(value, numbers.Number):
        yield name, value  # a list is one value, so that its length is compared too
    else:
        yield from _leaves_within(value, name, in_object, (*above, id(value)))


def _leaves_within(value: Any, name: str, in_object: bool, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.distributions.Distribution | torch.distributions.Transform):
        yield f"the class of {name}", ClassName(_torch_class(value))
    is_object = not isinstance(value, _CONTAINERS) and not dataclasses.is_dataclass(value)
    for suffix, key, part in tree.children(value):
        if not (is_object and (key.startswith("_") or "config" in key)):
            yield from _leaves(part, name + suffix, in_object or is_object, above)


def _torch_class(distribution: object) -> str:
    """A port's own subclass is still a distribution of that family."""
    return next(each.__name__ for each in type(distribution).__mro__ if each.__module__.startswith("torch."))


def _is_sequence_of(value: Any, kind: Any) -> bool:
    return type(value) in (list, tuple) and all(isinstance(item, kind) for item in value)


def _kept(leaf: Any) -> Any:
    """A copy of a leaf that can be compared: a tensor if it holds numbers."""
    if isinstance(leaf, Tensor):
        return _readable(leaf)
    if isinstance(leaf, _NUMBERS) or (_is_sequence_of(leaf, numbers.Number) and leaf):
        with contextlib.suppress(TypeError, ValueError):  # strings, dates, fractions and integers of over 64 bits
            return torch.from_numpy(np.array(leaf, order="C"))
    if isinstance(leaf, np.ndarray):
        return leaf.tolist()
    return list(leaf) if type(leaf) in (tuple, list) else copy.copy(leaf)


def _readable(tensor: Tensor) -> Tensor | Unreadable:
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_nested or tensor.is_meta:
        return Unreadable("a nested tensor" if tensor.is_nested else "a tensor on the meta device")
    # The guard may yet put back the memory of an argument or a buffer that is returned.
    return tensor.clone() if _torch.is_dense(tensor) else measures.dense(tensor)
