"""The random state in which a model's function is called: the same for each function of a file."""

import random
import sys
import weakref
from types import ModuleType
from typing import Any

import numpy as np
import torch

from gradproof._cli import imports
from gradproof._engine import private
from gradproof._engine.guard import Guard

_left_by_import: weakref.WeakKeyDictionary[ModuleType, tuple[Any, Any, Any]] = weakref.WeakKeyDictionary()


def seed_all(seed: int) -> None:
    """Seed torch, NumPy and Python."""
    torch.manual_seed(seed)  # also the devices that have not started yet
    Guard(seed).reseed()


def ready_to_call(name: str, forms: str, seed: int) -> Any:
    """Import what `name` stands for, and seed afresh, since the import may have drawn numbers and runs only once.

    A file that seeds torch itself keeps the state that its import left, as it would in a script.
    """
    original, own = torch.cuda.manual_seed_all, []

    def manual_seed_all(seed: int) -> None:
        own.append(seed)
        original(seed)

    # `torch.manual_seed` calls this one, and is itself replaced when a file imports the compiler.
    with private.patched(torch.cuda, "manual_seed_all", manual_seed_all):
        found = imports.attribute(name, forms)
    module = sys.modules.get(getattr(found, "__module__", ""), sys.modules[__name__])
    if own or torch.initial_seed() != seed % 2**64:
        _left_by_import[module] = torch.get_rng_state(), np.random.get_state(), random.getstate()
    elif module in _left_by_import:
        of_torch, of_numpy, of_python = _left_by_import[module]
        torch.set_rng_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
    else:
        seed_all(seed)
    return found
