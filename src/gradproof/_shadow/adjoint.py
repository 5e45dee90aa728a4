"""A second opinion on a gradient: the tape's forward, differentiated operator by operator with torch's formulas.

It goes through custom forwards and ignores custom backwards and hooks, so it gives every element of the gradient
that they should have produced. It shares torch's own mistakes, so only finite differences decide a verdict.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._shadow import float64_ops
from gradproof._shadow.replay import Replay, plain_arithmetic
from gradproof._shadow.tape import Buffer, Load, Mark, Op, Ref

_Input = tuple[Ref, Tensor, Callable[[Tensor], Tensor] | None]


class _Step(NamedTuple):
    inputs: list[_Input]
    results: list[tuple[Ref, Tensor]]


class Adjoint(Replay):
    """A replay that can be swept backwards, within the given spans of the tape."""

    def __init__(self, *args: Any, spans: Iterable[range], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._positions = {position for span in spans for position in span}
        self._steps: dict[Op, _Step] = {}

    def step(self, op: Op) -> None:
        floats = [measures.is_float(ref.dtype) and not ref.buffer.whole for ref in op.reads]
        if op.position not in self._positions or not any(floats) or self.holds.bypasses(op):
            return super().step(op)
        try:
            self._tracked(op, floats)
        except (
            float64_ops.NoFloat64Error
        ):  # some arguments, such as the mask of fused attention, refuse to require a gradient
            self._tracked(op, [floating and live for floating, live in zip(floats, op.live, strict=True)])

    def _tracked(self, op: Op, floats: list[bool]) -> None:
        """Run an operator under autograd, which follows the reads that are marked."""
        held = self.holds.reads.get(op, {})
        tensors = self.held(op, [self.view(ref) for ref in op.reads])
        inputs: list[_Input] = []
        written: list[tuple[Ref, Tensor]] = []
        with torch.enable_grad():
            for index, ref in enumerate(op.reads):
                if ref.buffer.written:
                    tensors[index] = tensors[index].clone()
                passes = held[index].passes if index in held else None
                untouched = ref.buffer.initial is not None and not (ref.buffer.live or ref.buffer.written)
                constant = passes is None if index in held else untouched
                if floats[index] and not constant and not (ref in op.writes and not ref.buffer.live):
                    tensors[index] = tensors[index].detach().requires_grad_()
                    inputs.append((ref, tensors[index], passes))
                if ref in op.writes and all(ref != other for other, _ in written):
                    tensors[index] = tensors[index].clone()
                    written.append((ref, tensors[index]))
            results, written = _differentiable(op, tensors, written)
        made = [(ref, result) for ref, result in zip(op.outs, results, strict=False) if ref is not None]
        self._steps[op] = _Step(inputs, made + written)
        self.keep_results(op, [result.detach() for result in results])
        for ref, result in written:
            self.store(ref, result.detach().clone())

    def sweep(
        self, span: range, cotangents: Sequence[tuple[Mark, Tensor]], stops: Iterable[Mark], wanted: Mapping[Any, Ref]
    ) -> dict[Any, Tensor]:
        """The gradient of each wanted tensor at the start of `span`.

        Each seed enters at its mark. The gradient that reaches one of `stops` ends there, and is returned under it.
        """
        grads: dict[Buffer, Tensor] = {}

        def room(buffer: Buffer) -> Tensor:
            if buffer not in grads:
                grads[buffer] = torch.zeros(buffer.size, dtype=torch.float64, device=buffer.device)
            return grads[buffer]

        def take(ref: Ref, last: bool = False) -> Tensor | None:
            if ref.buffer not in grads or ref.buffer.whole:
                return None
            if last and not ref.buffer.written:
                return ref.view(grads.pop(ref.buffer))
            view = ref.view(grads[ref.buffer])
            value = view.clone()
            view.zero_()
            return value

        entering: dict[Mark, list[Tensor]] = {}
        for mark, seed in cotangents:
            entering.setdefault(mark, []).append(seed)
        stopped = set(stops)
        found: dict[Any, Any] = {}
        with plain_arithmetic():
            for position in reversed(span):
                entry = self.tape.entries[position]
                if isinstance(entry, Mark) and not entry.ref.buffer.whole:
                    for seed in entering.get(entry, ()):
                        entry.ref.add_into(room(entry.ref.buffer), seed)
                    if entry in stopped:
                        room(entry.ref.buffer)
                        found[entry] = take(entry.ref)
                elif isinstance(entry, Load):
                    take(entry.ref)
                elif isinstance(entry, Op) and entry in self._steps:
                    inputs, results = self._steps.pop(entry)
                    flowing = [(result, take(ref, last=ref in entry.outs)) for ref, result in results]
                    for (ref, _, passes), grad in zip(inputs, _pull(inputs, flowing), strict=False):
                        if grad is not None:
                            ref.add_into(room(ref.buffer), grad if passes is None else passes(measures.dense(grad)))
            return found | {key: ref.view(room(ref.buffer)) for key, ref in wanted.items() if not ref.buffer.whole}


def _differentiable(
    op: Op, tensors: list[Tensor], written: list[tuple[Ref, Tensor]]
) -> tuple[list[Tensor], list[tuple[Ref, Tensor]]]:
    """Run an operator under autograd, which refuses `out=`."""
    functional = float64_ops.without_out(op)
    if functional is None:
        return float64_ops.run(op, tensors), written
    results = float64_ops.run(functional, tensors[: len(functional.reads)])
    return results, list(zip(op.writes, results, strict=False))


def _pull(inputs: list[_Input], flowing: list[tuple[Tensor, Tensor | None]]) -> Sequence[Tensor | None]:
    pairs = [(result, grad) for result, grad in flowing if grad is not None and result.requires_grad]
    if not pairs or not inputs:
        return ()
    results, grads = zip(*pairs, strict=True)
    try:
        return torch.autograd.grad(results, [tensor for _, tensor, _ in inputs], grads, allow_unused=True)
    except RuntimeError as error:
        raise float64_ops.NoFloat64Error("autograd", str(error)) from error
