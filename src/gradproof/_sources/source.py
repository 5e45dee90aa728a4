"""A `Source`: a model in any format, as something that gives a `Graph` and can be fed other values midway."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from gradproof._report import GradproofError
from gradproof._run import tree
from gradproof._run.graph import Graph, Node

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
"""The `args` and `kwargs` of a call, with torch tensors."""

Tensors = Mapping[str, Tensor]


class Axis(NamedTuple):
    """A size that a model leaves open.

    Attributes:
        places: The inputs that have it, each by its name in `named_tensors` and with the dim.
        least: With `most`, the range that the model declares.
    """

    name: str
    places: tuple[tuple[str, int], ...]
    least: int = 1
    most: int | None = None


class CannotRunError(GradproofError):
    """A model refuses its inputs. `node` is where, if that is known."""

    def __init__(self, message: str, reason: str, node: Node | None = None) -> None:
        super().__init__(message)
        self.reason, self.node = reason, node


class NoExactRunError(Exception):
    """Some operator of a model has no float64 form."""


class Source(ABC):
    """One model. With `exact`, a method computes in float64.

    Attributes:
        notes: What the user should know of how it was run.
        noun: What messages call it.
        advice_for_training: The way out, if it was left in train mode.
        backward_eps: The precision of the coarsest step of its last exact backward, where one could not be widened.
        has_exact: It can run in float64.
        has_backward: It can give gradients.
        has_own_layouts: It may keep a tensor of the same shape in another order of dims, such as channels last.
        names_modules_by_weights: Its nodes have no names of use to its user, but its weights have their modules' paths.
    """

    noun: ClassVar[str]
    advice_for_training: ClassVar[str] = "Call .eval() on the model, and export it again."
    has_exact: ClassVar[bool] = False
    has_backward: ClassVar[bool] = False
    has_own_layouts: ClassVar[bool] = False
    names_modules_by_weights: ClassVar[bool] = False

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.backward_eps = 0.0

    @abstractmethod
    def trace(self, inputs: Inputs, exact: bool = False) -> Graph:
        """Run it, and keep every value."""

    @abstractmethod
    def steer(self, inputs: Inputs, fed: Tensors, wanted: Collection[str], exact: bool = False) -> dict[str, Tensor]:
        """Run it so that whatever reads a value or a weight in `fed` gets that one. It has been traced on `inputs`.

        Returns the `wanted` values as they were computed, before they were replaced.
        """

    @abstractmethod
    def outputs(self, inputs: Inputs) -> dict[str, Tensor]:
        """Run it as its users do, with nothing exposed. The names are those of `Graph.outputs`."""

    def result(self, inputs: Inputs) -> Any:
        """What a `loss=` gets: the outputs in the model's own structure, where it has one."""
        found = list(self.outputs(inputs).values())
        return found[0] if len(found) == 1 else tuple(found)

    def gradients(
        self, inputs: Inputs, cotangents: Tensors, wanted: Collection[str], exact: bool = False
    ) -> dict[str, Tensor]:
        """The gradients of the `wanted` values and weights, from those of some outputs. Empty with no backward."""
        return {}

    def dynamic_axes(self, inputs: Inputs) -> list[Axis]:
        """The sizes that it claims to work for, beyond those of `inputs`."""
        return []

    def optimised(self) -> "Source | None":
        """The graph that really runs, if a runtime rewrites it."""
        return None

    def runtime_eps(self) -> float:
        """The precision of a runtime that computes more coarsely than the graph says."""
        return 0.0


def named_tensors(inputs: Inputs) -> dict[str, Tensor]:
    """The tensors of a call, under names such as `args[0]`."""
    return dict([*tree.tensors(inputs[0], "args"), *tree.tensors(inputs[1], "kwargs")])


def require(package: str, extra: str, needed_by: str) -> Any:
    """Import an optional package, or say which extra has it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise GradproofError(
            f"{needed_by} needs {package}. Install it with: pip install 'gradproof[{extra}]'"
        ) from error
