"""`torch.compile`: how to tell compiled code, and how to run it as it was written."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo

from gradproof._torch.control_flow import HIGHER_ORDER_OPERATORS, as_plain_python
from gradproof._torch.interception import Around, Interception, patched, skipped_by_compiler
from gradproof._torch.script import SCRIPT_CALLS, unoptimised

_DYNAMO = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "")


@contextmanager
def eager() -> Iterator[None]:
    """A context in which compiled code and TorchScript run as they were written, and `torch.cond` is a plain `if`."""
    with (
        torch.compiler.set_stance("force_eager"),
        HIGHER_ORDER_OPERATORS.installed_if_working(as_plain_python),
        SCRIPT_CALLS.installed_if_working(unoptimised),
    ):
        yield


def eager_if_compiled() -> AbstractContextManager[None]:
    """Like `eager`, but it spares the compiler's import where no compiled code can exist."""
    return eager() if "torch._dynamo" in sys.modules else nullcontext()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, run as it is even when compiled code calls it."""
    shielded = _disable_dynamo(functools.partial(function))
    return lambda *args: (shielded if "torch._dynamo" in sys.modules else function)(*args)


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` or `.compile()` was applied to this very module."""
    forward = vars(module).get("forward")
    return (
        "_orig_mod" in module._modules
        or bool(module._compiled_call_impl)
        or hasattr(forward, "_torchdynamo_orig_callable")
    )


@skipped_by_compiler
def compiles_next_call() -> bool:
    """Whether the compiler would get a function that is called now, as after a graph break."""
    frames: Any = torch._C._dynamo.eval_frame
    return frames.get_eval_frame_callback() is not None


def in_compiled_function() -> bool:
    """Whether a compiled function may be running. Its wrapper is on the stack even when it is made to run eagerly."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_filename.startswith(_DYNAMO):
        frame = frame.f_back
    return frame is not None


def is_tracing() -> bool:
    """Whether `torch.jit.trace` is running."""
    return torch._C._is_tracing()


def _install_compiled_calls(around: Around) -> AbstractContextManager[None]:
    """Each call of a compiled function asks this for its callback, just before the compiler's guards are checked."""
    home = importlib.import_module("torch._dynamo.eval_frame")
    original = home._callback_from_stance

    def callback_from_stance(callback: Any) -> Any:
        chosen = original(callback)
        if chosen is not None:  # None is for code that runs as it is written
            around(None, lambda: None, (), {})
        return chosen

    return patched(home, "_callback_from_stance", callback_from_stance)


def _probe_compiled_calls(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
    seen = []
    with install(lambda *call: seen.append(call)):
        torch._dynamo.run(lambda: None)()  # which compiles nothing
    return len(seen) == 1


COMPILED_CALLS: Interception[Around] = Interception(
    "calls of compiled code", _install_compiled_calls, _probe_compiled_calls
)
