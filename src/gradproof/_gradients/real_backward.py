"""Runs the real backward again with chosen gradients at the custom nodes, and notes what each node does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._run import memory
from gradproof._run.subject import Subject
from gradproof._shadow import graph
from gradproof._shadow.operands import flatten
from gradproof._shadow.tape import Node

Gradients = Sequence[Tensor | None]
ChangeLayout = Callable[[Tensor], Tensor]
ChangeValues = Callable[[Gradients], Gradients]


class Borrowed(Enum):
    """Memory that a backward may read but must leave alone."""

    INPUT = auto()
    OUTPUT = auto()
    INCOMING_GRADIENT = auto()


@dataclass
class ObservedBackward:
    """One backward. The dicts go by each custom node's number in the order of the forward.

    Attributes:
        incoming: What each node got, before any change of values or layout.
        returned: What each node returned.
        overwrote: What a node wrote into, if anything.
        leaf_gradients: The result of the whole backward, unless it was `like` another.
    """

    incoming: dict[int, Gradients] = field(default_factory=dict)
    returned: dict[int, Gradients] = field(default_factory=dict)
    overwrote: dict[int, Borrowed] = field(default_factory=dict)
    leaf_gradients: Gradients = ()

    @property
    def spoiled_saved_values(self) -> bool:
        """Whether a node wrote into values of the forward, which other nodes may have saved."""
        return any(what is not Borrowed.INCOMING_GRADIENT for what in self.overwrote.values())


class _WatchedStorage(NamedTuple):
    what: Borrowed
    storage: torch.UntypedStorage
    fingerprint: object


class _ForwardMemory(_torch.FunctionListener):
    """The memory of each Function's inputs and outputs. It is held weakly, so that the run frees what it would."""

    def __init__(self) -> None:
        self._storages: dict[object, list[tuple[Borrowed, _torch.StorageWeakRef]]] = {}

    def inline_checkpoint(self) -> bool:
        return True  # as in the recording, so that both graphs have the same nodes

    @contextmanager
    def around_forward(self, call: _torch.FunctionCall) -> Iterator[None]:
        yield
        if call.makes_node:
            tensors = [(Borrowed.INPUT, tensor) for tensor in flatten(call.args) if tensor.requires_grad]
            tensors += [(Borrowed.OUTPUT, tensor) for tensor in call.outputs.values()]
            self._storages[call.node] = [
                (what, _torch.StorageWeakRef(tensor.untyped_storage()))
                for what, tensor in tensors
                if _torch.is_dense(tensor)
            ]

    def of(self, node: object) -> list[tuple[Borrowed, torch.UntypedStorage]]:
        """The storages of a node that still live."""
        return [(what, storage) for what, weak in self._storages.get(node, ()) if (storage := _torch.revive(weak))]


class _NodeObserver:
    """The hooks around the custom nodes during one backward."""

    def __init__(self, like: ObservedBackward | None, layout: ChangeLayout, values: ChangeValues) -> None:
        self.observed = ObservedBackward()
        self._like = like
        self._layout = layout
        self._values = values
        self._watched: dict[int, list[_WatchedStorage]] = {}

    def before(
        self, number: int, of_forward: Callable[[], list[tuple[Borrowed, torch.UntypedStorage]]], grads: Gradients
    ) -> Gradients:
        """Choose the gradients that a node gets, and fingerprint all that it borrows."""
        if self._like is None:
            self.observed.incoming[number] = [graph.packed_copy(grad) for grad in grads]
        else:
            self.observed.incoming[number] = self._like.incoming[number]
        fed = list(self._values(self.observed.incoming[number]))
        borrowed = []
        for index, grad in enumerate(fed):
            if grad is not None and _torch.is_dense(grad):
                fed[index] = laid_out = self._layout(grad)
                borrowed.append((Borrowed.INCOMING_GRADIENT, laid_out.untyped_storage()))
        self._watched[number] = [
            _WatchedStorage(what, storage, memory.fingerprint(storage)) for what, storage in borrowed + of_forward()
        ]
        return tuple(fed)

    def after(self, number: int, returned: Gradients, _: Gradients) -> None:
        """Keep what a node returned, and see whether it wrote into what it borrowed."""
        self.observed.returned[number] = [None if grad is None else grad.detach().clone() for grad in returned]
        for watched in self._watched.pop(number):
            if memory.fingerprint(watched.storage) != watched.fingerprint:
                self.observed.overwrote[number] = watched.what


class FreshForward:
    """A new real forward, whose graph is retained so that its backward can run more than once."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._memory = _ForwardMemory()
        subject.guard.reset()
        first_number = _torch.last_node_number() + 1
        with _torch.eager(), _torch.FUNCTIONS.installed_if_working(self._memory):
            self._outputs = subject.forward()
        self._nodes = [node for node in graph.reachable(self._outputs, first_number) if _torch.is_custom(node)]

    def has_nodes(self, recorded: list[Node]) -> bool:
        """Whether its custom nodes are those of a recording, so that their numbers mean the same in both."""
        return [_torch.node_name(node) for node in self._nodes] == [node.name for node in recorded]

    def backward(
        self, like: ObservedBackward | None = None, layout: ChangeLayout = torch.clone, values: ChangeValues = list
    ) -> ObservedBackward:
        """Run one backward.

        Args:
            like: Every node gets the gradients that it got there, so that none inherits another's fault.
            layout: Gives the tensor that is fed for each of those gradients.
            values: Changes them first.
        """
        observer = _NodeObserver(like, layout, values)
        with ExitStack() as stack:
            stack.enter_context(_torch.eager())
            # A checkpoint that runs again must run as it did in the forward.
            stack.enter_context(_torch.FUNCTIONS.installed_if_working(_ForwardMemory()))
            for number, node in enumerate(self._nodes):
                before = partial(observer.before, number, partial(self._memory.of, node))
                hooks = _torch.NodeHooks(node, before, partial(observer.after, number))
                stack.enter_context(_torch.NODE_HOOKS.installed(hooks))
            self._subject.guard.reseed()
            cotangents = self._subject.cotangents_for(self._outputs)
            if like is None:
                observer.observed.leaf_gradients = self._subject.backward(self._outputs, cotangents, retain=True)
            else:
                self._subject.backward_through(self._nodes, self._outputs, cotangents)
        return observer.observed
