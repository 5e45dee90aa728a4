"""Builds the `Graph` of a torch module while it runs."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics.quantisation import Rounding, is_code
from gradproof._run import frames, tree
from gradproof._run.capture import Boundary, Capture, Modes
from gradproof._run.graph import Does, Graph, Node
from gradproof._run.model import Call, MicroBatch, Port, Run
from gradproof._run.values import Value
from gradproof._sources.eager import quantised
from gradproof._sources.eager.origins import COMPUTES, Origin, Origins, storage_key

_PORT_DEPTH = 3
"""Inner calls get caches and configs too, which would be opened at every call."""


class _Entry(NamedTuple):
    """An open call, with the line that makes it and the values that it was `given`."""

    call: Call
    module: nn.Module | None
    called_at: str | None
    given: list[str]


def ports(value: Any, name: str, is_root: bool) -> Iterator[tuple[str, Tensor]]:
    """The tensors at one side of a call, each with its name there."""
    for port, part in tree.walk(value, name, depth=None if is_root else _PORT_DEPTH):
        if isinstance(part, Tensor) and _torch.is_strided(part) and not _torch.is_wrapper(part) and part.numel():
            yield port, part


def value_name(site: str, port: str) -> str:
    """The name of the value that is first seen at a port of a call."""
    return f"{site}:{port}"


def _can_overwrite(tensor: Tensor) -> bool:
    """An expanded tensor has one place for several elements, and memory that cannot be resized is NumPy's."""
    is_packed = all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return is_packed and tensor.is_floating_point() and tensor.untyped_storage().resizable()


class Tracer(Capture[Call]):
    """One run. `origins` must listen to its operators, and `around` make its calls.

    Args:
        stored: The model's weights and buffers.
        before_write: Gets one of those before the run changes it.

    Attributes:
        steerable: The values that lie in the run's own memory, so that others can be put in their place.
    """

    def __init__(self, stored: Mapping[str, Tensor], before_write: Callable[[Tensor], None]) -> None:
        super().__init__(Run(micro_batches=[MicroBatch()]))
        self.graph = Graph(run=self.run)
        self.origins = Origins(self._name_stored, before_write)
        self.steerable: set[str] = set()
        self._stored_names: dict[int, tuple[str, Tensor]] = {}  # by `storage_key`, which holding the tensor keeps
        self._parts = {
            id(tensor): [self._store(key, part) for key, part in quantised.stored_parts(name, tensor)]
            for name, tensor in stored.items()
        }
        self._names = _torch.WeakIdKeyDictionary()  # the last name that each tensor got
        self._returned_by = _torch.WeakIdKeyDictionary()  # for integers, which are values only as outputs
        self._entries: list[_Entry] = []

    def around(self, site: str, module: nn.Module | None, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make one call."""
        modes, depth, line = Modes.now(), len(self.open_calls), frames.current_line()
        self._entries.append(_Entry(Call(site), module, None if line is None else str(line), []))
        try:
            with _torch.invisible():
                self.enter(self._entries[-1].call, module, modes, args, kwargs)
            result = run(*args, **kwargs)
            with _torch.invisible():
                self.leave(result)
        finally:
            self.unwind(depth)
            del self._entries[depth:]
        return result

    def take_inputs(self, args: Any, kwargs: Any) -> Boundary:
        is_root = not self.open_calls
        add = self._add_input if is_root else self._add_argument
        tensors = [*ports(args, "args", is_root), *ports(kwargs, "kwargs", is_root)]
        names = {port: name for port, tensor in tensors if (name := add(port, tensor)) is not None}
        self._entries[-1].given.extend(names.values())
        return self._boundary(names)

    def take_outputs(self, result: Any) -> Boundary:
        is_root = not self.open_calls
        add = self._add_output if is_root else self._add_result
        tensors = ports(result, "output", is_root)
        names = {port: name for port, tensor in tensors if (name := add(port, tensor)) is not None}
        self.graph.returned[self._entries[-1].call.site] = list(names.values())
        return self._boundary(names)

    def _boundary(self, names: Mapping[str, str]) -> Boundary:
        return Boundary({port: Port(Value.of(self.graph.values[name])) for port, name in names.items()})

    # The values

    def _add_input(self, port: str, tensor: Tensor) -> str:
        if (name := self._known_name(tensor)) is not None:
            return name
        self.graph.inputs.append(value_name("", port))
        self.origins.rename(tensor, self.graph.inputs[-1])
        return self._keep(self.graph.inputs[-1], tensor)

    def _add_argument(self, port: str, tensor: Tensor) -> str | None:
        """What a call gets and no call has returned comes from the code around it."""
        if (name := self._known_name(tensor)) is not None or not self._is_activation(tensor):
            return name
        site = self._entries[-1].call.site
        node = self._node(value_name(site, port), self._entries[-2], self.origins.of(tensor), port)
        self.graph.nodes.append(replace(node, child=site))
        return self._keep(node.name, tensor)

    def _add_result(self, port: str, tensor: Tensor) -> str | None:
        if (name := self._known_name(tensor)) is not None:
            return name
        if self._is_activation(tensor):
            return self._add_returned(port, tensor)
        self._returned_by.setdefault(tensor, self._entries[-1])
        return None

    def _add_output(self, port: str, tensor: Tensor) -> str:
        """Each output of the model is a value of its own, even if it is an input, a weight or returned twice."""
        name = self._known_name(tensor)
        if name is None or name in self.graph.inputs or name in self.graph.outputs.values():
            name = self._add_returned(port, tensor)
        self.graph.outputs[port] = name
        return name

    def _add_returned(self, port: str, tensor: Tensor) -> str:
        entry, origin = self._entries[-1], self.origins.of(tensor)
        origin |= set(self._unseen_weights(entry))
        if not entry.call.children and self._comes_from_outside(origin):
            origin |= {*entry.given, COMPUTES}
        node = self._node(value_name(entry.call.site, port), self._returned_by.get(tensor, entry), origin, port)
        self.graph.nodes.append(node)
        return self._keep(node.name, tensor)

    def _comes_from_outside(self, origin: Origin) -> bool:
        """Code outside torch reads its inputs through no operator, and returns NumPy's memory or fills empty memory."""
        stored = [self.graph.stored[each] for each in origin if isinstance(each, str) and each in self.graph.stored]
        is_foreign = not stored or any(is_code(each) or not each.untyped_storage().resizable() for each in stored)
        return is_foreign and self.graph.values.keys().isdisjoint(origin)

    def _is_activation(self, tensor: Tensor) -> bool:
        return (tensor.is_quantized or tensor.is_floating_point()) and self.origins.is_computed(tensor)

    def _known_name(self, tensor: Tensor) -> str | None:
        """The name of a tensor that has been seen before, unless it has been written to since."""
        name: str | None = self._names.get(tensor)
        return name if name is not None and self.origins.of(tensor) == {name} else None

    def _keep(self, name: str, tensor: Tensor) -> str:
        self.graph.values[name] = tensor.dequantize() if tensor.is_quantized else tensor.detach().clone()
        if self.origins.is_computed(tensor):
            self._names[tensor] = name
            self.origins.rename(tensor, name)
            self.steerable.update([name] if _can_overwrite(tensor) else [])
        return name

    def _node(self, name: str, owner: _Entry, origin: Origin, port: str) -> Node:
        description = self.run.module(owner.call.path)
        traits = [each for each in origin if isinstance(each, Does)]
        return Node(
            name=name,
            op=description.type,
            inputs=tuple(sorted(each for each in origin if isinstance(each, str))),
            outputs=(name,),
            site=owner.call.site,
            source=next((each for each in (description.source, owner.called_at) if each and each[0] != "<"), None),
            does=functools.reduce(operator.or_, traits) if traits else Does.MOVES,
            numbers=tuple(sorted(each for each in origin if isinstance(each, float))),
            roundings=quantised.joined([each for each in origin if isinstance(each, Rounding)]),
            port=port,
        )

    # The weights

    def _unseen_weights(self, entry: _Entry) -> Iterator[str]:
        """No operator shows a packed weight, or what an opaque kernel reads. So all that a layer holds counts."""
        if entry.module is None:
            return
        for name, weight in quantised.packed_weights(entry.module).items():
            parts = quantised.stored_parts(f"{entry.call.path}.{name}".lstrip("."), weight)
            yield from (self._store(key, part) for key, part in parts)
        held = [*entry.module.parameters(recurse=False), *entry.module.buffers(recurse=False)]
        own = [name for each in held for name in self._parts.get(id(each), ())]
        if any(is_code(self.graph.stored[name]) for name in own):
            yield from own

    def _store(self, name: str, tensor: Tensor) -> str:
        """Tensors that share memory have the name of the first."""
        first, _ = self._stored_names.setdefault(storage_key(tensor), (name, tensor))
        self.graph.stored.setdefault(first, tensor.int_repr() if tensor.is_quantized else tensor)
        return first

    def _name_stored(self, tensor: Tensor) -> str:
        known = self._stored_names.get(storage_key(tensor))
        return self._store(f"constant {len(self.graph.stored)}", tensor) if known is None else known[0]
