"""Would loading a checkpoint give every weight exactly one value?"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._report import Finding, GradproofError, Item, Kind, Part, ReportBuilder
from gradproof._report.words import counted, listing
from gradproof._run import extents
from gradproof._shadow import replay
from gradproof._ties import renaming, values
from gradproof._ties.checkpoint_files import LazyCheckpoint, shape_of
from gradproof._ties.registry import Sharing, Slot, WeightRegistry, names_of, sharing


class _MisnamedKeys(NamedTuple):
    """The key under which a checkpoint has each of some slots, and the change that would make those fit."""

    change: renaming.Renaming
    keys: dict[Slot, str]


class _SavedConflict(NamedTuple):
    """The first name whose saved value contradicts an earlier one. Views that overlap have no `mismatch` to show."""

    slot: Slot
    mismatch: values.ValueMismatch | None


def judge(registry: WeightRegistry, checkpoint: LazyCheckpoint, builder: ReportBuilder) -> None:
    """Only the values of tied names are read."""
    if checkpoint.nesting:
        builder.note(f"The weights are in checkpoint{checkpoint.nesting}, so load that and not the whole.")
    keys = {slot: slot.saved_name for slot in registry.slots.values() if slot.saved_name in checkpoint.tensors}
    misnamed = _misnamed_keys(registry, checkpoint, keys)
    if misnamed is not None:
        keys |= misnamed.keys
        if checkpoint.from_file and misnamed.change.is_done_by_from_pretrained(registry.model):
            builder.note(f"from_pretrained loads the checkpoint. For load_state_dict: {misnamed.change.describe()}.")
            misnamed = None
    if not keys:
        raise _no_common_name(registry, checkpoint)

    for group in registry.tied_groups:
        saved = [slot for slot in group if slot in keys]
        if len(saved) > 1:
            _judge_tied_values(saved, [checkpoint.tensors[keys[slot]].load() for slot in saved], builder)
    _judge_shapes(registry, checkpoint, keys, builder)
    missing = _missing(_unfilled(registry, keys), list(keys), builder)
    if misnamed is not None:
        builder.findings.append(_misnamed_finding(misnamed, len(keys), missing, checkpoint.nesting))
    elif missing:
        builder.findings.append(_gap_finding(missing, _likely_owner(missing[0], list(keys))))
    builder.coverage.fail(_items(missing))
    builder.coverage.verify(_items(keys), 0.0)


def _items(slots: Iterable[Slot]) -> list[Item]:
    return [Item(Part.CHECKPOINT, slot.name) for slot in slots]


def _misnamed_keys(registry: WeightRegistry, checkpoint: LazyCheckpoint, keys: dict[Slot, str]) -> _MisnamedKeys | None:
    """Match what a load would ignore with what it would leave unfilled. `keys` are those that fit as they are."""
    used = set(keys.values())
    ignored = {key: saved.shape for key, saved in checkpoint.tensors.items() if key not in used}
    unfilled = {slot.saved_name: slot for slot in _unfilled(registry, keys)}
    found = renaming.best(ignored, {name: shape_of(slot.tensor) for name, slot in unfilled.items()})
    if found is None:
        return None
    change, key_by_name = found
    misnamed = {slot: key_by_name[name] for name, slot in unfilled.items() if name in key_by_name}
    return _MisnamedKeys(change, misnamed) if any(slot.is_learned for slot in misnamed) else None


def _no_common_name(registry: WeightRegistry, checkpoint: LazyCheckpoint) -> GradproofError:
    saved = next(iter(checkpoint.tensors), "nothing")
    own = next(iter(registry.slots), "nothing")
    return GradproofError(
        f"The checkpoint has none of the model's names: it has {saved!r:.80}, and the model {own!r:.80}. Give this "
        "model's own state dict."
    )


def _judge_shapes(
    registry: WeightRegistry, checkpoint: LazyCheckpoint, keys: dict[Slot, str], builder: ReportBuilder
) -> None:
    """Another shape is no finding, since a module may resize what it loads."""
    if _torch.is_sharded(registry.model):  # its own tensors may be flat pieces
        return
    shapes = {slot: checkpoint.tensors[key].shape for slot, key in keys.items() if slot.is_parameter}
    unfit = [slot for slot, shape in shapes.items() if not renaming.shapes_fit(shape, shape_of(slot.tensor))]
    if not unfit:
        return
    first = unfit[0]
    message = (
        f"The checkpoint has {first.name} in the shape {list(shapes[first] or ())}, and the model in "
        f"{list(first.tensor.shape)}. Loading raises, or leaves it as it is. Resize one of them."
    )
    builder.warn(_gap(message, unfit))
    builder.coverage.miss(_items(unfit), "The checkpoint has another shape there, so a plain load does not take it.")


def _judge_tied_values(slots: list[Slot], saved: list[Tensor], builder: ReportBuilder) -> None:
    """`saved` has the checkpoint's tensor for each of these names of one weight."""
    if any(_torch.local(tensor).is_meta for tensor in saved):
        builder.coverage.miss(
            _items(slots),
            "The checkpoint's tied weights are on the meta device, so their values cannot be compared. Give the saved "
            "file.",
        )
    if sharing(slots) is Sharing.VIEW:
        # A shard has no known place within a view.
        comparable = not any(map(values.is_distributed, [*saved, *(slot.tensor for slot in slots)]))
        conflict = _conflict_of_views(slots, saved) if comparable else None
    else:
        comparable = all(values.comparable(saved[0], other) for other in saved[1:])
        conflict = _conflict_of_copies(slots, saved)
    if conflict:
        builder.findings.append(_conflict_finding(slots, conflict))
    elif not comparable:
        builder.coverage.miss(
            _items(slots),
            "The checkpoint's values cannot be compared, since this rank lacks matching shards of them. Check the "
            "whole checkpoint against the model before it is sharded.",
        )


def _conflict_of_copies(slots: list[Slot], saved: list[Tensor]) -> _SavedConflict | None:
    for slot, value in zip(slots[1:], saved[1:], strict=True):
        if mismatch := values.mismatch(saved[0], value):
            return _SavedConflict(slot, mismatch)
    return None


def _conflict_of_views(slots: list[Slot], saved: list[Tensor]) -> _SavedConflict | None:
    """Load the values one by one into scratch memory that overlaps as the model's does, and see if one is undone."""
    layouts = [layout for slot in slots if (layout := extents.extent(slot.tensor)) is not None]
    if not _can_be_loaded(layouts, saved):
        return None
    views = _scratch_views(layouts, saved[0].dtype)
    for index, slot in enumerate(slots):
        replay.overwrite(views[index], saved[index])
        if any(map(values.mismatch, views[:index], saved[:index])):
            return _SavedConflict(slot, mismatch=None)
    return None


def _can_be_loaded(layouts: list[extents.Extent], saved: list[Tensor]) -> bool:
    """Whether one scratch tensor can take all these values."""
    return all(
        layout.shape == value.shape and not value.is_meta and layout.itemsize == layouts[0].itemsize
        for layout, value in zip(layouts, saved, strict=True)
    )


def _scratch_views(layouts: list[extents.Extent], dtype: torch.dtype) -> list[Tensor]:
    itemsize = layouts[0].itemsize
    start = min(layout.start for layout in layouts)
    stop = max(layout.stop for layout in layouts)
    scratch = torch.zeros((stop - start) // itemsize, dtype=dtype)
    views = []
    for layout in layouts:
        strides = [stride // itemsize for stride in layout.strides]
        views.append(scratch.as_strided(layout.shape, strides, (layout.start - start) // itemsize))
    return views


def _unfilled(registry: WeightRegistry, saved: Collection[Slot]) -> list[Slot]:
    """The slots that belong in a state dict, and that loading the `saved` ones leaves as they are."""
    return [
        slot
        for slot in registry.slots.values()
        if _torch.is_saved(slot.module, slot.key)
        and not any(other in saved and _fills(other.tensor, slot.tensor) for other in registry.group(slot))
    ]


def _fills(loaded: Tensor, tensor: Tensor) -> bool:
    """Whether writing to one tensor sets all of another that overlaps it."""
    if loaded is tensor:
        return True
    outer, inner = extents.extent(loaded), extents.extent(tensor)
    if outer is None or inner is None:
        return False
    return outer.start <= inner.start and inner.stop <= outer.stop and loaded.numel() >= tensor.numel()


def _missing(unfilled: list[Slot], saved: list[Slot], builder: ReportBuilder) -> list[Slot]:
    """Those that ought to be there: all that is learned, or in an adapter's checkpoint all that is trainable."""
    lacks_frozen = any(slot.is_parameter and not slot.tensor.requires_grad for slot in unfilled)
    is_adapter = lacks_frozen and _holds_only_trainable(saved)
    missing = []
    harmless = []
    for slot in unfilled:
        is_counter = not slot.is_parameter and not slot.tensor.is_floating_point()
        if slot.tensor.requires_grad or (slot.is_learned and not is_adapter and not is_counter):
            missing.append(slot)
        else:
            harmless.append(slot)
    if harmless:
        builder.note(f"Not in the checkpoint, and not trained: {listing(names_of(harmless))}.")
        builder.coverage.skip(_items(harmless), "It is not in the checkpoint, and is not trained.")
    return missing


def _holds_only_trainable(saved: list[Slot]) -> bool:
    parameters = [slot.tensor for slot in saved if slot.is_parameter]
    return bool(parameters) and all(parameter.requires_grad for parameter in parameters)


def _likely_owner(slot: Slot, saved: list[Slot]) -> Slot | None:
    """The one saved matrix with a slot's shape, if there is exactly one."""
    alike = [other for other in saved if other.tensor.shape == slot.tensor.shape]
    return alike[0] if len(alike) == 1 and slot.tensor.ndim > 1 else None


def _conflict_finding(slots: list[Slot], conflict: _SavedConflict) -> Finding:
    how = conflict.mismatch.describe() if conflict.mismatch else "disagree where they overlap"
    message = (
        f"The checkpoint has two values for one weight: {slots[0].name} and {conflict.slot.name} {how}. Loading keeps "
        "whichever comes last. Untie them in the model, or choose one."
    )
    return Finding(
        kind=Kind.CHECKPOINT_CONFLICT, message=message, site=conflict.slot.site, names=names_of(slots), phase="forward"
    )


def _gap_finding(missing: list[Slot], likely_owner: Slot | None) -> Finding:
    message = (
        f"The checkpoint leaves out {missing[0].name}, and the model ties it to nothing that is there, so a load with "
        "strict=False leaves it as it is."
    )
    if likely_owner:
        message += f" It may come from a model that ties it to {likely_owner.name}: tie them before loading."
    return _gap(message, missing)


def _misnamed_finding(misnamed: _MisnamedKeys, found: int, missing: list[Slot], nesting: str) -> Finding:
    """`found` counts the slots that the checkpoint has under any key, and `missing` has those that it lacks."""
    first, key = next(iter(misnamed.keys.items()))
    lost = counted(len(misnamed.keys), "tensor")
    effect = "fills no weight at all" if len(misnamed.keys) == found else f"leaves out {lost}"
    where = f" in checkpoint{nesting}" if nesting else ""
    message = (
        f"The checkpoint has the key {key!r} where the model loads {first.saved_name!r}, so a load with strict=False "
        f"{effect}. {misnamed.change.describe()}{where}."
    )
    if missing:
        message += f" Even then it lacks {listing(names_of(missing))}."
    return _gap(message, [*misnamed.keys, *missing], strip=misnamed.change.old, add=misnamed.change.new)


def _gap(message: str, slots: list[Slot], **evidence: str) -> Finding:
    return Finding(
        kind=Kind.CHECKPOINT_GAP,
        message=message,
        site=slots[0].site,
        names=names_of(slots),
        phase="forward",
        evidence=dict(evidence),
    )
