"""Lines up the micro-batches of two runs, and joins them where the runs split the batch differently."""

from dataclasses import replace
from typing import NamedTuple

from gradproof._compare.roles import Both, for_both, only_side
from gradproof._report import ReportBuilder
from gradproof._run.model import MicroBatch, Run
from gradproof._traces.judge import accumulation

Batches = Both[list[MicroBatch]]


class LinedUp(NamedTuple):
    """The pairs of micro-batches of one step. `joiner` has made them, if the runs split the batch differently."""

    pairs: list[Both[MicroBatch]]
    joiner: accumulation.Joiner | None = None


def without_lone_root(runs: Both[Run], builder: ReportBuilder) -> Both[Run]:
    """A script that calls `model.forward(x)` shows only the model's parts. So the other run is cut down to those."""
    outermost = runs.map(lambda run: {call.path for batch in run.micro_batches for call in batch.calls})
    role = only_side(outermost.map(lambda paths: "" in paths))
    if role is None or not all(run.complete for run in runs) or "" in runs[role.other].excluded_sites:
        return runs
    whole, parts = runs[role], runs[role.other]
    # If it calls the whole model inside a wrapper instead, its weights have longer names.
    if not (outermost[role.other] and {each.name for each in whole.weights} & {each.name for each in parts.weights}):
        return runs
    builder.note(
        f"The {role.other} calls only the model's parts, as model.forward(x) does, so the root's own code and result "
        "were judged only through those. Call model(x) to have them recorded."
    )
    opened = replace(whole, micro_batches=list(map(_without_root, whole.micro_batches)))
    return for_both(lambda side: opened if side is role else parts)


def _without_root(batch: MicroBatch) -> MicroBatch:
    calls = [part for call in batch.calls for part in (call.children if call.path == "" else [call])]
    return replace(batch, calls=calls, inputs=calls[0].inputs) if calls else batch


def line_up(runs: Both[Run], builder: ReportBuilder) -> LinedUp:
    """The training calls in order, and the other calls if both runs have as many."""
    finished = runs.map(lambda run: [batch for batch in run.micro_batches if not batch.failed])
    training = _training(runs, finished)
    if not all(training) or not all(run.complete for run in runs):
        if all(finished) and not _as_many(finished):
            builder.note("The runs call the model a different number of times, so only the first calls were compared.")
        return LinedUp(_zipped(finished))
    if not _as_many(training) and not any(run.interrupted for run in runs):
        return _joined(training, builder)
    pairs = _zipped(training)
    others = for_both(lambda role: [batch for batch in finished[role] if batch not in training[role]])
    if _as_many(others):
        pairs += _zipped(others)
    else:
        builder.note("Calls without gradients were left out, since the runs make a different number of them.")
    return LinedUp(sorted(pairs, key=lambda both: runs.candidate.micro_batches.index(both.candidate)))


def _training(runs: Both[Run], finished: Batches) -> Batches:
    """The calls with a graph. If their numbers differ, one of them may be a validation pass without `no_grad`."""
    with_graph = finished.map(lambda side: [batch for batch in side if batch.grad_enabled])
    trained = runs.map(Run.training_batches)
    return trained if all(with_graph) and not _as_many(with_graph) and _as_many(trained) else with_graph


def _as_many(batches: Batches) -> bool:
    return len(batches.reference) == len(batches.candidate)


def _zipped(batches: Batches) -> list[Both[MicroBatch]]:
    return [Both(*pair) for pair in zip(*batches, strict=False)]


def _joined(training: Batches, builder: ReportBuilder) -> LinedUp:
    joiner = accumulation.Joiner(accumulation.real_positions(training))
    counts = f"{len(training.reference)} in the reference and {len(training.candidate)} in the candidate"
    how = "joined" if joiner.real is None else "joined without their padding"
    builder.note(f"The numbers of micro-batches differ, {counts}, so they were {how}.")
    calls = [call for side in training for batch in side for call in batch.walk()]
    whole = all(port.value.whole for call in calls for port in call.outputs.values())
    if not whole:
        builder.note("Sketches cannot be joined, so of those steps only the weights and their gradients were compared.")
    return LinedUp([joiner.joined(training, with_calls=whole)], joiner)
