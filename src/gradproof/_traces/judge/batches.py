"""Did both runs get the same data? Also lines up their micro-batches."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import torch

from gradproof._compare.pairs import ROLES
from gradproof._numerics import measures
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run import distance
from gradproof._run.model import NO_DATA, Call, MicroBatch, Port, Step, Value
from gradproof._traces.judge.scene import GROWTH, Scene, main_batches, rounding

Both = tuple[MicroBatch, MicroBatch]


def lined_up(steps: tuple[Step, Step], builder: ReportBuilder) -> list[Both]:
    """Training calls in order, joined if the runs split the batch differently; then other calls, if both have them."""
    training, other = (
        [[m for m in s.micro_batches if not m.failed and m.training == t] for s in steps] for t in (True, False)
    )
    if not all(training) or not all(step.complete for step in steps):
        everything = [[m for m in step.micro_batches if not m.failed] for step in steps]
        if len(everything[0]) != len(everything[1]) and all(everything):
            builder.note("The runs call the model a different number of times, so only the first calls were compared.")
        return list(zip(*everything, strict=False))
    main = [main_batches(step) for step in steps]
    if len(training[0]) != len(training[1]) and len(main[0]) == len(main[1]):  # a validation pass without no_grad
        training = main
        other = [[m for m in s.micro_batches if not m.failed and m not in t] for s, t in zip(steps, main, strict=True)]
    if len(training[0]) != len(training[1]) and not any(step.interrupted for step in steps):
        counts = f"{len(training[0])} in the reference and {len(training[1])} in the candidate"
        builder.note(f"The numbers of micro-batches differ, {counts}, so they were joined along dim 0.")
        joined = _joined(training[0]), _joined(training[1])
        ports = [port for side in training for batch in side for call in batch.walk() for port in call.outputs.values()]
        if all(port.value.whole for port in ports):
            return [joined]
        builder.note("Sketches cannot be joined, so of those steps only the weights and their gradients were compared.")
        return [(replace(joined[0], calls=[]), replace(joined[1], calls=[]))]
    pairs = list(zip(*training, strict=False))
    if len(other[0]) == len(other[1]):
        pairs += zip(*other, strict=True)
    else:
        builder.note("Calls without gradients were left out, since the runs make a different number of them.")
    return sorted(pairs, key=lambda both: steps[1].micro_batches.index(both[1]))


def judge(scene: Scene, pairs: list[Both], neighbour: Callable[[int, int], Step | None]) -> Finding | None:
    """The first input that differs by more than a cast. `neighbour(side, number)` reads another step."""
    for index, (top, both) in enumerate(zip(scene.tops, pairs, strict=True)):
        linked = {link.name for link in top.inputs}
        found: dict[str, str] = {}
        evidence: dict[str, object] = {}
        ours, theirs = top.reference.inputs, top.candidate.inputs
        for name in [name for name in theirs if name in ours and name not in linked]:
            shapes = theirs[name].value.shape, ours[name].value.shape
            found |= {name: "has shape {}, and the reference's {}".format(*shapes)} if shapes[0] != shapes[1] else {}
        for link in top.inputs:
            a, b = link.reference.value, link.candidate.value
            eps = max(a.eps, b.eps)
            # An input may be an earlier result of the model, as a recurrent state is.
            carried = GROWTH * scene.history.levels.get(None, 0.0) + (rounding(eps) if index else 0.0)
            limit = 0.0 if not eps else max(eps, 1e-6 if eps > 1e-10 else 1e-13) + min(carried, 0.1)
            if NO_DATA in (a.digest, b.digest):
                if abs(a.norm - b.norm) > (limit + 1e-6) * max(a.norm, b.norm):
                    found[link.name] = "has other values"
            elif not (gap := scene.values(link)).same_bits and (
                gap.relative > limit or scene.history.exact or a.bad != b.bad
            ):
                evidence = evidence or {"tensor": link.name, "error": gap.relative, **distance.element(a, b)}
                found[link.name] = gap.words(b.shape)
                if a.bad != b.bad:
                    found[link.name] = f"holds NaN or infinity in the {ROLES[b.bad > a.bad]}"
                elif a.norm and abs(a.norm - b.norm) < 1e-6 * a.norm and gap.relative > 0.1:
                    found[link.name] += " and has the same norm, so it may be in another order"
        if found:
            name = next(iter(found))
            message = f"The runs get different data: {name} {found[name]}. {_cause(scene, both, neighbour)}"
            return scene.finding(Kind.DIFFERENT_BATCH, message, "input", top, names=tuple(found), evidence=evidence)
    return None


def _cause(scene: Scene, both: Both, neighbour: Callable[[int, int], Step | None]) -> str:
    def digests(batch: MicroBatch) -> list[str]:
        return sorted(port.value.digest for port in batch.batch.values())

    counts = [sum(batch.training for batch in step.micro_batches) for step in scene.steps]
    sizes = [sum(port.value.count for port in batch.batch.values()) for batch in both]
    if counts[0] != counts[1] and sizes[0] != sizes[1]:
        return (
            f"The candidate has {counts[1]} micro-batches in this step, and the reference {counts[0]}. If a step did "
            "not end, look for a missing optimizer.step(), or at what record got as optimizer=."
        )
    if len(scene.tops) > 1 and sorted(map(digests, scene.steps[0].micro_batches)) == sorted(
        map(digests, scene.steps[1].micro_batches)
    ):
        return "The step has the same calls in another order."
    for side, offset, words in (
        (0, 1, "The candidate has the reference's next batch, so it skipped one."),
        (1, 1, "The reference has the candidate's next batch, so it skipped one, or the candidate got an extra one."),
        (1, -1, "The candidate repeats its previous batch."),
    ):
        steps = [neighbour(side, scene.number + offset)] + [scene.steps[side]] * (offset > 0 and len(scene.tops) > 1)
        others = [m for step in steps if step is not None for m in step.micro_batches if m not in both]
        if any(digests(other) == digests(both[1 if (side, offset) != (1, 1) else 0]) for other in others):
            return words
    return "Look at the data loader, its seed and its preprocessing."


def has_data(port: Port) -> bool:
    """False for a tensor that was joined from sketches, of which only the norm is known."""
    return port.value.digest != NO_DATA


def _joined(batches: list[MicroBatch]) -> MicroBatch:
    if len(batches) == 1:
        return batches[0]
    calls = _joined_calls([batch.calls for batch in batches])
    return MicroBatch(_joined_ports([batch.batch for batch in batches], keep=True), calls=calls)


def _joined_calls(rows: list[list[Call]]) -> list[Call]:
    found = []
    named = [{call.site: call for call in row} for row in rows]
    for site in [site for site in named[0] if all(site in each for each in named)]:
        calls = [each[site] for each in named]
        flags = {
            flag: any(getattr(call, flag) for call in calls) for flag in ("kinks", "jumps", "custom", "overwrites")
        }
        inputs, outputs = _joined_ports([c.inputs for c in calls]), _joined_ports([c.outputs for c in calls])
        children = _joined_calls([call.children for call in calls])
        first = calls[0]
        found.append(
            Call(site, inputs, outputs, children, None, None, first.mode, first.autocast, first.draws, **flags)
        )
    return found


def _joined_ports(rows: list[dict[str, Port]], keep: bool = False) -> dict[str, Port]:
    found = {}
    for name in [name for name in rows[0] if all(name in row for row in rows)]:
        ports = [row[name] for row in rows]
        value = _joined_values([port.value for port in ports])
        if value is not None and (keep or value.digest != NO_DATA):
            gradients = [port.gradient for port in ports if port.gradient is not None]
            gradient = _joined_values(gradients) if len(gradients) == len(ports) else None
            found[name] = Port(value, ports[0].tracked, gradient, any(port.mixed for port in ports))
    return found


def _joined_values(values: list[Value]) -> Value | None:
    first = values[0]
    if not first.shape or any(
        (v.dtype, v.shape[1:], len(v.shape)) != (first.dtype, first.shape[1:], len(first.shape)) for v in values
    ):
        return None
    shape = [sum(value.shape[0] for value in values), *first.shape[1:]]
    norm, bad = measures.total(value.norm for value in values), sum(value.bad for value in values)
    if not all(value.whole for value in values):
        return Value(first.dtype, shape, NO_DATA, norm, bad)
    digest = hashlib.sha256("".join(value.digest for value in values).encode()).hexdigest()
    return Value(first.dtype, shape, digest, norm, bad, read=lambda: torch.cat([value.read() for value in values]))
