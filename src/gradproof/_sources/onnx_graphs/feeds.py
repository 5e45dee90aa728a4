"""Gives the arguments of a torch call to the inputs of an ONNX graph."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._report.words import listing
from gradproof._sources.onnx_graphs import files
from gradproof._sources.source import Axis, CannotRunError, Inputs, named_tensors

_DTYPES = {1: torch.float32, 2: torch.uint8, 3: torch.int8, 5: torch.int16, 6: torch.int32, 7: torch.int64}
_DTYPES |= {9: torch.bool, 10: torch.float16, 11: torch.float64, 16: torch.bfloat16}
"""By ONNX's numbers for them."""

_DEFAULTS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "token_type_ids": ("zeros", torch.zeros_like),
    "attention_mask": ("ones", torch.ones_like),
    "position_ids": ("0, 1, 2 and so on", lambda ids: torch.arange(ids.shape[-1]).expand_as(ids)),
}
"""What a Hugging Face model assumes for an input that is left out, which its graph has to be given."""

_CACHE = "past_key_values"
_MADE_UP_ROWS, _MADE_UP_LENGTH, _FEWEST_WORDS = 2, 32, 2


class GraphInput(NamedTuple):
    """An input as the graph declares it. A size is a number, or the name of a dynamic axis."""

    name: str
    dtype: torch.dtype | None
    shape: list[int | str] | None

    @classmethod
    def of(cls, proto: Any) -> "GraphInput":
        """From a `ValueInfoProto`."""
        kind = proto.type.tensor_type
        sizes = [
            dim.dim_value if dim.dim_value > 0 else dim.dim_param or f"dim {place} of {proto.name}"
            for place, dim in enumerate(kind.shape.dim)
        ]
        return cls(proto.name, _DTYPES.get(kind.elem_type), sizes if kind.HasField("shape") else None)

    def takes(self, tensor: Tensor) -> bool:
        """Whether a tensor has its number of dims and its fixed sizes."""
        if self.shape is None:
            return True
        sizes = zip(self.shape, tensor.shape, strict=False)
        return len(self.shape) == tensor.ndim and all(isinstance(ours, str) or ours == size for ours, size in sizes)

    def is_of_its_kind(self, tensor: Tensor) -> bool:
        """Whether both are floats or neither is."""
        return self.dtype is None or self.dtype.is_floating_point == tensor.is_floating_point()


class Feeder:
    """Which argument goes to which input.

    Args:
        signature: The torch model that takes the same arguments, whose parameters name the positional ones.

    Attributes:
        notes: The inputs that were filled in, or not used.
    """

    def __init__(self, declared: Sequence[GraphInput], label: str, signature: Any) -> None:
        self.notes: list[str] = []
        self._declared = declared
        self._label = label
        self._parameters = _parameter_names(signature)

    def feeds(self, inputs: Inputs) -> dict[str, Tensor]:
        """By the graph's names, on the CPU and in its dtypes."""
        tensors, places = named_tensors(inputs), self._places(inputs)
        feeds = {}
        for each in self._declared:
            tensor = tensors[places[each.name]].detach() if each.name in places else self._default(each, tensors)
            if not (each.takes(tensor) and each.is_of_its_kind(tensor)):
                raise self._misfit(each, places.get(each.name, "its default"), tensor)
            is_cast = each.dtype is not None and each.dtype.is_floating_point
            feeds[each.name] = (measures.cast(tensor, each.dtype) if is_cast else tensor.to(each.dtype)).cpu()  # type: ignore[arg-type]
        if unused := [self._plain_name(name) for name in tensors if name not in places.values()]:
            self._note(f"{self._label} has no input for {listing(unused)}, so it was run without.")
        return feeds

    def axes(self, inputs: Inputs) -> list[Axis]:
        """The dynamic axes of the inputs that the user gives."""
        places = self._places(inputs)
        found: dict[str, list[tuple[str, int]]] = {}
        for each in self._declared:
            for dim, size in enumerate(each.shape or () if each.name in places else ()):
                if isinstance(size, str):
                    found.setdefault(size, []).append((places[each.name], dim))
        # The dynamo exporter makes up names such as "s21".
        return [
            Axis(f"dim {dims[0][1]} of {dims[0][0]}" if re.fullmatch(r"s\d+", name) else name, tuple(dims))
            for name, dims in found.items()
        ]

    def _places(self, inputs: Inputs) -> dict[str, str]:
        """For each input of the graph, the argument of its name, or else the next one that fits."""
        tensors = named_tensors(inputs)
        by_name = {self._plain_name(name): name for name in tensors}
        places = {each.name: by_name[each.name] for each in self._declared if each.name in by_name}
        spare = sorted((name for name in tensors if name not in places.values()), key=self._rank)
        for each in self._declared:
            if each.name in places or not spare or (self._has_default(each) and not spare[0].startswith("args")):
                continue
            # An exporter drops the arguments that the model does not read.
            fitting = (name for name in spare if each.takes(tensors[name]) and each.is_of_its_kind(tensors[name]))
            places[each.name] = next(fitting, spare[0])
            spare = spare[spare.index(places[each.name]) + 1 :]
        return places

    def _plain_name(self, name: str) -> str:
        """Such as "mask" for `kwargs['mask']`, or for `args[1]` if that is the second parameter."""
        if keys := re.findall(r"\['([^']*)'\]$", name):
            return str(keys[0])
        position = re.fullmatch(r"args\[(\d+)\]", name)
        known = position is not None and int(position[1]) < len(self._parameters)
        return self._parameters[int(position[1])] if position and known else name

    def _rank(self, name: str) -> int:
        """An exporter takes keyword arguments in the order of the signature."""
        plain = self._plain_name(name)
        if name.startswith("args"):
            return -1
        return self._parameters.index(plain) if plain in self._parameters else len(self._parameters)

    def _has_default(self, declared: GraphInput) -> bool:
        return declared.name in _DEFAULTS or (declared.name.startswith(_CACHE) and bool(declared.shape))

    def _default(self, declared: GraphInput, tensors: dict[str, Tensor]) -> Tensor:
        ids = next((each for each in tensors.values() if not each.is_floating_point() and each.ndim == 2), None)
        if ids is None or not self._has_default(declared):
            wanted = ", ".join(each.name for each in self._declared)
            reason = f"no argument is left for its input {declared.name!r}"
            raise CannotRunError(
                f"{self._label} takes {wanted}, and {reason}. Pass one tensor for each, in that order or by name.",
                reason,
            )
        if declared.name in _DEFAULTS:
            words, make = _DEFAULTS[declared.name]
            self._note(f"{self._label} needs {declared.name}, so it was given {words}.")
            return make(ids.cpu())
        self._note(f"{self._label} needs {_CACHE}, so it was given an empty cache.")
        return torch.zeros([len(ids), *(0 if isinstance(size, str) else size for size in (declared.shape or [])[1:])])

    def _misfit(self, declared: GraphInput, name: str, tensor: Tensor) -> CannotRunError:
        dtype = "" if declared.dtype is None else measures.dtype_name(declared.dtype)
        reason = (
            f"its input {declared.name!r} is {dtype} [{', '.join(map(str, declared.shape or ()))}], and {name} is "
            f"{measures.dtype_name(tensor.dtype)} {list(tensor.shape)}"
        )
        return CannotRunError(
            f"The inputs do not fit {self._label}: {reason}. Pass such inputs, or export it with dynamic shapes.",
            reason,
        )

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def made_up_inputs(path: Path, seed: int) -> dict[str, Tensor]:
    """Random inputs by the graph's names. Ids stay below the length of the shortest table that they may index."""
    graph = files.read(path.expanduser()).proto.graph
    stored = {each.name for each in graph.initializer}
    declared = [GraphInput.of(proto) for proto in graph.input if proto.name not in stored]
    needed = [each for each in declared if each.name not in _DEFAULTS and not each.name.startswith(_CACHE)]
    generator = torch.Generator().manual_seed(seed)
    return {each.name: _made_up(each, graph, generator) for each in needed}


def _made_up(declared: GraphInput, graph: Any, generator: torch.Generator) -> Tensor:
    sizes = enumerate(declared.shape or [])
    shape = [size if isinstance(size, int) else _MADE_UP_LENGTH if dim else _MADE_UP_ROWS for dim, size in sizes]
    if declared.dtype is None or declared.dtype.is_floating_point:
        return torch.randn(shape, generator=generator)
    if declared.dtype == torch.bool or "mask" in declared.name:
        return torch.ones(shape, dtype=declared.dtype)
    return torch.randint(_shortest_table(graph, declared.name), shape, generator=generator)


def _shortest_table(graph: Any, ids: str) -> int:
    """The fewest rows among the weights that an input indexes."""
    indexed = {node.input[0] for node in graph.node if node.input[1:] == [ids]}
    rows = [table.dims[0] for table in graph.initializer if table.name in indexed and table.dims]
    return min(rows, default=_FEWEST_WORDS)


def _parameter_names(function: Any) -> list[str]:
    try:
        signature = inspect.signature(
            _torch.unwrapped(function).forward if isinstance(function, nn.Module) else function
        )
    except (TypeError, ValueError):  # it is no torch model, or a built-in function
        return []
    return list(_named(signature))


def _named(signature: inspect.Signature) -> Iterator[str]:
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            return
        yield name
