"""A `Run`: what a model did in one step, as a tree of calls with their tensors, gradients and weights.

A live model, a trace and another tool's dump all become a `Run`, so one matcher and one diagnosis serve them all.
`_traces/store/schema.py` says how a `Run` is written to disk.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import torch

from gradproof._run.nested import Nested
from gradproof._run.values import Value

MOST_SKIPS = 1000
"""A run keeps only this many of the latest steps that its scaler skipped, so nothing is known of those before."""

GradMode = Literal["grad", "no_grad", "hidden"]
"""Whether a call built a graph. It is "hidden" within the forward of an autograd Function, such as a checkpoint."""


@dataclass(eq=False, repr=False)
class Port:
    """A tensor at the boundary of a call: one of its inputs or outputs.

    Attributes:
        gradient: For an output, all that came back to it. For an input, what this call sent back.
        mixed: The gradient holds more than that, as when the call hands an input on or uses its own output.
    """

    value: Value
    requires_grad: bool = False
    gradient: Value | None = None
    mixed: bool = False

    @property
    def gets_gradient(self) -> bool:
        """Whether the backward brought it anything."""
        return self.gradient is not None and self.gradient.norm > 0


class CodeLine(NamedTuple):
    """Something that a call's code does, such as "detach", and the user's line that does it, where known."""

    what: str
    source: str | None


@dataclass(eq=False, repr=False)
class Call(Nested):
    """One call of a module. `site` is the module's path, with `#1` for its second call.

    The attributes from `draws_random` on are about its *own code*, which is what runs outside its `children`.

    Attributes:
        input_layout: The nesting of its arguments, as `layout.flatten` gives it. `output_layout` is the result's.
        rng_digest: Of the random generators at its start, if it or a child drew from them.
        has_kinks: Its derivative has steps, like ReLU's.
        has_jumps: Its result has steps, like that of a top-k.
        custom_backward: It has a backward that torch did not write.
        overwrites_gradient: That backward wrote into its incoming gradient.
        coarsest_dtype: The coarsest floating-point dtype that it was seen to compute in, and `coarsest_source` where.
        stop_gradients: Where it takes values out of the graph. Only a tape shows these; else None.
        dead_ends: How many operands in its graph take no gradient. Each `detach` leaves one, so where a
            trace is compared these stand in. None if they were not counted.
    """

    site: str
    inputs: Mapping[str, Port] = field(default_factory=dict)
    outputs: Mapping[str, Port] = field(default_factory=dict)
    children: list[Self] = field(default_factory=list)
    input_layout: Any = None
    output_layout: Any = None
    grad_mode: GradMode = "grad"
    autocast: torch.dtype | None = None
    compiled: bool = False
    rng_digest: str | None = None
    draws_random: bool = False
    has_kinks: bool = False
    has_jumps: bool = False
    custom_backward: bool = False
    overwrites_gradient: bool = False
    coarsest_dtype: torch.dtype | None = None
    coarsest_source: str | None = None
    stop_gradients: list[CodeLine] | None = None
    dead_ends: int | None = None

    @property
    def path(self) -> str:
        """The module's path, without the number of the call."""
        return self.site.partition("#")[0]

    @property
    def ports(self) -> list[Port]:
        """Its inputs, then its outputs."""
        return [*self.inputs.values(), *self.outputs.values()]

    @property
    def was_inspected(self) -> bool:
        """Whether its own code was looked into, so that what is not listed, such as a cast, did not happen."""
        return self.stop_gradients is not None or self.dead_ends is not None

    @property
    def got_gradient(self) -> bool:
        """Whether a gradient was recorded for one of its outputs."""
        return any(port.gradient for port in self.outputs.values())


def common_keys(mappings: Sequence[Mapping[str, object]]) -> list[str]:
    """The names that every rank or micro-batch has, in the order of the first."""
    return [key for key in mappings[0] if all(key in each for each in mappings)]


def merged_call(
    calls: Sequence[Call], inputs: Mapping[str, Port], outputs: Mapping[str, Port], children: list[Call]
) -> Call:
    """One call that stands for the same call on several ranks or micro-batches."""
    return replace(
        calls[0],
        inputs=inputs,
        outputs=outputs,
        children=children,
        has_kinks=any(call.has_kinks for call in calls),
        has_jumps=any(call.has_jumps for call in calls),
        custom_backward=any(call.custom_backward for call in calls),
        overwrites_gradient=any(call.overwrites_gradient for call in calls),
    )


@dataclass(eq=False, repr=False)
class MicroBatch:
    """One call of the model, or the calls of its parts up to a backward.

    Attributes:
        inputs: The tensors that the first call got, and `input_layout` their nesting.
        rng_states: The state of each device's generator at the start.
        groups_updated: How many of the step's optimizer groups had begun to change their weights.
        train_mode: The module of the first call was in train mode.
        failed: The forward raised.
    """

    inputs: Mapping[str, Port] = field(default_factory=dict)
    input_layout: Any = None
    calls: list[Call] = field(default_factory=list)
    grad_enabled: bool = True
    rng_states: dict[str, Value] = field(default_factory=dict)
    groups_updated: int = 0
    train_mode: bool = False
    failed: bool = False

    def walk(self) -> Iterator[Call]:
        """Every call, in order."""
        return (inner for call in self.calls for inner in call.walk())


@dataclass(eq=False, repr=False)
class Weight:
    """A parameter or a buffer, under all its names.

    Attributes:
        value: At the step's first call, and `after` at its end.
        gradient: As the last backward left it, times the run's `scale`.
        applied: The gradient as the optimizer got it, so after clipping, times `applied_scale`.
        group: Its place in the run's `groups`.
        stale: It still had a gradient when the step's first backward began.
        optimizer_state: For a few weights of each group, the size of each part of their state before the update.
    """

    names: list[str]
    value: Value
    buffer: bool = False
    trainable: bool = False
    after: Value | None = None
    gradient: Value | None = None
    applied: Value | None = None
    applied_scale: float = 1.0
    group: int | None = None
    stale: bool = False
    optimizer_state: dict[str, float] | None = None

    @property
    def name(self) -> str:
        """Its first name."""
        return self.names[0] if self.names else ""

    @property
    def owners(self) -> list[str]:
        """The paths of the modules that hold it."""
        return [name.rpartition(".")[0] for name in self.names]

    @property
    def gets_gradient(self) -> bool:
        """Whether the backward reached it."""
        return self.gradient is not None

    @property
    def final(self) -> Value:
        """Its value at the end of the step."""
        return self.after or self.value

    @property
    def changed(self) -> bool:
        """Whether the step changed it."""
        return self.final.digest != self.value.digest


class Backward(NamedTuple):
    """A line that runs `backward`, which `accumulates`, or else `autograd.grad`. `site` is the call that it is in."""

    accumulates: bool
    creates_graph: bool
    site: str | None = None
    source: str | None = None


@dataclass
class Description:
    """A module or an optimizer's group: its class, its plain settings, and where its code is."""

    type: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    source: str | None = None


@dataclass
class Rank:
    """One process of a distributed run, on a grid of data-parallel groups by model-parallel shards.

    Attributes:
        job: The launcher's id of the run, if it has one.
        guessed: The model has no wrapper and no DTensor, so the ranks are only presumed to be data-parallel.
    """

    data: int = 0
    data_size: int = 1
    model: int = 0
    model_size: int = 1
    job: str = ""
    guessed: bool = False


@dataclass(eq=False, repr=False)
class Run:
    """Everything about one step of one model.

    Attributes:
        modules: By path, those that were called.
        aliases: The first path of each module that has several, by its other paths.
        groups: The optimizers' groups of parameters.
        scale: The gradient scaler's factor.
        skips: The steps up to this one that the scaler skipped.
        interrupted: An exception ended it.
        unrecorded: The weights that could not be stored.
        blind_spots: What the recorder could not see in its torch release. Such a run cannot be judged.
        first_step: The number of the step at which the run was resumed, or 0.
        backwards: The distinct lines that ran a backward.
        excluded_sites: The call sites that `include=` or `exclude=` left out, and `excluded_weights` the weights.
        rank: For one rank's part of a step, and for a run joined from them that of the first.
        ranks_seen: The ranks that a joined run was made from.
        groups_by_rank: For a joined run, each distinct list of `groups` with the ranks that have it.
        partly_joined: Some of the ranks' tensors could not be joined, and were left out.
        ordered: The calls are in the order of execution, which another tool's dump may not tell.
        complete: It has each call's inputs and the weights, which such a dump has not.
        verify: Reads whatever has not been read, and raises if it is damaged.
    """

    step: int = 0
    micro_batches: list[MicroBatch] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    modules: dict[str, Description] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    groups: list[Description] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)
    scale: float = 1.0
    skips: list[int] = field(default_factory=list)
    interrupted: bool = False
    notes: list[str] = field(default_factory=list)
    unrecorded: list[str] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    first_step: int = 0
    backwards: list[Backward] = field(default_factory=list)
    excluded_sites: list[str] = field(default_factory=list)
    excluded_weights: list[str] = field(default_factory=list)
    rank: Rank | None = None
    ranks_seen: list[int] = field(default_factory=list)
    groups_by_rank: list[tuple[list[Description], list[int]]] = field(default_factory=list)
    partly_joined: bool = False
    ordered: bool = True
    complete: bool = True
    verify: Callable[[], None] = field(default=lambda: None)

    @property
    def skipped(self) -> bool:
        """Whether the scaler skipped this step."""
        return self.step in self.skips

    @property
    def has_gradients(self) -> bool:
        """Whether a gradient was recorded for any weight."""
        return any(weight.gets_gradient for weight in self.weights)

    @property
    def ran(self) -> bool:
        """Whether the model did anything. Of one inside a compiled function only the gradients and updates show."""
        called = any(not batch.failed for batch in self.micro_batches)
        return called or self.has_gradients or any(weight.changed for weight in self.weights)

    @property
    def switches_mode(self) -> bool:
        """Whether the model was called both in train mode and in eval mode."""
        return len({batch.train_mode for batch in self.micro_batches}) > 1

    @functools.cached_property
    def first_modes(self) -> dict[str, bool]:
        """By path, whether the model was in train mode when that module was first called."""
        return {call.path: batch.train_mode for batch in reversed(self.micro_batches) for call in batch.walk()}

    def module(self, path: str) -> Description:
        """What is known of a module."""
        return self.modules.get(path) or Description()

    def training_batches(self) -> list[MicroBatch]:
        """The micro-batches that train, without validation passes. If none does, all of them."""
        finished = [batch for batch in self.micro_batches if not batch.failed] or self.micro_batches
        with_graph = [batch for batch in finished if batch.grad_enabled]
        # A validation pass may lack `no_grad`, but then it is in eval mode and no backward reaches it.
        trained = [b for b in with_graph if b.train_mode or any(call.got_gradient for call in b.walk())]
        return trained or with_graph or finished
