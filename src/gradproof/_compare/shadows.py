"""Both models in float64, from equal weights, and how far apart two of their tensors are."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gradproof._compare.pairs import Pair, Role
from gradproof._compare.sides import Side
from gradproof._compare.weights import Edit, Weights
from gradproof._numerics import measures
from gradproof._shadow.replay import Replay, Watch, overwrite, store
from gradproof._shadow.tape import Buffer, Mark, Op, Tape

_MASKED = -1e4


class Shadow(Replay):
    """A replay from edited weights that keeps casts below the working precision, which are part of the function."""

    def __init__(self, tape: Tape, watch: Watch, edits: Iterable[Edit], precision: torch.dtype) -> None:
        super().__init__(tape, watch=watch)
        self._precision = precision
        self._edits: dict[Buffer, list[Edit]] = {}
        for edit in edits:
            self._edits.setdefault(edit[0].buffer, []).append(edit)

    def compute(self, op: Op, tensors: list[Tensor]) -> list[Tensor]:
        results = super().compute(op, tensors)
        for number, (ref, result) in enumerate(zip(op.outs, results, strict=False)):
            if ref is not None and is_below(ref.dtype, self._precision):
                results[number] = result.float().to(ref.dtype).double()
        return results

    def start(self, buffer: Buffer) -> Tensor:
        data = super().start(buffer)
        for ref, change in self._edits.get(buffer, ()):
            view = ref.view(data)
            if isinstance(change, Tensor) or ref.overlaps():
                overwrite(view, change if isinstance(change, Tensor) else view.to(change))
            else:
                for (part,) in measures.pieces(view):
                    part.copy_(part.to(change))
        return data


@dataclass(eq=False)
class Setting:
    """What every stage of one comparison needs. `declared` is the precision of a candidate that is only stored."""

    sides: dict[Role, Side]
    root: Pair
    weights: Weights
    declared: torch.dtype = torch.float64

    @property
    def precision(self) -> torch.dtype:
        """The coarser of the two models' declared precisions."""
        return max([self.declared, *(side.precision for side in self.sides.values())], key=measures.eps)

    def run(self, role: Role, watch: Watch, backward: bool, edits: list[Edit] | None = None) -> None:
        """One pass of one model's shadow, by default from the weights that both models share."""
        tape, edits = self.sides[role].tape, self.weights.edits[role] if edits is None else edits
        Shadow(tape, watch, edits, self.precision).run(None if backward else tape.forward_end)


def is_below(dtype: torch.dtype, precision: torch.dtype) -> bool:
    """Whether a dtype is coarser than the working precision. float16 beside bfloat16 is not."""
    return dtype.is_floating_point and measures.eps(dtype) > measures.eps(precision)


def keeping(marks: Iterable[Mark], found: dict[Mark, Tensor], watch: Watch) -> Watch:
    """Add listeners that keep the tensors at some marks."""
    for mark in dict.fromkeys(marks):
        watch[mark].append(partial(store, found, mark))
    return watch


def gap(got: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """The relative distance. Two masks are equal where both hide, whichever huge number they use."""
    got = got.to(expected.device)
    if not measures.is_float(expected.dtype):
        return float((got != expected).double().mean())
    size = measures.norm(expected)
    large = not size < -_MASKED and expected.is_floating_point()
    if large and not (math.isfinite(size) and float(expected.min()) > _MASKED * 0.99):
        hidden = (got <= _MASKED * 0.99) & (expected <= _MASKED * 0.99)
        masks = hidden & ((expected <= _MASKED * 1e4) | (expected == expected.min()))
        got, expected = torch.where(masks, 0, got), torch.where(masks, 0, expected)
        size = measures.norm(measures.finite(expected))
    error = measures.distance(got, expected)
    if not error:
        return 0.0
    return error / (max(size, floor * expected.numel() ** 0.5) or error) if math.isfinite(error) else math.inf
