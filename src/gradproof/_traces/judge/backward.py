"""The backward: how much error each site adds to the gradient that it gets."""

import functools
import math
from collections import deque
from dataclasses import dataclass, replace
from typing import NamedTuple

from gradproof._compare.pairs import ROLES
from gradproof._report import Finding, Kind
from gradproof._run import distance
from gradproof._run.distance import Gap
from gradproof._run.model import Value
from gradproof._traces.judge import culprits
from gradproof._traces.judge.forward import Frame
from gradproof._traces.judge.pairing import Couple, Link, Pair
from gradproof._traces.judge.scene import GROWTH, Scene, rounding, typical


@dataclass
class Flow:
    """What has come back to a pair's own code so far.

    Attributes:
        level: The largest relative error among those gradients, and in its forward.
        norm: The largest norm among them.
        push: The largest product of a norm and the size of the tensor that it belongs to.
    """

    level: float
    norm: float = 0.0
    push: float = 0.0


class Target(NamedTuple):
    """A gradient to judge. `natural` is the norm that it would have if nothing cancelled in it."""

    what: str
    reference: Value | None
    candidate: Value | None
    natural: float


class Backward:
    """Judges the gradients of one step, after its forward."""

    def __init__(self, scene: Scene, frames: dict[Pair, Frame]) -> None:
        self._scene, self._frames = scene, frames
        self._flows: dict[Pair, Flow] = {}
        self._recent: deque[float] = deque(maxlen=15)

    def judge(self, top: Pair) -> Finding | None:
        """The first site, in the order of the backward, that adds too much."""
        ports = [[port for call in side.walk() for port in call.outputs.values()] for side in top.calls]
        ran = [any(port.gradient for port in side) for side in ports]
        if ran[0] != ran[1] and not any(w.gradient for w in self._scene.steps[ran.index(False)].weights):
            self._scene.builder.note(
                f"Only the {ROLES[ran.index(True)]} has gradients, so the backward was not compared."
            )
            return None
        return self._walk(top, 0.0)

    def judge_weights(self) -> Finding | None:
        """The gradients of the parameters, once all that leads to them agrees."""
        scene = self._scene
        if not all(any(weight.gradient for weight in step.weights) for step in scene.steps):
            return None
        couples = [couple for couple in reversed(scene.couples) if not couple.candidate.buffer]
        found = [scene.gap(a.gradient, b.gradient, scales=scene.scales) for a, b in couples]
        scene.curve["gradients"] = math.hypot(*(g.error for g in found)) / (math.hypot(*(g.size for g in found)) or 1)
        faults = [(couple, fault) for couple in couples if (fault := self._judge_weight(couple))]
        if not faults:
            return None
        if stale := culprits.stale(scene, [couple for couple, _ in faults]):
            return stale
        first = faults[0][1]
        if first.kind == Kind.DIFFERENT_GRADIENT and first.site is not None:
            first = replace(
                first, message=f"{first.message} A hook on the weight, or a penalty in the loss, does that too."
            )
        if any((a.gradient is None) != (b.gradient is None) for (a, b), _ in faults):
            first = next(filter(None, (culprits.cut(scene, top) for top in scene.tops)), first)
        if len({fault.site for _, fault in faults}) > 2 and len(faults) > len(couples) / 2:
            message = f"{first.message} So do most others: look at how gradients are accumulated, averaged or hooked."
            return replace(first, message=message, site=None, source=None, names=_names([each for each, _ in faults]))
        return replace(first, names=_names([couple for couple, fault in faults if fault.site == first.site]))

    def _walk(self, pair: Pair, outer: float) -> Finding | None:
        scene, frame = self._scene, self._frames[pair]
        seen = [scene.values(link).relative for link in pair.outputs]
        flow = self._flows[pair] = Flow(max([frame.level, *seen]))
        arrived = [link for link in pair.outputs if all(port.gradient for port in link.ports)]
        for link in arrived:
            self._take(flow, link, counts=not _mixed(link))
        if (
            any(
                sum(bool(p.gradient) for p in call.outputs.values()) > sum(not _mixed(link) for link in arrived)
                for call in pair.calls
            )
            or not arrived
        ):
            flow.level = max(flow.level, outer)
        for child in reversed(pair.visible):
            for link in child.outputs if not frame.loose else ():
                if found := self._judge_arrival(pair, child, link):
                    return found
            if not frame.loose and (found := self._walk(child, flow.level)):
                return found
            for link in child.outputs + child.inputs:
                if all(port.gradient for port in link.ports):
                    self._take(
                        flow, link, counts=not _mixed(link) or link in child.inputs, within=self._flows.get(child)
                    )
            if any(_mixed(link) for link in child.inputs) or len(child.inputs) < len(child.candidate.inputs):
                flow.level = max(flow.level, self._flows[child].level if child in self._flows else 0.0)
        if found := self._judge_identity(pair, frame):
            return found
        reached = all(any(port.gradient for port in call.outputs.values()) for call in pair.calls)
        for link in pair.inputs if reached and pair.parent is not None else ():
            a, b = link.ports
            if a.tracked and b.tracked and not _mixed(link):
                natural = flow.push / a.value.rms if a.value.rms else flow.norm
                target = Target(
                    f"the gradient of its {link.name}", a.gradient, b.gradient, min(natural, 1e3 * flow.norm)
                )
                if found := self._check([pair], flow, target):
                    return found
        return None

    def _judge_identity(self, pair: Pair, frame: Frame) -> Finding | None:
        """Where one run hands a tensor straight on, the other must send back the very gradient that it gets."""
        if len(pair.inputs) != 1 or len(pair.outputs) != 1 or pair.parent is None:
            return None
        sides = list(zip(pair.inputs[0].ports, pair.outputs[0].ports, strict=True))
        for side, ((given, returned), other) in enumerate(zip(sides, sides[::-1], strict=True)):
            handed_on = other[0].value is other[1].value and other[0].mixed and other[1].mixed
            if handed_on and returned.gradient and given.tracked and not (given.mixed or returned.mixed):
                gap = self._scene.meter.gap(returned.gradient, given.gradient)
                if gap.relative > rounding(frame.eps):
                    message = (
                        f"This site hands its input on unchanged, but in the {ROLES[side]} the gradient that it sends "
                        f"back {gap.words(given.value.shape)}."
                    )
                    return self._scene.finding(Kind.DIFFERENT_GRADIENT, message, "backward", pair)
        return None

    def _judge_arrival(self, owner: Pair, child: Pair, link: Link) -> Finding | None:
        """The gradient that reaches a child is made by the code around it."""
        flow, (a, b) = self._flows[owner], link.ports
        if _mixed(link) or not (a.tracked and b.tracked):
            return None
        for port, call in zip(link.ports, child.calls, strict=True):
            # A view that is changed in place leaves the graph, though its gradient goes on.
            if port.gradient is None and any(p.gradient for inner in call.walk() for p in inner.inputs.values()):
                return None
            if port.gradient is None and not any(p.tracked for p in call.inputs.values()):
                return None
        natural = min(flow.push / a.value.rms, flow.norm) if a.value.rms else flow.norm
        scalar = owner.parent is None or any(link.reference.value.count == 1 for link in owner.outputs)
        if scalar:  # near its minimum a loss has a small gradient, which follows the error of its input in full
            natural = max(natural, a.value.norm * (a.value.shape[-1:] or [1])[0] / max(a.value.count, 1))
        what = f"the gradient that comes back to the {link.name} of {child.site or 'the model'}"
        return self._check(
            [owner], flow, Target(what, a.gradient, b.gradient, natural), max(1.0, a.value.rms) if scalar else 1.0
        )

    def _judge_weight(self, couple: Couple) -> Finding | None:
        scene, (a, b) = self._scene, couple
        homes = [next((p for p in home.lineage() if p in self._flows), None) for home in scene.homes[couple]]
        pairs = [pair for pair in dict.fromkeys(homes) if pair is not None]
        if not pairs or any(self._frames[pair].loose for pair in pairs):
            return None
        flows = [self._flows[pair] for pair in pairs]
        norm, push = math.hypot(*(f.norm for f in flows)), math.hypot(*(f.push for f in flows))
        size = max(a.value.rms, push / norm if norm and len(a.value.shape) < 2 else 0.0)
        level = max(
            max(flow.level for flow in flows), self._usual_level, scene.history.noise.get(b.name, 0.0) * b.stale
        )
        natural = min(push / size, 1e3 * norm) if size else norm
        deep = any(home not in self._flows or not self._flows[home].norm for home in scene.homes[couple])
        if deep:  # nothing was seen of the gradients around it
            sizes = [c.reference.gradient.rms / scene.scales[0] for c in scene.couples if c.reference.gradient]
            natural = max(natural, GROWTH * typical(sizes) * math.sqrt(a.value.count))
        found = self._check(
            pairs,
            Flow(level),
            Target(f"the gradient of {b.name}", a.gradient, b.gradient, natural),
            10.0 if deep else 1.0,
        )
        if found is not None and len(a.names) != len(b.names):
            return replace(found, message=f"{found.message} Only one of the runs ties this weight.")
        return found

    @functools.cached_property
    def _usual_level(self) -> float:
        return typical([flow.level for flow in self._flows.values()])

    def _take(self, flow: Flow, link: Link, counts: bool, within: Flow | None = None) -> None:
        gap = self._scene.gradients(link)
        flow.norm, flow.push = max(flow.norm, gap.size), max(flow.push, gap.size * link.reference.value.rms)
        if counts and gap.error:  # a gradient that is all noise, and tiny, must not excuse everything after it
            flow.level = max(flow.level, gap.error / max(gap.size, 1e-2 * flow.norm if within else 0.0))

    def _check(self, owners: list[Pair], flow: Flow, target: Target, steepness: float = 1.0) -> Finding | None:
        scene, owner, (what, a, b, natural) = self._scene, owners[0], target
        gap = scene.gap(a, b, scales=scene.scales)
        frames = [self._frames[pair] for pair in owners]
        eps, gain = max(frame.eps for frame in frames), min(max(frame.gain for frame in frames), 30.0) * steepness
        noise = max(flow.level, typical(list(self._recent))) + eps / 8
        natural = max(natural, scene.history.peak((owner.site, what), gap.size))
        limit = (
            rounding(eps)
            + GROWTH * gain * noise
            + ((3 * noise + rounding(min(eps, 1e-7)) / 2) * natural / gap.size if gap.size else 0.0)
        )
        self._recent.append(min(gap.relative, limit))
        bad = [bool(value and value.bad) for value in (a, b)]
        if bad[0] != bad[1]:
            message = f"NaN or infinity first appears in {what}, and only in the {ROLES[bad[1]]}."
            return scene.finding(Kind.NON_FINITE_GRADIENT, message, "backward", owner, evidence=distance.ranks(a, b))
        if gap.same_bits or any(bad) or (gap.relative <= limit and not scene.history.exact):
            return None
        found = self._finding(owner, target, gap, limit, flow)
        if scene.history.exact or a is None or b is None or gap.is_scaling(0.9):
            return found
        # A kink is crossed where the forward differs at all: about that share of the elements, and each in full.
        forward = max(
            max([f.level, *(scene.values(link).relative for link in p.outputs)])
            for p, f in zip(owners, frames, strict=True)
        )
        sure = any(
            pair.has("kinks") or pair.parent is None or pair.hides or pair.has("compiled") or f.loose
            for pair, f in zip(owners, frames, strict=True)
        )
        maybe = (
            any(pair.has("custom") for pair in owners)
            and distance.share_beyond(a, b, limit, scene.scales) < 0.02 + 10 * forward
        )
        count = max([a.count, *(link.reference.value.count for pair in owners for link in pair.inputs + pair.outputs)])
        if forward and (sure or maybe) and gap.relative <= limit + 6 * math.sqrt(forward) + 30 / math.sqrt(count):
            return scene.by_chance((owner.site, what), 30 * count * forward, found)
        return found

    def _finding(self, owner: Pair, target: Target, gap: Gap, limit: float, flow: Flow) -> Finding:
        scene, (what, a, b, _) = self._scene, target
        value = b or a
        assert value is not None
        effect = f"{what} {'is zero only in the reference' if a is None or not a.norm else gap.words(value.shape)}"
        evidence = {"tensor": what, "error": gap.relative, "limit": limit, "inherited": flow.level}
        evidence |= distance.element(a, b, scene.scales)
        if scene.history.exact and gap.relative <= limit:
            message = f"The forward and the incoming gradient have the same bits, but {effect}."
            return scene.finding(Kind.DIFFERENT_BITS, message, "backward", owner, evidence=evidence)
        if owner.parent is None and not owner.children:
            message = f"No call site could be compared, and {effect}. The cause may lie in the forward or the backward."
        elif owner.parent is None:
            message = (
                f"The forward agrees, but {effect}. Look at the code after it: the loss, its labels, and how it is "
                "divided among micro-batches."
            )
        else:
            message = f"The forward and the incoming gradient agree, but {effect}."
            if owner.site == "" and gap.is_scaling():
                message += " If the model returns the loss, look at how that is divided among micro-batches."
            if any(call.custom for call in owner.own[1]):
                message += " This site has a custom backward: check it with gp.check_gradients."
        found = scene.finding(Kind.DIFFERENT_GRADIENT, message, "backward", owner, evidence=evidence)
        return culprits.behind(scene, owner, found, effect, self._flows.__contains__, gap.is_factor(value.shape))


def _mixed(link: Link) -> bool:
    return link.reference.mixed or link.candidate.mixed


def _names(couples: list[Couple]) -> tuple[str, ...]:
    return tuple(couple.candidate.name for couple in couples)
