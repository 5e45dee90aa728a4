"""The candidate as it really runs, with no recorder and no hook. This is what judges compiled code."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._compare.alignment import CallPair
from gradproof._compare.discrepancy import Cause, Discrepancy
from gradproof._compare.exact.models import RecordedModel
from gradproof._compare.exact.shadows import Shadows, ShadowValues
from gradproof._compare.roles import Both
from gradproof._numerics import measures
from gradproof._numerics.masks import relative_error
from gradproof._numerics.tolerances import CANCELLED_SHARE, is_half
from gradproof._numerics.tolerances.comparison import EXACT_CANCELLED_SHARE, KINK_ALLOWANCE, MARGIN, honest_floor
from gradproof._report import Kind, ReportBuilder
from gradproof._report.words import percent
from gradproof._run import parts
from gradproof._run.subject import Results, Subject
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
    """An output or a leaf's gradient: where it is on the tape, and what the real and the recorded run made of it."""

    name: str
    is_gradient: bool
    mark: Mark | None
    real: Tensor | None
    recorded: Tensor | None


class _BeyondEager(NamedTuple):
    """A result whose real error is well beyond the `honest` one of the recorded run."""

    result: _Result
    error: float
    honest: float
    values: Both[Tensor]


def check(shadows: Shadows, exact: ShadowValues, builder: ReportBuilder) -> list[Discrepancy]:
    """Hold the real run to the recorded run's own error. `exact` has the shadow's outputs and gradients."""
    model = shadows.models.candidate
    if model.tape.widened:
        dtype = measures.dtype_name(model.precision)
        builder.note(f"This CPU is slow at {dtype}, so large matrix products were summed in float32 and rounded once.")
        if _is_all_on_tape(model):
            return []
    real = model.subject.run()
    excess = next(_excesses(model, real, exact), None)
    if excess is None or _is_beyond_judging(model, real, excess, builder):
        return []
    return [_discrepancy(shadows, excess)]


def _is_all_on_tape(model: RecordedModel) -> bool:
    """Whether a real run would only repeat the recorded operators, which is not worth its slow products."""
    tape = model.tape
    opaque = any(isinstance(entry, Load) and not entry.random for entry in tape.entries)
    return not (tape.compiled or tape.reentrant or opaque or any(node.opaque for node in tape.nodes))


def _results(model: RecordedModel, real: Results) -> Iterator[_Result]:
    recording, recorded = model.recording, model.recording.native
    for name, end, *values in zip(
        model.subject.output_names, recording.outputs, real.outputs, recorded.outputs, strict=True
    ):
        yield _Result(name, False, end.value, *values)
    for leaf, got, eager in zip(recording.leaves, real.gradients, recorded.gradients, strict=True):
        yield _Result(leaf.name, True, leaf.gradient, got, eager)


def _excesses(model: RecordedModel, real: Results, exact: ShadowValues) -> Iterator[_BeyondEager]:
    eps = measures.eps(model.precision)
    largest = max((measures.rms(g) for g in model.recording.native.gradients if g is not None), default=0.0)
    for result in _results(model, real):
        if result.recorded is None or result.mark not in exact:
            continue
        got = torch.zeros_like(result.recorded) if result.real is None else result.real
        if not measures.distance(got, result.recorded):
            continue
        least_rms, floor = 0.0, honest_floor(eps, got.numel())
        if result.is_gradient:
            least_rms = CANCELLED_SHARE * largest
            floor *= 1 if is_half(eps) else KINK_ALLOWANCE
        error = relative_error(measures.dense(got), exact[result.mark], least_rms)
        honest = relative_error(measures.dense(result.recorded), exact[result.mark], least_rms)
        if error > MARGIN * max(honest, floor):
            yield _BeyondEager(result, error, honest, Both(exact[result.mark], got))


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
    evidence |= measures.worst_element(excess.values.candidate, excess.values.reference)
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
