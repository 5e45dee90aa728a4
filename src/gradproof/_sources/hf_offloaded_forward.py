"""The forward of an offloaded model during a check, in which a weight is there only when accelerate would load it.

Accelerate loads a weight for the forward of its own module. Code that reads it at any other time, as
`nn.MultiheadAttention` reads `out_proj.weight`, gets a tensor on the meta device, and some kernels then return
garbage without an error. A check that gave such code the real weight would pass a broken model.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradproof._report import GradproofError
from gradproof._run import sites, tree
from gradproof._sources.hf_offloaded import Slot


class _Unloaded(Tensor):
    """A weight on the meta device, or a result of such weights alone. It refuses to meet a tensor that has values."""

    weight_name = "A weight"

    @classmethod
    def like(cls, meta: Tensor, weight_name: str) -> "_Unloaded":
        unloaded = meta.as_subclass(cls)
        unloaded.weight_name = weight_name
        return unloaded

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [tensor for _, tensor in tree.tensors((args, kwargs))]
        name = next((each.weight_name for each in tensors if isinstance(each, cls)), cls.weight_name)
        if any(not isinstance(each, cls) and not each.is_meta for each in tensors):
            raise GradproofError(
                f"{name} is used outside the forward of its own module. accelerate has not loaded it then, so the "
                "offloaded model raises or computes garbage. When you offload it, name the class of the module that "
                "uses it in preload_module_classes=."
            )
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        for _, each in tree.tensors(result):
            vars(each)["weight_name"] = name
        return result


def refusing_unloaded(
    forward: Callable[..., Any], root: nn.Module, resting: Mapping[Slot, Tensor]
) -> Callable[..., Any]:
    """The `forward` of a whole model, during which an offloaded weight looks as it does at rest until it is loaded."""
    paths = {module: path for path, module in root.named_modules()}
    unloaded = {
        slot: _Unloaded.like(tensor.detach(), sites.join("", root, f"{paths[slot.module]}.{slot.key}"))
        for slot, tensor in resting.items()
        if tensor.is_meta and slot.module in paths
    }

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _covered(unloaded):
            return forward(*args, **kwargs)

    return run


def loading(forward: Callable[..., Any], slots: list[Slot], device: torch.device) -> Callable[..., Any]:
    """The `forward` of one module, during which the tensors in `slots` are loaded and on the execution device."""

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _covered(dict.fromkeys(slots)), _moved(slots, device):
            return forward(*args, **kwargs)

    return run


@contextmanager
def _covered(covers: Mapping[Slot, Tensor | None]) -> Iterator[None]:
    """Meanwhile `module.weight` gives the cover, or the weight itself for None. `parameters()` always gives the weight.

    Python looks among an object's own attributes before it asks torch for a parameter.
    """
    before = {slot: vars(slot.module).get(slot.key) for slot in covers}
    try:
        cover(covers)
        yield
    finally:
        cover(before)


def cover(covers: Mapping[Slot, Tensor | None]) -> None:
    """Put each tensor over the weight in its slot. None takes a cover away."""
    for slot, tensor in covers.items():
        if tensor is None:
            vars(slot.module).pop(slot.key, None)
        else:
            vars(slot.module)[slot.key] = tensor


@contextmanager
def _moved(slots: list[Slot], device: torch.device) -> Iterator[None]:
    """Meanwhile the tensors are on the device. Their gradients flow back through the move."""
    away = {slot: tensor for slot in slots if (tensor := slot.get()).device != device}
    try:
        for slot, tensor in away.items():
            slot.put(tensor.to(device))
        yield
        _keep_running_statistics(away)
    finally:  # also when a checkpoint ends its recomputation early, which it does with an exception
        for slot, tensor in away.items():
            slot.put(tensor)


def _keep_running_statistics(away: dict[Slot, Tensor]) -> None:
    """Bring home what a module in train mode has written to the moved copies of its buffers."""
    for slot, tensor in away.items():
        if slot.module.training and not slot.is_parameter and slot.get().shape == tensor.shape:
            tensor.copy_(slot.get().detach())
