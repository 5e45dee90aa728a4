"""What a search hands to the diagnosis: a tensor that a site's own code made, and that differs beyond rounding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gradproof._compare.alignment import Alignment, CallPair, WeightPair
from gradproof._compare.discrepancy import Cause, Describable, Discrepancy, TensorName
from gradproof._compare.roles import Both
from gradproof._numerics.tolerances import EXACT
from gradproof._run.model import Description, Weight
from gradproof._run.rank_errors import RanksAtFault
from gradproof._run.values import Value


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    """One wrong tensor, with all that may explain it. Both `compare` and `diff` fill in every field that they can.

    Attributes:
        pair: The site whose own code made the tensor. `pair.own` has what is known of that code.
        effect: How the tensor differs. Its words finish the sentence "The tensor ...".
        error: By how much, relative to its size.
        rounding: The relative error that rounding could have explained. A pattern fits if it leaves less than this.
        values: The tensor on both sides, as it was judged: exact from the shadow, or as a trace holds it, which may
            be a sketch or have a scaler's factor. None if a side has no gradient, or if too many tensors were wrong.
        precision: The coarsest dtype that the site is meant to compute in.
        changed_weights: Those of the site's own weights that differ.
        spare_weights: Those that have no counterpart.
        regrouped: The spare weights hold the same numbers, as when three projections are fused into one.
        names: The weights whose gradients show it.
        source: The line that the search suspects.
    """

    alignment: Alignment
    pair: CallPair
    tensor: TensorName
    effect: Describable
    error: float
    rounding: float = EXACT
    values: Both[Value] | None = None
    precision: torch.dtype = torch.float32
    changed_weights: Sequence[WeightPair] = ()
    spare_weights: Both[Sequence[Weight]] = field(default_factory=lambda: Both((), ()))
    regrouped: bool = False
    names: tuple[str, ...] = ()
    source: str | None = None
    ranks: RanksAtFault | None = None
    evidence: Mapping[str, Any] = field(default_factory=dict)

    @property
    def modules(self) -> Both[Description]:
        """The class and the settings of the site's module on each side."""
        return self.alignment.modules(self.pair)

    @property
    def symptom(self) -> "Symptom":
        """The tensor and how it differs."""
        return Symptom(self.tensor, self.effect)

    @property
    def facts(self) -> dict[str, Any]:
        """The evidence of its finding."""
        return {"tensor": self.tensor.label, **self.evidence}

    def blame(self, cause: Cause, source: str | None = None, hints: Sequence[Describable] = ()) -> Discrepancy:
        """This mismatch with its cause. `source` is the line at fault, if the cause knows better than the search."""
        return Discrepancy(
            cause=cause,
            phase="backward" if self.tensor.gradient else "forward",
            pair=self.pair,
            names=self.names,
            source=source or self.source,
            hints=tuple(hints),
            error=self.error,
            ranks=self.ranks,
            evidence=self.facts,
        )


@dataclass(frozen=True)
class Symptom:
    """In a message it reads as a clause, such as "its output differs by 3%"."""

    tensor: TensorName
    effect: Describable

    def __str__(self) -> str:
        return f"{self.tensor} {self.effect.describe()}"
