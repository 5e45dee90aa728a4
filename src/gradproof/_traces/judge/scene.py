"""One step of two runs, and what the earlier steps have shown."""

import statistics
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from gradproof._numerics import measures
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run import sites
from gradproof._run.distance import Gap, Meter
from gradproof._run.model import DTYPES, Call, MicroBatch, Step
from gradproof._traces.judge.pairing import Couple, Link, Pair

GROWTH = 10.0
"""How much a well-conditioned piece of code may enlarge the relative error of what it is given."""

_LOWERED = {"tf32": measures.eps(torch.float16), "bf16": measures.eps(torch.bfloat16)}


@dataclass
class History:
    """What carries over from step to step. Its size does not grow with their number.

    Attributes:
        last: The number of the last step that was compared.
        equal: Every tensor so far had the same bits in both runs.
        settings_tried: A live reference has been run with the trace's settings.
        left: By weight, the digests with which each run ended that step, and the norm of their difference.
        noise: By weight, the largest relative error of its gradient so far.
        peaks: The largest size so far of each gradient and update.
        levels: By module, the error that reached it in the last step.
        odds: By site, the chance that rounding alone crossed a kink each time, and the first such finding.
    """

    exact: bool = False
    last: int | None = None
    equal: bool = True
    settings_tried: bool = False
    left: dict[str, tuple[str, str, float]] = field(default_factory=dict)
    noise: dict[str, float] = field(default_factory=dict)
    peaks: dict[Any, float] = field(default_factory=dict)
    levels: dict[str | None, float] = field(default_factory=dict)
    odds: dict[Any, tuple[float, Finding]] = field(default_factory=dict)

    def peak(self, key: Any, size: float) -> float:
        """The largest size so far, this one included."""
        self.peaks[key] = max(self.peaks.get(key, 0.0), size)
        return self.peaks[key]


@dataclass(eq=False)
class Scene:
    """One step of both runs, paired.

    Attributes:
        tops: The outermost pair of each micro-batch.
        homes: For each weight, the pairs whose own code reads it.
        unknown: The relative error assumed of weights that were not recorded or have no counterpart.
        rows: The table of sites, by name.
        curve: The step's point on the curve of drift.
    """

    steps: tuple[Step, Step]
    history: History
    meter: Meter
    builder: ReportBuilder
    tops: list[Pair] = field(default_factory=list)
    couples: list[Couple] = field(default_factory=list)
    homes: dict[Couple, list[Pair]] = field(default_factory=dict)
    unknown: float = 0.0
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)
    curve: dict[str, Any] = field(default_factory=dict)

    @property
    def number(self) -> int:
        """The step's number."""
        return self.steps[1].number

    @property
    def scales(self) -> tuple[float, float]:
        """The factors of the gradient scalers."""
        return self.steps[0].scale, self.steps[1].scale

    def gap(self, *pair: Any, scales: tuple[float, float] = (1.0, 1.0)) -> Gap:
        """The gap between two values, of which the history takes note."""
        found = self.meter.gap(pair[0], pair[1], scales)
        self.history.equal &= found.same_bits
        return found

    def values(self, link: Link) -> Gap:
        """The gap between the two sides of a tensor."""
        return self.gap(link.reference.value, link.candidate.value)

    def gradients(self, link: Link) -> Gap:
        """The gap between its gradients."""
        return self.gap(link.reference.gradient, link.candidate.gradient, scales=self.scales)

    def precision(self, pair: Pair, weights: list[Couple]) -> float:
        """The coarsest rounding that a pair's own code may use on either side."""
        found = [weight.value.eps for couple in weights for weight in couple]
        for step, own in zip(self.steps, pair.own, strict=True):
            for call in own + [child for each in own for child in each.children]:
                found += [port.value.eps for port in [*call.inputs.values(), *call.outputs.values()]]
                found += [measures.eps(DTYPES[call.autocast])] if call.autocast else []
            device = step.environment.get("device")
            convolves = any(
                len(couple.candidate.value.shape) > 2 or "_hh" in couple.candidate.name for couple in weights
            )
            for operator in ("matmul", "convolution") if convolves or len(own) > 1 else ("matmul",):
                found.append(_LOWERED.get(str(step.environment.get(f"{device} float32 {operator}")), 0.0))
        return max(found) or measures.eps(torch.float32)

    def settings(self, pair: Pair) -> list[str]:
        """Words for the plain attributes in which a pair's modules differ."""
        if pair.parent is None:
            return []
        ours, theirs = (step.module(call.path) for step, call in zip(self.steps, pair.calls, strict=True))
        both = [dict(ours.settings), dict(theirs.settings)]
        if all("training" in settings for settings in both):
            both[0]["training"], both[1]["training"] = self._modes(pair)
        return list(sites.differing(both[0], both[1], ours.type == theirs.type).values())

    def batch(self, top: Pair, side: int) -> MicroBatch | None:
        """The micro-batch of one run that an outermost pair stands for, unless it was joined from several."""
        return next((self._holders[side].get(call) for call in top.calls[side].children), None)

    @cached_property
    def _holders(self) -> list[dict[Call, MicroBatch]]:
        return [{call: batch for batch in step.micro_batches for call in batch.calls} for step in self.steps]

    @cached_property
    def _first_modes(self) -> list[dict[str, bool]]:
        """The model's mode when each module was first called. Empty for a step in which it never changed."""
        return [
            {call.path: batch.train_mode for batch in reversed(step.micro_batches) for call in batch.walk()}
            if len({batch.train_mode for batch in step.micro_batches}) > 1
            else {}
            for step in self.steps
        ]

    def _modes(self, pair: Pair) -> list[Any]:
        """Whether a pair's modules were in train mode in this call.

        A step holds each module's mode at its first call, which may be a validation pass. If the model has been
        switched since, only its own mode is known, and a part may have been set apart from that. So a difference
        then counts only if the models themselves differ.
        """
        top, modes, roots, switched = list(pair.lineage())[-1], [], [], False
        for side, (step, call) in enumerate(zip(self.steps, pair.calls, strict=True)):
            mode = step.module(call.path).settings["training"]
            if first := self._first_modes[side]:
                root = (self.batch(top, side) or main_batches(step)[0]).train_mode
                if first.get(call.path, root) != root:
                    mode, switched = root, True
            else:  # a live reference has its mode only among the settings
                root = step.module("").settings.get("training", step.micro_batches[0].train_mode)
            modes.append(mode)
            roots.append(root)
        return roots if switched and roots[0] == roots[1] else modes

    def finding(self, kind: Kind, message: str, phase: Any, pair: Pair | None = None, **more: Any) -> Finding:
        """A finding in this step, at a pair's site if one is given."""
        evidence, site, source = more.pop("evidence", {}), None, None
        if pair is not None and pair.parent is not None:
            site, source = pair.site, self.steps[1].module(pair.candidate.path).source
            evidence = evidence | {"reference_site": pair.reference.site}
        if pair is not None and len(self.tops) > 1:
            evidence = evidence | {"micro_batch": self.tops.index(list(pair.lineage())[-1])}
        return Finding(
            kind=kind,
            message=message,
            site=site,
            phase=phase,
            step=self.number,
            source=source,
            evidence=evidence,
            **more,
        )

    def by_chance(self, key: Any, chance: float, finding: Finding) -> Finding | None:
        """Accept a step of a function that rounding crossed, until that has happened too often to believe."""
        odds, first = self.history.odds.get(key, (1.0, finding))
        self.history.odds[key] = odds * min(1.0, chance), first
        if odds < 1 and self.history.odds[key][0] < 1e-6:
            return first
        if odds == 1:
            self.builder.note(
                "Rounding put some elements on the other side of a kink or a choice, such as a ReLU or a top-k."
            )
        return None


def main_batches(step: Step) -> list[MicroBatch]:
    """The calls that train: not those under `no_grad`, nor those in eval mode that no backward reached. Else all."""
    done = [batch for batch in step.micro_batches if not batch.failed] or step.micro_batches
    tracked = [batch for batch in done if batch.training]
    reached = [
        batch
        for batch in tracked
        if batch.train_mode or any(port.gradient for call in batch.walk() for port in call.outputs.values())
    ]
    return reached or tracked or done


def rounding(eps: float) -> float:
    """The relative error that one site's own rounding may add."""
    return max(2 * eps, 2e-5 if eps > 1e-10 else 1e-10)


def typical(errors: list[float]) -> float:
    """The median, or 0."""
    return statistics.median(errors) if errors else 0.0
