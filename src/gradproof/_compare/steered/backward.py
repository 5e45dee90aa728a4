"""Compares the gradients of two models whose forwards agree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._compare.discrepancy import Cause, Discrepancy, TensorName
from gradproof._compare.roles import Both
from gradproof._compare.steered import findings, weights
from gradproof._compare.steered.outputs import OutputPair
from gradproof._compare.steered.search import State
from gradproof._compare.steered.sides import Match, Sides
from gradproof._numerics import masks, measures, patterns
from gradproof._numerics.layouts import Layout
from gradproof._numerics.tolerances import CANCELLED_SHARE
from gradproof._numerics.tolerances import shipped as rules
from gradproof._numerics.tolerances.comparison import kinked_gradient_limit
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.coverage import Item, Part
from gradproof._report.words import listing
from gradproof._run import tree, user_code

_SPLITS = (1, 3, 2, 4)
"""Into how many equal parts a port may split a packed weight, such as that of q, k and v or of an LSTM's gates."""


@dataclass(frozen=True)
class OtherGradient(Cause):
    """The general cause."""

    kind = Kind.DIFFERENT_GRADIENT
    noun: str
    tensor: TensorName
    pattern: patterns.Pattern

    def describe(self) -> str:
        return (
            f"The forward and the incoming gradient agree, but in {self.noun} {self.tensor} "
            f"{self.pattern.describe()}. Look for a stop_gradient, a custom_vjp or a custom_jvp."
        )


class _Leaf(NamedTuple):
    """A weight of the reference, the point that first reads it, and the candidate's tensors that make it up."""

    name: str
    reader: str
    parts: list[Match]


def compare(
    sides: Sides, state: State, pairs: list[OutputPair], cotangents: dict[str, Tensor], forward_error: float, builder: ReportBuilder
) -> list[Finding]:
    """Tick off the gradients that agree, and name the last site at which they stop doing so."""
    leaves = list(_leaves(sides, state))
    points = {point: match for point, match in state.matches.items() if not sides.only_moves(point)}
    gradients = _gradients(sides, leaves, points, pairs, cotangents)
    limit = max(rules.GRADIENT_IN_FLOAT32, kinked_gradient_limit(max(forward_error, *(each.backward_eps for each in sides.sources))))
    floor = CANCELLED_SHARE * max((measures.rms(each.reference) for each in gradients.values()), default=0.0)
    wrong = {name for name, each in gradients.items() if masks.relative_error(each.candidate, each.reference, floor) > limit}
    ends = [leaf.name for leaf in leaves if leaf.name in gradients] + [each for each in sides.reference.inputs if each in gradients]
    for name in ends:
        item = Item(Part.WEIGHT, name, "backward") if name in sides.reference.stored else Item(Part.ARGUMENT, name.lstrip(":"), "backward")
        if not measures.any_nonzero(gradients[name].reference) and name not in wrong:
            builder.coverage.skip([item], "Its gradient is zero.")
        elif name in wrong:
            builder.coverage.expect([item])
        else:
            builder.coverage.verify([item], limit)
    _note_unpaired(sides, leaves, builder)
    # A point's gradient may differ because the port shares a value that the reference copies. An end's may not.
    if wrong.isdisjoint(ends):
        return []
    return [_finding(sides, state, leaves, gradients, wrong)]


def cotangents_for(sides: Sides, pairs: list[OutputPair], loss: Callable[[Any], Any] | None, seed: int) -> dict[str, Tensor]:
    """By point, what the backward starts from: the gradient of the loss at the reference's outputs, or random values."""
    floats = [pair for pair in pairs if sides.reference.values[pair.point].is_floating_point()]
    if loss is None:
        generator = torch.Generator().manual_seed(seed)
        return {pair.point: measures.incoming_gradient(sides.reference.values[pair.point], generator) for pair in floats}
    result = tree.snapshot(sides.sources.reference.result(sides.inputs), lambda each: each.detach().requires_grad_(each.is_floating_point()))
    outputs = dict(tree.tensors(result, "output"))
    with torch.enable_grad():
        value = user_code.forward(loss, (result,), {}, "loss=")
        found = user_code.backward([value], [torch.ones_like(value)], [outputs[pair.reference] for pair in floats])
    dtype = torch.float64 if sides.exact else None
    return {pair.point: each.to(dtype=dtype) for pair, each in zip(floats, found, strict=True) if each is not None}


def _leaves(sides: Sides, state: State) -> Iterator[_Leaf]:
    """Weights are looked for only where they are read, since fresh norms all have the same values."""
    seen = set()
    for point, judgement in state.judgements.items():
        theirs = weights.floats(sides.candidate, judgement.segments.candidate)
        for name, weight in weights.floats(sides.reference, judgement.segments.reference).items():
            if name not in seen and sides.reference.stored[name].requires_grad and (parts := _parts(weight, theirs)):
                seen.add(name)
                yield _Leaf(name, point, parts)


def _parts(weight: Tensor, stored: dict[str, Tensor]) -> list[Match]:
    """Nothing, unless each part has one counterpart and only one: zeros look alike."""
    for count in (each for each in _SPLITS if weight.ndim and len(weight) % each == 0):
        parts = [weights.equal(part, stored) for part in weight.chunk(count)]
        found = [part for part in parts if part is not None]
        others = {name: each for name, each in stored.items() if all(name != part.value for part in found)}
        if len({part.value for part in found}) == count and weights.equal(weight.chunk(count)[0], others) is None:
            return found
    return []


def _gradients(
    sides: Sides, leaves: list[_Leaf], points: dict[str, Match], pairs: list[OutputPair], cotangents: dict[str, Tensor]
) -> dict[str, Both[Tensor]]:
    """By the reference's names, each in the reference's layout."""
    parts = {leaf.name: leaf.parts for leaf in leaves} | {point: [match] for point, match in points.items()}
    ours = sides.sources.reference.gradients(sides.inputs, cotangents, parts, sides.exact)
    starts: dict[str, Tensor] = {}
    for pair in (pair for pair in pairs if pair.point in cotangents):
        shape = tuple(sides.candidate.tensor(pair.match.value).shape)
        starts[pair.match.value] = starts.get(pair.match.value, 0) + pair.match.layout.undo(cotangents[pair.point], shape)
    wanted = {part.value for each in parts.values() for part in each}
    theirs = sides.sources.candidate.gradients(sides.inputs, starts, wanted, sides.exact)

    def joined(matches: list[Match]) -> Tensor:
        pieces = [_piece(theirs.get(each.value), each.layout) for each in matches]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    return {name: Both(each, joined(parts[name]).to(each.device)) for name, each in ours.items()}


def _piece(gradient: Tensor | None, layout: Layout) -> Tensor:
    return torch.zeros(layout.shape, dtype=torch.float64) if gradient is None else layout.apply(gradient)


def _note_unpaired(sides: Sides, leaves: list[_Leaf], builder: ReportBuilder) -> None:
    read = {name for node in sides.reference.nodes for name in node.inputs}
    trained = [name for name, each in sides.reference.stored.items() if each.requires_grad and name in read]
    if unpaired := [name for name in trained if all(name != leaf.name for leaf in leaves)]:
        reason = "It has no single counterpart, as when it is folded or fused."
        builder.coverage.skip([Item(Part.WEIGHT, name, "backward") for name in unpaired], reason)
        builder.note(f"These have no single counterpart, so their gradients were not compared: {listing(unpaired)}.")


def _finding(sides: Sides, state: State, leaves: list[_Leaf], gradients: dict[str, Both[Tensor]], wrong: set[str]) -> Finding:
    """The last point whose own gradient is right, and whose code sends a wrong one back."""
    for point, judgement in reversed(list(state.judgements.items())):
        ours = judgement.segments.reference
        sent = [name for name in [*ours.starts, *ours.stored] if name in wrong]
        if sent and point not in wrong and _is_culprit(sides, state, point, sent, wrong):
            break
    else:
        point, sent = next((leaf.reader, [leaf.name]) for leaf in leaves[::-1] if leaf.name in wrong) if leaves else (point, sorted(wrong))
    name = sent[0]
    expected, got = gradients[name]
    tensor = TensorName(name if name in sides.reference.stored else "its input", gradient=True)
    cause = OtherGradient(sides.sources.candidate.noun, tensor, patterns.find(got, expected, ()))
    evidence = {"tensor": tensor.label, "error": masks.relative_error(got, expected)} | measures.worst_element(got, expected)
    names = tuple(each for each in sent if each in sides.reference.stored)
    finding = Discrepancy(cause, "backward", names=names, evidence=evidence).finding()
    site = sides.site(point)
    return findings.placed(sides, finding, site, state.judgements[point].segments.candidate.nodes, [site])


def _is_culprit(sides: Sides, state: State, point: str, sent: list[str], wrong: set[str]) -> bool:
    """A value that several sites read, such as the residual stream, may have got its wrong gradient from another."""
    return any(
        not any(other in wrong for other, each in state.judgements.items() if other != point and name in _read_by(each.segments.reference))
        for name in sent
    )


def _read_by(segment: Any) -> list[str]:
    return [*segment.starts, *segment.stored]
