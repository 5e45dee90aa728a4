"""Ties a model again, from a description of its ties that holds no tensor.

Names that had one layout get one tensor object. Names that saw the owner's memory in another layout, as a transpose
does, keep a tensor of their own, which is pointed at that memory again.
"""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor, nn

from gradproof import _torch
from gradproof._report import GradproofError
from gradproof._run import extents
from gradproof._ties import values
from gradproof._ties.registry import Slot, WeightRegistry, names_of


@dataclass(frozen=True)
class TiedLayout:
    """The names of a group that saw its memory in one way.

    Attributes:
        extent: Their shape and strides, without an address. None if they had no plain memory.
        offset: Their distance in bytes from the start of the group's owner.
    """

    names: tuple[str, ...]
    extent: extents.Extent | None
    offset: int


@dataclass(frozen=True)
class _Rebinding:
    """Slots that all get one tensor, and the memory that this tensor must point to, where that is not its own."""

    slots: list[Slot]
    tensor: Tensor
    memory: Tensor | None = None


def layouts_of(group: list[Slot]) -> list[TiedLayout]:
    """Describe a group of tied slots. The owner's layout comes first."""
    alike: dict[object, list[Slot]] = {}
    for slot in group:
        # A buffer on a parameter's memory must stay a buffer, so it never gets the same object.
        key = extents.extent(slot.tensor), slot.tensor.dtype, isinstance(slot.tensor, nn.Parameter)
        alike.setdefault(key, []).append(slot)
    owner = extents.extent(group[0].tensor)
    owner_start = owner.start if owner else 0
    layouts = []
    for slots in alike.values():
        extent = extents.extent(slots[0].tensor)
        if extent is None:
            layouts.append(TiedLayout(names_of(slots), None, 0))
        else:
            without_address = extent._replace(space=None, start=0)
            layouts.append(TiedLayout(names_of(slots), without_address, extent.start - owner_start))
    return layouts


def tie_again(registry: WeightRegistry, groups: list[list[TiedLayout]], keep: Collection[str]) -> None:
    """All is planned before anything changes, so that an error leaves the model as it was."""
    plan = [rebinding for layouts in groups for rebinding in _plan_group(registry, layouts, keep)]
    for rebinding in plan:
        if rebinding.memory is not None:
            rebinding.tensor.data = rebinding.memory
        for slot in rebinding.slots:
            _torch.rebind(slot.module, slot.key, rebinding.tensor)


def _plan_group(registry: WeightRegistry, layouts: list[TiedLayout], keep: Collection[str]) -> list[_Rebinding]:
    kept = _kept_name(layouts, keep)
    owner_layout, *view_layouts = layouts
    owner_slots = _slots(registry, owner_layout)
    owner = _source_of_values(owner_slots, kept)
    plan = [_Rebinding(owner_slots, owner.tensor)]
    for layout in view_layouts:
        slots = _slots(registry, layout)
        source = _source_of_values(slots, kept)
        memory = None
        if not any(extents.overlapping([extents.extent(owner.tensor), extents.extent(source.tensor)])):
            memory = _view_of(owner.tensor, owner_layout, layout)
            if memory is None or source.name == kept:
                raise GradproofError(
                    f"Cannot make {layout.names[0]} a view of {owner_layout.names[0]} again. That needs the values of "
                    f"{owner_layout.names[0]} to be kept, in their old shape. Tie these two by hand."
                )
            if kept is None:
                _require_no_loss(owner_slots[0], memory, source)
        plan.append(_Rebinding(slots, source.tensor, memory))
    return plan


def _kept_name(layouts: list[TiedLayout], keep: Collection[str]) -> str | None:
    """The name in this group whose values the user chose, if any."""
    kept = [name for layout in layouts for name in layout.names if name in keep]
    if len(kept) > 1:
        raise GradproofError(f"keep= names both {kept[0]} and {kept[1]}, which are one weight. Choose one.")
    return kept[0] if kept else None


def _slots(registry: WeightRegistry, layout: TiedLayout) -> list[Slot]:
    slots = []
    for name in layout.names:
        if slot := registry.find(name):
            slots.append(slot)
        elif registry.has_place_for(name):
            raise GradproofError(
                f"Cannot tie {name}: it is no longer a plain parameter. Remove what wraps or replaces it first."
            )
        else:
            raise registry.unknown(name, "This Ties")
    return slots


def _source_of_values(slots: list[Slot], kept: str | None) -> Slot:
    """The slot whose tensor all these get: the kept one, or else the first that has values."""
    for slot in slots:
        if slot.name == kept:
            return slot
    source = next((slot for slot in slots if not slot.tensor.is_meta), slots[0])
    if kept is None:
        for slot in slots:
            _require_no_loss(source, source.tensor, slot)
    return source


def _require_no_loss(source: Slot, new_values: Tensor, slot: Slot) -> None:
    """Refuse to give `slot` the `new_values` that come from `source`, unless it has the same ones now."""
    if source.tensor is slot.tensor:
        return
    choice = f"Choose with keep={source.name!r} or keep={slot.name!r}."
    if mismatch := values.mismatch(new_values, slot.tensor):
        raise GradproofError(f"{source.name} and {slot.name} {mismatch.describe()}, so tying them loses one. {choice}")
    shards = [_torch.local(new_values), _torch.local(slot.tensor)]
    has_values = any(shard.numel() for shard in shards) and not any(shard.is_meta for shard in shards)
    if has_values and not values.comparable(new_values, slot.tensor):
        raise GradproofError(
            f"{source.name} and {slot.name} are sharded differently, so this rank cannot tell whether tying them "
            f"loses one. {choice}"
        )


def _view_of(owner: Tensor, owner_layout: TiedLayout, view_layout: TiedLayout) -> Tensor | None:
    """The owner's memory as the view saw it. None if the owner is now laid out otherwise, or never held all of it."""
    old_owner, view = owner_layout.extent, view_layout.extent
    if old_owner is None or view is None or not _has_layout(owner, old_owner):
        return None
    lies_within_owner = 0 <= view_layout.offset <= old_owner.stop - view.stop
    if view.itemsize != old_owner.itemsize or not lies_within_owner:
        return None
    strides = [stride // view.itemsize for stride in view.strides]
    offset = int(owner.storage_offset()) + view_layout.offset // view.itemsize
    return owner.detach().as_strided(view.shape, strides, offset)


def _has_layout(tensor: Tensor, old: extents.Extent) -> bool:
    """Whether it has the old shape and strides. Extents count bytes, and the dtype may have changed since."""
    now = extents.extent(tensor)
    if now is None or now.shape != old.shape:
        return False
    return tuple(stride * old.itemsize // now.itemsize for stride in now.strides) == old.strides
