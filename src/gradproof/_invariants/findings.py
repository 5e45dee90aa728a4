"""Words for a failure, with its evidence."""

import math
from typing import Any

import torch

from gradproof._invariants import outcomes, script
from gradproof._invariants.judge import Failure
from gradproof._invariants.outcomes import Comparer, Outcome
from gradproof._invariants.properties import Property
from gradproof._numerics import measures
from gradproof._report import Finding, Kind
from gradproof._report.words import amount
from gradproof._run import frames

_MOST_NAMES = 16
_OF_TRAINING = ("output['gradient']", "output['buffer']", "output['loss']")


def finding(prop: Property, failure: Failure) -> Finding:
    """For a warning too."""
    outcome, culprit = failure.outcome, failure.culprit
    message = _message(prop, failure)
    evidence = {"property": prop.name, "error": outcome.error, **_element(prop, failure, message)}
    if failure.only:
        evidence["only"] = failure.only
    if failure.dependence is not None:
        evidence["dependence"] = failure.dependence.as_evidence()
    line = None if culprit.module is None else frames.definition(getattr(culprit.module, "forward", None))
    wrong = [_plain_name(name) for name, error in outcome.errors.items() if error > outcome.tolerance]
    return Finding(
        kind=Kind.BROKEN_INVARIANT,
        message=message,
        site=culprit.site,
        names=tuple(wrong[:_MOST_NAMES]),
        phase="backward" if outcome.worst.name.startswith("output['gradient']") else "forward",
        source=None if line is None else str(line),
        evidence=evidence,
    )


def change(outcome: Outcome) -> str:
    """Such as "The output changes by 3% with the order of the rows"."""
    name, subject = outcome.worst.name, "output"
    if outcome.trial.plain.has_gradients:
        subject = {"gradient": "gradient of ", "buffer": "buffer "}.get(name.split("'")[1], "") + _plain_name(name)
    size = f"by {amount(outcome.error)}" if math.isfinite(outcome.error) else "to NaN or infinity, or from that,"
    return f"The {subject} changes {size} {outcome.trial.what}"


def _message(prop: Property, failure: Failure) -> str:
    only = f", and only {' and '.join(failure.only)}" if failure.only else ""
    advice = [failure.excuse] if failure.excuse else [prop.advise(failure.outcome, failure.culprit)]
    return " ".join([f"{change(failure.outcome)}{only}.", *filter(None, [failure.description]), *advice])


def _plain_name(name: str) -> str:
    """The loss, a gradient or a buffer goes by its own name."""
    return name.split("'")[-2] if name.startswith(_OF_TRAINING) else name


def _element(prop: Property, failure: Failure, message: str) -> dict[str, Any]:
    """The worst element, and the script that shows it."""
    outcome, pair = failure.outcome, failure.outcome.worst
    errors = outcomes.element_errors(pair.expected, pair.got, outcomes.typical_size(pair.expected))
    place = measures.unravel(int(errors.argmax()), errors.shape)
    expected, got = pair.expected[place].item(), pair.got[place].item()
    plain_index, varied_index = _indices_in_outputs(prop, outcome, place)
    evidence = {"tensor": _plain_name(pair.name), "index": list(varied_index), "got": got, "expected": expected}
    element = script.Element(
        _indexed(pair.name, plain_index), _indexed(pair.varied_name, varied_index), abs(got - expected)
    )
    prop.target.runner.reset()
    text = script.write(outcome, element, message, failure.needs_woken_zeros, prop.target.model.training)
    return evidence if text is None else evidence | {"script": text}


def _indexed(name: str, index: tuple[int, ...]) -> str:
    return f"{name}{list(index)}" if index else name


def _indices_in_outputs(prop: Property, outcome: Outcome, place: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Where an element of the compared parts lies in the whole outputs, found by comparing their own numbering."""
    pair, trial = outcome.worst, outcome.trial
    whole = outcome.plain.outputs[pair.name], outcome.varied.outputs[pair.varied_name]
    numbered = [torch.arange(each.numel(), device=each.device).view(each.shape) for each in whole]
    comparer = Comparer(prop.target.runner, prop.target.layout(trial.plain.inputs))
    (numbers,) = comparer.pairs(trial, {pair.name: numbered[0]}, {pair.name: numbered[1]})
    return [
        measures.unravel(int(each[place]), output.shape)
        for each, output in zip((numbers.expected, numbers.got), whole, strict=True)
    ]
