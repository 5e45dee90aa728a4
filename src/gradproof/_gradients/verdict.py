"""Is the formula right? Chooses the points and directions that settle it.

One random direction at the user's inputs usually does. The hard case is a kink: `relu` has no derivative at 0, and any
value from 0 to 1 is a valid gradient there. So a gap at the point counts only if the function is smooth there, and
otherwise the gradient is checked at a point just beside it.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradproof._gradients import directions, second_opinion
from gradproof._gradients.balance import Balance
from gradproof._gradients.point import BasePoint, Direction, Move, Variable
from gradproof._gradients.step_search import Agreement, DirectionalProbe, probe_along
from gradproof._numerics import measures
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._report.words import listing
from gradproof._shadow.replay import Pattern

STEP_OFF = 1e-4
"""How far the point beside a kink lies from it, relative to the inputs. That is far beyond a usual step."""

_SMOOTHNESS_TRIALS = 10
"""A kink may pass each trial by chance. One is enough where other evidence already shows a fault."""

_SECOND_DIRECTION_LENGTH = 4
"""Long enough that adding the probe's own direction seldom changes which side of a kink an element goes to."""

_MOST_DISPUTES = 3

_STEPPED_OFF = (
    "The inputs lie exactly on a kink, such as ReLU at 0 or a tie between maxima, so the formula was checked just "
    "beside them. Any subgradient is accepted there."
)
_AT_EDGE = (
    "The inputs lie at the edge of the function's domain, so each element was moved in proportion to itself; "
    "the gradients of elements that are exactly 0 were not checked."
)
_ZERO_GRADIENT = "The gradient is zero, and finite differences agree. Other inputs would show more."

_DrawDirection = Callable[[BasePoint, Iterable[Variable], torch.Generator], Direction]


@dataclass(frozen=True)
class FormulaVerdict:
    """The probe that decided, and what is worth saying about it. It may neither hold nor fail.

    Attributes:
        only_at_point: The gradient is wrong at the user's inputs, but right beside them.
        drowned: The variables whose gradient was checked only on the scale of the others, with their own resolution.
    """

    probe: DirectionalProbe
    resolution: float
    notes: tuple[str, ...] = ()
    only_at_point: bool = False
    drowned: dict[Variable, float] = field(default_factory=dict)

    @property
    def fails(self) -> bool:
        """Whether the gradient is wrong."""
        return self.probe.differs

    @property
    def holds(self) -> bool:
        """Whether the gradient is right."""
        return self.probe.holds

    def noting(self, note: str) -> "FormulaVerdict":
        """The verdict with one more note."""
        return replace(self, notes=(*self.notes, note))


def judge(balance: Balance, point: BasePoint, generator: torch.Generator) -> FormulaVerdict:
    """Decide whether the backward is the derivative of the forward."""
    probes = _RandomProbes(balance, generator)
    verdict = _judge_all_variables(probes, point)
    if verdict.probe.agrees:
        verdict = _judge_drowned_variables(probes, verdict)
    if verdict.probe.agreement is Agreement.ZERO:
        verdict = verdict.noting(_ZERO_GRADIENT)

    if not balance.recording.user_backward:  # the second opinion would only repeat torch's own backward
        return verdict
    if verdict.fails:
        return _excuse_rounded_constants(balance, verdict)
    if verdict.holds:
        return _judge_disputed_elements(balance, verdict)
    return verdict


def _decided_by(probe: DirectionalProbe, *, only_at_point: bool = False) -> FormulaVerdict:
    return FormulaVerdict(probe, probe.resolution, only_at_point=only_at_point)


@dataclass(frozen=True)
class _RandomProbes:
    """Probes one balance along seeded random directions."""

    balance: Balance
    generator: torch.Generator

    def along(
        self, draw: _DrawDirection, point: BasePoint, variables: list[Variable] | None = None
    ) -> DirectionalProbe:
        """Probe along a fresh direction that moves some variables, or all."""
        moved = self.balance.variables if variables is None else variables
        return probe_along(self.balance, point, draw(point, moved, self.generator))

    def shows_fault(self, probe: DirectionalProbe, trials: int = _SMOOTHNESS_TRIALS, keep_ties: bool = False) -> bool:
        """Whether a probe has a gap at a point with a derivative, so that it is no matter of choosing a subgradient.

        There the two one-sided slopes agree, and slopes add up. Both are needed, as a median of ties passes the first.
        """
        if not probe.differs or not tolerances.one_sided_slopes_agree(probe.best.noise, probe.best.gap):
            return False
        return all(self._slopes_add_up(probe, keep_ties) for _ in range(trials))

    def _slopes_add_up(self, probe: DirectionalProbe, keep_ties: bool) -> bool:
        """Whether `slope(u + v) = slope(u) + slope(v)`, for the probe's direction u and a random v."""
        second, both = {}, {}
        for variable, pattern in self._second_patterns(probe, keep_ties).items():
            own, factor = probe.direction[variable]
            second[variable] = Move(pattern, _SECOND_DIRECTION_LENGTH * factor)
            both[variable] = Move(directions.summed(probe.point, own, pattern, _SECOND_DIRECTION_LENGTH), factor)
        step = probe.best.step / 2
        second_slope = self.balance.measure(probe.point, second, step).expected
        joint_slope = self.balance.measure(probe.point, both, step).expected
        defect = joint_slope - second_slope - probe.best.expected
        return tolerances.slopes_add_up(defect, probe.best.gap, probe.threshold)

    def _second_patterns(self, probe: DirectionalProbe, keep_ties: bool) -> dict[Variable, Pattern]:
        """Those of another direction of the same kind as the probe's."""
        point, moves = probe.point, probe.direction
        if keep_ties:
            return {each: move.source for each, move in directions.along_ties(point, moves, self.generator).items()}
        return {each: directions.crossing(point, each, move, self.generator) for each, move in moves.items()}


def _judge_all_variables(probes: _RandomProbes, point: BasePoint) -> FormulaVerdict:
    """Move everything at once, and look further only if that does not clearly pass."""
    probe = probes.along(directions.balanced, point)
    at_edge = probe.agreement is Agreement.UNDEFINED  # as for the root of an input with zeros
    if at_edge:
        probe = probes.along(directions.by_element_size, point)

    blunted_by_kink = probe.agrees and probe.kinked and probe.resolution > tolerances.SHARP_RESOLUTION
    if not probe.holds or blunted_by_kink:
        return _judge_with_point_beside(probes, probe, at_edge)
    return _decided_by(probe).noting(_AT_EDGE) if at_edge else _decided_by(probe)


def _judge_with_point_beside(probes: _RandomProbes, probe: DirectionalProbe, at_edge: bool) -> FormulaVerdict:
    """A probe that does not clearly pass may lie on a kink. Just beside the point there is none."""
    point = probe.point
    near, faded = _step_off(probes, point, at_edge)
    beside = probes.along(directions.by_element_size if at_edge else directions.balanced, near)

    if probes.shows_fault(probe, trials=1 if beside.differs else _SMOOTHNESS_TRIALS):
        return _decided_by(probe, only_at_point=beside.agrees and not faded)
    if beside.differs:
        return _decided_by(beside)
    if beside.holds and (verdict := _judge_on_kink(probes, point, beside, faded)):
        return verdict
    if probe.agrees:
        return _decided_by(probe)
    if not at_edge and not faded and (verdict := _judge_without_crossing_zero(probes, point)):
        return verdict
    agreement = Agreement.BLURRED if probe.differences else Agreement.UNDEFINED
    return FormulaVerdict(replace(probe, agreement=agreement), math.inf)


def _step_off(probes: _RandomProbes, point: BasePoint, at_edge: bool) -> tuple[BasePoint, list[Variable]]:
    """A point just beside the given one, and the variables whose gradient vanishes there."""
    variables = probes.balance.variables
    draw = directions.by_element_size if at_edge else directions.by_tensor_size
    direction = draw(point, variables, probes.generator)
    largest = max(point.norms.values(), default=0.0)
    for distance in (STEP_OFF, -STEP_OFF):  # one side of a kink may be flat
        near = probes.balance.base_point(directions.scaled(direction, distance), least_magnitude=point.magnitude)
        faded = [each for each in variables if tolerances.has_faded(point.norms[each], near.norms[each], largest)]
        if not faded:
            break
    return near, faded


def _judge_on_kink(
    probes: _RandomProbes, point: BasePoint, beside: DirectionalProbe, faded: list[Variable]
) -> FormulaVerdict | None:
    """The gradient is right beside the point. Check what can still be checked at it. None if that is too little.

    `beside` is the probe that agreed just off the kink. `faded` are the variables whose gradient vanishes there.
    """
    if faded:  # beside the point these had no gradient left to check
        alone = probes.along(directions.balanced, point, faded)
        if probes.shows_fault(alone):
            return _decided_by(alone)
        if not alone.agrees:
            return None

    # Moving a tensor that gets no gradient, such as the labels, may have led to another function altogether.
    variables = probes.balance.variables
    with_gradient = [variable for variable in variables if variable.gradient is not None]
    if 0 < len(with_gradient) < len(variables):
        alone = probes.along(directions.balanced, point, with_gradient)
        if probes.shows_fault(alone):
            return _decided_by(alone)

    # Along the kink the function is smooth, and every valid subgradient gives the same slope.
    along_kink = probes.along(directions.along_ties, point)
    if probes.shows_fault(along_kink, keep_ties=True):
        return _decided_by(along_kink, only_at_point=True)
    return _decided_by(beside).noting(_STEPPED_OFF)


def _judge_without_crossing_zero(probes: _RandomProbes, point: BasePoint) -> FormulaVerdict | None:
    """The last resort, for a function that jumps or is steep at zero. None if this cannot tell either."""
    probe = probes.along(directions.by_element_size, point)
    if probe.agrees or probes.shows_fault(probe, keep_ties=True):
        return _decided_by(probe).noting(_AT_EDGE)
    return None


def _judge_drowned_variables(probes: _RandomProbes, verdict: FormulaVerdict) -> FormulaVerdict:
    """Probe by themselves the tensors whose gradients are too small to show beside the others."""
    probe = verdict.probe
    drowned = [
        variable
        for variable, move in probe.direction.items()
        if tolerances.is_drowned(move.factor * probe.point.norms[variable], probe.change, probe.threshold)
    ]
    if not drowned or len(drowned) == len(probe.direction):
        return verdict
    alone = probes.along(directions.balanced, probe.point, drowned)
    if probes.shows_fault(alone, trials=1):
        return _decided_by(alone)
    if alone.holds:
        return verdict
    names = listing([variable.name for variable in drowned])
    own = {each: probe.threshold / (probe.direction[each].factor * probe.point.norms[each]) for each in drowned}
    verdict = replace(verdict, drowned=own)
    return verdict.noting(f"The gradient of {names} is tiny; it was checked only on the scale of the others.")


def _excuse_rounded_constants(balance: Balance, verdict: FormulaVerdict) -> FormulaVerdict:
    """Pass a gap if the second opinion has none, and no element is further from it than a rounded constant explains."""
    probe = verdict.probe
    opinion = second_opinion.on_all(balance, probe.point)
    if opinion.disputed:
        return verdict
    predicted = opinion.predict(probe.direction)
    if abs(probe.best.expected - predicted) <= probe.threshold:
        resolution = second_opinion.element_tolerance(balance.tape)
        return FormulaVerdict(replace(probe, agreement=Agreement.AGREES), resolution, verdict.notes)
    return verdict


def _judge_disputed_elements(balance: Balance, verdict: FormulaVerdict) -> FormulaVerdict:
    """One wrong element may drown in a random direction, so move alone those that the second opinion disputes."""
    point = verdict.probe.point
    opinion = second_opinion.on_all(balance, point)
    for variable in opinion.disputed[:_MOST_DISPUTES]:
        probe = probe_along(balance, point, _towards_worst_element(balance, point, variable, opinion.whole(variable)))
        if probe.differs and tolerances.one_sided_slopes_agree(probe.best.noise, probe.best.gap):
            return _decided_by(probe)
    return verdict


def _towards_worst_element(balance: Balance, point: BasePoint, variable: Variable, expected: Tensor) -> Direction:
    got = point.gradient(variable)
    excess = tolerances.element_excess(got, expected, second_opinion.element_tolerance(balance.tape))
    index = measures.unravel(int(excess.argmax()), excess.shape)
    if not expected.is_complex():
        return directions.one_element(point, variable, index)
    error = complex(expected[index] if got is None else expected[index] - got[index])
    return directions.one_element(point, variable, index, unit=error / abs(error))
