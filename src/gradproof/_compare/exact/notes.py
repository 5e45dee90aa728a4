"""What a comparison says beside its findings."""

from collections.abc import Iterable, Iterator, Mapping

import torch

from gradproof._compare import settings
from gradproof._compare.alignment import CallPair
from gradproof._compare.exact.shadows import Shadows, ShadowValues
from gradproof._compare.roles import Role, for_both
from gradproof._compare.site_table import Row
from gradproof._numerics import measures
from gradproof._numerics.masks import relative_error
from gradproof._report.words import amount, counted, listing
from gradproof._shadow.calls import mark_of

_MOST_RANKED = 5


def site_names(pairs: Iterable[CallPair]) -> list[str]:
    """As a note lists them."""
    return [pair.site or "(root)" for pair in pairs]


def of_shortcut(differing: list[CallPair]) -> Iterator[str]:
    """Which sites ran in the shadow, if only some did."""
    within = set(differing)
    if outermost := site_names(pair for pair in differing if pair.parent not in within):
        yield f"Only these sites run other operators, so only they were compared in float64: {listing(outermost)}."


def of_cast_output(shadows: Shadows, expected: ShadowValues) -> Iterator[str]:
    """For a cast model, how far its real output is from the exact one."""
    output = next((tensor for tensor in shadows.root.outputs if tensor.candidate.value.is_float), None)
    if _is_cast(shadows) and output is not None:
        error = relative_error(output.candidate.value.tensor(), expected[mark_of(output.reference)])
        dtype = measures.dtype_name(shadows.models.candidate.precision)
        yield f"In {dtype} the candidate's {output.name} differs by {amount(error)} from the float64 result."


def of_precision(shadows: Shadows, rows: Mapping[str, Row]) -> Iterator[str]:
    """For a cast model, the sites that would gain most from a wider dtype."""
    measured = [row for row in rows.values() if row.get("error") and row["status"] == "same"]
    if _is_cast(shadows) and measured:
        ranked = sorted(measured, key=lambda row: -row["error"])[:_MOST_RANKED]
        worst = ", ".join(f"{row['site'] or '(root)'} {amount(row['error'])}" for row in ranked)
        yield f"The sites that lose most precision, each on its own inputs: {worst}."


def of_matching(shadows: Shadows, rerouted: set[CallPair]) -> Iterator[str]:
    """The sites that no name led to, and those that have no counterpart. Within a rerouted site that is expected."""
    guessed = [pair for pair in shadows.root.walk() if not pair.by_name]
    if guessed:
        example = f"{guessed[0].reference.site} to {guessed[0].site}"
        yield f"Matched {counted(len(guessed), 'call site')} by weights and structure, such as {example}."
    alone = for_both(lambda role: _unpaired(shadows, rerouted, role))
    for role in Role:
        if only := [site for site in alone[role] if site not in alone[role.other]]:
            yield f"Only in the {role}, so judged through their parents: {listing(only)}."
    if both := [site for site in alone.candidate if site in alone.reference]:
        yield f"In both models but with no tensors to pair, so judged through their parents: {listing(both)}."


def _unpaired(shadows: Shadows, rerouted: set[CallPair], role: Role) -> list[str]:
    placed = {pair.calls[role] for pair in shadows.root.walk()}
    placed |= {call for pair in rerouted for call in pair.calls[role].walk()}
    return [call.site for call in shadows.root.calls[role].walk() if call not in placed]


def of_idle_differences(pairs: list[CallPair]) -> Iterator[str]:
    """The sites that differ without effect."""
    if names := site_names(dict.fromkeys(pairs)):
        yield f"These sites differ in ways that change no result, as at padded positions: {listing(names)}."


def of_idle_settings(shadows: Shadows, faulty: set[CallPair]) -> Iterator[str]:
    """Settings that differ in layers that agree, each at its first site."""
    layers = [pair for pair in shadows.root.walk() if pair not in faulty and not pair.children]
    if shown := settings.first_of_each(shadows.alignment, layers, ignored=settings.IDLE):
        yield f"Settings that differ but change nothing in this run: {listing(shown, 2)}."


def of_what_was_left_out(shadows: Shadows) -> Iterator[str]:
    """Gradients that only one model has, and hooks that were not run."""
    if torch.is_grad_enabled():
        yield from shadows.models.candidate.subject.notes_of_idle_hooks()
    parameters = [each for each in shadows.weights.pairs if not each.candidate.buffer]
    if frozen := [each.pair.name for each in parameters if each.candidate.trainable != each.reference.trainable]:
        yield f"Frozen in only one of the models, so their gradients were not compared: {listing(frozen)}."


def _is_cast(shadows: Shadows) -> bool:
    return measures.is_coarser(shadows.models.candidate.precision, shadows.models.reference.precision)
