"""Lets a check run a model whose weights accelerate has offloaded to the host or to disk.

Such a model rests on the meta device. Its hooks make new parameters for each forward and drop them afterwards, so no
gradient can be asked for, and no weight can be followed from one run to the next. For the time of a check we give each
offloaded tensor one lasting parameter or buffer over the offloaded memory, and move that where the hook would.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from gradproof._run import reachable, sites, tree
from gradproof._sources import hf_facts, hf_offloaded
from gradproof._sources.hf_offloaded import Offloaded, Slot

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_ARGUMENT_DEPTH = 2
"""Deep enough for a model in a list within `args`."""

_Undo = list[Callable[[], None]]


def with_weights_in_place(check: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Decorates a public check. While it runs, each offloaded model that its arguments lead to has its weights."""

    @functools.wraps(check)
    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        __tracebackhide__ = True
        undo: _Undo = []
        try:
            _put_in_place(_models_among([*args, *kwargs.values()]), undo)
            return check(*args, **kwargs)
        finally:
            try:
                _take_back(undo)
            except KeyboardInterrupt:  # Ctrl-C must not leave the model half restored
                _take_back(undo)
                raise

    return run


def _take_back(undo: _Undo) -> None:
    for step in reversed(undo):
        step()


def _models_among(arguments: list[Any]) -> list[nn.Module]:
    """The modules that are passed, and those that a function which is passed holds on to."""
    passed = [each for argument in arguments for each in tree.walk(argument, depth=_ARGUMENT_DEPTH)]
    held = [each for argument in arguments if callable(argument) for each in reachable.captured(argument)]
    return [module for _, module in reachable.distinct_modules(passed + held)]


def _put_in_place(models: list[nn.Module], undo: _Undo) -> None:
    """Each step is added to `undo` before it is taken, so that an interrupt cannot come between the two."""
    modules = dict.fromkeys(module for model in models for module in model.modules())
    loads = [
        (module, hook, list(hf_offloaded.offloaded_by(hook, module)))
        for module in modules
        for hook in hf_offloaded.offloading_hooks(module)
    ]
    if not loads:
        return
    offloaded = {each.slot: each for _, _, tensors in loads for each in tensors}
    ties = [*_named_ties(models), _marked_as_tied(modules, [hook for _, hook, _ in loads], offloaded.values())]

    undo.extend(functools.partial(slot.put, slot.get()) for slot in offloaded)
    with torch.inference_mode(False):
        _fill(offloaded.values())
    for group in ties:
        _tie_again(group, offloaded)

    for module, hook, tensors in loads:
        undo.append(functools.partial(vars(module).update, _hook_attributes(module)))
        vars(module)["_hf_hook"] = hf_offloaded.without_offloading(vars(module)["_hf_hook"])
        if hook.execution_device is not None:
            slots, device = [each.slot for each in tensors], torch.device(hook.execution_device)
            vars(module)["_old_forward"] = _on_device(vars(module)["_old_forward"], slots, device)


def _hook_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: vars(module)[name] for name in ("_hf_hook", "_old_forward")}


def _fill(offloaded: Iterable[Offloaded]) -> None:
    """Replace each tensor on the meta device. Those that were offloaded from the same memory become one again."""
    made: dict[tuple[Any, ...], Tensor] = {}
    for slot, values, _, _ in offloaded:
        resting = slot.get()
        key = values.data_ptr(), values.shape, values.stride(), resting.dtype, resting.requires_grad, slot.is_parameter
        if key not in made or not values.numel():  # all empty tensors have one address
            # Accelerate casts too. `.data` has a version counter of its own, which spares the user's graphs.
            tensor = values.data.to(resting.dtype)
            made[key] = nn.Parameter(tensor, resting.requires_grad) if slot.is_parameter else tensor
        slot.put(made[key])


# Ties. Accelerate gives each name of a tied weight a parameter of its own, and on disk a file of its own. Equal values
# alone do not show a tie, since layers often start as copies of one another, so there must be a witness too.


def _named_ties(models: list[nn.Module]) -> Iterator[list[Slot]]:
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


def _marked_as_tied(modules: Iterable[nn.Module], hooks: list[Any], offloaded: Iterable[Offloaded]) -> list[Slot]:
    """The weights that `dispatch_model` found tied to any other."""
    addresses = {address for hook in hooks for address in hf_offloaded.tied_addresses(hook)}
    resident = [
        Slot(module, key)
        for module in modules
        for key, weight in module.named_parameters(recurse=False)
        if type(weight) is nn.Parameter and not weight.is_meta and weight.data_ptr() in addresses
    ]
    return resident + [each.slot for each in offloaded if each.was_tied]


def _tie_again(group: list[Slot], offloaded: dict[Slot, Offloaded]) -> None:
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


# The forward


def _on_device(forward: Callable[..., Any], slots: list[Slot], device: torch.device) -> Callable[..., Any]:
    """`forward`, with the tensors in `slots` on the device while it runs. Gradients flow back through the move."""

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        away = {slot: tensor for slot in slots if (tensor := slot.get()).device != device}
        try:
            for slot, tensor in away.items():
                slot.put(tensor.to(device))
            result = forward(*args, **kwargs)
            _keep_running_statistics(away)
            return result
        finally:  # also when a checkpoint ends its recomputation early, which it does with an exception
            for slot, tensor in away.items():
                slot.put(tensor)

    return run


def _keep_running_statistics(away: dict[Slot, Tensor]) -> None:
    """Bring home what a module in train mode has written to the moved copies of its buffers."""
    for slot, tensor in away.items():
        if slot.module.training and not slot.is_parameter and slot.get().shape == tensor.shape:
            tensor.copy_(slot.get().detach())
