"""One trace by itself: what it holds, and where NaN or infinity is born."""

from collections.abc import Iterator
from typing import Any

from gradproof._overrides import announce
from gradproof._report import Finding, GradproofError, Kind, Report, ReportBuilder
from gradproof._run import distance
from gradproof._run.model import Call, Port, Step, Value
from gradproof._traces import replicas
from gradproof._traces.judge import summary
from gradproof._traces.judge.scene import main_batches
from gradproof._traces.store.ranks import Ranked, ranks_text
from gradproof._traces.store.sources import open_source
from gradproof._traces.trace import summary as describe

Event = tuple[str | None, str, Port]
"""The site whose own code made a tensor, words for the tensor, and its port."""


def overview(path: str, number: int | None) -> Report:
    """Read every step, and list the sites of one: the chosen one, or else the first with a finding, or the first."""
    source, builder = open_source(path), ReportBuilder()
    if number is not None and number not in source.steps:
        raise GradproofError(
            f"{path} has no step {number}. It has {summary.steps_text(source.steps) if source.steps else 'none'}."
        )
    shown: Step | None = None
    summary.unfinished(source, builder)
    audit = replicas.Audit() if isinstance(source, Ranked) else None
    for each in source.steps:
        announce(f"reading step {each}")
        step = source.read(each)
        step.verify()
        if not summary.is_blind(step, builder):
            builder.compared(0.0)
        seen = [*(audit.findings(step) if audit else ()), _non_finite(step)]
        found = [new for new in seen if new and not any(_same_sort(new, old) for old in builder.findings)]
        builder.findings += found
        if each == number or (number is None and (shown is None or (found and found == builder.findings))):
            shown = step
        for note in step.notes + [f"An exception ended step {each}."] * step.interrupted:
            builder.note(note)
    if shown is None:
        builder.doubt("The trace has no finished step.")
        return builder.finish(path, "")
    if step.skips:
        builder.note(f"The gradient scaler skipped {summary.steps_text(step.skips)}.")
    if shown.environment:
        builder.note("Recorded with " + ", ".join(f"{key} {value}" for key, value in shown.environment.items()) + ".")
    main = main_batches(shown)
    calls = main[0].calls if main else []
    outputs = {inner.site: next(iter(inner.outputs.values()), None) for call in calls for inner in call.walk()}
    builder.sites = [row | _figures(outputs[row["site"]], shown) for row in summary.table(shown, calls)]
    count, other = len(main), len(shown.micro_batches) - len(main)
    batches = f"{count} micro-batch{'es' * (count != 1)} of {len(builder.sites)} call sites"
    batches += f", {other} other call{'s' * (other > 1)} of the model" * bool(other)
    builder.notes.insert(0, f"Step {shown.number} has {batches}, and {len(shown.weights)} parameters and buffers.")
    claim = f"A {source.detail} trace of {summary.steps_text(source.steps)}, intact and without NaN"
    if isinstance(source, Ranked) and shown.rank is not None:
        builder.notes.insert(
            0,
            f"It has {source.size} ranks: {shown.rank.data_size} data-parallel by {shown.rank.model_size} "
            "model-parallel.",
        )
        claim += ", whose replicas agree" * (len(source.parts(shown.number)) > 1)
    return builder.finish(path, claim)


def _same_sort(a: Finding, b: Finding) -> bool:
    """Later steps only inherit a finding."""
    return a.kind == b.kind or (a.kind.startswith("non-finite") and b.kind.startswith("non-finite"))


def _figures(port: Port | None, step: Step) -> dict[str, Any]:
    return {} if port is None else describe(port, step.scale)


def _non_finite(step: Step) -> Finding | None:
    def finding(value: Value, site: str | None, what: str, phase: Any, names: tuple[str, ...] = ()) -> Finding:
        source = None if site is None else step.module(site.partition("#")[0]).source
        ranks = distance.ranks(None, value).get("ranks")
        return Finding(
            kind=Kind.NON_FINITE_GRADIENT if phase == "backward" else Kind.NON_FINITE_VALUE,
            message=f"NaN or infinity first appears in {what}{f', on {ranks_text(ranks)}' if ranks else ''}.",
            site=site,
            names=names,
            phase=phase,
            step=step.number,
            source=source,
            evidence={"ranks": ranks} if ranks else {},
        )

    for weight in step.weights:
        if weight.value.bad and not weight.buffer:
            return finding(weight.value, weight.owners[0], weight.name, "forward", (weight.name,))
    for batch in step.micro_batches:
        for name, port in batch.batch.items():
            if port.value.bad:
                return finding(port.value, None, f"the model's {name}", "input", (name,))
        for site, what, port in _events(None, batch.calls):
            if port.value.bad:
                where = (site, what) if step.ordered else (None, f"an unknown place; one is {what}")
                return finding(port.value, *where, "forward")
        for site, what, port in _gradient_events(None, batch.calls) if not step.skipped else ():
            if port.gradient is not None and port.gradient.bad and not port.mixed:
                return finding(port.gradient, site, what, "backward")
    for weight in reversed(step.weights) if not step.skipped else ():
        if weight.gradient is not None and weight.gradient.bad:
            return finding(
                weight.gradient, weight.owners[0], f"the gradient of {weight.name}", "backward", (weight.name,)
            )
    spoiled = {weight.name: weight.after for weight in step.weights if weight.after is not None and weight.after.bad}
    for name, value in spoiled.items():
        return finding(value, None, f"the update of {name}", "update", tuple(spoiled))
    return None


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
