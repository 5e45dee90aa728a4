"""Why a site makes a tensor differ. `compare` and `diff` both ask here, so they give the same answer.

To add a cause, write a `Cause` with its message, a rule that recognises it in a `Mismatch`, and list the rule at the
end of this file. The first rule that applies wins. If none does, the search's own general cause stands.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch

from gradproof._compare import hints, settings
from gradproof._compare.alignment import CallPair
from gradproof._compare.changed_weights import blame_weights, weights_at_fault
from gradproof._compare.discrepancy import Cause, Describable, Discrepancy
from gradproof._compare.mismatch import Mismatch, Symptom
from gradproof._compare.roles import CANDIDATE, REFERENCE, Both, Role, only_side
from gradproof._numerics import measures
from gradproof._numerics.patterns import Pattern, Relation
from gradproof._numerics.tolerances.drift import may_be_cut
from gradproof._report import Kind
from gradproof._run.distance import Distance
from gradproof._run.model import Call, CodeLine
from gradproof._run.values import Value


def diagnose(mismatch: Mismatch, otherwise: Cause, advice: Sequence[Describable] = ()) -> Discrepancy:
    """The cause of a mismatch. `otherwise`, with its `advice`, is what the search can say by itself."""
    rules = _BACKWARD_RULES if mismatch.tensor.gradient else _FORWARD_RULES
    found = next(filter(None, (rule(mismatch) for rule in rules)), None) or mismatch.blame(otherwise, hints=advice)
    return found if found.cause.says_it_all else replace(found, hints=(*hints.for_site(mismatch), *found.hints))


def _other_weights(mismatch: Mismatch) -> Discrepancy | None:
    weights = weights_at_fault(mismatch.alignment, mismatch.pair, mismatch.changed_weights, mismatch.error)
    return blame_weights(mismatch.alignment, weights, mismatch.pair) if weights else None


@dataclass(frozen=True)
class OtherDraws(Cause):
    """The site draws random numbers, from another state of the generator."""

    kind = Kind.DIFFERENT_DRAWS
    says_it_all = True
    symptom: Symptom

    def describe(self) -> str:
        return (
            f"This site draws other random numbers, so {self.symptom}. Seed both runs alike, and look for code that "
            "draws in only one of them."
        )


def _other_draws(mismatch: Mismatch) -> Discrepancy | None:
    ours, theirs = (call.rng_digest for call in mismatch.pair.calls)
    if ours is None or theirs is None or ours == theirs or settings.changed_settings(mismatch.alignment, mismatch.pair):
        return None
    return mismatch.blame(OtherDraws(mismatch.symptom))


@dataclass(frozen=True)
class StrayCast(Cause):
    """One side rounds to a dtype below the precision that both declare, as with `.bfloat16().float()`."""

    kind = Kind.LOST_PRECISION
    says_it_all = True
    next_step = "Look for a cast or an autocast region that only one model has."
    role: Role
    dtype: torch.dtype
    symptom: Symptom

    def describe(self) -> str:
        who, other = ("This site", "the reference") if self.role is CANDIDATE else ("The reference", "this site")
        return f"{who} rounds to {measures.dtype_name(self.dtype)} where {other} does not, so {self.symptom}."


def _recorded_cast(mismatch: Mismatch) -> Discrepancy | None:
    def casts(call: Call) -> bool:
        return call.coarsest_dtype is not None and measures.is_coarser(call.coarsest_dtype, mismatch.precision)

    role = only_side(mismatch.pair.own_code(casts))
    if role is None or not mismatch.pair.calls[role.other].was_inspected:
        return None
    call = next(filter(casts, mismatch.pair.own[role]))
    assert call.coarsest_dtype is not None
    source = call.coarsest_source if role is CANDIDATE else None
    return mismatch.blame(StrayCast(role, call.coarsest_dtype, mismatch.symptom), source)


def _rounded_values(mismatch: Mismatch) -> Discrepancy | None:
    """Where no cast was recorded, it still shows in a result that fits the coarser dtype exactly."""
    values = mismatch.values
    if values is None or not all(value.is_float and value.has_data for value in values):
        return None
    for dtype in (torch.bfloat16, torch.float16):
        role = only_side(Both(_fits(values.reference, dtype), _fits(values.candidate, dtype)))
        explains = measures.is_coarser(dtype, mismatch.precision) and mismatch.error <= measures.eps(dtype)
        if role is not None and explains:
            return mismatch.blame(StrayCast(role, dtype, mismatch.symptom))
    return None


def _fits(value: Value, dtype: torch.dtype) -> bool:
    return torch.equal(value.samples.to(dtype).double(), value.samples)


@dataclass(frozen=True)
class OtherMode(Cause):
    """One side is in train mode and the other in eval mode."""

    kind = Kind.DIFFERENT_CODE
    training: Role
    symptom: Symptom

    def describe(self) -> str:
        ours, theirs = ("eval", "train") if self.training is CANDIDATE else ("train", "eval")
        return (
            f"The candidate is in {theirs} mode here and the reference in {ours} mode, and {self.symptom}. "
            "Call .train() or .eval() on both, and compare again."
        )

    def signature(self) -> Hashable:
        return self.training


def _other_mode(mismatch: Mismatch) -> Discrepancy | None:
    """The mode is to blame if nothing else tells the modules apart, or if only the one in train mode draws."""
    modes = settings.train_modes(mismatch.alignment, mismatch.pair)
    training = None if modes is None else only_side(modes)
    if training is None:
        return None
    draws = mismatch.pair.own_code(lambda call: call.draws_random or call.rng_digest)
    changes = settings.changed_settings(mismatch.alignment, mismatch.pair)
    if only_side(draws) is not training and [change.key for change in changes] != [settings.TRAINING]:
        return None
    return mismatch.blame(OtherMode(training, mismatch.symptom))


@dataclass(frozen=True)
class WrongBackward(Cause):
    """The general cause of a gradient that differs."""

    kind = Kind.DIFFERENT_GRADIENT
    next_step = "gp.check_gradients on each model tells whose backward is wrong."
    symptom: Symptom

    def describe(self) -> str:
        return f"The forward and the incoming gradient agree, but {self.symptom}."

    def signature(self) -> Hashable:
        """Two sites with the same code but other factors have two faults."""
        effect = self.symptom.effect
        if isinstance(effect, Pattern) and effect.relation is Relation.SCALED:
            return f"{effect.factor - 1:.2g}"
        return None


@dataclass(frozen=True)
class StoppedGradient(Cause):
    """The candidate takes values out of the graph that the reference leaves in. `how` is such as "detach"."""

    kind = Kind.CUT_GRADIENT
    how: str | None
    symptom: Symptom

    def describe(self) -> str:
        if self.how is not None:
            return f"The forward agrees, but {self.how} cuts a gradient that the reference keeps: {self.symptom}."
        return (
            f"The forward agrees, but this site cuts a gradient that the reference keeps: {self.symptom}. Look for "
            "detach, .data or no_grad."
        )

    def signature(self) -> Hashable:
        return self.how


def _recorded_stop(mismatch: Mismatch) -> Discrepancy | None:
    """A tape has each `detach` with its line."""
    if any(call.stop_gradients is None for call in mismatch.pair.calls):
        return None
    stops = mismatch.pair.own.map(lambda calls: [stop for call in calls for stop in call.stop_gradients or ()])
    if len(stops.reference) == len(stops.candidate):
        return None
    role = CANDIDATE if len(stops.candidate) > len(stops.reference) else REFERENCE
    return blame_stop(mismatch, role, stops[role][-1])


def _dead_end(mismatch: Mismatch) -> Discrepancy | None:
    """Torch's own backwards are right. So where no other ran, a gradient differs because an operand took none."""
    pair = mismatch.pair
    if not _dead_ends_tell(pair):
        return None
    # A constant is a dead end too, as in `1.01 * x`.
    if isinstance(mismatch.effect, Distance) and mismatch.effect.is_factor() and not may_be_cut(mismatch.effect.ratio):
        return None
    counts = pair.own.map(lambda calls: sum(call.dead_ends or 0 for call in calls))
    if counts.reference == counts.candidate:
        return None
    return blame_stop(mismatch, CANDIDATE if counts.candidate > counts.reference else REFERENCE)


def _dead_ends_tell(pair: CallPair) -> bool:
    counted = all(call.dead_ends is not None for call in pair.calls)
    taped = all(call.stop_gradients is not None for call in pair.calls)  # then each cut is known by itself
    # An input outside the graph is a dead end too, and no fault of this site.
    same_inputs = all(tensor.reference.requires_grad == tensor.candidate.requires_grad for tensor in pair.inputs)
    return counted and not taped and same_inputs and not any(pair.own_code(lambda call: call.custom_backward))


def blame_stop(mismatch: Mismatch, role: Role, stop: CodeLine | None = None) -> Discrepancy:
    """One side stops a gradient that the other keeps. If that is the reference, the candidate has cut nothing."""
    if role is REFERENCE:
        return mismatch.blame(WrongBackward(mismatch.symptom), hints=[hints.ReferenceStops(stop)])
    how, source = stop or (None, None)
    return mismatch.blame(StoppedGradient(how, mismatch.symptom), source)


Rule = Callable[[Mismatch], Discrepancy | None]

_FORWARD_RULES: list[Rule] = [_other_weights, _other_draws, _recorded_cast, _rounded_values, _other_mode]
_BACKWARD_RULES: list[Rule] = [_recorded_stop, _dead_end]
