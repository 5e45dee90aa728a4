"""The three ways to name a model: `file.py:name`, `package.module:name` and `hf:ID`."""

import copy
import difflib
import importlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gradproof._bridges import hf
from gradproof._engine import call, frames, tree
from gradproof._report import GradproofError

_FORMS = "Name a model as file.py:function, package.module:function, hf:ID or hf:FOLDER."
_RETURNS = "(model, args) or (model, args, kwargs)"


def load(
    name: str, dtype: str | None, device: str | None, train: bool, seed: int, inputs: bool = True
) -> tuple[Any, Any, dict[str, Any]]:
    """The model with its arguments, cast, moved and set to train as asked. Without `inputs`, it may have none."""
    torch.manual_seed(seed)
    cast: torch.dtype | None = None if dtype is None else getattr(torch, dtype)
    target = None if device is None else _device(device)
    args: Any
    if name.startswith("hf:"):
        args = ()
        model, kwargs = hf.load(name.removeprefix("hf:"), cast, inputs)
        cast = None  # the model keeps in float32 what it must
    else:
        model, args, kwargs = _build(name, inputs)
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
        result = load(other or name, dtype, device, train, seed)[0]
    else:
        result = copy.deepcopy(model).to(getattr(torch, dtype or "")) if isinstance(model, nn.Module) else model
    if dtype is not None and not (isinstance(result, nn.Module) and next(result.parameters(), None) is not None):
        raise GradproofError(f"--dtype casts a module's parameters, and {other or name} has none. Cast it yourself.")
    return result


def _device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, dtype=torch.float64, device=device).item()
    except Exception as error:
        reason = str(error).partition("\n")[0][:200]
        raise GradproofError(f"Cannot compute in float64 on --device {name}: {reason}. Try cpu or cuda.") from error
    return device


def _build(name: str, inputs: bool) -> tuple[Any, Any, dict[str, Any]]:
    where, _, attribute = name.rpartition(":")
    if not where or not attribute:
        hint = f" For the hub, write hf:{name}." if "/" in name and not name.endswith(".py") else ""
        raise GradproofError(f"{name!r} names no model. {_FORMS}{hint}")
    found: Any = _import(where)
    for part in attribute.split("."):
        if not hasattr(found, part):
            close = difflib.get_close_matches(part, [n for n in dir(found) if not n.startswith("_")], cutoff=0.4)
            raise GradproofError(f"{where} has no {attribute!r}." + f" The closest: {', '.join(close)}." * bool(close))
        found = getattr(found, part)
    if isinstance(found, nn.Module) or not callable(found):
        raise GradproofError(f"{name} is a {type(found).__name__}. Name a function that returns {_RETURNS}.")
    result = call.forward(found, (), {}, name)
    if isinstance(result, nn.Module) and not inputs:
        return result, (), {}
    if not (isinstance(result, tuple | list) and len(result) in (2, 3) and callable(result[0])):
        raise GradproofError(f"{name} must return {_RETURNS}, not this {type(result).__name__}.")
    kwargs = result[2] if len(result) == 3 and result[2] is not None else {}
    if not isinstance(kwargs, Mapping):
        raise GradproofError(f"{name} must return {_RETURNS}; its third item is a {type(kwargs).__name__}, not a dict.")
    return result[0], result[1], dict(kwargs)


def _import(where: str) -> ModuleType:
    is_file = where.endswith(".py") or os.sep in where
    path = Path(where).expanduser().absolute()
    if is_file and not (path.is_file() and path.suffix == ".py"):
        raise GradproofError(f"There is no Python file {where}. {_FORMS}")
    sys.path[:0] = [str(path.parent), os.getcwd()] if is_file else [os.getcwd()]
    try:
        return _run_file(path) if is_file else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and not is_file and f"{where}.".startswith(f"{error.name}."):
            raise GradproofError(f"There is no module {where}. {_FORMS}") from error
        raise GradproofError(f"Importing {where} raised {frames.describe(error)}") from error


def _run_file(path: Path) -> ModuleType:
    loaded = sys.modules.get(path.stem)
    if loaded is not None and getattr(loaded, "__file__", None) == str(path):
        return loaded
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_under_check"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
