"""Lines up the micro-batches of two runs, and joins them where the runs split the batch differently."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

import torch

from gradproof._compare.roles import Both, for_both
from gradproof._numerics import measures
from gradproof._report import ReportBuilder
from gradproof._run.model import Call, MicroBatch, Port, Run, common_keys, merged_call
from gradproof._run.values import Statistics, Value

Batches = Both[list[MicroBatch]]


def line_up(runs: Both[Run], builder: ReportBuilder) -> list[Both[MicroBatch]]:
    """The training calls in order, and the other calls if both runs have as many."""
    finished = runs.map(lambda run: [batch for batch in run.micro_batches if not batch.failed])
    training = _training(runs, finished)
    if not all(training) or not all(run.complete for run in runs):
        if all(finished) and not _as_many(finished):
            builder.note("The runs call the model a different number of times, so only the first calls were compared.")
        return _zipped(finished)
    if not _as_many(training) and not any(run.interrupted for run in runs):
        return [_joined_sides(training, builder)]
    pairs = _zipped(training)
    others = for_both(lambda role: [batch for batch in finished[role] if batch not in training[role]])
    if _as_many(others):
        pairs += _zipped(others)
    else:
        builder.note("Calls without gradients were left out, since the runs make a different number of them.")
    return sorted(pairs, key=lambda both: runs.candidate.micro_batches.index(both.candidate))


def _training(runs: Both[Run], finished: Batches) -> Batches:
    """The calls with a graph. If their numbers differ, one of them may be a validation pass without `no_grad`."""
    with_graph = finished.map(lambda side: [batch for batch in side if batch.grad_enabled])
    trained = runs.map(Run.training_batches)
    return trained if all(with_graph) and not _as_many(with_graph) and _as_many(trained) else with_graph


def _as_many(batches: Batches) -> bool:
    return len(batches.reference) == len(batches.candidate)


def _zipped(batches: Batches) -> list[Both[MicroBatch]]:
    return [Both(*pair) for pair in zip(*batches, strict=False)]


def _joined_sides(training: Batches, builder: ReportBuilder) -> Both[MicroBatch]:
    counts = f"{len(training.reference)} in the reference and {len(training.candidate)} in the candidate"
    builder.note(f"The numbers of micro-batches differ, {counts}, so they were joined along dim 0.")
    calls = [call for side in training for batch in side for call in batch.walk()]
    joined = training.map(_joined)
    if all(port.value.whole for call in calls for port in call.outputs.values()):
        return joined
    builder.note("Sketches cannot be joined, so of those steps only the weights and their gradients were compared.")
    return joined.map(lambda batch: replace(batch, calls=[]))


def _joined(batches: list[MicroBatch]) -> MicroBatch:
    if len(batches) == 1:
        return batches[0]
    inputs = _joined_ports([batch.inputs for batch in batches])
    return MicroBatch(inputs, calls=_joined_calls([batch.calls for batch in batches]))


def _joined_calls(per_batch: list[list[Call]]) -> list[Call]:
    """The calls that every micro-batch has."""
    by_site = [{call.site: call for call in calls} for calls in per_batch]
    found = []
    for site in common_keys(by_site):
        calls = [each[site] for each in by_site]
        inputs = _with_data(_joined_ports([call.inputs for call in calls]))
        outputs = _with_data(_joined_ports([call.outputs for call in calls]))
        found.append(merged_call(calls, inputs, outputs, _joined_calls([call.children for call in calls])))
    return found


def _with_data(ports: dict[str, Port]) -> dict[str, Port]:
    return {name: port for name, port in ports.items() if port.value.has_data}


def _joined_ports(per_batch: list[Mapping[str, Port]]) -> dict[str, Port]:
    joined = {name: _joined_port([ports[name] for ports in per_batch]) for name in common_keys(per_batch)}
    return {name: port for name, port in joined.items() if port is not None}


def _joined_port(ports: list[Port]) -> Port | None:
    value = _concatenated([port.value for port in ports])
    if value is None:
        return None
    gradients = [port.gradient for port in ports if port.gradient is not None]
    gradient = _concatenated(gradients) if len(gradients) == len(ports) else None
    return Port(value, ports[0].requires_grad, gradient, any(port.mixed for port in ports))


def _concatenated(values: list[Value]) -> Value | None:
    """Along dim 0, if their other dims agree. Of sketches only the norm is left."""
    first = values[0]
    if not all(value.shape and (value.dtype, value.shape[1:]) == (first.dtype, first.shape[1:]) for value in values):
        return None
    shape = [sum(value.shape[0] for value in values), *first.shape[1:]]
    norm, non_finite = measures.total(value.norm for value in values), sum(value.non_finite for value in values)
    if not all(value.whole for value in values):
        return Value.norm_only(first.dtype, shape, norm, non_finite)
    digest = hashlib.sha256("".join(value.digest for value in values).encode()).hexdigest()
    known = Statistics(digest, norm, non_finite)
    return Value(first.dtype, shape, lambda: torch.cat([value.read() for value in values]), known)
