"""A live reference against a run that is only stored, so that there is no candidate to replay.

This is the precision half of a comparison: the stored values go into the reference's shadow at every boundary.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare import matching
from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.exact import gradient_flow, precision, weights
from gradproof._compare.exact.draws import Draws
from gradproof._compare.exact.gradient_flow import Flow, SiteGradients
from gradproof._compare.exact.honest import Precision
from gradproof._compare.exact.local_error import RealRun
from gradproof._compare.exact.models import RecordedModel
from gradproof._compare.exact.precision import LocalError
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.names import NameMap
from gradproof._compare.roles import Both
from gradproof._numerics import measures
from gradproof._report import ReportBuilder
from gradproof._run.model import Call, Port
from gradproof._run.scratch import Kept
from gradproof._run.values import Value
from gradproof._shadow import room
from gradproof._shadow.calls import TapedPort, edge_of, mark_of
from gradproof._shadow.tape import Mark


class StoredTensor(NamedTuple):
    """A stored tensor, with its gradient where that is known."""

    value: Tensor
    gradient: Tensor | None


@dataclass(frozen=True)
class StoredValues:
    """One stored call of a model, by the reference's own calls, ports and names of weights."""

    calls: set[Call]
    tensors: dict[Port, StoredTensor]
    weight_gradients: dict[str, Tensor]
    precision: Precision


def measure(reference: RecordedModel, stored: StoredValues, draws: Draws, builder: ReportBuilder) -> list[LocalError]:
    """The error that each site added in the stored run, beside the honest one."""
    shadows = _shadows(reference, stored)
    root = shadows.root
    room.require_for_shadow(reference.tape)
    usable = {tensor for pair in root.walk() for tensor in pair.tensors}
    flow = _stored_flow(shadows, usable, stored) if torch.is_grad_enabled() else {}
    return precision.measure(shadows, RealRun(root, usable, flow), stored.precision, draws, builder, thorough=True)


def _shadows(reference: RecordedModel, stored: StoredValues) -> Shadows:
    """The reference paired with itself, with the stored values on the candidate's side."""
    models = Both(reference, reference)
    root = _pair(reference.root, None, stored)
    alignment = matching.align_weights(
        Both(reference.run, reference.run), [root], NameMap(None), weights.WeightsRead(models)
    )
    main, autocast, _ = stored.precision
    declared = [main or torch.float64] if autocast is None else [main or torch.float64, autocast.dtype]
    return Shadows(models, alignment, weights.share(models, alignment), measures.coarsest(declared))


def _pair(call: Call, parent: CallPair | None, stored: StoredValues) -> CallPair:
    inputs, outputs = (
        [TensorPair(name, port, _stand_in(port, stored)) for name, port in ports.items() if port in stored.tensors]
        for ports in (call.inputs, call.outputs)
    )
    pair = CallPair(call, call, parent, inputs, outputs)
    pair.children = [_pair(child, pair, stored) for child in _stored_children(call, stored)]
    return pair


def _stored_children(call: Call, stored: StoredValues) -> list[Call]:
    """A child that was not stored is replaced by its own children."""
    found = []
    for child in call.children:
        found += [child] if child in stored.calls else _stored_children(child, stored)
    return found


def _stand_in(port: Port, stored: StoredValues) -> TapedPort:
    value = stored.tensors[port].value
    return TapedPort(Value.of(value), port.requires_grad, mark=Mark(mark_of(port).ref, Kept(value)), edge=edge_of(port))


def _stored_flow(shadows: Shadows, usable: set[TensorPair], stored: StoredValues) -> Flow:
    """The reference's flow, with the stored gradients on the candidate's side."""
    site_weights = {pair: site.pairs for pair, site in shadows.weights.sites.items()}
    flow = gradient_flow.flow(shadows.root, shadows.graphs, usable, site_weights)
    readers = [each.name for site in flow.values() for each in site.inputs if each.weights]
    # A weight's whole gradient is one site's share only if no other site reads it.
    whole = {name: gradient for name, gradient in stored.weight_gradients.items() if readers.count(name) == 1}
    sites = {pair: _with_stored(pair, site, stored, whole) for pair, site in flow.items()}
    return {pair: site for pair, site in sites.items() if site is not None}


def _with_stored(
    pair: CallPair, site: SiteGradients, stored: StoredValues, of_weights: dict[str, Tensor]
) -> SiteGradients | None:
    """None if one of the incoming gradients is unknown."""
    incoming = [stored.tensors[each.tensor.reference].gradient for each in site.outputs]
    if not incoming or any(gradient is None for gradient in incoming):
        return None
    outputs = [
        each._replace(candidate=Mark(each.reference.ref, None if gradient is None else Kept(gradient)))
        for each, gradient in zip(site.outputs, incoming, strict=True)
    ]
    inputs = []
    for each in site.inputs:
        sent = of_weights.get(each.name) if each.weights else stored.tensors[pair.reference.inputs[each.name]].gradient
        if each.reference and sent is not None:
            inputs.append(each._replace(candidate=[Mark(each.reference[0].ref, Kept(sent))]))
    return SiteGradients(outputs, inputs)
