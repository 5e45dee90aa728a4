"""One trace by itself: what it holds, and where NaN or infinity is born."""

from collections.abc import Iterator
from typing import Any

from gradproof._overrides import announce
from gradproof._report import Draft, Finding, GradproofError, Kind, Report
from gradproof._traces.judge import summary
from gradproof._traces.store.sources import open_source
from gradproof._traces.store.steps import Call, Port, Step
from gradproof._traces.trace import summary as describe

Event = tuple[str | None, str, Port]
"""The site whose own code made a tensor, words for the tensor, and its port."""


def overview(path: str, number: int | None) -> Report:
    """Read every step, and list the sites of one: the chosen one, or else the first with a finding, or the first."""
    source, draft = open_source(path), Draft()
    if number is not None and number not in source.steps:
        raise GradproofError(
            f"{path} has no step {number}. It has {summary.steps_text(source.steps) if source.steps else 'none'}."
        )
    shown: Step | None = None
    for each in source.steps:
        announce(f"reading step {each}")
        step = source.read(each)
        step.verify()
        draft.compared(0.0)
        found = None if draft.findings else _non_finite(step)
        draft.findings += [found] if found else []
        if each == number or (number is None and (shown is None or found)):
            shown = step
        for note in step.notes + [f"An exception ended step {each}."] * step.interrupted:
            draft.note(note)
    if shown is None:
        draft.doubt("The trace has no finished step.")
        return draft.finish(path, "")
    if step.skips:
        draft.note(f"The gradient scaler skipped {summary.steps_text(step.skips)}.")
    if shown.environment:
        draft.note("Recorded with " + ", ".join(f"{key} {value}" for key, value in shown.environment.items()) + ".")
    calls = shown.micro_batches[0].calls if shown.micro_batches else []
    outputs = {inner.site: next(iter(inner.outputs.values()), None) for call in calls for inner in call.walk()}
    draft.sites = [row | _figures(outputs[row["site"]], shown) for row in summary.table(shown, calls)]
    count = len(shown.micro_batches)
    batches = f"{count} micro-batch{'es' * (count != 1)} of {len(draft.sites)} call sites"
    draft.notes.insert(0, f"Step {shown.number} has {batches}, and {len(shown.weights)} parameters and buffers.")
    return draft.finish(path, f"A {source.detail} trace of {summary.steps_text(source.steps)}, intact and without NaN")


def _figures(port: Port | None, step: Step) -> dict[str, Any]:
    return {} if port is None else describe(port, step.scale)


def _non_finite(step: Step) -> Finding | None:
    def finding(kind: Kind, site: str | None, what: str, phase: Any, names: tuple[str, ...] = ()) -> Finding:
        source = None if site is None else step.module(site.partition("#")[0]).source
        message = f"NaN or infinity first appears in {what}."
        return Finding(kind=kind, message=message, site=site, names=names, phase=phase, step=step.number, source=source)

    for weight in step.weights:
        if weight.value.bad and not weight.buffer:
            return finding(Kind.NON_FINITE_VALUE, weight.owners[0], weight.name, "forward", (weight.name,))
    for batch in step.micro_batches:
        for name, port in batch.batch.items():
            if port.value.bad:
                return finding(Kind.NON_FINITE_VALUE, None, f"the model's {name}", "input", (name,))
        events = list(_events(None, batch.calls))
        for site, what, port in events if step.ordered else ():
            if port.value.bad:
                return finding(Kind.NON_FINITE_VALUE, site, what, "forward")
        if not step.ordered and (bad := next((event for event in events if event[2].value.bad), None)):
            return finding(Kind.NON_FINITE_VALUE, None, f"an unknown place; one is {bad[1]}", "forward")
        for site, what, port in _gradient_events(None, batch.calls) if not step.skipped else ():
            if port.gradient is not None and port.gradient.bad and not port.mixed:
                return finding(Kind.NON_FINITE_GRADIENT, site, what, "backward")
    for weight in reversed(step.weights) if not step.skipped else ():
        if weight.gradient is not None and weight.gradient.bad:
            return finding(
                Kind.NON_FINITE_GRADIENT, weight.owners[0], f"the gradient of {weight.name}", "backward", (weight.name,)
            )
    spoiled = tuple(weight.name for weight in step.weights if weight.after is not None and weight.after.bad)
    return finding(Kind.NON_FINITE_VALUE, None, f"the update of {spoiled[0]}", "update", spoiled) if spoiled else None


def _events(parent: str | None, calls: list[Call]) -> Iterator[Event]:
    for call in calls:
        yield from ((parent, f"the {name} of {call.site or 'the model'}", port) for name, port in call.inputs.items())
        yield from _events(call.site, call.children)
        yield from (
            (call.site, f"the {name} of {call.site or 'the model'}", port) for name, port in call.outputs.items()
        )


def _gradient_events(parent: str | None, calls: list[Call]) -> Iterator[Event]:
    for call in reversed(calls):
        site = call.site or "the model"
        yield from ((parent, f"the gradient of the {name} of {site}", port) for name, port in call.outputs.items())
        yield from _gradient_events(call.site, call.children)
        yield from ((call.site, f"the gradient of the {name} of {site}", port) for name, port in call.inputs.items())
