"""A second run in float32, for models in which rounding picks other experts or branches.

The tape holds the routing of the real run, so two shadows cannot follow each other once that differs. Run for real
in float32 and from equal weights, both models route alike.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._compare.pairs import ROLES
from gradproof._compare.shadows import Setting
from gradproof._numerics import measures, placement


@contextmanager
def widened(setting: Setting) -> Iterator[None]:
    """Round the weights and inputs of both models alike, hold them in at least float32, and ignore autocast."""
    guard = setting.sides["reference"].subject.guard
    guard.reset()
    wide = max((side.precision for side in setting.sides.values()), key=lambda dtype: -measures.eps(dtype))
    wide = wide if wide == torch.float64 else torch.float32
    try:
        for role in ROLES:
            edits = {(ref.buffer.key, ref.offset): change for ref, change in setting.weights.edits[role]}
            for _, tensor in setting.sides[role].subject.named():
                if tensor.is_floating_point() and tensor.is_leaf and _torch.is_dense(tensor):
                    key = _torch.storage_id(tensor.untyped_storage()), tensor.dtype
                    change = edits.get((key, int(tensor.storage_offset())), tensor.dtype)
                    values = change if isinstance(change, Tensor) else placement.moved(tensor.data).to(change)
                    dtype = wide if _torch.has_float64(tensor.device) else torch.float32
                    tensor.grad, tensor.data = None, values.to(dtype, copy=True).to(tensor.device)
        with _torch.no_autocast(), _torch.AUTOCAST_REGIONS.installed(_switch_off):
            yield
    finally:
        guard.reset()


def _switch_off(device_type: str) -> None:
    torch.set_autocast_enabled(device_type, False)
