"""Modules: each of their calls, the wrappers that torch puts around them, and their own tables."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradproof._torch.interception import Around, Interception, intercepts, patched, skipped_by_compiler

WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""The attributes under which torch's wrappers keep the user's module."""


def wrapper_name(module: nn.Module) -> str | None:
    """The attribute that holds the user's module, if this is one of torch's wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return next((name for name in WRAPPER_NAMES if name in module._modules), None)


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's module inside any of torch's wrappers."""
    while (name := wrapper_name(module)) is not None:
        module = getattr(module, name)
    return module


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table in which a module keeps its own parameters."""
    return module._parameters


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The table in which a module keeps its children."""
    return module._modules


_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """What the user's code has put on a module, apart from parameters, buffers, children and hooks."""
    return {key: value for key, value in vars(module).items() if key not in _BASE_ATTRIBUTES}


def is_hook_table(attribute: str) -> bool:
    """Whether a module keeps hooks under this attribute."""
    return "_hooks" in attribute


def rebind(module: nn.Module, key: str, tensor: Tensor) -> None:
    """Put a tensor in the place of a parameter or a buffer, which stays what it was."""
    if key in module._parameters:
        setattr(module, key, tensor)
    else:
        module._buffers[key] = tensor


def is_saved(module: nn.Module, key: str) -> bool:
    """Whether a parameter or buffer is part of the module's state dict."""
    return key not in module._non_persistent_buffers_set


def runs_as_one_operator(module: nn.Module) -> bool:
    """Whether a function mode must stay out of a module: it would see nothing, or switch off a fused path."""
    fused = nn.MultiheadAttention | nn.TransformerEncoderLayer | nn.TransformerEncoder
    if isinstance(module, fused):
        return not all(part.training for part in module.modules())
    return isinstance(module, torch.jit.ScriptModule)


@contextmanager
def no_fused_transformers() -> Iterator[None]:
    """A context in which torch's transformer layers call their children in eval mode, as they do in training."""
    before = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """What a call of the module runs before and after its forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_batch_norm(module: nn.Module) -> bool:
    """Whether it is any of torch's batch norms."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_dropout(module: nn.Module) -> bool:
    """Whether it is any of torch's dropouts."""
    return isinstance(module, nn.modules.dropout._DropoutNd)


_FRAMES: Any = torch._C._dynamo.eval_frame


def _install(around: Around) -> AbstractContextManager[None]:
    """Wrap each call of a module, with its hooks, but never within compiled code.

    A global pre-hook gets no keyword arguments. A hook on the module switches off the fused path of torch's
    transformer layers, and so changes the bits.
    """
    original = nn.Module.__call__

    @skipped_by_compiler  # as it skips the method that this replaces
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return module._call_impl(*args, **kwargs)  # as the compiler does; torch 2.8 cannot trace `original`
        if _FRAMES.get_eval_frame_callback() is not None:  # a compiled function is running
            return original(module, *args, **kwargs)
        return around(module, functools.partial(original, module), args, kwargs)

    return patched(nn.Module, "__call__", call)


def _probe(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
    module = nn.Identity()
    return intercepts(install, lambda: module(None))


MODULE_CALLS: Interception[Around] = Interception("calls of modules", _install, _probe)


@contextmanager
def parameters_read_through(module: nn.Module, read: Callable[[Any], Any]) -> Iterator[None]:
    """A context in which `module.weight` gives `read(weight)`. Listing the parameters still gives the real ones."""

    class Table(dict[str, Any]):
        def __getitem__(self, name: str) -> Any:
            return read(super().__getitem__(name))

    original = module._parameters
    try:
        vars(module)["_parameters"] = Table(original)
        yield
    finally:
        vars(module)["_parameters"] = original
