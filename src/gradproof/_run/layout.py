"""The nesting of arguments and results, as data. Only tuples, lists, dicts and dataclasses are opened.

Other objects, such as a KV cache, hold tensors of the whole model and would be stored again at every site.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from gradproof._run import tree

_MOST_PARTS = 4096


@dataclasses.dataclass(frozen=True)
class Unrecorded:
    """Stands for an object that a trace does not hold."""

    type: str


def flatten(value: Any, name: str, found: dict[str, Tensor], depth: int = 0) -> Any:
    """The layout of `value`. Its tensors go into `found`, under names such as `args[0]['mask']`."""
    if isinstance(value, Tensor):
        found[name] = value
        return {"tensor": name}
    if value is None or type(value) in (bool, int) or (type(value) is str and len(value) <= 200):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": str(value)}
    opened = isinstance(value, tuple | list | Mapping) or dataclasses.is_dataclass(value)
    parts = tree.children(value) if opened and depth < 16 else None
    if parts is None or len(parts) > _MOST_PARTS:
        return {"object": type(value).__name__}
    before = len(found)
    inner = [flatten(part, name + suffix, found, depth + 1) for suffix, _, part in parts]
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": inner}
    if not isinstance(value, Mapping) and len(found) == before:
        return {"object": type(value).__name__}
    keys = [key if type(key) in (int, str) else repr(key) for _, key, _ in parts]
    return {"dict" if isinstance(value, Mapping) else "fields": [list(item) for item in zip(keys, inner, strict=True)]}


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
        case {"dict": list(items)} | {"fields": list(items)} if all(map(_is_item, items)):
            return (dict if "dict" in layout else Fields)({key: build(part, tensor) for key, part in items})
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case dict():
            return Unrecorded(str(layout.get("object", "unknown")))
    return layout


def _is_item(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], int | str)
