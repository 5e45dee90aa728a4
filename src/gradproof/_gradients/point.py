"""What finite differences work with: the variables that they move, a direction, and the point that they start from."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from gradproof._numerics import measures
from gradproof._numerics.folding import Summary
from gradproof._run.scratch import ShelvedDict
from gradproof._shadow.replay import Holds, Pattern, Watch, values_of
from gradproof._shadow.tape import Mark, Node, StopGradient

_Measured = TypeVar("_Measured")


@dataclass(eq=False)
class Variable:
    """A tensor that finite differences move: a leaf, or an output of a node that was cut out."""

    name: str
    node: Node
    value: Mark
    gradient: Mark | None


class Move(NamedTuple):
    """One variable's part of a direction: `factor * pattern`, kept apart so that the pattern can stay in float32."""

    source: Pattern
    factor: float

    @property
    def pattern(self) -> Tensor:
        """That of a large tensor is made anew each time."""
        return values_of(self.source)


Direction = dict[Variable, Move]


@dataclass(eq=False)
class BasePoint:
    """The shadow's forward and backward at the user's inputs, or at a small `offset` from them.

    Attributes:
        holds: What was read through each cut here.
        run_again: Repeats that forward and backward with some listeners.
        folds: The gradients are too many to keep, so only the fold of each large one is.
        tensors: The values and gradients of the terms, and the values of the variables that are no leaves.
        gradients: What the backward delivered to each variable that got anything.
        sizes: The root mean square of each variable.
        norms: The norm of each variable's gradient.
        products: The norm of each variable times its gradient, which is the scale of its rounding errors.
        magnitude: The same for all the terms together.
        busy: Nodes that got a gradient other than zero.
        strayed: Nodes in which the shadow would take another branch than the real run took.
        of_custom_nodes: The gradients into and out of those, once a fault has been located.
        opinions: The second opinions that were formed here, by the cuts that each holds.
    """

    offset: Direction
    holds: Holds
    run_again: Callable[[Watch], None]
    folds: bool
    tensors: dict[Mark, Tensor] = field(default_factory=dict)
    gradients: dict[Variable, Summary] = field(default_factory=dict)
    sizes: dict[Variable, float] = field(default_factory=dict)
    norms: dict[Variable, float] = field(default_factory=dict)
    products: dict[Variable, float] = field(default_factory=dict)
    magnitude: float = 0.0
    busy: set[Node] = field(default_factory=set)
    strayed: set[Node] = field(default_factory=set)
    of_custom_nodes: ShelvedDict[Mark] = field(default_factory=ShelvedDict)
    opinions: dict[frozenset[StopGradient], Any] = field(default_factory=dict)
    _last_fetched: dict[Variable, Tensor] = field(default_factory=dict)

    def value(self, variable: Variable) -> Tensor:
        """A variable's value, without the offset if it is a leaf."""
        ref = variable.value.ref
        if variable.node.leaf and ref.buffer.initial is not None:
            return ref.view(ref.buffer.initial)
        return self.tensors[variable.value]

    def gradient(self, variable: Variable) -> Tensor | None:
        """Every element of a variable's gradient. For a folded one that takes another pass."""
        summary = self.gradients.get(variable)
        if summary is None or not summary.is_folded:
            return None if summary is None else summary.values
        if variable not in self._last_fetched:
            self._last_fetched.clear()
            self._last_fetched.update(self._in_a_pass([variable], lambda _, gradient: gradient.clone()))
        return self._last_fetched[variable]

    def of_gradients(
        self, variables: Iterable[Variable], measure: Callable[[Variable, Tensor], _Measured]
    ) -> dict[Variable, _Measured]:
        """Some measure of each whole gradient that there is. All the folded ones share one pass."""
        present = [variable for variable in variables if variable in self.gradients]
        folded = [variable for variable in present if self.gradients[variable].is_folded]
        found = self._in_a_pass(folded, measure) if len(folded) > 1 else {}
        for variable in present:
            if variable not in found and (gradient := self.gradient(variable)) is not None:
                found[variable] = measure(variable, gradient)
        return found

    def _in_a_pass(
        self, variables: list[Variable], measure: Callable[[Variable, Tensor], _Measured]
    ) -> dict[Variable, _Measured]:
        found: dict[Variable, _Measured] = {}

        def take(variable: Variable, gradient: Tensor) -> None:
            found[variable] = measure(variable, measures.dense(gradient))

        watch: Watch = defaultdict(list)
        for variable in variables:
            assert variable.gradient is not None
            watch[variable.gradient].append(partial(take, variable))
        self.run_again(watch)
        return found
