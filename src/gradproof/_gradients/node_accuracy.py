"""Is each custom backward accurate in the user's own dtype?

It is replayed in float64 on the very inputs and incoming gradients that it had in the real run. The yardstick for the
difference is how far that replay moves when they, and the node's forward, are rounded to the run's lowest precision.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gradproof._gradients import nodes
from gradproof._numerics import measures
from gradproof._numerics.tolerances import FEW_ELEMENTS, one_rounding, rounding_of_difference
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._report import Finding, Kind
from gradproof._report.words import percent
from gradproof._shadow.evidence import node_evidence
from gradproof._shadow.recording import Recording
from gradproof._shadow.replay import Replay, Watch, overwrite, store_copy
from gradproof._shadow.rounding import RoundedReplay, Rounding, RoundingErrors
from gradproof._shadow.tape import Mark, Node, Op, Rounds, Tape

_DRAWS_FOR_FEW_ELEMENTS = 8


@dataclass(frozen=True)
class _ReturnedGradient:
    """One gradient that a custom backward returned. The errors are norms.

    Attributes:
        index: Which of the node's inputs it is for.
        last_rounding: The error of rounding the exact result once.
        explained: The largest error that rounding has been seen to explain.
    """

    node: Node
    index: int
    real: Tensor
    exact: Tensor
    error: float
    last_rounding: float
    explained: float

    @property
    def mark(self) -> Mark:
        return self.node.grad_inputs[self.index]


def findings(recording: Recording, custom_nodes: list[Node], seed: int) -> list[Finding]:
    """One finding for each backward that loses more than its dtype must cost, however many times it runs."""
    if not custom_nodes:
        return []
    eps = measures.eps(recording.lowest_dtype)
    replays = _NodeReplays(recording.tape, custom_nodes)
    suspicious = _beyond_one_rounding(custom_nodes, replays.exact(), eps)
    suspicious = _beyond_emulated_rounding(suspicious, replays, eps, seed)
    suspicious = _beyond_kinks(suspicious, replays, eps, seed)
    groups: dict[nodes.BackwardCode, list[_ReturnedGradient]] = {}
    for gradient in suspicious:
        groups.setdefault(nodes.backward_code(gradient.node), []).append(gradient)
    return [_finding(recording, group) for group in groups.values()]


class _NodeReplays:
    """Replays in which some custom nodes get what they got in the real run. Each gives the gradients they return."""

    def __init__(self, tape: Tape, custom_nodes: list[Node]) -> None:
        self._tape = tape
        self._nodes = custom_nodes

    def exact(self) -> dict[Mark, Tensor]:
        """With no rounding at all."""
        returned: dict[Mark, Tensor] = {}
        Replay(self._tape, watch=self._watch(returned, None)).run()
        return returned

    def rounded(self, eps: float, seed: int, *, in_backward: bool = False) -> dict[Mark, Tensor]:
        """With rounding errors in what the nodes get and in their forwards, and on request in their backwards."""
        ops = [op for node in self._nodes for op in self._tape.ops(node.forward)]
        if in_backward:
            ops += [op for node in self._nodes for op in _straight_line_backward(self._tape, node)]
        returned: dict[Mark, Tensor] = {}
        add_errors = RoundingErrors(eps, seed)
        plan = dict.fromkeys(ops, Rounding.NEW_TENSORS)
        RoundedReplay(self._tape, self._watch(returned, add_errors), add_errors, plan, set()).run()
        return returned

    def _watch(self, returned: dict[Mark, Tensor], add_errors: RoundingErrors | None) -> Watch:
        given = list(self._tape.recomputed)
        for node in self._nodes:
            given += [*node.arguments, *node.grad_outputs.values()]
        watch: Watch = defaultdict(list)
        for mark in given:
            if mark.native is not None:
                watch[mark].append(partial(_put_real_value, mark.native, add_errors))
        for node in self._nodes:
            for mark in node.grad_inputs.values():
                watch[mark].append(partial(store_copy, returned, mark))
        return watch


def _put_real_value(real: Tensor, add_errors: RoundingErrors | None, target: Tensor) -> None:
    if target.layout == real.layout == torch.strided:
        value = measures.wide(real)
        overwrite(target, value if add_errors is None else add_errors(value))


def _straight_line_backward(tape: Tape, node: Node) -> list[Op]:
    """The operators of a backward without the later rounds of its loops, whose errors a wider sum would avoid."""
    rounds = Rounds()
    return [op for op in tape.ops(node.backward) if not rounds.is_late(op)]


def _beyond_one_rounding(custom_nodes: list[Node], exact: dict[Mark, Tensor], eps: float) -> list[_ReturnedGradient]:
    """The gradients that are more than a spacing off. Usually there are none, which spares all further replays."""
    found = []
    for node in custom_nodes:
        for index, mark in node.grad_inputs.items():
            if mark.native is None:
                continue
            error = measures.distance(mark.native, exact[mark])
            size = measures.norm(exact[mark])
            own_eps = max(eps, measures.eps(mark.ref.dtype))
            if error > tolerances.rounding_limit(own_eps, spacings=1) * size:
                rounding = one_rounding(own_eps) * size
                found.append(_ReturnedGradient(node, index, mark.native, exact[mark], error, rounding, rounding))
    return found


def _beyond_emulated_rounding(
    suspicious: list[_ReturnedGradient], replays: _NodeReplays, eps: float, seed: int
) -> list[_ReturnedGradient]:
    """The gradients whose error no draw of rounding errors explains."""
    few = any(gradient.exact.numel() < FEW_ELEMENTS for gradient in suspicious)
    for draw in range(_DRAWS_FOR_FEW_ELEMENTS if few else 1):
        if not suspicious:
            break
        before_backward = replays.rounded(eps, seed + draw)
        throughout = replays.rounded(eps, seed + draw, in_backward=True)
        credited = [_credited(each, before_backward[each.mark], throughout[each.mark], eps) for each in suspicious]
        suspicious = [each for each in credited if tolerances.exceeds_rounding(each.error, each.explained)]
    return suspicious


def _credited(
    gradient: _ReturnedGradient, before_backward: Tensor, throughout: Tensor, eps: float
) -> _ReturnedGradient:
    """The gradient with credit for one draw: in full for rounding before the backward, and up to a limit within it."""
    inherited = measures.distance(before_backward, gradient.exact)
    limit = rounding_of_difference(eps, _sound_term_size(gradient.node, gradient.mark))
    own = min(measures.distance(throughout, gradient.exact), limit)
    explained = math.hypot(gradient.last_rounding, max(inherited, own))
    return replace(gradient, explained=max(gradient.explained, explained))


def _sound_term_size(node: Node, result: Mark) -> float:
    """The norm of the terms that a sound backward may subtract from one another, as a saturated softmax does.

    That is about the incoming gradient. Cancellation among larger terms, as in a variance from raw squares, is the
    backward's own fault.
    """
    incoming = [mark.native for mark in node.grad_outputs.values() if mark.native is not None]
    # The backward of a reduction repeats each incoming element many times.
    repeats = math.prod(result.ref.shape) / max(1, sum(gradient.numel() for gradient in incoming))
    return measures.total(map(measures.norm, incoming)) * math.sqrt(max(1.0, repeats)) * _gain(node)


def _gain(node: Node) -> float:
    """How much a backward may rightly scale a gradient up: by a large weight, and by dividing by a small argument."""
    sizes = [measures.rms(mark.native) for mark in node.arguments if mark.native is not None]
    nonzero = [size for size in sizes if size]
    return max([1.0, *nonzero[1:]]) / min([1.0, *nonzero])


def _beyond_kinks(
    suspicious: list[_ReturnedGradient], replays: _NodeReplays, eps: float, seed: int
) -> list[_ReturnedGradient]:
    """The gradients whose error is not that of a few elements which rounding put on the other side of a kink."""
    if not suspicious:
        return []
    # Large errors cross every kink that is within reach. Opposite ones cancel wherever the backward is smooth.
    up = replays.rounded(tolerances.ALIKE_ROUNDING * eps, seed + 1)
    down = replays.rounded(-tolerances.ALIKE_ROUNDING * eps, seed + 1)
    found = []
    for gradient in suspicious:
        kinks = measures.norm(measures.finite(up[gradient.mark] + down[gradient.mark] - 2 * gradient.exact))
        if tolerances.exceeds_kinks(gradient.error, kinks):
            found.append(gradient)
    return found


def _finding(recording: Recording, group: list[_ReturnedGradient]) -> Finding:
    first = group[0]
    node = first.node
    edge = node.inputs[first.index]
    leaves = recording.behind(gradient.node.inputs[gradient.index] for gradient in group)
    lost = first.error / (measures.norm(first.exact) or first.error)
    excess = first.error / (first.explained or first.error)
    return Finding(
        kind=Kind.INACCURATE_GRADIENT,
        message=f"{node.name} has the right formula but loses {percent(lost)} to rounding, {excess:.0f} times what "
        f"is unavoidable in {measures.dtype_name(recording.lowest_dtype)}. Keep its sums and saved tensors in a wider "
        "dtype.",
        site=node.place.site,
        names=tuple(leaf.name for leaf in leaves),
        phase="backward",
        source=nodes.as_source(nodes.gradient_line(recording.tape, node, edge)),
        evidence={
            "tensor": nodes.leaf_name_at(edge, leaves) or f"the input of {node.name}",
            **measures.worst_element(first.real, first.exact),
            **node_evidence([gradient.node for gradient in group]),
        },
    )
