"""Two stored runs, step by step: batch, weights, forward, backward, update. The first difference ends the walk."""

from collections.abc import Callable
from typing import Any

from gradproof._compare.names import NameMap
from gradproof._overrides import announce
from gradproof._report import Finding, ReportBuilder
from gradproof._run.distance import Meter
from gradproof._run.model import Step
from gradproof._traces.judge import batches, culprits, parallel, summary, update, weights
from gradproof._traces.judge.backward import Backward
from gradproof._traces.judge.forward import Forward
from gradproof._traces.judge.pairing import Pairing
from gradproof._traces.judge.scene import History, Scene
from gradproof._traces.store.foreign import Flat
from gradproof._traces.store.sources import Source


def run(sources: tuple[Source, Source], names: NameMap, exact: bool, builder: ReportBuilder) -> str:
    """Fill in the draft, and return what a pass says. One step is in memory at a time."""
    for flat, other in (sources, sources[::-1]):
        if isinstance(flat, Flat) and other.steps:
            flat.steps = other.steps[:1]
    numbers = summary.common_steps(sources, builder)
    history, remarks = History(exact), summary.Remarks()

    def neighbour(side: int, number: int) -> Step | None:
        return sources[side].read(number) if number in sources[side].steps else None

    for number in numbers:
        announce(f"comparing step {number}")
        scene = Scene(parallel.read(sources, number), history, Meter(), ReportBuilder())
        if any(summary.is_blind(step, builder) for step in scene.steps):
            break
        found = parallel.with_ranks(scene, _judge(scene, names, neighbour))
        for step in scene.steps:
            step.verify()
        remarks.take(scene, found, builder)
        if found is not None:
            break
        weights.remember(scene)
        history.last = number
    return remarks.finish(history, builder)


def _judge(scene: Scene, names: NameMap, neighbour: Callable[[int, int], Step | None]) -> Finding | None:
    pairing, both = Pairing(scene.steps, names, scene.meter), batches.lined_up(scene.steps, scene.builder)
    scene.tops = [pairing.tree(*each) for each in both]
    scene.couples = pairing.couples()
    scene.rows = summary.rows(scene)
    weights.place(scene)
    skipped = update.skips(scene)
    if skipped is not None and skipped.step != scene.number:
        return skipped
    if found := batches.judge(scene, both, neighbour) or weights.judge(scene):
        return found
    forward = Forward(scene)
    backward = Backward(scene, forward.frames)
    overflowed = any(step.skipped for step in scene.steps)
    for top, each in zip(scene.tops, both, strict=True):
        updated = any(batch.updated for batch in each)
        if found := forward.judge(top, updated):
            return update.early(scene) or found if updated else found
        if not overflowed and (found := culprits.frozen(scene) or backward.judge(top)):
            found = update.with_outcome(scene, found)
            # A gradient from outside may have passed through weights that were updated after this call.
            return update.early(scene) or found if updated or found.site is None else found
    levels: dict[Any, float] = {pair.site: frame.level + frame.eps / 8 for pair, frame in forward.frames.items()}
    scene.history.levels = levels | {None: scene.curve.get("output", 0.0)}
    if found := weights.judge_buffers(scene):
        return found
    if overflowed:
        return skipped
    found = backward.judge_weights()
    return update.judge(scene) if found is None else update.early(scene) or found
