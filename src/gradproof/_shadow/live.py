"""The live shadow: the user's own code, with every operator run in float64.

A tape keeps the branches and the routing of its real run. Two runs on other inputs can only be held to each other if
those are decided in exact arithmetic too, so here the code itself gets float64 tensors. Each of them *claims* the dtype
that it would really have. The code so takes the same branches, `eps` and mask values, and its casts copy or not as
ever, but none of them rounds.
"""

import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._numerics.tolerances import invariants as rules
from gradproof._run import frames, heap, memory
from gradproof._shadow import fixed_draws, float64_ops, operators
from gradproof._shadow.operands import flatten, substitute

_WIDE = frozenset({torch.float64, torch.complex128})
_FLOATS = frozenset(each for each in vars(torch).values() if isinstance(each, torch.dtype) and measures.is_float(each))
_NARROW = _FLOATS - _WIDE


class _Operand(NamedTuple):
    tensor: Tensor
    dtype: torch.dtype
    address: int


def _is_narrow(tensor: Tensor) -> bool:
    return _torch.real_dtype(tensor) in _NARROW and _torch.is_dense(tensor)


def address(tensor: Tensor) -> int:
    """That of a tensor's storage, which all its views share. 0 if it has none."""
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # asking first would cost more than most operators of a small model
        return 0


class WideCopies:
    """The float64 copy of each storage of a model. It serves run after run, until one writes to it."""

    def __init__(self) -> None:
        # The storage is held so that no other gets its address.
        self._copies: dict[tuple[int, torch.dtype], tuple[torch.UntypedStorage, Tensor]] = {}

    def of(self, tensor: Tensor) -> Tensor:
        """The same view of the copy, so that tensors which share memory still do."""
        key, storage = (address(tensor), tensor.dtype), tensor.untyped_storage()
        if key not in self._copies:
            self._copies[key] = storage, memory.flat(storage, tensor.dtype).to(measures.wide_dtype(tensor.dtype))
        return self._copies[key][1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def forget(self, written: set[int] | None = None) -> None:
        """Drop the copies at some addresses, or all."""
        kept = {} if written is None else self._copies
        self._copies = {key: each for key, each in kept.items() if address(each[1]) not in (written or ())}


class LiveShadow(_torch.Mode):
    """One run.

    Args:
        copies: Where the model's float64 weights are kept. With None the run keeps its own dtypes, and is only watched.
        fix_draws: Random operators give constants where they can, so that runs of other shapes are comparable.
        jitter: Move each value that was stored before the run, or written as a literal, by this share of its rounding.

    Attributes:
        eps: That of the coarsest arithmetic in the run.
        read: The addresses of all that operators have read.
        has_drawn: It drew random numbers that were not fixed.
        has_recomputed: It built a graph within a backward, as a checkpoint does.
        before_write: Is called with each tensor that an operator is about to change.
    """

    def __init__(self, copies: WideCopies | None, fix_draws: bool, jitter: float = 0.0) -> None:
        super().__init__()
        self.eps = measures.eps(torch.float64)
        self.read: set[int] = set()
        self.has_drawn = self.has_recomputed = False
        self.before_write: Callable[[Tensor], None] = lambda tensor: None
        self._copies = copies
        self._fix_draws = fix_draws
        self._jitter = jitter
        self._claims: dict[int, torch.dtype] = {}  # by address
        self._written: set[int] = set()
        self._steady: Collection[int] = ()
        self._models_dtype = torch.get_default_dtype()

    @contextmanager
    def running(self, stored: Sequence[Tensor], steady: Collection[int] = ()) -> Iterator[None]:
        """Point the `stored` tensors at their copies, and listen. A `Guard` must point them back.

        Any other tensor is widened each time that it is read. Those at the `steady` addresses get no jitter.
        """
        if self._copies is None:
            with _torch.OPERATORS.installed(self):
                yield
            return
        self._models_dtype = next((each.dtype for each in stored if each.is_floating_point()), self._models_dtype)
        self._steady = steady
        try:
            for tensor in stored:
                self._rebind(tensor, self._copies)
            with _torch.DTYPES.installed(self), _torch.OPERATORS.installed(self):
                yield
        finally:
            self._copies.forget(self._written)

    def _rebind(self, tensor: Tensor, copies: WideCopies) -> None:
        """What cannot be rebound is widened each time that it is read."""
        if not _is_narrow(tensor) or not tensor.is_leaf or tensor.is_inference() or tensor.is_conj():
            return
        dtype = tensor.dtype
        wide = copies.of(tensor) if address(tensor) in self._steady else self._as_stored(copies.of(tensor), dtype)
        tensor.grad = None
        tensor.data = wide
        self._claims[address(wide)] = dtype

    def _as_stored(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        """The jitter is a function of the value, so equal constants stay equal. Whole numbers are never rounded."""
        if not self._jitter:
            return wide
        values, amount = measures.real(wide), self._jitter * rules.stored_rounding(measures.eps(dtype))
        moved = torch.where(values.frac().abs() > 0, values * (1 + amount * (1e9 * values).sin()), values)
        return torch.view_as_complex(moved.contiguous()) if wide.is_complex() else moved

    def own_copy(self, tensor: Tensor) -> Tensor:
        """An input as the run is to get it. Call it before `running`."""
        if self._copies is None or not _is_narrow(tensor):
            return tensor.detach().clone()
        wide = tensor.detach().to(measures.wide_dtype(tensor.dtype))
        self._claims[address(wide)] = tensor.dtype
        return wide

    # What Python sees

    def dtype_of(self, tensor: Tensor, real: torch.dtype) -> torch.dtype:
        """Torch's own code and ours get the truth. Two frames up is whoever has asked."""
        if real in _WIDE and frames.is_users(sys._getframe(2).f_code.co_filename) and _torch.is_listening(self):
            return self._claim(tensor)
        return real

    def after_cast(self, source: Tensor, result: Tensor, target: torch.dtype | Tensor, copy: bool) -> Tensor:
        """A cast returns its source if, and only if, the real one would."""
        if not (
            _torch.real_dtype(source) in _WIDE and _torch.real_dtype(result) in _WIDE and _torch.is_listening(self)
        ):
            return result
        wanted = self._claim(target) if isinstance(target, Tensor) else target
        if wanted == self._claim(source):
            return result if copy or result.device != source.device else source
        if wanted in _WIDE and not frames.is_users(sys._getframe(2).f_code.co_filename):
            return result  # torch has asked for the dtype that it was told
        result = source.clone() if result is source else result
        self._claims[address(result)] = wanted
        return result

    def _claim(self, tensor: Tensor) -> torch.dtype:
        real = _torch.real_dtype(tensor)
        claimed = self._claims.get(address(tensor), real) if real in _WIDE else real
        if claimed.is_complex == real.is_complex:
            return claimed
        return torch.promote_types(claimed, torch.complex64) if real.is_complex else claimed.to_real()

    # The operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = _torch.schema(func)
        if schema.view and schema.name != "lift_fresh":  # which is how `torch.tensor` hands over a literal
            return func(*args, **kwargs)
        if operators.is_random(schema, args, kwargs):
            if self._fix_draws and fixed_draws.can_fix(schema):
                return fixed_draws.fixed(schema, functools.partial(self._compute, func, schema), args, kwargs)
            self.has_drawn = True
        if torch.is_grad_enabled() and _torch.running_node() is not None:
            self.has_recomputed = True
        operators.require_indices_in_range(schema, args)
        return self._compute(func, schema, args, kwargs)

    def _compute(self, func: Any, schema: _torch.Schema, args: Any, kwargs: Any) -> Any:
        operands = [_Operand(each, _torch.real_dtype(each), address(each)) for each in flatten([args, kwargs])]
        if not schema.ignores_values:
            self.read.update(operand.address for operand in operands)
        if self._copies is None:
            return self._noting_eps(func(*args, **kwargs))
        written = operators.written_tensors(schema, args, kwargs)
        if changed := written + operators.running_statistics(schema, args, kwargs):
            self._written.update(map(address, self._noting_eps(changed)))
        for tensor in changed:
            self.before_write(tensor)
        floats = [operand for operand in operands if operand.dtype in _FLOATS]
        asked = next((each for each in (*args, *kwargs.values()) if type(each) is torch.dtype), None)
        try:
            result = self._in_float64(func, schema, args, kwargs, floats, changed, asked is not None)
        except (RuntimeError, TypeError):
            if changed or not floats:
                raise
            result = self._in_float32(func, args, kwargs)
        if written:
            return result
        if asked in _WIDE:  # torch's own code asks for the dtype that its operands have here
            return self._claimed(result, self._promoted(floats) if floats else self._models_dtype)
        return self._claimed(result, asked or self._promoted(floats))

    def _in_float64(
        self,
        func: Any,
        schema: _torch.Schema,
        args: Any,
        kwargs: Any,
        floats: list[_Operand],
        changed: list[Tensor],
        names_dtype: bool,
    ) -> Any:
        if schema.name == "embedding":  # it only selects rows, so those alone are widened, as any result is
            return func(*args, **kwargs)
        if any(operand.dtype not in _WIDE for operand in floats):
            kept = {id(tensor) for tensor in changed}
            args, kwargs = substitute(
                (args, kwargs), Tensor, lambda each: each if id(each) in kept else self.widened(each)
            )
        if names_dtype or not floats:
            args, kwargs = float64_ops.without_narrow_dtypes(schema, args, kwargs)
        result = _torch.PORTABLE.get(schema.name, func)(*args, **kwargs)
        if not floats and (narrow := list(filter(_is_narrow, flatten(result)))):
            float64_ops.avoid_default_dtype(schema, args, kwargs, narrow[0].dtype)
            return func(*args, **kwargs)
        return result

    def widened(self, tensor: Tensor) -> Tensor:
        """A float64 copy of a narrow tensor, which claims its dtype. Any other tensor as it is."""
        if not _is_narrow(tensor):
            return tensor
        wide = memory.widened(tensor)
        heap.note_made(wide.nbytes)
        wide = wide if address(tensor) in self._steady else self._as_stored(wide, tensor.dtype)
        self._claims[address(wide)] = tensor.dtype
        return wide

    def _promoted(self, floats: list[_Operand]) -> torch.dtype:
        """The real dtype of an operator's result. By torch's rules, a tensor without dims has no say beside others."""
        claims = {self._claims.get(each.address, each.dtype) for each in floats}
        if len(claims) > 1:
            claims = {self._claim(each.tensor) for each in [each for each in floats if each.tensor.ndim] or floats}
        if len(claims) > 1 and all(claim.itemsize > 1 for claim in claims):  # float8 is never promoted
            return functools.reduce(torch.promote_types, claims)
        return max(claims, key=lambda claim: claim.itemsize) if claims else torch.get_default_dtype()

    def _claimed(self, result: Any, claim: torch.dtype) -> Any:
        if not isinstance(result, Tensor):
            return substitute(result, Tensor, lambda each: self._claimed(each, claim))
        if _torch.real_dtype(result) in _FLOATS:
            result = self.widened(result)
            self._claims[address(result)] = claim
        return result

    def _in_float32(self, func: Any, args: Any, kwargs: Any) -> Any:
        """For an operator that has no float64 form."""
        narrow = substitute((args, kwargs), Tensor, lambda each: _converted(each, torch.float64, torch.float32))
        result = self._noting_eps(func(*narrow[0], **narrow[1]))
        self.eps = max(self.eps, measures.eps(torch.float32))
        return substitute(result, Tensor, lambda each: _converted(each, torch.float32, torch.float64))

    def _noting_eps(self, result: Any) -> Any:
        self.eps = max([self.eps, *(measures.eps(each.dtype) for each in flatten(result) if _is_narrow(each))])
        return result


def _converted(tensor: Tensor, source: torch.dtype, target: torch.dtype) -> Tensor:
    return tensor.to(target) if tensor.dtype == source else tensor
