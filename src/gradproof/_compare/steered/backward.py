"""Compares the gradients of two models whose forwards agree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._compare.discrepancy import Cause, Discrepancy, TensorName
from gradproof._compare.roles import Both
from gradproof._compare.steered import findings, weights
from gradproof._compare.steered.forward import Searched
from gradproof._compare.steered.outputs import OutputPair
from gradproof._compare.steered.sides import Match, Sides
from gradproof._compare.steered.state import State
from gradproof._numerics import masks, measures, patterns
from gradproof._numerics.layouts import Layout
from gradproof._numerics.tolerances import CANCELLED_SHARE
from gradproof._numerics.tolerances import shipped as rules
from gradproof._numerics.tolerances.comparison import kinked_gradient_limit
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.coverage import Item, Part
from gradproof._report.words import listing
from gradproof._run import tree, user_code
from gradproof._run.graph import Does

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
    """A weight of the reference, and the candidate's tensors that make it up."""

    name: str
    parts: list[Match]


def compare(searched: Searched, cotangents: dict[str, Tensor], builder: ReportBuilder) -> Finding | None:
    """Tick off the gradients that agree, and name the last site at which they stop doing so."""
    sides, state = searched.sides, searched.state
    leaves = list(_leaves(sides, state))
    gradients = _gradients(searched, leaves, cotangents)
    coarsest = max(*searched.errors.values(), *(source.backward_eps for source in sides.sources))
    limit = max(rules.GRADIENT_IN_FLOAT32, kinked_gradient_limit(coarsest))
    floor = CANCELLED_SHARE * max((measures.rms(each.reference) for each in gradients.values()), default=0.0)
    wrong = {name for name, (ours, theirs) in gradients.items() if masks.relative_error(theirs, ours, floor) > limit}
    ends = {leaf.name: Item(Part.WEIGHT, leaf.name, "backward") for leaf in leaves}
    ends |= {name: Item(Part.ARGUMENT, name.removeprefix(":"), "backward") for name in sides.reference.inputs}
    for name in filter(gradients.__contains__, ends):
        if name in wrong:
            builder.coverage.expect([ends[name]])
        elif measures.any_nonzero(gradients[name].reference):
            builder.coverage.verify([ends[name]], limit)
        else:
            builder.coverage.skip([ends[name]], "Its gradient is zero.")
    _note_unpaired(sides, leaves, builder)
    # A point's gradient may differ because the port shares a value that the reference copies. An end's may not.
    return None if wrong.isdisjoint(ends) else _finding(sides, state, gradients, wrong)


def cotangents_for(
    sides: Sides, pairs: list[OutputPair], loss: Callable[[Any], Any] | None, seed: int
) -> dict[str, Tensor]:
    """By point, what the backward starts from: the loss's gradient at the reference's outputs, or random values."""
    floats = [pair for pair in pairs if sides.reference.values[pair.point].is_floating_point()]
    if loss is None:
        generator = torch.Generator().manual_seed(seed)
        return {
            pair.point: measures.incoming_gradient(sides.reference.values[pair.point], generator) for pair in floats
        }
    result = tree.snapshot(
        sides.sources.reference.result(sides.inputs),
        lambda each: each.detach().requires_grad_(each.is_floating_point()),
    )
    outputs = dict(tree.tensors(result, "output"))
    with torch.enable_grad():
        value = user_code.forward(loss, (result,), {}, "loss=")
        found = user_code.backward([value], [torch.ones_like(value)], [outputs[pair.reference] for pair in floats])
    dtype = torch.float64 if sides.exact else None
    return {pair.point: each.to(dtype=dtype) for pair, each in zip(floats, found, strict=True) if each is not None}


def _leaves(sides: Sides, state: State) -> Iterator[_Leaf]:
    """Weights are looked for only where they are read, since fresh norms all have the same values."""
    seen = set()
    for judgement in state.judgements.values():
        theirs = weights.floats(sides.candidate, judgement.segments.candidate)
        for name, weight in weights.floats(sides.reference, judgement.segments.reference).items():
            if name not in seen and sides.reference.stored[name].requires_grad and (parts := _parts(weight, theirs)):
                seen.add(name)
                yield _Leaf(name, parts)


def _parts(weight: Tensor, stored: dict[str, Tensor]) -> list[Match]:
    """Nothing, unless each part has one counterpart and only one: zeros look alike."""
    for count in (each for each in _SPLITS if weight.ndim and len(weight) % each == 0):
        parts = [weights.equal(part, stored) for part in weight.chunk(count)]
        found = [part for part in parts if part is not None]
        others = {name: each for name, each in stored.items() if all(name != part.value for part in found)}
        if len({part.value for part in found}) == count and weights.equal(weight.chunk(count)[0], others) is None:
            return found
    return []


def _gradients(searched: Searched, leaves: list[_Leaf], cotangents: dict[str, Tensor]) -> dict[str, Both[Tensor]]:
    """Those of the weights and the points, by the reference's names and in its layouts."""
    sides, pairs = searched.sides, searched.pairs
    points = {point: match for point, match in searched.state.matches.items() if not sides.only_moves(point)}
    parts = {leaf.name: leaf.parts for leaf in leaves} | {point: [match] for point, match in points.items()}
    ours = sides.sources.reference.gradients(sides.inputs, cotangents, parts, sides.exact)
    starts: dict[str, Tensor] = {}
    for pair in (pair for pair in pairs if pair.point in cotangents):
        shape = tuple(sides.candidate.tensor(pair.match.value).shape)
        starts[pair.match.value] = starts.get(pair.match.value, 0) + pair.match.layout.undo(
            cotangents[pair.point], shape
        )
    wanted = {part.value for each in parts.values() for part in each}
    theirs = sides.sources.candidate.gradients(sides.inputs, starts, wanted, sides.exact)

    def joined(matches: list[Match]) -> Tensor:
        pieces = [_piece(theirs.get(each.value), each.layout) for each in matches]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    return {name: Both(each, joined(parts[name]).to(each.device)) for name, each in ours.items()}


def _piece(gradient: Tensor | None, layout: Layout) -> Tensor:
    return torch.zeros(layout.shape, dtype=torch.float64) if gradient is None else layout.apply(gradient)


def _note_unpaired(sides: Sides, leaves: list[_Leaf], builder: ReportBuilder) -> None:
    read = sides.reference.consumers
    trained = [name for name, each in sides.reference.stored.items() if each.requires_grad and name in read]
    if unpaired := [name for name in trained if all(name != leaf.name for leaf in leaves)]:
        reason = "It has no single counterpart, as when it is folded or fused."
        builder.coverage.skip([Item(Part.WEIGHT, name, "backward") for name in unpaired], reason)
        builder.note(f"These have no single counterpart, so their gradients were not compared: {listing(unpaired)}.")


def _finding(sides: Sides, state: State, gradients: dict[str, Both[Tensor]], wrong: set[str]) -> Finding:
    point, sent = _culprit(sides, state, wrong)
    expected, got = gradients[sent[0]]
    names = tuple(each for each in sent if each in sides.reference.stored)
    tensor = TensorName(sent[0] if sent[0] in names else "its input", gradient=True)
    cause = OtherGradient(sides.sources.candidate.noun, tensor, patterns.find(got, expected, ()))
    evidence = {"tensor": tensor.label, "error": masks.relative_error(got, expected)}
    finding = Discrepancy(cause, "backward", names=names, evidence=evidence | measures.worst_element(got, expected))
    site, nodes = sides.site(point), state.judgements[point].segments.candidate.nodes
    return findings.placed(sides, finding.finding(), site, nodes, [site])


def _culprit(sides: Sides, state: State, wrong: set[str]) -> tuple[str, list[str]]:
    """The last point whose code sends back wrong gradients from a right one, and what those are the gradients of.

    A value with several readers, such as the residual stream, may have got its wrong gradient from any of them. So a
    reader is blamed for it only if no other reader has a wrong gradient to hand on.
    """
    reads = {}
    computed = {each for each in state.matches if not sides.only_moves(each)}
    for point in filter(lambda point: not sides.only_moves(point), state.judgements):
        segment = sides.reference.segment(point, computed)
        reads[point] = [name for name in [*segment.starts, *segment.stored] if name in wrong]
    inherited = {name for point in wrong & reads.keys() for name in reads[point]}
    own = {point: [name for name in sent if name not in inherited] for point, sent in reads.items()}
    last_first = list(own)[::-1]
    for point in sorted(last_first, key=lambda point: _only_adds(sides, point)):
        if own[point]:
            return point, own[point]
    return next(
        ((point, sent) for point, sent in reversed(reads.items()) if sent), (list(state.judgements)[-1], sorted(wrong))
    )


def _only_adds(sides: Sides, point: str) -> bool:
    """A residual connection is the least likely among the readers of a value."""
    node = sides.node(point)
    return sum(name in sides.reference.live for name in node.inputs) > 1 and node.does is Does.NOTHING
