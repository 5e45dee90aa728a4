"""Compares the outputs that the shadow does not hold. `plain_values.py` says which those are."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor

from gradproof import _torch
from gradproof._compare.discrepancy import Cause, Discrepancy
from gradproof._compare.exact import allowance, faults, plain_values, widening
from gradproof._compare.exact.compared_subject import compared, is_argument
from gradproof._compare.exact.models import RecordedModel
from gradproof._compare.exact.plain_values import Unreadable
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.roles import Both, Role, for_both
from gradproof._numerics import measures
from gradproof._numerics.masks import relative_error
from gradproof._numerics.tolerances.comparison import BACKWARD_GROWTH, MARGIN, PLAIN_VALUES
from gradproof._report import Kind, ReportBuilder
from gradproof._report.coverage import Item, Part
from gradproof._report.words import listing
from gradproof._run import user_code
from gradproof._run.distance import Distance


class _Unchanged(Enum):
    """Stands for the part of an argument that only the other model changes."""

    VALUE = auto()

    def __repr__(self) -> str:
        return "as it was"


class PlainOutput(NamedTuple):
    """One output of both models, how far apart it is, and how far it may be. The `limit` of an exact value is 0.

    `real` are the values in the models' own dtypes, if those differ and `values` come from runs in more digits.
    """

    name: str
    values: Both[Any]
    error: float
    limit: float
    real: Both[Tensor] | None = None

    @property
    def differs(self) -> bool:
        """Whether it is beyond its limit."""
        return self.error > self.limit


@dataclass(frozen=True)
class OtherValue(Cause):
    """An output that is no dense tensor differs."""

    kind = Kind.DIFFERENT_CODE
    output: PlainOutput

    def describe(self) -> str:
        name, values, error, limit, _ = self.output
        subject = f"After the forward, {name}" if is_argument(name) else f"The {name.removeprefix('the ')}"
        if _are_alike(values) and values.reference.numel() > 1:
            effect = Distance(error, 1.0) if limit else Distance(changed=error)
            return f"{subject} {effect.describe()}."
        return f"{subject} is {_shown(values.candidate)}, and the reference's is {_shown(values.reference)}."


def first_values(model: RecordedModel) -> dict[str, Any]:
    """What a model returned in its first run."""
    return compared(model.subject).first.values


def returns_values(model: RecordedModel) -> bool:
    """Whether a model returns anything but None and empty tensors."""
    return any(each.numel() if isinstance(each, Tensor) else each is not None for each in first_values(model).values())


def compare(shadows: Shadows, builder: ReportBuilder) -> list[PlainOutput]:
    """Those that can be compared. The others are accounted for in the builder."""
    values = shadows.models.map(first_values)
    found = []
    for names in _paired(shadows, values, builder):
        both = Both(*(values[role].get(names[role], _Unchanged.VALUE) for role in Role))
        if unreadable := next((each for each in both if isinstance(each, Unreadable)), None):
            builder.coverage.miss([item(shadows, names.candidate)], f"It is {unreadable.kind}. Return a dense one.")
        elif (output := _settled(shadows, names, both)) is not None:
            found.append(output)
        else:
            builder.coverage.skip([item(shadows, names.candidate)], "It changes from one run to the next.")
            builder.note(f"The {names.candidate} changes from one run to the next, so it was not compared.")
    return found


def item(shadows: Shadows, name: str) -> Item:
    """An output's entry in the coverage. That of an included part has its site in front."""
    site = shadows.root.site
    return Item(Part.ARGUMENT if is_argument(name) else Part.OUTPUT, f"{site}.{name}" if site else name, "forward")


def blame(shadows: Shadows, outputs: list[PlainOutput]) -> Discrepancy:
    """For outputs that differ although no site's tensors do."""
    first = outputs[0]
    evidence = {"tensor": first.name}
    if _are_alike(first.values) and first.values.reference.numel():
        evidence |= faults.worst_element(first.values.candidate, first.values.reference)
    names = tuple(item(shadows, each.name).name for each in outputs)
    source = shadows.alignment.modules(shadows.root).candidate.source
    return Discrepancy(OtherValue(first), "forward", shadows.root, names, source, evidence=evidence)


def _paired(shadows: Shadows, values: Both[dict[str, Any]], builder: ReportBuilder) -> Iterator[Both[str]]:
    """By name, and then arrays by shape. What the shadow compares is left out."""
    spare = for_both(lambda role: [name for name in values[role] if name not in _in_shadow(shadows, role)])
    for name in dict.fromkeys(filter(is_argument, [*spare.candidate, *spare.reference])):
        yield Both(name, name)
    spare = spare.map(lambda names: [name for name in names if not is_argument(name)])
    for name in list(spare.candidate):
        options = (
            [name] if name in spare.reference else [each for each in spare.reference if each not in values.candidate]
        )
        ours = next((each for each in options if _fit(Both(each, name), values)), None)
        if ours is not None:
            spare.reference.remove(ours)
            spare.candidate.remove(name)
            yield Both(ours, name)
    for role in Role:
        if alone := [name for name in spare[role] if values[role][name] is not None]:
            builder.coverage.skip([item(shadows, name) for name in alone], f"Only the {role} returns it.")
            builder.note(f"Only the {role} returns {listing(alone)}.")


def _in_shadow(shadows: Shadows, role: Role) -> set[str]:
    paired = {tensor.ports[role] for tensor in shadows.root.outputs}
    return {name for name, port in shadows.root.calls[role].outputs.items() if port in paired}


def _fit(names: Both[str], values: Both[dict[str, Any]]) -> bool:
    both = for_both(lambda role: values[role][names[role]])
    if names.reference != names.candidate:
        return _are_alike(both) and (both.reference.ndim > 0 or len(values.reference) == len(values.candidate) == 1)
    # A fused layer returns None in the place of what it does not compute, such as attention weights.
    return not any(each is None for each in both) or not any(isinstance(each, Tensor) and each.ndim for each in both)


def _are_alike(values: Both[Any]) -> bool:
    return all(isinstance(each, Tensor) for each in values) and values.reference.shape == values.candidate.shape


def _measured(name: str, values: Both[Any], limit: float) -> PlainOutput:
    if not _are_alike(values):
        same = not any(isinstance(each, Tensor) for each in values) and values.reference == values.candidate
        return PlainOutput(name, values, 0.0 if same else math.inf, 0.0)
    expected, got = values.map(measures.wide)
    if not any(measures.is_float(each.dtype) for each in values):
        return PlainOutput(name, values, relative_error(got, expected) if got.numel() else 0.0, 0.0)
    wide = values.map(lambda each: measures.wide(each if measures.is_float(each.dtype) else each.double()))
    return PlainOutput(name, wide, relative_error(wide.candidate, wide.reference), limit)


def _settled(shadows: Shadows, names: Both[str], values: Both[Any]) -> PlainOutput | None:
    """A difference may be rounding, which a run in more digits shows. None if a model does not repeat the value."""
    output = _measured(names.candidate, values, PLAIN_VALUES)
    if not output.differs:
        return output
    subjects = shadows.models.map(lambda model: model.subject)
    for role in Role:
        subjects[role].reset()
        with _torch.eager():
            again = plain_values.of_run(subjects[role])[1].get(names[role], _Unchanged.VALUE)
        if _measured("", Both(values[role], again), MARGIN * measures.eps(shadows.precision)).differs:
            return None
    if is_argument(names.candidate):  # nothing puts an argument back between the runs in more digits
        return _measured(names.candidate, values, _loose_limit(shadows))
    derived = allowance.of_derived_weights(shadows, shadows.root, needs_spare=True)
    for double in (True, False):
        if (wide := _run_widened(shadows, names, double)) is not None:
            coarsest = max(
                (
                    measures.eps(each.dtype)
                    for each in wide
                    if isinstance(each, Tensor) and measures.is_float(each.dtype)
                ),
                default=0.0,
            )
            settled = _measured(names.candidate, wide, max(PLAIN_VALUES, derived, MARGIN * coarsest))
            return settled._replace(real=output.values if _are_alike(values) else None)
    return _measured(names.candidate, values, _loose_limit(shadows))


def _loose_limit(shadows: Shadows) -> float:
    return max(PLAIN_VALUES, BACKWARD_GROWTH * measures.eps(shadows.precision))


def _run_widened(shadows: Shadows, names: Both[str], double: bool) -> Both[Any] | None:
    """None if a model refuses that dtype."""

    def run(role: Role) -> Any:
        subject = shadows.models[role].subject
        subject.guard.reseed()
        return plain_values.of_run(subject)[1].get(names[role])

    try:
        with widening.widened(shadows, double), _torch.eager():
            return for_both(run)
    except user_code.SubjectError:
        return None


def _shown(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"{value!r:.60}"
    return f"{value.item():.7g}" if value.numel() == 1 else f"of shape {list(value.shape)}"
