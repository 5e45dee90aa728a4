"""The inputs of a sweep.

A `Case` names one input by its dtype, sizes, options and layout, so a related input is a `replace` away. An
`InputSpace` turns a case into the `OpArguments` of a call.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradproof._conformance.layouts import CONTIGUOUS
from gradproof._numerics import measures
from gradproof._run import tree, user_code
from gradproof._sources.arrays import device_of

GRAD_OUTPUT = "grad_output"
"""The name of the cotangents, in messages and as the `target` of a layout."""


@dataclass(eq=False)
class OpArguments:
    """The arguments of one call. A tensor that is passed twice counts once, under its first name."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @functools.cached_property
    def named_tensors(self) -> tuple[tuple[str, Tensor], ...]:
        """Each tensor with its name, such as "args[0]"."""
        found: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in tree.tensors(self.args, "args") + tree.tensors(self.kwargs, "kwargs"):
            found.setdefault(id(tensor), (name, tensor))
        return tuple(found.values())

    @functools.cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """The tensors alone."""
        return tuple(tensor for _, tensor in self.named_tensors)

    @property
    def names(self) -> list[str]:
        """The names of the tensors."""
        return [name for name, _ in self.named_tensors]

    @property
    def requires_grad(self) -> bool:
        """Whether any tensor requires a gradient."""
        return any(tensor.requires_grad for tensor in self.tensors)

    @functools.cached_property
    def device(self) -> str:
        """Where the call's work is done."""
        return device_of(self.tensors)

    def given_to(self, function: Callable[..., Any], who: str) -> Any:
        """Call a function. Its errors become a `SubjectError` that starts with `who`."""
        return user_code.forward(function, self.args, self.kwargs, who)

    def replaced(self, tensors: Sequence[Tensor]) -> "OpArguments":
        """The same call with other tensors, given in the order of `self.tensors`."""
        new_for = {id(old): new for old, new in zip(self.tensors, tensors, strict=True)}
        return OpArguments(*tree.replace((self.args, self.kwargs), lambda tensor: new_for[id(tensor)]))

    def copied(self) -> "OpArguments":
        """The same call on copies that require no gradient."""
        return self.replaced([tensor.detach().clone() for tensor in self.tensors])

    def fresh_leaves(self) -> list[Tensor]:
        """Copies of the tensors outside any graph, which require a gradient where the originals do."""
        return [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in self.tensors]

    def __str__(self) -> str:
        parts = [_brief(value) for value in self.args]
        parts += [f"{key}={_brief(value)}" for key, value in self.kwargs.items()]
        return f"({', '.join(parts)})"


@dataclass(frozen=True)
class Case:
    """One input. It holds only numbers and names, so that it can be written down before a kernel crashes.

    An *axis* is one of the sizes that can be varied. It may stand for dimensions of several tensors.

    Attributes:
        space: The number of its `InputSpace`, which is that of the sample it was made from.
        sizes: The size of each axis.
        choices: For each option, the number of its value.
        starts: For each axis, where in the sample its values begin.
        target: The name of the one tensor that has the layout; None for all.
        special: The number of the special value that it holds.
        draw: Picks one of many sets of values.
        second_call: The kernel is first called on other values in the same memory.
    """

    space: int
    dtype: str
    device: str
    sizes: tuple[int, ...]
    choices: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    layout: str = CONTIGUOUS
    target: str | None = None
    special: int | None = None
    draw: int = 0
    second_call: bool = False

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Case":
        """The case whose fields went through JSON, which turns tuples into lists."""
        tuples: dict[str, Any] = {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
        return Case(**(fields | tuples))

    @property
    def torch_dtype(self) -> torch.dtype:
        """The dtype that `dtype` names."""
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    def layout_of(self, name: str) -> str:
        """The layout of the tensor with this name."""
        return self.layout if self.target in (None, name) else CONTIGUOUS

    def with_size(self, axis: int, size: int) -> "Case":
        """With the size of one axis changed."""
        return replace(self, sizes=_with_item(self.sizes, axis, size))

    def halved(self, axis: int) -> "Case":
        """With the size of one axis halved, rounding up."""
        return self.with_size(axis, (self.sizes[axis] + 1) // 2)

    def with_choice(self, option: int, choice: int) -> "Case":
        """With one option changed."""
        return replace(self, choices=_with_item(self.choices, option, choice))

    def shifted(self, axis: int, by: int) -> "Case":
        """With the values of one axis taken from further on in the sample."""
        return replace(self, starts=_with_item(self.starts, axis, self.starts[axis] + by))

    def redrawn(self, by: int = 1) -> "Case":
        """With other values."""
        return replace(self, draw=self.draw + by)


@dataclass(kw_only=True)
class InputSpace(ABC):
    """All the inputs that can be made from one sample, or from one spec's function.

    Attributes:
        number: Its place among the spaces of the sweep.
        sizes: The name and the usual size of each axis.
        named_dtypes: The dtypes that the user chose, the sample's own first.
        options: The values of each option, the usual one first.
        specials: Values such as 0 and infinity that cases may hold.
        constants: The arguments that are not tensors and are the same in all cases, by name.
        backward_optional: Nobody has said that the kernel has a backward.
        float64_safe: The reference means the same in float64, as the catalogue's do on its own inputs.
    """

    number: int
    seed: int
    sizes: dict[str, int]
    named_dtypes: tuple[torch.dtype, ...] = ()
    options: dict[str, list[Any]] = field(default_factory=dict)
    specials: tuple[float, ...] = ()
    constants: dict[str, Any] = field(default_factory=dict)
    backward_optional: bool = False
    float64_safe: bool = False

    @abstractmethod
    def build(self, case: Case) -> OpArguments | None:
        """The case's values, before any layout. None if it lies outside the operator's domain."""

    @abstractmethod
    def cost(self, sizes: Sequence[int]) -> float:
        """Roughly how many elements a case of these sizes works on."""

    def is_sample(self, case: Case) -> bool:
        """Whether the case has the very values that the user gave."""
        return False

    def keeps_strides(self, case: Case) -> bool:
        """Whether the tensors that `build` gives for the case are laid out as the user made them."""
        return True

    @property
    def usual_sizes(self) -> tuple[int, ...]:
        """The usual size of each axis."""
        return tuple(self.sizes.values())

    def usual_case(self, dtype: torch.dtype, device: str) -> Case:
        """The case with the usual sizes and the first value of each option."""
        return Case(
            space=self.number,
            dtype=measures.dtype_name(dtype),
            device=device,
            sizes=self.usual_sizes,
            choices=(0,) * len(self.options),
            starts=(0,) * len(self.sizes),
        )

    def sizes_and_options(self, case: Case) -> dict[str, Any]:
        """The case's value of each size and option, by name."""
        named: dict[str, Any] = dict(zip(self.sizes, case.sizes, strict=True))
        for (name, values), choice in zip(self.options.items(), case.choices, strict=True):
            named[name] = values[choice]
        return named

    def special_value(self, case: Case) -> float | None:
        """The special value that the case holds, if any."""
        return None if case.special is None else self.specials[case.special]

    def facts(self, case: Case) -> dict[str, Any]:
        """The case by name, as `known_failures` sees it."""
        return {
            **self.constants,
            **self.sizes_and_options(case),
            "dtype": case.torch_dtype,
            "device": case.device,
            "layout": case.layout,
            "special": self.special_value(case),
        }


def eps_of(dtype_name: str) -> float:
    """The precision of a case's dtype; 0 for integers."""
    dtype = getattr(torch, dtype_name)
    return measures.eps(dtype) if measures.is_float(dtype) else 0.0


def derived_seed(*numbers: int | tuple[int, ...]) -> int:
    """A seed for torch that depends on all the numbers. Unlike that of a string, their hash is the same in each run."""
    return hash(numbers) % 2**63


def _with_item(values: tuple[int, ...], index: int, value: int) -> tuple[int, ...]:
    return (*values[:index], value, *values[index + 1 :])


def _brief(value: Any) -> str:
    """An argument in a few characters, such as "float32[4, 8]"."""
    if isinstance(value, Tensor):
        return f"{measures.dtype_name(value.dtype)}{list(value.shape)}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_brief(item)}" for key, item in value.items()) + "}"
    if not tree.tensors(value):
        return f"{value!r:.60}"
    if type(value) in (tuple, list):
        return f"[{', '.join(map(_brief, value))}]"
    return type(value).__name__
