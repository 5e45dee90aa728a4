"""Reads a checkpoint from a state dict, a file or a folder. A tensor is loaded only when it is asked for."""

import functools
import json
import os
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
from torch import Tensor, nn

from gradproof._report import GradproofError
from gradproof._run import pickles

_MAX_INDEX_BYTES = 2**26

_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "module", "net", "model_state")
"""Training scripts save the weights under one of these, beside the optimizer's state and the like."""

_DEEPEST_NESTING = 3

_FILE_PATTERNS = (
    "*.safetensors.index.json",
    "model*.safetensors",
    "*.index.json",
    "*.safetensors",
    "pytorch_model*.bin",
    "*.pt",
)
"""What to look for in a folder, the best first."""

_FORMS = "Give a state dict, a .safetensors or .pt file, or a folder of shards."


class SavedTensor(NamedTuple):
    """Its shape, unless it is a lazy module's, and a function that loads it."""

    shape: tuple[int, ...] | None
    load: Callable[[], Tensor]


@dataclass(frozen=True)
class LazyCheckpoint:
    """The tensors of a checkpoint, by key.

    Attributes:
        nesting: The keys under which they lie within it, such as "['state_dict']".
        from_file: It came as a path, so `from_pretrained` may be what loads it.
    """

    tensors: dict[str, SavedTensor]
    nesting: str = ""
    from_file: bool = False


def shape_of(tensor: Tensor) -> tuple[int, ...] | None:
    """None for a lazy module's weight, which takes any shape."""
    return None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def read(checkpoint: Any) -> LazyCheckpoint:
    """From a state dict or a path."""
    if isinstance(checkpoint, Mapping):
        return _from_mapping(checkpoint, "checkpoint=")
    if not isinstance(checkpoint, str | os.PathLike):
        raise GradproofError(f"checkpoint= is a {type(checkpoint).__name__}. {_FORMS}")
    path = Path(checkpoint).expanduser()
    try:
        files = _files_at(path)
    except OSError as error:
        raise GradproofError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    shards = [_from_file(file) for file in files]
    tensors = {key: saved for shard in shards for key, saved in shard.tensors.items()}
    return LazyCheckpoint(tensors, shards[0].nesting, from_file=True)


def _files_at(path: Path) -> list[Path]:
    """The files that together hold the checkpoint."""
    if path.is_dir():
        return _files_in(path)
    if path.name.endswith(".index.json"):
        return _indexed_shards(path)
    return [path]


def _files_in(folder: Path) -> list[Path]:
    for pattern in _FILE_PATTERNS:
        found = sorted(folder.glob(pattern))
        if not found:
            continue
        # Several pickles are more likely several epochs, unless they are numbered as in "00001-of-00002".
        are_shards = pattern.endswith("safetensors") or all("-of-" in path.name for path in found)
        if len(found) > 1 and not are_shards:
            raise GradproofError(
                f"{folder} holds several checkpoints, such as {found[0].name} and {found[1].name}. Name one."
            )
        return _indexed_shards(found[0]) if pattern.endswith("json") else found
    raise GradproofError(f"{folder} holds no checkpoint. {_FORMS}")


def _indexed_shards(index: Path) -> list[Path]:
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


def _from_file(path: Path) -> LazyCheckpoint:
    if not os.path.isfile(path):
        raise GradproofError(f"There is no file {path}. {_FORMS}")
    try:
        if path.suffix.lower() == ".safetensors":
            return _from_safetensors(path)
        loaded = pickles.load(path, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        raise GradproofError(
            f"Cannot read {path}: it is damaged, or holds objects other than tensors, which are never loaded. "
            "Save model.state_dict() by itself."
        ) from error
    return _from_mapping(loaded, str(path))


def _from_safetensors(path: Path) -> LazyCheckpoint:
    file: Any = safetensors.safe_open(path, "pt")
    shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    return LazyCheckpoint({key: SavedTensor(shapes[key], functools.partial(file.get_tensor, key)) for key in shapes})


def _from_mapping(data: object, origin: str) -> LazyCheckpoint:
    """`origin` is what an error calls it."""
    state, nesting = _state_dict_in(data if isinstance(data, Mapping) else {})
    found = {
        key: SavedTensor(shape_of(value), value.detach)
        for key, value in state.items()
        if isinstance(key, str) and isinstance(value, Tensor)
    }
    if not found:
        raise GradproofError(f"{origin} holds no tensors by name. {_FORMS}")
    return LazyCheckpoint(found, nesting)


def _state_dict_in(data: Mapping[Any, Any]) -> tuple[Mapping[Any, Any], str]:
    """The weights, and the keys that lead to them."""
    nesting = ""
    for _ in range(_DEEPEST_NESTING):
        key = next((key for key in _NESTING_KEYS if isinstance(data.get(key), Mapping)), None)
        if key is not None:
            data = data[key]
            nesting += f"[{key!r}]"
    return data, nesting
