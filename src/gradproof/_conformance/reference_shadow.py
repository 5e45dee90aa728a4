"""A reference's recorded operators, replayed in float64: exactly, or with random rounding errors."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from gradproof._conformance import calling
from gradproof._conformance.calling import OpResults
from gradproof._conformance.cases import OpArguments
from gradproof._numerics import measures
from gradproof._run import user_code
from gradproof._run.guard import Guard
from gradproof._run.subject import Subject
from gradproof._shadow import rounding, schedule
from gradproof._shadow.float64_ops import NoFloat64Error
from gradproof._shadow.options import Options
from gradproof._shadow.recording import Recording, record, wider_options
from gradproof._shadow.replay import Replay, Watch, store
from gradproof._shadow.tape import Load, Mark, Op

_ELEMENTS_PER_OPERATOR = 1000
"""Replaying one operator takes about as long as working on this many elements."""


class RandomReferenceError(Exception):
    """The reference draws random numbers, so no kernel can be held to its values."""


class ReferenceShadow:
    """One recorded forward and backward of a reference.

    Attributes:
        exact: The results of its replay in float64.
        native: The results of the real run.
        elements: The most that a replay holds at once, or for a long loop what would take as much time.

    Args:
        eps: The precision of the case.

    Raises:
        NoFloat64Error: One of its operators cannot run in float64.
    """

    def __init__(self, recording: Recording, inputs: OpArguments, eps: float) -> None:
        self._recording = recording
        self._eps = eps
        self._marks: list[Mark | None] = [output.value for output in recording.outputs]
        self.native: OpResults = [*recording.native.outputs]
        leaf_numbers = {id(leaf.tensor): number for number, leaf in enumerate(recording.leaves)}
        for tensor in inputs.tensors:
            number = leaf_numbers.get(id(tensor))
            self._marks.append(None if number is None else recording.leaves[number].gradient)
            self.native.append(None if number is None else recording.native.gradients[number])

        tape = recording.tape
        self.exact = self._results_of(lambda watch: Replay(tape, (), watch))
        self.elements = max(schedule.peak_elements(tape), _ELEMENTS_PER_OPERATOR * len(tape.entries))

    def with_rounding(
        self, add_errors: rounding.RoundingErrors, *, round_operators: bool, nudge_inputs: bool
    ) -> OpResults:
        """The results with random errors in the operators' arithmetic, in the inputs, or in both."""
        plan = self._rounding_plan if round_operators else {}
        nudged = {leaf.value.ref.buffer for leaf in self._recording.leaves} if nudge_inputs else set()
        return self._results_of(
            lambda watch: rounding.RoundedReplay(self._recording.tape, watch, add_errors, plan, nudged)
        )

    @functools.cached_property
    def _rounding_plan(self) -> Mapping[Op, rounding.Rounding]:
        """How each operator rounds. Only what depends on the arguments or the cotangents does."""
        tape = self._recording.tape
        from_outside = {ref.buffer for op in tape.ops() for ref in op.reads if ref.buffer.key is not None}
        sources = [buffer for buffer in from_outside if buffer.dtype.is_floating_point]
        sources += [output.seed.ref.buffer for output in self._recording.outputs]
        return rounding.plan_rounding(tape, sources, self._eps)

    def _results_of(self, make_replay: Callable[[Watch], Replay]) -> OpResults:
        values: dict[Mark, Tensor] = {}
        watch: Watch = defaultdict(list)
        for mark in filter(None, self._marks):
            watch[mark] = [functools.partial(store, values, mark)]
        make_replay(watch).run()
        return [None if mark is None else values[mark] for mark in self._marks]


def record_reference(
    reference: Callable[..., Any],
    inputs: OpArguments,
    written: Sequence[int],
    cotangents: list[Tensor],
    seed: int,
    eps: float,
) -> ReferenceShadow | None:
    """The reference's shadow on these inputs. None if some of its work cannot be recorded or replayed.

    Raises:
        RandomReferenceError: It draws random numbers.
    """
    inputs = inputs.replaced(inputs.fresh_leaves())
    options = Options(soften=False)  # softened masks serve finite differences, but here the values themselves count
    with Guard(seed) as guard:
        subject = _AllOutputs(reference, inputs, written, cotangents, guard)
        for _ in range(2):  # the second recording works around an operator that has no float64
            try:
                recording = record(subject, options)
            except user_code.SubjectError:
                return None
            if not _is_replayable(recording):
                return None
            try:
                return ReferenceShadow(recording, inputs, eps)
            except NoFloat64Error as error:
                options = wider_options(options, error)
    return None


def _is_replayable(recording: Recording) -> bool:
    """Whether a replay computes every floating-point value, instead of loading one that the real run rounded."""
    loads = [entry for entry in recording.tape.entries if isinstance(entry, Load)]
    if any(load.random for load in loads):
        raise RandomReferenceError
    return not any(measures.is_float(load.ref.dtype) for load in loads)


class _AllOutputs(Subject):
    """The reference with all of its outputs, whether they carry a gradient or not."""

    def __init__(
        self,
        reference: Callable[..., Any],
        inputs: OpArguments,
        written: Sequence[int],
        cotangents: list[Tensor],
        guard: Guard,
    ) -> None:
        super().__init__(reference, inputs.args, inputs.kwargs, guard, 0)
        self.cotangents = cotangents
        self._written = written

    def forward(self, around_root: Callable[..., Any] | None = None) -> list[Tensor]:
        outputs = calling.forward(self.function, OpArguments(self.args, self.kwargs), self._written, "The reference")
        return [measures.dense(output) for output in outputs]
