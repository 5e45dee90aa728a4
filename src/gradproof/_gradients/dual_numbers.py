"""Runs a subject in forward mode, where each tensor is a dual number: a value with its tangent."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from gradproof import _torch
from gradproof._run import frames, tree
from gradproof._run.frames import Line
from gradproof._run.subject import Subject
from gradproof._shadow.recorder import TapeRecorder
from gradproof._shadow.recording import Recording
from gradproof._shadow.tape import Mark, Place, Ref, Tape

Tangents = dict[int, Tensor]
"""The tangent that each leaf starts with, by the `id` of the leaf."""


@dataclass(frozen=True)
class DualResult:
    """An output of the subject, or a result of a custom forward, with its tangent.

    Attributes:
        name: That of the output, or of the Function.
        place: Where the Function was called. None for an output.
        line: Where its `jvp` is defined, or else where it was called.
    """

    name: str
    value: Mark
    tangent: Mark | None
    place: Place | None = None
    line: Line | None = None

    @property
    def is_output(self) -> bool:
        """Whether the subject returns it."""
        return self.place is None


@dataclass(frozen=True)
class DualRecording:
    """A forward with its tangents on a tape. `results` are in the order of the run, and `leaves` go by `id`."""

    tape: Tape
    results: list[DualResult]
    leaves: dict[int, Ref]


def output_tangents(subject: Subject, tangents: Tangents) -> list[Tensor | None]:
    """The tangent of each output, from a real run."""
    subject.guard.reset()
    with _dual_arguments(subject, tangents) as (args, kwargs):
        outputs = dict(subject.all_outputs(args, kwargs))
        return [forward_ad.unpack_dual(outputs[name]).tangent for name in subject.output_names]


def record(subject: Subject, recording: Recording, tangents: Tangents) -> DualRecording:
    """Record a run in forward mode, with the leaves and options of the `recording` of its backward."""
    subject.guard.reset()
    recorder = TapeRecorder(subject.guard, subject.sites, recording.options)
    watcher = _DualWatcher(recorder)
    with recorder.recording(), _torch.FUNCTIONS.installed_if_working(watcher):
        with recorder.paused():
            for leaf in recording.leaves:
                recorder.meet(leaf.tensor)
        with _dual_arguments(subject, tangents) as (args, kwargs), subject.followed():
            for name, output in subject.all_outputs(args, kwargs):
                value, tangent = forward_ad.unpack_dual(output)
                if output.requires_grad or tangent is not None:
                    watcher.add(name, value, tangent)
    leaves = {key: node.outputs[0].ref for key, (_, node) in recorder.graph.leaves.items()}
    return DualRecording(recorder.tape, watcher.results, leaves)


@contextmanager
def _dual_arguments(subject: Subject, tangents: Tangents) -> Iterator[tuple[Any, Any]]:
    """The args and kwargs as dual numbers, with the parameters swapped for dual numbers meanwhile."""
    made: dict[int, Tensor] = {}

    def dual(tensor: Tensor) -> Tensor:
        if id(tensor) in tangents and id(tensor) not in made:
            made[id(tensor)] = forward_ad.make_dual(tensor, tangents[id(tensor)].clone())
        return made.get(id(tensor), tensor)

    with forward_ad.dual_level(), ExitStack() as stack:
        for module in {module for root in subject.sites.roots.values() for module in root.modules()}:
            parameters = _torch.own_parameters(module)
            stack.callback(parameters.update, dict(parameters))
            parameters.update({name: dual(tensor) for name, tensor in parameters.items() if tensor is not None})
        yield tree.replace((subject.args, subject.kwargs), dual)


class _DualWatcher(_torch.FunctionListener):
    """Marks dual numbers on the tape, and by itself those that custom forwards return."""

    def __init__(self, recorder: TapeRecorder) -> None:
        self.results: list[DualResult] = []
        self._recorder = recorder
        self._last_call: tuple[_torch.FunctionCall, Place] | None = None

    def add(
        self, name: str, value: Tensor, tangent: Tensor | None, place: Place | None = None, line: Line | None = None
    ) -> None:
        value_mark = self._recorder.mark(value)
        tangent_mark = self._recorder.mark(tangent) if tangent is not None and _torch.is_dense(tangent) else None
        self.results.append(DualResult(name, value_mark, tangent_mark, place, line))

    @contextmanager
    def around_forward(self, call: _torch.FunctionCall) -> Iterator[None]:
        place = self._recorder.place()
        yield
        self._last_call = call, place

    def after_jvp(self, node: Any, tangents: Any) -> None:
        if self._last_call is None or self._recorder.inside is not None:
            return
        call, place = self._last_call
        if call.node is not node:  # torch calls a Function's jvp right after its forward
            return
        if not isinstance(tangents, tuple):
            tangents = (tangents,)
        line = frames.definition(call.function.jvp) or place.line
        for number, output in call.outputs.items():
            if number < len(tangents):  # if there are too few, torch is about to raise
                self.add(call.function.__name__, output, tangents[number], place, line)
