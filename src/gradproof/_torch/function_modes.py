"""A mode that sees the torch functions of a real training step, and changes none of its bits.

A dispatch mode would not do: under one, several of torch's operators take another path, which rounds differently.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext

from gradproof._torch.interception import Interception, probe_tensor

DROPPED_ARGUMENTS = {"l1_loss": "weight", "chain_matmul": "out", "dim_order": "ambiguity_check"}
"""Functions of torch that leave out one of their arguments when they hand a call to a mode."""

Listener = Callable[[str, Any, Any, Any], None]
"""Gets the name of a function that has returned, its args, its kwargs and its result."""


class FunctionMode(TorchFunctionMode):
    """It is put in place and taken away at any time, whichever modes the user enters and leaves meanwhile."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener
        self._running = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in DROPPED_ARGUMENTS:
            kwargs = _with_dropped_argument(name, kwargs)
        self._running += 1
        try:
            result = func(*args, **kwargs)
            self._listener(_known_as(func, name), args, kwargs, result)
        finally:
            self._running -= 1
        return result

    def put_in_place(self) -> None:
        """Below the user's modes, so that each of them still pops itself. Only the default device comes first."""
        modes = _get_current_function_mode_stack()
        if not self.is_lifted and self not in modes:
            place = sum(map(_is_default_device, modes))
            _set_stack([*modes[:place], self, *modes[place:]])

    @property
    def is_lifted(self) -> bool:
        """Whether it is passing on a function, such as `backward`. Torch will then put it back, whatever we do."""
        return self._running > 0

    def take_away(self) -> bool:
        """Returns whether it was in place, which it is not while it `is_lifted`."""
        modes = _get_current_function_mode_stack()
        if self in modes:
            _set_stack([mode for mode in modes if mode is not self])
        return self in modes


def no_function_modes() -> AbstractContextManager[Any]:
    """A context in which no function mode or subclass hears of a call."""
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return context


def _is_default_device(mode: Any) -> bool:
    """`set_default_device` enters its mode, which must stay at the bottom. `with torch.device` only pushes one."""
    return isinstance(mode, DeviceContext) and hasattr(mode, "old_device")


def _known_as(func: Any, name: str) -> str:
    """The getter of an attribute such as `.data` has the attribute's name."""
    if name == "__get__":
        return getattr(func.__self__, "__name__", name)
    return "autograd.grad" if func is torch.autograd.grad else name


def _set_stack(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


def _with_dropped_argument(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The function that dropped it is still running, and has it among its variables."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name in ("handle_torch_function", "__torch_function__"):
        frame = frame.f_back
    argument = DROPPED_ARGUMENTS[name]
    if frame is None or frame.f_code.co_name != name or frame.f_locals.get(argument) is None:
        return kwargs
    return {argument: frame.f_locals[argument], **kwargs}


@contextmanager
def _install(listener: Listener) -> Iterator[None]:
    mode = FunctionMode(listener)
    mode.put_in_place()
    try:
        yield
    finally:
        mode.take_away()


def _probe(install: Callable[[Listener], AbstractContextManager[Any]]) -> bool:
    leaf, seen = probe_tensor(), []
    with torch._C._EnableTorchFunction(), install(lambda name, *_: seen.append(name)):
        leaf.neg().data.item()
    return seen == ["neg", "data", "item"]


FUNCTION_CALLS: Interception[Listener] = Interception("calls of torch's functions", _install, _probe)
