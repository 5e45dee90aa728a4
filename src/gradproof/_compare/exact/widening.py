"""A second run in float32, for models in which rounding picks other experts or branches.

The tape holds the routing of the real run, so two shadows cannot follow each other once that differs. Run for real
in float32 and from equal weights, both models route alike.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._compare.exact.models import RecordedModel
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.exact.weights import Edit
from gradproof._numerics import placement


@contextmanager
def widened(shadows: Shadows, double: bool = False) -> Iterator[None]:
    """Round the weights and inputs of both models alike, hold them in at least float32, and ignore autocast."""
    guard = shadows.models.reference.subject.guard
    guard.reset()
    double = double or any(model.precision == torch.float64 for model in shadows.models)
    try:
        for model, edits in zip(shadows.models, shadows.weights.edits, strict=True):
            _widen(model, edits, double)
        with _torch.no_autocast(), _torch.AUTOCAST_REGIONS.installed(_switch_off):
            yield
    finally:
        guard.reset()


def _widen(model: RecordedModel, edits: list[Edit], double: bool) -> None:
    changes = {(ref.buffer.key, ref.offset): change for ref, change in edits}
    for _, tensor in model.subject.named():
        if tensor.is_floating_point() and tensor.is_leaf and _torch.is_dense(tensor):
            key = _torch.storage_id(tensor.untyped_storage()), tensor.dtype
            change = changes.get((key, int(tensor.storage_offset())), tensor.dtype)
            values = change if isinstance(change, Tensor) else placement.moved(tensor.data).to(change)
            dtype = torch.float64 if double and _torch.has_float64(tensor.device) else torch.float32
            tensor.grad = None
            tensor.data = values.to(dtype, copy=True).to(tensor.device)


def _switch_off(device_type: str) -> None:
    torch.set_autocast_enabled(device_type, False)
