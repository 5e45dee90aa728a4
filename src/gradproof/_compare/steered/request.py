"""What the user asked for, and the search of the forward on some inputs."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from gradproof._compare.exact import padding
from gradproof._compare.roles import Both
from gradproof._compare.steered import forward
from gradproof._compare.steered.forward import Searched
from gradproof._compare.steered.selection import Selection
from gradproof._compare.steered.sides import Sides
from gradproof._sources.source import Inputs, Source


class Request(NamedTuple):
    """`signature` is the function whose parameters name the inputs."""

    sources: Both[Source]
    inputs: Inputs
    signature: Any
    selection: Selection
    backward: bool
    loss: Callable[[Any], Any] | None
    seed: int

    def traced(self, inputs: Inputs, exact: bool = False) -> Sides:
        """Run both models, and keep every value."""
        return Sides(self.sources, self.sources.map(lambda source: source.trace(inputs, exact)), inputs, exact)

    def search(self, sides: Sides, formulas_agree: bool = False) -> Searched:
        """Two right models may differ at padded positions, short of NaN, if that is gone where the mask marks none."""
        first = forward.search(sides, self.selection, formulas_agree)
        if not first.builder.findings or not all(map(math.isfinite, first.errors.values())):
            return first
        positions = padding.real_positions(self.signature, *sides.inputs)
        if positions is None:
            return first
        masked = forward.search(replace(sides, real_positions=positions), self.selection, formulas_agree)
        if masked.builder.findings:
            return masked
        unpadded = self.traced(padding.removed(self.signature, *sides.inputs), sides.exact)
        if forward.search(unpadded, self.selection, formulas_agree).builder.findings:
            return first
        masked.builder.note("The values were compared only at the positions that the mask does not mark as padding.")
        return masked
