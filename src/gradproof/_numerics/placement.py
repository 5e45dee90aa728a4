"""Where the shadow runs: beside the model, or on the CPU while the model stays on its device.

The choice holds for a whole check. The recorder moves what it keeps for the tape, and `measures.wide` moves a tensor
before it widens it, so no other code needs to know.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._report import GradproofError, ReportBuilder

_CPU = torch.device("cpu")


@dataclass
class _Choice:
    """`left` collects the devices whose shadow has gone to the CPU, for the report."""

    on_cpu: bool
    left: set[torch.device] = field(default_factory=set)


_choice: ContextVar[_Choice | None] = ContextVar("shadow_device", default=None)


@contextmanager
def chosen(shadow_device: Any, builder: ReportBuilder) -> Iterator[None]:
    """Follow a check's `shadow_device=`, and note in its report if the shadow left the model's device."""
    if shadow_device is not None and str(shadow_device) != "cpu":
        raise GradproofError(
            f"The shadow's device can only be 'cpu', not {shadow_device!r:.40}. Leave it out to use the model's own."
        )
    outer = _choice.get()
    choice = _Choice(on_cpu=shadow_device is not None or (outer is not None and outer.on_cpu))
    try:
        _choice.set(choice)
        yield
    finally:
        _choice.set(outer)
    for device in sorted(choice.left, key=str):
        why = "as was asked" if _torch.has_float64(device) else "which has no float64"
        builder.note(f"The float64 shadow ran on the CPU and not on {device}, {why}.")


def device_for(device: torch.device) -> torch.device:
    """The device on which the shadow holds the tensors that the model has on `device`."""
    if device.type in ("cpu", "meta"):
        return device
    choice = _choice.get()
    if _torch.has_float64(device) and not (choice is not None and choice.on_cpu):
        return device
    if choice is not None:
        choice.left.add(device)
    return _CPU


def moved(tensor: Tensor) -> Tensor:
    """The tensor on the shadow's device; itself if it is there already."""
    return tensor if tensor.is_cpu else tensor.to(device_for(tensor.device))


def copied(tensor: Tensor) -> Tensor:
    """A copy on the shadow's device, outside any graph."""
    target = device_for(tensor.device)
    return tensor.detach().clone() if target == tensor.device else tensor.detach().to(target)
