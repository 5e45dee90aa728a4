"""Refuses a check that will not fit in memory, as early as that can be known.

The weights tell before anything is copied or run. The activations show only as the first forward makes them, so that
run is stopped short of the limit. Its tape then tells what the shadow needs.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import placement
from gradproof._report import GradproofError
from gradproof._run import heap, memory, progress, reachable, scratch
from gradproof._shadow import schedule
from gradproof._shadow.tape import Tape, refs

_CPU = torch.device("cpu")
_WIDE_BYTES = torch.float64.itemsize
_METER_BYTES = 2**25
"""The system is asked again once a run has made so many new bytes."""
BY_PARTS = "check a part at a time with include=['name.of.a.module']"
FREEZE = "freeze most layers with requires_grad_(False)"
_SMALLER_INPUT = "Use a smaller batch or a shorter input"


@contextmanager
def for_check(models: Sequence[Any], ways_out: Sequence[str], *, backward: bool) -> Iterator[None]:
    """The time of one check of some models. Each refusal within it, or failed allocation, gets its `ways_out`."""
    try:
        for device, needed in _needed_for([_weights_of(model) for model in models], backward).items():
            memory.require(needed, device, "For its weights alone, this check", "Free some memory" + _elsewhere(device))
        with progress.shown():
            yield
    except memory.NoRoomError as error:
        raise memory.NoRoomError(f"{str(error).removesuffix('.')}, or {', or '.join(ways_out)}.") from None
    except (GradproofError, RuntimeError, MemoryError) as error:
        if (cause := _failed_allocation(error)) is None:
            raise
        advice = ", or ".join([_SMALLER_INPUT, *ways_out])
        first_line = str(cause).partition("\n")[0]
        raise memory.NoRoomError(f"The check ran out of memory. {advice}. {first_line}".strip()) from cause


def _weights_of(model: Any) -> list[Tensor]:
    modules = [part for _, part in reachable.captured(model) if isinstance(part, nn.Module)] if callable(model) else []
    distinct = {id(weight): weight for module in modules for weight in module.parameters()}
    return [each for each in distinct.values() if not nn.parameter.is_lazy(each) and _torch.is_dense(each)]


def _needed_for(models: list[list[Tensor]], backward: bool) -> Counter[torch.device]:
    """The least that a check takes on each device. The models take turns, except that the guard keeps them all."""
    needed: Counter[torch.device] = Counter()
    for weights in models:
        trained = [weight for weight in weights if backward and weight.requires_grad]
        needed |= _bytes_by_device(trained) | _widest_by_device(weights, backward)
    on_host = [weight for weights in models for weight in weights if weight.is_cpu]
    if not scratch.disk_holds(size := sum(weight.nbytes for weight in on_host)):
        needed[_CPU] += size
    return needed


def _bytes_by_device(tensors: Iterable[Tensor]) -> Counter[torch.device]:
    sizes: Counter[torch.device] = Counter()
    for tensor in tensors:
        sizes[tensor.device] += tensor.nbytes
    return sizes


def _widest_by_device(weights: list[Tensor], backward: bool) -> Counter[torch.device]:
    """The largest weight in float64, and its gradient if it has one."""
    sizes: Counter[torch.device] = Counter()
    for weight in weights:
        copies = 2 if backward and weight.requires_grad else 1
        sizes |= Counter({placement.device_for(weight.device): copies * _WIDE_BYTES * weight.numel()})
    return sizes


def _failed_allocation(error: BaseException | None) -> BaseException | None:
    if error is None:
        return None
    return error if memory.is_failed_allocation(error) else _failed_allocation(error.__cause__)


class Meter:
    """Follows a real run on the host, where running out of memory would get the process killed."""

    def __init__(self) -> None:
        self._unchecked = 0
        self._free_at_first: int | None = None

    def add(self, results: Iterable[Tensor], stack: Sequence[str]) -> None:
        """The innermost of some call sites has made these tensors. The next ones may be a few times as large."""
        size = sum(each.nbytes for each in results if each.is_cpu and _torch.is_dense(each))
        heap.note_made(size)
        self._unchecked += size
        if self._unchecked < _METER_BYTES or (free := memory.available(_CPU)) is None:
            return
        self._unchecked = 0
        self._free_at_first = self._free_at_first or free + size
        if free < 2 * size + 2 * _METER_BYTES:
            raise memory.NoRoomError(
                f"One run of the model does not fit in memory: it had taken {memory.in_gib(self._free_at_first - free)}"
                f" when it got to {progress.block_of(stack)}, and {memory.in_gib(free)} are left. {_SMALLER_INPUT}."
            )


def require_for_shadow(tape: Tape, kept_elements: int = 0) -> None:
    """Refuse a replay that will not fit beside so many elements that the caller keeps in float64."""
    devices = Counter(ref.buffer.device for op in tape.ops() for ref in refs(op))
    for device, _ in devices.most_common(1):
        needed = _WIDE_BYTES * (schedule.busy_elements(tape) + kept_elements)
        if needed > scratch.ROOM and not memory.is_ample(needed, device):
            scratch.park_gradients()
        memory.require(needed, device, "The float64 shadow", _SMALLER_INPUT + _elsewhere(device))


def _elsewhere(device: torch.device) -> str:
    return "." if device.type == "cpu" else ", or move the float64 shadow with shadow_device='cpu'."
