"""From the gradients to the next weights: the scaler, clipping, and the optimizer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradproof._compare.pairs import ROLES
from gradproof._numerics import patterns
from gradproof._report import Finding, Kind
from gradproof._report.words import amount
from gradproof._run import distance
from gradproof._run.model import Described, Weight
from gradproof._traces.judge import culprits
from gradproof._traces.judge.pairing import Couple
from gradproof._traces.judge.scene import GROWTH, Scene, rounding

_ELEMENTWISE = {"SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD"}

Fault = tuple[str, str, dict[str, Any]]
"""A label that weights with the same cause share, a message, and evidence."""

Test = Callable[[Scene, Couple], Fault | None]


def skips(scene: Scene) -> Finding | None:
    """A step that only one run's scaler skipped, whether it was recorded or not."""
    ours, theirs = (set(step.skips) for step in scene.steps)
    since = max((min(side) for side in (ours, theirs) if len(side) >= 1000), default=0)
    odd = [number for number in ours ^ theirs if number >= since]
    if not odd or not all(step.complete for step in scene.steps):
        return None
    side = min(odd) in theirs
    message = (
        f"The {ROLES[side]}'s gradient scaler skipped step {min(odd)}, since a gradient overflowed, and the other run "
        "made that update. Start from a lower init_scale, or look for what overflows."
    )
    return Finding(kind=Kind.SKIPPED_STEP, message=message, phase="update", step=min(odd))


def with_outcome(scene: Scene, found: Finding) -> Finding:
    """Say so when a gradient that differs is put right before the optimizer gets it."""
    pairs = [(a, b) for a, b in scene.couples if a.applied and b.applied]
    errors = [scene.meter.gap(a.applied, b.applied, (a.applied_scale, b.applied_scale)).relative for a, b in pairs]
    if errors and found.site is None and max(errors) < found.evidence.get("error", 0.0) / 1000:
        return replace(found, message=f"{found.message} The gradients that the optimizer gets do agree.")
    return found


def early(scene: Scene) -> Finding | None:
    """A fault in an update that was made in the middle of the step, which later calls inherit."""
    done = [max((batch.updated for batch in step.micro_batches), default=0) for step in scene.steps]
    couples = [
        c for c in scene.couples if any(w.group is not None and w.group < n for w, n in zip(c, done, strict=True))
    ]
    fed = [c for c in couples if scene.gap(c.reference.applied, c.candidate.applied).relative > 0.1 + scene.unknown]
    return culprits.stale(scene, fed) or judge(scene, couples, (_settings, _change))


def judge(scene: Scene, among: list[Couple] | None = None, tests: Sequence[Test] | None = None) -> Finding | None:
    """Changes to the gradients come first, then the optimizer's settings, then what it did."""
    couples = [
        c
        for c in (scene.couples if among is None else among)
        if all(w.after and w.value.is_float and not w.buffer for w in c)
    ]
    updates = [[w.after.digest != w.value.digest for w in side if w.after] for side in zip(*couples, strict=True)]
    if not any(map(any, updates)):
        return None
    if any(step.interrupted for step in scene.steps):
        return None
    for test in tests or (_treated, _settings, _change):
        faults = [(couple, fault) for couple in couples if (fault := test(scene, couple)) is not None]
        if faults:
            (couple, (label, message, evidence)) = faults[0]
            names = tuple(each.candidate.name for each, fault in faults if fault[0] == label)
            homes = {
                pair.candidate.path: pair
                for each, fault in faults
                if fault[0] == label
                for pair in scene.homes[each][:1]
            }
            kind = Kind.DIFFERENT_BITS if label == "bits" else Kind.DIFFERENT_UPDATE
            pair = scene.homes[couple][0] if len(homes) == 1 and scene.homes[couple] else None
            found = scene.finding(kind, message, "update", pair, names=names, evidence=evidence | {"cause": label})
            found.evidence.pop("micro_batch", None)
            return replace(found, source=None)
    return None


def _treated(scene: Scene, couple: Couple) -> Fault | None:
    """What happened to the gradient between the backward and the optimizer."""
    a, b = couple
    if a.group is None or b.group is None or (a.gradient is None) != (b.gradient is None):
        return None
    raw = scene.gap(a.gradient, b.gradient, scales=scene.scales)
    gap = scene.gap(a.applied, b.applied, scales=(a.applied_scale, b.applied_scale))
    noise = max(raw.relative, scene.curve.get("gradients", 0.0))
    if gap.same_bits or gap.relative <= (
        0.0 if scene.history.exact else rounding(max(a.value.eps, b.value.eps)) + 4 * noise
    ):
        return None
    factors = [
        (w.applied.norm / w.applied_scale if w.applied else 0.0) / (w.gradient.norm / scale)
        if w.gradient and w.gradient.norm
        else 1.0
        for w, scale in zip(couple, scene.scales, strict=True)
    ]
    message = (
        f"The backward agrees, but the gradient of {b.name} {gap.words(b.value.shape)} when the optimizer gets it. In "
        f"between, the candidate scales its norm by {factors[1]:.4g} and the reference by {factors[0]:.4g}. Look at "
        "gradient clipping, unscaling, and where zero_grad is called."
    )
    return "clipping" if gap.relative > 1e-5 else "bits", message, {"error": gap.relative, "factors": factors}


def _groups(scene: Scene, couple: Couple) -> list[Described | None]:
    return [None if w.group is None else step.groups[w.group] for step, w in zip(scene.steps, couple, strict=True)]


def _settings(scene: Scene, couple: Couple) -> Fault | None:
    """Within one class of optimizer a setting that differs is the cause, however small its effect."""
    (a, b), (ours, theirs) = couple, _groups(scene, couple)
    if scene.gap(a.after, b.after).same_bits or not any(w.after and w.after.digest != w.value.digest for w in couple):
        return None
    if (ours is None) != (theirs is None) and all(step.groups for step in scene.steps):
        idle = couple[theirs is None]
        if idle.after and idle.after.digest == idle.value.digest:
            return "missing", f"No optimizer of the {ROLES[theirs is None]} holds {b.name}, so it is never updated.", {}
    if ours is None or theirs is None or ours.type != theirs.type or not (keys := _differing(ours, theirs)):
        return None
    words = "; ".join(
        f"{key}={theirs.settings[key]!r:.40} and the reference with {key}={ours.settings[key]!r:.40}" for key in keys
    )
    evidence = {
        "got": {key: theirs.settings[key] for key in keys},
        "expected": {key: ours.settings[key] for key in keys},
    }
    return ", ".join(keys), f"The gradients agree, but the candidate updates {b.name} with {words}.", evidence


def _differing(ours: Described, theirs: Described) -> list[str]:
    def same(a: Any, b: Any) -> bool:
        if isinstance(a, list) and isinstance(b, list):
            return len(a) == len(b) and all(map(same, a, b))
        numbers = all(isinstance(x, int | float) and abs(x) < 1e300 for x in (a, b))
        return math.isclose(a, b, rel_tol=1e-6) if numbers else bool(a == b)

    return [
        key for key, value in theirs.settings.items() if key in ours.settings and not same(ours.settings[key], value)
    ]


def _change(scene: Scene, couple: Couple) -> Fault | None:
    """Medians over elements, since Adam turns the rounding in a zero gradient into a full step."""
    (a, b), history, name = couple, scene.history, couple.candidate.name
    assert a.after is not None and b.after is not None
    size = history.peak(("update", name), scene.meter.gap(a.value, a.after).error)
    applied = scene.gap(a.applied, b.applied, scales=(a.applied_scale, b.applied_scale))
    noise = history.noise[name] = max(history.noise.get(name, 0.0), applied.relative, _elementwise(couple))
    before, after = scene.gap(a.value, b.value), scene.gap(a.after, b.after)
    if after.same_bits:
        return None
    eps = max(a.value.eps, b.value.eps)
    starts = distance.samples(a.value), distance.samples(b.value)
    ours, theirs = distance.samples(a.after) - starts[0], distance.samples(b.after) - starts[1]
    moved = (ours != 0) | (theirs != 0)
    excess = ((ours - theirs).abs() - 2 * eps * (starts[0].abs() + ours.abs())).clamp(min=0)
    usual = _median(torch.maximum(ours.abs(), theirs.abs())[moved])
    usual = max(usual, 0.3 * history.peak(("element", name), usual))
    # A median over all elements would hide a fault in one rank's shard.
    shards = [part for end in (a.after, b.after) for part in distance.parts_of(end) if (part & moved).sum() >= 16]
    error = max(_median(excess[part & moved]) for part in [moved, *shards]) / usual if usual else 0.0
    limit = 10 * rounding(eps) + GROWTH * (noise + before.relative) * (1 if len(ours) >= 16 else 10)
    groups = _groups(scene, couple)
    if noise and all(group is not None and group.type not in _ELEMENTWISE for group in groups):
        limit += 0.1  # an optimizer may work on whole matrices, and in half precision
    whole = not noise and before.same_bits and after.error > 8 * eps * after.size + 1e-3 * size
    if error <= limit and not whole and a.after.bad == b.after.bad:
        return (
            ("bits", f"The gradients have the same bits, but {name} has not after the update.", {})
            if history.exact
            else None
        )
    words = _shape(ours, theirs, starts[0]) if error > limit else "differs in some of its elements"
    message = f"The gradients agree, but the update of {name} {words}."
    if groups[0] is not None and groups[1] is not None and groups[0].type != groups[1].type:
        keys = _differing(groups[0], groups[1])
        message += f" The candidate uses {groups[1].type}, and the reference {groups[0].type}"
        message += f", with another {', '.join(keys)}." if keys else "."
    else:
        message += " Look at the optimizer's code and state, which a resumed run must load."
    return (
        "update",
        message,
        {"error": error if error > limit else after.error / (size or after.error or 1.0), "limit": limit},
    )


def _elementwise(couple: Couple) -> float:
    """The typical relative error of one element of the gradient."""
    if any(weight.applied is None for weight in couple):
        return 0.0
    ours, theirs = (_applied(weight) for weight in couple)
    sizes = torch.maximum(ours.abs(), theirs.abs())
    return _median(((ours - theirs).abs() / sizes)[sizes > 0])


def _applied(weight: Weight) -> Tensor:
    assert weight.applied is not None
    return distance.samples(weight.applied, weight.applied_scale)


def _median(values: Tensor) -> float:
    return float(values.median()) if len(values) else 0.0


def _shape(ours: Tensor, theirs: Tensor, weight: Tensor) -> str:
    """Words for how one update relates to the other."""
    difference = theirs - ours
    if not theirs.any() or not ours.any():
        return f"happens only in the {ROLES[not ours.any()]}"
    for basis, words in ((ours, "factor"), (weight, "decay")):
        ratio = _median((difference / basis)[basis != 0])
        if ratio and _median((difference - ratio * basis).abs()) < 0.1 * _median(difference.abs()):
            if words == "factor" and ratio != -1:
                return f"{patterns.scaled(1 + ratio, []).describe()}, as with another learning rate"
            return f"differs by {ratio:.3g} times the weight, as with another weight decay"
    return f"differs by {amount(float(difference.norm() / ours.norm()))}"
