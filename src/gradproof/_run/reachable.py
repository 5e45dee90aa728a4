"""Finds the tensors and modules that a callable can reach, and gives each tensor the name that findings use.

A function under check often takes only its input as an argument, and has its model from a closure or a global. We
look there before the first run, so that the model's state is guarded and its weights are named as the user knows them.
"""

import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from gradproof import _torch
from gradproof._report import GradproofError
from gradproof._run import tree
from gradproof._run.sites import join

# A global may lead to the whole program, so the search stops early. What it misses is still met during the run.
_MAX_FUNCTION_DEPTH = 2
_MAX_CONTAINER_DEPTH = 2
_MAX_ATTRIBUTE_DEPTH = 3


class TensorNames:
    """The name of each tensor. The first name that a tensor gets is the one that it keeps."""

    def __init__(self) -> None:
        # Holding the tensor keeps its `id` from being given to another.
        self._by_id: dict[int, tuple[str, Tensor]] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        """Name a tensor, unless it has a name."""
        self._by_id.setdefault(id(tensor), (name, tensor))

    def of(self, tensor: Tensor) -> str:
        """A tensor's name. One that the search did not find is named by its shape."""
        if id(tensor) not in self._by_id:
            self.add(f"a captured tensor of shape {list(tensor.shape)}", tensor)
        name, _ = self._by_id[id(tensor)]
        return name

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._by_id

    def items(self) -> list[tuple[str, Tensor]]:
        """Every tensor that has a name, in the order in which they got them."""
        return list(self._by_id.values())

    def in_order(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """These tensors in the order in which they were named, and those with no name last."""
        rank = {key: index for index, key in enumerate(self._by_id)}
        return sorted(tensors, key=lambda tensor: rank.get(id(tensor), len(rank)))


def captured(function: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """What a callable holds on to, by name: itself, its object, its bound arguments, and the variables that it names.

    Example:
        >>> import functools, torch
        >>> scale = functools.partial(torch.mul, other=[torch.ones(2)])
        >>> [name for name, value in captured(scale) if isinstance(value, torch.Tensor)]
        ['other[0]']
    """
    if isinstance(function, functools.partial):
        yield from captured(function.func, depth)
    for name, value in _held_directly(function).items():
        if depth < _MAX_FUNCTION_DEPTH and (inspect.isfunction(value) or isinstance(value, functools.partial)):
            yield from captured(value, depth + 1)
        else:
            yield from tree.walk(value, name, depth=_MAX_CONTAINER_DEPTH)


def _held_directly(function: Any) -> dict[str, Any]:
    """A module gets the empty name, so that its parameters are named as in its own `state_dict`."""
    if isinstance(function, nn.Module):
        return {"": function}
    if isinstance(function, functools.partial):
        positional = {f"partial.args[{index}]": arg for index, arg in enumerate(function.args)}
        return positional | function.keywords
    if inspect.ismethod(function):
        owner = function.__self__
        return {"": owner} if isinstance(owner, nn.Module) else {"self": owner}
    if inspect.isfunction(function):
        return _variables(function)
    return {"self": function}


def _variables(function: FunctionType) -> dict[str, Any]:
    """The variables of a function's closure, and the globals that its code mentions."""
    unassigned = CellType()
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    variables = {name: cell.cell_contents for name, cell in cells if cell != unassigned}
    for name in function.__code__.co_names:
        if name in function.__globals__:
            variables[name] = function.__globals__[name]
    return variables


def distinct_modules(values: Iterable[tuple[str, Any]]) -> list[tuple[str, nn.Module]]:
    """The modules among some named values. One that comes twice has its first name, and its last place in the list."""
    found: dict[int, tuple[str, nn.Module]] = {}
    for name, value in values:
        if isinstance(value, nn.Module):
            found[id(value)] = found.pop(id(value), (name, value))
    return list(found.values())


def in_plain_containers(
    prefix: str, root: nn.Module, objects: bool = True
) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    """The layers and parameters that a model keeps in a plain list, dict or object, where torch does not see them.

    Without `objects`, an attribute such as a trainer, which leads to other models and to the data, is left closed.

    Example:
        >>> model = nn.Module()
        >>> model.hidden = [nn.ReLU()]
        >>> list(in_plain_containers("", model))
        [('hidden[0]', ReLU())]
    """
    for path, module in root.named_modules():
        for attribute, value in _torch.plain_attributes(module).items():
            if not objects and not isinstance(value, list | tuple | dict):
                continue
            for name, part in tree.walk(value, join(prefix, root, f"{path}.{attribute}"), depth=_MAX_ATTRIBUTE_DEPTH):
                if issubclass(type(part), nn.Module | nn.Parameter):  # a weak proxy would pass `isinstance`
                    yield name, part


def module_tensors(prefix: str, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A module's parameters, buffers and plain tensor attributes, by name. Refuses a module that lacks its values."""
    if _torch.is_sharded(module):
        raise GradproofError(
            "The model is sharded over several ranks, which this check cannot replay. Check it before sharding, "
            "and hold the sharded run to a single process with gp.record and gp.diff."
        )
    for path, tensor in [*module.named_parameters(), *module.named_buffers()]:
        name = join(prefix, module, path)
        if nn.parameter.is_lazy(tensor):
            raise GradproofError(f"{name} is not initialised yet. Run the lazy module once first.")
        if tensor.is_meta:
            raise GradproofError(f"{name} is on the meta device. {_advice_on_meta(module, path)}")
        yield name, tensor
    for path, submodule in module.named_modules():
        for attribute, value in vars(submodule).items():
            if isinstance(value, Tensor):
                yield join(prefix, module, f"{path}.{attribute}"), value


def _advice_on_meta(module: nn.Module, path: str) -> str:
    """A check that takes offloaded models has by now given their weights to those that it could find."""
    if "_hf_hook" not in vars(module.get_submodule(path.rpartition(".")[0])):
        return "Load the model's weights first."
    return (
        "If accelerate has offloaded it, pass the model itself to gp.check, gp.check_gradients, gp.compare or "
        "gp.check_invariants. For anything else, load the model's weights first."
    )
