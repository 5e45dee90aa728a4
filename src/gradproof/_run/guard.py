"""Leaves the user's world as it was, and gives every run of their code the same start.

A forward may update running statistics, append to a cache or draw random numbers, and a check runs it many times. So
the guard takes a copy of each piece of state when it first meets it, and restores that state in place: the user's
references stay valid, and nothing of theirs has to support `deepcopy`.
"""

import contextlib
import functools
import itertools
import operator
import random
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import CellType, FunctionType, TracebackType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import placement
from gradproof._run import interrupts, memory, scratch, tree

_NUMPY_SEEDS = 2**32
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class SavedStorage(NamedTuple):
    """The bytes of a storage. Those of a large model are parked, and are read again only if a run changes them."""

    weak: _torch.StorageWeakRef
    contents: scratch.Kept
    fingerprint: memory.Fingerprint


class Guard:
    """Remembers tensors, objects and random generators as they are first met, and puts them back.

    Use it as a context manager, and call `reset` before each run.

    Args:
        seed: What the global generators start each run from.
        states: The state that torch's generator starts from on each type of device, in place of the seed.
        weights: False is quicker, for a model that only runs forward in eval mode: parameters and tables of hooks are
            not kept.

    Example:
        >>> import torch
        >>> norm = torch.nn.BatchNorm1d(2)
        >>> with Guard(seed=0) as guard:
        ...     guard.keep(norm)
        ...     _ = norm(torch.randn(4, 2))
        >>> norm.running_mean
        tensor([0., 0.])
    """

    def __init__(self, seed: int, states: Mapping[str, Tensor] | None = None, weights: bool = True) -> None:
        self._seed = seed
        self._states = states or {}
        self._weights = weights
        self._kept: dict[int, Any] = {}  # by `id`, which holding the object keeps from being given to another
        self._kept_tensors = _torch.WeakIdKeyDictionary()
        self._storages: dict[int, SavedStorage] = {}
        self._other_starts: dict[int, SavedStorage] = {}
        self._shelf = scratch.Shelf()
        self._undo: list[Callable[[], None]] = []
        self._accelerators: dict[torch.device, Tensor] = {}  # the state of each one's generator

    def __enter__(self) -> Self:
        for generator in (torch.default_generator, random, np.random):
            self.keep_generator(generator)
        for waiting in _torch.waiting_seeds():
            self._keep_container(waiting)
        self._accelerators = _torch.accelerator_rng_states()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self._other_starts = {}
            self._restore()
        except KeyboardInterrupt:  # Ctrl-C must not leave the model half restored
            self._other_starts = {}
            self._restore()
            raise

    def reset(self) -> None:
        """Undo the last run, and seed the global generators for the next."""
        interrupts.raise_swallowed()
        self._restore()
        self.reseed()

    @contextlib.contextmanager
    def starting_from(self, values: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """A context in which each run starts with other values in some tensors."""
        self._restore()
        try:
            for tensor, value in values.items():
                self.keep_tensor(tensor)
                tensor.data.copy_(value)  # through `.data`, which leaves the version that the user's graphs have saved
            storages = [tensor.untyped_storage() for tensor in values]
            self._other_starts = {_torch.storage_id(storage): self._saved(storage) for storage in storages}
            yield
        finally:
            self._other_starts = {}
            self._restore()

    def reseed(self) -> None:
        """Make the global generators repeat their draws."""
        torch.default_generator.manual_seed(self._seed)
        for kind in {device.type for device in self._accelerators}:
            _torch.seed_accelerator(kind, self._seed)
        with contextlib.suppress(RuntimeError, TypeError):  # another release of torch may have another layout
            self._set_given_states()
        random.seed(self._seed)
        np.random.seed(self._seed % _NUMPY_SEEDS)

    def _set_given_states(self) -> None:
        if "cpu" in self._states:
            torch.set_rng_state(self._states["cpu"])
        for device in self._accelerators:
            if device.type in self._states:
                _torch.set_rng_state(device, self._states[device.type])

    def keep(self, value: Any) -> None:
        """Remember a module, or an argument, with the containers, tensors and generators inside it."""
        for _, part in tree.walk(value):
            if isinstance(part, Tensor):
                if self._weights or not isinstance(part, nn.Parameter):
                    self.keep_tensor(part)
            elif isinstance(part, nn.Module):
                self._keep_module(part)
            elif not self.keep_generator(part):
                self._keep_container(part)

    def _keep_module(self, module: nn.Module) -> None:
        """`tree.walk` stops at a module. Its parameters, buffers and children are all among its attributes."""
        if not self._is_new(module):
            return
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):  # it takes another class at its first call
            self._undo.append(functools.partial(setattr, module, "__class__", type(module)))
        attributes = vars(module)
        self._keep_container(attributes)
        self.keep([value for name, value in attributes.items() if self._weights or not _torch.is_hook_table(name)])

    def keep_generator(self, value: Any) -> bool:
        """Remember the state of a random generator. False for anything else."""
        access = _state_access(value)
        if access is None:
            return False
        if self._is_new(value):
            get_state, set_state = access
            state = get_state()
            self._undo.append(lambda: set_state(state))
        return True

    def keep_tensor(self, tensor: Tensor) -> None:
        """Remember a tensor's bytes, which memory it points to, its flag and its gradient."""
        if nn.parameter.is_lazy(tensor):
            return
        if tensor.layout in _SPARSE_LAYOUTS and self._is_new(tensor):
            self._undo.append(_SavedSparse(tensor).restore)
        if not _torch.is_dense(tensor):
            return
        self.keep_storage(tensor.untyped_storage())
        self._keep_binding(tensor)

    def _keep_binding(self, tensor: Tensor) -> None:
        """Remember all about a leaf but its bytes."""
        if _torch.is_dense(tensor) and tensor.is_leaf and tensor not in self._kept_tensors:
            self._kept_tensors[tensor] = True
            self._undo.append(_SavedLeaf(tensor).restore)

    def keep_storage(self, storage: torch.UntypedStorage) -> SavedStorage:
        """Remember the bytes of a storage. Returns those that each run starts from."""
        key = _torch.storage_id(storage)
        if key not in self._storages:
            self._storages[key] = self._saved(storage)
        return self._other_starts.get(key, self._storages[key])

    def _saved(self, storage: torch.UntypedStorage) -> SavedStorage:
        # Not only when an operator writes to it: a kernel or a NumPy view can do that unseen.
        data = memory.flat(storage, torch.uint8)
        moved = placement.moved(data)
        contents = self._shelf.put(moved, copy=moved is data)
        return SavedStorage(_torch.StorageWeakRef(storage), contents, memory.fingerprint(storage))

    def restore_parked(self) -> None:
        """Undo what a run wrote to the storages whose bytes are parked, since tapes read those in place."""
        with _torch.unobserved():
            self._restore_storages(only_parked=True)

    def _keep_container(self, value: Any) -> None:
        """Remember which objects a container holds, or which attributes any other object has."""
        if isinstance(value, dict | list | set | deque):
            container: Any = value
        elif isinstance(value, tree.SEALED):
            return
        else:
            container = getattr(value, "__dict__", None)
        if container is not None and self._is_new(container):
            contents = _contents(container)
            self._undo.append(lambda: _refill(container, contents))

    def _is_new(self, value: Any) -> bool:
        """True the first time that it is asked about an object."""
        if id(value) in self._kept:
            return False
        self._kept[id(value)] = value
        return True

    def _restore(self) -> None:
        # Newest first: where two entries cover the same state, the older one has the last word.
        with _torch.unobserved():
            self._restore_storages()
            for undo in reversed(self._undo):
                undo()
        for device, state in self._accelerators.items():
            _torch.set_rng_state(device, state)
        self._forget_casts()

    def _forget_casts(self) -> None:
        torch.clear_autocast_cache()  # it may hold casts of weights that have just been put back

    def _restore_storages(self, only_parked: bool = False) -> None:
        living = []
        for key, saved in reversed((self._storages | self._other_starts).items()):
            storage = _torch.revive(saved.weak)
            if storage is None:  # it has been freed, so nobody can see it any more
                del self._storages[key]
            elif storage.nbytes() >= saved.fingerprint.size and (saved.contents.is_parked or not only_parked):
                living.append((storage, saved))
        changed = memory.differing([(memory.fingerprint(storage), saved.fingerprint) for storage, saved in living])
        for storage, saved in itertools.compress(living, changed):
            memory.flat(storage, torch.uint8)[: saved.fingerprint.size].copy_(saved.contents.tensor())


class ShallowGuard(Guard):
    """A guard for a model in the middle of its training, whose attributes may lead to the trainer and all the data.

    It opens only the containers that lie near a module, and copies no tensor: the caller passes each one that is about
    to be written to `keep_tensor`.
    """

    _DEPTH = 2

    def __init__(self, seed: int, states: Mapping[str, Tensor] | None = None) -> None:
        super().__init__(seed, states, weights=False)

    def keep(self, value: Any) -> None:
        """Remember the attributes of a module and its children, or the containers in an argument."""
        for _, part in tree.walk(value, depth=self._DEPTH):
            self.keep_one(part)

    def keep_one(self, value: Any) -> None:
        """Like `keep`, without looking into a container."""
        if isinstance(value, nn.Module):
            self._keep_module(value)
        elif isinstance(value, Tensor):
            self._keep_binding(value)
        elif not self.keep_generator(value):
            self._keep_container(value)

    def keep_variables(self, function: Any) -> None:
        """Remember the variables that a function may assign with `global` or `nonlocal`."""
        for cell in getattr(function, "__closure__", None) or ():
            if cell != CellType():  # which has no value yet
                self._undo.append(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
        if isinstance(function, FunctionType):
            names = function.__globals__
            named = {name: names[name] for name in function.__code__.co_names if name in names}
            self._undo.append(functools.partial(names.update, named))

    def _forget_casts(self) -> None:
        """Autocast's cache is part of the training, so the caller must switch it off instead."""


class _SavedLeaf:
    """What a run can change about a leaf tensor, apart from its bytes."""

    def __init__(self, tensor: Tensor) -> None:
        self._weak = weakref.ref(tensor)
        self._data = tensor.data
        self._requires_grad = tensor.requires_grad
        self._grad = tensor.grad

    def restore(self) -> None:
        tensor = self._weak()
        if tensor is None:
            return
        if tensor.grad_fn is not None and _torch.view_base(tensor) is None:
            tensor.detach_()  # an in-place operator drew it into a graph
        if self._was_rebound(tensor):
            tensor.data = self._data
        if not tensor.is_leaf:  # a view, which cannot be detached in place
            return
        if tensor.requires_grad != self._requires_grad:
            tensor.requires_grad_(self._requires_grad)
        if tensor.grad is not self._grad:
            tensor.grad = self._grad

    def _was_rebound(self, tensor: Tensor) -> bool:
        """Whether it now points to other memory, as after `tensor.data = other` or `module.half()`."""
        if tensor.dtype != self._data.dtype or tensor.shape != self._data.shape:
            return True
        return not tensor.is_set_to(self._data) and tensor.numel() > 0


class _SavedSparse:
    """A sparse tensor has no one storage, so it is copied whole, and put back if an operator has written to it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._copy = tensor.detach().clone()
        self._version = _torch.version(tensor)

    def restore(self) -> None:
        if _torch.version(self._tensor) != self._version:
            with torch.no_grad():
                if self._tensor.layout != torch.sparse_coo:  # these copy only onto as many stored elements
                    self._tensor.resize_as_sparse_(self._copy)
                self._tensor.copy_(self._copy)
            self._version = _torch.version(self._tensor)


def _state_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """For a random generator of torch, NumPy or Python: the functions that get and set its state."""
    if isinstance(value, torch.Generator | np.random.RandomState) or value is np.random:
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    if value is random or (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)):
        return value.getstate, value.setstate
    return None


def _contents(container: Any) -> list[Any]:
    """The objects in a container. For a dict, its keys and values in turn."""
    if isinstance(container, dict):
        return [item for pair in container.items() for item in pair]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    """Make a container hold the `_contents` that it had, if it no longer does."""
    now = _contents(container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
