"""Would loading a checkpoint give every weight exactly one value?"""

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._report import Finding, GradproofError, Kind, ReportBuilder
from gradproof._report.words import listing
from gradproof._run import extents
from gradproof._shadow import replay
from gradproof._ties import values
from gradproof._ties.checkpoint_files import LazyCheckpoint
from gradproof._ties.registry import Sharing, Slot, WeightRegistry, names_of, sharing

_MOST_PREFIX_PARTS = 2


class _Prefixes(NamedTuple):
    """What the names on one side begin with that those on the other lack, from a wrapper or a head. One is empty."""

    of_model: str = ""
    of_checkpoint: str = ""


class _SavedConflict(NamedTuple):
    """The first name whose saved value contradicts an earlier one. Views that overlap have no `mismatch` to show."""

    slot: Slot
    mismatch: values.ValueMismatch | None


def judge(registry: WeightRegistry, checkpoint: LazyCheckpoint, builder: ReportBuilder) -> None:
    """Only the values of tied names are read."""
    keys = _checkpoint_keys(registry, checkpoint, builder)
    unfilled: list[Slot] = []
    for group in registry.groups:
        saved = [slot for slot in group if slot in keys]
        if len(saved) > 1:
            _judge_tied_values(saved, [checkpoint[keys[slot]]() for slot in saved], builder)
        unfilled += _unfilled(group, saved)
    _judge_unfilled(unfilled, list(keys), builder)


def _checkpoint_keys(registry: WeightRegistry, checkpoint: LazyCheckpoint, builder: ReportBuilder) -> dict[Slot, str]:
    """The checkpoint's key for each slot that it has."""
    by_plain_name = {_without_wrappers(key): key for key in checkpoint}
    prefixes = _best_prefixes(registry.slots, by_plain_name)
    if prefixes is None:
        raise GradproofError(
            f"The checkpoint has none of the model's names: it has {next(iter(checkpoint), 'nothing')!r:.80}, and the "
            f"model {next(iter(registry.slots), 'nothing')!r:.80}. Give this model's own state dict."
        )
    for side, prefix in (("model", prefixes.of_model), ("checkpoint", prefixes.of_checkpoint)):
        if prefix:
            builder.note(
                f"The {side}'s names have the prefix {prefix!r}, which a plain load_state_dict does not remove."
            )
    keys = {}
    for name, slot in registry.slots.items():
        translated = prefixes.of_checkpoint + name.removeprefix(prefixes.of_model)
        if key := by_plain_name.get(translated, by_plain_name.get(name)):
            keys[slot] = key
    return keys


def _without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _torch.WRAPPER_NAMES)


def _best_prefixes(model_names: Mapping[str, object], saved_names: Mapping[str, object]) -> _Prefixes | None:
    """Those under which the most names match, or None if no name matches under any. In a draw, no prefix wins."""
    matches = Counter({_Prefixes(): len(model_names.keys() & saved_names.keys())})
    for name in model_names:
        matches.update(_Prefixes(of_model=prefix) for prefix in _removable_prefixes(name, saved_names))
    for name in saved_names:
        matches.update(_Prefixes(of_checkpoint=prefix) for prefix in _removable_prefixes(name, model_names))
    ((best, count),) = matches.most_common(1)
    return best if count else None


def _removable_prefixes(name: str, known: Container[str]) -> Iterator[str]:
    """The beginnings of `name`, each with its dot, without which it is a known name."""
    prefix = ""
    for part in name.split(".")[:-1][:_MOST_PREFIX_PARTS]:
        prefix += f"{part}."
        if name.removeprefix(prefix) in known:
            yield prefix


def _judge_tied_values(slots: list[Slot], saved: list[Tensor], builder: ReportBuilder) -> None:
    """`saved` has the checkpoint's tensor for each of these names of one weight."""
    if any(_torch.local(tensor).is_meta for tensor in saved):
        builder.doubt(
            "The checkpoint's tied weights are on the meta device, so their values cannot be compared. Give the saved "
            "file."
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
        builder.doubt(
            f"The checkpoint's values for {listing(names_of(slots))} cannot be compared, since this rank lacks "
            "matching shards of them. Check the whole checkpoint against the model before it is sharded."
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


def _unfilled(group: list[Slot], saved: list[Slot]) -> list[Slot]:
    """The slots of a group that belong in a state dict, and that loading its `saved` ones leaves as they are."""
    persistent = [slot for slot in group if _torch.is_saved(slot.module, slot.key)]
    return [slot for slot in persistent if not any(_fills(other.tensor, slot.tensor) for other in saved)]


def _fills(loaded: Tensor, tensor: Tensor) -> bool:
    """Whether writing to one tensor sets all of another that overlaps it."""
    if loaded is tensor:
        return True
    outer, inner = extents.extent(loaded), extents.extent(tensor)
    if outer is None or inner is None:
        return False
    return outer.start <= inner.start and inner.stop <= outer.stop and loaded.numel() >= tensor.numel()


def _judge_unfilled(unfilled: list[Slot], saved: list[Slot], builder: ReportBuilder) -> None:
    """A parameter that nothing fills is a finding, unless it is frozen and the checkpoint is an adapter's."""
    is_adapter = _holds_only_trainable(saved)
    missing = []
    harmless = []
    for slot in unfilled:
        if slot.is_parameter and (slot.tensor.requires_grad or not is_adapter):
            missing.append(slot)
        else:
            harmless.append(slot)
    if harmless:
        builder.note(f"Not in the checkpoint, and not trained: {listing(names_of(harmless))}.")
    if missing:
        builder.findings.append(_gap_finding(missing, _likely_owner(missing[0], saved)))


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
        f"The checkpoint leaves out {missing[0].name}, and the model ties it to nothing that is there, so a lenient "
        "load leaves it as it is."
    )
    if likely_owner:
        message += f" It may come from a model that ties it to {likely_owner.name}: tie them before loading."
    return Finding(
        kind=Kind.CHECKPOINT_GAP, message=message, site=missing[0].site, names=names_of(missing), phase="forward"
    )
