"""Finds the ties that offloading has undone, and makes them again.

Accelerate gives each name of a tied weight a parameter of its own, and on disk a file of its own. Equal values alone do
not show a tie, since layers often start as copies of one another. So something else must say that there was one.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import nn

from gradproof._run import sites
from gradproof._sources import hf_facts, hf_offloaded
from gradproof._sources.hf_offloaded import Offloaded, Slot


def by_name(models: list[nn.Module]) -> Iterator[list[Slot]]:
    """The ties that a Hugging Face model declares, and those that any of the models has under the same names."""
    seen = [names for model in models for names in sites.names_by_tensor({"": model}).values() if len(names) > 1]
    for model in models:
        yield from _slots_of(seen, model)
        for part in filter(hf_facts.is_pretrained, model.modules()):
            yield from _slots_of(hf_facts.declared_ties(part).allowed, part)


def _slots_of(groups: list[list[str]], model: nn.Module) -> Iterator[list[Slot]]:
    paths = {sites.join("", model, path): path for path, _ in model.named_parameters(remove_duplicate=False)}
    for names in groups:
        yield [Slot.at(model, paths[name]) for name in names if name in paths]


def marked(model: nn.Module, offloaded: Iterable[Offloaded]) -> list[Slot]:
    """The weights of one model that `dispatch_model` found tied to any other.

    Never look across models: a twin has equal weights, and they may lie at addresses that accelerate has since freed.
    """
    modules = dict.fromkeys(model.modules())
    hooks = [hook for module in modules for hook in hf_offloaded.offloading_hooks(module)]
    addresses = {address for hook in hooks for address in hf_offloaded.tied_addresses(hook)}
    resident = [
        Slot(module, key)
        for module in modules
        for key, weight in module.named_parameters(recurse=False)
        if type(weight) is nn.Parameter and not weight.is_meta and weight.data_ptr() in addresses
    ]
    return resident + [each.slot for each in offloaded if each.was_tied and each.slot.module in modules]


def tie_again(group: list[Slot], offloaded: dict[Slot, Offloaded]) -> None:
    """Give each offloaded weight of a group the tensor of the first member that equals it. Resident ones come first."""
    group = sorted(group, key=lambda slot: slot in offloaded)
    for index, slot in enumerate(group):
        if slot not in offloaded:
            continue
        partner = next((other for other in group[:index] if _are_parted_copies(slot, other, offloaded)), None)
        if partner is not None:
            for sharer in [each for each in offloaded if each.get() is slot.get()]:
                sharer.put(partner.get())


def _are_parted_copies(slot: Slot, other: Slot, offloaded: dict[Slot, Offloaded]) -> bool:
    """Two weights in the host's RAM would share it if they were tied. Only a file or another device parts them."""
    ours, theirs = slot.get(), other.get()
    if ours is theirs or theirs.is_meta or (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    is_on_disk = any(offloaded[each].is_on_disk for each in (slot, other) if each in offloaded)
    return (is_on_disk or ours.device != theirs.device) and torch.equal(ours.cpu(), theirs.cpu())
