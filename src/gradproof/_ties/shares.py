"""Each use's share of a tied weight's gradient.

A use is a call site that holds or reads the weight. Its *share* is the part of its gradient that lies along the whole
gradient, `dot(part, whole) / dot(whole, whole)`. So the shares add up to 1, and one may be negative.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._numerics.tolerances import ties as tolerances
from gradproof._report import Finding, Item, Kind, Part, ReportBuilder
from gradproof._report.words import amount, listing
from gradproof._run.guard import Guard
from gradproof._run.subject import Subject
from gradproof._shadow.options import Options
from gradproof._shadow.recording import Leaf, Recording, record
from gradproof._ties.registry import Slot, WeightRegistry, distinct_tensors, names_of

_MOST_USES_SHOWN = 8
_SMALLEST_RESIDUAL_SHOWN = 1e-16


@dataclass(frozen=True)
class GradientShares:
    """How one weight's gradient divides among its uses.

    Attributes:
        by_site: Each use's share, in call order.
        silent_sites: Those that hold the weight and send it no gradient at all.
        residual: The relative error with which the uses' gradients add up to the weight's own.
        residual_limit: How much of that rounding explains.
    """

    by_site: dict[str, float]
    silent_sites: list[str]
    residual: float
    residual_limit: float


def measure(
    registry: WeightRegistry,
    inputs: tuple[tuple[Any, ...], dict[str, Any]],
    loss: Callable[[Any], Any] | None,
    seed: int,
    builder: ReportBuilder,
) -> dict[str, GradientShares]:
    """Run one forward and backward. Returns the shares by the name of each tie's owner, where it has any."""
    recording = _record(registry, inputs, loss, seed)
    measured = {}
    cuts: list[Finding] = []
    for group in registry.tied_groups:
        owner = group[0]
        if len(distinct_tensors(group)) > 1 or not owner.tensor.requires_grad:
            continue  # a half tie has no one gradient, and a frozen weight has none
        found = _usable_gradient(recording, owner.tensor)
        if found is None:
            builder.note(f"These inputs give {owner.name} no gradient to share out, or none that is finite.")
            builder.coverage.skip([_item(owner.name)], "These inputs give it no finite gradient to share out.")
            continue
        leaf, whole = found
        shares = _shares(_gradient_by_site(recording, leaf, group), whole, measures.eps(recording.lowest_dtype))
        measured[owner.name] = shares
        _tell(shares, owner.name, builder)
        if cut := _cut_use(recording, leaf, group, shares.silent_sites):
            cuts.append(cut)
    builder.findings += _one_for_each_line(cuts)
    return measured


def _record(
    registry: WeightRegistry,
    inputs: tuple[tuple[Any, ...], dict[str, Any]],
    loss: Callable[[Any], Any] | None,
    seed: int,
) -> Recording:
    args, kwargs = inputs
    with Guard(seed) as guard, torch.inference_mode(False), torch.enable_grad():
        subject = Subject(registry.model, args, kwargs, guard, seed, loss=loss)
        subject.role = "The model"
        subject.copy_arguments = True
        return record(subject, Options(poison=False, soften=False, calls=True, gradients=True))


def _usable_gradient(recording: Recording, weight: Tensor) -> tuple[Leaf, Tensor] | None:
    """The weight's leaf in the recording with its gradient, unless that is missing, zero or not finite."""
    for leaf, gradient in zip(recording.leaves, recording.native.gradients, strict=True):
        if leaf.tensor is weight and gradient is not None and 0 < measures.norm(gradient) < math.inf:
            return leaf, gradient
    return None


def _gradient_by_site(recording: Recording, leaf: Leaf, group: list[Slot]) -> dict[str, Tensor | None]:
    """What each call site sends to the weight, in call order. One that holds it and sends it nothing has None."""
    assert recording.root is not None
    sent: dict[str, Tensor] = {}
    for node in recording.tape.nodes:
        for index, gradient in node.grad_inputs.items():
            edge = node.inputs[index]
            if edge is not None and edge.node is leaf.node and gradient.native is not None:
                sent[node.place.site] = measures.wide(gradient.native) + sent.get(node.place.site, 0)
    holders = {id(slot.module) for slot in group}
    uses = [call.site for call in recording.root.walk() if call.site in sent or id(call.module) in holders]
    return {site: sent.get(site) for site in uses}


def _shares(by_site: dict[str, Tensor | None], whole: Tensor, eps: float) -> GradientShares:
    size = measures.dot(whole, whole) ** 0.5
    parts = {site: part for site, part in by_site.items() if part is not None}
    shares = dict.fromkeys(by_site, 0.0) | {site: measures.dot(part, whole) / size**2 for site, part in parts.items()}
    added = sum(parts.values(), torch.zeros_like(measures.wide(whole)))
    cancellation = sum(map(measures.norm, parts.values())) / size
    return GradientShares(
        by_site=shares,
        silent_sites=[site for site in by_site if site not in parts],
        residual=measures.distance(added, whole) / size,
        residual_limit=tolerances.share_residual_limit(eps, cancellation),
    )


def _tell(shares: GradientShares, weight: str, builder: ReportBuilder) -> None:
    """A note with the shares if they add up, and else a doubt."""
    uses = []
    for site, share in shares.by_site.items():
        figure = "none" if site in shares.silent_sites else f"{share:.1%}"
        uses.append(f"{site or 'the root'} {figure}")
    shown = listing(uses, _MOST_USES_SHOWN)
    if shares.residual <= shares.residual_limit:
        within = max(shares.residual, _SMALLEST_RESIDUAL_SHOWN)
        builder.note(f"Shares of the gradient of {weight}: {shown}. They add up to it, within {within:.0e}.")
        builder.coverage.verify([_item(weight)], shares.residual_limit)
    else:
        doubt = (
            f"The shares of the gradient of {weight} ({shown}) miss it by {amount(shares.residual)}. Look for a hook "
            "on that weight."
        )
        builder.doubt(doubt)
        builder.coverage.miss([_item(weight)], doubt)


def _item(weight: str) -> Item:
    return Item(Part.TIE, weight, "backward")


def _cut_use(recording: Recording, leaf: Leaf, group: list[Slot], silent_sites: list[str]) -> Finding | None:
    """The finding for a site that sends no gradient because it reads the weight through `detach` or the like."""
    for cut in recording.tape.cuts:
        if cut.documented is not None:  # torch itself says that this has no gradient
            continue
        reads = [(op, index) for op, index in cut.reads if op.place.site in silent_sites]
        if any(op.reads[index].buffer is leaf.value.ref.buffer for op, index in reads):
            first_reader, _ = reads[0]
            return Finding(
                kind=Kind.CUT_GRADIENT,
                message=(
                    f"This site uses the tied weight {group[0].name} through {cut.how}, so its share of the gradient "
                    "is lost."
                ),
                site=first_reader.place.site,
                names=names_of(group),
                phase="backward",
                source=str(cut.place.line) if cut.place.line else None,
            )
    return None


def _one_for_each_line(cuts: list[Finding]) -> list[Finding]:
    """One line of code may cut all the weights of a module."""
    by_line: dict[str | None, Finding] = {}
    for cut in cuts:
        earlier = by_line.get(cut.source)
        by_line[cut.source] = cut if earlier is None else replace(earlier, names=earlier.names + cut.names)
    return list(by_line.values())
