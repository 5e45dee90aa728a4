"""Makes sure that Ctrl-C stops a check, and that neither it nor another thread leaves torch changed.

Python raises `KeyboardInterrupt` in whatever code is running. If that is a finalizer or the callback of a weak
reference, it prints "Exception ignored" and carries on. A check frees thousands of tensors that have those. We catch
an interrupt there, and raise it again at the next safe point.
"""

import functools
import gc
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gradproof import _torch
from gradproof._run import frames, scratch

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_ONE_AT_A_TIME = threading.RLock()
"""Seeds, patches and torch's switches belong to the whole process. Checks that overlap would put back each other's."""

_swallowed: list[BaseException] = []


def interruptible(check: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Decorates a public check. It waits for any in another thread, and at its end raises a swallowed interrupt."""

    @functools.wraps(check)
    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        __tracebackhide__ = True
        with _ONE_AT_A_TIME:
            call = functools.partial(check, *args, **kwargs)
            result = _watching_for_interrupts(call) if _gets_signals() else call()
            scratch.release()
            return result

    return run


def _watching_for_interrupts(call: Callable[[], _Result]) -> _Result:
    __tracebackhide__ = True
    before, state = sys.unraisablehook, _torch.ThreadState.now()
    try:
        sys.unraisablehook = functools.partial(_keep_interrupt, before)
        return call()
    except (KeyboardInterrupt, Exception) as error:
        repair(state, error)
        raise
    finally:
        sys.unraisablehook = before
        raise_swallowed()


def raise_swallowed() -> None:
    """Raise the interrupt that a finalizer has swallowed, if one has."""
    if _swallowed and _gets_signals():
        interrupt = _swallowed.pop()
        _swallowed.clear()
        raise interrupt


def _was_interrupted(error: BaseException | None) -> bool:
    """A clean-up that was cut short may raise an error of its own in the place of the interrupt."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _was_interrupted(error.__context__))


def repair(state: _torch.ThreadState, error: BaseException | None) -> None:
    """Put torch back into `state`, if `error` is an interrupt that passed through our code.

    Torch may look unharmed and not be. The frames of the traceback hold each context that was never left, and one that
    was nested in another switches off again, whenever it is freed, what the outer one has switched on.
    """
    if error is None or not _was_interrupted(error) or (last := frames.last_before_ours(error)) is None:
        return
    if line := frames.last_line_within(last.tb_next):
        error.add_note(f"Interrupted at {line}.")
    # `traceback.clear_frames` would keep the traceback whole, but after an interrupt it can crash Python 3.11.
    last.tb_next = error.__context__ = error.__cause__ = None
    gc.collect()
    state.restore()


def _gets_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def _keep_interrupt(otherwise: Callable[[Any], object], event: Any) -> None:
    if issubclass(event.exc_type, KeyboardInterrupt):
        _swallowed.append(event.exc_type())
    else:
        otherwise(event)
