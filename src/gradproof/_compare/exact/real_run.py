"""The candidate as it really runs, with no recorder and no hook. This is what judges compiled code."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._compare.alignment import CallPair
from gradproof._compare.discrepancy import Cause, Discrepancy
from gradproof._compare.exact import first_call
from gradproof._compare.exact.compared_subject import compared
from gradproof._compare.exact.models import RecordedModel
from gradproof._compare.exact.shadows import Shadows, new_watch
from gradproof._compare.roles import CANDIDATE
from gradproof._numerics import measures
from gradproof._numerics.masks import relative_error
from gradproof._numerics.tolerances import CANCELLED_SHARE, is_half
from gradproof._numerics.tolerances.comparison import EXACT_CANCELLED_SHARE, KINK_ALLOWANCE, MARGIN, honest_floor
from gradproof._overrides import announce
from gradproof._report import Kind, ReportBuilder
from gradproof._report.words import percent
from gradproof._run import parts
from gradproof._run.subject import Results, Subject
from gradproof._shadow import products
from gradproof._shadow.tape import Load, Mark

_LARGEST_SHOWN = 1e9


@dataclass(frozen=True)
class DiffersFromEager(Cause):
    """An output is right as plain eager code, and wrong when compiled or under reentrant checkpointing."""

    kind = Kind.DIFFERENT_CODE
    tensor: str
    error: float
    checkpointed: bool

    def describe(self) -> str:
        how = "With reentrant checkpointing" if self.checkpointed else "Compiled"
        size = percent(min(self.error, _LARGEST_SHOWN))
        return f"{how}, {self.tensor} is off by {size}; as plain eager code it is right."


class GradientDiffersFromEager(DiffersFromEager):
    """The same for a gradient."""

    kind = Kind.DIFFERENT_GRADIENT


class _Result(NamedTuple):
    """An output or a leaf's gradient: where it is on the tape, and its place among a run's results."""

    name: str
    is_gradient: bool
    mark: Mark | None
    number: int

    def of(self, results: Results) -> Tensor | None:
        return (results.gradients if self.is_gradient else results.outputs)[self.number]


class _BeyondEager(NamedTuple):
    """A result whose real error is well beyond the `honest` one of the recorded run."""

    result: _Result
    error: float
    honest: float
    element: dict[str, Any]


def check(shadows: Shadows, builder: ReportBuilder) -> list[Discrepancy]:
    """Hold the real run to the recorded run's own error."""
    model = shadows.models.candidate
    if model.tape.widened:
        builder.note(products.note(model.precision))
    if _would_only_repeat(shadows):
        return []
    announce("running the candidate as it is")
    real = model.subject.run()
    excess = _first_excess(shadows, real)
    if excess is None or _is_beyond_judging(model, real, excess, builder):
        return []
    return [_discrepancy(shadows, excess)]


def _would_only_repeat(shadows: Shadows) -> bool:
    """Whether a real run has only the recorded operators, and is too slow to be made all the same."""
    model = shadows.models.candidate
    if not model.tape.is_complete:
        return False
    if model.tape.widened:
        return True
    return (
        shadows.is_large
        and not model.recording.user_backward
        and first_call.was_like_recording(model, compared(model.subject).first)
    )


def _results(model: RecordedModel) -> Iterator[_Result]:
    for index, (name, end) in enumerate(zip(model.subject.output_names, model.recording.outputs, strict=True)):
        yield _Result(name, False, end.value, index)
    for index, leaf in enumerate(model.recording.leaves):
        yield _Result(leaf.name, True, leaf.gradient, index)


def _real_and_recorded(model: RecordedModel, real: Results, result: _Result) -> tuple[Tensor, Tensor] | None:
    recorded, got = result.of(model.recording.native), result.of(real)
    if recorded is None:
        return None
    return measures.dense(torch.zeros_like(recorded) if got is None else got), measures.dense(recorded)


def _first_excess(shadows: Shadows, real: Results) -> _BeyondEager | None:
    """Mostly the two runs have the same bits. What differs is held against a pass of the shadow."""
    model, found = shadows.models.candidate, dict[_Result, _BeyondEager]()
    changed = [
        each for each in _results(model) if (both := _real_and_recorded(model, real, each)) and measures.distance(*both)
    ]
    if not changed:
        return None
    largest = max((measures.rms(each) for each in model.recording.native.gradients if each is not None), default=0.0)

    def judge(result: _Result, exact: Tensor) -> None:
        if excess := _excess(model, real, result, measures.dense(exact), largest):
            found[result] = excess

    watch = new_watch()
    for result in changed:
        if result.mark is not None:
            watch[result.mark].append(partial(judge, result))
    shadows.replay(CANDIDATE, watch, backward=any(result.is_gradient for result in changed))
    return next((found[result] for result in changed if result in found), None)


def _excess(model: RecordedModel, real: Results, result: _Result, exact: Tensor, largest: float) -> _BeyondEager | None:
    both, eps = _real_and_recorded(model, real, result), measures.eps(model.precision)
    assert both is not None
    got, recorded = both
    least_rms, floor = 0.0, honest_floor(eps, got.numel())
    if result.is_gradient:
        least_rms = CANCELLED_SHARE * largest
        floor *= 1 if is_half(eps) else KINK_ALLOWANCE
    error, honest = (relative_error(each, exact, least_rms) for each in (got, recorded))
    if not error > MARGIN * max(honest, floor):
        return None
    return _BeyondEager(result, error, honest, measures.worst_element(got, exact))


def _is_beyond_judging(model: RecordedModel, real: Results, excess: _BeyondEager, builder: ReportBuilder) -> bool:
    """A real run that draws other random numbers than the recorded one says nothing."""
    draws = any(isinstance(entry, Load) and entry.random for entry in model.tape.entries)
    if draws and any(call.compiled for call in model.root.walk()):
        builder.doubt("Compiled code draws its own random numbers, so only its eager form was compared. Use eval().")
        return True
    if draws and model.redrawn:
        return True
    if not excess.result.is_gradient and _is_unsteady(model, real):
        builder.doubt("The candidate gives other outputs on each run under the same seed. Make it repeatable.")
        return True
    return False


def _is_unsteady(model: RecordedModel, first: Results) -> bool:
    limit = MARGIN * honest_floor(measures.eps(model.precision))
    return any(relative_error(a, b) > limit for a, b in zip(model.subject.run().outputs, first.outputs, strict=True))


def _discrepancy(shadows: Shadows, excess: _BeyondEager) -> Discrepancy:
    model, result = shadows.models.candidate, excess.result
    compiled = {call.site: call for call in model.root.walk() if call.compiled}
    call = compiled[_furthest_from_eager(model.subject, list(compiled))] if compiled else model.root
    site = next((pair for pair in shadows.root.walk() if pair.candidate is call), CallPair(call, call, None, [], []))
    checkpointed = model.tape.reentrant and not compiled
    what = f"the gradient of {result.name}" if result.is_gradient else f"the {result.name}"
    evidence = {"tensor": what, "error": excess.error, "honest": excess.honest}
    evidence |= excess.element
    if result.is_gradient:
        cause = GradientDiffersFromEager(what, excess.error, checkpointed)
        return Discrepancy(cause, "backward", site, (result.name,), evidence=evidence)
    return Discrepancy(DiffersFromEager(what, excess.error, checkpointed), "forward", site, evidence=evidence)


def _furthest_from_eager(subject: Subject, sites: list[str]) -> str:
    """Of several compiled modules, the one that strays furthest from its eager self on its own inputs."""
    if len(sites) == 1 or subject.root or "" in sites:
        return sites[0]
    globs = tuple(site if "#" in site else f"{site}#0" for site in sites)
    errors = {part.root[0]: _error_against_eager(part) for part in parts.split(subject, globs)}
    return max(errors, key=errors.__getitem__)


def _error_against_eager(part: Subject) -> float:
    with _torch.eager():
        eager = part.run()
    real = part.run()
    pairs = zip(chain(*real), chain(*eager), strict=True)
    errors = [relative_error(a, b, EXACT_CANCELLED_SHARE) for a, b in pairs if a is not None and b is not None]
    return max(errors, default=0.0)
