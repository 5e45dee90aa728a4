"""A model's parameters and buffers under every name, grouped by what they share."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.utils import parametrize

from gradproof import _torch
from gradproof._report import GradproofError, closest
from gradproof._run import extents
from gradproof._run.sites import join


@dataclass(eq=False)
class Slot:
    """One name of a tensor. `raw` is that name with the parts that torch's wrappers add."""

    name: str
    raw: str
    module: nn.Module
    key: str
    tensor: Tensor

    @property
    def is_parameter(self) -> bool:
        """False for a buffer."""
        return self.key in _torch.own_parameters(self.module)

    @property
    def site(self) -> str:
        """The path of its module."""
        return self.name.rpartition(".")[0]


class Registry:
    """Reads no values.

    Attributes:
        slots: By name, in the order of `state_dict`.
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
            own = [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]
            for key, tensor in own:
                name, raw = (f"{prefix}.{key}" if prefix else key for prefix in (site, path))
                self.slots[name] = Slot(name, raw, module, key, resting.get(id(tensor), tensor))
        self._slots_of: dict[int, list[Slot]] = {}
        for slot in self.slots.values():
            self._slots_of.setdefault(id(slot.tensor), []).append(slot)
        same = list(self._slots_of.values())
        touching = extents.overlapping([extents.extent(slots[0].tensor) for slots in same])
        self.groups = extents.joined(self.slots.values(), same + [[same[a][0], same[b][0]] for a, b in touching])
        self._group_of = {slot: group for group in self.groups for slot in group}
        self._raw = {slot.raw: slot for slot in self.slots.values()}

    def group(self, slot: Slot) -> list[Slot]:
        """All that share a slot's tensor or memory."""
        return self._group_of[slot]

    def slots_of(self, tensor: Tensor) -> list[Slot]:
        """The names of one tensor object."""
        return self._slots_of.get(id(tensor), [])

    def find(self, name: str) -> Slot | None:
        """The slot of a name, with or without the wrappers' parts."""
        return self.slots.get(name) or self._raw.get(name)

    def behind(self, name: str) -> list[Slot] | None:
        """The slots from which the attribute `name` comes: itself, or what a parametrization or an adapter keeps.

        Empty if it comes from none, and None if the model has no such module.
        """
        if (slot := self.find(name)) is not None:
            return [slot]
        path, _, key = name.rpartition(".")
        module = self.modules.get(path)
        if module is None:
            return None
        if parametrize.is_parametrized(module, key):  # reading the attribute would run the parametrization
            inner = f"{path}.parametrizations.{key}".lstrip(".")
            return [slot for slot in self.slots.values() if slot.site == inner]
        kept = [slot for suffix in ("_orig", "_g", "_v") if (slot := self.find(name + suffix))]
        value = None if kept else getattr(module, key, None)
        if isinstance(value, Tensor):
            base = _torch.view_base(value) if value.grad_fn is not None else None
            found = self.slots_of(value if base is None else base)
            kept = [slot for slot in found if slot.name.startswith(f"{path}.")][:1] or found[:1]
        elif value is None and not kept and path:  # an adapter keeps the layer that it wraps
            nested = [slot for slot in self.slots.values() if slot.key == key and slot.name.startswith(f"{path}.")]
            kept = sorted(
                nested, key=lambda slot: (len(self.group(slot)) == 1, -len(slot.tensor.shape), slot.name.count("."))
            )[:1]
        return kept

    def unknown(self, name: str, where: str) -> GradproofError:
        """The error for a name that the model lacks."""
        return GradproofError(
            f"{where} names {name!r:.100}, which the model does not have." + closest(name, self.slots)
        )


def names(slots: list[Slot]) -> tuple[str, ...]:
    """Their names, once each."""
    return tuple(dict.fromkeys(slot.name for slot in slots))


def objects(slots: list[Slot]) -> list[Tensor]:
    """Their distinct tensors."""
    return list({id(slot.tensor): slot.tensor for slot in slots}.values())


def how(group: list[Slot]) -> str:
    """What a group shares: "module", "tensor", "memory" (a half tie), or a "view" of it in another layout."""
    tensors = objects(group)
    if len(tensors) == 1:
        return (
            "module" if len({id(slot.module) for slot in group}) == 1 < len({slot.site for slot in group}) else "tensor"
        )
    return "memory" if len({(extents.extent(tensor), tensor.dtype) for tensor in tensors}) == 1 else "view"
