"""Follows the operators of a forward, to tell what each tensor was computed from."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from gradproof import _torch
from gradproof._run.graph import Does
from gradproof._shadow import operators
from gradproof._shadow.operands import flatten
from gradproof._sources.eager import quantised

Origin = frozenset[Hashable]
"""All that went into a tensor: the names of values and weights, literal numbers, `Rounding`s and `Does`."""

COMPUTES = Does.NOTHING
"""In an `Origin`, this says that some operator did more than move elements."""

_COPIES = frozenset({"clone", "_unsafe_view", "_to_copy", "lift_fresh", "dequantize"})
_CHOICES = frozenset({"topk", "argmax", "argmin", "sort", "argsort", "kthvalue", "searchsorted", "bucketize"})


class _Write(NamedTuple):
    """The last write to a storage. Each is a new object, by which the views of that storage know that they are old."""

    origin: Origin
    storage: _torch.StorageWeakRef
    """While this is held, no other storage gets the same key."""


def storage_key(tensor: Tensor) -> int:
    """What a tensor shares with all its views. 0 if it has no plain storage."""
    return _torch.storage_id(tensor.untyped_storage()) if _torch.is_strided(tensor) else 0


def _write(tensor: Tensor, origin: Origin) -> _Write:
    return _Write(origin, _torch.StorageWeakRef(tensor.untyped_storage()))


def traits(schema: _torch.Schema, args: Any, kwargs: Any) -> Does:
    """What an operator of torch does."""
    if operators.is_random(schema, args, kwargs):
        return Does.DRAWS
    if schema.view or schema.name in _COPIES:
        return Does.MOVES
    if "softmax" in schema.name:
        return Does.EXPONENTIATES
    return Does.CHOOSES if schema.name in _CHOICES else Does.NOTHING


class Origins(_torch.Mode):
    """The `Origin` of each tensor of one run.

    Args:
        name_stored: Names a tensor that no operator of the run has made.
        before_write: Gets such a tensor before an operator changes it.
    """

    def __init__(self, name_stored: Callable[[Tensor], str], before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._name_stored = name_stored
        self._before_write = before_write
        self._writes: dict[int, _Write] = {}  # by `storage_key`
        self._views = _torch.WeakIdKeyDictionary()  # for a named tensor or a view of one, its write and its origin

    def of(self, tensor: Tensor) -> Origin:
        """What a tensor was computed from, back to the nearest tensors that have names."""
        write = self._writes.get(storage_key(tensor))
        if write is None:
            return frozenset([self._name_stored(tensor)])
        as_of, origin = self._views.get(tensor, (None, None))
        found: Origin = origin if as_of is write else write.origin
        return found

    def is_computed(self, tensor: Tensor) -> bool:
        """Whether its memory was filled by this run, as opposed to holding a weight."""
        return storage_key(tensor) in self._writes

    def rename(self, tensor: Tensor, name: str) -> None:
        """From now on, what is computed from this tensor has it as its origin."""
        write = self._writes.setdefault(storage_key(tensor), _write(tensor, frozenset([name])))
        self._views[tensor] = write, frozenset([name])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = flatten([args, kwargs])
        if any(map(_torch.is_wrapper, operands)):
            return NotImplemented  # the subclass then runs its own operators, and we see those
        schema = _torch.schema(func)
        written = operators.written_tensors(schema, args, kwargs)
        for tensor in written:
            if not self.is_computed(tensor):
                self._before_write(tensor)
        origin = self._origin_of_call(schema, args, kwargs, operands)
        clamp = quantised.clamp_of(schema, args, kwargs)
        # An operator that works in place leaves nothing to look at afterwards.
        rounding = quantised.rounding_of(schema, args, kwargs, written[0]) if written else None
        result = func(*args, **kwargs)
        rounding = rounding or quantised.rounding_of(schema, args, kwargs, result)
        origin |= {each for each in (clamp, rounding) if each is not None}
        # A literal or a NumPy array comes in through `lift_fresh`, which returns its operand.
        self._note_results(flatten(result), written, [] if schema.name == "lift_fresh" else operands, origin)
        return result

    def _origin_of_call(self, schema: _torch.Schema, args: Any, kwargs: Any, operands: list[Tensor]) -> Origin:
        does = traits(schema, args, kwargs)
        read = [] if schema.ignores_values else [self.of(each) for each in operands if storage_key(each)]
        numbers = [each for each in (*args, *kwargs.values()) if type(each) is float]
        return frozenset().union(*read, numbers, () if does is Does.MOVES else (does, COMPUTES))

    def _note_results(
        self, results: list[Tensor], written: list[Tensor], operands: list[Tensor], origin: Origin
    ) -> None:
        shared = {storage_key(each) for each in operands}
        for tensor in [*results, *written]:
            place = storage_key(tensor)
            if not place:
                continue
            is_written = any(tensor is each for each in written)
            if place not in shared or (is_written and place in self._writes):
                self._writes[place] = _write(tensor, origin)
            elif place in self._writes:
                self._views[tensor] = self._writes[place], origin
