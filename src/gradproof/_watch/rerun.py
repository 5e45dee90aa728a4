"""Makes a forward of the run again, with other inputs or draws, and leaves no trace in the run.

Whatever the forward writes to is put back. A forward that would talk to other ranks is stopped before it does.
"""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from gradproof import _torch
from gradproof._run import frames, reachable, taps
from gradproof._run.guard import ShallowGuard
from gradproof._shadow import operators
from gradproof._shadow.operands import flatten
from gradproof._watch.events import Forward


class CannotRerunError(Exception):
    """The forward cannot be made again. Its text ends the sentence "It was not tested, since ..."."""


class _SaveBeforeWrites(_torch.Mode):
    """Hands the guard each tensor that is older than the rerun, just before an operator writes to it."""

    def __init__(self, guard: ShallowGuard) -> None:
        super().__init__()
        self._guard = guard
        # The addresses of what the rerun has allocated. An older tensor was there all along, so it has none of them.
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = _torch.schema(func)
        if schema.view and not schema.written:
            return func(*args, **kwargs)
        if _torch.is_collective(func):
            raise CannotRerunError("the forward talks to other ranks")
        if "generator" in kwargs:
            self._guard.keep_generator(kwargs["generator"])
        written = operators.written_tensors(schema, args, kwargs) + operators.running_statistics(schema, args, kwargs)
        for tensor in written:
            if not _torch.is_dense(tensor) or tensor.untyped_storage().data_ptr() not in self._made:
                self._guard.keep_tensor(tensor)
        result = func(*args, **kwargs)
        if not written:  # some operators return their argument's memory without saying so
            self._made |= _addresses(result) - _addresses(args)
        return result


def _addresses(value: Any) -> set[int]:
    return {tensor.data_ptr() for tensor in flatten(value) if _torch.is_dense(tensor)} - {0}


def rerun(
    forward: Forward,
    *,
    inputs: tuple[Any, Any] | None = None,
    seed: int | None = None,
    in_eval: bool = False,
    grad: bool = False,
    around: _torch.Around | None = None,
    then: Callable[[Any], None] | None = None,
) -> Any:
    """The forward's result. Raises `CannotRerunError`.

    Args:
        forward: The call to make again, uncompiled and without DDP's wrapper.
        inputs: Other args and kwargs.
        seed: What the generators start from. By default they repeat the draws of the real call.
        in_eval: With all modules in eval mode.
        grad: With gradients on.
        around: Listens to the calls of modules.
        then: Gets the result while the guard is still up.
    """
    module = _torch.unwrapped(forward.module)
    if any(map(_torch.is_parallel, module.modules())):
        raise CannotRerunError("the model is spread over several ranks")
    args, kwargs = inputs or (forward.args, forward.kwargs)
    guard = ShallowGuard(seed or 0, forward.rng_states if seed is None else None)
    try:
        with _apart_from_the_run(guard, forward, grad), ExitStack() as stack:
            _keep_all(guard, module, args, kwargs)
            for part in module.modules() if in_eval else ():
                part.training = False  # `eval()` may be the user's own, and merge weights
            if around is not None:
                stack.enter_context(taps.MODULES.listening(around))
            stack.enter_context(_torch.OPERATORS.installed(_SaveBeforeWrites(guard)))
            result = module(*args, **kwargs)
            if then is not None:
                then(result)
            return result
    except CannotRerunError:
        raise
    except Exception as error:
        raise CannotRerunError(f"a second forward raised {type(error).__name__}") from error


@contextmanager
def _apart_from_the_run(guard: ShallowGuard, forward: Forward, grad: bool) -> Iterator[None]:
    with (
        guard,
        _torch.eager_if_compiled(),
        _torch.autocast_without_cache(forward.autocast),
        _torch.no_fused_transformers(),
        torch.set_grad_enabled(grad),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        guard.reseed()
        yield


def _keep_all(guard: ShallowGuard, module: nn.Module, args: Any, kwargs: Any) -> None:
    """Besides the model and its inputs, the lists and counters to which the user's hooks and forwards can add."""
    for value in (module, *args, *kwargs.values()):
        guard.keep(value)
    parts = list(module.modules())
    functions = {hook for part in parts for hook in _torch.forward_hooks(part)} | {type(part).forward for part in parts}
    for function in functions:
        line = frames.definition(function)
        if line is None or frames.is_own(line.file):
            guard.keep_variables(function)
            for _, value in reachable.captured(function):
                guard.keep_one(value)
