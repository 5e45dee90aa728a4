"""The ways to name a model: `file.py:name`, `package.module:name`, `hf:ID` and `model.onnx`."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradproof._cli import casting, seeding
from gradproof._overrides import announce
from gradproof._report import GradproofError
from gradproof._run import arguments, tree, user_code
from gradproof._sources import formats, hf
from gradproof._sources.onnx_graphs import made_up_inputs
from gradproof._views.terminal import printable

_FORMS = "Name a model as file.py:function, package.module:function, hf:ID, hf:FOLDER or model.onnx."
_RETURNS = "(model, args) or (model, args, kwargs)"


@dataclass(frozen=True)
class LoadSettings:
    """The flags that apply to a model and its inputs. With None, they keep the dtype or the device that they have."""

    dtype: str | None = None
    device: str | None = None
    train: bool = False
    seed: int = 0

    @property
    def torch_dtype(self) -> torch.dtype | None:
        """The dtype that `dtype` names."""
        return None if self.dtype is None else getattr(torch, self.dtype)


class LoadedModel(NamedTuple):
    """A module or a plain function, and what to call it with."""

    model: Any
    args: Any
    kwargs: dict[str, Any]


def load(
    name: str,
    settings: LoadSettings,
    needs_inputs: bool = True,
    notes: list[str] | None = None,
    takes_graphs: bool = False,
) -> LoadedModel:
    """The model with its arguments, cast, moved and set to train as asked.

    What the user should know of its weights is added to `notes`, or without them printed. With `takes_graphs` it may
    also be an ONNX file, a session, an exported program or a Flax module.
    """
    seeding.seed_all(settings.seed)
    device = None if settings.device is None else arguments.device(settings.device, "--device")
    dtype = settings.torch_dtype
    if formats.is_file_name(name):
        return _load_file(name, settings, takes_graphs)
    if name.startswith("hf:"):
        remarks: list[str] = []
        pretrained, kwargs = hf.load(name.removeprefix("hf:"), dtype, needs_inputs, remarks)
        _tell(remarks, notes)
        loaded = LoadedModel(pretrained, (), kwargs)
        dtype = None  # transformers has cast it, and has kept in float32 what it must
    else:
        loaded = _build(name, settings.seed, needs_inputs)
    if formats.is_graph(loaded.model):
        _require_graph_fits(name, settings, takes_graphs)
    elif isinstance(loaded.model, nn.Module):
        casting.convert(loaded.model, device, dtype)
        if settings.train:
            loaded.model.train()
    elif settings.train:
        raise GradproofError(f"--train needs a module, and {name} returns a plain function. Leave it out.")
    return _with_inputs_moved(loaded, device, dtype)


def _load_file(name: str, settings: LoadSettings, takes_graphs: bool) -> LoadedModel:
    """It is only read by the comparison, and brings no inputs."""
    formats.refuse_unsafe(name)
    _require_graph_fits(name, settings, takes_graphs)
    return LoadedModel(Path(name), (), {})


def _require_graph_fits(name: str, settings: LoadSettings, takes_graphs: bool) -> None:
    if not takes_graphs:
        raise GradproofError(
            f"{name} is no torch model, and this command needs one for its weights, modules or backward. Hold it to "
            f"the model that it came from with: gradproof compare MODEL {name}"
        )
    if settings.dtype is not None or settings.train:
        raise GradproofError(f"--dtype and --train change a torch module, and {name} is none. Leave them out.")


def _tell(remarks: list[str], notes: list[str] | None) -> None:
    for remark in remarks:
        if notes is None:
            print(printable(f"note: {remark}"), file=sys.stderr)
        elif remark not in notes:
            notes.append(remark)


def load_pair(
    reference: str, candidate: str | None, settings: LoadSettings, notes: list[str]
) -> tuple[LoadedModel, Any]:
    """The reference with the inputs, and the candidate. Only the candidate gets the `dtype` of the settings.

    An ONNX file has no inputs, so they come from the other model. For two files they are made up.

    The reference is built first, though it would take less memory to build and cast the candidate before it. The
    candidate's function may patch the classes that both use, and the reference would then have the same fault.
    """
    announce(f"loading {reference}")
    loaded = load(reference, replace(settings, dtype=None), notes=notes, takes_graphs=True)
    announce(f"loading {candidate or reference}")
    if not formats.is_file_name(reference):
        return loaded, load_candidate(candidate, reference, loaded.model, settings, notes)
    if candidate is None:
        raise GradproofError(f"--dtype cannot cast {reference}. Name a second model.")
    other = load(candidate, settings, notes=notes, takes_graphs=True)
    if formats.is_file_name(candidate):
        notes.append("The inputs are random. For your own, name a function that returns (path, args) as the reference.")
        return loaded._replace(kwargs=made_up_inputs(loaded.model, settings.seed)), other.model
    return other._replace(model=loaded.model), other.model


def load_candidate(
    name: str | None, reference_name: str, reference: Any, settings: LoadSettings, notes: list[str] | None = None
) -> Any:
    """The model to compare with a loaded `reference`: the one called `name`, or else a cast of the reference."""
    if name is not None or reference_name.startswith("hf:"):  # only transformers knows what a cast must leave alone
        candidate = load(name or reference_name, settings, needs_inputs=False, notes=notes, takes_graphs=True).model
    elif isinstance(reference, nn.Module):
        candidate = casting.cast_copy(reference, settings.torch_dtype)
    else:
        candidate = reference
    if settings.dtype is not None and not _has_parameters(candidate):
        raise GradproofError(
            f"--dtype casts a module's parameters, and {name or reference_name} has none. Cast it yourself."
        )
    return candidate


def _has_parameters(model: object) -> bool:
    return isinstance(model, nn.Module) and next(model.parameters(), None) is not None


def _with_inputs_moved(loaded: LoadedModel, device: torch.device | None, dtype: torch.dtype | None) -> LoadedModel:
    moved: dict[int, Tensor] = {}  # a tensor that is passed twice stays one tensor

    def move(tensor: Tensor) -> Tensor:
        if id(tensor) not in moved:
            moved[id(tensor)] = tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)
        return moved[id(tensor)]

    args, kwargs = tree.replace((loaded.args, loaded.kwargs), move)
    return LoadedModel(loaded.model, args, kwargs)


def _build(name: str, seed: int, needs_inputs: bool) -> LoadedModel:
    """Call the user's function, which builds the model and its inputs."""
    result = user_code.forward(_builder_function(name, seed), (), {}, name)
    if _is_model(result):
        if needs_inputs:
            raise GradproofError(f"{name} must return {_RETURNS}, not a model alone: its inputs are needed here.")
        return LoadedModel(result, (), {})
    loaded = _unpacked(result, name)
    if needs_inputs and not isinstance(loaded.args, Tensor | tuple | list):
        advice = "`return model, (value,)` for one argument"
        if isinstance(loaded.args, Mapping):
            advice = f"`return model, (), kwargs` for keywords, or {advice}"
        raise GradproofError(
            f"{name} returns a {type(loaded.args).__name__} as args, which must be a tuple or a tensor. Write {advice}."
        )
    return loaded


def _is_model(value: object) -> bool:
    return callable(value) or formats.is_graph(value)


def _builder_function(name: str, seed: int) -> Callable[[], Any]:
    where, _, attribute = name.rpartition(":")
    if not where or not attribute:
        looks_like_hub_id = "/" in name and not name.endswith(".py")
        hint = f" For the hub, write hf:{name}." if looks_like_hub_id else ""
        raise GradproofError(f"{name!r} names no model. {_FORMS}{hint}")
    found: object = seeding.import_and_seed(name, _FORMS, seed)
    if isinstance(found, nn.Module) or not callable(found):
        raise GradproofError(f"{name} is a {type(found).__name__}. Name a function that returns {_RETURNS}.")
    return found


def _unpacked(result: object, name: str) -> LoadedModel:
    if not (isinstance(result, tuple | list) and len(result) in (2, 3) and _is_model(result[0])):
        raise GradproofError(f"{name} must return {_RETURNS}, not this {type(result).__name__}.")
    model, args, kwargs = result if len(result) == 3 else (*result, None)
    if kwargs is None:
        return LoadedModel(model, args, {})
    if not isinstance(kwargs, Mapping):
        raise GradproofError(f"{name} must return {_RETURNS}; its third item is a {type(kwargs).__name__}, not a dict.")
    return LoadedModel(model, args, dict(kwargs))
