"""One recorded step in memory. The fields are those of `step.json`, so a change here is a change of the format."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._run import sketch
from gradproof._run.nested import Nested

DTYPES = {measures.dtype_name(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}

NO_DATA = "joined from sketches"
"""The digest of a tensor of which only the norm is known."""

PRIVATE = {"stored": False}


@dataclass
class Place:
    """Where a rank's tensor lies within a DTensor of `shape`.

    Attributes:
        term: If the ranks hold terms of a sum, the number of this one from 1.
        divisor: What that sum is divided by.
    """

    shape: list[int]
    start: list[int]
    term: int = 0
    divisor: int = 1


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


class Holder(NamedTuple):
    """The ranks that hold one part of a joined tensor."""

    ranks: list[int]
    start: list[int]
    value: "Value"


@dataclass(eq=False)
class Value:
    """A tensor whose data stay on disk until they are needed.

    Attributes:
        digest: Of the tensor's bits.
        norm: Of its cleaned values.
        bad: How many elements are NaN or +inf.
        check: The digest of its sketch, when that is all that was kept.
        place: For a shard of a DTensor, or a tensor that came out of one.
        cuts: The ways in which the ranks may have split it, the likeliest first: for the model-parallel ranks and the
            data-parallel ones, the dim counted from 1, or 0 for none. Its sketch has a part for each.
        read: Gives the packed values, or else the sketch.
        holders: For a tensor that was joined from ranks, its parts.
        copies: If ranks that should hold the same values do not, each version of it, this one too.
        unreduced: It is the sum of plain tensors that the model-parallel ranks hold.
    """

    dtype: str
    shape: list[int]
    digest: str
    norm: float
    bad: int = 0
    shard: int = 0
    check: str | None = None
    place: Place | None = None
    cuts: list[list[int]] = field(default_factory=list)
    read: Callable[[], Tensor] = field(default=lambda: torch.empty(0), metadata=PRIVATE)
    holders: list[Holder] = field(default_factory=list, metadata=PRIVATE)
    copies: "list[Value]" = field(default_factory=list, metadata=PRIVATE)
    unreduced: bool = field(default=False, metadata=PRIVATE)

    @classmethod
    def of(cls, load: Callable[[], Tensor]) -> "Value":
        """Describe a tensor that `load` can give again."""
        tensor = load()
        values = sketch.packed(tensor)
        digest, norm, bad, _ = sketch.summarise(values, sketched=False)
        name = measures.dtype_name(tensor.dtype)
        return cls(name, list(tensor.shape), digest, norm, bad, read=lambda: sketch.packed(load()).cpu())

    @property
    def whole(self) -> bool:
        """Whether all its elements were kept."""
        return self.check is None

    @property
    def count(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def full_shape(self) -> list[int]:
        """The shape of the DTensor that it is a part of, or else its own."""
        return self.place.shape if self.place else self.shape

    @property
    def rms(self) -> float:
        """The root mean square."""
        return self.norm / math.sqrt(max(self.count, 1))

    @property
    def is_float(self) -> bool:
        """Whether it can carry a gradient."""
        return measures.is_float(DTYPES[self.dtype])

    @property
    def eps(self) -> float:
        """The precision of its dtype; 0 for integers."""
        return measures.eps(DTYPES[self.dtype]) if self.is_float else 0.0

    def tensor(self) -> Tensor:
        """The elements of a whole value, in memory of their own."""
        values = self.read().clone()
        return torch.view_as_complex(values) if DTYPES[self.dtype].is_complex else values


@dataclass(eq=False)
class Port:
    """A tensor at the boundary of a call.

    Attributes:
        tracked: It required a gradient.
        gradient: For an output, all that came back to it. For an input, what this call sent back.
        mixed: The gradient is not that alone, as when the call hands an input on or uses its own output.
    """

    value: Value
    tracked: bool = False
    gradient: Value | None = None
    mixed: bool = False


@dataclass(eq=False)
class Call(Nested):
    """One call site. The flags are about its own code, outside its recorded children.

    Attributes:
        given: The layout of its arguments.
        returned: The layout of its result.
        mode: "hidden" within the forward of an autograd Function, where no graph is built.
        draws: The digest of the random generators at its start, if it drew from them.
        kinks: Its derivative has steps, like ReLU's.
        jumps: Its result has steps, like that of a top-k.
        custom: It has a backward that torch did not write.
        overwrites: That backward wrote into its incoming gradient.
    """

    site: str
    inputs: dict[str, Port] = field(default_factory=dict)
    outputs: dict[str, Port] = field(default_factory=dict)
    children: "list[Call]" = field(default_factory=list)
    given: Any = None
    returned: Any = None
    mode: Literal["grad", "no_grad", "hidden"] = "grad"
    autocast: str | None = None
    draws: str | None = None
    compiled: bool = False
    kinks: bool = False
    jumps: bool = False
    custom: bool = False
    overwrites: bool = False

    @property
    def path(self) -> str:
        """The module's path, without the number of the call."""
        return self.site.partition("#")[0]


@dataclass(eq=False)
class MicroBatch:
    """One call of the model, or the calls of its parts up to a backward.

    Attributes:
        batch: The tensors that the first call got, and `given` their layout.
        training: Gradients were enabled.
        random: The state of each device's generator at the start.
        updated: How many of the step's optimizer groups had begun to change their weights.
        train_mode: The module of the first call was in train mode.
        failed: The forward raised.
    """

    batch: dict[str, Port] = field(default_factory=dict)
    given: Any = None
    calls: list[Call] = field(default_factory=list)
    training: bool = True
    random: dict[str, Value] = field(default_factory=dict)
    updated: int = 0
    train_mode: bool = False
    failed: bool = False

    def walk(self) -> Iterator[Call]:
        """Every call, in order."""
        return (inner for call in self.calls for inner in call.walk())


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer, under all its names.

    Attributes:
        value: At the step's first call, and `after` at its end.
        gradient: As the last backward left it, times the step's `scale`.
        applied: As the optimizer got it, times `applied_scale`.
        group: Its place in the step's `groups`.
        stale: It still had a gradient when the step's first backward began.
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

    @property
    def name(self) -> str:
        """Its first name."""
        return self.names[0] if self.names else ""

    @property
    def owners(self) -> list[str]:
        """The paths of the modules that hold it."""
        return [name.rpartition(".")[0] for name in self.names]


@dataclass
class Described:
    """A module or an optimizer's group: its class, its plain settings, and where its code is."""

    type: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    source: str | None = None


@dataclass(eq=False)
class Step:
    """Everything about one step.

    Attributes:
        aliases: The first path of each module that has several, by its other paths.
        scale: The gradient scaler's factor.
        skips: The steps up to this one that the scaler skipped.
        interrupted: An exception ended it.
        blind_spots: What the recorder could not see in its torch release. Such a step cannot be judged.
        rank: For one rank's part of a step, and for a step joined from them that of the first.
        seen: The ranks that a joined step was made from.
        settings: For a joined step, each distinct list of `groups` with the ranks that have it.
        ordered: The calls are in the order of execution, which a foreign dump may not tell.
        complete: It has each call's inputs and the weights, which a foreign dump has not.
        verify: Reads whatever has not been read, and raises if it is damaged.
    """

    number: int
    micro_batches: list[MicroBatch] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    modules: dict[str, Described] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    groups: list[Described] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)
    scale: float = 1.0
    skips: list[int] = field(default_factory=list)
    interrupted: bool = False
    notes: list[str] = field(default_factory=list)
    rank: Rank | None = None
    blind_spots: list[str] = field(default_factory=list)
    seen: list[int] = field(default_factory=list, metadata=PRIVATE)
    settings: list[tuple[list[Described], list[int]]] = field(default_factory=list, metadata=PRIVATE)
    ordered: bool = field(default=True, metadata=PRIVATE)
    complete: bool = field(default=True, metadata=PRIVATE)
    verify: Callable[[], None] = field(default=lambda: None, metadata=PRIVATE)

    @property
    def skipped(self) -> bool:
        """Whether the scaler skipped this step."""
        return self.number in self.skips

    def module(self, path: str) -> Described:
        """What is known of a module."""
        return self.modules.get(path) or Described()
