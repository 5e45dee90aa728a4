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

_MOST_ON_DEVICE = 48 * 2**20
"""Results of so many bytes are sent ahead to the host. Joining them briefly takes twice as much again."""

_MOST_IN_ALL = 2**29
"""Results of so many bytes are waited for, so that the host's memory is bounded too."""

_SMALLEST_ALLOCATION = 512

_NUMPY_DTYPES: dict[torch.dtype, type] = {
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

    def download(self, groups: list[list[Tensor]], wait: bool) -> Tensor:
        """The bytes of some tensors, end to end. Each group has one dtype.

        Without `wait` they may be read only after a later download that has waited.
        """
        with nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
            joined = [torch.cat([tensor.reshape(-1) for tensor in group]) for group in groups]
            data = torch.cat([each.view(torch.uint8) for each in joined])
            # Other backends do not promise to keep such a copy in order.
            return data.to("cpu", non_blocking=not wait and self.device.type in ("cuda", "cpu"))


class Staged:
    """A result on its way to the host. It has its `array` after the next wait, or at once if `can_peek`."""

    array: np.ndarray


class _Slot(NamedTuple):
    """One result within a download."""

    staged: Staged
    dtype: torch.dtype
    shape: torch.Size


class _Outbox:
    """The results of one queue: those that are still on the device, and those that were sent ahead."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._unsent: dict[torch.dtype, list[tuple[Staged, Tensor]]] = defaultdict(list)
        self._unsent_bytes = 0
        self._sent: list[tuple[Tensor, list[_Slot]]] = []

    def add(self, staged: Staged, result: Tensor) -> None:
        # Sending comes first, so that something is always left for the download that waits.
        if self._unsent_bytes >= _MOST_ON_DEVICE:
            self._send(wait=False)
        self._unsent[result.dtype].append((staged, result))
        self._unsent_bytes += _allocated(result)

    def deliver(self) -> None:
        """Wait once, and give each result its array."""
        if self._unsent:
            self._send(wait=True)
        for download, slots in self._sent:
            data, start = download.numpy(), 0
            for staged, dtype, shape in slots:
                stop = start + shape.numel() * dtype.itemsize
                # The copy is aligned for its dtype, and does not keep the whole download alive.
                staged.array = data[start:stop].copy().view(_NUMPY_DTYPES[dtype]).reshape(shape)
                start = stop

    def _send(self, wait: bool) -> None:
        groups = list(self._unsent.values())
        download = self._queue.download([[result for _, result in group] for group in groups], wait)
        slots = [_Slot(staged, result.dtype, result.shape) for group in groups for staged, result in group]
        self._sent.append((download, slots))
        self._unsent.clear()
        self._unsent_bytes = 0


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
        self._outboxes: dict[Queue, _Outbox] = {}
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
            queue = Queue.of(result)
            if queue not in self._outboxes:
                self._outboxes[queue] = _Outbox(queue)
            self._outboxes[queue].add(staged, result)
        self._bytes += _allocated(result)
        return staged

    def keep_number(self, tensor: Tensor) -> Staged:
        """Take the present value of a tensor with one element, as a float."""
        dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        return self.keep(tensor.detach().reshape(()).to(dtype, copy=True))

    def then(self, work: Callable[[], None]) -> None:
        """Do `work` once all that has been kept is on the host, and after the work that was given earlier."""
        self._work.append(work)
        # With nothing on a device a wait is free, so less may pile up.
        if self._bytes >= (_MOST_IN_ALL if self._outboxes else _MOST_ON_DEVICE):
            self.wait()

    def wait(self) -> None:
        """Fetch the results, with one wait for each queue, and do the work."""
        for outbox in self._outboxes.values():
            outbox.deliver()
        self._outboxes.clear()
        self._bytes = 0
        while self._work:
            self._work[0]()
            self._work.popleft()  # only now, since a step that Ctrl-C ends is still written

    def discard(self) -> None:
        """Let go of everything."""
        self._outboxes.clear()
        self._work.clear()
        self._bytes = 0


def _allocated(tensor: Tensor) -> int:
    return max(tensor.nbytes, _SMALLEST_ALLOCATION)
