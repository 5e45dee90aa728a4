"""Names the call site at which two jobs part, by values alone, so that no axes have to be matched.

In the plain job, the elements that *count* are those with a gradient from the outputs that were compared. A call is
right if each of those occurs among the values of its module in the varied job. From the root, the search opens the
first wrong child. If that was given wrong values, its parent is to blame.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gradproof._invariants import outcomes
from gradproof._invariants.call_values import LiveCall, ValueCapture
from gradproof._invariants.outcomes import Comparer, Outcome
from gradproof._invariants.trials import Part, UntestableError
from gradproof._numerics import measures
from gradproof._numerics.tolerances import invariants as rules
from gradproof._run import tree
from gradproof._run.model import Port
from gradproof._run.user_code import SubjectError

Side = Literal["inputs", "outputs"]


@dataclass(frozen=True)
class Culprit:
    """A call, if one can be named.

    Attributes:
        stack: The sites around it, from the root to itself.
        has_right_sibling: Another module of its class does right what this one does wrong.
    """

    stack: tuple[str, ...] = ()
    module: nn.Module | None = None
    has_right_sibling: bool = False

    @property
    def site(self) -> str | None:
        """Its own."""
        return self.stack[-1] if self.stack else None

    @property
    def is_in_block(self) -> bool:
        """Whether it lies in a numbered layer, and not before or after the stack of them."""
        return any(part.isdigit() for part in (self.site or "").partition("#")[0].split("."))


class _Pools:
    """All values that each module took or gave in the varied job, or with `gradients` the gradients of those."""

    def __init__(self, calls: Iterable[LiveCall], tolerance: float, gradients: bool = False) -> None:
        self._tolerance = tolerance
        self._tensors: defaultdict[tuple[str, Side], list[Tensor]] = defaultdict(list)
        self._sorted: dict[tuple[str, Side], Tensor] = {}
        for call in calls:
            for side in ("inputs", "outputs"):
                values = (port.gradient if gradients else port.value for port in _ports(call, side))
                self._tensors[call.path, side] += [value.tensor() for value in values if value is not None]

    def has_all(self, call: LiveCall, side: Side, tensor: Tensor) -> bool:
        """Whether each finite element occurs."""
        wanted, pool = _flat(tensor), self._pool(call.path, side)
        wanted = wanted[wanted != 0]
        if not len(wanted) or not len(pool):
            return not len(wanted)
        above = torch.searchsorted(pool, wanted).clamp(max=len(pool) - 1)
        distance = torch.minimum((pool[above] - wanted).abs(), (pool[(above - 1).clamp(min=0)] - wanted).abs())
        return bool((distance <= self._tolerance * (wanted.abs() + outcomes.typical_size(wanted))).all())

    def _pool(self, path: str, side: Side) -> Tensor:
        if (path, side) not in self._sorted:
            parts = [torch.empty(0, dtype=torch.float64, device="cpu"), *map(_flat, self._tensors[path, side])]
            self._sorted[path, side] = torch.cat(parts).sort().values
        return self._sorted[path, side]


def _flat(tensor: Tensor) -> Tensor:
    values = measures.real(tensor).flatten().cpu().double()
    return values[values.isfinite()]


def _ports(call: LiveCall, side: Side) -> list[Port]:
    ports: Mapping[str, Port] = getattr(call, side)
    return list(ports.values())


def _all_calls(calls: Iterable[LiveCall]) -> Iterator[LiveCall]:
    return (call for top in calls for call in top.walk())


def _tolerance(outcome: Outcome) -> float:
    base = rules.same_answer(max(outcome.plain.eps, outcome.varied.eps))
    return max(base, min(rules.FINEST_SHARE * outcome.error, rules.COARSEST_MATCH))


class _ForwardSearch:
    """The search of this file's docstring.

    Args:
        by_gradient: False counts all elements, where no gradients are known.
        fewest_indices: Integers count too if there are this many, as there are of positions.
    """

    def __init__(self, pools: _Pools, by_gradient: bool, fewest_indices: int | None = None, skips_scalars: bool = False) -> None:
        self._pools = pools
        self._by_gradient = by_gradient
        self._fewest_indices = fewest_indices
        self._skips_scalars = skips_scalars
        self._harmless: set[type] = set()
        self._harmless_values: list[Tensor] = []

    def culprit(self, calls: Sequence[LiveCall], root_is_wrong: bool) -> Culprit:
        """Among some outermost calls of the plain job."""
        self._find_harmless(calls)
        stack = list(calls[:1]) if root_is_wrong else [call for call in calls if self._is_wrong(call, "outputs")][:1]
        while stack and (child := self._first_wrong_child(stack[-1])) is not None:
            if self._is_wrong(child, "inputs"):
                break
            stack.append(child)
        if stack and not stack[-1].children:
            while len(stack) > 1 and self._has_wrong_indices(stack[-1]):
                stack.pop()
        return _culprit(stack, self._has_right_sibling(stack[-1], calls) if stack else False)

    def has_wrong_part(self, call: LiveCall) -> bool:
        """Whether any call within it returns wrong values. Its own result may be only a loss."""
        return any(self._is_wrong(each, "outputs") for each in call.walk())

    def _first_wrong_child(self, call: LiveCall) -> LiveCall | None:
        suspects = (child for child in call.children if type(child.module) not in self._harmless)
        is_wrong = self.has_wrong_part if self._skips_scalars else lambda child: self._is_wrong(child, "outputs")
        return next(filter(is_wrong, suspects), None)

    def _find_harmless(self, calls: Sequence[LiveCall]) -> None:
        """Rotary angles differ under left padding, and yet the attention around them or after them is right."""
        for parent in _all_calls(calls):
            for index, child in enumerate(parent.children):
                if child.children or next(child.module.parameters(), None) is not None:
                    continue
                users = [parent, *(each for each in parent.children[index + 1 :] if _takes_output_of(each, child))]
                if any(map(self._is_right, users)) and not self._is_wrong(child, "inputs") and self._is_wrong(child, "outputs"):
                    self._harmless.add(type(child.module))
                    self._harmless_values += [port.value.tensor() for port in child.outputs.values()]

    def _is_right(self, call: LiveCall) -> bool:
        has_any = any(self._counted(port) is not None for port in call.outputs.values())
        return has_any and not self._is_wrong(call, "outputs")

    def _has_right_sibling(self, culprit: LiveCall, calls: Sequence[LiveCall]) -> bool:
        return any(type(call.module) is type(culprit.module) and self._is_right(call) for call in _all_calls(calls))

    def _is_wrong(self, call: LiveCall, side: Side) -> bool:
        for port in _ports(call, side):
            values = self._counted(port, call if side == "inputs" else None)
            if values is not None and not self._pools.has_all(call, side, values):
                if side == "outputs" or not any(_are_same(port.value.tensor(), each) for each in self._harmless_values):
                    return True
        return False

    def _counted(self, port: Port, taker: LiveCall | None = None) -> Tensor | None:
        """The elements that count. An input that a call changes in place hears of no gradient, so its output stands in."""
        tensor = port.value.tensor()
        if not measures.is_float(tensor.dtype) or (self._skips_scalars and tensor.numel() == 1):
            return None
        if not self._by_gradient:
            return tensor
        gradients = [port.gradient]
        if taker is not None and port.requires_grad and getattr(taker.module, "inplace", False):
            gradients += [each.gradient for each in taker.outputs.values() if each.value.shape == port.value.shape]
        gradient = next((each for each in gradients if each is not None), None)
        counted = None if gradient is None else tensor[gradient.tensor().abs() > 0]
        return counted if counted is not None and len(counted) else None

    def _has_wrong_indices(self, call: LiveCall) -> bool:
        tensors = [port.value.tensor() for port in call.inputs.values()]
        indices = [each for each in tensors if not measures.is_float(each.dtype) and each.dtype != torch.bool]
        indices = [each for each in indices if self._fewest_indices and each.numel() >= self._fewest_indices]
        return not all(self._pools.has_all(call, "inputs", each) for each in indices)


def _are_same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype and torch.equal(first, second)


def _takes_output_of(call: LiveCall, other: LiveCall) -> bool:
    outputs = [port.value.tensor() for port in other.outputs.values()]
    return any(_are_same(port.value.tensor(), output) for port in call.inputs.values() for output in outputs)


def _culprit(stack: Sequence[LiveCall], has_right_sibling: bool = False) -> Culprit:
    if not stack:
        return Culprit()
    return Culprit(tuple(call.site for call in stack), stack[-1].module, has_right_sibling)


def in_forward(comparer: Comparer, outcome: Outcome) -> Culprit:
    """For a trial of two forwards."""
    trial, varied = outcome.trial, ValueCapture()
    comparer.runner.run(trial.varied, listen=varied.listening)
    calls = varied.top_calls
    if "earlier" in trial.varied.options:  # an earlier call may well have had the right values
        calls = calls[-1:]
    pools = _Pools(_all_calls(calls), _tolerance(outcome))
    plain, by_gradient = _plain_calls(comparer, outcome)
    is_all_counted = trial.plain_part.positions is None and len(trial.plain_part.rows or ()) in (0, trial.plain.inputs.rows)
    if not by_gradient and not is_all_counted:
        return Culprit()
    fewest_indices = trial.plain.inputs.length if is_all_counted and not trial.plain.inputs.is_padded else None
    return _ForwardSearch(pools, by_gradient, fewest_indices).culprit(plain, root_is_wrong=True)


def _plain_calls(comparer: Comparer, outcome: Outcome) -> tuple[list[LiveCall], bool]:
    """And whether they have gradients, which a model may not allow."""
    trial, name = outcome.trial, outcome.worst.name

    def backward(result: Any) -> None:
        outputs = dict(tree.tensors(result, "output"))
        compared = comparer.plain_part(trial, name, outputs[name])
        weights = torch.arange(1, compared.numel() + 1, device=compared.device).remainder(997).sin() + 0.1
        measures.real(compared * weights.view(compared.shape)).nan_to_num(0, 0, 0).sum().backward()

    with suppress(SubjectError, UntestableError, RuntimeError):
        capture = ValueCapture(with_gradients=True, tracks_all=True)
        comparer.runner.run(trial.plain, listen=capture.listening, then=backward)
        calls = [call for call in capture.top_calls if not call.recomputed]
        if any(port.gradient is not None for call in _all_calls(calls) if call.site for port in call.ports):
            return calls, True
    capture = ValueCapture()
    comparer.runner.run(trial.plain, listen=capture.listening)
    return capture.top_calls, False


def in_recomputation(comparer: Comparer, outcome: Outcome) -> Culprit:
    """Holds the calls that the varied job recomputes to those of its own forward."""
    capture = ValueCapture()
    comparer.runner.run(outcome.trial.varied, listen=capture.listening)
    again = [call for call in capture.top_calls if call.recomputed]
    pools = _Pools(_all_calls(call for call in capture.top_calls if not call.recomputed), _tolerance(outcome))
    return _ForwardSearch(pools, by_gradient=False).culprit(again, root_is_wrong=False)


def in_training(comparer: Comparer, outcome: Outcome) -> Culprit:
    """For a trial of two gradients: first in the forwards, and then from the loss backwards.

    A micro-batch's loss and its gradient are rightly others than the whole batch's, so single numbers never count.
    """
    captures = [ValueCapture(with_gradients=True) for _ in range(2)]
    with suppress(SubjectError):
        for capture, job in zip(captures, (outcome.trial.plain, outcome.trial.varied), strict=True):
            comparer.runner.run(job, listen=capture.listening)
        plain, varied = ([call for call in each.top_calls if not call.recomputed] for each in captures)
        pools = _Pools(_all_calls(varied), _tolerance(outcome))
        search = _ForwardSearch(pools, by_gradient=True, skips_scalars=True)
        if len(plain) == 1 and not plain[0].site and search.has_wrong_part(plain[0]):
            return search.culprit(plain, root_is_wrong=True)
        if (culprit := search.culprit(plain, root_is_wrong=False)).site is not None:
            return culprit
        return _in_backward(plain, _Pools(_all_calls(varied), _tolerance(outcome), gradients=True))
    return Culprit()


def _in_backward(calls: Sequence[LiveCall], pools: _Pools) -> Culprit:
    """The last call that sends back a wrong gradient. If it was given one, its parent."""

    def is_wrong(call: LiveCall, side: Side, fewest: int = 2) -> bool:
        gradients = [port.gradient.tensor() for port in _ports(call, side) if port.gradient is not None]
        return not all(pools.has_all(call, side, each) for each in gradients if each.numel() >= fewest)

    def has_wrong_gradient(call: LiveCall) -> bool:
        return any(is_wrong(each, "inputs") or is_wrong(each, "outputs") for each in call.walk())

    stack: list[LiveCall] = []
    while child := next(filter(has_wrong_gradient, reversed(stack[-1].children if stack else calls)), None):
        if is_wrong(child, "outputs"):
            break
        stack.append(child)
    is_outside = len(stack) == 1 and not stack[0].site and is_wrong(stack[0], "outputs", fewest=1)
    return Culprit() if is_outside else _culprit(stack)


def owner_of(model: nn.Module, name: str) -> Culprit:
    """The module that holds a tensor."""
    parts = name.split(".")[:-1]
    stack = tuple(".".join(parts[:end]) for end in range(len(parts) + 1))
    return Culprit(stack, model.get_submodule(stack[-1]))
