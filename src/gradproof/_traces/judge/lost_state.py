"""All that a resumed run did not get back. One loss would hide the next, so each is judged from what was recorded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from gradproof._compare.alignment import CallPair, WeightPair
from gradproof._compare.discrepancy import Cause, Discrepancy, FixedWords
from gradproof._compare.drift import weights
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.roles import CANDIDATE, REFERENCE, Both, Role
from gradproof._numerics import measures
from gradproof._numerics.tolerances import drift as rules
from gradproof._report import Kind
from gradproof._run.model import Call, Run
from gradproof._traces.judge import update
from gradproof._traces.judge.resume import HALF_DTYPES, Timeline, distance_up_to_cast
from gradproof._traces.judge.update_causes import OtherOptimizerSettings, UpdateCause


class _Advice(FixedWords):
    WEIGHTS = "The checkpoint did not bring the weights back as they were: save all of them, in their own dtype."
    POSITION = "A resumed run must restore its position in the data: the epoch, the sampler and the batches done."
    GENERATOR_TOO = "The state of the random generator was not restored either, which matters if the data come from it."
    SCHEDULER = "A resumed run must load the state of its learning-rate scheduler, after making it."


@dataclass(frozen=True)
class _Rounded:
    dtype: torch.dtype

    def describe(self) -> str:
        return f"The checkpoint holds the weights rounded to {measures.dtype_name(self.dtype)}. Save them as they are."


@dataclass(frozen=True)
class LostGenerator(Cause):
    """The model draws other random numbers from the first step on."""

    kind = Kind.DIFFERENT_DRAWS

    def describe(self) -> str:
        return (
            "This site draws other random numbers, since the state of the random generator was not restored. Save "
            "torch.get_rng_state() and that of each device with the checkpoint, and set them last."
        )


@dataclass(frozen=True)
class LostOptimizerState(UpdateCause):
    """The optimizer begins the step with other moments, or with none."""

    label = "update"
    role: Role
    is_empty: bool

    def describe(self) -> str:
        has = "no state" if self.is_empty else "another state"
        return (
            f"The {self.role}'s optimizer has {has} for {self.name}, so its updates differ. A resumed run must load "
            "the optimizer's state_dict() of the same step."
        )


def resumed_side(runs: Both[Run]) -> Role | None:
    """The run that began later, if either was resumed."""
    if not any(run.first_step for run in runs):
        return None
    return CANDIDATE if runs.candidate.first_step >= runs.reference.first_step else REFERENCE


def all_causes(step: StepComparison, found: Discrepancy | None, timeline: Timeline) -> list[Discrepancy]:
    """`found`, which is what the search says, with or in favour of each part of the state that was lost."""
    role, causes = resumed_side(step.runs), [] if found is None else [found]
    if role is None:
        return causes
    if step.number == step.runs[role].first_step:
        causes = _at_start(step, role, found)
    settings = [each for each in causes if isinstance(each.cause, OtherOptimizerSettings)]
    if causes and not settings:
        settings = _later_settings(step, timeline)
    others = [each for each in causes if each not in settings]
    return others + [each.with_hint(_Advice.SCHEDULER) if "lr" in each.evidence["got"] else each for each in settings]


def _at_start(step: StepComparison, role: Role, found: Discrepancy | None) -> list[Discrepancy]:
    kind, same_origin = None if found is None else found.kind, _has_same_origin(step)
    causes = _lost_weights(step, role) if same_origin else []
    if found is not None and kind == Kind.DIFFERENT_BATCH:
        causes.append(_lost_position(step, found))
    # Otherwise the forward has shown that the draws, if any, have no effect.
    if causes or kind in (Kind.DIFFERENT_DRAWS, Kind.DIFFERENT_WEIGHTS):
        causes += _lost_generator(step)
    state = _lost_optimizer_state(step, role, same_origin)
    if found is not None and not _follows_from(found, causes, state):
        causes.insert(0, found)
    return causes + state


def _follows_from(found: Discrepancy, causes: list[Discrepancy], state: list[Discrepancy]) -> bool:
    if found.kind == Kind.DIFFERENT_WEIGHTS:
        return any(each.kind == found.kind for each in causes)
    is_update = found.phase == "update" and not isinstance(found.cause, OtherOptimizerSettings)
    return bool(causes) or (is_update and bool(state))


def _has_same_origin(step: StepComparison) -> bool:
    """Whether the checkpoint is this very run's. One from a twin that has drifted rightly differs a little."""
    trained = [each for each in step.parameters if each.candidate.trainable and all(v.has_data for v in each.values)]
    same = [each for each in trained if not distance_up_to_cast(*(value.samples for value in each.values))]
    return bool(same) and 2 * len(same) >= len(trained)


def _lost_weights(step: StepComparison, role: Role) -> list[Discrepancy]:
    differing = [each for each in step.weights if not weights.is_cast(step, each)]
    # A weight near 1 may round alike in both dtypes, so the one that explains the most weights counts.
    counts = {each: sum(_is_rounded(weight, role, each) for weight in differing) for each in HALF_DTYPES}
    dtype = max(counts, key=counts.__getitem__)
    found = weights.blame(step, differing)
    return [] if found is None else [replace(found, hints=(_Rounded(dtype) if counts[dtype] else _Advice.WEIGHTS,))]


def _is_rounded(weight: WeightPair, role: Role, dtype: torch.dtype) -> bool:
    if not all(value.has_data and value.is_float for value in weight.values):
        return False
    original, resumed = weight.values[role.other].samples, weight.values[role].samples
    return torch.equal(original.float().to(dtype).double(), resumed) and not torch.equal(original, resumed)


def _lost_position(step: StepComparison, found: Discrepancy) -> Discrepancy:
    found = replace(found, hints=(_Advice.POSITION,))
    states = step.runs.map(lambda run: [each.digest for each in run.training_batches()[0].rng_states.values()])
    is_told = bool(_lost_generator(step))
    return found if is_told or states.reference == states.candidate else found.with_hint(_Advice.GENERATOR_TOO)


def _lost_generator(step: StepComparison) -> list[Discrepancy]:
    """At the first site whose own code draws."""
    drawing = [pair for pair in step.alignment.walk() if all(call.rng_digest for call in pair.calls)]
    first = next((pair for pair in drawing if not any(child.candidate.rng_digest for child in pair.children)), None)
    if first is None or first.reference.rng_digest == first.candidate.rng_digest:
        return []
    # With other data a dropout may have another shape, and is then in no pair.
    calls = first.calls.map(_first_to_draw)
    is_inner = calls.candidate is not first.candidate and calls.reference.site == calls.candidate.site
    return [Discrepancy(LostGenerator(), "forward", CallPair.of(calls, first) if is_inner else first)]


def _first_to_draw(call: Call) -> Call:
    return next((_first_to_draw(child) for child in call.children if child.rng_digest), call)


def _lost_optimizer_state(step: StepComparison, role: Role, same_origin: bool) -> list[Discrepancy]:
    """The sizes of two states tell only if they come from the same weights, sharded alike."""
    states = dict(_states(step))
    empty = [each for each, both in states.items() if both[role.other] and not both[role]]
    comparable = same_origin and len({len(run.ranks_seen) for run in step.runs}) == 1
    other = [each for each, both in states.items() if comparable and _sizes_differ(both)]
    if not empty and 2 * len(other) <= len(states):
        return []
    cause = LostOptimizerState((empty or other)[0].name, role, bool(empty))
    groups = {each.candidate.group for each in empty or other}
    names = tuple(each.name for each in step.weights if each.candidate.group in groups and each.candidate.trainable)
    return [Discrepancy(cause, "update", names=names, evidence={"cause": cause.label})]


def _states(step: StepComparison) -> Iterator[tuple[WeightPair, Both[dict[str, float]]]]:
    """Those that were measured in both runs, of optimizers of one class."""
    for each in step.weights:
        ours, theirs = each.reference.optimizer_state, each.candidate.optimizer_state
        groups = update.groups_of(step, each)
        if ours is not None and theirs is not None and groups and groups.reference.type == groups.candidate.type:
            yield each, Both(ours, theirs)


def _sizes_differ(states: Both[dict[str, float]]) -> bool:
    ours, theirs = states
    return any(not math.isclose(ours[key], theirs[key], rel_tol=rules.OTHER_STATE) for key in ours if key in theirs)


def _later_settings(step: StepComparison, timeline: Timeline) -> list[Discrepancy]:
    """A scheduler that starts over may show only some steps on, since the optimizer's state brings back one `lr`."""
    common = set(timeline.steps(REFERENCE)) & set(timeline.steps(CANDIDATE))
    for number in sorted(each for each in common if each >= step.number):
        ours, theirs = (timeline.read(role, number) for role in Role)
        assert ours is not None and theirs is not None
        if found := _other_settings(Both(ours, theirs)):
            return [replace(found, step=number)]
    return []


def _other_settings(runs: Both[Run]) -> Discrepancy | None:
    if [group.type for group in runs.reference.groups] != [group.type for group in runs.candidate.groups]:
        return None
    for index, groups in enumerate(zip(runs.reference.groups, runs.candidate.groups, strict=True)):
        names = tuple(weight.name for weight in runs.candidate.weights if weight.group == index)
        if names and (changes := update.changed_settings(Both(*groups))):
            found = update.blame_settings(names[0], changes, gradients_agree=False)
            return replace(found, names=names).with_evidence(cause=found.cause.signature())
    return None
