"""Makes sure that Ctrl-C stops a check.

Python raises `KeyboardInterrupt` in whatever code is running. If that is a finalizer or the callback of a weak
reference, it prints "Exception ignored" and carries on. A check frees thousands of tensors that have those, so about
one interrupt in twenty would be lost. We catch them there, and raise them again at the next safe point.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_swallowed: list[BaseException] = []


def interruptible(check: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Decorates a public function, so that it raises a swallowed interrupt at the latest when it ends."""

    @functools.wraps(check)
    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        __tracebackhide__ = True
        if not _gets_signals():
            return check(*args, **kwargs)
        before = sys.unraisablehook
        try:
            sys.unraisablehook = functools.partial(_keep_interrupt, before)
            return check(*args, **kwargs)
        finally:
            sys.unraisablehook = before
            raise_swallowed()

    return run


def raise_swallowed() -> None:
    """Raise the interrupt that a finalizer has swallowed, if one has."""
    if _swallowed and _gets_signals():
        interrupt = _swallowed.pop()
        _swallowed.clear()
        raise interrupt


def _gets_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def _keep_interrupt(otherwise: Callable[[Any], object], event: Any) -> None:
    if issubclass(event.exc_type, KeyboardInterrupt):
        _swallowed.append(event.exc_type())
    else:
        otherwise(event)
