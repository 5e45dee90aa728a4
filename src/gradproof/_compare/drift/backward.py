"""The gradients of the activations, in the order of the backward: how much error does each site add?"""

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.discrepancy import Discrepancy, TensorName
from gradproof._compare.drift import causes
from gradproof._compare.drift.gradients import Gradient, GradientJudge, Incoming
from gradproof._compare.roles import Both, Role, only_side
from gradproof._numerics.tolerances import drift as rules
from gradproof._report import ReportBuilder
from gradproof._run.distance import distance
from gradproof._run.model import Call, Port
from gradproof._run.values import Value


def first_fault(judge: GradientJudge, top: CallPair, builder: ReportBuilder) -> Discrepancy | None:
    """The first site of one micro-batch that adds too much."""
    role = only_side(top.calls.map(lambda root: any(call.got_gradient for call in root.walk())))
    if role is not None and not judge.step.runs[role.other].has_gradients:
        builder.note(f"Only the {role} has gradients, so the backward was not compared.")
        return None
    return _search(judge, top, 0.0)


def _search(judge: GradientJudge, pair: CallPair, outer_error: float) -> Discrepancy | None:
    judge.incoming[pair] = _at_outputs(judge, pair, outer_error)
    for child in reversed(pair.visible_children):
        if not judge.forward[pair].rerouted and (found := _search_child(judge, pair, child)):
            return found
        _take_from_child(judge, pair, child)
    return _judge_identity(judge, pair) or _judge_inputs(judge, pair)


def _search_child(judge: GradientJudge, pair: CallPair, child: CallPair) -> Discrepancy | None:
    faults = (_judge_arrival(judge, pair, child, tensor) for tensor in child.outputs)
    return next(filter(None, faults), None) or _search(judge, child, judge.incoming[pair].error)


def _at_outputs(judge: GradientJudge, pair: CallPair, outer_error: float) -> Incoming:
    incoming = Incoming(max(judge.forward[pair].error, judge.step.largest_error(pair.outputs)))
    arrived = [tensor for tensor in pair.outputs if _has_gradients(tensor)]
    for tensor in arrived:
        _add_incoming(judge, incoming, tensor, inherit_error=not tensor.mixed)
    compared = sum(not tensor.mixed for tensor in arrived)
    recorded = max(sum(port.gradient is not None for port in call.outputs.values()) for call in pair.calls)
    if not arrived or recorded > compared:  # some of its gradients could not be compared
        incoming.error = max(incoming.error, outer_error)
    return incoming


def _take_from_child(judge: GradientJudge, pair: CallPair, child: CallPair) -> None:
    incoming, inner = judge.incoming[pair], judge.incoming.get(child)
    # A gradient that is tiny and all noise must not excuse everything after it.
    least_share = 0.0 if inner is None else rules.NOISE_SHARE
    for tensor in filter(_has_gradients, child.outputs):
        _add_incoming(judge, incoming, tensor, not tensor.mixed, least_share)
    for tensor in filter(_has_gradients, child.inputs):
        _add_incoming(judge, incoming, tensor, True, least_share)
    unseen = any(tensor.mixed for tensor in child.inputs) or len(child.inputs) < len(child.candidate.inputs)
    if unseen and inner is not None:
        incoming.error = max(incoming.error, inner.error)


def _add_incoming(
    judge: GradientJudge, incoming: Incoming, tensor: TensorPair, inherit_error: bool, least_share: float = 0.0
) -> None:
    """Update `incoming` with one more gradient that comes back.

    Its error is measured against at least `least_share` of the largest gradient so far. It is inherited only with
    `inherit_error`, which is off for a mixed gradient, since that may rightly hold other things on each side.
    """
    apart = judge.step.gradients(tensor)
    incoming.norm = max(incoming.norm, apart.size)
    incoming.influence = max(incoming.influence, apart.size * tensor.reference.value.rms)
    if inherit_error and apart.error:
        incoming.error = max(incoming.error, apart.error / max(apart.size, least_share * incoming.norm))


def _judge_arrival(judge: GradientJudge, owner: CallPair, child: CallPair, tensor: TensorPair) -> Discrepancy | None:
    """The gradient that reaches a child's output was made by the code around the child."""
    if not _is_comparable(tensor) or any(map(_went_unseen, tensor.ports, child.calls)):
        return None
    incoming, value = judge.incoming[owner], tensor.reference.value
    uncancelled, gain = incoming.uncancelled_norm(value.rms, most_gain=1.0), 1.0
    if owner.outside or any(output.reference.value.count == 1 for output in owner.outputs):
        # Near its minimum a loss has a small gradient, which follows the error of its input in full.
        uncancelled, gain = max(uncancelled, value.norm / _rows(value)), max(1.0, value.rms)
    name = TensorName(tensor.name, child=child.site, gradient=True)
    return judge.judge(Gradient(name, _gradients(tensor), [owner], incoming.error, uncancelled, gain))


def _went_unseen(output: Port, call: Call) -> bool:
    """Whether an output lacks a gradient for a harmless reason.

    A view that is changed in place leaves the graph, though its gradient goes on. And a call with no input in the
    graph shows nothing either way.
    """
    if output.gradient is not None:
        return False
    went_on = any(port.gradient for inner in call.walk() for port in inner.inputs.values())
    return went_on or not any(port.requires_grad for port in call.inputs.values())


def _judge_inputs(judge: GradientJudge, pair: CallPair) -> Discrepancy | None:
    if pair.outside or not all(call.got_gradient for call in pair.calls):
        return None
    incoming = judge.incoming[pair]
    for tensor in filter(_is_comparable, pair.inputs):
        uncancelled = incoming.uncancelled_norm(tensor.reference.value.rms, rules.MOST_GAIN)
        name = TensorName(tensor.name, gradient=True)
        if found := judge.judge(Gradient(name, _gradients(tensor), [pair], incoming.error, uncancelled)):
            return found
    return None


def _judge_identity(judge: GradientJudge, pair: CallPair) -> Discrepancy | None:
    """Where one run hands a tensor straight on, the other must send back the very gradient that it gets."""
    if pair.outside or len(pair.inputs) != 1 or len(pair.outputs) != 1:
        return None
    inputs, outputs = pair.inputs[0].ports, pair.outputs[0].ports
    for role in Role:
        given, returned = inputs[role], outputs[role]
        both_seen = returned.gradient is not None and given.requires_grad and not (given.mixed or returned.mixed)
        if both_seen and _is_handed_on(inputs[role.other], outputs[role.other]):
            change = distance(returned.gradient, given.gradient)
            if change.relative > rules.site_rounding(judge.forward[pair].eps):
                return Discrepancy(causes.WrongIdentity(role, change), "backward", pair)
    return None


def _is_handed_on(given: Port, returned: Port) -> bool:
    return given.value is returned.value and given.mixed and returned.mixed


def _is_comparable(tensor: TensorPair) -> bool:
    return not tensor.mixed and all(port.requires_grad for port in tensor.ports)


def _has_gradients(tensor: TensorPair) -> bool:
    return all(port.gradient is not None for port in tensor.ports)


def _gradients(tensor: TensorPair) -> Both[Value | None]:
    return tensor.ports.map(lambda port: port.gradient)


def _rows(value: Value) -> int:
    return max(1, value.count // value.shape[-1]) if value.shape and value.count else 1
