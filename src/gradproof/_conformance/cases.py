"""One input of a sweep, as a point that can be moved along each axis, and the space that such points lie in."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._run import tree, user_code
from gradproof._sources.arrays import device_of

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
PLAIN = "contiguous"
SEEDS = "grad_output"


@dataclass(eq=False)
class Inputs:
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def given_to(self, function: Callable[..., Any], what: str) -> Any:
        """Call a function. Its errors become a `SubjectError` that starts with `what`."""
        return user_code.forward(function, self.args, self.kwargs, what)

    def copied(self) -> "Inputs":
        """The same call on copies that require no gradient."""
        return self.replaced([tensor.detach().clone() for _, tensor in self.tensors()])

    def tensors(self) -> list[tuple[str, Tensor]]:
        """Each tensor once, under its first name."""
        return list(self._tensors)

    @functools.cached_property
    def _tensors(self) -> list[tuple[str, Tensor]]:
        found: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in tree.tensors(self.args, "args") + tree.tensors(self.kwargs, "kwargs"):
            found.setdefault(id(tensor), (name, tensor))
        return list(found.values())

    @functools.cached_property
    def device(self) -> str:
        """Where its work is done."""
        return device_of(tensor for _, tensor in self._tensors)

    def replaced(self, tensors: Sequence[Tensor]) -> "Inputs":
        """The same call with other tensors, given in the order of `tensors`."""
        new = {id(old): tensor for (_, old), tensor in zip(self.tensors(), tensors, strict=True)}
        return Inputs(*tree.replace((self.args, self.kwargs), lambda tensor: new[id(tensor)]))

    def __str__(self) -> str:
        parts = [*map(_brief, self.args), *(f"{key}={_brief(value)}" for key, value in self.kwargs.items())]
        return f"({', '.join(parts)})"


@dataclass(frozen=True)
class Case:
    """One input. It holds only numbers and names, so that it can be written down before a kernel crashes.

    Attributes:
        space: The number of its space: of the sample that it was made from.
        choices: For each option, the number of its value.
        starts: For each size, where in the sample its values begin.
        target: The one tensor that has the layout; None for all.
        special: The number of the special value that it holds.
        draw: Picks one of many sets of values.
        again: The kernel is first called on other values in the same memory.
    """

    space: int
    dtype: str
    device: str
    sizes: tuple[int, ...]
    choices: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    layout: str = PLAIN
    target: str | None = None
    special: int | None = None
    draw: int = 0
    again: bool = False

    def sized(self, axis: int, size: int) -> "Case":
        """With one size changed."""
        return replace(self, sizes=_with(self.sizes, axis, size))

    def choosing(self, option: int, choice: int) -> "Case":
        """With one option changed."""
        return replace(self, choices=_with(self.choices, option, choice))

    def moved(self, axis: int, by: int) -> "Case":
        """With the values of one axis taken from further on."""
        return replace(self, starts=_with(self.starts, axis, self.starts[axis] + by))


@dataclass(kw_only=True)
class Space(ABC):
    """All the inputs that a sweep may try.

    Attributes:
        sizes: The name and the usual value of each size.
        fixed: Arguments that are the same in all of its cases, by name.
        given: The dtypes that the user chose, the sample's own first.
        lenient: A kernel may have no backward.
        plain: The reference means the same in float64, as the catalogue's do on its own inputs.
    """

    number: int
    seed: int
    sizes: dict[str, int]
    given: tuple[torch.dtype, ...] = ()
    options: dict[str, list[Any]] = field(default_factory=dict)
    specials: tuple[float, ...] = ()
    fixed: dict[str, Any] = field(default_factory=dict)
    lenient: bool = False
    plain: bool = False

    @abstractmethod
    def build(self, case: Case) -> Inputs | None:
        """The case's values, before any layout. None if it lies outside the operator's domain."""

    @abstractmethod
    def cost(self, sizes: Sequence[int]) -> float:
        """Roughly how many elements a case of these sizes works on."""

    def is_sample(self, case: Case) -> bool:
        """Whether the case has the very values that the user gave."""
        return False

    def home(self, dtype: torch.dtype, device: str) -> Case:
        """The case with the usual sizes and the first value of each option."""
        sizes = tuple(self.sizes.values())
        return Case(self.number, measures.dtype_name(dtype), device, sizes, (0,) * len(self.options), (0,) * len(sizes))

    def chosen(self, case: Case) -> dict[str, Any]:
        """The value of each option."""
        return {name: values[i] for (name, values), i in zip(self.options.items(), case.choices, strict=True)}

    def facts(self, case: Case) -> dict[str, Any]:
        """The case by name, as `known_failures` sees it."""
        return {
            **self.fixed,
            **dict(zip(self.sizes, case.sizes, strict=True)),
            **self.chosen(case),
            "dtype": getattr(torch, case.dtype),
            "device": case.device,
            "layout": case.layout,
            "special": None if case.special is None else self.specials[case.special],
        }


def eps_of(name: str) -> float:
    """The precision of a case's dtype; 0 for integers."""
    dtype = getattr(torch, name)
    return measures.eps(dtype) if measures.is_float(dtype) else 0.0


def _with(values: tuple[int, ...], index: int, value: int) -> tuple[int, ...]:
    return (*values[:index], value, *values[index + 1 :])


def _brief(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{measures.dtype_name(value.dtype)}{list(value.shape)}"
    if type(value) in (tuple, list) and tree.tensors(value):
        return f"[{', '.join(map(_brief, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_brief(item)}" for key, item in value.items()) + "}"
    return type(value).__name__ if tree.tensors(value) else f"{value!r:.60}"
