"""The nesting of arguments and results, as data. Only containers, dataclasses and distributions are opened.

Other objects, such as a KV cache, hold tensors of the whole model and would be stored again at every site.

A *layout* is plain JSON, and is part of the format of a trace. It is one of:

    None, a bool, an int, a finite float, a short string       that value itself
    {"float": "inf"}                                           a float that JSON cannot write
    {"tensor": name}                                           a tensor, which is stored apart under that name
    {"tensor": name, "array": true}                            a NumPy array, stored as a tensor
    {"tensor": name, "nested": true}                           a nested tensor, stored as a plain one
    {"tuple": [layout, ...]}, {"list": [layout, ...]}
    {"dict": [[key, layout], ...]}
    {"fields": [[name, layout], ...]}                          a dataclass that holds a tensor
    {"fields": [...], "class": name}                           a distribution, or an object that a model returns
    {"object": name of its type}                               anything else, which cannot be built again
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from gradproof._run import tree

# A layout is stored at every site, so a value beyond these limits is left out as if it were any other object.
_MAX_PARTS = 4096
_MAX_DEPTH = 16
_MAX_STRING_LENGTH = 200


@dataclasses.dataclass(frozen=True)
class Unrecorded:
    """Stands for an object that a trace does not hold."""

    type: str


def flatten(value: Any, name: str, found: dict[str, Tensor], depth: int = 0) -> Any:
    """The layout of `value`. Its tensors go into `found`, under names such as `args[0]['mask']`.

    Example:
        >>> import torch
        >>> found = {}
        >>> layout = flatten((torch.ones(1), 2), "args", found)
        >>> layout
        {'tuple': [{'tensor': 'args[0]'}, 2]}
        >>> build(layout, found.get)
        (tensor([1.]), 2)
    """
    if isinstance(value, Tensor):
        found[name] = value
        return {"tensor": name, "nested": True} if value.is_nested else {"tensor": name}
    if isinstance(value, np.ndarray):
        return _flatten_array(value, name, found)
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if _is_stored_as_it_is(value):
        return value
    if type(value) is float:
        return {"float": str(value)}
    if _is_container(value) and depth < _MAX_DEPTH:
        return _flatten_container(value, name, found, depth)
    if isinstance(value, Distribution | Transform) and depth < _MAX_DEPTH:
        return _flatten_object(value, name, found, depth)
    return _left_out(value)


def flatten_result(result: Any, found: dict[str, Tensor], is_models: bool) -> Any:
    """As `flatten`. The result of the whole model is opened whatever its class, or nothing of it would be seen."""
    layout = flatten(result, "output", found)
    if is_models and layout == _left_out(result) and not isinstance(result, tuple | list | Mapping):
        return _flatten_object(result, "output", found, 0)
    return layout


def _is_container(value: Any) -> bool:
    return isinstance(value, tuple | list | Mapping) or dataclasses.is_dataclass(value)


def _flatten_array(array: np.ndarray, name: str, found: dict[str, Tensor]) -> Any:
    try:
        found[name] = torch.from_numpy(np.array(array, order="C"))
    except (TypeError, ValueError):  # it holds text or objects
        return _left_out(array)
    return {"tensor": name, "array": True}


def _flatten_object(value: Any, name: str, found: dict[str, Tensor], depth: int) -> Any:
    """By its public attributes. Reading them from its `__dict__` computes no lazy property."""
    public = [child for child in tree.children(value) if not str(child[1]).startswith("_")]
    if not (public or isinstance(value, Transform)):
        return _left_out(value)
    items = [[key, flatten(part, name + suffix, found, depth + 1)] for suffix, key, part in public]
    return {"fields": items, "class": type(value).__name__}


def _is_stored_as_it_is(value: Any) -> bool:
    """By exact type, since a subclass such as an enum would not come back as itself."""
    if type(value) is str:
        return len(value) <= _MAX_STRING_LENGTH
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int)


def _flatten_container(value: Any, name: str, found: dict[str, Tensor], depth: int) -> Any:
    children = tree.children(value)
    if len(children) > _MAX_PARTS:
        return _left_out(value)
    tensors_before = len(found)
    layouts = [flatten(part, name + suffix, found, depth + 1) for suffix, _, part in children]
    if isinstance(value, tuple):
        return {"tuple": layouts}
    if isinstance(value, list):
        return {"list": layouts}
    items = [[_stored_key(key), layout] for (_, key, _), layout in zip(children, layouts, strict=True)]
    if isinstance(value, Mapping):
        return {"dict": items}
    holds_tensors = len(found) > tensors_before  # a dataclass without any is a config, and no part of the data
    return {"fields": items} if holds_tensors else _left_out(value)


def _stored_key(key: Any) -> int | str:
    return key if type(key) in (int, str) else repr(key)


def _left_out(value: Any) -> dict[str, str]:
    return {"object": type(value).__name__}


class Fields(dict[str, Any]):
    """A dataclass or an object as a trace gives it back: its fields, by key or as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def parts(layout: Any, name: str) -> Iterator[tuple[str, Any]]:
    """A layout and all those within it, by name. Those of tensors may differ from the names that they are stored by."""
    yield name, layout
    match layout:
        case {"tuple": list(inner)} | {"list": list(inner)}:
            named = [(f"[{index}]", part) for index, part in enumerate(inner)]
        case {"dict": list(items)} if all(map(_is_item, items)):
            named = [(f"[{key!r}]", part) for key, part in items]
        case {"fields": list(items)} if all(map(_is_item, items)):
            named = [(f".{key}", part) for key, part in items]
        case _:
            named = []
    for suffix, part in named:
        yield from parts(part, name + suffix)


def build(layout: Any, tensor: Callable[[str], Any]) -> Any:
    """The value that a layout describes, with `tensor(name)` in the place of each tensor."""
    match layout:
        case {"tensor": str(name), "array": True}:
            found = tensor(name)
            return found.numpy(force=True) if isinstance(found, Tensor) and found.dtype != torch.bfloat16 else found
        case {"tensor": str(name)}:
            return tensor(name)
        case {"tuple": list(inner)}:
            return tuple(build(part, tensor) for part in inner)
        case {"list": list(inner)}:
            return [build(part, tensor) for part in inner]
        case {"dict": list(items)} if all(map(_is_item, items)):
            return _build_items(items, tensor)
        case {"fields": list(items)} if all(map(_is_item, items)):
            return Fields(_build_items(items, tensor))
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case dict():
            return Unrecorded(str(layout.get("object", "unknown")))
    return layout


def _build_items(items: list[Any], tensor: Callable[[str], Any]) -> dict[Any, Any]:
    return {key: build(part, tensor) for key, part in items}


def _is_item(item: Any) -> bool:
    """Whether it is a `[key, layout]`. A layout comes from a file, which may be damaged."""
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], int | str)
