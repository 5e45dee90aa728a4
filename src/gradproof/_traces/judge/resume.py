"""A run that was resumed from a checkpoint counts its steps from 0. Its weights tell where the original was."""

import statistics
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare.roles import CANDIDATE, REFERENCE, Both, Role, for_both
from gradproof._numerics import measures
from gradproof._numerics.tolerances import drift as rules
from gradproof._overrides import announce
from gradproof._report import ReportBuilder
from gradproof._run.model import Run
from gradproof._run.values import Value
from gradproof._traces.judge import ranked_steps
from gradproof._traces.store.sources import Source

_MOST_PROBES = 5
"""So many weights are looked up in each step of the original. One that was not loaded is then outvoted."""

HALF_DTYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Timeline:
    """Two traces with their steps counted alike. `offsets` are added to each one's own numbers."""

    sources: Both[Source]
    offsets: Both[int]

    def steps(self, role: Role) -> list[int]:
        """The steps that one side has."""
        return [number + self.offsets[role] for number in self.sources[role].steps]

    def read(self, role: Role, number: int) -> Run | None:
        """One side's step, if it was recorded."""
        own, source = number - self.offsets[role], self.sources[role]
        return _shifted(source.read(own), self.offsets[role]) if own in source.steps else None

    def read_both(self, number: int) -> Both[Run]:
        """A step that both have."""
        runs = ranked_steps.read(self.sources, self.offsets.map(lambda offset: number - offset))
        return for_both(lambda role: _shifted(runs[role], self.offsets[role]))


def _shifted(run: Run, offset: int) -> Run:
    if not offset:
        return run
    skips = [number + offset for number in run.skips]
    return replace(run, step=run.step + offset, first_step=run.first_step + offset, skips=skips)


class _Match(NamedTuple):
    """How well a step of the original fits the start of the resumed run. The smallest is the best.

    A warm-up may leave two steps with the same weights. Then only the optimizer's state and the batch tell them apart.
    """

    mean_share: float
    lacks_state: bool
    other_batch: bool
    number: int
    median_share: float


def line_up(sources: Both[Source], builder: ReportBuilder) -> Timeline:
    """Either side may be the resumed one."""
    for role in (CANDIDATE, REFERENCE):
        if offset := _offset(sources[role.other], sources[role]):
            declared = sources[role.other].read(sources[role.other].steps[0]).first_step
            if offset < declared:  # the other run began later, so it is the resumed one, with too high a first_step
                return _moved(sources, role.other, declared, -offset, builder)
            return _moved(sources, role, 0, offset, builder)
    return Timeline(sources, Both(0, 0))


def _moved(sources: Both[Source], role: Role, declared: int, offset: int, builder: ReportBuilder) -> Timeline:
    despite = f", although it was recorded with first_step={declared}" if declared else ""
    builder.note(
        f"The {role} resumes the {role.other}'s run at step {declared + offset}, by its weights{despite}. Steps are "
        f"counted as in the {role.other}."
    )
    return Timeline(sources, Both(0, offset) if role is CANDIDATE else Both(offset, 0))


def _offset(original: Source, resumed: Source) -> int:
    if not original.steps or not resumed.steps or (resumed.steps[0] and set(original.steps) & set(resumed.steps)):
        return 0
    start = resumed.read(resumed.steps[0])
    probes = _probes(start)
    if not probes or start.first_step:
        return 0
    matches: list[_Match] = []
    digests: dict[tuple[str, ...], int] = {}
    for number in (number for number in original.steps if number >= start.step):
        announce(f"looking for the resumed weights in step {number}")
        run = original.read(number)
        if not (new := _matches(run, start, probes, with_end=number + 1 not in original.steps)):
            return 0  # the models have other weights
        matches += new
        digests.setdefault(_digests(run, probes), number)
        best = min(matches)
        is_close = best.mean_share <= rules.SAME_STEP / len(probes) and not best.lacks_state
        if is_close and (best.number == start.step or not best.other_batch):
            break
    if matches and min(matches).median_share <= rules.SAME_STEP:
        return min(matches).number - start.step
    return _offset_of_later_step(resumed, probes, digests)


def _offset_of_later_step(resumed: Source, probes: dict[str, Value], digests: dict[tuple[str, ...], int]) -> int:
    """The original may not have recorded the checkpoint's step. A later one must then have the very same bits."""
    for number in resumed.steps[1:] if max(digests.values(), default=0) > resumed.steps[0] else ():
        if (found := digests.get(_digests(resumed.read(number), probes))) is not None:
            return max(found - number, 0)
    return 0


def _probes(run: Run) -> dict[str, Value]:
    """A few trained weights from all over the model. Matrices are best, since a norm's scale hardly moves."""
    trained = [each for each in run.weights if each.trainable and each.value.is_float and each.value.has_data]
    # A warm-up that starts over makes a first step that changes nothing.
    moving = [each for each in trained if each.changed] or [each for each in trained if each.group is not None]
    chosen = [each for each in moving if len(each.value.shape) > 1] or moving
    stride = max(1, len(chosen) // _MOST_PROBES)
    return {each.name: each.value for each in chosen[::stride][-_MOST_PROBES:]}


def _digests(run: Run, probes: dict[str, Value]) -> tuple[str, ...]:
    return tuple(weight.value.digest for weight in run.weights if weight.name in probes)


def _matches(run: Run, start: Run, probes: dict[str, Value], with_end: bool) -> list[_Match]:
    """For the weights at the start of a step, and `with_end` for those that it leaves to the next."""
    weights = [each for each in run.weights if each.name in probes and each.value.form == probes[each.name].form]
    if len(weights) < len(probes) or not all(each.value.has_data and each.final.has_data for each in weights):
        return []
    updates = [measures.distance(each.value.samples, each.final.samples) for each in weights]

    def match(number: int, values: list[Value], other_batch: bool) -> _Match:
        apart = [distance_up_to_cast(v.samples, probes[w.name].samples) for v, w in zip(values, weights, strict=True)]
        shares = [_share(each, update) for each, update in zip(apart, updates, strict=True)]
        lacks_state = number == run.step and _has_state(start) is True and _has_state(run) is False
        return _Match(statistics.fmean(shares), lacks_state, other_batch, number, statistics.median_low(shares))

    found = [match(run.step, [each.value for each in weights], _batch(run) != _batch(start))]
    return [*found, match(run.step + 1, [each.final for each in weights], True)] if with_end else found


def _share(apart: float, update: float) -> float:
    return apart / update if apart < update else float(apart > 0)


def _has_state(run: Run) -> bool | None:
    """Whether an optimizer had stepped before. None if the trace does not tell."""
    states = [each.optimizer_state for each in run.weights if each.optimizer_state is not None]
    return any(any(state.values()) for state in states) if states else None


def _batch(run: Run) -> list[str]:
    return [port.value.digest for batch in run.training_batches() for port in batch.inputs.values()]


def distance_up_to_cast(a: Tensor, b: Tensor) -> float:
    """Between two weights' samples. If one was rounded to half precision, the other is rounded in the same way."""
    found = [measures.distance(a, b)]
    for dtype in HALF_DTYPES:
        x, y = a.float().to(dtype).double(), b.float().to(dtype).double()
        if torch.equal(x, a) or torch.equal(y, b):
            found.append(measures.distance(x, y))
    return min(found)
