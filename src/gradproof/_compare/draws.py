"""Gives every model the reference's random draws, whatever its dtype, layout or other use of the generator."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._torch import Schema


class Draws:
    """Listens to the first recording, and repeats its draws in each later one.

    With `exact`, the first recording's own draws stay as they are.

    Attributes:
        changed: A draw of the last recording was replaced, so an unrecorded run will differ from it.
    """

    def __init__(self, exact: bool = False) -> None:
        self._exact = exact
        self._first: dict[Any, Tensor] = {}
        self.restart()

    def restart(self) -> None:
        """A recording begins."""
        self._counts: Counter[Any] = Counter()
        self._replaced: list[tuple[Tensor, Tensor]] = []
        self.changed = False

    def __call__(self, info: Schema, args: Any, results: list[Tensor], in_forward: bool) -> None:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        from_nothing = not tensors or (len(tensors) == 1 and info.name.endswith(("_", "_like")))
        if len(results) != 1 or not from_nothing:
            return
        (draw,) = results
        if not in_forward:  # checkpointing draws the same again, and must get the same replacement
            for own, replacement in self._replaced:
                if own.shape == draw.shape and torch.equal(own, draw):
                    draw.copy_(replacement)
                    return
            return
        numbers = tuple(arg for arg in args if isinstance(arg, float | int))
        kind = info.name.removesuffix("_like"), draw.shape, numbers, measures.is_float(draw.dtype)
        self._counts[kind] += 1
        # Rounded so that every dtype holds it exactly, and kept below 1 for a uniform draw.
        first = self._first.setdefault((kind, self._counts[kind]), draw.clone() if self._exact else _coarse(draw))
        if not torch.equal(first.to(draw), draw):
            self._replaced.append((draw.clone(), first))
            self.changed = True
            draw.copy_(first)


def _coarse(draw: Tensor) -> Tensor:
    if not draw.is_floating_point():
        return draw.clone()
    bits = draw.float().contiguous().view(torch.int32)
    return (bits & -0x10000).view(torch.float32).bfloat16()
