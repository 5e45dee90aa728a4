"""What the stages of one gradient check have established, when they found no fault."""

from dataclasses import dataclass

from torch import nn

from gradproof._gradients.waivers import Waivers
from gradproof._run.subject import Results
from gradproof._shadow.recording import Leaf, Recording
from gradproof._shadow.tape import Node


@dataclass(frozen=True)
class CheckedRun:
    """One recording that held.

    Attributes:
        real: The run that had no recorder and no hook.
        resolution: That of the whole gradient.
        coarser: The leaves and nodes that were judged less finely than that, with their own resolution.
        with_gradient: The leaves whose gradient is not all zeros.
        idle_nodes: The nodes that got only zeros, so that any backward would have seemed right.
    """

    recording: Recording
    real: Results
    waivers: Waivers
    resolution: float
    coarser: dict[Node, float]
    with_gradient: list[Leaf]
    idle_nodes: list[Node]

    @property
    def coarsest(self) -> float:
        """The resolution of its coarsest part."""
        return max([self.resolution, *self.coarser.values()])

    @property
    def weights(self) -> list[Leaf]:
        """The leaves that are parameters."""
        return [leaf for leaf in self.recording.leaves if isinstance(leaf.tensor, nn.Parameter)]

    @property
    def with_zero_gradient(self) -> list[Leaf]:
        """The leaves that the backward reaches, but only with zeros."""
        nonzero = set(self.with_gradient)
        reached = [leaf for leaf in self.recording.leaves if leaf.gradient is not None and leaf.tensor.numel()]
        return [leaf for leaf in reached if leaf not in nonzero]
