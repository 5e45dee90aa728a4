"""Accelerators: which of them compute in float64, and their random generators."""

import functools
from typing import Any

import torch
from torch import Tensor


def accelerator_types() -> tuple[str, ...]:
    """The types of device that torch knows beside the CPU, with the one that a plug-in may have added."""
    plugin = torch._C._get_privateuse1_backend_name()
    return ("cuda", "mps", "xpu", plugin) if plugin in vars(torch) else ("cuda", "mps", "xpu")


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Apple's GPUs refuse to make such a tensor. Some of Intel's make it, and refuse to compute with it."""
    if device.type in ("cpu", "meta"):
        return True
    try:
        with torch._C._DisableTorchDispatch():
            torch.ones(1, dtype=torch.float64, device=device).exp().item()
    except (TypeError, RuntimeError):
        return False
    return True


def accelerator_rng_states() -> dict[torch.device, Tensor]:
    """The state of each accelerator's default generator. One that has not started is left alone: that takes seconds."""
    states = {}
    for kind in accelerator_types():
        backend = torch.get_device_module(kind)
        has_started = getattr(backend, "is_initialized", backend.is_available)  # MPS has no such function
        for index in range(backend.device_count() if has_started() else 0):
            if (state := rng_state(device := torch.device(kind, index))) is not None:
                states[device] = state
    return states


def waiting_seeds() -> list[object]:
    """The objects in which `torch.manual_seed` leaves its seed for the accelerators that have not started."""
    backends = map(torch.get_device_module, accelerator_types())
    return [backend._lazy_seed_tracker for backend in backends if hasattr(backend, "_lazy_seed_tracker")]


def rng_state(device: torch.device) -> Tensor | None:
    """The state of an accelerator's default generator. None for a device that has no generator of its own."""
    if device.type not in accelerator_types() or not hasattr(_backend(device), "get_rng_state"):
        return None
    state: Tensor = _backend(device).get_rng_state(device)
    return state


def set_rng_state(device: torch.device, state: Tensor) -> None:
    """Give an accelerator's default generator a state from `rng_state`."""
    _backend(device).set_rng_state(state, device)


def seed_accelerator(kind: str, seed: int) -> None:
    """Seed the default generators of all devices of one type. Does nothing for a type that is no accelerator."""
    if kind not in accelerator_types():
        return
    backend = torch.get_device_module(kind)
    if hasattr(backend, "manual_seed_all"):
        backend.manual_seed_all(seed)
    else:  # MPS is always one device
        backend.manual_seed(seed)


def _backend(device: torch.device) -> Any:
    return torch.get_device_module(device.type)
