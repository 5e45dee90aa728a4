"""What a diff says beside its finding: the table of sites, the curve of drift, and the notes."""

from dataclasses import replace
from typing import Any

from gradproof._compare.pairs import ROLES
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.words import amount, listing
from gradproof._run.model import Call, Step
from gradproof._traces.judge.scene import History, Scene, main_batches, typical
from gradproof._traces.store.ranks import Ranked
from gradproof._traces.store.sources import Source


def common_steps(sources: tuple[Source, Source], builder: ReportBuilder) -> list[int]:
    """The steps that both runs have."""
    common = sorted(set(sources[0].steps) & set(sources[1].steps))
    for role, source in zip(ROLES, sources, strict=True):
        unfinished(source, builder)
        begun = {number for other in sources if isinstance(other, Ranked) for number in other.unfinished}
        if alone := sorted(set(source.steps) - set(common) - begun):
            builder.note(f"Only the {role} has {steps_text(alone)}.")
    if not common:
        builder.doubt("The runs have no recorded step in common. Record the same steps of both.")
    return common


def unfinished(source: Source, builder: ReportBuilder) -> None:
    """A step that only some ranks finished leaves the verdict open."""
    for text in source.doubts() if isinstance(source, Ranked) else ():
        builder.doubt(text)


def is_blind(step: Step, builder: ReportBuilder) -> bool:
    """Whether the recorder missed a part of the step. That leaves the verdict open: a gap is no evidence."""
    for reason in step.blind_spots:
        builder.doubt(f"The trace is incomplete, because {reason}. Record it with a newer gradproof or another torch.")
    return bool(step.blind_spots)


def steps_text(numbers: list[int]) -> str:
    """Such as "steps 0 to 19"."""
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"steps {numbers[0]} to {numbers[-1]}"
    return f"step{'s' * (len(numbers) > 1)} {listing([str(number) for number in numbers], 6)}"


def table(step: Step, calls: list[Call], depth: int = 0) -> list[dict[str, Any]]:
    """A row for each of some calls and all within them."""
    return [
        row
        for call in calls
        for row in [
            {"site": call.site, "type": step.module(call.path).type, "depth": depth},
            *table(step, call.children, depth + 1),
        ]
    ]


def rows(scene: Scene) -> dict[str, dict[str, Any]]:
    """The candidate's call sites."""
    matched = {pair.candidate.site for top in scene.tops for pair in top.walk() if pair.parent is not None}
    found = [row for top in scene.tops for row in table(scene.steps[1], top.candidate.children)]
    return {row["site"]: row | {"status": "same" if row["site"] in matched else "unmatched"} for row in found}


class Remarks:
    """Gathers the steps' notes, so that each is made once."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._blind: list[int] = []
        self._usual: list[float] = []
        self._topics: dict[str, str] = {}
        self._phases: set[str] = set()

    def take(self, scene: Scene, found: Finding | None, builder: ReportBuilder) -> None:
        """A step has been judged."""
        self._steps += [scene.number] * (scene.number not in self._steps[-1:])
        self._phases |= scene.curve.keys()
        limits = sorted(scene.builder.resolutions)
        self._usual.append(typical(limits))
        self._blind += [scene.number] * (typical(limits) >= 1)
        scene.builder.resolutions = (
            limits[-1:] if limits and limits[-1] > max(builder.resolutions, default=-1.0) else []
        )
        builder.absorb(scene.builder)
        builder.sites = list(scene.rows.values()) or builder.sites
        if scene.curve:
            builder.drift.append({"step": scene.number, **scene.curve})
        if found is not None:
            builder.findings.append(_placed(scene, found))
            if found.site in scene.rows:
                scene.rows[found.site]["status"] = "differs"
        for topic, text in _notes(scene, found).items():
            self._topics.setdefault(topic, text)

    def finish(self, history: History, builder: ReportBuilder) -> str:
        """Add the notes, and return what a pass says."""
        if history.equal and not builder.findings:
            builder.resolutions = [0.0] * bool(builder.resolutions)
        elif len(builder.drift) > 1:
            key = "weights" if "weights" in self._phases else "output"
            points = [
                point
                for point in builder.drift
                if key in point and not (builder.findings and point is builder.drift[-1])
            ]
            shown = points[:-1][:: max(1, -(-(len(points) - 1) // 5))] + points[-1:]
            if any(point[key] for point in shown):
                curve = ", ".join(f"{amount(p[key]) if p[key] else 0} at step {p['step']}" for p in shown)
                builder.note(f"The runs drift apart from rounding alone. The {key.rstrip('s')}s differ by {curve}.")
        coarsest, usual = max(builder.resolutions, default=0.0), typical(self._usual)
        if not builder.findings and (coarsest > 10 * usual > 0 or coarsest > 0.3):
            builder.note(
                f"A fault of up to {amount(usual)} could hide in a typical site, and {amount(coarsest)} in the worst."
            )
        if self._blind:
            builder.note(
                f"In {steps_text(self._blind)} the drift is so large that it would hide a fault in most sites."
            )
        for text in self._topics.values():
            builder.note(text)
        how = "have the same bits" if history.equal else "differ by rounding alone"
        return f"The runs {how} in {steps_text(self._steps)}" if self._steps else ""


def _placed(scene: Scene, found: Finding) -> Finding:
    """Count micro-batches as the training loop does, without the validation passes between them."""
    step, evidence = scene.steps[1], dict(found.evidence)
    main = main_batches(step)
    if len(main) == len(step.micro_batches) or not scene.tops:
        return found
    index = evidence.pop("micro_batch", None)
    if len(scene.tops) == 1 and found.phase != "update":
        index = 0
    batch = None if index is None else scene.batch(scene.tops[index], 1)
    message = found.message
    if batch is not None and batch in main:
        evidence |= {"micro_batch": main.index(batch)} if len(main) > 1 else {}
        evidence["call"] = step.micro_batches.index(batch)
    elif batch is not None and found.phase != "backward" and found.kind != Kind.DIFFERENT_WEIGHTS:
        message += " This is in a call without gradients, such as a validation pass."
        evidence["call"] = step.micro_batches.index(batch)
    return replace(found, message=message, evidence=evidence)


def _notes(scene: Scene, found: Finding | None) -> dict[str, str]:
    ours, theirs = scene.steps
    notes = {text: text for step in scene.steps for text in step.notes}
    for key in {**ours.environment, **theirs.environment} if ours.environment and theirs.environment else ():
        values = [step.environment.get(key, "unset") for step in scene.steps]
        if values[0] != values[1]:
            notes[key] = f"{key} differs: {values[0]!s:.60} in the reference, {values[1]!s:.60} in the candidate."
    pairs = [pair for top in scene.tops for pair in top.walk()]
    misshapen = [call for pair in pairs for both in pair.misshapen for call in both]
    if misshapen and found is None:
        notes["shapes"] = (
            f"Other shapes, so judged through the code around them: {listing([call.site for call in misshapen[1::2]])}."
        )
    if scene.tops and not any(top.children for top in scene.tops) and all(top.candidate.children for top in scene.tops):
        notes["names"] = "No call site has a counterpart. Map the reference's names to the candidate's with names=."
    for side, role in enumerate(ROLES):
        alone = list(
            dict.fromkeys(
                call.site or "(root)" for pair in pairs for call in pair.own[side][1:] if call not in misshapen
            )
        )
        if alone:
            notes[f"sites {role}"] = f"Only in the {role}, so judged through the code around them: {listing(alone)}."
        paired = {couple[side] for couple in scene.couples}
        spare = [weight.name for weight in scene.steps[side].weights if weight not in paired and not weight.buffer]
        if spare and scene.steps[1 - side].weights:
            notes[f"weights {role}"] = f"Weights without a counterpart in the {ROLES[1 - side]}: {listing(spare)}."
        if scene.steps[side].interrupted:
            notes[f"interrupted {role}"] = f"An exception ended the {role}'s step {scene.number}."
    changes = {
        words: pair.site
        for pair in reversed(pairs)
        for words in scene.settings(pair)
        if not words.startswith("inplace")
    }
    if changes and found is None:
        shown = [f"{site or 'the root'} has {words}" for words, site in reversed(changes.items())]
        notes["settings"] = f"Settings that differ, with no effect that stands out from rounding: {listing(shown, 2)}."
    if ours.skipped and theirs.skipped:
        notes["skipped"] = f"Both gradient scalers skipped step {scene.number}, so its gradients were not compared."
    if any(call.mode == "hidden" for pair in pairs for call in pair.calls):
        notes["hidden"] = (
            "Under reentrant checkpointing only the weights' gradients are seen. use_reentrant=False shows all."
        )
    if not (ours.complete and theirs.complete):
        notes["dump"] = "A dump has no gradients and no weights, so only the forward was compared."
    return notes
