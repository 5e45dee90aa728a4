"""Walks the arguments and results of an operator. It runs for each one, so it knows only lists, tuples and dicts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def substitute(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each `kind` among an operator's arguments or results, in order."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([substitute(item, kind, change) for item in value])
    if type(value) is dict:
        return {key: substitute(item, kind, change) for key, item in value.items()}
    return value


def flatten(value: Any) -> list[Tensor]:
    """The tensors among an operator's arguments or results, in the order of `substitute`."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, (list, tuple)):
        return []
    tensors = []
    for item in value:
        if isinstance(item, Tensor):
            tensors.append(item)
        elif isinstance(item, (list, tuple, dict)):
            tensors += flatten(item)
    return tensors
