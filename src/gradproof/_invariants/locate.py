"""Names the call site of a failed trial: runs its jobs again under a capture, for `value_search.py`."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gradproof import _torch
from gradproof._invariants import drivers, value_search
from gradproof._invariants.call_values import LiveCall, ValueCapture
from gradproof._invariants.outcomes import Comparer, Outcome
from gradproof._invariants.trials import Job, Trial, UntestableError
from gradproof._invariants.value_search import Counting, ForwardSearch, Pools
from gradproof._numerics import measures
from gradproof._numerics.tolerances import invariants as rules
from gradproof._run import tree
from gradproof._run.user_code import SubjectError

_PER_VECTOR = (nn.Linear, nn.LayerNorm, nn.RMSNorm)


@dataclass(frozen=True)
class Culprit:
    """A call, if one can be named.

    Attributes:
        stack: The sites around it, from the root to itself.
        has_right_sibling: Another module of its class does right what this one does wrong.
        right_sites: The calls that were seen to be right.
    """

    stack: tuple[str, ...] = ()
    module: nn.Module | None = None
    has_right_sibling: bool = False
    right_sites: tuple[str, ...] = ()

    @property
    def site(self) -> str | None:
        """Its own."""
        return self.stack[-1] if self.stack else None

    @property
    def is_in_block(self) -> bool:
        """Whether it lies in a numbered layer, and not before or after the stack of them."""
        return any(part.isdigit() for part in (self.site or "").partition("#")[0].split("."))


def _culprit(stack: Sequence[LiveCall], search: ForwardSearch | None = None) -> Culprit:
    if not stack:
        return Culprit()
    module, right = stack[-1].module, [] if search is None else search.right_calls()
    has_right_sibling = any(type(call.module) is type(module) for call in right)
    return Culprit(tuple(call.site for call in stack), module, has_right_sibling, tuple(call.site for call in right))


def _tolerance(outcome: Outcome) -> float:
    base = rules.same_answer(max(outcome.plain.eps, outcome.varied.eps))
    return max(base, min(rules.FINEST_SHARE * outcome.error, rules.COARSEST_MATCH))


def _calls(comparer: Comparer, job: Job, with_gradients: bool = False) -> tuple[list[LiveCall], list[LiveCall]]:
    """The outermost calls of a job's forward, and those that its backward recomputes."""
    capture = ValueCapture(with_gradients)
    comparer.runner.run(job, listen=capture.listening)
    calls = capture.top_calls
    return [call for call in calls if not call.recomputed], [call for call in calls if call.recomputed]


def in_forward(comparer: Comparer, outcome: Outcome) -> Culprit:
    """For a trial of two forwards."""
    trial = outcome.trial
    varied, _ = _calls(comparer, trial.varied)
    if "earlier" in trial.varied.options:  # an earlier call may well have had the right values
        varied = varied[-1:]
    with_gradients = _calls_with_gradients(comparer, outcome)
    plain = with_gradients or _calls(comparer, trial.plain)[0]
    unchanged = _unchanged_places(trial)
    has_all_indices = unchanged is None and not trial.plain.inputs.is_padded
    counting = Counting(bool(with_gradients), unchanged, trial.plain.inputs.length if has_all_indices else None)
    search = ForwardSearch(plain, Pools(varied, _tolerance(outcome)), counting)
    stack = search.descend(plain[0])
    keeps_weights = trial.plain.driver is drivers.forward and trial.varied.prepare is None
    if keeps_weights and len(stack) > 1 and _cannot_mix(stack[-1], unchanged):
        stack.pop()  # so it was given the right values in the wrong places
    return _culprit(stack, search)


def _cannot_mix(call: LiveCall, unchanged: tuple[int, Sequence[int]] | None) -> bool:
    """Whether it is a plain layer of torch's that works on the last dim alone, and that is not the one that varies."""
    module = call.module
    is_plain = type(module) in _PER_VECTOR and not _torch.forward_hooks(module) and not _has_own_forward(module)
    widths = [port.value.shape[-1] for port in call.inputs.values()]
    return (
        is_plain
        and len(getattr(module, "normalized_shape", ())) <= 1
        and (unchanged is None or unchanged[0] not in widths)
    )


def _has_own_forward(module: nn.Module) -> bool:
    """Accelerate's wrapper only moves tensors, and says which method it stands for."""
    forward = vars(module).get("forward")
    return forward is not None and getattr(inspect.unwrap(forward), "__func__", None) is not type(module).forward


def _unchanged_places(trial: Trial) -> tuple[int, Sequence[int]] | None:
    """For a trial that only puts other data in some rows or positions."""
    inputs, part = trial.plain.inputs, trial.plain_part
    if part != trial.varied_part or inputs.data.shape != trial.varied.inputs.data.shape:
        return None
    if part.positions is not None:
        return inputs.length, part.positions
    return None if part.rows is None or len(part.rows) == inputs.rows else (inputs.rows, part.rows)


def _calls_with_gradients(comparer: Comparer, outcome: Outcome) -> list[LiveCall]:
    """Those of the plain job, with gradients from what was compared. None at all if the model allows no backward."""
    trial, name = outcome.trial, outcome.worst.name

    def backward(result: Any) -> None:
        compared = comparer.plain_part(trial, name, dict(tree.tensors(result, "output"))[name])
        weights = torch.arange(1, compared.numel() + 1, device=compared.device).remainder(997).sin() + 0.1
        measures.real(compared * weights.view(compared.shape)).nan_to_num(0, 0, 0).sum().backward()

    with suppress(SubjectError, UntestableError, RuntimeError):
        capture = ValueCapture(with_gradients=True, tracks_all=True)
        comparer.runner.run(trial.plain, listen=capture.listening, then=backward)
        calls = [call for call in capture.top_calls if not call.recomputed]
        if any(port.gradient is not None for call in value_search.all_calls(calls) if call.site for port in call.ports):
            return calls
    return []


def in_recomputation(comparer: Comparer, outcome: Outcome) -> Culprit:
    """Holds the calls that the varied job recomputes to those of its own forward."""
    first, again = _calls(comparer, outcome.trial.varied)
    search = ForwardSearch(again, Pools(first, _tolerance(outcome)), Counting(by_gradient=False))
    top = search.first_wrong(again)
    if top is None:
        return Culprit()
    if search.is_wrong(top, "inputs"):  # then it is the code around it that was recomputed otherwise
        callers = (
            call for call in value_search.all_calls(first) if any(each.path == top.path for each in call.children)
        )
        return _culprit(list(callers)[:1])
    return _culprit(search.descend(top), search)


def in_training(comparer: Comparer, outcome: Outcome) -> Culprit:
    """For a trial of two gradients: first in the forwards, and then from the loss backwards."""
    try:
        plain, varied = (_calls(comparer, job, True)[0] for job in (outcome.trial.plain, outcome.trial.varied))
    except SubjectError:
        return Culprit()
    search = ForwardSearch(plain, Pools(varied, _tolerance(outcome)), Counting(by_gradient=True, skips_scalars=True))
    if (top := search.first_wrong(plain)) is not None:
        return _culprit(search.descend(top), search)
    gradients = Pools(varied, _tolerance(outcome), gradients=True)
    stack = value_search.in_backward(plain, gradients)
    is_root = [call.site for call in stack] == [""]
    if is_root and value_search.is_wrong_gradient(stack[0], "outputs", gradients, with_scalars=True):
        return Culprit()  # the loss is weighted wrongly outside the model
    return _culprit(stack, search)


def owner_of(model: nn.Module, name: str) -> Culprit:
    """The module that holds a tensor."""
    parts = name.split(".")[:-1]
    stack = tuple(".".join(parts[:end]) for end in range(len(parts) + 1))
    return Culprit(stack, model.get_submodule(stack[-1]))
