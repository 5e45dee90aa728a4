"""A checkpoint as a table of names, whose tensors are read only when asked for."""

import functools
import json
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from gradproof._report import GradproofError
from gradproof._run import pickles

Table = dict[str, Callable[[], Tensor]]

_MAX_INDEX_BYTES = 2**26
_NESTS = ("state_dict", "model_state_dict", "model", "module", "net", "model_state")
_KINDS = "Give a state dict, a .safetensors or .pt file, or a folder of shards."


def read(checkpoint: Any) -> Table:
    """From a state dict or a path."""
    if isinstance(checkpoint, Mapping):
        return _from_mapping(checkpoint, "checkpoint=")
    if not isinstance(checkpoint, str | os.PathLike):
        raise GradproofError(f"checkpoint= is a {type(checkpoint).__name__}. {_KINDS}")
    path = Path(checkpoint).expanduser()
    try:
        files = _shards(path) if path.is_dir() else _listed(path) if path.name.endswith(".index.json") else [path]
    except OSError as error:
        raise GradproofError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    return {name: load for file in files for name, load in _from_file(file).items()}


def _shards(folder: Path) -> list[Path]:
    for pattern in (
        "*.safetensors.index.json",
        "model*.safetensors",
        "*.index.json",
        "*.safetensors",
        "pytorch_model*.bin",
        "*.pt",
    ):
        found = sorted(folder.glob(pattern))
        if len(found) > 1 and not all("-of-" in path.name or pattern.endswith("safetensors") for path in found):
            raise GradproofError(
                f"{folder} holds several checkpoints, such as {found[0].name} and {found[1].name}. Name one."
            )
        if found:
            return _listed(found[0]) if pattern.endswith("json") else found
    raise GradproofError(f"{folder} holds no checkpoint. {_KINDS}")


def _listed(index: Path) -> list[Path]:
    """The shards that an index names, which must lie beside it."""
    try:
        if index.stat().st_size > _MAX_INDEX_BYTES:
            raise ValueError("it is too large")
        files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if not files or any(Path(name).name != name for name in files):
            raise ValueError("it must name files in its own folder")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise GradproofError(f"{index} is not an index of shards with a weight_map: {error!s:.100}.") from error
    return [index.parent / name for name in files]


def _from_file(path: Path) -> Table:
    if not os.path.isfile(path):
        raise GradproofError(f"There is no file {path}. {_KINDS}")
    try:
        if path.suffix.lower() == ".safetensors":
            file: Any = safetensors.safe_open(path, "pt")
            return {name: functools.partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        loaded = pickles.load(path, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        raise GradproofError(
            f"Cannot read {path}: it is damaged, or holds objects other than tensors, which are never loaded. "
            "Save model.state_dict() by itself."
        ) from error
    return _from_mapping(loaded, str(path))


def _from_mapping(data: Any, what: str) -> Table:
    for _ in range(3):
        if isinstance(data, Mapping):
            data = next((data[key] for key in _NESTS if isinstance(data.get(key), Mapping)), data)
    items = data.items() if isinstance(data, Mapping) else ()
    found: Table = {name: value.detach for name, value in items if isinstance(name, str) and isinstance(value, Tensor)}
    if not found:
        raise GradproofError(f"{what} holds no tensors by name. {_KINDS}")
    return found
