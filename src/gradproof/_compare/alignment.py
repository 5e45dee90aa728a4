"""Which calls, tensors and weights of two runs answer to one another. `matching` makes an `Alignment`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from gradproof._compare.roles import Both, Role, for_both
from gradproof._numerics.tolerances.comparison import ALIKE_WEIGHTS
from gradproof._run.distance import rough_distance
from gradproof._run.model import Call, Description, MicroBatch, Port, Run, Weight
from gradproof._run.nested import Nested
from gradproof._run.values import Value


@dataclass(frozen=True, eq=False, repr=False)
class TensorPair:
    """One tensor at the boundary of a call, on both sides. `name` is the candidate's."""

    name: str
    reference: Port
    candidate: Port

    @property
    def ports(self) -> Both[Port]:
        """Its two sides."""
        return Both(self.reference, self.candidate)

    @property
    def values(self) -> Both[Value]:
        """Their values."""
        return Both(self.reference.value, self.candidate.value)

    @property
    def mixed(self) -> bool:
        """Whether the gradient on either side holds more than this tensor's own."""
        return self.reference.mixed or self.candidate.mixed


@dataclass(eq=False, repr=False)
class CallPair(Nested):
    """Two calls that do the same job. What runs in them outside their paired `children` is their *own code*.

    Attributes:
        outside: It stands for the code around the model, which a trace does not record.
        by_name: A name led to it, and not its weights or its place.
        misshapen: Calls inside it that would be a pair, but return other shapes.
        uneven: Some of those differ only in their number of rows, as experts do when tokens are routed otherwise.
    """

    reference: Call
    candidate: Call
    parent: "CallPair | None"
    inputs: list[TensorPair]
    outputs: list[TensorPair]
    children: "list[CallPair]" = field(default_factory=list)
    outside: bool = False
    by_name: bool = True
    misshapen: list[Both[Call]] = field(default_factory=list)
    uneven: bool = False

    @classmethod
    def of(cls, calls: Both[Call], parent: "CallPair | None" = None) -> "CallPair":
        """Two calls with their tensors paired, and no children yet."""
        inputs = pair_tensors(calls.reference.inputs, calls.candidate.inputs)
        return cls(*calls, parent, inputs, pair_tensors(calls.reference.outputs, calls.candidate.outputs))

    @property
    def site(self) -> str:
        """The candidate's name for it."""
        return self.candidate.site

    @property
    def label(self) -> str | None:
        """Its site, or None for the code around the model."""
        return None if self.outside else self.site

    @property
    def visible_children(self) -> "list[CallPair]":
        """The children that built a graph. Under reentrant checkpointing they build theirs only in the backward."""
        return [child for child in self.children if all(call.grad_mode != "hidden" for call in child.calls)]

    @property
    def hides_children(self) -> bool:
        """Whether some child is not visible."""
        return len(self.visible_children) < len(self.children)

    @property
    def calls(self) -> Both[Call]:
        """Its two sides."""
        return Both(self.reference, self.candidate)

    @property
    def tensors(self) -> list[TensorPair]:
        """Its inputs, then its outputs."""
        return self.inputs + self.outputs

    @property
    def top(self) -> "CallPair":
        """The outermost pair around it."""
        return self if self.parent is None else self.parent.top

    def ancestors(self) -> Iterator["CallPair"]:
        """The pairs around it, the nearest first."""
        return iter(()) if self.parent is None else self.parent.lineage()

    def descendants(self) -> Iterator["CallPair"]:
        """The pairs within it, in the order in which they begin."""
        return (inner for child in self.children for inner in child.walk())

    @functools.cached_property
    def own(self) -> Both[list[Call]]:
        """The calls that make up its own code: itself first, then those inside it that have no counterpart."""
        paired = {call for child in self.children for call in child.calls}
        return self.calls.map(lambda call: list(_outside_of(paired, call)))

    def own_code(self, test: Callable[[Call], object]) -> Both[bool]:
        """For each side, whether some call of its own code passes a test."""
        return self.own.map(lambda calls: any(map(test, calls)))


def _outside_of(paired: set[Call], call: Call) -> Iterator[Call]:
    yield call
    for child in call.children:
        if child not in paired:
            yield from _outside_of(paired, child)


def pair_tensors(reference: Mapping[str, Port], candidate: Mapping[str, Port]) -> list[TensorPair]:
    """Tensors of one name and form, and then those that only share a form, the nearest first."""
    found = {
        name: name
        for name, port in candidate.items()
        if name in reference and reference[name].value.form == port.value.form
    }
    options = [
        (name, key)
        for name in candidate
        if name not in found
        for key in reference
        if key not in found and reference[key].value.form == candidate[name].value.form
    ]
    if len(options) > 1:
        options.sort(key=lambda option: rough_distance(candidate[option[0]].value, reference[option[1]].value))
    for name, key in options:
        if name not in found and key not in found.values():
            found[name] = key
    return [TensorPair(name, reference[found[name]], port) for name, port in candidate.items() if name in found]


class Layout(Enum):
    """How the candidate stores a weight, relative to the reference. `RESHAPED` adds or drops dims of size 1."""

    SAME = auto()
    TRANSPOSED = auto()
    RESHAPED = auto()

    def undo(self, tensor: Tensor, shape: list[int]) -> Tensor:
        """A tensor that is laid out as the candidate's weight, in the reference's layout and `shape`."""
        if self is Layout.TRANSPOSED:
            return tensor.mT
        return tensor.reshape(shape) if self is Layout.RESHAPED else tensor

    def undone(self, value: Value, shape: list[int]) -> Value:
        """The same for a value."""
        return value if self is Layout.SAME else value.rearranged(shape, lambda tensor: self.undo(tensor, shape))


def possible_layouts(reference: list[int], candidate: list[int]) -> list[Layout]:
    """The layouts that two shapes allow. A square matrix has two."""
    found = []
    if candidate == reference:
        found.append(Layout.SAME)
    if len(candidate) > 1 and [*candidate[:-2], candidate[-1], candidate[-2]] == reference:
        found.append(Layout.TRANSPOSED)
    if candidate != reference and [n for n in candidate if n != 1] == [n for n in reference if n != 1]:
        found.append(Layout.RESHAPED)
    return found


def nearest_layout(reference: Value, candidate: Value) -> tuple[Layout, float] | None:
    """The first layout in which two weights are alike, with their rough distance in it."""
    if reference.form[1:] != candidate.form[1:]:
        return None
    for layout in possible_layouts(reference.shape, candidate.shape):
        laid_out = layout.undone(candidate, reference.shape)
        if laid_out.has_data and (apart := rough_distance(reference, laid_out)) <= ALIKE_WEIGHTS:
            return layout, apart
    return None


@dataclass(frozen=True, eq=False, repr=False)
class WeightPair:
    """Two weights in the same role, whose values may yet differ.

    Attributes:
        by_name: A name led to it, and they have one shape.
        regrouped: Each side stands for several weights, whose names it has, as when projections are fused.
        homes: The pairs whose own code holds the candidate's weight, in order.
    """

    reference: Weight
    candidate: Weight
    by_name: bool = False
    homes: tuple[CallPair, ...] = ()
    regrouped: bool = False

    @property
    def name(self) -> str:
        """The candidate's name for it."""
        return self.candidate.name

    @property
    def weights(self) -> Both[Weight]:
        """Its two sides."""
        return Both(self.reference, self.candidate)

    @property
    def values(self) -> Both[Value]:
        """Their values at the start of the step."""
        return Both(self.reference.value, self.candidate.value)

    @property
    def applied_scales(self) -> tuple[float, float]:
        """The factors that are still in the gradients which the optimizers got."""
        return self.reference.applied_scale, self.candidate.applied_scale

    @property
    def home(self) -> CallPair | None:
        """The first of its homes."""
        return self.homes[0] if self.homes else None


class SiteWeights(NamedTuple):
    """The weights of one pair's own code. `spare` are those without a counterpart in that same pair."""

    pairs: list[WeightPair]
    spare: Both[list[Weight]]


@dataclass(frozen=True, eq=False, repr=False)
class Alignment:
    """Two runs, paired.

    Attributes:
        tops: The outermost pair of each micro-batch.
        weights: Every pair of weights, in the order in which the candidate first uses them.
    """

    runs: Both[Run]
    tops: list[CallPair]
    weights: list[WeightPair]
    site_weights: dict[CallPair, SiteWeights]

    def walk(self) -> Iterator[CallPair]:
        """Every pair of calls, in order."""
        return (pair for top in self.tops for pair in top.walk())

    def modules(self, pair: CallPair) -> Both[Description]:
        """What is known of a pair's modules. Nothing is of the code around the model."""
        return for_both(lambda role: Description() if pair.outside else self.runs[role].module(pair.calls[role].path))

    def same_class(self, pair: CallPair) -> bool:
        """Whether a pair's modules are of classes of one name."""
        reference, candidate = self.modules(pair)
        return reference.type == candidate.type

    def micro_batch(self, pair: CallPair, role: Role) -> MicroBatch | None:
        """The micro-batch of one run that a pair lies in, unless that was joined from several."""
        calls = pair.top.calls[role].children if pair.top.outside else [pair.top.calls[role]]
        return self._micro_batches.get(calls[0]) if calls else None

    @functools.cached_property
    def _micro_batches(self) -> dict[Call, MicroBatch]:
        return {call: batch for run in self.runs for batch in run.micro_batches for call in batch.calls}
