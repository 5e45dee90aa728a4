"""Leaves the user's world as it was, and gives every run of their code the same start."""

import contextlib
import random
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._run import memory, tree


class Guard:
    """Remembers tensors, objects and random generators as they are first met, and puts them back.

    Use it as a context manager, and call `reset` before each run. `states` has the state that torch's generator
    starts from on each type of device, in place of the seed. Without `weights` it is quick, for a model that
    only runs forward in eval mode: parameters and tables of hooks are not kept.
    """

    def __init__(self, seed: int, states: Mapping[str, Tensor] | None = None, weights: bool = True) -> None:
        self._seed, self._states, self._weights = seed, states or {}, weights
        self._kept: dict[int, Any] = {}
        self._undo: list[Callable[[], None]] = []
        self._storages: dict[int, tuple[_torch.StorageWeakRef, Tensor, memory.Fingerprint]] = {}
        self._tensors = _torch.WeakIdKeyDictionary()
        self._accelerators: dict[torch.device, Tensor] = {}

    def __enter__(self) -> Self:
        for generator in (torch.default_generator, random, np.random):
            self.keep_generator(generator)
        self._accelerators = _torch.accelerator_rng_states()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self._restore()
        except KeyboardInterrupt:
            self._restore()
            raise

    def reset(self) -> None:
        """Undo the last run, and seed the global generators for the next."""
        self._restore()
        self.reseed()

    def reseed(self) -> None:
        """Make the global generators repeat their draws."""
        torch.default_generator.manual_seed(self._seed)
        for kind in {device.type for device in self._accelerators}:
            _torch.seed_accelerator(kind, self._seed)
        with contextlib.suppress(RuntimeError, TypeError):  # another release of torch may have another layout
            if "cpu" in self._states:
                torch.set_rng_state(self._states["cpu"])
            for device in self._accelerators:
                if device.type in self._states:
                    _torch.set_rng_state(device, self._states[device.type])
        random.seed(self._seed)
        np.random.seed(self._seed % 2**32)

    def keep(self, value: Any) -> None:
        """Remember a module, or an argument, with the containers, tensors and generators inside it."""
        for _, part in tree.walk(value):
            if isinstance(part, Tensor):
                if self._weights or not isinstance(part, nn.Parameter):
                    self.keep_tensor(part)
            elif isinstance(part, nn.Module):
                if id(part) not in self._kept:
                    self._kept[id(part)] = part
                    self._keep_contents(vars(part))
                    kept = [item for key, item in vars(part).items() if self._weights or not _torch.is_hook_table(key)]
                    self.keep(kept)
            elif not self.keep_generator(part):
                self._keep_contents(part)

    def keep_generator(self, value: Any) -> bool:
        """Remember the state of a random generator. False for anything else."""
        access: tuple[Callable[[], Any], Callable[[Any], Any]]
        if isinstance(value, torch.Generator | np.random.RandomState) or value is np.random:
            access = value.get_state, value.set_state
        elif isinstance(value, np.random.Generator):
            access = lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
        elif value is random or (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)):
            access = value.getstate, value.setstate
        else:
            return False
        if id(value) not in self._kept:
            self._kept[id(value)] = value
            state = access[0]()
            self._undo.append(lambda: access[1](state))
        return True

    def keep_tensor(self, tensor: Tensor) -> None:
        """Remember a tensor's bytes, which memory it points to, its flag and its gradient."""
        if not _torch.is_dense(tensor) or nn.parameter.is_lazy(tensor):
            return
        self.keep_storage(tensor.untyped_storage())
        if tensor in self._tensors or not tensor.is_leaf:
            return
        self._tensors[tensor] = True
        weak, data, flag, grad = weakref.ref(tensor), tensor.data, tensor.requires_grad, tensor.grad

        def undo() -> None:
            now = weak()
            if now is None:
                return
            if now.grad_fn is not None and _torch.view_base(now) is None:
                now.detach_()  # an in-place operator drew it into a graph
            if now.dtype != data.dtype or now.shape != data.shape or not (now.is_set_to(data) or not now.numel()):
                now.data = data
            if now.is_leaf:
                if now.requires_grad != flag:
                    now.requires_grad_(flag)
                if now.grad is not grad:
                    now.grad = grad

        self._undo.append(undo)

    def keep_storage(self, storage: torch.UntypedStorage) -> tuple[Tensor, memory.Fingerprint]:
        """Remember the bytes of a storage. Returns them, and their fingerprint."""
        key = _torch.storage_id(storage)
        if key not in self._storages:
            saved = memory.converted(memory.flat(storage, torch.uint8), torch.uint8)
            self._storages[key] = _torch.StorageWeakRef(storage), saved, memory.fingerprint(storage)
        return self._storages[key][1:]

    def _keep_contents(self, value: Any) -> None:
        held = value if isinstance(value, dict | list | set | deque) else None
        if held is None and not isinstance(value, tree.SEALED):
            held = getattr(value, "__dict__", None)
        if held is None or id(held) in self._kept:
            return
        self._kept[id(held)] = held
        before = _contents(held)

        def undo() -> None:
            now = _contents(held)
            if len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True)):
                return
            held.clear()
            if isinstance(held, dict):
                for key, item in zip(before[::2], before[1::2], strict=True):
                    held[key] = item
            elif isinstance(held, set):
                held.update(before)
            else:
                held.extend(before)

        self._undo.append(undo)

    def _restore(self) -> None:
        # Newest first: where two entries cover the same state, the older one has the last word.
        with _torch.unobserved():
            for key, (weak, saved, print_) in reversed(list(self._storages.items())):
                storage = _torch.revive(weak)
                if storage is None:
                    del self._storages[key]
                elif storage.nbytes() >= len(saved) and memory.fingerprint(storage) != print_:
                    memory.flat(storage, torch.uint8)[: len(saved)].copy_(saved)
            for undo in reversed(self._undo):
                undo()
        for device, state in self._accelerators.items():
            _torch.set_rng_state(device, state)
        torch.clear_autocast_cache()


def _contents(container: Any) -> list[Any]:
    return [item for pair in container.items() for item in pair] if isinstance(container, dict) else list(container)
