"""The one place that reads what `torch.save` wrote. It never runs code from the file."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch


def load(path: Path, stand_ins: Sequence[tuple[type, str]] = (), mmap: bool = False) -> Any:
    """Tensors and plain data, on the CPU. It raises whatever the bytes lead the unpickler to.

    Each of the `stand_ins` is a class of ours, with the dotted name of the class that it is built for.
    """
    with torch.serialization.safe_globals(list(stand_ins)), warnings.catch_warnings(action="ignore"):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
