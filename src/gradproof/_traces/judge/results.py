"""What a call returns beside tensors: numbers, text, classes of distributions, and objects that were not recorded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradproof._compare import common_causes
from gradproof._compare.alignment import CallPair
from gradproof._compare.discrepancy import Cause, Discrepancy
from gradproof._compare.drift import items
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.roles import Both, Role
from gradproof._numerics import measures
from gradproof._numerics.tolerances import drift as rules
from gradproof._report import Kind
from gradproof._run import layout
from gradproof._run.model import Call, MicroBatch, Port
from gradproof._run.values import Value

NOT_RECORDED = "It is an object that was not recorded, such as a cache. To have it compared, return its tensors."
ONE_SIDE = "Only one of the runs returns it."
_OTHER_FORM = "The runs return it in forms that cannot be compared. Make both return the same type."
_OTHER_TEXT = "It is text that differs, which drift may have caused. Return the scores that it is made from too."

_LARGEST_INTEGER = 2**63 - 1


@dataclass(frozen=True)
class OtherClass(Cause):
    """The model returns another kind of distribution."""

    kind = Kind.DIFFERENT_CODE
    name: str
    classes: Both[str]

    def describe(self) -> str:
        return f"Its {self.name} is a {self.classes.candidate}, and the reference's a {self.classes.reference}."


@dataclass(frozen=True)
class OtherText(Cause):
    """The model returns other text, such as labels."""

    kind = Kind.DIFFERENT_CODE
    name: str
    texts: Both[Any]

    def describe(self) -> str:
        return f"Its {self.name} is {self.texts.candidate!r:.80}, and the reference's {self.texts.reference!r:.80}."


def texts(nesting: Any) -> dict[str, Any]:
    """The strings in the layout of a result, and after them the lists of nothing but strings."""
    parts = _parts(nesting)
    lists = {name: part["list"] for name, part in parts.items() if isinstance(part, dict) and part.get("list")}
    strings = {name: part for name, part in parts.items() if isinstance(part, str)}
    return strings | {name: each for name, each in lists.items() if all(isinstance(part, str) for part in each)}


def other_text(step: StepComparison, pair: CallPair, expected: Any) -> Discrepancy | None:
    """Against the `expected` layout. Text may follow from a near tie, so it is blamed only if nothing has drifted."""
    ours, theirs = texts(expected), texts(pair.candidate.output_layout)
    common = [name for name in theirs if name in ours]
    differing = [name for name in common if ours[name] != theirs[name]]
    step.coverage.verify([items.of_output(pair.site, name) for name in common if name not in differing], 0.0)
    if not differing:
        return None
    drift = max(step.largest_error(tensor for inner in pair.walk() for tensor in inner.tensors), step.weight_drift)
    if drift > rules.site_rounding(measures.eps(torch.float32)):
        step.coverage.miss([items.of_output(pair.site, name) for name in differing], _OTHER_TEXT)
        return None
    name = differing[0]
    return Discrepancy(OtherText(name, Both(ours[name], theirs[name])), "forward", pair, evidence={"tensor": name})


def numbers(nesting: Any) -> dict[str, Value]:
    """The Python numbers in the layout of a result. A list of nothing but numbers is one value."""
    found: dict[str, Value] = {}
    whole = None
    for name, part in layout.parts(nesting, "output"):
        listed = part.get("list") if isinstance(part, dict) else None
        if whole is not None and name.startswith(f"{whole}["):
            continue
        if isinstance(listed, list) and listed and all(map(_is_number, listed)):
            found[name], whole = _as_value(listed, [len(listed)]), name
        elif _is_number(part):
            found[name] = _as_value([part], [])
    return found


def _is_number(part: Any) -> bool:
    if isinstance(part, dict):
        return part.get("float") in ("inf", "-inf", "nan")
    return isinstance(part, float) or (isinstance(part, int) and abs(part) <= _LARGEST_INTEGER)


def _as_value(parts: list[Any], shape: list[int]) -> Value:
    listed = [float(part["float"]) if isinstance(part, dict) else part for part in parts]
    dtype = torch.float64 if any(isinstance(each, float) for each in listed) else torch.int64
    return Value.of(torch.tensor(listed, dtype=dtype).view(shape))


def add_numbers(batches: Both[MicroBatch]) -> None:
    """Make the numbers that a site returns in both runs into outputs, so that they are judged like tensors."""
    theirs = {call.site: call for call in batches.reference.walk()}
    for calls in (Both(theirs[call.site], call) for call in batches.candidate.walk() if call.site in theirs):
        found = calls.map(lambda call: numbers(call.output_layout))
        for role in Role:
            known = {name: port.value for name, port in calls[role.other].outputs.items()} | found[role.other]
            added = {name: Port(_like(value, known[name])) for name, value in found[role].items() if name in known}
            calls[role].outputs = {**calls[role].outputs, **added}


def _like(value: Value, other: Value) -> Value:
    """One run may return 0 where the other returns 0.0."""
    return Value.of(value.tensor().double()) if other.is_float else value


def first_fault(step: StepComparison, top: CallPair, as_recorded: bool) -> Discrepancy | None:
    """Account for the model's results that the search did not compare. Shapes count only if they are `as_recorded`."""
    for pair in top.children:
        found = (_other_shape(step, pair) if as_recorded else None) or other_class(pair, pair.reference.output_layout)
        if found := found or other_text(step, pair, pair.reference.output_layout):
            return found
        _account_for_rest(step, pair)
    return None


def _parts(nesting: Any) -> dict[str, Any]:
    return dict(layout.parts(nesting, "output"))


def _unpaired(pair: CallPair) -> Both[list[str]]:
    paired = {port for tensor in pair.outputs for port in tensor.ports}
    return pair.calls.map(lambda call: [name for name, port in call.outputs.items() if port not in paired])


def _other_shape(step: StepComparison, pair: CallPair) -> Discrepancy | None:
    if pair.site:  # the code around the model may expect another convention of each part
        return None
    unpaired = _unpaired(pair)
    for name in (name for name in unpaired.candidate if name in unpaired.reference):
        if pair.reference.outputs[name].value.count != pair.candidate.outputs[name].value.count:
            return common_causes.blame_shapes(pair.calls, pair.parent, name)
        step.coverage.miss([items.of_output(pair.site, name)], _OTHER_FORM)
    return None


def _in_both(pair: CallPair, expected: Any) -> Iterator[tuple[str, Both[Any]]]:
    ours, theirs = _parts(expected), _parts(pair.candidate.output_layout)
    return ((name, Both(ours[name], part)) for name, part in theirs.items() if name in ours)


def other_class(pair: CallPair, expected: Any) -> Discrepancy | None:
    """Against the `expected` layout. Only distributions count, since a port may have its own class for results."""
    for name, parts in _in_both(pair, expected):
        classes = parts.map(lambda part: str(part.get("class")) if isinstance(part, dict) else "")
        if classes.reference != classes.candidate and all(hasattr(torch.distributions, each) for each in classes):
            return Discrepancy(OtherClass(name, classes), "forward", pair)
    return None


def _account_for_rest(step: StepComparison, pair: CallPair) -> None:
    coverage = step.coverage
    for call, names in zip(pair.calls, _unpaired(pair), strict=True):
        if call.output_layout is not None:  # a live model also shows the tensors within objects
            coverage.skip([items.of_output(pair.site, name) for name in names], ONE_SIDE)
    for call in pair.calls:
        missing = [items.of_output(pair.site, name) for name in not_recorded(call)]
        # Beside other results such an object is usually a cache. Alone it leaves the result unknown.
        (coverage.skip if pair.outputs else coverage.miss)(missing, NOT_RECORDED)


def not_recorded(call: Call) -> list[str]:
    """The names of the objects in a call's result that the trace does not hold."""
    return [name for name, part in _parts(call.output_layout).items() if isinstance(part, dict) and "object" in part]
