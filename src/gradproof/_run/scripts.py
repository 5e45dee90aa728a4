"""A user's script, seen from the inside: how to run it, and which models its running functions can name."""

import os
import runpy
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from torch import nn

from gradproof._run import frames

_MOST_ITEMS = 32
"""A longer list or dict holds data, and no models."""


def run(script: str, arguments: Sequence[str]) -> None:
    """Run a file as `python script arguments` would."""
    before = sys.argv, list(sys.path)
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    try:
        runpy.run_path(script, run_name="__main__")
    finally:
        sys.argv, sys.path[:] = before


def modules_in_scope() -> Iterator[tuple[str, nn.Module]]:
    """The modules that the running functions have at hand, innermost first, each with its variable's name.

    A variable of a library has no name here, since the user would not know it.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_own = frames.is_own(frame.f_code.co_filename)
        if frames.is_users(frame.f_code.co_filename) or frame.f_code.co_name == "forward":
            variables = [*frame.f_locals.items(), *(frame.f_globals.items() if is_own else ())]
            for name, value in variables:
                for path, module in _modules_in(name, value):
                    yield (path if is_own and name != "self" else ""), module
        frame = frame.f_back


def _modules_in(name: str, value: Any) -> list[tuple[str, nn.Module]]:
    """The value itself, the items of a small container, or the attributes of `self`."""
    kind = type(value)  # `isinstance` would wake a lazy proxy
    parts: list[tuple[str, Any]] = [(name, value)]
    if kind in (list, tuple) and len(value) <= _MOST_ITEMS:
        parts = [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    elif kind is dict and len(value) <= _MOST_ITEMS:
        parts = [(f"{name}[{key!r}]", item) for key, item in value.items() if isinstance(key, str)]
    elif name == "self" and not issubclass(kind, nn.Module):
        parts = list(getattr(value, "__dict__", {}).items())
    return [(path, part) for path, part in parts if issubclass(type(part), nn.Module)]
