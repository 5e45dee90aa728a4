"""Lets a check run a model whose weights accelerate has offloaded to the host or to disk.

Such a model rests on the meta device. Its hooks make new parameters for each forward and drop them afterwards, so no
gradient can be asked for, and no weight can be followed from one run to the next. For the time of a check we give each
offloaded tensor one lasting parameter or buffer over the offloaded memory, and move that where the hook would.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from gradproof._run import reachable, tree
from gradproof._sources import hf_lost_ties, hf_offloaded, hf_offloaded_forward
from gradproof._sources.hf_offloaded import Offloaded

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_ARGUMENT_DEPTH = 2
"""Deep enough for a model in a list within `args`."""

_Undo = list[Callable[[], None]]


class _Loader(NamedTuple):
    """A module, one of its offloading hooks, and what that loads."""

    module: nn.Module
    hook: Any
    tensors: list[Offloaded]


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
    modules = list(dict.fromkeys(module for model in models for module in model.modules()))
    loaders = [
        _Loader(module, hook, list(hf_offloaded.offloaded_by(hook, module)))
        for module in modules
        for hook in hf_offloaded.offloading_hooks(module)
    ]
    if not loaders:
        return
    offloaded = {each.slot: each for loader in loaders for each in loader.tensors}
    resting = {slot: slot.get() for slot in offloaded}
    ties = list(hf_lost_ties.by_name(models))
    ties += [hf_lost_ties.marked(model, offloaded.values()) for model in models]

    undo.extend(functools.partial(slot.put, tensor) for slot, tensor in resting.items())
    undo.append(functools.partial(hf_offloaded_forward.cover, dict.fromkeys(resting)))  # if a forward was interrupted
    with torch.inference_mode(False):
        _fill(offloaded.values())
    for group in ties:
        hf_lost_ties.tie_again(group, offloaded)

    for loader in loaders:
        _take_over(loader, undo)
    for module in _outermost_hooked(modules):
        forward = hf_offloaded_forward.refusing_unloaded(vars(module)["_old_forward"], module, resting)
        _set(module, "_old_forward", forward, undo)


def _take_over(loader: _Loader, undo: _Undo) -> None:
    """Accelerate's wrapper stays, and still moves the inputs and outputs. Only the loading becomes ours."""
    module, slots = loader.module, [each.slot for each in loader.tensors]
    device = torch.device("cpu" if loader.hook.execution_device is None else loader.hook.execution_device)
    forward = hf_offloaded_forward.loading(vars(module)["_old_forward"], slots, device)
    _set(module, "_old_forward", forward, undo)
    _set(module, "_hf_hook", hf_offloaded.without_offloading(vars(module)["_hf_hook"]), undo)


def _set(module: nn.Module, attribute: str, value: Any, undo: _Undo) -> None:
    undo.append(functools.partial(setattr, module, attribute, vars(module)[attribute]))
    setattr(module, attribute, value)


def _outermost_hooked(modules: list[nn.Module]) -> list[nn.Module]:
    hooked = [module for module in modules if "_old_forward" in vars(module)]
    inner = {part for module in hooked for part in module.modules() if part is not module}
    return [module for module in hooked if module not in inner]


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
