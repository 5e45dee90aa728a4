"""Which steps of a trace can be judged, and the account of what a step's searches did not get to."""

from collections.abc import Iterator

from gradproof._compare.alignment import WeightPair
from gradproof._compare.drift import items, weights
from gradproof._compare.drift.items import Reason
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.roles import Role
from gradproof._numerics.tolerances import drift as rules
from gradproof._report import ReportBuilder
from gradproof._report.coverage import Coverage, Item, Part, Phase
from gradproof._report.words import steps_text
from gradproof._run.model import Run, Weight
from gradproof._traces.judge.resume import Timeline
from gradproof._traces.store.ranks import Ranked
from gradproof._traces.store.sources import Source

NEVER_RAN = (
    "The recorded model was never called, and got no gradient and no update. Give record the very object that is "
    "trained, and not a copy."
)
IDLE_STEP = "The model did not run in it."
_FOREIGN_OPTIMIZER = (
    "It holds none of the recorded model's trainable weights, so nothing is updated. Build it from that model's "
    "parameters, after the model has been copied, wrapped or adapted."
)
_LEFT_OUT = "include= or exclude= left it out of the trace."
UNSTORABLE = "A trace cannot hold it, so it shows only in the site that reads it."
IDLE_BUFFER = "It differs between the runs, with no effect on what was recorded."
_AROUND = "It has no tensor that both runs hold, so it was judged through the code around it."
_NO_COUNTERPART = "It has no counterpart element by element, so it was judged through the site that reads it."
_NO_SITES = "No call site has a counterpart. Map the reference's names to the candidate's with names=."
_NO_BACKWARD = "At least one run has no backward here whose gradients count."
_NO_OWN_GRADIENT = "No gradient of its own could be told from those of the code around it."
_NO_UPDATE = "No update that both runs made was recorded."
_FROZEN = "It is frozen."
_BORROWED = "The reference took it from the trace."
_NO_LIVE_UPDATE = "A live reference has no optimizer."
SUMMED = (
    "A live reference cannot check a gradient that several calls of the model add up to, or a shared weight's where "
    "drift is large. Record the reference too."
)


def of_step(number: int) -> Item:
    """A step as a whole."""
    return Item(Part.STEP, f"step {number}")


def common_steps(timeline: Timeline, builder: ReportBuilder) -> list[int]:
    """The steps that both runs have."""
    common = set.intersection(*(set(timeline.steps(role)) for role in Role))
    unfinished: set[int] = set()
    for source, offset in zip(timeline.sources, timeline.offsets, strict=True):
        doubt_unfinished(source, builder)
        unfinished.update(number + offset for number in (source.unfinished if isinstance(source, Ranked) else ()))
    for role in Role:
        if alone := sorted(set(timeline.steps(role)) - common - unfinished):
            builder.note(f"Only the {role} has {steps_text(alone)}.")
            builder.coverage.skip(map(of_step, alone), f"Only the {role} has it.")
    if not common:
        builder.doubt("The runs have no recorded step in common. Record the same steps of both.")
    builder.coverage.expect(map(of_step, sorted(common)))
    return sorted(common)


def doubt_unfinished(source: Source, builder: ReportBuilder) -> None:
    """A step that only some ranks finished leaves the verdict open."""
    if isinstance(source, Ranked):
        for text in source.doubts():
            builder.doubt(text)


def is_blind(run: Run, builder: ReportBuilder) -> bool:
    """Whether the recorder missed a part of the step. That leaves the verdict open: a gap is no evidence."""
    for reason in run.blind_spots:
        builder.doubt(f"The trace is incomplete, because {reason}. Record it with a newer gradproof or another torch.")
    return bool(run.blind_spots)


def account_for_recording(run: Run, coverage: Coverage) -> None:
    """What one trace lacks, whatever it is compared with."""
    phases: tuple[Phase, ...] = ("forward", "backward")
    coverage.exclude([Item(Part.SITE, site, phase) for site in run.excluded_sites for phase in phases], _LEFT_OUT)
    coverage.exclude([Item(Part.WEIGHT, name, "forward") for name in run.excluded_weights], _LEFT_OUT)
    coverage.skip([Item(Part.WEIGHT, name, "forward") for name in run.unrecorded], UNSTORABLE)
    # An optimizer may also train copies of the weights, which are written back.
    parameters = [weight for weight in run.weights if not weight.buffer]
    trains = any((weight.group is not None and weight.trainable) or weight.changed for weight in parameters)
    if run.groups and not (trains or run.excluded_weights or run.unrecorded):
        coverage.miss([Item(Part.OPTIMIZER, "")], _FOREIGN_OPTIMIZER)


def account_for_rest(step: StepComparison, passed: bool) -> None:
    """List all that a step holds. What no search has spoken of gets its reason, unless a fault stood in the way."""
    coverage = step.coverage
    for run in step.runs:
        account_for_recording(run, coverage)
    if passed:
        for weight in step.weights:
            _account_for_gradient(step, weight)
            _account_for_value(step, weight)
    if step.tops and all(all(call.children for call in top.calls) and not top.children for top in step.tops):
        coverage.miss([Item(Part.RUN, "")], _NO_SITES)
    _fill_in(coverage, [*_sites(step), *_weights(step)], passed)


def account_for_live(step: StepComparison, passed: bool) -> None:
    """The same for a live reference. It has weights of its own only in step 0, and no optimizer."""
    if passed and step.number == 0:
        for pair in step.weights:
            _account_for_value(step, pair)
    rest = list(_sites(step))
    for weight in step.runs.candidate.weights:
        rest.append((items.of_weight(weight, "forward"), _BORROWED if step.number else _NO_COUNTERPART))
        if not weight.buffer:
            rest.append((items.of_weight(weight, "backward"), _why_no_live_gradient(weight)))
            rest.append((items.of_weight(weight, "update"), _NO_LIVE_UPDATE))
    _fill_in(step.coverage, rest, passed)


def _why_no_live_gradient(weight: Weight) -> str:
    if not weight.trainable:
        return _FROZEN
    return SUMMED if weight.gets_gradient else Reason.NO_GRADIENT


def _fill_in(coverage: Coverage, reasons: list[tuple[Item, str]], passed: bool) -> None:
    for item, reason in reasons:
        if item in coverage.entries:
            continue
        if passed:
            coverage.skip([item], reason)
        else:
            coverage.expect([item])


def _has_backward(step: StepComparison) -> bool:
    return all(run.has_gradients for run in step.runs) and not step.overflowed


def _account_for_gradient(step: StepComparison, weight: WeightPair) -> None:
    """Where rounding chose other experts, no limit holds. The gradients can then only be seen to be roughly alike."""
    item = items.of_weight(weight.candidate, "backward")
    if item not in step.coverage.entries and _has_backward(step) and not weight.candidate.buffer:
        apart = step.weight_gradients(weight)
        if apart.size:
            step.agreed([item], apart.relative, rules.COARSEST_RESOLUTION)


def _account_for_value(step: StepComparison, weight: WeightPair) -> None:
    item, error = items.of_weight(weight.candidate, "forward"), step.values(weight).relative
    gradient = step.coverage.entries.get(items.of_weight(weight.candidate, "backward"))
    is_cast, is_buffer = weights.is_cast(step, weight), weight.candidate.buffer
    if is_buffer and not is_cast and (step.number == 0 or error > rules.COARSEST_RESOLUTION):
        step.coverage.skip([item], IDLE_BUFFER)
    elif not is_cast and gradient is not None and gradient.reason is Reason.ALL_NOISE:
        step.coverage.skip([item], Reason.ALL_NOISE)
    else:
        step.agreed([item], error, weights.cast_limit(weight) + rules.DRIFT_BETWEEN_STEPS * error)


def _sites(step: StepComparison) -> Iterator[tuple[Item, str]]:
    batches = step.runs.candidate.micro_batches
    has_backward = any(call.got_gradient for batch in batches for call in batch.walk())
    for site in dict.fromkeys(call.site for batch in batches for call in batch.walk()):
        yield Item(Part.SITE, site, "forward"), _AROUND
        yield Item(Part.SITE, site, "backward"), _NO_OWN_GRADIENT if has_backward else _NO_BACKWARD


def _weights(step: StepComparison) -> Iterator[tuple[Item, str]]:
    tracked, has_backward = {each.name for each in step.weights}, _has_backward(step)
    for weight in step.runs.candidate.weights:
        yield items.of_weight(weight, "forward"), _NO_COUNTERPART
        if not weight.buffer:
            reason = _why_untrained(weight, weight.name in tracked)
            yield items.of_weight(weight, "backward"), reason or (Reason.NO_GRADIENT if has_backward else _NO_BACKWARD)
            yield items.of_weight(weight, "update"), reason or _NO_UPDATE


def _why_untrained(weight: Weight, is_tracked: bool) -> str | None:
    if not weight.trainable:
        return _FROZEN
    return None if is_tracked else _NO_COUNTERPART
