"""The nesting of arguments and results, as data. Only tuples, lists, dicts and dataclasses are opened.

Other objects, such as a KV cache, hold tensors of the whole model and would be stored again at every site.

A *layout* is plain JSON, and is part of the format of a trace. It is one of:

    None, a bool, an int, a finite float, a short string       that value itself
    {"float": "inf"}                                           a float that JSON cannot write
    {"tensor": name}                                           a tensor, which is stored apart under that name
    {"tuple": [layout, ...]}, {"list": [layout, ...]}
    {"dict": [[key, layout], ...]}
    {"fields": [[name, layout], ...]}                          a dataclass that holds a tensor
    {"object": name of its type}                               anything else, which cannot be built again
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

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
        return {"tensor": name}
    if _is_stored_as_it_is(value):
        return value
    if type(value) is float:
        return {"float": str(value)}
    is_container = isinstance(value, tuple | list | Mapping) or dataclasses.is_dataclass(value)
    if is_container and depth < _MAX_DEPTH:
        return _flatten_container(value, name, found, depth)
    return _left_out(value)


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
    """A dataclass as a trace gives it back: its fields, by key or as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def build(layout: Any, tensor: Callable[[str], Any]) -> Any:
    """The value that a layout describes, with `tensor(name)` in the place of each tensor."""
    match layout:
        case {"tensor": str(name)}:
            return tensor(name)
        case {"tuple": list(parts)}:
            return tuple(build(part, tensor) for part in parts)
        case {"list": list(parts)}:
            return [build(part, tensor) for part in parts]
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
