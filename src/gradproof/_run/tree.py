"""Tensors inside nested tuples, lists, dicts, dataclasses and other objects."""

import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

from gradproof._report import GradproofError

MAX_DEPTH = 64
SEALED = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType, BaseException)


def children(value: Any) -> list[tuple[str, Any, Any]]:
    """The parts of a container, each as (suffix of its name, key, part)."""
    if isinstance(value, (Tensor, *SEALED)):
        return []
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", key, part) for key, part in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", index, value[index]) for index, name in enumerate(value._fields)]
    if isinstance(value, tuple | list):
        return [(f"[{index}]", index, part) for index, part in enumerate(value)]
    if dataclasses.is_dataclass(value):
        return [(f".{f.name}", f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return [(f".{name}", name, part) for name, part in getattr(value, "__dict__", {}).items()]


def walk(
    value: Any, name: str = "", _above: tuple[int, ...] = (), *, depth: int | None = None
) -> Iterator[tuple[str, Any]]:
    """Every part of `value`, itself first, with a name such as `args[0]['mask']`, down to `depth`."""
    if id(value) in _above:
        return
    if len(_above) > MAX_DEPTH:
        raise GradproofError(f"{name[:40]}... is nested more than {MAX_DEPTH} deep. Pass a flatter structure.")
    yield name, value
    for suffix, _, part in children(value) if depth is None or len(_above) < depth else ():
        yield from walk(part, name + suffix, (*_above, id(value)), depth=depth)


def tensors(value: Any, name: str = "") -> list[tuple[str, Tensor]]:
    """Every tensor in `value`, with its name."""
    return [(path, part) for path, part in walk(value, name) if isinstance(part, Tensor)]


def replace(value: Any, change: Callable[[Tensor], Tensor], _above: tuple[int, ...] = ()) -> Any:
    """`value` with `change` applied to each tensor. Only containers whose contents change are copied."""
    if isinstance(value, Tensor):
        return change(value)
    if id(value) in _above:
        return value
    parts = children(value)
    changed = {key: new for _, key, old in parts if (new := replace(old, change, (*_above, id(value)))) is not old}
    if not changed:
        return value
    if isinstance(value, tuple):
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return {**value, **changed}
    result = copy.copy(value)
    for key, part in changed.items():
        if isinstance(value, list | Mapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)
    return result


def snapshot(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Like `replace`, but every container is copied, so that later changes to it, as to a cache, do not show."""
    memo: dict[int, Any] = {}
    for _, part in walk(value):
        if id(part) not in memo and (isinstance(part, Tensor) or not (children(part) or isinstance(part, list | dict))):
            memo[id(part)] = change(part) if isinstance(part, Tensor) else part
    return copy.deepcopy(value, memo)
