"""A model's parameters and buffers under every name, grouped by what they share.

`named_parameters()` lists a tied weight once. Here each of its names is a `Slot`. No values are read, so this works on
the meta device too.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from torch import Tensor, nn
from torch.nn.utils import parametrize

from gradproof import _torch
from gradproof._report import GradproofError, closest
from gradproof._run import extents
from gradproof._run.sites import join

_HOOK_SUFFIXES = ("_orig", "_g", "_v")
"""Pruning, `spectral_norm` and `weight_norm` keep their parameters under the weight's name with these endings."""


@dataclass(eq=False)
class Slot:
    """One place in which a module holds a parameter or a buffer.

    Attributes:
        name: Such as "head.weight".
        wrapped_name: The same with the parts that torch's wrappers add, such as "_orig_mod.head.weight".
        saved_name: Its key in the model's state dict, which has the parts of some wrappers and not of others.
        key: Its name within `module`, such as "weight".
    """

    name: str
    wrapped_name: str
    saved_name: str
    module: nn.Module
    key: str
    tensor: Tensor

    @property
    def is_parameter(self) -> bool:
        """False for a buffer."""
        return self.key in _torch.own_parameters(self.module)

    @property
    def is_learned(self) -> bool:
        """Whether it is a parameter or a running statistic, and not a constant such as a mask."""
        return self.is_parameter or bool(getattr(self.module, "track_running_stats", False))

    @property
    def site(self) -> str:
        """The path of its module."""
        return self.name.rpartition(".")[0]


class Sharing(StrEnum):
    """What the names of a group have in common. Reports show the values."""

    MODULE = "module"
    """One module under several names."""
    TENSOR = "tensor"
    """One tensor object."""
    MEMORY = "memory"
    """Several tensor objects with one layout on one memory."""
    VIEW = "view"
    """Memory that they see in different layouts, as a transpose does."""


class WeightRegistry:
    """All slots of a model.

    Attributes:
        slots: By name, in the order of `state_dict`.
        modules: By path, under each of their names.
        groups: The slots that share a tensor or its memory, the owner first. Lone slots are groups of one.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.slots: dict[str, Slot] = {}
        self.modules: dict[str, nn.Module] = {}
        resting = _torch.resting(model)
        for path, module in model.named_modules(remove_duplicate=False):
            site = join("", model, path)
            self.modules[site] = module
            for key, tensor in _own_tensors(module):
                names = _dotted(site, key), _dotted(path, key), _dotted(_saved_path(model, path), key)
                slot = Slot(*names, module, key, resting.get(id(tensor), tensor))
                self.slots[slot.name] = slot
        self._slots_by_tensor: dict[int, list[Slot]] = {}
        for slot in self.slots.values():
            self._slots_by_tensor.setdefault(id(slot.tensor), []).append(slot)
        self.groups = extents.joined(self.slots.values(), _links(list(self._slots_by_tensor.values())))
        self._group_by_slot = {slot: group for group in self.groups for slot in group}
        self._by_wrapped_name = {slot.wrapped_name: slot for slot in self.slots.values()}

    @property
    def tied_groups(self) -> list[list[Slot]]:
        """The groups of more than one name."""
        return [group for group in self.groups if len(group) > 1]

    @property
    def parameters(self) -> list[Slot]:
        """The slots that are not buffers."""
        return [slot for slot in self.slots.values() if slot.is_parameter]

    def group(self, slot: Slot) -> list[Slot]:
        """All that share a slot's tensor or memory."""
        return self._group_by_slot[slot]

    def slots_of(self, tensor: Tensor) -> list[Slot]:
        """The names of one tensor object."""
        return self._slots_by_tensor.get(id(tensor), [])

    def slots_under(self, path: str) -> list[Slot]:
        """Those of a submodule and of all modules within it."""
        return [slot for slot in self.slots.values() if slot.name.startswith(f"{path}.")]

    def find(self, name: str) -> Slot | None:
        """The slot of a name, with or without the wrappers' parts."""
        return self.slots.get(name) or self._by_wrapped_name.get(name)

    def has_place_for(self, name: str) -> bool:
        """Whether the model has this name, or at least the module that would hold it."""
        return self.find(name) is not None or name.rpartition(".")[0] in self.modules

    def sources(self, name: str) -> list[Slot]:
        """The slots from which the attribute `name` comes: its own, or those that something wrapped round it keeps."""
        if (slot := self.find(name)) is not None:
            return [slot]
        path, _, key = name.rpartition(".")
        module = self.modules.get(path)
        if module is None:
            return []
        if parametrize.is_parametrized(module, key):  # reading the attribute would run the parametrization
            holder = _dotted(path, f"parametrizations.{key}")
            return [slot for slot in self.slots.values() if slot.site == holder]
        return self._kept_by_hook(name) or self._behind_attribute(getattr(module, key, None), path, key)

    def unknown(self, name: str, where: str) -> GradproofError:
        """The error for a name that the model lacks."""
        return GradproofError(
            f"{where} names {name!r:.100}, which the model does not have." + closest(name, self.slots)
        )

    def _kept_by_hook(self, name: str) -> list[Slot]:
        return [slot for suffix in _HOOK_SUFFIXES if (slot := self.find(name + suffix))]

    def _behind_attribute(self, value: object, path: str, key: str) -> list[Slot]:
        """The one slot that the `value` of a plain attribute or a property stands for, if any."""
        if isinstance(value, Tensor):
            base = _torch.view_base(value) if value.grad_fn is not None else None
            holders = self.slots_of(value if base is None else base)
            nearby = [slot for slot in holders if slot.name.startswith(f"{path}.")]
            return (nearby or holders)[:1]
        if value is None and path:  # an adapter keeps the layer that it wraps, beside layers of its own
            inner = [slot for slot in self.slots_under(path) if slot.key == key]
            return sorted(inner, key=self._wrapped_layer_first)[:1]
        return []

    def _wrapped_layer_first(self, slot: Slot) -> tuple[bool, int, int]:
        """A key for sorting: a tied weight first, then a matrix before a vector, then the least nested."""
        return len(self.group(slot)) == 1, -len(slot.tensor.shape), slot.name.count(".")


def names_of(slots: Iterable[Slot]) -> tuple[str, ...]:
    """Their names, once each."""
    return tuple(dict.fromkeys(slot.name for slot in slots))


def distinct_tensors(slots: Iterable[Slot]) -> list[Tensor]:
    """Their tensor objects, once each."""
    return list({id(slot.tensor): slot.tensor for slot in slots}.values())


def sharing(group: list[Slot]) -> Sharing:
    """What the slots of a group have in common."""
    tensors = distinct_tensors(group)
    if len(tensors) > 1:
        layouts = {(extents.extent(tensor), tensor.dtype) for tensor in tensors}
        return Sharing.MEMORY if len(layouts) == 1 else Sharing.VIEW
    modules = {id(slot.module) for slot in group}
    sites = {slot.site for slot in group}
    return Sharing.MODULE if len(modules) == 1 and len(sites) > 1 else Sharing.TENSOR


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    return [*parameters, *buffers]


def _saved_path(model: nn.Module, path: str) -> str:
    """The wrappers of `torch.distributed` leave their parts out of a state dict. Those of DDP and `compile` do not."""
    parts = []
    owner = model
    for part in filter(None, path.split(".")):
        if _torch.wrapper_name(owner) != part or not type(owner).__module__.startswith("torch.distributed."):
            parts.append(part)
        owner = _torch.own_modules(owner).get(part, owner)
    return ".".join(parts)


def _dotted(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _links(by_tensor: list[list[Slot]]) -> list[list[Slot]]:
    """The slots that belong together: those of one tensor, and a pair for any two tensors that overlap in memory."""
    firsts = [slots[0] for slots in by_tensor]
    overlaps = extents.overlapping([extents.extent(slot.tensor) for slot in firsts])
    return by_tensor + [[firsts[one], firsts[other]] for one, other in overlaps]
