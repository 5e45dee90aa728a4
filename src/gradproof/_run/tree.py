"""Tensors inside nested tuples, lists, dicts, dataclasses and other objects.

Unlike a pytree, this needs no registration: any object is opened by its attributes, so a model's own output or cache
class just works. Each part gets the name by which Python would reach it, such as `output.logits` or `args[0]['mask']`.
"""

import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

from gradproof._report import GradproofError

MAX_DEPTH = 64
SEALED = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType, BaseException)
"""What is never opened. These lead to a whole model or program, which is no part of an argument or a result."""


def children(value: Any) -> list[tuple[str, Any, Any]]:
    """The parts of a container, each as (suffix of its name, key, part).

    Example:
        >>> children({"mask": None})
        [("['mask']", 'mask', None)]
    """
    if isinstance(value, (Tensor, *SEALED)):
        return []
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", key, part) for key, part in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", index, value[index]) for index, name in enumerate(value._fields)]
    if isinstance(value, tuple | list):
        return [(f"[{index}]", index, part) for index, part in enumerate(value)]
    return [(f".{name}", name, part) for name, part in _attributes(value).items()]


def _attributes(value: Any) -> Mapping[str, Any]:
    own: Mapping[str, Any] = getattr(value, "__dict__", {})
    if not dataclasses.is_dataclass(value):
        return own
    # A dataclass may have slots. Where it has not, `getattr` could raise, as for a config with settings per layer.
    names = [field.name for field in dataclasses.fields(value)]
    return {name: own[name] if name in own else getattr(value, name, None) for name in names}


def walk(
    value: Any, name: str = "", _above: tuple[int, ...] = (), *, depth: int | None = None
) -> Iterator[tuple[str, Any]]:
    """Every part of `value`, itself first, with a name such as `args[0]['mask']`, down to `depth`.

    `_above` has the `id` of each container around `value`, so that one which contains itself is not opened again.
    """
    if id(value) in _above:
        return
    if len(_above) > MAX_DEPTH:
        raise GradproofError(f"{name[:40]}... is nested more than {MAX_DEPTH} deep. Pass a flatter structure.")
    yield name, value
    if depth is not None and len(_above) >= depth:
        return
    for suffix, _, part in children(value):
        yield from walk(part, name + suffix, (*_above, id(value)), depth=depth)


def tensors(value: Any, name: str = "") -> list[tuple[str, Tensor]]:
    """Every tensor in `value`, with its name.

    Example:
        >>> import torch
        >>> tensors([1, {"mask": torch.ones(1)}], "args")
        [("args[1]['mask']", tensor([1.]))]
    """
    return [(path, part) for path, part in walk(value, name) if isinstance(part, Tensor)]


def argument_tensors(args: Any, kwargs: Any) -> list[tuple[str, Tensor]]:
    """Every tensor among the arguments of a call, with a name such as "args[0]"."""
    return tensors(args, "args") + tensors(kwargs, "kwargs")


def replace(value: Any, change: Callable[[Tensor], Tensor], _above: tuple[int, ...] = ()) -> Any:
    """`value` with `change` applied to each tensor. Only containers whose contents change are copied."""
    if isinstance(value, Tensor):
        return change(value)
    if id(value) in _above:
        return value
    changed = {}
    for _, key, old in children(value):
        new = replace(old, change, (*_above, id(value)))
        if new is not old:
            changed[key] = new
    return _with_parts(value, changed) if changed else value


def _with_parts(value: Any, changed: dict[Any, Any]) -> Any:
    """A copy of a container in which the parts under some keys are others."""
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
            object.__setattr__(result, key, part)  # which a frozen dataclass allows too
    return result


def snapshot(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Like `replace`, but every container is copied, so that later changes to it, as to a cache, do not show."""
    # `deepcopy` takes what is in its memo as already copied, so it is left with only the containers to copy.
    memo: dict[int, Any] = {}
    for _, part in walk(value):
        if id(part) in memo:
            continue
        if isinstance(part, Tensor):
            memo[id(part)] = change(part)
        elif not children(part) and not isinstance(part, list | dict):  # an empty list may yet be filled
            memo[id(part)] = part
    return copy.deepcopy(value, memo)
