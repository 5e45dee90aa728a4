"""A second opinion on a gradient: the tape's forward, differentiated operator by operator with torch's formulas.

It goes through custom forwards and ignores custom backwards and hooks, so it gives every element of the gradient
that they should have produced. It shares torch's own mistakes, so only finite differences decide a verdict.

Each operator gets a tiny autograd graph of its own, on detached inputs. Between operators a gradient is kept for each
buffer, laid out as the buffer is, so that views and in-place writes need no more care here than in a replay.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._shadow import float64_ops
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
        self._graphs: dict[Op, _OpGraph] = {}

    def step(self, op: Op) -> None:
        floats = [measures.is_float(ref.dtype) and not ref.buffer.whole for ref in op.reads]
        if op.position not in self._positions or not any(floats) or self.holds.bypasses(op):
            super().step(op)
            return
        try:
            self._step_with_graph(op, floats)
        except float64_ops.NoFloat64Error:
            # Some arguments, such as the mask of fused attention, refuse to require a gradient.
            live_floats = [is_float and live for is_float, live in zip(floats, op.live, strict=True)]
            self._step_with_graph(op, live_floats)

    def _step_with_graph(self, op: Op, candidates: list[bool]) -> None:
        """Run an operator under autograd, which may follow the reads that are `candidates`."""
        tensors = self.held(op, [self.view(ref) for ref in op.reads])
        with torch.enable_grad():
            inputs, written = self._detach_reads(op, tensors, candidates)
            results, written = _run_under_autograd(op, tensors, written)
        made = [(ref, result) for ref, result in zip(op.outs, results, strict=False) if ref is not None]
        self._graphs[op] = _OpGraph(inputs, made + written)
        self.keep_results(op, [result.detach() for result in results])
        for ref, result in written:
            self.store(ref, result.detach().clone())

    def _detach_reads(
        self, op: Op, tensors: list[Tensor], candidates: list[bool]
    ) -> tuple[list[_OpInput], list[tuple[Ref, Tensor]]]:
        """Replace `tensors` with ones that start a graph. Returns its leaves, and the copies that `op` will write."""
        cuts = self.holds.reads.get(op, {})
        inputs: list[_OpInput] = []
        written: dict[Ref, Tensor] = {}
        for index, ref in enumerate(op.reads):
            tensor = tensors[index]
            if ref.buffer.written:  # autograd may save it, and a later operator would then change it
                tensor = tensor.clone()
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
        self, span: range, cotangents: Sequence[tuple[Mark, Tensor]], stops: Iterable[Mark], wanted: Mapping[Any, Ref]
    ) -> dict[Any, Tensor]:
        """The gradient of each wanted tensor at the start of `span`, under its key in `wanted`.

        Each cotangent enters at its mark. The gradient that reaches one of `stops` ends there, and is returned under
        that mark.
        """
        entering: dict[Mark, list[Tensor]] = {}
        for mark, cotangent in cotangents:
            entering.setdefault(mark, []).append(cotangent)
        gradients = _BufferGradients()
        with plain_arithmetic():
            found = self._walk_back(span, entering, set(stops), gradients)
            for key, ref in wanted.items():
                if not ref.buffer.whole:
                    found[key] = ref.view(gradients.of(ref.buffer))
        return found

    def _walk_back(
        self, span: range, entering: dict[Mark, list[Tensor]], stops: set[Mark], gradients: _BufferGradients
    ) -> dict[Any, Any]:
        """Take `gradients` from the end of `span` to its start. Returns what ended at each of `stops`."""
        stopped: dict[Any, Any] = {}
        for position in reversed(span):
            entry = self.tape.entries[position]
            if isinstance(entry, Op):
                self._pull_back(entry, gradients)
            elif isinstance(entry, Load):  # loaded values depend on nothing, so their gradient is dropped
                gradients.take(entry.ref)
            elif not entry.ref.buffer.whole:
                for cotangent in entering.get(entry, ()):
                    gradients.add(entry.ref, cotangent)
                if entry in stops:
                    stopped[entry] = gradients.stop_at(entry.ref)
        return stopped

    def _pull_back(self, op: Op, gradients: _BufferGradients) -> None:
        """Move the gradients of an operator's results to its reads."""
        graph = self._graphs.pop(op, None)
        if graph is None:
            return
        incoming = [gradients.take(ref, made_here=ref in op.outs) for ref, _ in graph.results]
        for read, gradient in zip(graph.inputs, _input_gradients(graph, incoming), strict=False):
            if gradient is None:
                continue
            if read.passes is not None:
                gradient = read.passes(measures.dense(gradient))
            gradients.add(read.ref, gradient)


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
