"""The shadow: a tape run again in float64, without any of the user's code.

A replay is steered in three ways. *Shifts* move its inputs, which is how a finite difference is taken. *Listeners* are
called with the tensor at a mark, and may read or overwrite it. *Holds* keep what is read through a cut from moving with
the shifts, so that the difference is the derivative as autograd sees it. `tape.py` defines the other words.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._numerics.folding import Tiled
from gradproof._run import memory, progress
from gradproof._shadow import float64_ops, schedule
from gradproof._shadow.excerpt import Excerpt
from gradproof._shadow.tape import Buffer, Load, Mark, Op, Ref, StopGradient, Tape
from gradproof._shadow.working_set import WorkingSet

Watch = defaultdict[Mark, list[Callable[[Tensor], object]]]
"""The listeners of a replay, by the mark at which they are called."""


Pattern = Tensor | Tiled | Callable[[], Tensor]
"""Some values, or a function that makes them whenever they are needed, so that they need not be held."""


def values_of(pattern: Pattern) -> Tensor:
    """The pattern as a tensor."""
    return pattern if isinstance(pattern, Tensor) else pattern()


class Shift(NamedTuple):
    """`amount` times a pattern, to add to a tensor that is older than the run."""

    ref: Ref
    pattern: Pattern
    amount: float

    def add_into(self, data: Tensor) -> None:
        """Apply it to the data of its tensor's buffer."""
        if isinstance(self.pattern, Tiled) and (view := self.ref.view(data)).is_contiguous() and not self.ref.neg:
            self.pattern.add_to(view, self.amount)
        else:
            self.ref.add_into(data, values_of(self.pattern), self.amount)


class Holds:
    """Keeps what is read through some cuts at its unperturbed value, which is how autograd sees it.

    Attributes:
        reads: For each operator, the cut that each held read goes through, by the read's index.
        values: What each held read was in the first pass.
        increments: What each operator that `bypasses` autograd added to its tensor in the first pass.
    """

    def __init__(self, cuts: Iterable[StopGradient]) -> None:
        self.reads: dict[Op, dict[int, StopGradient]] = {}
        self.values: dict[tuple[Op, int], Tensor] = {}
        self.increments: dict[Op, Tensor] = {}
        for cut in cuts:
            for op, index in cut.reads:
                self.reads.setdefault(op, {})[index] = cut

    def narrowed(self, cuts: Iterable[StopGradient]) -> "Holds":
        """Fewer cuts, with the same values."""
        result = Holds(cuts)
        result.values = self.values
        result.increments = self.increments
        return result

    def bypasses(self, op: Op) -> bool:
        """Whether `op` changes a tensor of the graph in place while autograd looks away, and so sees an identity.

        An example is `x.data.clamp_(0, 1)`.
        """
        held = self.reads.get(op)
        if not held or len(op.writes) != 1:
            return False
        all_live_reads_held = all(index in held for index, live in enumerate(op.live) if live)
        return all_live_reads_held and any(op.reads[index] == op.writes[0] for index in held)


@contextmanager
def plain_arithmetic() -> Iterator[None]:
    """Shield our own arithmetic from the caller's autocast and gradient mode."""
    with torch.no_grad(), _torch.no_autocast():
        yield


class Replay:
    """One pass over a tape.

    Args:
        tape: What to run.
        shifts: Perturbations of the tensors that are older than the run.
        watch: What to call with the tensor at each of some marks. It may change the tensor in place, and must copy
            what it keeps, as `store` does.
        holds: Cuts to hold. The first pass that meets a held read sets its value.
    """

    def __init__(
        self,
        tape: Tape,
        shifts: Iterable[Shift] = (),
        watch: Mapping[Mark, Sequence[Callable[[Tensor], object]]] | None = None,
        holds: Holds | None = None,
    ) -> None:
        self.tape = tape
        self.holds = holds or Holds(())
        self._watch = {} if watch is None else watch
        self.data = WorkingSet(self.start, self.can_restart, schedule.room_for_idle(tape))
        self._shifts: dict[Buffer, list[Shift]] = {}
        for shift in shifts:
            self._shifts.setdefault(shift.ref.buffer, []).append(shift)

    def run(self, end: int | None = None) -> None:
        """Run the entries before `end`, or all."""
        self._take(schedule.steps(self.tape, len(self.tape.entries) if end is None else end), {})

    def run_excerpt(self, excerpt: Excerpt, *, backward: bool) -> None:
        """Run a part of the tape, or only the forward of that."""
        self._take(excerpt.steps(backward=backward), excerpt.sources)

    def _take(self, steps: Iterable[schedule.Step], sources: Mapping[Load, Callable[[], Tensor]]) -> None:
        with plain_arithmetic():
            for entry, finished, idle in steps:
                if isinstance(entry, Mark):
                    for listener in self._watch.get(entry, ()):
                        listener(self.view(entry.ref))
                elif isinstance(entry, Load):
                    self._load(entry.ref, sources[entry]() if entry in sources else entry.data)
                else:
                    progress.reach(entry.place.stack, backward=entry.position >= self.tape.forward_end)
                    self.step(entry)
                for buffer in finished:
                    self.data.discard(buffer)
                for buffer in idle:
                    self.data.shelve(buffer)
                self.data.trim()

    def view(self, ref: Ref) -> Tensor:
        """A tensor as it is at this point of the pass."""
        return ref.view(self.data[ref.buffer])

    def _load(self, ref: Ref, real: Tensor) -> None:
        self.store(ref, real.to(measures.wide_dtype(real.dtype), copy=True))

    def step(self, op: Op) -> None:
        """Run one operator."""
        tensors = [self.view(ref) for ref in op.reads]
        if self.holds.bypasses(op):
            self._bypass(op, tensors)
        else:
            self.keep_results(op, self.compute(op, self.held(op, tensors)))

    def compute(self, op: Op, tensors: list[Tensor]) -> list[Tensor]:
        """The results of one operator."""
        return float64_ops.run(op, tensors)

    def held(self, op: Op, tensors: list[Tensor]) -> list[Tensor]:
        """The reads of `op`, with the held ones put back to what they were in the first pass."""
        for index, cut in self.holds.reads.get(op, {}).items():
            now = tensors[index]
            if (op, index) not in self.holds.values:
                self.holds.values[op, index] = now.clone()
                continue
            before = self.holds.values[op, index]
            value = before if cut.passes is None else before + cut.passes(now - before)
            tensors[index] = now.copy_(value) if op.reads[index] in op.writes else value
        return tensors

    def keep_results(self, op: Op, results: list[Tensor]) -> None:
        """Put the new tensors of an operator in their buffers."""
        for number, (ref, result) in enumerate(zip(op.outs, results, strict=False)):
            if ref is None:
                continue
            if ref.buffer.whole or result.shape == ref.shape:
                self.store(ref, result)
                continue
            # A further result of another shape is a workspace, and can be done without. Empty indices cannot: some
            # kernels give the indices that their backward needs only while autograd is watching.
            dispensable = number > 0 and (result.numel() > 0 or measures.is_float(ref.dtype))
            if not dispensable:
                raise float64_ops.NoFloat64Error(_torch.schema(op.func).name, "its result has another shape in float64")

    def store(self, ref: Ref, value: Tensor) -> None:
        """Make `value` the contents of `ref`, without a copy where the layout allows."""
        buffer = ref.buffer
        if buffer.whole:
            self.data[buffer] = value
            return
        dtype = measures.wide_dtype(buffer.dtype)
        still_empty = buffer not in self.data and buffer.initial is None
        if still_empty and _has_layout_of(ref, value, buffer.size * dtype.itemsize):
            self.data[buffer] = memory.flat(value.untyped_storage(), dtype)
        else:
            overwrite(self.view(ref), value)

    def _bypass(self, op: Op, tensors: list[Tensor]) -> None:
        """Make the operator the addition of a constant, whose derivative is the identity that autograd sees."""
        target = self.view(op.writes[0])
        if op in self.holds.increments:
            target.add_(self.holds.increments[op])
            return
        before = target.clone()
        self.compute(op, self.held(op, tensors))
        self.holds.increments[op] = target - before

    def can_restart(self, buffer: Buffer) -> bool:
        """Whether a buffer that no listener has written to holds what `start` would give again."""
        return buffer.is_constant

    def start(self, buffer: Buffer) -> Tensor:
        """What a buffer holds when the pass first meets it."""
        dtype = measures.wide_dtype(buffer.dtype)
        if buffer.initial is None:
            return torch.zeros(buffer.size, dtype=dtype, device=buffer.device)
        if buffer.whole:
            data = buffer.initial.to(dtype, copy=True)
        else:
            data = memory.converted(buffer.initial, dtype)
            if len(data) < buffer.size:  # the run made the storage larger
                data = torch.cat([data, data.new_zeros(buffer.size - len(data))])
        for shift in self._shifts.get(buffer, ()):
            shift.add_into(data)
        return data


def _has_layout_of(ref: Ref, value: Tensor, nbytes: int) -> bool:
    """Whether the storage of `value` can serve as the buffer of `ref`, which needs `nbytes`."""
    return (
        _torch.is_dense(value)
        and value.dtype == measures.wide_dtype(ref.dtype)
        and (value.stride(), value.storage_offset()) == (ref.stride, ref.offset)
        and (value.is_conj(), value.is_neg()) == (ref.conj, ref.neg)
        and value.untyped_storage().nbytes() == nbytes
    )


def store(found: MutableMapping[Mark, Tensor], mark: Mark, value: Tensor) -> None:
    """A listener that keeps the tensor at a mark, safe from whatever the rest of the pass computes."""
    value = measures.dense(value)
    found[mark] = value.clone() if mark.ref.buffer.written else value


def store_copy(found: MutableMapping[Mark, Tensor], mark: Mark, value: Tensor) -> None:
    """Like `store`, for a pass in which other listeners may overwrite the same memory."""
    found[mark] = measures.dense(value).clone()


def overwrite(target: Tensor, value: Tensor) -> None:
    """Copy into a tensor, even an expanded one."""
    for dim, (size, stride) in enumerate(zip(target.shape, target.stride(), strict=True)):
        if size > 1 and stride == 0:
            target = target.narrow(dim, 0, 1)
            value = value.narrow(dim, 0, 1)
    target.copy_(value)
