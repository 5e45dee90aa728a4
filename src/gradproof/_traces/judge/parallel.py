"""What a diff adds for distributed runs: joining each side to fit the other, and the ranks and cause of a finding."""

import math
from dataclasses import replace
from typing import Any

from gradproof._compare.pairs import ROLES
from gradproof._report import Finding, Kind
from gradproof._report.words import listing
from gradproof._run import distance
from gradproof._run.model import Step, Value, Weight
from gradproof._traces import replicas
from gradproof._traces.judge.pairing import Couple, Pair
from gradproof._traces.judge.scene import Scene
from gradproof._traces.store.joining import UNJOINED, Joiner
from gradproof._traces.store.ranks import Ranked, ranks_text
from gradproof._traces.store.sources import Source


def read(sources: tuple[Source, Source], number: int) -> tuple[Step, Step]:
    """One step of both runs, each as a single process would have it."""
    parts = [source.parts(number) if isinstance(source, Ranked) else None for source in sources]
    steps = [
        source.read(number) if own is None else Joiner(own).step() for source, own in zip(sources, parts, strict=True)
    ]
    averaged = _conventions(steps)
    for side in (0, 1):
        if (own := parts[side]) is not None and not averaged[side]:
            steps[side] = Joiner(own, None, False).step()
    for side in (1, 0):
        if (own := parts[side]) is not None:
            steps[side] = Joiner(own, steps[1 - side], averaged[side]).step()
    return steps[0], steps[1]


def _conventions(steps: list[Step]) -> tuple[bool, bool]:
    """For each run, whether a rank's loss is a mean over its own rows, or else its share of the whole loss.

    Either can be right. The first gradient of the backward tells which it is, and the weights' gradients whether the
    ranks then combined theirs to match.
    """
    sizes = [step.rank.data_size if step.rank else 1 for step in steps]
    firsts = [next((m for m in step.micro_batches if m.training), None) for step in steps]
    if max(sizes) == 1 or firsts[0] is None or firsts[1] is None:
        return True, True
    counts = [sum(m.training for m in step.micro_batches) for step in steps]
    ours = {call.site: call for call in firsts[0].walk()}
    todo = list(firsts[1].calls)
    while todo:
        call = todo.pop()
        todo += call.children
        for name, port in call.outputs.items() if call.site in ours else ():
            other = ours[call.site].outputs.get(name)
            if (
                other
                and other.gradient
                and port.gradient
                and other.gradient.norm
                and port.gradient.norm
                and port.value.shape
            ):
                a, b = (
                    p.gradient.norm / step.scale * math.sqrt(n)
                    for p, step, n in zip((other, port), steps, counts, strict=True)
                    if p.gradient
                )
                options = [(True, True), (True, False), (False, True), (False, False)]
                # A ratio between the two is a fault, and is then judged by the usual convention.
                fits = (
                    o for o in options if 0.8 < b * (1 if o[1] else sizes[1]) / (a * (1 if o[0] else sizes[0])) < 1.25
                )
                return next(fits, options[0])
    return True, True


def with_ranks(scene: Scene, found: Finding | None) -> Finding | None:
    """Name the ranks of a finding, and what usually causes it in parallel code."""
    if not any(step.rank for step in scene.steps):
        return found
    if found is None or found.phase == "update":
        found = _unsynced(scene) or found
    if found is None:
        return None
    alone = [side for side, step in enumerate(scene.steps) if len(step.seen) == 1]
    if len(alone) == 1 and found.kind == Kind.DIFFERENT_BATCH:
        scene.builder.doubt(
            f"The {ROLES[alone[0]]} has only rank {scene.steps[alone[0]].seen[0]}, and so a part of the "
            "batch. Record on "
            "every rank, and copy every node's folders."
        )
        return None
    couple = next((c for c in scene.couples if found.names[:1] == (c.candidate.name,)), None)
    if couple is not None and found.phase == "update":
        found = replace(found, evidence=found.evidence | _update_ranks(scene, couple, found))
    found = _unreduced(scene, found) or _reduction(scene, found, couple) or _hinted(scene, found, couple)
    side = ROLES.index(found.evidence.get("run", ROLES[scene.steps[1].rank is not None]))
    grid = scene.steps[side].rank
    assert grid is not None
    everyone = list(range(grid.data_size * grid.model_size))
    ranks = found.evidence.get("ranks", everyone)
    where = f"every rank of the {ROLES[side]}" if ranks == everyone else f"{ranks_text(ranks)} of the {ROLES[side]}"
    evidence = found.evidence | {"ranks": ranks, "run": ROLES[side]}
    return replace(found, message=f"{found.message} It shows on {where}.", evidence=evidence)


def _unsynced(scene: Scene) -> Finding | None:
    """Replicas agree to the last bits, so this shows even where half precision hides it from the other run."""
    for side in (1, 0) if not any(step.skipped for step in scene.steps) else ():
        if apart := [c for c in scene.couples if replicas.is_unsynced(c[side], scene.meter)]:
            evidence = distance.ranks(apart[0].reference.applied, apart[0].candidate.applied) | {
                "replicas_differ": True,
                "run": ROLES[side],
            }
            names, homes = tuple(c.candidate.name for c in apart), scene.homes[apart[0]]
            return scene.finding(
                Kind.DIFFERENT_GRADIENT, "", "backward", next(iter(homes), None), names=names, evidence=evidence
            )
    return None


def _update_ranks(scene: Scene, couple: Couple, found: Finding) -> dict[str, Any]:
    a, b = couple
    if found.evidence.get("cause") == "clipping":
        return distance.ranks(a.applied, b.applied, (a.applied_scale, b.applied_scale))
    for side, step in reversed(list(enumerate(scene.steps))):
        if len(step.settings) > 1 and "expected" in found.evidence:
            return {
                "ranks": next(ranks for groups, ranks in step.settings if groups == step.groups),
                "run": ROLES[side],
            }
    return distance.ranks(a.after, b.after)


def _unreduced(scene: Scene, found: Finding) -> Finding | None:
    """A site may return terms of a sum, but then the code after it must add them up."""
    if found.kind not in (Kind.DIFFERENT_CODE, Kind.DIFFERENT_GRADIENT) or found.names:
        return None
    forward = found.phase == "forward"
    top = scene.tops[found.evidence.get("micro_batch", 0)]
    owner = next((pair for pair in top.walk() if pair.site == found.site), top)

    def partial(pair: Pair) -> Value | None:
        ports = [port for link in (pair.outputs if forward else pair.inputs) for port in link.ports]
        return next((v for port in ports if (v := port.value if forward else port.gradient) and v.unreduced), None)

    def innermost(pair: Pair) -> Pair:
        inner = next((child for child in (pair.children[::-1] if forward else pair.children) if partial(child)), None)
        return pair if inner is None else innermost(inner)

    # Only a tensor whose copies differ can have inherited terms that nobody added.
    if not (found.evidence.get("replicas_differ") or found.evidence.get("unreduced")):
        return None
    culprit = next(
        (innermost(child) for child in (owner.children if forward else owner.children[::-1]) if partial(child)), None
    )
    if culprit is None:
        return None
    what = "output of this site" if forward else "gradient that this site sends back"
    message = (
        f"Each rank holds only its own term of the {what}. The terms add up to the right values, but nothing adds "
        f"them, and {owner.site or 'the root'} goes on with them. An all-reduce is missing here."
    )
    evidence = {key: found.evidence[key] for key in ("error", "run") if key in found.evidence} | {"cause": "all-reduce"}
    return scene.finding(Kind(found.kind), message, found.phase, culprit, evidence=evidence)


def _reduction(scene: Scene, found: Finding, couple: Couple | None) -> Finding | None:
    """Gradients that are off by the number of data-parallel ranks."""
    clipping = found.evidence.get("cause") == "clipping"
    if couple is None or not (clipping or found.kind == Kind.DIFFERENT_GRADIENT):
        return None
    b, gap = couple.candidate, _gradient_gap(scene, couple, clipping)
    for side in (1, 0):
        size = grid.data_size if (grid := scene.steps[side].rank) else 1
        ratio = gap.ratio if side or not gap.ratio else 1 / gap.ratio
        for factor, words in (
            (size, "summed over {} ranks where they should be averaged"),
            (1 / size, "divided by {} ranks once too often"),
        ):
            if size > 1 and gap.is_scaling(0.99) and abs(ratio / factor - 1) < 0.02 and (factor > 1 or not clipping):
                message = (
                    f"The gradients of the activations agree, but that of {b.name} {gap.words(b.value.shape)}. The "
                    f"{ROLES[side]}'s gradients are {words.format(size)}."
                )
                evidence = found.evidence | {"cause": "reduction", "run": ROLES[side]}
                alike = [
                    c for c in scene.couples if abs(_gradient_gap(scene, c, clipping).ratio / gap.ratio - 1) < 0.05
                ]
                if len({c.candidate.owners[0] for c in alike}) > 1:
                    found = replace(found, site=None, source=None, names=tuple(c.candidate.name for c in alike))
                return replace(
                    found, kind=Kind.DIFFERENT_GRADIENT, phase="backward", message=message, evidence=evidence
                )
    return None


def _gradient_gap(scene: Scene, couple: Couple, applied: bool) -> distance.Gap:
    a, b = couple
    if applied:
        return scene.meter.gap(a.applied, b.applied, (a.applied_scale, b.applied_scale))
    return scene.meter.gap(a.gradient, b.gradient, scene.scales)


def _hinted(scene: Scene, found: Finding, couple: Couple | None) -> Finding:
    differ, hint = found.evidence.get("replicas_differ"), ""
    if found.kind == Kind.DIFFERENT_BATCH:
        same = next(filter(None, map(replicas.fed_alike, scene.steps)), None)
        hint = "A single process's batch must be the data-parallel ranks' batches in rank order."
        hint = "Ranks that share a model's shards must all get the same batch." if differ else hint
        hint = (
            f"{ranks_text(same).capitalize()} get the same batch: give each its own part of the data." if same else hint
        )
    elif differ and couple is not None and found.kind == Kind.DIFFERENT_GRADIENT:
        what = f"{listing(found.names, 2)}, so {'they are' if len(found.names) > 1 else 'it is'}"
        message = f"The ranks end the backward with different gradients for {what} left out of their sync."
        return replace(found, message=message, evidence=found.evidence | {"cause": "sync"})
    elif differ and couple is not None and found.kind == Kind.DIFFERENT_WEIGHTS:
        hint = "Its replicas differ: seed the ranks alike, or broadcast it."
    elif found.evidence.get("cause") == "clipping" and couple is not None and any(map(_clipped_apart, couple)):
        hint = "The ranks scale it by different factors, as when each clips by the norm of its own shards."
    elif found.evidence.get("unreduced") or (differ and found.phase != "update"):
        hint = "Ranks that should hold the same values do not, as when an all-reduce is missing."
    elif found.phase == "backward" and any(note.startswith(UNJOINED) for step in scene.steps for note in step.notes):
        hint = "The forward was seen only in part, so the cause may lie there. A full trace would tell."
    return replace(found, message=f"{found.message} {hint}".strip())


def _clipped_apart(weight: Weight) -> bool:
    if weight.gradient is None or weight.applied is None:
        return False
    before = {rank: holder.value.norm for holder in weight.gradient.holders for rank in holder.ranks}
    holders = [holder for version in weight.applied.copies or [weight.applied] for holder in version.holders]
    factors = [h.value.norm / before[rank] for h in holders for rank in h.ranks if before.get(rank)]
    return bool(factors) and max(factors) > 1.001 * min(factors)
