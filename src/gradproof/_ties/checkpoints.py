"""Would loading a checkpoint give every weight exactly one value?"""

from collections import Counter

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._report import Finding, GradproofError, Kind, ReportBuilder
from gradproof._report.words import listing
from gradproof._run import extents
from gradproof._shadow import replay
from gradproof._ties import values
from gradproof._ties.registry import Registry, Slot, how, names
from gradproof._ties.saved import Table


def judge(registry: Registry, table: Table, builder: ReportBuilder) -> None:
    """Only the values of tied names are read."""
    keys = _keys(registry, table, builder)
    gaps = []
    for group in registry.groups:
        saved = [slot for slot in group if slot in keys]
        tensors = [table[keys[slot]]() for slot in saved] if len(saved) > 1 else []
        if any(_torch.local(tensor).is_meta for tensor in tensors):
            builder.doubt(
                "The checkpoint's tied weights are on the meta device, so their values cannot be compared. Give "
                "the saved file."
            )
        if tensors and (conflict := _conflict(saved, tensors)):
            message = (
                f"The checkpoint has two values for one weight: {saved[0].name} and {conflict[0].name} {conflict[1]}. "
                "Loading keeps whichever comes last. Untie them in the model, or choose one."
            )
            builder.findings.append(
                Finding(
                    kind=Kind.CHECKPOINT_CONFLICT,
                    message=message,
                    site=conflict[0].site,
                    names=names(saved),
                    phase="forward",
                )
            )
        elif tensors and not _comparable(saved, tensors):
            builder.doubt(
                f"The checkpoint's values for {listing(names(saved))} cannot be compared, since this rank lacks "
                "matching shards of them. Check the whole checkpoint against the model before it is sharded."
            )
        gaps += [
            slot
            for slot in group
            if _torch.is_saved(slot.module, slot.key) and not any(_covers(other, slot) for other in saved)
        ]
    # An adapter's checkpoint holds what trains, and nothing else.
    adapter = any(s.is_parameter for s in keys) and all(s.tensor.requires_grad for s in keys if s.is_parameter)
    faulty = [slot for slot in gaps if slot.is_parameter and (slot.tensor.requires_grad or not adapter)]
    if len(faulty) < len(gaps):
        builder.note(f"Not in the checkpoint, and not trained: {listing(names([s for s in gaps if s not in faulty]))}.")
    if faulty:
        twin = _twin(faulty[0], keys)
        cause = f" It may come from a model that ties it to {twin.name}: tie them before loading." if twin else ""
        message = (
            f"The checkpoint leaves out {faulty[0].name}, and the model ties it to nothing that is there, so a "
            f"lenient load leaves it as it is.{cause}"
        )
        builder.findings.append(
            Finding(
                kind=Kind.CHECKPOINT_GAP, message=message, site=faulty[0].site, names=names(faulty), phase="forward"
            )
        )


def _keys(registry: Registry, table: Table, builder: ReportBuilder) -> dict[Slot, str]:
    """The checkpoint's name for each slot. Either side may have a prefix, from a wrapper or a head."""
    plain = {".".join(p for p in key.split(".") if p not in _torch.WRAPPER_NAMES): key for key in table}

    def tails(name: str) -> list[tuple[str, str]]:
        parts = name.split(".")
        return [("".join(f"{part}." for part in parts[:n]), ".".join(parts[n:])) for n in range(min(len(parts), 3))]

    votes: Counter[tuple[str, str]] = Counter({("", ""): sum(name in plain for name in registry.slots)})
    votes.update((prefix, "") for name in registry.slots for prefix, rest in tails(name)[1:] if rest in plain)
    votes.update(("", prefix) for key in plain for prefix, rest in tails(key)[1:] if rest in registry.slots)
    (ours, theirs), count = votes.most_common(1)[0]
    if not count:
        raise GradproofError(
            f"The checkpoint has none of the model's names: it has {next(iter(table), 'nothing')!r:.80}, and the model "
            f"{next(iter(registry.slots), 'nothing')!r:.80}. Give this model's own state dict."
        )
    if ours or theirs:
        builder.note(
            f"The {'model' if ours else 'checkpoint'}'s names have the prefix {ours or theirs!r}, which a "
            "plain load_state_dict does not remove."
        )
    wanted = {slot: (theirs + slot.name.removeprefix(ours), slot.name) for slot in registry.slots.values()}
    return {
        slot: plain[key] for slot, options in wanted.items() if (key := next((k for k in options if k in plain), None))
    }


def _comparable(slots: list[Slot], saved: list[Tensor]) -> bool:
    """Whether `_conflict` can tell on this rank. It has no place for a shard within a view."""
    if how(slots) == "view":
        return not any(map(values.is_distributed, [*saved, *(slot.tensor for slot in slots)]))
    return all(values.comparable(saved[0], other) for other in saved[1:])


def _conflict(slots: list[Slot], saved: list[Tensor]) -> tuple[Slot, str] | None:
    if how(slots) != "view":
        found = ((slot, values.difference(saved[0], value)) for slot, value in zip(slots[1:], saved[1:], strict=True))
        return next(((slot, words) for slot, words in found if words), None)
    if not _comparable(slots, saved):
        return None
    places = [each for slot in slots if (each := extents.extent(slot.tensor)) is not None]
    if any(
        e.shape != v.shape or v.is_meta or e.itemsize != places[0].itemsize for e, v in zip(places, saved, strict=True)
    ):
        return None
    start, size = min(each.start for each in places), places[0].itemsize  # load them all into a scratch copy
    scratch = torch.zeros((max(each.stop for each in places) - start) // size, dtype=saved[0].dtype)
    views = [
        scratch.as_strided(e.shape, [step // size for step in e.strides], (e.start - start) // size) for e in places
    ]
    for index, (slot, view, value) in enumerate(zip(slots, views, saved, strict=True)):
        replay.overwrite(view, value)
        if any(values.difference(earlier, before) for earlier, before in zip(views[:index], saved, strict=False)):
            return slot, "disagree where they overlap"
    return None


def _covers(saved: Slot, slot: Slot) -> bool:
    """Whether loading one name fills the other."""
    a, b = extents.extent(saved.tensor), extents.extent(slot.tensor)
    inside = a is not None and b is not None and a.start <= b.start and b.stop <= a.stop
    return saved.tensor is slot.tensor or (inside and saved.tensor.numel() >= slot.tensor.numel())


def _twin(slot: Slot, keys: dict[Slot, str]) -> Slot | None:
    """The one saved matrix with a slot's shape, if there is exactly one."""
    alike = [other for other in keys if other.tensor.shape == slot.tensor.shape]
    return alike[0] if len(alike) == 1 and slot.tensor.ndim > 1 else None
