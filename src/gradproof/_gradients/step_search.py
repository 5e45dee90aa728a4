"""Finds the step at which a central difference is sharpest, and judges the backward against it.

A tiny step crosses few kinks, even among millions of ReLUs, and float64 leaves it seven digits. Larger steps are
for outputs that dwarf their own change.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

from gradproof._gradients import directions
from gradproof._gradients.shadow import Direction, Point, Reading, Shadow

FLOOR = 1e-7
"""No gap below this share of the change counts."""

SHARP = 1e-5
"""A resolution that ends the search."""

COARSEST = 1e-3
"""The worst resolution at which the shadow still passes."""

_FIRST_STEP = 2.0**-25
_RUNG = 32
_RUNGS = 5
_SIGMAS = 6
_ZERO = 1e-10

Outcome = Literal["agrees", "differs", "zero", "blurred", "undefined"]


@dataclass(eq=False)
class Probe:
    """One direction at one point.

    Attributes:
        outcome: "zero" when nothing changes along it, "undefined" when a step leaves the function's domain.
        readings: The sharpest first.
        kinked: The noise does not shrink with the step, so the point lies exactly on a kink or a jump.
    """

    point: Point
    direction: Direction
    scale: float
    outcome: Outcome = "blurred"
    readings: list[Reading] = field(default_factory=list)
    kinked: bool = False

    @property
    def best(self) -> Reading:
        """The sharpest reading."""
        return self.readings[0]

    def threshold(self, reading: Reading | None = None) -> float:
        """The smallest gap that a reading can tell from zero."""
        reading = reading or self.best
        return max(_SIGMAS * math.hypot(reading.noise, reading.rounding), FLOOR * self.scale)

    @property
    def resolution(self) -> float:
        """The threshold, as a share of the change."""
        if self.outcome == "zero":
            return FLOOR
        return self.threshold() / self.scale if self.scale else math.inf

    def shows_gap(self, reading: Reading) -> bool:
        """Whether a reading is beyond doubt."""
        return abs(reading.gap) > self.threshold(reading)


def climb(shadow: Shadow, point: Point, direction: Direction) -> Probe:
    """Probe along one direction."""
    probe = Probe(point, direction, directions.scale(point, direction))
    got = shadow.predict(point.gradient, direction)

    def read(step: float) -> Reading | None:
        reading = shadow.measure(point, direction, step, got)
        if not math.isfinite(reading.gap + reading.noise):
            return None
        probe.readings.append(reading)
        probe.readings.sort(key=probe.threshold)
        return reading

    def settled() -> bool:
        return probe.resolution <= SHARP or abs(probe.best.gap) > 100 * probe.threshold() or not probe.threshold()

    last = read(_FIRST_STEP)
    if last is None:
        probe.outcome = "undefined"
        return probe
    factor = _RUNG if last.noise < 30 * last.rounding else 1 / _RUNG
    for _ in range(_RUNGS - 1):
        if settled() or (now := read(last.step * factor)) is None:
            break
        growth = probe.threshold(now) / probe.threshold(last)
        if 0.8 < growth < 1.25 and now.noise > 30 * now.rounding:
            probe.kinked = True
            break
        if growth > 1:
            if factor > 1 or len(probe.readings) > 2:
                break
            factor, now = _RUNG, last  # rounding, not kinks: go the other way
        last = now
    if len(probe.readings) > 1 and not (settled() or probe.kinked) and probe.resolution > COARSEST / 10:
        read(math.sqrt(probe.readings[0].step * probe.readings[1].step))  # between kinks above and rounding below

    best = probe.best
    if probe.scale <= _ZERO and not (best.expected or best.noise):
        probe.outcome = "zero"  # the outputs do not move at all, and the gradient is the shadow's own rounding
        return probe
    if probe.shows_gap(best):
        other = shadow.measure(point, direction, best.step / 2, got)
        apart = abs(other.gap - best.gap)
        if apart <= 0.25 * abs(best.gap):
            probe.readings.insert(1, other)
            probe.outcome = "differs"
            return probe
        if not math.isfinite(apart):
            return probe
        probe.readings[0] = best._replace(noise=max(apart, abs(best.gap) / _SIGMAS * 1.01))
    if probe.resolution <= COARSEST:
        probe.outcome = "agrees"
    elif probe.scale <= _ZERO and probe.threshold() <= 1e-6 * max(point.magnitude, 1.0):
        probe.outcome = "zero"
    return probe
