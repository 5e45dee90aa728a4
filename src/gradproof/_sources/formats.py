"""Tells which format a model is in, without importing any package that the user has not."""

import os
from pathlib import Path
from typing import Any

import torch

from gradproof._report import GradproofError
from gradproof._run import arguments
from gradproof._run.guard import Guard
from gradproof._sources.eager import EagerModel
from gradproof._sources.exported import ExportedModel
from gradproof._sources.flax_modules import FlaxModel
from gradproof._sources.onnx_graphs import OnnxModel
from gradproof._sources.source import Source


def _comes_from(model: Any, package: str, name: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package and kind.__name__ == name for kind in type(model).__mro__)


def is_file_name(name: str) -> bool:
    """Whether a word on the command line names a saved model, and not a function that builds one."""
    return Path(name).suffix.lower() in (".onnx", ".pt2")


def _is_onnx(model: Any) -> bool:
    names_a_file = isinstance(model, str) and (is_file_name(model) or os.path.isfile(model))
    is_path = names_a_file or isinstance(model, os.PathLike)
    return is_path or _comes_from(model, "onnxruntime", "InferenceSession")


def is_graph(model: Any) -> bool:
    """Whether a model is in a format that is compared as a graph, since it is no torch module or function."""
    return _is_onnx(model) or isinstance(model, torch.export.ExportedProgram) or _comes_from(model, "flax", "Module")


def title(model: Any) -> str:
    """A short name for a model in any format."""
    return Path(model).name if isinstance(model, str | os.PathLike) else arguments.title(model)


def refuse_unsafe(model: Any) -> None:
    """Refuse what can only be loaded by unpickling it, and name the way out for objects that are nearly right."""
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() in (".pt2", ".pt", ".pth"):
        raise GradproofError(
            f"{os.fspath(model)} was not loaded: torch unpickles parts of such a file, which can run any code. If you "
            "trust it, load it yourself, as with torch.export.load(path) for a .pt2 file, and pass the model."
        )
    if _comes_from(model, "onnx", "ModelProto") or _comes_from(model, "torch", "ONNXProgram"):
        raise GradproofError(f"Save this {type(model).__name__} as an .onnx file, and pass its path.")


def source_of(model: Any, role: str, other: Any, guard: Guard) -> Source:
    """`role` is such as "The reference". The `other` model takes the same arguments."""
    if _is_onnx(model):
        return OnnxModel(model, None if is_graph(other) else other)
    if isinstance(model, torch.export.ExportedProgram):
        return ExportedModel(model, guard)
    return FlaxModel(model) if is_graph(model) else EagerModel(model, role, guard)
