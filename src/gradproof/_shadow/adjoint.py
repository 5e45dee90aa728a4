"""A second opinion on a gradient: the tape's forward, differentiated operator by operator with torch's formulas.

It goes through custom forwards and ignores custom backwards and hooks, so it gives every element of the gradient
that they should have produced. It shares torch's own mistakes, so only finite differences decide a verdict.

On the way back, each operator runs again on what it read, and gets a tiny autograd graph of its own. Between operators
a gradient is kept for each buffer, laid out as the buffer is, so that views and in-place writes need no more care here
than in a replay.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._run import progress, scratch
from gradproof._shadow import float64_ops, schedule, tape
from gradproof._shadow.replay import Replay, plain_arithmetic
from gradproof._shadow.tape import Buffer, Load, Mark, Op, Ref, StopGradient


class _OpInput(NamedTuple):
    """A read as a leaf of its operator's graph. `passes` is that of the cut that it goes through."""

    ref: Ref
    tensor: Tensor
    passes: Callable[[Tensor], Tensor] | None


class _OpGraph(NamedTuple):
    """The two ends of one operator's autograd graph."""

    inputs: list[_OpInput]
    results: list[tuple[Ref, Tensor]]


class _BufferGradients:
    """The gradient of each buffer, at the position that a sweep has come back to."""

    def __init__(self) -> None:
        self._gradients: dict[Buffer, Tensor] = {}

    def of(self, buffer: Buffer) -> Tensor:
        """The gradient of a whole buffer, which starts at zero."""
        if buffer not in self._gradients:
            self._gradients[buffer] = torch.zeros(buffer.size, dtype=torch.float64, device=buffer.device)
        return self._gradients[buffer]

    def pop(self, buffer: Buffer) -> Tensor:
        """Like `of`, for a gradient that is complete."""
        self.of(buffer)
        return self._gradients.pop(buffer)

    def reaches(self, ref: Ref) -> bool:
        return ref.buffer in self._gradients

    def add(self, ref: Ref, gradient: Tensor) -> None:
        ref.add_into(self.of(ref.buffer), gradient)

    def take(self, ref: Ref, *, made_here: bool = False) -> Tensor | None:
        """The gradient of a tensor that is written at this position. What it held before gets none of that."""
        if ref.buffer not in self._gradients or ref.buffer.whole:
            return None
        if made_here and not ref.buffer.written:  # nothing earlier on the tape uses this buffer
            return ref.view(self._gradients.pop(ref.buffer))
        view = ref.view(self._gradients[ref.buffer])
        gradient = view.clone()
        view.zero_()
        return gradient

    def stop_at(self, ref: Ref) -> Tensor | None:
        """Like `take`, but with zeros for a tensor that no gradient has reached."""
        self.of(ref.buffer)
        return self.take(ref)


class Adjoint(Replay):
    """A replay that can be swept backwards, within the given spans of the tape. Call `run`, and then `sweep`."""

    def __init__(self, *args: Any, spans: Iterable[range], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._positions = {position for span in spans for position in span}
        self._shelf = scratch.Shelf(schedule.room_for_idle(self.tape))
        self._reads: dict[Op, list[scratch.Kept | None]] = {}

    def step(self, op: Op) -> None:
        if op.position in self._positions and any(_floats_among(op.reads)) and not self.holds.bypasses(op):
            tensors = self.held(op, [self.view(ref) for ref in op.reads])
            self._reads[op] = [self._keep_read(op, index, tensor) for index, tensor in enumerate(tensors)]
        super().step(op)

    def _keep_read(self, op: Op, index: int, tensor: Tensor) -> scratch.Kept | None:
        """None for a weight, which can be widened again."""
        buffer = op.reads[index].buffer
        if self.data.is_as_started(buffer) and index not in self.holds.reads.get(op, ()):
            return None
        return self._shelf.put(tensor, copy=buffer.written)

    def _graph_of(self, op: Op, reads: list[scratch.Kept | None]) -> _OpGraph:
        tensors = [
            ref.view(self.start(ref.buffer)) if kept is None else kept.tensor()
            for ref, kept in zip(op.reads, reads, strict=True)
        ]
        floats = _floats_among(op.reads)
        try:
            return self._run_with_graph(op, list(tensors), floats)
        except float64_ops.NoFloat64Error:
            # Some arguments, such as the mask of fused attention, refuse to require a gradient.
            live_floats = [is_float and live for is_float, live in zip(floats, op.live, strict=True)]
            return self._run_with_graph(op, tensors, live_floats)

    def _run_with_graph(self, op: Op, tensors: list[Tensor], candidates: list[bool]) -> _OpGraph:
        """Run an operator under autograd, which may follow the reads that are `candidates`."""
        with torch.enable_grad():
            inputs, written = self._detach_reads(op, tensors, candidates)
            results, written = _run_under_autograd(op, tensors, written)
        made = [(ref, result) for ref, result in zip(op.outs, results, strict=False) if ref is not None]
        return _OpGraph(inputs, made + written)

    def _detach_reads(
        self, op: Op, tensors: list[Tensor], candidates: list[bool]
    ) -> tuple[list[_OpInput], list[tuple[Ref, Tensor]]]:
        """Replace `tensors` with ones that start a graph. Returns its leaves, and the copies that `op` will write."""
        cuts = self.holds.reads.get(op, {})
        inputs: list[_OpInput] = []
        written: dict[Ref, Tensor] = {}
        for index, ref in enumerate(op.reads):
            tensor = tensors[index]
            cut = cuts.get(index)
            if candidates[index] and _needs_gradient(op, ref, cut):
                tensor = tensor.detach().requires_grad_()
                inputs.append(_OpInput(ref, tensor, cut.passes if cut else None))
            if ref in op.writes and ref not in written:  # autograd refuses to write to a leaf
                tensor = tensor.clone()
                written[ref] = tensor
            tensors[index] = tensor
        return inputs, list(written.items())

    def sweep(
        self,
        span: range,
        cotangents: Sequence[tuple[Mark, Tensor]],
        stops: Iterable[Mark],
        wanted: Mapping[Any, Ref],
    ) -> Iterator[tuple[Any, Tensor]]:
        """The gradient of each wanted tensor at the start of `span`, with its key in `wanted`, as soon as it is whole.

        Each cotangent enters at its mark. The gradient that reaches one of `stops` ends there, and comes with that
        mark as its key.
        """
        entering: dict[Mark, list[Tensor]] = {}
        for mark, cotangent in cotangents:
            entering.setdefault(mark, []).append(cotangent)
        ending, gradients = set(stops), _BufferGradients()
        complete_at = self._completions(span, wanted, {*entering, *ending})
        for position in reversed(span):
            entry = self.tape.entries[position]
            with plain_arithmetic():
                found = list(self._step_back(entry, entering, ending, gradients))
                for buffer, refs in complete_at.get(position, {}).items():
                    whole = gradients.pop(buffer)
                    found += [(key, ref.view(whole)) for key, ref in refs.items()]
            yield from found

    def _completions(
        self, span: range, wanted: Mapping[Any, Ref], marks: set[Mark]
    ) -> dict[int, dict[Buffer, dict[Any, Ref]]]:
        """The wanted tensors, by the first position that touches their gradient, and then by their buffer."""
        first: dict[Buffer, int] = {}
        for entry in (self.tape.entries[position] for position in reversed(span)):
            if not isinstance(entry, Mark) or entry in marks:
                first.update((ref.buffer, entry.position) for ref in tape.refs(entry))
        found: dict[int, dict[Buffer, dict[Any, Ref]]] = {}
        for key, ref in wanted.items():
            if not ref.buffer.whole:
                found.setdefault(first.get(ref.buffer, span.start), {}).setdefault(ref.buffer, {})[key] = ref
        return found

    def _step_back(
        self, entry: tape.Entry, entering: dict[Mark, list[Tensor]], stops: set[Mark], gradients: _BufferGradients
    ) -> Iterator[tuple[Any, Tensor]]:
        """Take `gradients` from after an entry to before it. Gives what ends there, if it is one of `stops`."""
        if isinstance(entry, Op):
            progress.reach(entry.place.stack, backward=True)
            self._pull_back(entry, gradients)
        elif isinstance(entry, Load):  # loaded values depend on nothing, so their gradient is dropped
            gradients.take(entry.ref)
        elif not entry.ref.buffer.whole:
            for cotangent in entering.get(entry, ()):
                gradients.add(entry.ref, cotangent)
            if entry in stops and (stopped := gradients.stop_at(entry.ref)) is not None:
                yield entry, stopped

    def _pull_back(self, op: Op, gradients: _BufferGradients) -> None:
        """Move the gradients of an operator's results to its reads."""
        reads = self._reads.pop(op, None)
        if reads is None or not any(map(gradients.reaches, op.results)):
            return
        graph = self._graph_of(op, reads)
        incoming = [gradients.take(ref, made_here=ref in op.outs) for ref, _ in graph.results]
        for read, gradient in zip(graph.inputs, _input_gradients(graph, incoming), strict=False):
            if gradient is None:
                continue
            if read.passes is not None:
                gradient = read.passes(measures.dense(gradient))
            gradients.add(read.ref, gradient)


def _floats_among(refs: list[Ref]) -> list[bool]:
    return [measures.is_float(ref.dtype) and not ref.buffer.whole for ref in refs]


def _needs_gradient(op: Op, ref: Ref, cut: StopGradient | None) -> bool:
    """Whether a gradient can flow back through this read to anything that is checked."""
    buffer = ref.buffer
    if ref in op.writes and not buffer.live:  # such as batch norm's running statistics
        return False
    if cut is not None:
        return cut.passes is not None
    constant = buffer.initial is not None and not buffer.live and not buffer.written
    return not constant


def _run_under_autograd(
    op: Op, tensors: list[Tensor], written: list[tuple[Ref, Tensor]]
) -> tuple[list[Tensor], list[tuple[Ref, Tensor]]]:
    """What an operator returns, and what it writes. Autograd refuses `out=`, so such a call is made without it."""
    functional = float64_ops.without_out(op)
    if functional is None:
        return float64_ops.run(op, tensors), written
    results = float64_ops.run(functional, tensors[: len(functional.reads)])
    return results, list(zip(op.writes, results, strict=False))


def _input_gradients(graph: _OpGraph, incoming: list[Tensor | None]) -> Sequence[Tensor | None]:
    """The gradient of each input, given that of each result. Empty if none flows."""
    results, cotangents = [], []
    for (_, result), gradient in zip(graph.results, incoming, strict=True):
        if gradient is not None and result.requires_grad:
            results.append(result)
            cotangents.append(gradient)
    if not results or not graph.inputs:
        return ()
    try:
        return torch.autograd.grad(results, [read.tensor for read in graph.inputs], cotangents, allow_unused=True)
    except RuntimeError as error:
        raise float64_ops.NoFloat64Error("autograd", str(error)) from error
