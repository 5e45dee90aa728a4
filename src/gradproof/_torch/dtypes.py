"""Lets float64 tensors pass for narrower ones in Python, so that a model takes the branches of its real run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from gradproof._torch.interception import Interception, patched, probe_tensor

_NAMED_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_GENERAL_CASTS = ("to", "type", "type_as")

real_dtype: Callable[[Tensor], torch.dtype] = vars(torch._C.TensorBase)["dtype"].__get__
"""The dtype of a tensor's memory, whatever a listener says."""


class DtypeListener(Protocol):
    """Answers for the tensors of a run."""

    def dtype_of(self, tensor: Tensor, real: torch.dtype) -> torch.dtype:
        """What `tensor.dtype` gives."""

    def after_cast(self, source: Tensor, result: Tensor, target: torch.dtype | Tensor, copy: bool) -> Tensor:
        """What a cast to a dtype, or to that of another tensor, returns. `copy` says that one was asked for."""


def is_listening(mode: object) -> bool:
    """Whether a dispatch mode is in place in this thread."""
    return mode in _get_current_dispatch_mode_stack()


def _cast(name: str, listener: DtypeListener) -> Callable[..., Any]:
    original = getattr(Tensor, name)

    def cast(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        targets = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype | Tensor))
        target = next(targets, _NAMED_CASTS.get(name))
        copy = bool(kwargs.get("copy") or kwargs.get("memory_format"))
        return result if target is None else listener.after_cast(tensor, result, target, copy)

    return cast


@contextmanager
def _install(listener: DtypeListener) -> Iterator[None]:
    """A function mode would not do, since torch lifts it in a backward, where a checkpoint runs the model again."""
    with ExitStack() as stack:
        getter = property(lambda tensor: listener.dtype_of(tensor, real_dtype(tensor)))
        stack.enter_context(patched(Tensor, "dtype", getter))
        for name in (*_NAMED_CASTS, *_GENERAL_CASTS):
            stack.enter_context(patched(Tensor, name, _cast(name, listener)))
        yield


class _Half:
    def dtype_of(self, tensor: Tensor, real: torch.dtype) -> torch.dtype:
        return torch.float16

    def after_cast(self, source: Tensor, result: Tensor, target: torch.dtype | Tensor, copy: bool) -> Tensor:
        return source


def _probe(install: Callable[[DtypeListener], AbstractContextManager[Any]]) -> bool:
    tensor = probe_tensor()
    with install(_Half()):
        return tensor.dtype == torch.float16 and tensor.double() is tensor.to(torch.float64) is tensor


DTYPES: Interception[DtypeListener] = Interception("casts and reads of a tensor's dtype", _install, _probe)
