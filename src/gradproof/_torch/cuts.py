"""The ways out of the autograd graph that do not pass the dispatcher, so that no dispatch mode sees them.

A `TorchFunctionMode` sees most of them, but torch switches it off within `autograd.grad` and within the Python
functions of `torch.nn.functional`. It would miss every custom backward.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradproof._torch.interception import Interception, patched, probe_tensor

GradModeListener = Callable[[bool], None]
"""Gets the new mode, just before Python code switches gradients on or off."""

DetachListener = Callable[[Tensor], None]
"""Gets a tensor just before `detach_()` takes it out of the graph."""

ParameterListener = Callable[[Tensor, Tensor], None]
"""Gets the tensor that `nn.Parameter()` was given, and the new parameter."""

ExitListener = Callable[[str, Tensor], Tensor]
"""Gets the way in which a tensor's values leave torch, and the tensor. What it returns leaves in its place."""

_EXITS = {"numpy": "numpy", "tolist": "tolist", "data_ptr": "data_ptr", "__dlpack__": "DLPack export"}

_DELIBERATE_FILES = {
    "nn/utils/spectral_norm.py": "spectral_norm's power iteration",
    "ao/quantization/observer.py": "a quantization observer",
    "ao/quantization/fake_quantize.py": "fake quantization",
}
_DELIBERATE_FUNCTIONS = {
    "_power_method": "spectral_norm's power iteration",
    "gumbel_softmax": "gumbel_softmax(hard=True)",
    "_no_grad_embedding_renorm_": "an embedding's max_norm",
}


def deliberate_cut(file: str, function: str) -> str | None:
    """The documented feature for which this function of torch's own cuts a gradient, if it does."""
    return _DELIBERATE_FILES.get(file) or _DELIBERATE_FUNCTIONS.get(function)


def _install_grad_mode(listener: GradModeListener) -> AbstractContextManager[None]:
    original = torch._C._set_grad_enabled

    def switch(enabled: bool) -> None:
        listener(enabled)
        original(enabled)

    return patched(torch._C, "_set_grad_enabled", switch)


def _probe_grad_mode(install: Callable[[GradModeListener], AbstractContextManager[Any]]) -> bool:
    seen: list[bool] = []
    with install(seen.append):
        for switched_off in (torch.no_grad, lambda: torch.set_grad_enabled(False)):
            seen.clear()
            with switched_off():
                heard = seen[-1:] == [False]
            if not (heard and seen[-1]):
                return False
    return True


def _install_detach(listener: DetachListener) -> AbstractContextManager[None]:
    original = Tensor.detach_

    def detach_(tensor: Tensor) -> Tensor:
        listener(tensor)
        return original(tensor)

    return patched(Tensor, "detach_", detach_)


def _probe_detach(install: Callable[[DetachListener], AbstractContextManager[Any]]) -> bool:
    seen: list[Tensor] = []
    with install(seen.append):
        probe_tensor().detach_()
    return len(seen) == 1


def _install_parameters(listener: ParameterListener) -> AbstractContextManager[None]:
    original = nn.Parameter.__new__

    def new(cls: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        parameter: Any = original(cls, data, *args, **kwargs)
        if isinstance(data, Tensor):
            listener(data, parameter)
        return parameter

    return patched(nn.Parameter, "__new__", staticmethod(new))


def _probe_parameters(install: Callable[[ParameterListener], AbstractContextManager[Any]]) -> bool:
    seen = []
    with install(lambda data, parameter: seen.append(parameter)):
        nn.Parameter(probe_tensor())
    return len(seen) == 1


@contextmanager
def _install_exits(listener: ExitListener) -> Iterator[None]:
    def wrap(name: str, how: str) -> Callable[..., Any]:
        original = getattr(Tensor, name)
        return lambda tensor, *args, **kwargs: original(listener(how, tensor), *args, **kwargs)

    with ExitStack() as stack:
        for name, how in _EXITS.items():
            stack.enter_context(patched(Tensor, name, wrap(name, how)))
        yield


def _probe_exits(install: Callable[[ExitListener], AbstractContextManager[Any]]) -> bool:
    tensor, seen = probe_tensor().detach(), set()

    def listener(how: str, leaving: Tensor) -> Tensor:
        seen.add(how)
        return leaving

    with install(listener):
        np.asarray(tensor)  # must come through `numpy()`
        np.from_dlpack(tensor)
        tensor.tolist()
        tensor.data_ptr()
    return seen == set(_EXITS.values())


GRAD_MODE: Interception[GradModeListener] = Interception("torch.no_grad()", _install_grad_mode, _probe_grad_mode)
DETACH_IN_PLACE: Interception[DetachListener] = Interception("calls of detach_()", _install_detach, _probe_detach)
NEW_PARAMETERS: Interception[ParameterListener] = Interception(
    "calls of nn.Parameter()", _install_parameters, _probe_parameters
)
EXITS: Interception[ExitListener] = Interception(
    "values that leave for NumPy, Python or C", _install_exits, _probe_exits
)
