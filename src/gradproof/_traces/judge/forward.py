"""The forward: how much error each site's own code adds to the error that it is given."""

import math
from collections import deque
from dataclasses import dataclass, replace

from gradproof._compare.pairs import ROLES
from gradproof._report import Finding, Kind
from gradproof._run import distance
from gradproof._run.distance import Gap
from gradproof._run.model import Port
from gradproof._traces.judge import batches
from gradproof._traces.judge.pairing import Couple, Link, Pair
from gradproof._traces.judge.scene import GROWTH, Scene, rounding, typical
from gradproof._traces.judge.weights import finding as weights_finding
from gradproof._traces.judge.weights import is_cast


@dataclass
class Frame:
    """What has reached a pair's own code so far.

    Attributes:
        level: The largest relative error among its inputs, its weights and its children's outputs.
        eps: Its precision.
        pull: The largest product of one of those tensors' size and the norm of its gradient.
        loudest: The largest root mean square among them.
        reach: The most that their errors can move a scalar, times that scalar's gradient.
        gain: The most that its code was seen to enlarge relative errors.
        loose: Rounding changed a choice in it, such as which experts run.
    """

    eps: float
    level: float = 0.0
    pull: float = 0.0
    loudest: float = 0.0
    reach: float = 0.0
    gain: float = 1.0
    loose: bool = False


class Forward:
    """Judges the micro-batches of a step in order. `frames` keeps what the backward needs."""

    def __init__(self, scene: Scene) -> None:
        self.frames: dict[Pair, Frame] = {}
        self._scene = scene
        self._recent: deque[float] = deque(maxlen=15)
        self._updated = False
        self._weights: dict[Pair, list[Couple]] = {}
        paired = {couple.candidate for couple in scene.couples}
        self._unpaired = {path for w in scene.steps[1].weights if w not in paired for path in w.owners}
        for couple, pairs in scene.homes.items():
            for pair in pairs:
                self._weights.setdefault(pair, []).append(couple)

    def judge(self, top: Pair, updated: bool) -> Finding | None:
        """The first site that adds too much. With `updated`, an optimizer has already changed some weights."""
        scene = self._scene
        self._updated = updated
        if (
            not all(step.complete for step in scene.steps)
            and scene.history.last is not None
            and not scene.history.equal
        ):
            errors = [scene.values(link).relative for pair in top.walk() for link in pair.outputs]
            scene.unknown = sorted(errors)[len(errors) // 4] if errors else 0.0  # the weights' drift, as it shows
        found = self._walk(top, Frame(0.0))
        outputs = [scene.values(link).relative for pair in top.children[-1:] for link in pair.outputs]
        scene.curve["output"] = max(scene.curve.get("output", 0.0), *outputs, 0.0)
        return found

    def _walk(self, pair: Pair, outer: Frame) -> Finding | None:
        scene = self._scene
        frame = self.frames[pair] = Frame(scene.precision(pair, self._weights.get(pair, [])), self._weight_error(pair))
        given = [link for link in pair.inputs if all(map(batches.has_data, link.ports))]
        for link in given:
            self._take(frame, link)
        if (
            not given
            or any(len(call.inputs) > len(given) for call in pair.calls)
            or not all(s.complete for s in scene.steps)
        ):
            frame.level = max(frame.level, outer.level)  # it may have inputs that were not compared
        frame.loose = pair.uneven
        for child in pair.children:
            found = next(filter(None, (self._check(pair, frame, child, link) for link in child.inputs)), None)
            if found := found or self._walk(child, frame):
                return self._unless_sealed(pair, outer, found)
            for link in child.outputs:
                self._take(frame, link)
            frame.loose |= any(scene.values(link).changed for link in child.outputs + child.inputs)
        if misshapen := self._misshapen(pair):
            return misshapen
        return next(filter(None, (self._check(pair, frame, pair, link) for link in pair.outputs)), None)

    def _unless_sealed(self, pair: Pair, outer: Frame, found: Finding) -> Finding | None:
        """A site whose outputs agree is right, whatever conventions it has inside."""
        inside = found.evidence.get("error", 0.0) * (found.kind == Kind.DIFFERENT_CODE)
        if self._scene.history.exact or not is_sealed(self._scene, pair, inside):
            return found
        error = max(self._scene.values(link).relative for link in pair.outputs)
        for inner in pair.walk():
            self.frames[inner] = Frame(self.frames[pair].eps, max(outer.level, error), loose=True)
        self._scene.builder.note(f"The outputs of {pair.site or 'the root'} agree, though tensors inside it do not.")
        return None

    def _weight_error(self, pair: Pair) -> float:
        scene = self._scene
        couples = [c for c in self._weights.get(pair, ()) if c.candidate.value.is_float]
        couples = [c for c in couples if not c.candidate.buffer or scene.number or is_cast(scene, c)]
        found = [scene.gap(a.value, b.value) for a, b in couples]
        if self._updated:
            found = [scene.gap(a.after or a.value, b.after or b.value) for a, b in couples]
        size = math.hypot(*(gap.size for gap in found))
        errors = [math.hypot(*(gap.error for gap in found)) / size if size else 0.0]
        output = max((link.reference.value.rms for link in pair.outputs), default=0.0)
        for (_, weight), gap in zip(couples, found, strict=True):
            added = len(weight.value.shape) < 2 and len(couples) > 1 and output  # a bias may be all noise, and tiny
            errors.append(
                min(gap.relative, gap.error / math.sqrt(weight.value.count or 1) / output) if added else gap.relative
            )
        unseen = pair.children or len(pair.own[0] + pair.own[1]) > 2 or pair.candidate.path in self._unpaired
        return max(*errors, scene.unknown if unseen or not scene.couples else 0.0)

    def _take(self, frame: Frame, link: Link) -> None:
        gap, value = self._scene.values(link), link.reference.value
        frame.level = max(frame.level, gap.relative)
        if value.is_float:
            pull = self._pull(link)
            frame.pull, frame.loudest = max(frame.pull, pull * value.rms), max(frame.loudest, value.rms)
            frame.reach = max(frame.reach, pull * (gap.error + frame.eps * gap.size / 4))

    def _pull(self, link: Link) -> float:
        """The norm of a tensor's gradient. A recorded backward measures how much each site amplifies, for free."""
        sides = zip(link.ports, self._scene.scales, strict=True)
        return next(
            (port.gradient.norm / scale for port, scale in sides if port.gradient and not port.gradient.bad), 0.0
        )

    def _limit(self, owner: Pair, frame: Frame, at: Pair, link: Link) -> float:
        value, pull = link.reference.value, self._pull(link)
        size = max(value.rms, link.candidate.value.rms)
        if pull and frame.pull and size:
            gain = min(frame.pull / (pull * size), 1e3 if at is owner else 30.0)
        else:
            gain = min(frame.loudest / size, 1e3 if at is owner else 30.0) if size else 1.0
            gain = max(gain, 3.0 if frame.eps < 1e-5 else 1.0)
        gain = max(gain, 1.0) * math.sqrt(max(len(owner.own[0]), len(owner.own[1])))
        if owner.parent is None or owner.has("compiled"):  # any number of layers that were not recorded
            gain *= 5
        frame.gain = max(frame.gain, gain if at is owner else min(gain, 3.0))
        limit = rounding(frame.eps) + GROWTH * gain * (max(frame.level, typical(list(self._recent))) + frame.eps / 8)
        if value.count < 16 and size:  # errors that all lean one way add up in a sum
            limit += (
                frame.reach / (pull * size) if pull and frame.reach else GROWTH * frame.level * frame.loudest / size
            )
        return limit

    def _check(self, owner: Pair, frame: Frame, at: Pair, link: Link) -> Finding | None:
        """Judge a tensor that `owner`'s own code made, and that is seen at the boundary of `at`."""
        scene, (a, b) = self._scene, (port.value for port in link.ports)
        gap = scene.values(link)
        limit = self._limit(owner, frame, at, link) if a.is_float else 0.0
        if a.is_float:
            self._recent.append(gap.relative)
            if at is owner and a.count > a.bad:  # NaN matching NaN shows nothing
                scene.builder.compared(measure := 0.0 if scene.history.exact else min(limit, 1.0))
                row = scene.rows[at.candidate.site]
                if gap.relative >= row.get("error", 0.0):
                    row |= {"error": gap.relative, "honest": measure}
        elif at is owner and a.count:
            scene.builder.compared(0.0)
        what = f"its {link.name}" if at is owner else f"the {link.name} that it passes to {at.site or 'the model'}"
        if bool(a.bad) != bool(b.bad):
            role = ROLES[bool(b.bad)]
            message = (
                f"NaN or infinity first appears in {what}, in {max(a.bad, b.bad):,} elements and only in the {role}."
            )
            return scene.finding(Kind.NON_FINITE_VALUE, message, "forward", owner, evidence=distance.ranks(a, b))
        if gap.same_bits or (gap.relative <= limit and not scene.history.exact):
            return None
        found = self._finding(owner, frame, link, what, gap, limit)
        if scene.history.exact or found.kind != Kind.DIFFERENT_CODE:
            return found
        noise = max(frame.level, typical(list(self._recent)[:-1])) + frame.eps / 8
        if not a.is_float:
            computed = (
                frame.loudest
                and gap.changed <= max(30 * math.sqrt(noise), 2 / a.count)
                and gap.changed < 0.5 + 1 / a.count
            )
            return scene.by_chance((owner.site, "forward"), 1e3 * a.count * noise, found) if computed else found
        if (owner.has("jumps") or frame.loose or _quantised(link.reference)) and not gap.is_scaling(0.7):
            rows = max(1, a.count // max(a.shape[-1:] or [1]) if a.count else 1)
            few = distance.share_beyond(a, b, limit) <= max(0.2, 2 / rows) + 4 * math.sqrt(noise)
            if few and gap.relative <= limit + 4 * math.sqrt(noise) + 3 / math.sqrt(rows):
                frame.loose = True
                return scene.by_chance((owner.site, "forward"), 100 * a.count * noise, found)
        return found

    def _finding(self, owner: Pair, frame: Frame, link: Link, what: str, gap: Gap, limit: float) -> Finding:
        scene, (a, b) = self._scene, (port.value for port in link.ports)
        evidence = {
            "tensor": link.name,
            "error": gap.relative,
            "limit": limit,
            "inherited": frame.level,
            **distance.element(a, b),
        }
        effect = f"{what} {gap.words(b.shape)}"
        buffers = [c for c in self._weights.get(owner, ()) if c.candidate.buffer and not is_cast(scene, c)]
        if buffers and not scene.number and (found := weights_finding(scene, buffers, "")):
            return found
        if (
            not a.is_float
            and not frame.loudest
            and not frame.level
            and not list(owner.lineage())[-1].inputs
            and not owner.inputs
        ):
            message = f"The runs get different data: the first integer tensor, {link.name}, {gap.words(b.shape)}."
            return scene.finding(Kind.DIFFERENT_BATCH, message, "input", evidence=evidence)
        if (
            owner.reference.draws != owner.candidate.draws
            and all(call.draws for call in owner.calls)
            and not scene.settings(owner)
        ):
            message = (
                f"This site draws other random numbers, so {effect}. Seed both runs alike, and look for code that "
                "draws in only one of them."
            )
            return scene.finding(Kind.DIFFERENT_DRAWS, message, "forward", owner, evidence=evidence)
        if scene.history.exact and gap.relative <= limit:
            message = f"This site gets the same bits in both runs, but {effect}."
            return scene.finding(Kind.DIFFERENT_BITS, message, "forward", owner, evidence=evidence)
        if owner.parent is None:
            message = f"The code before this point, which was not recorded, is at fault: {effect}."
        elif all(step.complete for step in scene.steps):
            message = f"This site's inputs and weights agree, but {effect}."
        elif owner.inputs:
            message = (
                f"This site's input agrees, but {effect}. The dump has no weights, so look at them as well as the code."
            )
        else:
            message = (
                f"This is the first site to differ: {effect}. Look at its code, its weights and the code that feeds it."
            )
        if not any(step.ordered for step in scene.steps) and not owner.inputs:
            message += " Neither side tells the order of the calls, so this is a guess from the errors."
        message += "".join(f" The candidate has {words}." for words in scene.settings(owner)[:3])
        types = [step.module(call.path).type for step, call in zip(scene.steps, owner.calls, strict=True)]
        if all(types) and types[0] != types[1] and owner.parent is not None:
            message += f" The candidate's class is {types[1]}, and the reference's {types[0]}."
        return scene.finding(Kind.DIFFERENT_CODE, message, "forward", owner, evidence=evidence)

    def _misshapen(self, pair: Pair) -> Finding | None:
        """Inside a site whose outputs are compared, shapes are conventions. Elsewhere they must agree."""
        scene, both = self._scene, pair.calls
        if pair.parent is None and pair.misshapen and not (pair.uneven and all(step.complete for step in scene.steps)):
            both = pair.misshapen[0]
        elif pair.site != "" or pair.outputs:
            return None
        shapes = [", ".join(str(port.value.shape) for port in call.outputs.values()) for call in both]
        message = f"This site returns the shape {shapes[1]}, and the reference {shapes[0]}."
        return (
            replace(scene.finding(Kind.DIFFERENT_CODE, message, "forward"), site=both[1].site) if all(shapes) else None
        )


def is_sealed(scene: Scene, pair: Pair, inside: float) -> bool:
    """Whether a pair's outputs agree closely, though a tensor in it is another one altogether, off by `inside`."""
    given = max((scene.values(link).relative for link in pair.inputs), default=0.0)
    error = max((scene.values(link).relative for link in pair.outputs), default=math.inf)
    return inside > 0.3 and error <= min(1e-4, 4 * (given + scene.unknown) + 2e-6)


def _quantised(port: Port) -> bool:
    """Few distinct values tell of rounding to a grid, which the graph does not show behind a straight-through."""
    values = distance.samples(port.value)
    values = values[values != 0]
    return port.value.eps < 1e-5 and len(values) > 16 and len(values.unique()) < 0.7 * len(values)
