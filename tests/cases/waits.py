"""Counts, on a CPU, the calls that would wait for an accelerator.

Every tensor is taken to lie on the device, except those that are on the host in any run: what `.cpu()` returns, what
is made from a NumPy array, and the generator's state. Operators that wait inside, such as indexing with a mask, are
not seen.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor

from gradproof._run import staging

_READS = ("item", "tolist", "numpy", "equal", "nonzero", "__float__", "__int__", "__index__", "__bool__")
_FUNCTIONS = ("equal", "allclose", "nonzero")


def as_on_an_accelerator():
    """A context in which the recorder takes none of the shortcuts that a CPU allows."""
    return mock.patch.object(staging, "can_peek", lambda tensor: False)


class _Host:
    """Knows which memory is the host's, and counts each use of the other from Python."""

    def __init__(self) -> None:
        self.waits: Counter[str] = Counter()
        self._storages: dict[int, torch.UntypedStorage] = {}  # kept alive, so that no address is used again

    def holds(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.untyped_storage().data_ptr() in self._storages

    def adopt(self, tensor: Tensor) -> Tensor:
        self._storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def making(self, original: Callable) -> Callable:
        return lambda *args: self.adopt(original(*args))

    def reading(self, name: str, original: Callable) -> Callable:
        def read(*args, **kwargs):
            if not any(map(self.holds, args)):
                self.waits[name] += 1
            return original(*args, **kwargs)

        return read

    def download(self, tensor: Tensor, waits: bool = True) -> Tensor:
        if self.holds(tensor):
            return tensor
        if waits:
            self.waits["cpu"] += 1
        return self.adopt(tensor.clone())

    def moving(self, original: Callable) -> Callable:
        """Only the name "cpu" means the host. A `torch.device` or another tensor means the device."""

        def to(tensor, *args, **kwargs):
            target, result = args[0] if args else kwargs.get("device"), original(tensor, *args, **kwargs)
            if isinstance(target, str):
                return self.download(result, waits=not kwargs.get("non_blocking"))
            if not (self.holds(tensor) and isinstance(target, torch.device | Tensor)):
                return result
            if not kwargs.get("non_blocking"):
                self.waits["to"] += 1
            return result.clone()

        return to


@contextmanager
def counting_waits() -> Iterator[Counter[str]]:
    """Gives the number of waits so far, by the name of the call. Those of torch's own code count too."""
    host = _Host()
    with as_on_an_accelerator(), ExitStack() as stack:

        def patch(owner: object, name: str, replacement: Callable) -> None:
            stack.enter_context(mock.patch.object(owner, name, replacement))

        for owner, names in ((Tensor, _READS), (torch, _FUNCTIONS)):
            for name in names:
                patch(owner, name, host.reading(name, getattr(owner, name)))
        for name in ("from_numpy", "get_rng_state"):
            patch(torch, name, host.making(getattr(torch, name)))
        patch(Tensor, "cpu", lambda tensor: host.download(tensor))
        patch(Tensor, "to", host.moving(Tensor.to))
        yield host.waits


def waits_in_each(step: Callable[[], object], steps: int) -> list[int]:
    """The number of waits in each of so many calls of `step`."""
    found = []
    with counting_waits() as waits:
        for _ in range(steps):
            waits.clear()
            step()
            found.append(waits.total())
    return found
