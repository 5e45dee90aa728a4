"""Finds the step at which a central difference is sharpest, and judges the backward against it.

A tiny step crosses few kinks, even among millions of ReLUs, and float64 leaves it seven digits. Larger steps are
for outputs that dwarf their own change. `tolerances.gradients` defines gap, noise, threshold and resolution.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

from gradproof._gradients import directions
from gradproof._gradients.balance import Balance, CentralDifference
from gradproof._gradients.point import BasePoint, Direction
from gradproof._numerics.tolerances import gradients as tolerances

FIRST_STEP = 2.0**-25

_STEP_RATIO = 32
_MOST_STEPS = 5

_OBVIOUS_GAP = 100
"""A gap of this many thresholds needs no sharper step."""

_WORTH_REFINING = tolerances.COARSEST_RESOLUTION / 10
"""A resolution so near to failing that one more step is tried."""

_JUST_OVER = 1.01

_Measure = Callable[[float], CentralDifference]


class Agreement(Enum):
    """What finite differences say of the backward along one direction."""

    AGREES = auto()
    DIFFERS = auto()
    ZERO = auto()
    """Nothing changes along the direction, and the backward says so too."""
    BLURRED = auto()
    """There is too much noise to tell."""
    UNDEFINED = auto()
    """A step leaves the function's domain."""


@dataclass(frozen=True, eq=False)
class DirectionalProbe:
    """The central differences along one direction at one point.

    Attributes:
        change: The typical size of a slope along such a direction.
        differences: The sharpest first. With `DIFFERS`, the second is the one that confirmed the gap.
        kinked: The noise does not shrink with the step, so the point lies exactly on a kink or a jump.
    """

    point: BasePoint
    direction: Direction
    change: float
    agreement: Agreement = Agreement.BLURRED
    differences: tuple[CentralDifference, ...] = ()
    kinked: bool = False

    @property
    def agrees(self) -> bool:
        """Whether the backward predicts a slope that was measured finely enough."""
        return self.agreement is Agreement.AGREES

    @property
    def holds(self) -> bool:
        """Whether the backward is right here, if only because nothing changes."""
        return self.agreement in (Agreement.AGREES, Agreement.ZERO)

    @property
    def differs(self) -> bool:
        """Whether two steps show the same gap. At a kink that need not be a fault."""
        return self.agreement is Agreement.DIFFERS

    @property
    def best(self) -> CentralDifference:
        """The sharpest difference."""
        return self.differences[0]

    @property
    def threshold(self) -> float:
        """The smallest gap that the sharpest difference can tell from zero."""
        return self.threshold_of(self.best)

    @property
    def resolution(self) -> float:
        """The threshold, as a share of the change."""
        if self.agreement is Agreement.ZERO:
            return tolerances.FINEST_RESOLUTION
        return self.threshold / self.change if self.change else math.inf

    def threshold_of(self, difference: CentralDifference) -> float:
        """The smallest gap that a difference can tell from zero."""
        return tolerances.smallest_gap(difference.noise, difference.rounding, self.change)

    def including(self, difference: CentralDifference) -> "DirectionalProbe":
        """The probe with one more difference."""
        return replace(self, differences=tuple(sorted((*self.differences, difference), key=self.threshold_of)))


def probe_along(balance: Balance, point: BasePoint, direction: Direction) -> DirectionalProbe:
    """Judge the backward along one direction."""
    probe = DirectionalProbe(point, direction, directions.typical_change(point, direction))
    measure = partial(balance.measure, point, direction, got=balance.predict(point, direction))
    first = measure(FIRST_STEP)
    if not first.is_finite:
        return replace(probe, agreement=Agreement.UNDEFINED)
    probe = _search_steps(probe.including(first), measure)
    probe = _try_step_between(probe, measure)
    return _judge(probe, measure)


def _needs_no_sharper_step(probe: DirectionalProbe) -> bool:
    if probe.resolution <= tolerances.SHARP_RESOLUTION or not probe.threshold:
        return True
    return abs(probe.best.gap) > _OBVIOUS_GAP * probe.threshold


def _search_steps(probe: DirectionalProbe, measure: _Measure) -> DirectionalProbe:
    """Move the step up or down for as long as that lowers the threshold."""
    last = probe.best
    # A larger step helps against rounding, and a smaller one against curvature and kinks nearby.
    upwards = tolerances.is_rounding_noise(last.noise, last.rounding)
    for attempt in range(_MOST_STEPS - 1):
        if _needs_no_sharper_step(probe):
            break
        current = measure(last.step * _STEP_RATIO if upwards else last.step / _STEP_RATIO)
        if not current.is_finite:
            break
        probe = probe.including(current)
        growth = probe.threshold_of(current) / probe.threshold_of(last)
        if tolerances.is_kink(growth, current.noise, current.rounding):
            return replace(probe, kinked=True)
        if not growth > 1:
            last = current
        elif attempt == 0 and not upwards:
            upwards = True  # a smaller step made it worse, so the noise was rounding after all
        else:
            break
    return probe


def _try_step_between(probe: DirectionalProbe, measure: _Measure) -> DirectionalProbe:
    """The best step may lie between the two best so far, with kinks above it and rounding below."""
    if len(probe.differences) < 2 or probe.kinked or _needs_no_sharper_step(probe):
        return probe
    if not probe.resolution > _WORTH_REFINING:
        return probe
    best, second = probe.differences[:2]
    between = measure(math.sqrt(best.step * second.step))
    return probe.including(between) if between.is_finite else probe


def _judge(probe: DirectionalProbe, measure: _Measure) -> DirectionalProbe:
    """Settle the agreement. A gap counts only if half the step shows it too."""
    best, *others = probe.differences
    outputs_stand_still = not (best.expected or best.noise)
    if outputs_stand_still and tolerances.is_flat(probe.change, 0.0, probe.point.magnitude):
        return replace(probe, agreement=Agreement.ZERO)

    if abs(best.gap) > probe.threshold:
        at_half = measure(best.step / 2)
        if tolerances.gap_repeats(best.gap, at_half.gap):
            return replace(probe, agreement=Agreement.DIFFERS, differences=(best, at_half, *others))
        disagreement = abs(at_half.gap - best.gap)
        if not math.isfinite(disagreement):
            return probe
        # The gap was noise that the second difference missed. Raise the noise until it covers the gap.
        noise = max(disagreement, abs(best.gap) / tolerances.NOISE_MARGIN * _JUST_OVER)
        probe = replace(probe, differences=(best._replace(noise=noise), *others))

    if probe.resolution <= tolerances.COARSEST_RESOLUTION:
        return replace(probe, agreement=Agreement.AGREES)
    if tolerances.is_flat(probe.change, probe.threshold, probe.point.magnitude):
        return replace(probe, agreement=Agreement.ZERO)
    return probe
