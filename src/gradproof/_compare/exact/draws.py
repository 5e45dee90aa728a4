"""Gives every model the reference's random draws, whatever its dtype, layout or other use of the generator."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._torch import Schema

_BFLOAT16_BITS = -0x10000
"""A mask for the bits of a float32 that bfloat16 keeps."""


class Draws:
    """Listens to the first recording, and repeats its draws in each later one.

    Draws are matched by their operator, shape and arguments, and then in order. They are cut short so that every
    dtype holds them, unless they must stay `exact`.

    Attributes:
        changed: A draw of the last recording was replaced, so an unrecorded run will differ from it.
    """

    def __init__(self, exact: bool = False) -> None:
        self._exact = exact
        self._first: dict[Hashable, Tensor] = {}
        self._kinds: dict[Hashable, Hashable] = {}  # of the draws at each site, in the first recording that has them
        self.restart()

    def restart(self) -> None:
        """A recording begins."""
        self._counts: Counter[Hashable] = Counter()
        self._replaced: list[tuple[Tensor, Tensor]] = []
        self.changed = False

    def __call__(self, info: Schema, args: Any, results: list[Tensor], site: str | None) -> None:
        """A random operator has run, at a site of the forward or else in the backward."""
        if len(results) != 1 or not _is_from_nothing(info, args):
            return
        if site is not None:
            self._share(info, args, results[0], site)
        else:
            self._repeat(results[0])

    def _share(self, info: Schema, args: Any, draw: Tensor, site: str) -> None:
        numbers = tuple(arg for arg in args if isinstance(arg, float | int))
        form = info.name.removesuffix("_like"), draw.shape, measures.is_float(draw.dtype)
        kind = form, numbers
        self._counts[site, form] += 1
        earlier = self._kinds.setdefault((site, form, self._counts[site, form]), kind)
        if earlier != kind:  # as for another rate of dropout. The later sites must still get their own draws.
            self._counts[earlier] += 1
            return
        self._counts[kind] += 1
        first = self._first.setdefault((kind, self._counts[kind]), draw.clone() if self._exact else _truncated(draw))
        if not torch.equal(first.to(draw), draw):
            self._replaced.append((draw.clone(), first))
            self.changed = True
            draw.copy_(first)

    def _repeat(self, draw: Tensor) -> None:
        """Checkpointing draws the same again in the backward, and must get the same replacement."""
        for own, replacement in self._replaced:
            if own.shape == draw.shape and torch.equal(own, draw):
                draw.copy_(replacement)
                return


def _is_from_nothing(info: Schema, args: Any) -> bool:
    """Whether a draw is independent of the model's values. `rand_like` and `uniform_` use only their tensor's shape."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    return not tensors or (len(tensors) == 1 and info.name.endswith(("_", "_like")))


def _truncated(draw: Tensor) -> Tensor:
    """Towards zero, so that a uniform draw stays below 1."""
    if not draw.is_floating_point():
        return draw.clone()
    bits = draw.float().contiguous().view(torch.int32)
    return (bits & _BFLOAT16_BITS).view(torch.float32).bfloat16()
