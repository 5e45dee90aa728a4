"""What a training loop does, as the laws hear of it."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradproof import _torch
from gradproof._run import tree
from gradproof._run.frames import Line
from gradproof._run.model import GradMode
from gradproof._watch.flow import Flow, Op
from gradproof._watch.graph import Graph, Leaf
from gradproof._watch.registry import Site, Stepper, Weight
from gradproof._watch.samples import Reading, Sample

Position = tuple[Any, ...]
"""Where the user's code was, as `frames.position` gives it."""

_ARGUMENT_DEPTH = 4


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors among a call's arguments or results. An argument may lead to the whole program, so it stops early."""
    if isinstance(value, Tensor):
        return [value]
    return [part for _, part in tree.walk(value, depth=_ARGUMENT_DEPTH) if isinstance(part, Tensor)]


def rng_states(device: torch.device) -> dict[str, Tensor]:
    """Those of the CPU's generator and of a device's. They live in the CPU's memory, so there is no wait."""
    on_device = _torch.rng_state(device)
    return {"cpu": torch.get_rng_state()} | ({} if on_device is None else {device.type: on_device})


@dataclass(eq=False)
class Forward:
    """A call of a module with weights, from outside any other.

    Attributes:
        inputs: The tensors among its arguments.
        rng_states: That of each type of device, before the call.
        digest: Of the inputs. Known in a look, and for the first call of a step that builds a graph.
        nodes: The numbers of the autograd nodes that it made.
        position: Known in a look, and for a call without gradients.
    """

    module: nn.Module
    site: Site
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    training: bool
    grad: GradMode
    autocast: dict[str, torch.dtype]
    rng_states: dict[str, Tensor]
    line: Line | None
    position: Position | None = None
    digest: Reading | None = None
    nodes: range = range(0)

    @functools.cached_property
    def batch(self) -> float | None:
        """The value of `digest`. It waits for the device, so it is only for looks."""
        return None if self.digest is None else float(self.digest)

    @property
    def builds_graph(self) -> bool:
        """Whether a backward can reach it."""
        return self.grad != "no_grad"


@dataclass(eq=False)
class Backward:
    """A backward that leaves gradients in `.grad`. The attributes from `graph` on are known in a look.

    Attributes:
        value: The loss before any scaling, if that is one number and can be read without a wait or in a look.
        scaler: The gradient scaler that has scaled the loss.
        forwards: The last few calls that built a graph in this step.
        leaves: The weights in the graph.
        has_other_leaves: It also gives a gradient to something that is no weight, such as an input.
        root: The loss in the `flow` of a deep look.
        delivered: The weights whose gradient it changed, once it has run.
    """

    value: float | None
    scaler: torch.amp.GradScaler | None
    forwards: list[Forward]
    line: Line | None
    graph: Graph | None = None
    position: Position | None = None
    leaves: dict[Weight, Leaf] = field(default_factory=dict)
    has_other_leaves: bool = False
    flow: Flow | None = None
    root: Op | None = None
    delivered: set[Weight] = field(default_factory=set)

    @property
    def is_non_finite(self) -> bool:
        """Whether the loss is known to be NaN or infinite."""
        return self.value is not None and not math.isfinite(self.value)


class Clip(NamedTuple):
    """A call of `clip_grad_norm_` or `clip_grad_value_`, in a look."""

    weights: list[Weight]
    limit: float
    line: Line | None


@dataclass(eq=False)
class Move:
    """One weight in one update: samples of its gradient and its values, and the norm of the whole gradient."""

    weight: Weight
    group: int
    gradient: Sample | None
    gradient_norm: float
    before: Sample | None
    after: Sample | None = None

    @property
    def is_sparse(self) -> bool:
        """Whether the gradient is. Its sample is then of other elements than those of the weight."""
        gradient = self.weight.tensor.grad
        return gradient is not None and gradient.layout != torch.strided

    @property
    def has_gradient(self) -> bool:
        """Whether `.grad` was there at all."""
        return self.gradient is not None or self.gradient_norm != 0


@dataclass(eq=False)
class Update:
    """A step of one optimizer.

    Attributes:
        rates: That of each group. None where a group has none, or where reading it would wait for the device.
        moves: In a look, each weight that the optimizer holds.
        scaler: The gradient scaler that made the step.
        skipped: That scaler found NaN or infinity, so nothing moves.
    """

    optimizer: Optimizer
    stepper: Stepper
    line: Line | None
    rates: list[float | None]
    moves: list[Move]
    scaler: torch.amp.GradScaler | None = None
    skipped: bool = False
