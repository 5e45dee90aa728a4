"""`torch.compile`, and the operators for control flow that are built on it."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo

from gradproof._torch.dispatch import show_to_modes
from gradproof._torch.interception import Around, Interception, intercepts, patched

_DYNAMO = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "")


@contextmanager
def eager() -> Iterator[None]:
    """A context in which compiled code runs its own Python, and `torch.cond` is a plain `if`."""
    with torch.compiler.set_stance("force_eager"), HIGHER_ORDER_OPERATORS.installed_if_working(_as_plain_python):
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


def in_compiled_function() -> bool:
    """Whether a compiled function may be running. Its wrapper is on the stack even when it is made to run eagerly."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_filename.startswith(_DYNAMO):
        frame = frame.f_back
    return frame is not None


def is_tracing() -> bool:
    """Whether `torch.jit.trace` is running."""
    return torch._C._is_tracing()


def _cond(predicate: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any) -> Any:
    return true_fn(*operands) if predicate else false_fn(*operands)


def _while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried: Any, constants: Any) -> Any:
    while cond_fn(*carried, *constants):
        carried = body_fn(*carried, *constants)
    return tuple(carried)


CONTROL_FLOW: dict[str, Callable[..., Any]] = {"cond": _cond, "while_loop": _while_loop}
"""What these operators mean in plain Python, by their names."""


def _as_plain_python(operator: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Without the compiler, torch's own form of these operators loses the tensors that a branch captures."""
    if operator.name() in CONTROL_FLOW:
        return CONTROL_FLOW[operator.name()](*args, **kwargs)
    show_to_modes(operator)
    return call(*args, **kwargs)


def _install(around: Around) -> AbstractContextManager[None]:
    """A dispatch mode would not do: it meets the operator below autograd, which has traced the branches by then."""
    original = torch._ops.HigherOrderOperator.__call__

    def call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(operator, functools.partial(original, operator), args, kwargs)

    return patched(torch._ops.HigherOrderOperator, "__call__", call)


def _probe(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
    return intercepts(install, lambda: torch.ops.higher_order.cond(True, tuple, tuple, ()))


HIGHER_ORDER_OPERATORS: Interception[Around] = Interception(
    "the branches of torch.cond and torch.while_loop", _install, _probe
)
