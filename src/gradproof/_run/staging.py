"""Brings many small results from a device to the host in one copy.

An accelerator runs behind the Python code. Each `.item()` or `.cpu()` waits until it has caught up, and then leaves it
idle until the next kernel arrives. So results stay where they are, and the code that needs them runs later.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MOST_BYTES = 2**26
"""Results are fetched early once they take this much memory. Joining them for the copy briefly takes as much again."""

_SMALLEST_ALLOCATION = 512

_NUMPY_DTYPES: dict[torch.dtype, type] = {
    torch.bool: np.bool_,
    torch.uint8: np.uint8,
    torch.int64: np.int64,
    torch.float32: np.float32,
    torch.float64: np.float64,
}


def can_peek(tensor: Tensor) -> bool:
    """Whether reading its values costs no wait, so that code may look at them to save work."""
    return tensor.is_cpu


class Queue(NamedTuple):
    """Where kernels run in order: a device, and on CUDA one of its streams. What one queue makes, no other may read."""

    device: torch.device
    stream: torch.cuda.Stream | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Queue":
        """The one that an operator on this tensor would go to now."""
        if not tensor.is_cuda:
            return cls(tensor.device)
        if torch.cuda.is_current_stream_capturing():  # our kernels would become a part of the user's graph
            raise RuntimeError("a CUDA graph is being captured")
        return cls(tensor.device, torch.cuda.current_stream(tensor.device))

    def upload(self, array: np.ndarray) -> Tensor:
        """An array on this device. A plain `.to(device)` would wait for all the kernels before it."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            tensor = tensor.pin_memory()
        # MPS may read the array only after it has been freed.
        return tensor.to(self.device, non_blocking=self.device.type != "mps")

    def download(self, tensors: list[Tensor]) -> list[np.ndarray]:
        """Tensors of this queue as arrays, for one wait."""
        groups: dict[torch.dtype, list[int]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            groups[tensor.dtype].append(index)
        with nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
            joined = [torch.cat([tensors[index].reshape(-1) for index in group]) for group in groups.values()]
            data = torch.cat([each.view(torch.uint8) for each in joined]).cpu().numpy()
        arrays: dict[int, np.ndarray] = {}
        start = 0
        for dtype, group in groups.items():
            for index in group:
                stop = start + tensors[index].nbytes
                # The copy is aligned for its dtype, and does not keep the whole download alive.
                arrays[index] = data[start:stop].copy().view(_NUMPY_DTYPES[dtype]).reshape(tensors[index].shape)
                start = stop
        return [arrays[index] for index in range(len(tensors))]


class Staged:
    """A result on its way to the host. It has its `array` after the next wait, or at once if `can_peek`."""

    array: np.ndarray


class Staging:
    """Results that lie on their devices, and the work that needs them.

    Example:
        >>> staging = Staging()
        >>> total = staging.keep(torch.ones(3).sum())
        >>> staging.then(lambda: print(total.array))
        >>> staging.wait()
        3.0
    """

    def __init__(self) -> None:
        self._results: dict[Queue, list[tuple[Staged, Tensor]]] = defaultdict(list)
        self._work: deque[Callable[[], None]] = deque()
        self._bytes = 0

    def keep(self, result: Tensor) -> Staged:
        """Take a tensor that nobody will change, in a dtype that NumPy has."""
        staged = Staged()
        if can_peek(result):
            staged.array = result.numpy()
        elif not result.numel():
            staged.array = np.empty(result.shape, _NUMPY_DTYPES[result.dtype])
        else:
            self._results[Queue.of(result)].append((staged, result))
        self._bytes += max(result.nbytes, _SMALLEST_ALLOCATION)
        return staged

    def keep_number(self, tensor: Tensor) -> Staged:
        """Take the present value of a tensor with one element, as a float."""
        dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        return self.keep(tensor.detach().reshape(()).to(dtype, copy=True))

    def then(self, work: Callable[[], None]) -> None:
        """Do `work` once all that has been kept is on the host, and after the work that was given earlier."""
        self._work.append(work)
        if self._bytes >= _MOST_BYTES:
            self.wait()

    def wait(self) -> None:
        """Fetch the results, with one copy from each queue, and do the work."""
        for queue, results in self._results.items():
            arrays = queue.download([tensor for _, tensor in results])
            for (staged, _), array in zip(results, arrays, strict=True):
                staged.array = array
        self._results.clear()
        self._bytes = 0
        while self._work:
            self._work[0]()
            self._work.popleft()  # only now, since a step that Ctrl-C ends is still written

    def discard(self) -> None:
        """Let go of everything."""
        self._results.clear()
        self._work.clear()
        self._bytes = 0
