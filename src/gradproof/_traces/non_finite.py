"""Where NaN or infinity is born in one recorded step."""

from collections.abc import Iterator
from typing import NamedTuple

from gradproof._report import Finding, Kind
from gradproof._report.coverage import Phase
from gradproof._run.model import Call, MicroBatch, Run
from gradproof._run.rank_errors import ranks_at_fault
from gradproof._run.values import Value
from gradproof._traces.store.ranks import ranks_text


class _Event(NamedTuple):
    """A tensor came to be. `site` is the one whose own code made it, and `what` words for it."""

    value: Value | None
    phase: Phase
    site: str | None
    what: str
    names: tuple[str, ...] = ()


def birth(run: Run) -> Finding | None:
    """The first tensor that holds any, in the order in which the step made them."""
    event = next((each for each in _events(run) if each.value is not None and each.value.non_finite), None)
    if event is None:
        return None
    if not run.ordered and event.phase == "forward":
        event = event._replace(site=None, what=f"an unknown place; one is {event.what}")
    at_fault = ranks_at_fault(None, event.value)
    ranks = [] if at_fault is None else at_fault.ranks
    return Finding(
        kind=Kind.NON_FINITE_GRADIENT if event.phase == "backward" else Kind.NON_FINITE_VALUE,
        message=f"NaN or infinity first appears in {event.what}{f', on {ranks_text(ranks)}' if ranks else ''}.",
        site=event.site,
        names=event.names,
        phase=event.phase,
        step=run.step,
        source=None if event.site is None else run.module(event.site.partition("#")[0]).source,
        evidence={"ranks": ranks} if ranks else {},
    )


def _events(run: Run) -> Iterator[_Event]:
    """An overflow in the gradients of a step that the scaler skipped is expected, and left out."""
    for weight in run.weights:
        if not weight.buffer:
            yield _Event(weight.value, "forward", weight.owners[0], weight.name, (weight.name,))
    for batch in run.micro_batches:
        yield from _batch_events(batch, with_backward=not run.skipped)
    if not run.skipped:
        for weight in reversed(run.weights):
            yield _Event(
                weight.gradient, "backward", weight.owners[0], f"the gradient of {weight.name}", (weight.name,)
            )
    spoiled = [weight for weight in run.weights if weight.after is not None and weight.after.non_finite]
    for weight in spoiled:
        yield _Event(weight.after, "update", None, f"the update of {weight.name}", tuple(w.name for w in spoiled))


def _batch_events(batch: MicroBatch, with_backward: bool) -> Iterator[_Event]:
    for name, port in batch.inputs.items():
        yield _Event(port.value, "input", None, f"the model's {name}", (name,))
    yield from _forward(None, batch.calls)
    if with_backward:
        yield from _backward(None, batch.calls)


def _forward(parent: str | None, calls: list[Call]) -> Iterator[_Event]:
    for call in calls:
        for name, port in call.inputs.items():
            yield _Event(port.value, "forward", parent, _words(name, call))
        yield from _forward(call.site, call.children)
        for name, port in call.outputs.items():
            yield _Event(port.value, "forward", call.site, _words(name, call))


def _backward(parent: str | None, calls: list[Call]) -> Iterator[_Event]:
    for call in reversed(calls):
        for name, port in call.outputs.items():
            yield _Event(
                None if port.mixed else port.gradient, "backward", parent, f"the gradient of {_words(name, call)}"
            )
        yield from _backward(call.site, call.children)
        for name, port in call.inputs.items():
            gradient = None if port.mixed else port.gradient
            yield _Event(gradient, "backward", call.site, f"the gradient of {_words(name, call)}")


def _words(name: str, call: Call) -> str:
    return f"the {name} of {call.site or 'the model'}"
