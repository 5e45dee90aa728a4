"""`find_ties` and `Ties`: the owner map, and tying a model again from it."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from gradproof import _torch
from gradproof._report import GradproofError, closest
from gradproof._run import arguments, extents
from gradproof._ties import values
from gradproof._ties.registry import Registry, Slot, how, names, objects


def find_ties(model: nn.Module) -> "Ties":
    """Find the parameters and buffers that share a tensor or its memory. No values are read.

    Keep the result before a step that may untie them, such as `to_empty` or `load_state_dict(assign=True)`.
    """
    return Ties(Registry(arguments.module(model, "find_ties")))


@dataclass(frozen=True)
class _Part:
    """The names of a group that have one layout. `offset` counts bytes from the start of the owner."""

    names: tuple[str, ...]
    extent: extents.Extent | None
    offset: int


class Ties:
    """Which names of a model are one weight. It holds no tensor, so it keeps no model alive.

    Attributes:
        groups: The lists of names that are tied, each with its owner first.
    """

    def __init__(self, registry: Registry) -> None:
        tied = [group for group in registry.groups if len(group) > 1]
        self.groups = [list(names(group)) for group in tied]
        self._owners = {
            name: group[0].name for group in registry.groups for slot in group for name in (slot.raw, slot.name)
        }
        self._kinds = [how(group) for group in tied]
        self._parts = [_parts(group) for group in tied]

    def __repr__(self) -> str:
        shown = (f"{' = '.join(group)} ({kind})" for group, kind in zip(self.groups, self._kinds, strict=True))
        return f"<Ties: {'; '.join(shown) or 'none'}>"

    def owner(self, name: str) -> str:
        """The first name of the weight that `name` stands for. A weight that is not tied owns itself."""
        if name not in self._owners:
            raise GradproofError(f"The model has no parameter or buffer {name!r:.100}." + closest(name, self._owners))
        return self._owners[name]

    def restore(self, model: nn.Module, keep: str | Iterable[str] | None = None) -> None:
        """Tie these groups again in `model`. Build the optimizer afterwards, since parameters are replaced.

        Args:
            model: The model, or a copy of it.
            keep: For each group whose values have drifted apart, the name whose values stay.

        Raises:
            GradproofError: Values differ and `keep` does not choose. The model is then unchanged.
        """
        registry = Registry(arguments.module(model, "restore"))
        chosen = set(() if keep is None else arguments.globs("keep", keep))
        for name in chosen - {name for group in self.groups for name in group}:
            raise GradproofError(f"keep= names {name!r:.100}, which is in none of these ties: {self!r:.300}")
        plans = [_plan(registry, parts, chosen) for parts in self._parts]
        for slot, tensor, view in (change for plan in plans for change in plan):
            if view is not None:
                tensor.data = view
            _torch.rebind(slot.module, slot.key, tensor)


def _parts(group: list[Slot]) -> list[_Part]:
    layouts: dict[object, list[Slot]] = {}
    for slot in group:
        layouts.setdefault(
            (extents.extent(slot.tensor), slot.tensor.dtype, isinstance(slot.tensor, nn.Parameter)), []
        ).append(slot)
    places = [extents.extent(slots[0].tensor) for slots in layouts.values()]
    first = places[0].start if places[0] else 0
    return [
        _Part(names(slots), each and each._replace(space=None, start=0), each.start - first if each else 0)
        for slots, each in zip(layouts.values(), places, strict=True)
    ]


def _plan(registry: Registry, parts: list[_Part], chosen: set[str]) -> list[tuple[Slot, Tensor, Tensor | None]]:
    """For each slot, the tensor to put there, and the memory that this tensor must point to."""
    kept = [name for part in parts for name in part.names if name in chosen]
    if len(kept) > 1:
        raise GradproofError(f"keep= names both {kept[0]} and {kept[1]}, which are one weight. Choose one.")
    plan: list[tuple[Slot, Tensor, Tensor | None]] = []
    for part in parts:
        slots = [_slot(registry, name) for name in part.names]
        source = next((s for s in slots if s.name in kept), None) or next(
            (s for s in slots if not s.tensor.is_meta), slots[0]
        )
        for slot in slots if not kept else ():
            _require_equal(source, slot, source.tensor)
        view = None
        if plan and not any(extents.overlapping([extents.extent(plan[0][1]), extents.extent(source.tensor)])):
            view = _view(plan[0][1], parts[0], part, source.name in kept)
            if not kept:
                _require_equal(plan[0][0], source, view)
        plan += [(slot, source.tensor, view) for slot in slots]
    return plan


def _slot(registry: Registry, name: str) -> Slot:
    slot = registry.find(name)
    if slot is None and registry.behind(name) is not None:
        raise GradproofError(
            f"Cannot tie {name}: it is no longer a plain parameter. Remove what wraps or replaces it first."
        )
    if slot is None:
        raise registry.unknown(name, "This Ties")
    return slot


def _require_equal(source: Slot, slot: Slot, value: Tensor) -> None:
    if len(objects([source, slot])) < 2:
        return
    choice = f"Choose with keep={source.name!r} or keep={slot.name!r}."
    if words := values.difference(value, slot.tensor):
        raise GradproofError(f"{source.name} and {slot.name} {words}, so tying them loses one. {choice}")
    parts = [_torch.local(tensor) for tensor in (value, slot.tensor)]
    at_stake = any(part.numel() for part in parts) and not any(part.is_meta for part in parts)
    if at_stake and not values.comparable(value, slot.tensor):
        raise GradproofError(
            f"{source.name} and {slot.name} are sharded differently, so this rank cannot tell whether tying them "
            f"loses one. {choice}"
        )


def _view(owner: Tensor, whole: _Part, part: _Part, wins: bool) -> Tensor:
    """The memory of a part that was a view of its owner."""
    now, was, wanted = extents.extent(owner), whole.extent, part.extent
    alike = (
        now
        and was
        and now.shape == was.shape
        and [s * was.itemsize // now.itemsize for s in now.strides] == [*was.strides]
    )
    if wins or not (
        alike and was and wanted and was.itemsize == wanted.itemsize and 0 <= part.offset <= was.stop - wanted.stop
    ):
        raise GradproofError(
            f"Cannot make {part.names[0]} a view of {whole.names[0]} again. That needs the values of "
            f"{whole.names[0]} to be kept, in their old shape. Tie these two by hand."
        )
    strides = [step // wanted.itemsize for step in wanted.strides]
    return owner.detach().as_strided(
        wanted.shape, strides, int(owner.storage_offset()) + part.offset // wanted.itemsize
    )
