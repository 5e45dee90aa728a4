"""Tells what kind of trace a path holds."""

from typing import Any, Protocol

from gradproof._report import GradproofError
from gradproof._run.model import Run
from gradproof._traces.store import folder, foreign, ranks, reader

_KINDS = "Give a folder that gp.record made, a folder of OLMo's dumps, or a .safetensors or .npz file of named outputs."


class Source(Protocol):
    """Recorded steps, read one at a time."""

    detail: str
    steps: list[int]

    def read(self, number: int) -> Run: ...


def open_source(given: Any, what: str = "A trace") -> Source:
    """Open whatever is at a path."""
    path = folder.as_path(given, what)
    try:
        if path.is_dir():
            if (path / folder.MANIFEST).exists() or folder.step_numbers(path):
                if not (path / folder.MANIFEST).exists() and (path.absolute().parent / folder.MANIFEST).exists():
                    raise GradproofError(f"{path} is one rank of a trace. Give the folder above it.")
                detail, size = folder.read_manifest(path)
                return reader.TraceReader(path, detail) if size == 1 else ranks.Ranked(path, detail, size)
            if (path / folder.INDEX).exists():
                raise GradproofError(f"{path} is one step of a trace. Give the folder above it.")
            if (dumps := foreign.Olmo.find(path)) is not None:
                return dumps
            raise GradproofError(f"{path} is not a trace: it has no {folder.MANIFEST}. {_KINDS}")
        if path.is_file() and path.suffix.lower() in (".safetensors", ".npz"):
            return foreign.Flat(path)
        raise GradproofError(f"{path} {'is not a trace' if path.exists() else 'does not exist'}. {_KINDS}")
    except OSError as error:
        raise GradproofError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
