"""The forward: how much error each site's own code adds to the error that it is given."""

import math
from collections import deque
from dataclasses import replace

from gradproof._compare import common_causes
from gradproof._compare.alignment import CallPair, TensorPair, WeightPair
from gradproof._compare.diagnosis import diagnose
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.drift import causes, items, untracked, weights
from gradproof._compare.drift.causes import Advice, Agreed
from gradproof._compare.drift.inherited import Inherited, gradient_norm, weight_error
from gradproof._compare.drift.items import Reason
from gradproof._compare.drift.step import MadeTensor, StepComparison, median
from gradproof._compare.mismatch import Mismatch
from gradproof._compare.roles import only_side
from gradproof._compare.site_table import SiteError
from gradproof._numerics import measures
from gradproof._numerics.tolerances import drift as rules
from gradproof._numerics.tolerances import is_half
from gradproof._report import Kind, ReportBuilder
from gradproof._report.coverage import Item
from gradproof._run import evidence
from gradproof._run.distance import share_beyond
from gradproof._run.rank_errors import ranks_at_fault
from gradproof._run.values import Value

RECENT = 15
"""A tensor may agree by luck, so the median error of this many before it counts as inherited too."""

_EXPLAINED = (Kind.DIFFERENT_BATCH, Kind.DIFFERENT_DRAWS)
"""Causes that no rounding and no convention can excuse."""


class DriftSearch:
    """Walks the micro-batches of one step in the order of execution.

    Attributes:
        inherited: For each site so far, what reached its own code.
        errors: Of each output so far, with the error that it was allowed.
    """

    def __init__(self, step: StepComparison, builder: ReportBuilder) -> None:
        self.inherited: dict[CallPair, Inherited] = {}
        self.errors: list[SiteError] = []
        self._step, self._builder = step, builder
        self._recent: deque[float] = deque(maxlen=RECENT)
        self._updated = False
        self._weight_drift = step.weight_drift
        tracked = {each.name for each in step.weights}
        self._untracked = {path for w in step.runs.candidate.weights if w.name not in tracked for path in w.owners}

    def first_fault(self, top: CallPair, updated: bool) -> Discrepancy | None:
        """The first site that adds too much. With `updated`, an optimizer has already changed some weights."""
        step, self._updated = self._step, updated
        if not step.complete and step.history.last_step is not None and not step.history.same_bits:
            # A dump has no weights, so their drift is read from the outputs that agree best.
            errors = sorted(step.values(tensor).relative for pair in top.walk() for tensor in pair.outputs)
            self._weight_drift = errors[len(errors) // 4] if errors else 0.0
        return self._search(top, 0.0)

    def _search(self, pair: CallPair, outer_error: float) -> Discrepancy | None:
        inherited = self.inherited[pair] = self._at_entry(pair, outer_error)
        for child in pair.children:
            if found := self._judge_all(pair, child, child.inputs) or self._search(child, inherited.error):
                return self._unless_convention(pair, outer_error, found)
            for tensor in child.outputs:
                inherited.take(self._step, tensor)
            inherited.rerouted |= any(self._step.values(tensor).changed for tensor in child.tensors)
        return self._other_shapes(pair) or self._judge_all(pair, pair, pair.outputs)

    def _at_entry(self, pair: CallPair, outer_error: float) -> Inherited:
        step = self._step
        inherited = Inherited(measures.eps(step.precision(pair)), rerouted=pair.uneven)
        inherited.error = weight_error(step, pair, self._updated)
        if self._has_unseen_weights(pair):
            inherited.error = max(inherited.error, self._weight_drift, untracked.bias_drift(step, pair))
        compared = [tensor for tensor in pair.inputs if all(value.has_data for value in tensor.values)]
        for tensor in compared:
            inherited.take(step, tensor)
        if not (compared and step.complete) or any(len(call.inputs) > len(compared) for call in pair.calls):
            inherited.error = max(inherited.error, outer_error)  # it may have inputs that were not compared
        return inherited

    def _has_unseen_weights(self, pair: CallPair) -> bool:
        """A site with other modules inside may read their weights by itself."""
        has_inner_calls = any(call.children for call in pair.calls)
        return has_inner_calls or pair.candidate.path in self._untracked or not self._step.weights

    def _unless_convention(self, pair: CallPair, outer_error: float, found: Discrepancy) -> Discrepancy | None:
        """A site whose outputs agree is right, whatever conventions it has inside."""
        step = self._step
        if step.exact or found.kind in _EXPLAINED or not is_convention(step, pair, found.error, self._weight_drift):
            return found
        error, eps = max(outer_error, step.largest_error(pair.outputs)), self.inherited[pair].eps
        for inner in pair.walk():
            self.inherited[inner] = Inherited(eps, error, rerouted=True)
        for tensor in pair.outputs:
            step.agreed(self._items(MadeTensor(pair, pair, tensor)), error, rules.forward_limit(eps, error, 1.0))
        self._builder.note(f"The outputs of {pair.site or 'the root'} agree, though tensors inside it do not.")
        return None

    def _other_shapes(self, pair: CallPair) -> Discrepancy | None:
        """Inside a site whose outputs are compared, shapes are conventions. Elsewhere they must agree."""
        if pair.outside:
            if not pair.misshapen or (pair.uneven and self._step.complete):
                return None
            return common_causes.blame_shapes(pair.misshapen[0], pair)
        if pair.site or pair.outputs or not all(call.outputs for call in pair.calls):
            return None
        return common_causes.first_other_shapes(pair)

    def _judge_all(self, owner: CallPair, at: CallPair, tensors: list[TensorPair]) -> Discrepancy | None:
        faults = (self._judge(MadeTensor(owner, at, tensor)) for tensor in tensors)
        return next(filter(None, faults), None)

    def _judge(self, made: MadeTensor) -> Discrepancy | None:
        is_float = made.tensor.reference.value.is_float
        limit = self._limit(made) if is_float else 0.0
        noise = self._noise(made.owner)
        if is_float:
            self._recent.append(self._step.values(made.tensor).relative)
        found = self._fault(made, limit, noise)
        if made.is_output:
            self._note_output(made, limit, agrees=found is None)
        return found

    def _fault(self, made: MadeTensor, limit: float, noise: float) -> Discrepancy | None:
        step, distance = self._step, self._step.values(made.tensor)
        if found := _non_finite(made):
            return found
        if distance.same_bits or (distance.relative <= limit and not step.exact):
            return None
        found = self._blame(made, limit)
        if step.exact or found.kind in _EXPLAINED or self._changed_buffers(made.owner):
            return found
        return self._unless_crossing(made, limit, noise, found)

    def _note_output(self, made: MadeTensor, limit: float, agrees: bool) -> None:
        step, value, distance = self._step, made.tensor.reference.value, self._step.values(made.tensor)
        if not value.count and not (items.is_outermost(made.owner) and len(made.owner.outputs) == 1):
            step.coverage.skip(self._items(made), Reason.NO_ROWS)
            return
        if value.count <= value.non_finite:  # NaN matching NaN shows nothing
            step.coverage.expect(self._items(made), Reason.NOTHING_FINITE)
            return
        if agrees:
            step.agreed(self._items(made), distance.changed or distance.relative, limit)
        if value.is_float:
            self.errors.append(SiteError(made.owner.site, distance.relative, 0.0 if step.exact else min(limit, 1.0)))

    def _items(self, made: MadeTensor) -> list[Item]:
        """What an output of a site stands for."""
        found = [items.of_site(made.owner, "forward")]
        if self._is_result(made):
            found.append(items.of_output(made.owner.site, made.tensor.name))
        return found

    def _is_result(self, made: MadeTensor) -> bool:
        """Whether the model returns it. In a dump, every site is outermost."""
        return made.is_output and items.is_outermost(made.owner) and self._step.complete

    def _noise(self, owner: CallPair) -> float:
        inherited = self.inherited[owner]
        return rules.noise(max(inherited.error, median(self._recent)), inherited.eps)

    def _limit(self, made: MadeTensor) -> float:
        """The relative error that a floating-point tensor may have."""
        inherited = self.inherited[made.owner]
        rms, gradient = max(value.rms for value in made.tensor.values), gradient_norm(self._step, made.tensor)
        gain = inherited.gain_to(rms, gradient, rules.MOST_GAIN if made.is_output else rules.MOST_INNER_GAIN)
        gain *= _depth_gain(made.owner)
        inherited.gain = max(inherited.gain, gain if made.is_output else min(gain, rules.UNMEASURED_GAIN))
        limit = rules.forward_limit(inherited.eps, max(inherited.error, median(self._recent)), gain)
        if made.tensor.reference.value.count < rules.SCALAR_LIKE and rms:
            limit += inherited.error_of_sum(rms, gradient)
        return limit

    def _blame(self, made: MadeTensor, limit: float) -> Discrepancy:
        step, owner = self._step, made.owner
        mismatch = self._mismatch(made, limit)
        if self._is_first_input(made) and not mismatch.changed_weights:
            return Discrepancy(causes.OtherIndices(made.tensor.name, mismatch.effect), "input", evidence=mismatch.facts)
        if step.exact and mismatch.error <= limit:
            return mismatch.blame(causes.OtherBits(mismatch.symptom))
        found = diagnose(mismatch, causes.AddsError(_agreed(step, owner), mismatch.symptom))
        if not owner.inputs and not any(run.ordered for run in step.runs):
            found = found.with_hint(Advice.ORDER_IS_A_GUESS)
        return replace(found, error=mismatch.error)

    def _mismatch(self, made: MadeTensor, limit: float) -> Mismatch:
        step, owner, values = self._step, made.owner, made.tensor.values
        distance = step.values(made.tensor)
        facts = {"error": distance.relative, "limit": limit, "inherited": self.inherited[owner].error}
        return Mismatch(
            alignment=step.alignment,
            pair=owner,
            tensor=made.name,
            effect=distance,
            error=distance.relative,
            rounding=limit,
            values=values,
            precision=step.precision(owner),
            changed_weights=self._changed_buffers(owner) + self._changed_suspects(owner),
            spare_weights=step.alignment.site_weights[owner].spare,
            ranks=ranks_at_fault(*values),
            evidence={"tensor": made.tensor.name, **facts, **evidence.worst_element(*values)},
        )

    def _changed_buffers(self, pair: CallPair) -> list[WeightPair]:
        """After the first step a buffer may have drifted, and `weights.since_last_step` has judged it."""
        buffers = [each for each in self._step.weights_of(pair) if each.candidate.buffer and self._step.number == 0]
        return [each for each in buffers if not weights.is_cast(self._step, each)]

    def _changed_suspects(self, pair: CallPair) -> list[WeightPair]:
        """Later on, a weight that has so far done no harm is no likelier a cause than the code."""
        step = self._step
        if step.history.last_step is not None:
            return []
        whole = [each for each in step.suspects_of(pair) if all(value.whole for value in each.values)]
        sketched = [each for each in step.suspects_of(pair) if each not in whole and step.number == 0]
        return whole + [each for each in sketched if not weights.is_cast(step, each)]

    def _is_first_input(self, made: MadeTensor) -> bool:
        """Whether these are integers that nothing came before, in a dump that has no inputs."""
        inherited, owner = self.inherited[made.owner], made.owner
        nothing_before = not (inherited.largest_rms or inherited.error or owner.inputs or owner.top.inputs)
        return nothing_before and not made.tensor.reference.value.is_float

    def _unless_crossing(self, made: MadeTensor, limit: float, noise: float, found: Discrepancy) -> Discrepancy | None:
        """Rounding may have moved a few elements across a jump, such as the edge of a top-k."""
        inherited, reference = self.inherited[made.owner], made.tensor.reference.value
        if reference.is_float:
            if not self._may_be_jumps(made, limit, noise):
                return found
            inherited.rerouted = True
        elif not self._may_be_flips(made, noise):
            return found
        density = rules.JUMP_DENSITY if reference.is_float else rules.INDEX_DENSITY
        chance = rules.chance_of_crossing(reference.count, noise, density)
        if not reference.is_float and self._is_result(made) and chance < rules.LIKELY_FLIP:
            self._step.coverage.miss([items.of_output(made.owner.site, made.tensor.name)], Reason.UNLIKELY_FLIP)
        return count_crossing(self._step, (made.owner.label, "forward"), chance, found, self._builder)

    def _may_be_flips(self, made: MadeTensor, noise: float) -> bool:
        inherited, changed = self.inherited[made.owner], self._step.values(made.tensor).changed
        drifted = bool(inherited.error or any(self._recent))
        count = made.tensor.reference.value.count
        return bool(inherited.largest_rms) and rules.may_be_flipped_indices(changed, noise, count, drifted)

    def _may_be_jumps(self, made: MadeTensor, limit: float, noise: float) -> bool:
        values, distance = made.tensor.values, self._step.values(made.tensor)
        has_jumps = any(made.owner.own_code(lambda call: call.has_jumps)) or self.inherited[made.owner].rerouted
        if not (has_jumps or _is_quantised(values.reference)) or distance.is_scaling(rules.PARTLY_SCALING):
            return False
        rows = max(1, math.prod(values.reference.shape[:-1]))
        return rules.may_be_jumps(distance.relative - limit, share_beyond(*values, limit), noise, rows)


def is_convention(step: StepComparison, pair: CallPair, inside: float, weight_drift: float = 0.0) -> bool:
    """Whether a pair's outputs agree closely, though a tensor in it is another one altogether, off by `inside`."""
    inherited = step.largest_error(pair.inputs) + weight_drift
    return bool(pair.outputs) and rules.is_convention(inside, step.largest_error(pair.outputs), inherited)


def count_crossing(
    step: StepComparison, key: object, chance: float, found: Discrepancy, builder: ReportBuilder
) -> Discrepancy | None:
    """Excuse a difference by a kink or a jump, unless that has happened too often in this place."""
    unbelievable = step.history.count_crossing(key, chance, step.locate(found))
    if unbelievable is None:
        builder.note(causes.CROSSING_NOTE)
    return unbelievable


def _depth_gain(pair: CallPair) -> float:
    """Own code that holds several layers may enlarge errors in each."""
    gain = math.sqrt(max(map(len, pair.own)))
    is_opaque = pair.outside or any(pair.own_code(lambda call: call.compiled))
    return gain * rules.UNRECORDED_LAYERS if is_opaque else gain


def _non_finite(made: MadeTensor) -> Discrepancy | None:
    values = made.tensor.values
    role = only_side(values.map(lambda value: value.non_finite > 0))
    if role is None:
        return None
    cause = causes.NonFiniteValue(made.name, role, values[role].non_finite)
    return Discrepancy(cause, "forward", made.owner, ranks=ranks_at_fault(*values))


def _agreed(step: StepComparison, pair: CallPair) -> Agreed:
    if pair.outside:
        return Agreed.NOTHING_RECORDED
    if step.complete:
        return Agreed.INPUTS_AND_SOME_WEIGHTS if any(step.untracked_of(pair)) else Agreed.INPUTS_AND_WEIGHTS
    return Agreed.INPUTS if pair.inputs else Agreed.EARLIER_SITES


def _is_quantised(value: Value) -> bool:
    """Few distinct values tell of rounding to a grid, which the graph does not show behind a straight-through."""
    if is_half(value.eps) or not value.has_data:
        return False
    samples = value.samples[value.samples != 0]
    return rules.lies_on_a_grid(len(samples.unique()), len(samples))
