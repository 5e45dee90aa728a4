"""Autocast regions."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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


@contextmanager
def autocast_without_cache(dtypes: dict[str, torch.dtype]) -> Iterator[None]:
    """Autocast as `autocast_dtypes` once gave it. It neither reads, fills nor clears the cache of cast weights."""
    kinds = {*dtypes, *autocast_dtypes()}
    before = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds}
    caches = torch.is_autocast_cache_enabled()
    torch.autocast_increment_nesting()  # so that no region within is the outermost, whose end clears the cache
    try:
        torch.set_autocast_cache_enabled(False)
        for kind in kinds:
            torch.set_autocast_enabled(kind, kind in dtypes)
            torch.set_autocast_dtype(kind, dtypes.get(kind, before[kind][1]))
        yield
    finally:
        for kind, (enabled, dtype) in before.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(caches)
        if torch.autocast_decrement_nesting() == 0:
            torch.clear_autocast_cache()  # outside any region it holds nothing of the user's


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
