"""The random state in which a model's function is called: the same for each function of a file."""

import random
import sys
import weakref
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from gradproof._cli import imports
from gradproof._run.guard import Guard

_UNUSED_SEED_BIT = 2**63


class _GeneratorStates(NamedTuple):
    """The states of the global generators."""

    of_torch: torch.Tensor
    of_numpy: Any
    of_python: Any

    def restore(self) -> None:
        torch.set_rng_state(self.of_torch)
        np.random.set_state(self.of_numpy)
        random.setstate(self.of_python)


_left_by_import: weakref.WeakKeyDictionary[ModuleType, _GeneratorStates] = weakref.WeakKeyDictionary()
"""For each module that seeded torch as it was imported."""


def seed_all(seed: int) -> None:
    """Seed torch, NumPy and Python."""
    torch.manual_seed(seed)  # also the devices that have not started yet
    Guard(seed).reseed()


def import_and_seed(name: str, forms: str, seed: int) -> Any:
    """Import what `name` stands for, and seed afresh, since the import may have drawn numbers and runs only once.

    A file that seeds torch itself keeps the state that its import left, as it would in a script.
    """
    # The CPU's generator reads only the low bits of its seed, so this changes no draw. But a file that seeds torch
    # then changes `initial_seed`, even if it picks the very same seed.
    marked = seed | _UNUSED_SEED_BIT
    torch.default_generator.manual_seed(marked)
    found = imports.attribute(name, forms)
    module = sys.modules.get(getattr(found, "__module__", ""), sys.modules[__name__])
    if torch.initial_seed() != marked:
        _left_by_import[module] = _GeneratorStates(torch.get_rng_state(), np.random.get_state(), random.getstate())
    elif module in _left_by_import:
        _left_by_import[module].restore()
    else:
        seed_all(seed)
    return found
