"""What accelerate's hooks say about a model: which tensors they have offloaded, and where the values lie.

A hooked module keeps its hook in `_hf_hook`, and its own forward in `_old_forward`. Hooks are known by their
attributes, so accelerate is never imported.
"""

import copy
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._report import GradproofError


class Slot(NamedTuple):
    """The place of one parameter or buffer in the module that owns it."""

    module: nn.Module
    key: str

    @classmethod
    def at(cls, root: nn.Module, name: str) -> "Slot":
        """The place of a tensor such as `layers.0.weight`."""
        path, _, key = name.rpartition(".")
        return cls(root.get_submodule(path), key)

    @property
    def is_parameter(self) -> bool:
        return self.key in _torch.own_parameters(self.module)

    def get(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.key)
        return tensor

    def put(self, tensor: Tensor) -> None:
        """Unlike `setattr`, this takes a computed tensor in the place of a parameter."""
        if self.is_parameter:
            _torch.own_parameters(self.module)[self.key] = tensor
        else:
            _torch.rebind(self.module, self.key, tensor)


class Offloaded(NamedTuple):
    """A parameter or buffer that a hook loads before each forward.

    Attributes:
        values: On the host, in the dtype in which they are stored. It is the offloaded memory itself.
        is_on_disk: Then `values` maps a file privately, so a write to it never reaches the file.
        was_tied: Accelerate saw another name for it. It does not remember which.
    """

    slot: Slot
    values: Tensor
    is_on_disk: bool
    was_tied: bool


def offloading_hooks(module: nn.Module) -> list[Any]:
    """The hooks on this very module that load weights for its forward."""
    return [hook for hook in _parts(vars(module).get("_hf_hook")) if _offloads(hook)]


def _parts(hook: Any) -> list[Any]:
    """A `SequentialHook` holds others, which may hold others in turn."""
    return [part for inner in hook.hooks for part in _parts(inner)] if hasattr(hook, "hooks") else [hook]


def _offloads(hook: Any) -> bool:
    return bool(getattr(hook, "offload", False)) and hasattr(hook, "weights_map")


def without_offloading(hook: Any) -> Any:
    """A copy of a module's hook that moves inputs and outputs as before, and leaves the weights alone."""
    if not hasattr(hook, "hooks") and not hasattr(hook, "weights_map"):
        return hook  # one of the user's own
    idle = copy.copy(hook)
    if hasattr(hook, "hooks"):
        idle.hooks = tuple(map(without_offloading, hook.hooks))
    else:
        # A check guards every tensor that a module leads to, and would read all the files through these maps.
        idle.offload, idle.weights_map, idle.tied_params_map = False, None, None
    return idle


def offloaded_by(hook: Any, module: nn.Module) -> Iterator[Offloaded]:
    """Each tensor that one of a module's `offloading_hooks` loads."""
    for name in _loaded_names(hook, module):
        slot = Slot.at(module, name)
        _require_plain(slot)
        store, key = _without_prefixes(hook.weights_map, name)
        is_on_disk = hasattr(store, "save_folder") and key not in store.state_dict
        try:
            values = _mapped(store, key) if is_on_disk else store[key].cpu()
        except Exception as error:  # a missing key or file, or whatever a damaged file leads its reader to
            raise GradproofError(
                f"accelerate has offloaded {key}, and it cannot be read back: {type(error).__name__}: {error}. "
                "Offload the model again."
            ) from error
        yield Offloaded(slot, values, is_on_disk, was_tied=name in hook.tied_params_names)


def _loaded_names(hook: Any, module: nn.Module) -> list[str]:
    options = {"recurse": hook.place_submodules, "remove_duplicate": False}
    names = [name for name, _ in module.named_parameters(**options)]
    if hook.offload_buffers:
        names += [name for name, _ in module.named_buffers(**options) if _torch.is_saved(*Slot.at(module, name))]
    return names


def _require_plain(slot: Slot) -> None:
    """A quantised parameter is built anew from its stored parts for each forward, by code of its own."""
    kind = type(slot.get())
    if kind not in (nn.Parameter, Tensor):
        raise GradproofError(
            f"{type(slot.module).__name__}.{slot.key} is an offloaded {kind.__name__}, and only plain tensors can be "
            "checked while they are offloaded. Load the model without offloading."
        )


def _without_prefixes(store: Any, key: str) -> tuple[Any, str]:
    """Each hook sees the whole model's weights through a `PrefixedDataset`."""
    while hasattr(store, "prefix") and hasattr(store, "dataset"):
        store, key = store.dataset, store.prefix + key
    return store, key


def _mapped(loader: Any, key: str) -> Tensor:
    """One tensor of an `OffloadedWeightsLoader`, which by itself would copy it to RAM or to the device."""
    entry = loader.index[key]
    if entry.get("safetensors_file") is not None:
        on_host = copy.copy(loader)
        on_host.device = "cpu"  # where safetensors maps the file
        values: Tensor = on_host[key]
        return values
    # Accelerate's own files hold nothing but the packed values.
    path = os.path.join(loader.save_folder, f"{key}.dat")
    shape, dtype = entry["shape"], getattr(torch, entry["dtype"])
    return torch.from_file(path, shared=False, size=math.prod(shape), dtype=dtype).view(shape)


def tied_addresses(hook: Any) -> set[int]:
    """Where the weights lie, or lay, that were tied when `dispatch_model` placed them."""
    copies = hook.tied_params_map or {}
    return set(copies) | {tensor.data_ptr() for by_device in copies.values() for tensor in by_device.values()}
