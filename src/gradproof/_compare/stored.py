"""A live reference against values that another run left behind, for which there is no candidate to run.

It is the accuracy half of a comparison: the stored values go into the reference's shadow at every boundary.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare import flows, precision, sides
from gradproof._compare.accuracy import Loss
from gradproof._compare.draws import Draws
from gradproof._compare.pairs import ROLES, Pair
from gradproof._compare.shadows import Setting
from gradproof._compare.sides import Autocast, Side
from gradproof._compare.weights import Weights
from gradproof._numerics import measures
from gradproof._report import ReportBuilder
from gradproof._run import memory
from gradproof._shadow.calls import Call, Port
from gradproof._shadow.tape import Mark


class Seen(NamedTuple):
    """A stored tensor, with its gradient where that is known."""

    value: Tensor
    gradient: Tensor | None


@dataclass
class Stored:
    """One stored call of the model, under the reference's names.

    Attributes:
        calls: By call site, its inputs and outputs.
        gradients: Those of the parameters.
        dtypes: The dtype of each weight, by the `id` of the reference's.
    """

    calls: dict[str, dict[str, Seen]] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    dtypes: dict[int, torch.dtype] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    autocast: Autocast | None = None


def measure(reference: Side, stored: Stored, draws: Draws, builder: ReportBuilder) -> list[Loss]:
    """The error that each site added in the stored run, beside the honest one."""
    root = _tree(reference.root, None, stored.calls)
    both = dict.fromkeys(ROLES, reference)
    declared = max([stored.dtype, *(stored.autocast or ())[1:]], key=measures.eps)
    setting = Setting(both, root, Weights(both, root), declared)
    memory.require(8 * reference.tape.peak_elements(), root.outputs[0].reference.mark.ref.buffer.device)
    graph = flows.Graph(reference)
    links = {
        link for pair in root.walk() for link in pair.inputs + pair.outputs if link.name in stored.calls[pair.site]
    }
    couples = {pair: held.couples for pair, held in setting.weights.of.items()}
    flow = flows.flows(root, graph, graph, links, couples) if torch.is_grad_enabled() else {}
    readers = [departure.name for each in flow.values() for departure in each.departures if departure.couple]
    whole = {name: value for name, value in stored.gradients.items() if readers.count(name) == 1}
    for pair in root.walk():
        seen = stored.calls[pair.site]
        if pair in flow and not _take_gradients(flow[pair], seen, whole):
            del flow[pair]
        for link in links.intersection(pair.inputs + pair.outputs):
            link.candidate = Port(Mark(link.reference.mark.ref, seen[link.name].value), link.reference.edge)
    honest = sides.honest(reference, stored.dtype, stored.autocast, stored.dtypes, draws, gradients=bool(flow))
    return precision.beside_honest(setting, graph, honest, links, flow, set(flow), builder, thorough=True)


def _tree(call: Call, parent: Pair | None, stored: Mapping[str, object]) -> Pair:
    """The reference paired with itself, at the sites that were stored."""
    pair = Pair(call, call, parent)
    todo = list(call.children)
    while todo:
        child = todo.pop(0)
        if child.site in stored:
            pair.children.append(_tree(child, pair, stored))
        else:
            todo[:0] = child.children
    return pair


def _take_gradients(flow: flows.Flow, seen: dict[str, Seen], weights: dict[str, Tensor]) -> bool:
    """Put the stored gradients on the candidate's side. False if one of the incoming ones is unknown."""
    incoming = [seen[arrival.link.name].gradient for arrival in flow.arrivals]
    if not incoming or any(gradient is None for gradient in incoming):
        return False
    flow.arrivals = [
        arrival._replace(candidate=Mark(arrival.reference.ref, gradient))
        for arrival, gradient in zip(flow.arrivals, incoming, strict=True)
    ]
    outgoing = [(d, weights.get(d.name) if d.couple else seen[d.name].gradient) for d in flow.departures if d.reference]
    flow.departures = [
        d._replace(candidate=[Mark(d.reference[0].ref, found)]) for d, found in outgoing if found is not None
    ]
    return True
