"""The reference's shadow, run with the rounding errors that an honest kernel may make."""

import functools
import math
import random
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._shadow.replay import Replay, Watch, overwrite
from gradproof._shadow.tape import Buffer, Op, Ref, Rounds, Tape

_STEPS = frozenset(["round", "floor", "ceil", "trunc", "floor_divide", "fmod", "remainder", "frac"])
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
_ORDERINGS = frozenset({"sort", "topk", "kthvalue", "median", "mode"})
_PRODUCTS = frozenset({"mul", "div"})
_BASIC = _PRODUCTS | {"add", "sub", "rsub"}
_NUDGE = 1e-30
_FINEST = 2.0**-50
_ONE = torch.ones((), dtype=torch.float64, device="cpu")
_POOL = 2**20 - 3


class Jitter:
    """Seeded relative errors of up to `eps / 2`. The opposite `eps` gives the opposite errors."""

    def __init__(self, eps: float, seed: int) -> None:
        self.eps, self._random = math.copysign(max(abs(eps), _FINEST), eps), random.Random(seed)

    def __call__(self, value: Tensor, zeros: bool = False) -> Tensor:
        """The value with errors. With `zeros`, exact zeros move too, to either side of a kink."""
        if not measures.is_float(value.dtype) or not _torch.is_dense(value):
            return value
        pool, start = _pool(value.device), self._random.randrange(_POOL // 2)
        if start + value.numel() > _POOL:
            pool = pool.repeat((start + value.numel()) // _POOL + 1)
        errors = pool[start : start + value.numel()].view(value.shape)
        moved = value * torch.add(_ONE, errors, alpha=self.eps)
        return torch.where(value == 0, errors * math.copysign(_NUDGE, self.eps), moved) if zeros else moved


@functools.cache
def _pool(device: torch.device) -> Tensor:
    """Errors to take slices of, since drawing new ones costs more than the arithmetic."""
    values = torch.rand(_POOL, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    return (values - 0.5).to(device)


class Noisy(Replay):
    """A replay in which all arithmetic on the arguments is rounded, before and after each operator.

    What only selects or moves values stays exact, and so do constants: a kernel gets no credit for rounding either.
    `nudged` buffers start off their values, which leaves a gradient free to take any side of a kink.
    """

    def __init__(self, tape: Tape, watch: Watch, jitter: Jitter, roles: Mapping[Op, str], nudged: set[Buffer]) -> None:
        super().__init__(tape, watch=watch)
        self._jitter, self._roles, self._nudged = jitter, roles, nudged

    def start(self, buffer: Buffer) -> Tensor:
        data = super().start(buffer)
        return self._jitter(data, zeros=True) if buffer in self._nudged else data

    def compute(self, op: Op, tensors: list[Tensor]) -> list[Tensor]:
        role = self._roles.get(op)
        if role is None:
            return super().compute(op, tensors)
        if role in ("both", "ties"):
            tensors = [
                t if ref in op.writes else self._jitter(t, role == "ties")
                for ref, t in zip(op.reads, tensors, strict=True)
            ]
        if role == "quotient":  # a kernel may multiply by the reciprocal, which is exact only for a power of two
            divisor = tensors[1] if len(tensors) > 1 else torch.tensor(op.args[1])
            role = "inexact" if (divisor.abs().double().frexp().mantissa == 0.5).all() else "result"
        results = super().compute(op, tensors)
        for ref in op.writes:
            if not ref.buffer.whole:
                overwrite(self.view(ref), self._rounded(self.view(ref), ref, role))
        return [r if ref is None else self._rounded(r, ref, role) for ref, r in zip(op.outs, results, strict=False)]

    def _rounded(self, value: Tensor, ref: Ref, role: str) -> Tensor:
        if role == "inexact" and value.is_floating_point() and _torch.is_dense(value):
            return torch.where(value.to(ref.dtype) == value, value, self._jitter(value))
        return self._jitter(value)


def roles(tape: Tape, sources: Sequence[Buffer], eps: float) -> dict[Op, str]:
    """Where each operator rounds: on "both" sides, in its "result", or only where that is "inexact".

    With "ties", zeros move too, and a "quotient" is one of the last two.

    The later rounds of a loop that the reference runs in a finer dtype than `eps` stay
    exact: it does so because their errors would pile up.
    """
    moving, found, rounds = set(sources), {}, Rounds()
    ops = [(op, _torch.schema(op.func).name.removesuffix("_")) for op in tape.ops()]
    stepped = any(name in _STEPS for _, name in ops)  # an exact half must stay one, to show which way it is rounded
    for op, name in ops:
        floats = [ref for ref in op.results if measures.is_float(ref.dtype)]
        if not any(ref.buffer in moving for ref in op.reads):
            continue
        moving.update(ref.buffer for ref in op.results)
        looping = op.place.line is not None and rounds.is_late(op)
        if floats and not _selects(op, name) and not (looping and measures.eps(floats[0].dtype) < eps):
            found[op] = "inexact" if stepped and name in _BASIC else "result" if name in _PRODUCTS else "both"
            found[op] = "ties" if name in _ORDERINGS else "quotient" if stepped and name == "div" else found[op]
    return found


def _selects(op: Op, name: str) -> bool:
    """Whether each result is one of the inputs. An unstable sort does not count: it may order ties as it likes."""
    settings = [value for value in (*op.args, *op.kwargs.values()) if isinstance(value, str | float)]
    extreme = "amax" in settings or "amin" in settings or (name == "linalg_vector_norm" and math.inf in settings)
    return name in _EXACT or extreme or (name == "sort" and bool(op.kwargs.get("stable")))
