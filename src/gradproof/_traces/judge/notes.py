"""What a diff says of a step beside its finding. Each note has a topic, so that only the first step's is kept."""

from collections.abc import Iterator

from gradproof._compare import settings
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.roles import Role
from gradproof._report.words import listing

Notes = Iterator[tuple[str, str]]


def of_step(step: StepComparison, passed: bool) -> Notes:
    """All of them. Some matter only where the step has `passed`."""
    yield from ((text, text) for run in step.runs for text in run.notes)
    yield from _environment(step)
    if passed:
        yield from _other_shapes(step)
    for role in Role:
        yield from _on_one_side(step, role)
    if passed:
        yield from _idle_settings(step)
    yield from _what_was_not_seen(step)


def _environment(step: StepComparison) -> Notes:
    ours, theirs = (run.environment for run in step.runs)
    if not (ours and theirs):
        return
    for key in ours | theirs:
        reference, candidate = ours.get(key, "unset"), theirs.get(key, "unset")
        if reference != candidate:
            yield key, f"{key} differs: {reference!s:.60} in the reference, {candidate!s:.60} in the candidate."


def _other_shapes(step: StepComparison) -> Notes:
    sites = [calls.candidate.site for pair in step.alignment.walk() for calls in pair.misshapen]
    in_reference, in_candidate = (_unpaired_sites(step, role) for role in Role)
    if sites := sites + [site for site in in_candidate if site in in_reference]:
        yield "shapes", f"Other shapes, so judged through the code around them: {listing(sites)}."


def _on_one_side(step: StepComparison, role: Role) -> Notes:
    in_other = _unpaired_sites(step, role.other)
    if sites := [site for site in _unpaired_sites(step, role) if site not in in_other]:
        yield f"sites {role}", f"Only in the {role}, so judged through the code around them: {listing(sites)}."
    tracked = {each.weights[role].name for each in step.weights}
    spare = [weight.name for weight in step.runs[role].weights if weight.name not in tracked and not weight.buffer]
    if spare and step.runs[role.other].weights:
        yield f"weights {role}", f"Weights without a counterpart in the {role.other}: {listing(spare)}."
    if step.runs[role].interrupted:
        yield f"interrupted {role}", f"An exception ended the {role}'s step {step.number}."


def _unpaired_sites(step: StepComparison, role: Role) -> list[str]:
    """Without those of other shapes, which have a note of their own."""
    pairs = list(step.alignment.walk())
    misshapen = {calls[role] for pair in pairs for calls in pair.misshapen}
    calls = [call for pair in pairs for call in pair.own[role][1:] if call not in misshapen]
    return list(dict.fromkeys(call.site or "(root)" for call in calls))


def _idle_settings(step: StepComparison) -> Notes:
    if shown := settings.first_of_each(step.alignment, step.alignment.walk(), ignored=["inplace"]):
        yield "settings", f"Settings that differ, with no effect that stands out from rounding: {listing(shown, 2)}."


def _what_was_not_seen(step: StepComparison) -> Notes:
    if all(run.skipped for run in step.runs):
        yield "skipped", f"Both gradient scalers skipped step {step.number}, so its gradients were not compared."
    if any(pair.hides_children for pair in step.alignment.walk()):
        yield (
            "hidden",
            "Under reentrant checkpointing only the weights' gradients are seen. use_reentrant=False shows all.",
        )
    if not step.complete:
        yield "dump", "A dump has no gradients and no weights, so only the forward was compared."
