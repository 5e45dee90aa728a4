"""One recorded forward and backward of a subject."""

import functools
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import scratch
from gradproof._run.model import Run
from gradproof._run.subject import Results, Subject
from gradproof._shadow import graph, products, threads
from gradproof._shadow.calls import TapeCapture, TapedCall
from gradproof._shadow.float64_ops import NoFloat64Error
from gradproof._shadow.options import Options
from gradproof._shadow.recorder import TapeRecorder
from gradproof._shadow.tape import Buffer, Edge, Mark, Node, Tape


@dataclass(eq=False, repr=False)
class Leaf:
    """A tensor whose gradient is checked."""

    name: str
    tensor: Tensor
    node: Node

    @property
    def value(self) -> Mark:
        """Where it is on the tape."""
        return self.node.outputs[0]

    @property
    def gradient(self) -> Mark | None:
        """Where its gradient is on the tape, if it got one."""
        return self.node.grad_outputs.get(0)


@dataclass(eq=False, repr=False)
class Output:
    """A result, and the gradient that the backward started from there."""

    value: Mark
    seed: Mark
    edge: Edge | None


@dataclass(eq=False, repr=False)
class Recording:
    """A tape with its two ends; `native` is what the recorded run itself computed, and `run` its calls."""

    tape: Tape
    leaves: list[Leaf]
    outputs: list[Output]
    native: Results
    options: Options
    run: Run | None = None

    @property
    def root(self) -> TapedCall | None:
        """The outermost call, if calls were recorded."""
        call = None if self.run is None else self.run.micro_batches[0].calls[0]
        return call if isinstance(call, TapedCall) else None

    @functools.cached_property
    def lowest_dtype(self) -> torch.dtype:
        """The coarsest dtype on the way from the leaves to the outputs."""
        ends = [output.value.ref.buffer for output in self.outputs]
        buffers = {buffer for buffer in self.tape.sources(ends, self.tape.forward_end) if buffer.live} | set(ends)
        dtypes = [buffer.dtype for buffer in buffers if buffer.dtype.is_floating_point]
        return max(dtypes, key=measures.eps, default=torch.float32)

    @functools.cached_property
    def user_backward(self) -> bool:
        """Whether any of the user's code ran in the backward."""
        ops = self.tape.ops(range(self.tape.forward_end, len(self.tape.entries)))
        hooked = any(op.node is not None and op.place.line != op.node.place.line for op in ops)
        return hooked or any(node.custom for node in self.tape.nodes)

    def as_recorded(self) -> AbstractContextManager[Any]:
        """A context in which a real run computes its products as this one did."""
        return products.widening() if self.tape.widened else nullcontext()

    def behind(self, edges: Iterable[Edge | None]) -> list[Leaf]:
        """The leaves that a gradient reaches through these edges."""
        found = upstream(edges)
        return [leaf for leaf in self.leaves if leaf.node in found]

    def feeding(self, buffers: Iterable[Buffer], position: int) -> list[Leaf]:
        """The leaves whose values reach these buffers, whether autograd knows it or not."""
        found = self.tape.sources(buffers, position)
        return [leaf for leaf in self.leaves if leaf.value.ref.buffer in found]


def upstream(edges: Iterable[Edge | None]) -> set[Node]:
    """The nodes that a gradient reaches through these edges."""
    found, todo = set(), list(edges)
    while todo:
        edge = todo.pop()
        if edge is not None and edge.node not in found:
            found.add(edge.node)
            todo.extend(edge.node.inputs)
    return found


def record(subject: Subject, options: Options) -> Recording:
    """Run the subject once under the recorder, and complete its list of leaves."""
    scratch.park_gradients()
    subject.reset()
    if options.draws is not None:
        options.draws.restart()
    recorder = TapeRecorder(subject.guard, subject.sites, options)
    with recorder.recording():
        with recorder.paused():
            for tensor in subject.leaves:
                recorder.meet(tensor)
        capture = TapeCapture(recorder)
        around = capture.around if options.calls else None
        with subject.followed(around):
            outputs = subject.forward(around)
        threads.require_modules_seen(subject)
        values = recorder.end_forward(outputs)
        with recorder.paused():
            cotangents = subject.cotangents_for(outputs)
            subject.leaves = subject.in_order(_independent([tensor for tensor, _ in recorder.graph.leaves.values()]))
            edges = [recorder.graph.edge(output) for output in outputs]
        ends = [Output(*parts) for parts in zip(values, map(recorder.seed, cotangents), edges, strict=True)]
        # Patching module calls takes time for each subclass of nn.Module, which a small check would feel.
        with subject.sites.recomputation() if options.calls else nullcontext(set[str | None]()) as paths:
            gradients = subject.backward(outputs, cotangents)
        leaves = [Leaf(subject.name(t), t, recorder.graph.leaves[id(t)][1]) for t in subject.leaves]
        recorder.tape.backward_end = len(recorder.tape.entries)
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if gradient is not None:
                leaf.node.grad_outputs[0] = recorder.mark(gradient)
    if recorder.buffers.finish():
        return record(subject, replace(options, careful=True))
    threads.require_graph_seen(subject, [leaf.tensor for leaf in leaves if leaf.gradient is not None])
    natives = [mark.native for mark in values if mark.native is not None]
    run = capture.finish(paths) if options.calls else None
    return Recording(recorder.tape, leaves, ends, Results(natives, gradients), options, run)


def _independent(tensors: list[Tensor]) -> list[Tensor]:
    """Leave out leaves from which a captured result was computed before the run: the tape lacks that path."""
    behind = {id(leaf) for leaf in graph.leaves_behind([tensor.grad_fn for tensor in tensors])}
    return [tensor for tensor in tensors if id(tensor) not in behind and _torch.is_dense(tensor)]


def wider_options(options: Options, error: NoFloat64Error) -> Options:
    """How to record again, after an operator turned out to have no float64 form."""
    if error.name in options.foreign:
        raise GradproofError(f"The shadow cannot run this function in float64: {error}") from error
    if not options.plain and any(word in error.name for word in ("dnn", "attention", "miopen")):
        return replace(options, plain=True)
    # A node whose backward the shadow cannot follow must be cut out whole, and checked in its own dtype.
    return replace(options, foreign=options.foreign | {error.name, error.forward or error.name})
