"""Each use's share of a tied weight's gradient."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.words import amount, listing
from gradproof._run.guard import Guard
from gradproof._run.subject import Subject
from gradproof._shadow.options import Options
from gradproof._shadow.recording import Leaf, Recording, record
from gradproof._ties.registry import Registry, Slot, names, objects


def measure(
    registry: Registry, inputs: Any, loss: Callable[[Any], Any] | None, seed: int, builder: ReportBuilder
) -> None:
    """Fill in `builder.ties`. A share is the part along the whole gradient, so the shares add up to 1."""
    args, kwargs = inputs
    with Guard(seed) as guard, torch.inference_mode(False), torch.enable_grad():
        subject = Subject(registry.model, args, kwargs, guard, seed, loss=loss)
        subject.role, subject.copy_arguments = "The model", True
        recording = record(subject, Options(poison=False, soften=False, calls=True, gradients=True))
    totals = dict(zip(recording.leaves, recording.native.gradients, strict=True))
    cuts: list[Finding] = []
    for row in builder.ties:
        group = [registry.slots[name] for name in row["names"]]
        leaves = [leaf for leaf in recording.leaves if any(leaf.tensor is slot.tensor for slot in group)]
        if len(objects(group)) > 1 or not group[0].tensor.requires_grad:
            continue
        total = totals[leaves[0]] if leaves else None
        if total is None or not 0 < measures.norm(total) < float("inf"):
            builder.note(f"These inputs give {group[0].name} no gradient to share out, or none that is finite.")
            continue
        parts, size = _parts(recording, leaves[0], group), measures.dot(total, total) ** 0.5
        row["shares"] = {
            site: 0.0 if part is None else measures.dot(part, total) / size**2 for site, part in parts.items()
        }
        added = sum((part for part in parts.values() if part is not None), torch.zeros_like(measures.wide(total)))
        row["residual"] = measures.distance(added, total) / size
        noise = (
            4
            * measures.eps(recording.lowest_dtype)
            * max(1.0, sum(measures.norm(p) for p in parts.values() if p is not None) / size)
        )
        shown = listing(
            [
                f"{site or 'the root'} {'none' if parts[site] is None else f'{share:.1%}'}"
                for site, share in row["shares"].items()
            ],
            8,
        )
        if row["residual"] <= max(noise, 1e-6):
            builder.note(
                f"Shares of the gradient of {group[0].name}: {shown}. They add up to it, within "
                f"{max(row['residual'], 1e-16):.0e}."
            )
        else:
            builder.doubt(
                f"The shares of the gradient of {group[0].name} ({shown}) miss it by {amount(row['residual'])}. "
                "Look for a hook on that weight."
            )
        cuts += _cuts(recording, leaves[0], group, [site for site, part in parts.items() if part is None])
    for source in dict.fromkeys(finding.source for finding in cuts):  # one line may cut a whole module
        same = [finding for finding in cuts if finding.source == source]
        builder.findings.append(replace(same[0], names=tuple(name for finding in same for name in finding.names)))


def _parts(recording: Recording, leaf: Leaf, group: list[Slot]) -> dict[str, Tensor | None]:
    """By call site, in order. A site that holds the weight and sends it nothing has None."""
    assert recording.root is not None
    sent: dict[str, Tensor] = {}
    for node in recording.tape.nodes:
        for index, mark in node.grad_inputs.items():
            edge = node.inputs[index]
            if edge is not None and edge.node is leaf.node and mark.native is not None:
                sent[node.place.site] = measures.wide(mark.native) + sent.get(node.place.site, 0)
    holders = {id(slot.module) for slot in group}
    return {
        call.site: sent.get(call.site)
        for call in recording.root.walk()
        if call.site in sent or id(call.module) in holders
    }


def _cuts(recording: Recording, leaf: Leaf, group: list[Slot], silent: list[str]) -> list[Finding]:
    for cut in recording.tape.cuts:
        reads = [(op, index) for op, index in cut.reads if op.place.site in silent]
        if cut.documented is None and any(op.reads[index].buffer is leaf.value.ref.buffer for op, index in reads):
            site = reads[0][0].place.site
            message = (
                f"This site uses the tied weight {group[0].name} through {cut.how}, so its share of the "
                "gradient is lost."
            )
            source = str(cut.place.line) if cut.place.line else None
            return [
                Finding(
                    kind=Kind.CUT_GRADIENT,
                    message=message,
                    site=site,
                    names=names(group),
                    phase="backward",
                    source=source,
                )
            ]
    return []
