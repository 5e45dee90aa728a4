"""The shadow, run with the rounding errors that an honest kernel may make.

How far such a run ends up from the exact one is the yardstick for a real run. `RoundingErrors` makes the errors. A
plan, such as the one from `plan_rounding`, gives a `Rounding` for each operator that makes them, and `RoundedReplay`
replays a tape by that plan.
"""

import functools
import math
import random
from collections.abc import Mapping, Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._shadow.replay import Replay, Watch, overwrite
from gradproof._shadow.tape import Buffer, Op, Ref, Rounds, Tape

_STEPS = frozenset(["round", "floor", "ceil", "trunc", "floor_divide", "fmod", "remainder", "frac"])
"""Operators that jump at exact values."""

_EXACT = _STEPS | frozenset(
    [
        *_torch.COPIES,
        "copy",
        "cat",
        "stack",
        "index",
        "index_select",
        "gather",
        "embedding",
        "where",
        "masked_fill",
        "abs",
        "neg",
        "sign",
        "sgn",
        "relu",
        "clamp",
        "clamp_min",
        "clamp_max",
        "hardtanh",
        "maximum",
        "minimum",
        "max",
        "min",
        "amax",
        "amin",
        "aminmax",
        "cummax",
        "cummin",
        "flip",
        "roll",
        "repeat",
        "tril",
        "triu",
        "constant_pad_nd",
        "threshold",
        "threshold_backward",
        "slice_backward",
        "select_backward",
        "scatter",
        "max_pool2d_with_indices",
        "max_pool3d_with_indices",
        "nan_to_num",
        _torch.UNSAFE_VIEW,
        "fill",
        "zero",
    ]
)
"""Operators that only select or move values, or make whole numbers, and so never round."""

_ORDERINGS = frozenset({"sort", "topk", "kthvalue", "median", "mode"})
_PRODUCTS = frozenset({"mul", "div"})
_BASIC_ARITHMETIC = _PRODUCTS | {"add", "sub", "rsub"}

_OFF_ZERO = 1e-30
"""How far a zero moves: enough to pick a side of a kink, and too little to show otherwise."""

_FINEST_EPS = 2.0**-50
"""Smaller relative errors would mostly be lost to the shadow's own rounding."""

_POOL_SIZE = 2**20 - 3
"""A prime, so that the errors of a larger tensor do not repeat from row to row."""

_ONE = torch.ones((), dtype=torch.float64, device="cpu")


class Rounding(Enum):
    """Where an operator makes rounding errors."""

    RESULT = auto()
    """In what it returns, and in what it writes in place."""
    OPERANDS_AND_RESULT = auto()
    """In what it reads as well, which stands for the steps inside a kernel."""
    TIES = auto()
    """Likewise, and the zeros that it reads move too, so that any tie may break either way."""
    INEXACT_RESULT = auto()
    """Only in the elements of its result that its dtype cannot hold exactly."""
    QUOTIENT = auto()
    """As `INEXACT_RESULT` if it divides by a power of two, or else as `RESULT`: a kernel may use the reciprocal."""
    NEW_TENSORS = auto()
    """Only in what it returns, where values too small for its dtype also become zero."""


class RoundingErrors:
    """Seeded relative errors of up to `eps / 2`. The opposite `eps` gives the opposite errors."""

    def __init__(self, eps: float, seed: int) -> None:
        self.eps = math.copysign(max(abs(eps), _FINEST_EPS), eps)
        self._random = random.Random(seed)

    def __call__(self, value: Tensor, zeros: bool = False) -> Tensor:
        """The value with errors. With `zeros`, exact zeros move too, to either side of a kink."""
        if not measures.is_float(value.dtype) or not _torch.is_dense(value):
            return value
        pool = _pool(value.device)
        start = self._random.randrange(_POOL_SIZE // 2)
        stop = start + value.numel()
        if stop > _POOL_SIZE:
            pool = pool.repeat(stop // _POOL_SIZE + 1)
        errors = pool[start:stop].view(value.shape)
        moved = value * torch.add(_ONE, errors, alpha=self.eps)
        return torch.where(value == 0, errors * math.copysign(_OFF_ZERO, self.eps), moved) if zeros else moved


@functools.cache
def _pool(device: torch.device) -> Tensor:
    """Errors from -0.5 to 0.5 to take slices of, since drawing new ones costs more than the arithmetic."""
    values = torch.rand(_POOL_SIZE, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    return (values - 0.5).to(device)


class RoundedReplay(Replay):
    """A replay in which some operators make rounding errors.

    Args:
        tape: What to run.
        watch: The listeners, as for any replay.
        add_errors: Makes the errors.
        plan: The `Rounding` of each operator. One that has none stays exact.
        nudged: Buffers that start off their values, which leaves a gradient free to take any side of a kink.
    """

    def __init__(
        self, tape: Tape, watch: Watch, add_errors: RoundingErrors, plan: Mapping[Op, Rounding], nudged: set[Buffer]
    ) -> None:
        super().__init__(tape, watch=watch)
        self._add_errors = add_errors
        self._plan = plan
        self._nudged = nudged

    def can_restart(self, buffer: Buffer) -> bool:
        return super().can_restart(buffer) and buffer not in self._nudged

    def start(self, buffer: Buffer) -> Tensor:
        data = super().start(buffer)
        return self._add_errors(data, zeros=True) if buffer in self._nudged else data

    def compute(self, op: Op, tensors: list[Tensor]) -> list[Tensor]:
        rounding = self._plan.get(op)
        if rounding is None:
            return super().compute(op, tensors)
        if rounding is Rounding.OPERANDS_AND_RESULT or rounding is Rounding.TIES:
            tensors = self._rounded_operands(op, tensors, zeros=rounding is Rounding.TIES)
        elif rounding is Rounding.QUOTIENT:
            rounding = Rounding.INEXACT_RESULT if _divides_by_power_of_two(op, tensors) else Rounding.RESULT

        results = super().compute(op, tensors)
        if rounding is not Rounding.NEW_TENSORS:
            self._round_writes(op, rounding)
        # A result with no ref is a view of an argument.
        return [
            result if ref is None else self._rounded(result, ref, rounding)
            for ref, result in zip(op.outs, results, strict=False)
        ]

    def _rounded_operands(self, op: Op, tensors: list[Tensor], zeros: bool) -> list[Tensor]:
        # What the operator changes in place must stay the very tensor of the replay.
        return [
            tensor if ref in op.writes else self._add_errors(tensor, zeros)
            for ref, tensor in zip(op.reads, tensors, strict=True)
        ]

    def _round_writes(self, op: Op, rounding: Rounding) -> None:
        for ref in op.writes:
            if not ref.buffer.whole:
                overwrite(self.view(ref), self._rounded(self.view(ref), ref, rounding))

    def _rounded(self, value: Tensor, ref: Ref, rounding: Rounding) -> Tensor:
        if rounding is Rounding.INEXACT_RESULT and _is_plain_float(value):
            return torch.where(value.to(ref.dtype) == value, value, self._add_errors(value))
        if rounding is Rounding.NEW_TENSORS and _is_plain_float(value):
            value = torch.where(value.to(ref.dtype) == 0, 0, value)
        return self._add_errors(value)


def plan_rounding(tape: Tape, sources: Sequence[Buffer], eps: float) -> dict[Op, Rounding]:
    """The plan for a reference that a kernel of precision `eps` is held to: all arithmetic on `sources` rounds.

    Constants stay exact, and so does what only selects or moves values: a kernel gets no credit for rounding either.
    The later rounds of a loop stay exact too if the reference runs them in a finer dtype than `eps`, since it does
    that to keep their errors from piling up.
    """
    names = {op: _torch.schema(op.func).name.removesuffix("_") for op in tape.ops()}
    has_steps = not _STEPS.isdisjoint(names.values())
    rounds = Rounds()
    plan: dict[Op, Rounding] = {}
    for op in _downstream(tape, sources):
        late_in_loop = op.place.line is not None and rounds.is_late(op)
        dtype = next((ref.dtype for ref in op.results if measures.is_float(ref.dtype)), None)
        if dtype is None or _only_selects(op, names[op]):
            continue
        if late_in_loop and measures.eps(dtype) < eps:
            continue
        plan[op] = _rounding_of(names[op], has_steps)
    return plan


def _downstream(tape: Tape, sources: Sequence[Buffer]) -> list[Op]:
    """The operators whose results depend on some buffers."""
    reached = set(sources)
    found = []
    for op in tape.ops():
        if any(ref.buffer in reached for ref in op.reads):
            reached.update(ref.buffer for ref in op.results)
            found.append(op)
    return found


def _rounding_of(name: str, has_steps: bool) -> Rounding:
    if name in _ORDERINGS:
        return Rounding.TIES
    # Before a step such as `round`, an exact half must stay one, to show which way it is rounded.
    if has_steps and name == "div":
        return Rounding.QUOTIENT
    if has_steps and name in _BASIC_ARITHMETIC:
        return Rounding.INEXACT_RESULT
    # A product passes relative errors on unchanged, so errors in its operands would add nothing.
    return Rounding.RESULT if name in _PRODUCTS else Rounding.OPERANDS_AND_RESULT


def _only_selects(op: Op, name: str) -> bool:
    """Whether each result is one of the inputs. An unstable sort does not count: it may order ties as it likes."""
    if name in _EXACT:
        return True
    if name == "sort":
        return bool(op.kwargs.get("stable"))
    settings = [value for value in (*op.args, *op.kwargs.values()) if isinstance(value, str | float)]
    if name == "linalg_vector_norm":
        return math.inf in settings
    return "amax" in settings or "amin" in settings  # the `reduce` argument of a scatter


def _divides_by_power_of_two(op: Op, tensors: list[Tensor]) -> bool:
    divisor = tensors[1] if len(tensors) > 1 else torch.tensor(op.args[1])
    return bool((divisor.abs().double().frexp().mantissa == 0.5).all())


def _is_plain_float(value: Tensor) -> bool:
    return value.is_floating_point() and _torch.is_dense(value)
