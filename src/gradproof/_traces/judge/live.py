"""A live reference against a full trace: every site is run again in exact arithmetic, on the inputs that it had."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gradproof._compare import compare, sides, stored
from gradproof._compare.accuracy import Loss
from gradproof._compare.draws import Draws
from gradproof._compare.names import NameMap
from gradproof._numerics import measures
from gradproof._overrides import announce
from gradproof._report import Finding, GradproofError, Kind, ReportBuilder
from gradproof._report.words import amount
from gradproof._run import sites
from gradproof._run.distance import Meter
from gradproof._run.guard import Guard
from gradproof._run.model import DTYPES, MicroBatch, Step
from gradproof._run.subject import Subject
from gradproof._shadow.float64_ops import NoFloat64Error
from gradproof._shadow.options import Options
from gradproof._shadow.recording import wider_options
from gradproof._traces.judge import culprits, mirror, summary, weights
from gradproof._traces.judge.forward import is_sealed
from gradproof._traces.judge.pairing import Pair, Pairing
from gradproof._traces.judge.scene import History, Scene
from gradproof._traces.store.sources import Source


def run(model: nn.Module, source: Source, names: NameMap, builder: ReportBuilder) -> str:
    """Fill in the draft, and return what a pass says. The reference is left as it was."""
    if source.detail != "full":
        raise GradproofError(
            'A live reference needs a trace with detail="full". For a sketch, record the reference too.'
        )
    summary.unfinished(source, builder)
    remarks, history = summary.Remarks(), History(equal=False)
    with Guard(0) as guard, torch.inference_mode(False), sides.no_fast_path():
        guard.keep(model)
        modes = {part: part.training for part in model.modules()}
        for step in map(source.read, source.steps):
            if summary.is_blind(step, builder):
                break
            batches = [batch for batch in step.micro_batches if not batch.failed]
            for index, batch in enumerate(batches):
                for part, own in modes.items():  # a validation pass has another mode than the training around it
                    part.training = own if batch.train_mode == modes[model] else batch.train_mode
                announce(f"running step {step.number} through the reference")
                with torch.set_grad_enabled(bool(_seeds(batch)) and not step.skipped):
                    scene, found = _Trial(model, step, batch, names, history).run()
                if found is not None and len(batches) > 1:
                    found.evidence["micro_batch"] = index
                if found is None and not scene.builder.resolutions:  # it could not be run, so a pass must not claim it
                    builder.absorb(scene.builder)
                    continue
                remarks.take(scene, found, builder)
                if found is not None:
                    return remarks.finish(history, builder)
            step.verify()
    builder.note(
        "A live reference has no optimizer, so updates were not compared. After step 0 it takes the trace's weights."
    )
    return remarks.finish(history, builder)


def _seeds(batch: MicroBatch) -> dict[str, Any]:
    """The gradients that came back to the model from outside."""
    outputs = batch.calls[0].outputs if batch.calls else {}
    return {name: port.gradient for name, port in outputs.items() if port.gradient and not port.mixed}


class _Trial:
    """One micro-batch."""

    def __init__(self, model: nn.Module, step: Step, batch: MicroBatch, names: NameMap, history: History) -> None:
        if not batch.calls or batch.calls[0].site != "" or not batch.batch:
            raise GradproofError(
                "The trace lacks a call of the whole model with its inputs, so the reference cannot be run on it. "
                "That is so with include=, and when only its parts are called. Record the reference too."
            )
        self._model, self._step, self._batch, self._names, self._history = model, step, batch, names, history
        self._like = sides.main_weight(model)
        self._inputs = mirror.arguments(batch, self._like, mirror.main_dtype(step))
        self._device = torch.device("cpu") if self._like is None else self._like.device
        self._random = {name: state.tensor() for name, state in batch.random.items() if state.whole}

    def run(self) -> tuple[Scene, Finding | None]:
        """The first difference, in causal order."""
        with Guard(0, self._random) as guard, torch.no_grad():
            scene = self._scene(sides.recorded(self._subject(guard), Draws(exact=True)), guard)
        if found := weights.judge(scene) if not self._step.number else None:
            return scene, found
        scene.curve.clear()
        if not self._load(scene):
            return scene, None
        options = sides.OPTIONS
        while True:
            try:
                return self._judge(scene, options)
            except NoFloat64Error as error:
                options = wider_options(options, error)

    def _subject(self, guard: Guard) -> Subject:
        subject = Subject(self._model, *self._inputs, guard, 0)
        subject.role, subject.copy_arguments = "The reference", True
        return subject

    def _scene(self, side: sides.Side, guard: Guard) -> Scene:
        guard.reset()
        steps = mirror.as_step(side, self._model, self._step.number), self._step
        scene = Scene(steps, self._history, Meter(), ReportBuilder())
        pairing = Pairing(steps, self._names, scene.meter)
        scene.tops = [pairing.tree(steps[0].micro_batches[0], replace(self._batch, calls=self._batch.calls[:1]))]
        scene.couples, scene.rows = pairing.couples(), summary.rows(scene)
        weights.place(scene)
        return scene

    def _load(self, scene: Scene) -> bool:
        """Give the reference the trace's weights. False if some have no counterpart and have since been trained."""
        tensors, paired = mirror.tensors_of(self._model), {couple.reference for couple in scene.couples}
        for couple in scene.couples:
            if self._step.number or weights.is_cast(scene, couple):
                tensors[couple.reference.name].data.copy_(couple.candidate.value.tensor())
        spare = [weight for weight in scene.steps[0].weights if weight not in paired and not weight.buffer]
        for tensor in [tensors[weight.name].data for weight in spare if tensors[weight.name].is_floating_point()]:
            tensor.copy_(tensor.to(max(tensor.dtype, mirror.main_dtype(self._step), key=measures.eps)))
        if spare and self._step.number:
            scene.builder.note(f"The trace has no counterpart of {spare[0].name}, so only step 0 could be run.")
        return not (spare and self._step.number)

    def _judge(self, first: Scene, options: Options) -> tuple[Scene, Finding | None]:
        root = first.tops[0].children[0]
        if not root.outputs:
            shapes = [[port.value.shape for port in call.outputs.values()] for call in root.calls]
            message = f"The model returns tensors of the shapes {shapes[1]}, and the reference {shapes[0]}."
            return first, first.finding(Kind.DIFFERENT_CODE, message, "forward", root)
        names, cotangents, draws = (
            {port: name for name, port in root.reference.outputs.items()},
            _seeds(self._batch),
            Draws(exact=True),
        )
        chosen = [link for link in root.outputs if link.name in cotangents and torch.is_grad_enabled()]
        with Guard(0, self._random) as guard:
            subject = self._subject(guard)
            if chosen:
                subject.selection = [names[link.reference] for link in chosen]
                scaled = [
                    (measures.wide(cotangents[link.name].tensor()), DTYPES[link.reference.value.dtype])
                    for link in chosen
                ]
                subject.cotangents = [(seed / self._step.scale).to(dtype).to(self._device) for seed, dtype in scaled]
            side = sides.recorded(subject, draws, options)
            scene = self._scene(side, guard)
            pairs = self._usable(scene, scene.tops[0].children[0])
            alone = sum(batch.training for batch in self._step.micro_batches) == 1 and len(self._batch.calls) == 1
            values = mirror.as_stored(scene, pairs, self._model, self._device.type, alone)
            losses = stored.measure(side, values, draws, scene.builder)
        by_site = {pair.reference.site: pair for pair in pairs}
        return scene, self._verdict(scene, by_site, losses)

    def _usable(self, scene: Scene, pair: Pair) -> list[Pair]:
        """The pairs whose tensors mean the same on both sides."""
        inner = [scene.values(link) for each in pair.walk() for link in each.inputs + each.outputs if each is not pair]
        if pair.uneven or is_sealed(scene, pair, max((gap.relative for gap in inner), default=0.0)):
            return [pair]
        return [pair, *(found for child in pair.children for found in self._usable(scene, child))]

    def _verdict(self, scene: Scene, pairs: dict[str, Pair], losses: list[Loss]) -> Finding | None:
        repeatable = self._device.type == self._step.environment.get("device")
        faults = []
        for loss in losses:
            pair = pairs[loss.pair.site]
            row = scene.rows[pair.candidate.site]
            if not loss.backward and loss.error >= row.get("error", 0.0):
                row |= {"error": min(loss.error, 1e30), "honest": min(loss.honest, 1e30)}
            drawn = pair.candidate.draws and not any(child.candidate.draws for child in pair.children)
            if loss.error <= loss.limit:
                scene.builder.compared(min(loss.limit, 1.0))
            elif drawn and not repeatable:
                scene.builder.note(
                    "The trace comes from another kind of device, so sites that draw random numbers were not judged."
                )
            elif pair.uneven and loss.error < 0.5 and (loss.backward or loss.honest > 1e-5):
                scene.builder.note(f"Rounding changes which experts run in {pair.site}, so it was judged only roughly.")
            else:
                faults.append(loss)
        forward = min((loss for loss in faults if not loss.backward), key=lambda loss: loss.key.position, default=None)
        if forward is not None:
            return self._finding(scene, pairs[forward.pair.site], forward)
        if found := self._settings(scene, list(pairs.values())):
            return found
        around = {outer for loss in faults for outer in list(loss.pair.lineage())[1:]}
        first = max(
            (loss for loss in faults if loss.pair not in around),
            key=lambda loss: loss.pair.reference.span.stop,
            default=None,
        )
        if first is not None:
            pair = pairs[first.pair.site]
            return culprits.behind(
                scene, pair, self._finding(scene, pair, first), f"the gradient of {first.name} is off"
            )
        lost = [c for c in scene.couples if c.reference.gradient and not c.candidate.gradient]
        if not (lost and any(weight.gradient for weight in self._step.weights)):
            return None
        message, names = f"{lost[-1].candidate.name} gets no gradient.", tuple(couple.candidate.name for couple in lost)
        found = scene.finding(Kind.DIFFERENT_GRADIENT, message, "backward", scene.homes[lost[-1]][0], names=names)
        return culprits.frozen(scene) or culprits.cut(scene, scene.tops[0]) or found

    def _finding(self, scene: Scene, pair: Pair, loss: Loss) -> Finding:
        what = loss.what
        message = (
            f"On the same inputs and weights, {what} is off by {amount(loss.error)}, "
            f"{loss.error / loss.honest:,.0f} times what rounding costs the reference."
        )
        message += "".join(f" The candidate has {words}." for words in scene.settings(pair)[:3])
        buffers = [
            c for c in scene.couples if pair in scene.homes[c] and c.candidate.buffer and not weights.is_cast(scene, c)
        ]
        if not loss.backward and not self._step.number and (found := weights.finding(scene, buffers, "")):
            return found
        kind, phase = (Kind.DIFFERENT_GRADIENT, "backward") if loss.backward else (Kind.DIFFERENT_CODE, "forward")
        evidence = {"tensor": what, "error": loss.error, "honest": loss.honest, **loss.evidence}
        return scene.finding(kind, message, phase, pair, evidence=evidence)

    def _settings(self, scene: Scene, pairs: list[Pair]) -> Finding | None:
        """A setting such as `eps` may matter less than rounding. The reference with that setting shows if it does."""
        changes: dict[str, dict[str, Any]] = {}
        for pair in pairs:
            ours, theirs = (step.module(call.path) for step, call in zip(scene.steps, pair.calls, strict=True))
            keys = [
                key for key in sites.differing(ours.settings, theirs.settings) if key not in ("inplace", "training")
            ]
            if ours.type == theirs.type and keys:
                changes[pair.reference.path] = {key: theirs.settings[key] for key in keys}
        if not changes or self._history.settings_tried:
            return None
        self._history.settings_tried = True
        try:
            twin = sites.with_settings(self._model, changes)
            report = compare(self._model, twin, *self._inputs, backward=False)
        except (GradproofError, TypeError, RuntimeError):
            return None  # the reference's code does not run with those settings
        found = next((each for each in report.findings if each.site in {pair.reference.site for pair in pairs}), None)
        if found is None:
            return None
        pair = next(pair for pair in pairs if pair.reference.site == found.site)
        evidence = {key: value for key, value in found.evidence.items() if key != "sites"}
        return scene.finding(Kind(found.kind), found.message, "forward", pair, evidence=evidence)
