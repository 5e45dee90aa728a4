"""The tensors among a model's arguments, by name, so that rows can be picked and values exchanged."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._report import GradproofError
from gradproof._run import tree

_STRUCTURAL_NAME = re.compile(r"mask|position_ids|positions|type_ids|segment_ids|labels|lengths|offsets")


class NamedInputs:
    """Arguments whose tensors can be exchanged by name.

    Attributes:
        args: The positional arguments, with their tensors detached.
        kwargs: The keyword arguments, likewise.
        tensors: All tensors in them, by names such as `args[0]`.
        rows: The size of dim 0 of the first.
        parameter_names: The model's own name for each position in `args`, where its signature tells.
        structural: The names of those that arrange the content, as masks and positions do, and keep their values.
    """

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Detaching makes a new object at each place, so one tensor that is given twice is two inputs.
        self.args, self.kwargs = tree.replace((args, kwargs), Tensor.detach)
        self.tensors = dict(tree.tensors(self.args, "args") + tree.tensors(self.kwargs, "kwargs"))
        self._name_by_id = {id(tensor): name for name, tensor in self.tensors.items()}
        self.rows = next((len(tensor) for tensor in self.tensors.values() if tensor.ndim), 0)
        if not self.rows:
            raise GradproofError("There is no row to explain. Pass tensors with one row or more along dim 0.")
        self.parameter_names = _positional_parameters(model)
        self.structural = set(filter(self._is_structural, self.tensors))

    def as_keyword(self, name: str) -> str:
        """The name that an input would have if it were passed by keyword: `kwargs['input_ids']` for `args[0]`."""

        def keyword(position: re.Match[str]) -> str:
            return f"kwargs[{self.parameter_names.get(int(position[1]), position[1])!r}]"

        return re.sub(r"^args\[(\d+)\]", keyword, name)

    def is_mask(self, name: str) -> bool:
        """Whether the model calls this input a mask."""
        return "mask" in self.as_keyword(name)

    def has_rows(self, name: str) -> bool:
        """Whether an input has an entry for each row, and is not shared by all."""
        return self.tensors[name].shape[:1] == (self.rows,)

    def is_content(self, name: str) -> bool:
        """Whether an input is part of what a row says, so that a baseline replaces it by default."""
        return name not in self.structural and self.has_rows(name)

    def pick(self, rows: Tensor, replacements: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Copies of some rows of each input, or of its replacement where it has one."""
        tensors = self.tensors | dict(replacements or {})
        return {
            name: tensor[rows.to(tensor.device)] if self.has_rows(name) else tensor.clone()
            for name, tensor in tensors.items()
        }

    def arguments(self, tensors: Mapping[str, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The `args` and `kwargs` with these tensors in them."""
        args, kwargs = tree.snapshot((self.args, self.kwargs), lambda tensor: tensors[self._name_by_id[id(tensor)]])
        return args, kwargs

    def _is_structural(self, name: str) -> bool:
        return self.tensors[name].dtype == torch.bool or bool(_STRUCTURAL_NAME.search(self.as_keyword(name)))


def _positional_parameters(model: Callable[..., Any]) -> dict[int, str]:
    function = _torch.unwrapped(model).forward if isinstance(model, nn.Module) else model
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a function written in C may have no signature
        return {}
    return {
        position: parameter.name
        for position, parameter in enumerate(parameters)
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    }
