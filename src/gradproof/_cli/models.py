"""The three ways to name a model: `file.py:name`, `package.module:name` and `hf:ID`."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradproof._cli import seeding
from gradproof._report import GradproofError
from gradproof._run import arguments, tree, user_code
from gradproof._sources import hf

_FORMS = "Name a model as file.py:function, package.module:function, hf:ID or hf:FOLDER."
_RETURNS = "(model, args) or (model, args, kwargs)"


def load(
    name: str, dtype: str | None, device: str | None, train: bool, seed: int, inputs: bool = True
) -> tuple[Any, Any, dict[str, Any]]:
    """The model with its arguments, cast, moved and set to train as asked. Without `inputs`, it may have none."""
    seeding.seed_all(seed)
    cast: torch.dtype | None = None if dtype is None else getattr(torch, dtype)
    target = None if device is None else arguments.device(device, "--device")
    args: Any
    if name.startswith("hf:"):
        args = ()
        model, kwargs = hf.load(name.removeprefix("hf:"), cast, inputs)
        cast = None  # the model keeps in float32 what it must
    else:
        model, args, kwargs = _build(name, seed, inputs)
    if isinstance(model, nn.Module):
        model.to(device=target, dtype=cast)
        if train:
            model.train()
    elif train:
        raise GradproofError(f"--train needs a module, and {name} returns a plain function. Leave it out.")
    moved: dict[int, Tensor] = {}

    def move(tensor: Tensor) -> Tensor:
        result = tensor.to(device=target, dtype=cast if tensor.is_floating_point() else None)
        return moved.setdefault(id(tensor), result)

    args, kwargs = tree.replace((args, kwargs), move)
    return model, args, kwargs


def load_beside(
    model: Any, name: str, other: str | None, dtype: str | None, device: str | None, train: bool, seed: int
) -> Any:
    """The candidate for a reference `model`: the `other` model, or else a cast of the same one."""
    if other is not None or name.startswith("hf:"):
        result = load(other or name, dtype, device, train, seed, inputs=False)[0]
    else:
        result = copy.deepcopy(model).to(getattr(torch, dtype or "")) if isinstance(model, nn.Module) else model
    if dtype is not None and not (isinstance(result, nn.Module) and next(result.parameters(), None) is not None):
        raise GradproofError(f"--dtype casts a module's parameters, and {other or name} has none. Cast it yourself.")
    return result


def _build(name: str, seed: int, inputs: bool) -> tuple[Any, Any, dict[str, Any]]:
    if not all(name.rpartition(":")):
        hint = f" For the hub, write hf:{name}." if "/" in name and not name.endswith(".py") else ""
        raise GradproofError(f"{name!r} names no model. {_FORMS}{hint}")
    found = seeding.ready_to_call(name, _FORMS, seed)
    if isinstance(found, nn.Module) or not callable(found):
        raise GradproofError(f"{name} is a {type(found).__name__}. Name a function that returns {_RETURNS}.")
    result = user_code.forward(found, (), {}, name)
    if callable(result):
        if inputs:
            raise GradproofError(f"{name} must return {_RETURNS}, not a model alone: its inputs are needed here.")
        return result, (), {}
    if not (isinstance(result, tuple | list) and len(result) in (2, 3) and callable(result[0])):
        raise GradproofError(f"{name} must return {_RETURNS}, not this {type(result).__name__}.")
    kwargs = result[2] if len(result) == 3 and result[2] is not None else {}
    if not isinstance(kwargs, Mapping):
        raise GradproofError(f"{name} must return {_RETURNS}; its third item is a {type(kwargs).__name__}, not a dict.")
    if inputs and not isinstance(result[1], Tensor | tuple | list):
        keywords = "`return model, (), kwargs` for keywords, or " * isinstance(result[1], Mapping)
        raise GradproofError(
            f"{name} returns a {type(result[1]).__name__} as args, which must be a tuple or a tensor. "
            f"Write {keywords}`return model, (value,)` for one argument."
        )
    return result[0], result[1], dict(kwargs)
