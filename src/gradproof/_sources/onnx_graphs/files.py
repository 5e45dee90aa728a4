"""Reads an ONNX file. It is only parsed, and its external data must lie in its own folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradproof._report import GradproofError
from gradproof._sources.arrays import to_tensor
from gradproof._sources.source import require

_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


class OnnxFile(NamedTuple):
    """A parsed model, whose large tensors may be left in files of their own.

    Attributes:
        path: None for a model that was given as bytes.
        data_folder: Where those files really lie. The `proto` has their places from there, with links resolved.
    """

    proto: Any
    path: Path | None
    data_folder: str = ""

    @property
    def label(self) -> str:
        """For messages."""
        return "the session's model" if self.path is None else self.path.name

    def for_runtime(self) -> str | bytes:
        """What a session is made from."""
        return self.proto.SerializeToString() if self.path is None else str(self.path)

    def tensor(self, stored: Any) -> Tensor | None:
        """The values of a `TensorProto`, unless they are strings or of a type that torch lacks."""
        onnx = require("onnx", "onnx", "An ONNX model")
        try:
            return from_array(
                onnx.numpy_helper.to_array(_copy(stored) if stored.external_data else stored, self.data_folder)
            )
        except (ValueError, TypeError, KeyError, OSError, onnx.checker.ValidationError) as error:
            raise GradproofError(
                f"The tensor {stored.name!r} of {self.label} is damaged: {error}. Export or download the model again."
            ) from error


def _copy(message: Any) -> Any:
    """Reading external data moves it into the message, and a model of over 2 GB could then not be serialised."""
    twin = type(message)()
    twin.CopyFrom(message)
    return twin


def from_array(array: Any) -> Tensor | None:
    """Four-bit integers become int8. None for what has no numbers."""
    if not isinstance(array, np.ndarray) or array.dtype.kind in "OSU":
        return None
    if array.dtype.name in _FLOAT8:
        return to_tensor(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
    if array.dtype.kind == "V" and array.dtype.name != "bfloat16":
        return to_tensor(array.astype(np.int8 if "int" in array.dtype.name else np.float32))
    if array.dtype in (np.uint16, np.uint32, np.uint64):  # torch has few operators for these
        return to_tensor(array.astype(np.int64 if array.itemsize > 2 else np.int32))
    is_ours = array.flags.writeable and array.flags.c_contiguous and array.dtype.kind != "V"
    return torch.from_numpy(array) if is_ours else to_tensor(array)


def read(source: Path | bytes) -> OnnxFile:
    """Parse a model, and make sure that all its data can be read."""
    onnx = require("onnx", "onnx", "An ONNX model")
    path = source if isinstance(source, Path) else None
    try:
        proto = onnx.load_model_from_string(source.read_bytes() if isinstance(source, Path) else source)
    except OSError as error:
        raise GradproofError(f"Cannot read {path}: {error.strerror}. Give the path of an .onnx file.") from error
    except require("google.protobuf.message", "onnx", "An ONNX model").DecodeError as error:
        raise _not_a_model(path) from error
    if not proto.graph.output:
        raise _not_a_model(path)
    folder = _resolve_locations(list(_external_tensors(proto, onnx)), path)
    if proto.functions:
        proto = require("onnx.inliner", "onnx", "An ONNX model").inline_local_functions(proto)
    return OnnxFile(proto, path, folder)


def _not_a_model(path: Path | None) -> GradproofError:
    return GradproofError(
        f"{path or 'The model of the session'} is not an ONNX model, or it is damaged or cut short. Export or download "
        "it again. If it is only a few lines long, it is a Git LFS pointer: run `git lfs pull`."
    )


def _external_tensors(message: Any, onnx: Any) -> Iterator[Any]:
    """At any depth: in subgraphs, functions, attributes and sparse tensors too."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None and field.message_type.name != "ValueInfoProto":
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _external_tensors(part, onnx)


def _resolve_locations(tensors: list[Any], path: Path | None) -> str:
    """Make each location the real place of its file within one folder, and return that folder."""
    entries = [entry for stored in tensors for entry in stored.external_data if entry.key == "location"]
    found = {location: _data_file(location, path) for location in {entry.value for entry in entries}}
    folder = os.path.commonpath([file.parent for file in found.values()]) if found else ""
    for entry in entries:
        entry.value = found[entry.value].relative_to(folder).as_posix()
    return folder


def _data_file(location: str, path: Path | None) -> Path:
    """The file with a tensor's data. In a hub's cache both it and the model are links into one other folder."""
    if path is None:
        raise GradproofError(f"The session's model keeps weights in {location!r}. Make the session from its path.")
    file = (path.parent / location.replace("\0", "")).resolve()
    is_plain = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not is_plain or not any(file.is_relative_to(each) for each in (path.parent.resolve(), path.resolve().parent)):
        raise GradproofError(
            f"{path.name} keeps weights in {location!r}, outside its own folder, and was not loaded. Save the model "
            "with its data beside it."
        )
    if not file.is_file():
        raise GradproofError(
            f"{path.name} keeps its weights in {location!r}, which is missing. Copy it beside the model."
        )
    return file
