"""Is the formula right? Chooses the points and directions that settle it, kinks included."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradproof._gradients import directions, step_search
from gradproof._gradients.shadow import Direction, Point, Shadow, Source
from gradproof._gradients.step_search import Probe, climb
from gradproof._numerics import measures
from gradproof._report.words import listing
from gradproof._shadow.float64_ops import NoFloat64Error

CONSTANTS = 2e-6
"""A backward may be off by this much in every element: its constants are often written to 7 digits."""

_STEP_OFF = 1e-4
_TRIALS = 10


@dataclass
class Verdict:
    """The probe that decided, and what is worth saying about it."""

    probe: Probe
    resolution: float
    notes: list[str] = field(default_factory=list)
    only_at_point: bool = False

    @property
    def fails(self) -> bool:
        """Whether the gradient is wrong."""
        return self.probe.outcome == "differs"

    @property
    def holds(self) -> bool:
        """Whether the gradient is right."""
        return self.probe.outcome in ("agrees", "zero")


def judge(shadow: Shadow, point: Point, generator: torch.Generator) -> Verdict:
    """Decide whether the backward is the derivative of the forward."""
    verdict = _at_random(shadow, point, generator)
    if verdict.probe.outcome == "agrees":
        verdict = _quiet_tensors(shadow, verdict, generator)
    if verdict.probe.outcome == "zero":
        verdict.notes.append("The gradient is zero, and finite differences agree. Other inputs would show more.")
    if shadow.recording.user_backward and (verdict.holds or verdict.fails):
        verdict = _by_element(shadow, verdict)
    return verdict


def reference(shadow: Shadow, point: Point) -> dict[Source, Tensor]:
    """The second opinion on each gradient, where there is one."""
    try:
        found = shadow.reference(point)
    except NoFloat64Error:
        return {}
    return {source: gradient for source, gradient in found.items() if measures.all_finite(gradient)}


def tolerance(shadow: Shadow) -> float:
    """The relative error in one element that is not yet a fault."""
    return max([CONSTANTS, *(node.literal_eps / 2 for node in shadow.tape.nodes)])


def excess(got: Tensor | None, expected: Tensor, share: float, floor: float = 0.0) -> Tensor:
    """For each element, its error in units of what is tolerated."""
    error = (expected if got is None else got - expected).abs()
    return error / expected.abs().add_(measures.rms(expected)).mul_(share).add_(floor + 1e-300)


def mismatches(shadow: Shadow, point: Point, expected: dict[Source, Tensor]) -> dict[Source, float]:
    """The sources whose gradient is not the expected one, the worst first, with how far off each is."""
    loudest = max((measures.rms(gradient) for gradient in expected.values()), default=0.0)
    worst = {
        source: measures.peak(excess(point.gradient(source), gradient, tolerance(shadow), 1e-11 * loudest))
        for source, gradient in expected.items()
    }
    return {source: worst[source] for source in sorted(worst, key=worst.__getitem__, reverse=True) if worst[source] > 1}


def _at_random(shadow: Shadow, point: Point, generator: torch.Generator) -> Verdict:
    probe = climb(shadow, point, directions.balanced(shadow, point, generator))
    at_edge = probe.outcome == "undefined"
    if at_edge:
        probe = climb(shadow, point, directions.relative(shadow, point, generator))
    sharp = probe.outcome == "agrees" and not (probe.kinked and probe.resolution > step_search.SHARP)
    if sharp or probe.outcome == "zero":
        return Verdict(probe, probe.resolution, [_AT_EDGE] * at_edge)

    near, faded = _step_off(shadow, point, generator, at_edge)
    beside = climb(shadow, near, (directions.relative if at_edge else directions.balanced)(shadow, near, generator))
    if probe.outcome == "differs" and _smooth(shadow, probe, generator, 1 if beside.outcome == "differs" else _TRIALS):
        return Verdict(probe, probe.resolution, only_at_point=beside.outcome == "agrees" and not faded)
    if beside.outcome == "differs":
        return Verdict(beside, beside.resolution)
    trusted = beside.outcome in ("agrees", "zero")
    if trusted and faded:  # beside the point these have no gradient left to check
        alone = climb(shadow, point, directions.balanced(shadow, point, generator, faded))
        if alone.outcome == "differs" and _smooth(shadow, alone, generator, _TRIALS):
            return Verdict(alone, alone.resolution)
        trusted = alone.outcome == "agrees"
    reached = [source for source in shadow.sources if source.gradient is not None]
    if trusted and 0 < len(reached) < len(shadow.sources):  # such as labels, beside which lies another function
        alone = climb(shadow, point, directions.balanced(shadow, point, generator, reached))
        if alone.outcome == "differs" and _smooth(shadow, alone, generator, _TRIALS):
            return Verdict(alone, alone.resolution)
    if trusted:
        along = climb(shadow, point, directions.along_ties(shadow, point, generator))
        if along.outcome == "differs" and _smooth(shadow, along, generator, _TRIALS, ties=True):
            return Verdict(along, along.resolution, only_at_point=True)
        return Verdict(beside, beside.resolution, [_STEPPED_OFF])
    if probe.outcome == "agrees":
        return Verdict(probe, probe.resolution)
    if not at_edge and not faded:
        last = climb(shadow, point, directions.relative(shadow, point, generator))
        wrong = last.outcome == "differs" and _smooth(shadow, last, generator, _TRIALS, ties=True)
        if last.outcome == "agrees" or wrong:
            return Verdict(last, last.resolution, [_AT_EDGE])
    probe.outcome = "blurred" if probe.readings else "undefined"
    return Verdict(probe, math.inf)


def _step_off(shadow: Shadow, point: Point, generator: torch.Generator, at_edge: bool) -> tuple[Point, list[Source]]:
    """A point just beside the given one, and the sources whose gradient vanishes there."""
    offset = (directions.relative if at_edge else directions.natural)(shadow, point, generator, _STEP_OFF)
    real = [source for source in shadow.sources if point.norms[source] > 1e-9 * max(point.norms.values())]
    for sign in (1, -1):
        near = shadow.settle({source: (pattern, sign * size) for source, (pattern, size) in offset.items()})
        near.magnitude = max(near.magnitude, point.magnitude)
        faded = [source for source in real if near.norms[source] < 1e-6 * point.norms[source]]
        if not faded:
            break
    return near, faded


def _smooth(shadow: Shadow, probe: Probe, generator: torch.Generator, trials: int, ties: bool = False) -> bool:
    """Whether the function has a derivative at the point, so that a gap is no matter of choosing a subgradient.

    Its two one-sided slopes must agree, and slopes must add up. A median of ties passes the first test, and each
    trial of the second by chance.
    """
    best, point = probe.best, probe.point
    if best.noise > 0.01 * abs(best.gap):
        return False
    allowed = max(0.02 * abs(best.gap), min(probe.threshold(), 0.3 * abs(best.gap)))
    for _ in range(trials):
        tied = directions.along_ties(shadow, point, generator) if ties else {}
        other: Direction = {}
        both: Direction = {}
        for source, (pattern, factor) in probe.direction.items():
            extra = 4 * (tied[source][0] if ties else pattern * measures.random_signs(pattern.real, generator))
            other[source], both[source] = (extra, factor), (measures.wide(extra) + pattern, factor)
        one, two = (shadow.measure(point, direction, best.step / 2, 0.0).expected for direction in (other, both))
        if not abs(two - one - best.expected) <= 2 * allowed:
            return False
    return True


def _quiet_tensors(shadow: Shadow, verdict: Verdict, generator: torch.Generator) -> Verdict:
    """Probe by themselves the tensors whose gradients are too small to show beside the others."""
    probe = verdict.probe
    point, negligible = probe.point, 1e-11 * probe.scale
    quiet = [
        source
        for source, (_, factor) in probe.direction.items()
        if negligible < factor * point.norms[source] < probe.threshold() / step_search.COARSEST / 10
    ]
    if not quiet or len(quiet) == len(probe.direction):
        return verdict
    alone = climb(shadow, point, directions.balanced(shadow, point, generator, quiet))
    if alone.outcome == "differs" and _smooth(shadow, alone, generator, 1):
        return Verdict(alone, alone.resolution)
    if alone.outcome not in ("agrees", "zero"):
        names = listing([source.name for source in quiet])
        verdict.notes.append(f"The gradient of {names} is tiny; it was checked only on the scale of the others.")
    return verdict


def _by_element(shadow: Shadow, verdict: Verdict) -> Verdict:
    """Hold each element against the second opinion, and let a finite difference settle any dispute."""
    probe = verdict.probe
    point = probe.point
    expected = reference(shadow, point)
    wrong = mismatches(shadow, point, expected)
    if verdict.fails:
        promised = shadow.predict(lambda source: expected.get(source, point.gradient(source)), probe.direction)
        if not wrong and abs(probe.best.expected - promised) <= probe.threshold():
            probe.outcome = "agrees"
            return Verdict(probe, tolerance(shadow), verdict.notes)
        return verdict
    for source in list(wrong)[:3]:
        got = point.gradient(source)
        far = excess(got, expected[source], tolerance(shadow))
        index = measures.unravel(int(far.argmax()), far.shape)
        error = complex(expected[source][index] - (0 if got is None else got[index]))
        unit = error / abs(error) if expected[source].is_complex() else 1
        aimed = climb(shadow, point, directions.element(shadow, point, source, index, unit))
        if aimed.outcome == "differs" and aimed.best.noise <= 0.01 * abs(aimed.best.gap):
            return Verdict(aimed, aimed.resolution)
    return verdict


_STEPPED_OFF = (
    "The inputs lie exactly on a kink, such as ReLU at 0 or a tie between maxima, so the formula was checked just "
    "beside them. Any subgradient is accepted there."
)
_AT_EDGE = (
    "The inputs lie at the edge of the function's domain, so each element was moved in proportion to itself; "
    "the gradients of elements that are exactly 0 were not checked."
)
