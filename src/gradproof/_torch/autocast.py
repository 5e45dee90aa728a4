"""Autocast regions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from gradproof._torch.devices import accelerator_types
from gradproof._torch.interception import Interception, patched

RegionListener = Callable[[str], None]
"""Gets the type of device, just after a region for it has begun."""


def no_autocast() -> AbstractContextManager[Any]:
    """A context without autocast, on any device."""
    context: AbstractContextManager[Any] = torch._C._DisableAutocast()
    return context


def autocast_dtypes() -> dict[str, torch.dtype]:
    """For each type of device on which autocast is on now, the dtype that it casts to."""
    kinds = ("cpu", *accelerator_types())
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}


def _install(listener: RegionListener) -> AbstractContextManager[None]:
    """A dispatch mode would not do: it runs below autocast, where that always reads as off."""
    original: Any = torch.autocast.__enter__

    def enter(region: Any) -> Any:
        result = original(region)
        listener(region.device)
        return result

    return patched(torch.autocast, "__enter__", enter)


def _probe(install: Callable[[RegionListener], AbstractContextManager[Any]]) -> bool:
    seen: list[str] = []
    with install(seen.append), torch.autocast("cpu", enabled=False):
        return seen == ["cpu"]


AUTOCAST_REGIONS: Interception[RegionListener] = Interception("autocast regions", _install, _probe)
