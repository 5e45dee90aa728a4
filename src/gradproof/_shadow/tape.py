"""The record of one run: every operator, on numbered buffers, with the autograd graph beside it.

These words are used throughout the package:

    tape      The entries of one forward and backward, in order. Each is an `Op`, a `Load` or a `Mark`.
    shadow    The tape, replayed in float64.
    buffer    One storage. All views of it share the buffer, so views and in-place writes need no handling of their own.
    ref       One tensor: a buffer, with the shape, strides and offset by which the tensor reads it. It has no values.
    mark      An entry that computes nothing. It names a ref at one moment, so that a replay can look at it there.
    native    Of the real run, in the user's own dtype, as opposed to the shadow.
    live      Depending on a tensor whose gradient is checked. All else is a constant to the derivative.
    stock     Shipped with torch. A node that is not stock is *custom*, and such an operator is *foreign*.
    opaque    Computed where the tape cannot see, as by a foreign operator, in NumPy or through a raw pointer.
              The shadow cannot follow a change through an opaque node, so its kernel is checked by calling it again.
    steering  A mask or a count that decided a shape or a Python branch. A replay is bound to the real run's decision.
    cut       A place where live values are used but no gradient flows back, as after `detach()`.

For `y = x[1:] * 2`, the tape has a buffer for each of `x` and `y`, and one `Op`, which reads a ref into the first at
offset 1. It holds no activations, only what it cannot compute again: the memory that was there before the run, random
draws, and what opaque code wrote.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._run.frames import Line
from gradproof._run.scratch import Kept
from gradproof._run.sites import Stack


# The classes that link to one another have no generated repr: it would spell out the graph once for each path through
# it, and pytest prints every argument of a traceback.
@dataclass(slots=True, eq=False, repr=False)
class Buffer:
    """One storage, read as one real dtype.

    Attributes:
        size: Its number of elements.
        device: Where the shadow holds it, which need not be where the model does.
        key: Names the storage across recordings, when it is older than the run.
        initial: Its contents before the run, if it had any. For a large model this is the weight's own memory.
        whole: It holds a tensor that has no plain storage, such as a sparse one.
        live: Its contents depend on a tensor whose gradient is checked.
        written: It changed in place at some time.
    """

    dtype: torch.dtype
    size: int
    device: torch.device
    key: Hashable = None
    initial: Tensor | None = None
    whole: bool = False
    live: bool = False
    written: bool = False

    @property
    def is_constant(self) -> bool:
        """Whether it holds the same plain values throughout the run, as a weight does."""
        return self.initial is not None and not self.written and not self.whole


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor, as a view of a buffer. `conj` and `neg` are torch's flags for a lazily conjugated or negated view."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...] = ()
    offset: int = 0
    conj: bool = False
    neg: bool = False

    def view(self, data: Tensor) -> Tensor:
        """This tensor within `data`, which holds the buffer at any precision."""
        if self.buffer.whole:
            return data
        if self.dtype.is_complex:
            pairs = data[: len(data) // 2 * 2].view(-1, 2)
            data = torch.view_as_complex(pairs)
        result = data.as_strided(self.shape, self.stride, self.offset)
        if self.conj:
            result = result.conj()
        return _torch.negated_view(result) if self.neg else result

    def add_into(self, data: Tensor, values: Tensor, amount: float = 1.0) -> None:
        """Add `amount` times `values` to this tensor within `data`; elements that share an address add up there."""
        values = measures.dense(values).to(data.device)
        if self.overlaps():
            self._add_by_address(data, values, amount)
            return
        for target, part in measures.pieces(self.view(data), values):
            target.add_(part, alpha=amount)

    def _add_by_address(self, data: Tensor, values: Tensor, amount: float) -> None:
        """Torch refuses to add in place to a view that overlaps itself, so index the buffer instead."""
        if self.conj:
            values = values.conj()
        if self.neg:
            values = -values
        width = 2 if self.dtype.is_complex else 1  # real numbers in each element
        addresses = torch.arange(len(data) // width, device=data.device)
        index = addresses.as_strided(self.shape, self.stride, self.offset).reshape(-1)
        rows = measures.real(values).reshape(-1, width).to(data.dtype)
        data[: len(addresses) * width].view(-1, width).index_add_(0, index, rows, alpha=amount)

    def overlaps(self) -> bool:
        """Whether two elements may share an address."""
        reach = 0  # the furthest address that the dimensions with smaller strides get to
        for stride, size in sorted(zip(self.stride, self.shape, strict=False)):
            if size > 1 and stride <= reach:
                return True
            reach += stride * (size - 1)
        return False


class Place(NamedTuple):
    """Where in the user's model and code something happened."""

    stack: Stack
    line: Line | None

    @property
    def site(self) -> str:
        """The innermost call site."""
        return self.stack[-1]


@dataclass(eq=False, repr=False)
class Recall:
    """Enough to call a kernel again: its arguments as they were, with the original `requires_grad` flags.

    `autocast` is the type of device and the dtype, if the call was made under autocast.
    """

    function: Callable[..., Any]
    args: Any
    kwargs: Any
    autocast: tuple[str, torch.dtype] | None


@dataclass(eq=False, repr=False)
class Node:
    """A node of the autograd graph, or a leaf.

    Attributes:
        custom: Its backward was not written by torch.
        op: The stock operator that made it.
        opaque: Why the shadow cannot see through it, if it cannot, in words for the user.
        random: It is opaque because one of torch's random operators ran on live values.
        recall: How to call its forward again.
        defined_at: The `def` line of its backward, if the user wrote that in Python.
        inputs: The edge that each of its gradients goes to.
        outputs: The mark of each output's value, by output number.
        grad_outputs: The mark of each gradient that came into its backward, by output number.
        grad_inputs: The mark of each gradient that its backward returned, by its index in `inputs`.
        forward: The tape positions of a custom node's forward.
        backward: The tape positions of its backward.
        arguments: The floating-point arguments of a custom forward, with their real values.
        steering: Masks and counts that decided a shape or a Python branch in it. A replay cannot follow them.
        literal_eps: The precision of the coarsest constant that it made from Python numbers.
    """

    name: str
    place: Place
    custom: bool = False
    leaf: bool = False
    op: "Op | None" = None
    opaque: str | None = None
    recall: Recall | None = None
    defined_at: Line | None = None
    inputs: "list[Edge | None]" = field(default_factory=list)
    outputs: "dict[int, Mark]" = field(default_factory=dict)
    grad_outputs: "dict[int, Mark]" = field(default_factory=dict)
    grad_inputs: "dict[int, Mark]" = field(default_factory=dict)
    forward: range = range(0)
    backward: range = range(0)
    arguments: "list[Mark]" = field(default_factory=list)
    steering: "list[Mark]" = field(default_factory=list)
    literal_eps: float = 0.0
    random: bool = False

    @property
    def gradients(self) -> "list[Mark]":
        """Those that it got, and those that it returned."""
        return [*self.grad_outputs.values(), *self.grad_inputs.values()]

    def make_opaque(self, reason: str, *, random: bool = False) -> None:
        """Say that the shadow cannot see through it. The first reason is the one that is kept."""
        if not self.opaque:
            self.opaque = reason
            self.random = random


class Edge(NamedTuple):
    """One output of a node."""

    node: Node
    number: int

    @property
    def value(self) -> "Mark | None":
        """Where its value is on the tape."""
        return self.node.outputs.get(self.number)


@dataclass(slots=True, eq=False, repr=False)
class Op:
    """One stock operator. Its tensor arguments are `Ref`s, which `reads` lists in order.

    Attributes:
        writes: The arguments that it changed in place.
        outs: For each tensor that it returned, the new buffer, or None for a view of an argument.
        live: For each of `reads`, whether it depended on a checked tensor at the time.
        node: The node in whose custom forward, or in whose backward, it ran.
        position: Its index among the tape's entries.
    """

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[Ref]
    writes: list[Ref]
    outs: list[Ref | None]
    live: tuple[bool, ...]
    place: Place
    node: Node | None
    position: int = -1

    @property
    def results(self) -> list[Ref]:
        """Everything that it made or changed."""
        return [ref for ref in self.outs if ref is not None] + self.writes


@dataclass(slots=True, eq=False, repr=False)
class Load:
    """Values that the tape cannot compute: a random draw, or what opaque code wrote."""

    ref: Ref
    data: Tensor
    place: Place
    node: Node | None
    random: bool = False
    position: int = -1


@dataclass(slots=True, eq=False, repr=False)
class Mark:
    """A tensor at one moment, which a replay may want to look at; `kept` is what the real run had there.

    For the gradient of a call's output, `norm` is its real norm, still on its device.
    """

    ref: Ref
    kept: Kept | None = None
    position: int = -1
    norm: Tensor | None = None

    @property
    def native(self) -> Tensor | None:
        """The real run's values, if they were kept."""
        return None if self.kept is None else self.kept.tensor()


Entry = Op | Load | Mark


@dataclass(eq=False, repr=False)
class StopGradient:
    """A line at which values leave the autograd graph and are used all the same.

    Attributes:
        how: What the user wrote, which is "detach", ".data", "no_grad" or "nn.Parameter()", or else one of these:
            "captured": a custom forward reads a live tensor that is not its argument;
            "saved": a backward reads what its forward computed, as a constant;
            "non-differentiable": a result of a custom forward that has no gradient is used further on;
            "create_graph": the forward takes a gradient without `create_graph=True`, and uses it;
            "alias": a tensor that is older than the run shares its memory with a checked one;
            "option": an option of an operator, such as `padding_idx`, alters its gradient;
            "unknown": none of these.
        documented: The feature of torch that does this on purpose, if one does.
        passes: The part of a change, or of a gradient, that still gets through, where that is not nothing.
        reads: Which argument of which operator reads the cut values.
    """

    how: str
    place: Place
    documented: str | None = None
    passes: Callable[[Tensor], Tensor] | None = None
    reads: list[tuple[Op, int]] = field(default_factory=list)


class Rounds:
    """Tells the later rounds of a loop, by how often one line has run one operator."""

    _EARLY_ROUNDS = 6

    def __init__(self) -> None:
        self._counts: Counter[object] = Counter()

    def is_late(self, op: Op) -> bool:
        """Count this call, and say whether its line has run this operator more than a few times."""
        self._counts[op.func, op.place.line] += 1
        return self._counts[op.func, op.place.line] > self._EARLY_ROUNDS


class Escape(NamedTuple):
    """Values that went to Python or NumPy, or came from code outside the dispatcher, outside any custom node."""

    how: str
    place: Place
    mark: Mark


@dataclass(eq=False, repr=False)
class Tape:
    """One run.

    Attributes:
        forward_end: The entries before this position are the forward.
        backward_end: From here on there are only the marks of the leaves' gradients.
        nodes: The graph, in the order of the forward.
        cuts: Each place where live values left the graph and were then read.
        escapes: Live values that went to Python or NumPy outside any custom node.
        hidden_writes: Floating-point values that opaque code wrote outside any custom node.
        samples: The parameters of random draws, where they depend on a checked tensor and get no gradient.
        new_parameters: The nodes that send a gradient to a parameter which the run itself made.
        literals: Floating-point constants made from Python or NumPy values, when calls are recorded.
        exits: Floating-point values that went to Python or NumPy, likewise.
        steering: Masks and counts that decided a shape or a Python branch, likewise.
        recomputed: The arguments of custom forwards that checkpointing ran again, with their real values.
        spoiled: For each position that produced NaN or infinity, its reads that had some already.
        softened: An additive mask that hides a whole row is gentler on the tape, which is so another function.
        widened: A half-precision product was computed in float32, so a real run may round it the other way.
        reentrant: A reentrant checkpoint ran as plain code.
        compiled: A compiled function ran as plain code. Only looked for when products may be widened.
    """

    entries: list[Entry] = field(default_factory=list)
    forward_end: int = 0
    backward_end: int = 0
    nodes: list[Node] = field(default_factory=list)
    cuts: list[StopGradient] = field(default_factory=list)
    escapes: list[Escape] = field(default_factory=list)
    hidden_writes: list[Load] = field(default_factory=list)
    samples: list[Escape] = field(default_factory=list)
    new_parameters: list[Node] = field(default_factory=list)
    literals: list[Mark] = field(default_factory=list)
    exits: list[Mark] = field(default_factory=list)
    steering: list[Mark] = field(default_factory=list)
    recomputed: list[Mark] = field(default_factory=list)
    spoiled: dict[int, list[Ref]] = field(default_factory=dict)
    softened: bool = False
    widened: bool = False
    reentrant: bool = False
    compiled: bool = False

    def ops(self, span: Iterable[int] | None = None) -> list[Op]:
        """The operators at the given positions, or all of them."""
        entries = self.entries if span is None else (self.entries[position] for position in span)
        return [entry for entry in entries if isinstance(entry, Op)]

    @property
    def computes_everything(self) -> bool:
        """Whether nothing is opaque, and no reentrant checkpoint was inlined."""
        has_opaque_values = any(isinstance(entry, Load) and not entry.random for entry in self.entries)
        return not (self.reentrant or has_opaque_values or any(node.opaque for node in self.nodes))

    @property
    def is_complete(self) -> bool:
        """Whether a real run would only repeat these operators."""
        return self.computes_everything and not self.compiled

    def sources(self, buffers: Iterable[Buffer], position: int) -> set[Buffer]:
        """Every buffer whose contents reach `buffers` by `position`."""
        found = set(buffers)
        for op in reversed(self.ops(range(position))):
            if any(ref.buffer in found for ref in op.results):
                found.update(ref.buffer for ref in op.reads)
        return found


def results_of(entry: Op | Load) -> list[Ref]:
    """Everything that an entry made or changed."""
    return entry.results if isinstance(entry, Op) else [entry.ref]


def refs(entry: Entry) -> list[Ref]:
    """Every tensor that an entry touches."""
    return entry.reads + entry.results if isinstance(entry, Op) else [entry.ref]
