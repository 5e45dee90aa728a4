"""Lines of the user's code, as opposed to torch's and ours.

A finding points at the innermost line on the stack that the user can edit. Any library other than torch and
accelerate's hooks counts as theirs, since a bug may well be in it. A mistake in a training loop is different: it is in
their *own* code, which lies outside all installed packages.
"""

import contextlib
import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = _OURS + "_demo" + os.sep
_ENTRY = os.path.join(os.path.dirname(__file__), "user_code.py")

_ACCELERATE_HOOKS = tuple(
    os.sep + os.path.join("accelerate", *path) for path in (["hooks.py"], ["utils", "operations.py"])
)
"""These wrap the forward of an offloaded or dispatched module, and move its inputs and outputs."""

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_SCRIPTS = sysconfig.get_path("scripts") + os.sep

_ERROR_CHARACTERS = 600


class Line(NamedTuple):
    """A line of source code."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{_shorten(self.file)}:{self.number}"


@functools.cache
def is_users(file: str) -> bool:
    """Whether code in `file` is the subject of a check, rather than its machinery."""
    if file.startswith(_DEMO):  # the demo's models stand for the user's
        return True
    is_machinery = file.startswith((_TORCH, _OURS, "<frozen")) or file == contextlib.__file__
    return not is_machinery and not file.endswith(_ACCELERATE_HOOKS)


@functools.cache
def is_own(file: str) -> bool:
    """Whether the user wrote `file`, as opposed to installing it."""
    is_installed = f"-packages{os.sep}" in file or file.startswith((_STANDARD_LIBRARY, _SCRIPTS, "<eval_with_key>"))
    return is_users(file) and not is_installed


def _stack() -> Iterator[FrameType]:
    """The running frames, innermost first, up to where the check entered the subject."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != _ENTRY:
        yield frame
        frame = frame.f_back


def line_of(frame: FrameType) -> Line:
    """The line that a frame is running."""
    return Line(frame.f_code.co_filename, frame.f_lineno)


def current_line() -> Line | None:
    """The innermost line of the user's code that is running."""
    for frame in _stack():
        if is_users(frame.f_code.co_filename):
            return line_of(frame)
    return None


def own_line() -> Line | None:
    """The innermost running line of the user's own code, or else of a library."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_own(frame.f_code.co_filename):
            return line_of(frame)
        frame = frame.f_back
    return current_line()


def position() -> tuple[tuple[str, int, int], ...]:
    """Where the user's code is, exactly: equal for the rounds of one loop, and unequal for two calls on one line."""
    running = (frame for frame in _stack() if is_own(frame.f_code.co_filename))
    return tuple((frame.f_code.co_filename, frame.f_lineno, frame.f_lasti) for frame in running)


def torch_callers() -> Iterator[tuple[str, str]]:
    """The functions of torch between here and the user's code, as (file within torch, name)."""
    for frame in _stack():
        file = frame.f_code.co_filename
        if is_users(file):
            return
        if file.startswith(_TORCH):
            yield file[len(_TORCH) :].replace(os.sep, "/"), frame.f_code.co_name


def definition(function: Any) -> Line | None:
    """The `def` line of one of the user's functions."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or not is_users(code.co_filename):
        return None
    number = code.co_firstlineno  # which is that of its first decorator
    while linecache.getline(code.co_filename, number).lstrip().startswith("@"):
        number += 1
    return Line(code.co_filename, number)


def last_users_line(stack_trace: str) -> str | None:
    """The innermost of the user's lines in a traceback that an exporter has kept as text."""
    lines = [Line(file, int(number)) for file, number in re.findall(r'File "([^"]+)", line (\d+)', stack_trace)]
    own = [
        line
        for line in lines
        if is_users(line.file)
        and not line.file.startswith("<")
        and "-packages/torch/" not in line.file.replace(os.sep, "/")
    ]
    return str(own[-1]) if own else None


def describe(error: BaseException, most: int = 3) -> str:
    """An exception with the innermost `most` of the user's own frames, and none of torch's or ours."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    lines = [f"{type(error).__name__}: {str(error).strip()[:_ERROR_CHARACTERS]}"]
    for frame in frames[-most:]:
        lines.append(f"  at {Line(frame.filename, frame.lineno or 0)} in {frame.name}")
        if frame.line:
            lines.append(f"    {frame.line}")
    return "\n".join(lines)


def last_before_ours(error: BaseException) -> TracebackType | None:
    """The entry of an exception's traceback that called our code, if any did."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        if entry.tb_next.tb_frame.f_code.co_filename.startswith(_OURS):
            return entry
        entry = entry.tb_next
    return None


def last_line_within(trace: TracebackType | None) -> Line | None:
    """The innermost line of the user's own code in a traceback."""
    lines = [Line(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(trace)]
    return next((line for line in reversed(lines) if is_own(line.file)), None)


def _shorten(file: str) -> str:
    """The path from the folder of installed packages or from the working directory, else the file's name."""
    _, installed, rest = file.rpartition("-packages" + os.sep)
    if installed:
        return rest
    here = os.getcwd().rstrip(os.sep) + os.sep
    return file[len(here) :] if file.startswith(here) else os.path.basename(file)
