"""Forward-mode derivatives: the tangents of dual numbers against finite differences in the shadow."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradproof import _torch
from gradproof._gradients import step_search
from gradproof._gradients.accuracy import HARMLESS
from gradproof._gradients.verdict import CONSTANTS
from gradproof._numerics import measures, patterns
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run import frames, tree, user_code
from gradproof._run.frames import Line
from gradproof._run.subject import Subject, float_outputs
from gradproof._shadow.recorder import Recorder
from gradproof._shadow.recording import Recording
from gradproof._shadow.replay import Replay, Shift, store
from gradproof._shadow.tape import Mark, Place, Tape

_STEP = 2.0**-25
_STEP_OFF = 1e-4


class _Dual(NamedTuple):
    """A result with its tangent: an output, or the result of a custom forward."""

    name: str
    value: Mark
    tangent: Mark | None
    place: Place | None = None
    line: Line | None = None


def check(subject: Subject, recording: Recording, exact: bool, builder: ReportBuilder) -> None:
    """Check the tangents. Without `exact`, as with opaque kernels, they are held to the backward's gradients."""
    movable = {id(tensor) for _, tensor in subject.arguments}
    movable |= {id(parameter) for root in subject.sites.roots.values() for parameter in root.parameters()}
    leaves = [leaf for leaf in recording.leaves if id(leaf.tensor) in movable and not leaf.value.ref.overlaps()]
    if not leaves:
        builder.doubt("Forward mode needs a tensor argument or a parameter that requires a gradient.")
        return
    tangents = {
        id(leaf.tensor): measures.random_signs(leaf.tensor, subject.generator) * (measures.rms(leaf.tensor) or 1.0)
        for leaf in leaves
    }
    judge = _in_shadow if exact else _against_backward
    try:
        fault = judge(subject, recording, tangents, builder)
        if fault is None:
            return
        alone = leaves[:8] if len(leaves) > 1 else []
        zeros = {key: torch.zeros_like(tangent) for key, tangent in tangents.items()}
        each = [zeros | {id(leaf.tensor): tangents[id(leaf.tensor)]} for leaf in alone]
        names = [
            leaf.name for leaf, one in zip(alone, each, strict=True) if judge(subject, recording, one, ReportBuilder())
        ]
    except user_code.SubjectError as error:
        builder.doubt(f"Forward mode cannot run. {error}")
        return
    builder.findings.append(fault(tuple(names) or tuple(leaf.name for leaf in leaves)))


Fault = Callable[[tuple[str, ...]], Finding]


@contextmanager
def _duals(subject: Subject, tangents: dict[int, Tensor]) -> Iterator[tuple[Any, Any]]:
    """The arguments as dual numbers, with the parameters swapped for dual numbers meanwhile."""
    made: dict[int, Tensor] = {}

    def dual(tensor: Tensor) -> Tensor:
        if id(tensor) in tangents and id(tensor) not in made:
            made[id(tensor)] = forward_ad.make_dual(tensor, tangents[id(tensor)].clone())
        return made.get(id(tensor), tensor)

    with forward_ad.dual_level(), ExitStack() as stack:
        for module in {module for root in subject.sites.roots.values() for module in root.modules()}:
            table = _torch.own_parameters(module)
            stack.callback(table.update, dict(table))
            table.update({name: dual(tensor) for name, tensor in table.items() if tensor is not None})
        yield tree.replace((subject.args, subject.kwargs), dual)


class _DualWatcher(_torch.FunctionListener):
    """Marks each dual number on the tape: the results of custom forwards as they appear, and then the outputs."""

    def __init__(self, recorder: Recorder) -> None:
        self.duals: list[_Dual] = []
        self._recorder = recorder
        self._last: tuple[_torch.FunctionCall, Place] | None = None

    def add(self, name: str, value: Tensor, tangent: Tensor | None, *where: Any) -> None:
        dense = tangent is not None and _torch.is_dense(tangent)
        mark = self._recorder.mark
        self.duals.append(_Dual(name, mark(value), mark(tangent) if tangent is not None and dense else None, *where))

    @contextmanager
    def around_forward(self, call: _torch.FunctionCall) -> Iterator[None]:
        place = self._recorder.place()
        yield
        self._last = call, place

    def after_jvp(self, node: Any, tangents: Any) -> None:
        if self._last is None or self._last[0].node is not node or self._recorder.inside is not None:
            return
        call, place = self._last
        tangents = tangents if isinstance(tangents, tuple) else (tangents,)
        for number, output in call.outputs.items():
            if number < len(tangents):  # torch refuses too few in a moment
                self.add(
                    call.function.__name__,
                    output,
                    tangents[number],
                    place,
                    frames.definition(call.function.jvp),
                )


def _record(subject: Subject, recording: Recording, tangents: dict[int, Tensor]) -> tuple[Tape, list[_Dual], Any]:
    subject.guard.reset()
    recorder = Recorder(subject.guard, subject.sites, recording.options)
    watcher = _DualWatcher(recorder)
    with recorder.recording(), _torch.FUNCTIONS.installed_if_working(watcher):
        with recorder.paused():
            for leaf in recording.leaves:
                recorder.meet(leaf.tensor)
        with _duals(subject, tangents) as (args, kwargs), subject.followed():
            for name, output in float_outputs(subject.call(args, kwargs)):
                value, tangent = forward_ad.unpack_dual(output)
                if output.requires_grad or tangent is not None:
                    watcher.add(name, value, tangent)
    refs = {key: node.outputs[0].ref for key, (_, node) in recorder.graph.leaves.items()}
    return recorder.tape, watcher.duals, refs


def _in_shadow(
    subject: Subject, recording: Recording, tangents: dict[int, Tensor], builder: ReportBuilder
) -> Fault | None:
    tape, duals, refs = _record(subject, recording, tangents)
    offsets = {key: measures.random_signs(t, subject.generator) * measures.rms(t) for key, t in tangents.items()}

    def values(offset: float, step: float) -> dict[Mark, Tensor]:
        found: dict[Mark, Tensor] = {}
        marks = [mark for dual in duals for mark in dual[1:3] if mark is not None]
        shifts = [Shift(refs[key], tangent, step) for key, tangent in tangents.items()]
        shifts += [Shift(refs[key], pattern, offset) for key, pattern in offsets.items()]
        Replay(tape, shifts, {mark: [partial(store, found, mark)] for mark in marks}).run()
        return found

    def wrong(offset: float) -> tuple[list[tuple[_Dual, Tensor, Tensor]], float]:
        centre, ahead, behind = (values(offset, step) for step in (0.0, _STEP, -_STEP))
        faults, coarsest = [], 0.0
        for dual in duals:
            value, up, down = centre[dual.value], ahead[dual.value], behind[dual.value]
            slope, bend = (measures.finite(part / (2 * _STEP)) for part in (up - down, up + down - 2 * value))
            got = (
                torch.zeros_like(slope)
                if dual.tangent is None
                else torch.where(value.isfinite(), centre[dual.tangent], 0)
            )
            typical = float(bend.abs().median()) if bend.numel() else 0.0
            floor = 30 * typical + 2.0**-48 * measures.rms(value) / _STEP + CONSTANTS * measures.rms(slope)
            off = ~((got - slope).abs() <= 6 * bend.abs() + CONSTANTS * slope.abs() + floor)
            if off.any():
                faults.append((dual, got, torch.where(off, slope, got)))
            if dual.place is None and measures.rms(got):
                coarsest = max(coarsest, floor / measures.rms(got))
        return (faults if any(dual.place is None for dual, _, _ in faults) else []), coarsest

    faults, resolution = wrong(0.0)
    if faults or resolution > step_search.COARSEST:  # at a kink, any one-sided slope is fair
        faults, resolution = wrong(_STEP_OFF)
    if not faults:
        if resolution > step_search.COARSEST:
            builder.doubt("Finite differences cannot resolve the forward-mode tangents at these inputs. Try others.")
        builder.compared(max(resolution, CONSTANTS))
        return None
    dual, got, expected = faults[0]
    cause = patterns.find(got, expected, [(name, tuple(tensor.shape)) for name, tensor in subject.arguments]).describe()
    what = f"that {dual.name}.jvp returns" if dual.place else f"of {dual.name}"
    line = dual.line or (dual.place.line if dual.place else None)
    return lambda names: Finding(
        kind=Kind.WRONG_TANGENT,
        message=f"The forward-mode tangent {what} {cause}.",
        site=dual.place.site if dual.place else None,
        names=names,
        phase="forward",
        source=str(line) if line else None,
        evidence={"tensor": f"the tangent of {dual.name}", **measures.worst_element(got, expected), "cause": cause},
    )


def _against_backward(
    subject: Subject, recording: Recording, tangents: dict[int, Tensor], builder: ReportBuilder
) -> Fault | None:
    subject.guard.reset()
    with _duals(subject, tangents) as (args, kwargs):
        outputs = dict(float_outputs(subject.call(args, kwargs)))
        results = [forward_ad.unpack_dual(outputs[name]).tangent for name in subject.output_names]
    pairs = [(seed, t) for seed, t in zip(subject.cotangents or (), results, strict=True) if t is not None]
    got = sum(measures.dot(seed, measures.finite(tangent)) for seed, tangent in pairs)
    moved = [
        (gradient, tangents[id(leaf.tensor)])
        for leaf, gradient in zip(recording.leaves, recording.native.gradients, strict=True)
        if gradient is not None and id(leaf.tensor) in tangents
    ]
    expected = sum(measures.dot(*pair) for pair in moved)
    scale = measures.total(measures.norm(gradient) * measures.rms(tangent) for gradient, tangent in moved)
    share = max(HARMLESS, 16 * measures.eps(recording.lowest_dtype))
    if abs(got - expected) <= share * scale:
        builder.compared(share)
        return None
    return lambda names: Finding(
        kind=Kind.WRONG_TANGENT,
        message=f"Forward mode and the backward disagree: along a random direction one gives a slope of {got:.6g}, "
        f"the other {expected:.6g}. Look at the jvp of the custom operators.",
        names=names,
        phase="forward",
        evidence={"got": got, "expected": expected},
    )
