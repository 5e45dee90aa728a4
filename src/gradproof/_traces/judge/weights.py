"""Do both runs start a step from the same weights, up to a cast and the drift so far?"""

import math
from dataclasses import replace

from gradproof._compare import weights as live
from gradproof._report import Finding, Kind
from gradproof._report.words import amount
from gradproof._run import distance
from gradproof._run.model import Weight
from gradproof._traces.judge.pairing import Couple, Pair
from gradproof._traces.judge.scene import GROWTH, Scene, rounding, typical

_SHORT_GAP = 20


def place(scene: Scene) -> None:
    """Give each weight to the innermost paired calls around it."""
    pairs: dict[str, list[Pair]] = {}
    for pair in (pair for top in scene.tops for pair in top.walk() if pair.parent is not None):
        pairs.setdefault(pair.candidate.path, []).append(pair)

    def around(path: str) -> list[Pair]:
        while path and path not in pairs:
            path = path.rpartition(".")[0]
        return pairs.get(path, scene.tops)

    rank = {pair: index for index, pair in enumerate(pair for top in scene.tops for pair in top.walk())}
    for couple in scene.couples:
        scene.homes[couple] = sorted(
            {p for owner in couple.candidate.owners for p in around(owner)}, key=rank.__getitem__
        )
    scene.couples.sort(key=lambda couple: min(map(rank.__getitem__, scene.homes[couple]), default=len(rank)))


def judge(scene: Scene) -> Finding | None:
    """The parameters that differ, and the buffers that have come to."""
    history, floats = scene.history, [c for c in scene.couples if c.candidate.value.is_float and not c.candidate.buffer]
    found = {couple: scene.gap(couple.reference.value, couple.candidate.value) for couple in floats}
    errors = [gap.relative for couple, gap in found.items() if len(couple.candidate.value.shape) > 1]
    scene.unknown = 2 * typical(errors or [gap.relative for gap in found.values()])
    if found and not any(top.children for top in scene.tops):  # as for a model in a compiled function
        scene.builder.compared(max(map(_cast_error, floats)) + scene.unknown)
    if found:
        scene.curve["weights"] = math.hypot(*(g.error for g in found.values())) / (
            math.hypot(*(g.size for g in found.values())) or 1
        )
    if history.exact:
        differing = [c for c in scene.couples if not scene.gap(c.reference.value, c.candidate.value).same_bits]
        return finding(scene, differing, "")
    if scene.number == 0:
        return finding(scene, [couple for couple in floats if not is_cast(scene, couple)], "")
    if history.last == scene.number - 1:
        moved = [couple for couple in scene.couples if _moved(scene, couple, history.left.get(couple.candidate.name))]
        return finding(scene, moved, "It changed after the previous step had ended, outside the optimizer.")
    return _after_gap(scene, floats)


def judge_buffers(scene: Scene) -> Finding | None:
    """Buffers that the forward has changed differently, such as running statistics."""
    moved = []
    for couple in [c for c in scene.couples if c.candidate.buffer and c.reference.after and c.candidate.after]:
        a, b = (weight.value for weight in couple)
        after = Couple(*(replace(weight, value=weight.after or weight.value) for weight in couple))
        bits = scene.history.exact and not scene.gap(after.reference.value, after.candidate.value).same_bits
        if bits or _moved(scene, after, (a.digest, b.digest, scene.gap(a, b).error), scene.homes[couple]):
            scene.homes[after] = scene.homes[couple]
            moved.append(after)
    clues = [
        f"The candidate has {words}."
        for couple in moved[:1]
        for pair in scene.homes[couple][:1]
        for words in scene.settings(pair)
    ]
    return finding(scene, moved, " ".join(["This step's forward updates it differently.", *clues]))


def remember(scene: Scene) -> None:
    """Keep how the step left each weight."""
    scene.history.left = {}
    for a, b in scene.couples:
        ends = a.after or a.value, b.after or b.value
        scene.history.left[b.name] = ends[0].digest, ends[1].digest, scene.gap(*ends).error


def is_cast(scene: Scene, couple: Couple) -> bool:
    """Whether two weights are equal up to a cast."""
    a, b = couple.reference.value, couple.candidate.value
    return a.bad == b.bad and scene.gap(a, b).relative <= _cast_error(couple)


def finding(scene: Scene, couples: list[Couple], cause: str) -> Finding | None:
    """One finding for some weights, at the site that reads the first."""
    if not couples:
        return None
    (a, b), homes = couples[0], scene.homes[couples[0]]
    gap = scene.gap(a.value, b.value)
    words, evidence = (
        gap.words(b.value.shape),
        {"tensor": b.name, "error": gap.relative, **distance.element(a.value, b.value)},
    )
    if a.value.whole and b.value.whole and not is_cast(scene, couples[0]) and not cause:
        alike = [w for w in scene.steps[0].weights if w is not a and w.value.shape == a.value.shape and w.value.whole]
        others = ((w.name, w.value.tensor()) for w in alike if math.isclose(w.value.norm, b.value.norm, rel_tol=1e-2))
        evidence["cause"], words = live.describe(a.value.tensor(), b.value.tensor(), others)
    elif b.value.bad > a.value.bad:
        words = "holds NaN or infinity"
    if len(couples) > max(2, len(scene.couples) / 4) and not cause and gap.relative > 0.5:
        words, cause = (
            gap.words(b.value.shape),
            "So do many others: look at the seed, or at the checkpoint that was loaded.",
        )
    elif not cause and len(couples) > 1 and not scene.number:
        cause = "Both runs must start from the same weights: look at the seed and the checkpoint."
    names = tuple(couple.candidate.name for couple in couples)
    kind = Kind.DIFFERENT_BITS if is_cast(scene, couples[0]) else Kind.DIFFERENT_WEIGHTS
    message = f"{b.name} {words}. {cause}".strip()
    return scene.finding(kind, message, "forward", homes[0] if homes else None, names=names, evidence=evidence)


def travel(scene: Scene, couple: Couple, steps: int) -> float:
    """About how far a weight moves in some steps."""

    def update(weight: Weight) -> float:
        return scene.meter.gap(weight.value, weight.after).error if weight.after else 0.0

    return math.sqrt(steps) * max(
        update(couple.reference),
        update(couple.candidate),
        scene.history.peaks.get(("update", couple.candidate.name), 0.0),
    )


def _cast_error(couple: Couple) -> float:
    eps = max(weight.value.eps for weight in couple)
    return max(
        eps if couple.reference.value.dtype != couple.candidate.value.dtype else eps / 4, 1e-6 if eps > 1e-10 else 1e-13
    )


def _moved(
    scene: Scene, couple: Couple, before: tuple[str, str, float] | None, homes: list[Pair] | None = None
) -> bool:
    """Whether a weight differs more than it did `before`, when it had those digests and that error."""
    a, b = couple.reference.value, couple.candidate.value
    if before is None or before[:2] == (a.digest, b.digest):
        return False
    gap = scene.gap(a, b)
    limit = 4 * before[2] + _cast_error(couple) * gap.size
    if couple.candidate.buffer:  # statistics follow the inputs, and a mean may be nothing but their rounding
        if not a.is_float:
            return not before[2] and not gap.same_bits and not scene.unknown
        level = max((scene.history.levels.get(pair.site, 0.0) for pair in homes or scene.homes[couple]), default=0.0)
        owners = couple.candidate.owners
        size = math.hypot(
            *(w.value.norm for w in scene.steps[1].weights if w.buffer and w.value.is_float and w.owners == owners)
        )
        limit += rounding(max(a.eps, b.eps)) * gap.size + GROWTH * level * max(size, gap.size)
    return gap.error > limit


def _after_gap(scene: Scene, couples: list[Couple]) -> Finding | None:
    """Steps went unrecorded, so only the size of the difference can tell drift from a fault."""
    history = scene.history
    first = 0 if history.last is None else history.last + 1
    steps = scene.number - first
    shares = {}
    for couple in couples:
        gap = scene.gap(couple.reference.value, couple.candidate.value)
        before = history.left.get(couple.candidate.name, ("", "", 0.0))[2]
        excess = max(0.0, gap.error - 4 * before - _cast_error(couple) * math.sqrt(1 + steps) * gap.size)
        shares[couple] = min(1.0, excess / (travel(scene, couple, steps) or excess)) if excess else 0.0
        history.noise[couple.candidate.name] = max(history.noise.get(couple.candidate.name, 0.0), shares[couple])
    usual = typical(list(shares.values()))
    matrices = [
        c
        for c in couples
        if len(c.candidate.value.shape) > 1 or scene.gap(c.reference.value, c.candidate.value).is_scaling(0.9)
    ]
    odd = [couple for couple in matrices if shares[couple] > 1e-3 + 100 * usual]
    worst = odd or [couple for couple in couples if shares[couple] > 0.1] * (usual > 0.1)
    span = f"step {first}" if steps == 1 else f"steps {first} to {scene.number - 1}"
    coarse = any(scene.precision(pair, []) > 1e-5 for top in scene.tops for pair in top.walk())
    if not worst:
        return None
    unrelated = typical([scene.gap(c.reference.value, c.candidate.value).relative for c in worst]) > 0.5
    if (
        odd
        or (steps <= _SHORT_GAP and (unrelated or not coarse))
        or (
            history.last is not None
            and history.left
            and all(not e for *_, e in history.left.values())
            and steps <= _SHORT_GAP
        )
    ):
        found = finding(scene, worst, f"The cause lies in {span} or before, which only recording them can show.")
        return found and replace(found, evidence=found.evidence | {"unrecorded": [first, scene.number - 1]})
    scene.builder.doubt(
        f"At step {scene.number} the weights are {amount(scene.curve['weights'])} apart. That may be drift, or "
        f'a fault in {span}, which went unrecorded. Record them, with detail="sketch" if they are many.'
    )
    return None
