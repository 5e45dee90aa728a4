"""Runs a job in the live shadow. Each starts from the state in which the user handed over the model."""

import functools
import itertools
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._invariants.inputs import Inputs, named_tensors
from gradproof._invariants.trials import Job
from gradproof._numerics import folding, measures
from gradproof._run import memory, progress, scratch, tree, user_code, zero_weights
from gradproof._run.guard import Guard
from gradproof._shadow.live import LiveShadow, WideCopies, address
from gradproof._shadow.wide_on_access import WideOnAccess

_ATTRIBUTE_DEPTH = 3
_WIDE_SETS = 3
"""The weights, and the gradients of the two jobs of a trial."""
_USERS_FUNCTIONS = ("decode", "accumulate", "loss")

Listen = Callable[[nn.Module], AbstractContextManager[Any]]
"""Gets the model that is about to run, and gives a context to run it in."""


class Jitter(NamedTuple):
    """The share of their rounding by which stored values are moved, and whether those in `state_dict()` are spared."""

    share: float
    spares_saved: bool = False


NO_JITTER = Jitter(0.0)


class ModuleCall(NamedTuple):
    """A call, with the shape of its first tensor."""

    module: nn.Module
    shape: tuple[int, ...]


@dataclass(eq=False)
class Result:
    """The tensors that a job returned, by name, and what the live shadow noticed.

    Attributes:
        unread: The names of the inputs that no operator read.
        folded: The names of the outputs that are only the folds of large gradients.
    """

    outputs: dict[str, Tensor]
    eps: float
    has_drawn: bool
    has_recomputed: bool
    unread: set[str]
    calls: list[ModuleCall]
    folded: set[str]


class Runner:
    """Runs one model.

    Attributes:
        is_exact: False keeps the model's own dtypes, for one that cannot run in float64.
        zero_weights: Values for the trainable weights that are all zero, which would hide whatever lies before them.
        wakes_zeros: Whether runs get those values.
    """

    def __init__(self, model: nn.Module, guard: Guard, seed: int) -> None:
        self.model = model
        self.is_exact = True
        self.wakes_zeros = False
        self._guard = guard
        self._copies = WideCopies()
        self._large = _large_weights(model)
        self._spares: dict[bool, bool] = {}  # for jobs with gradients and without: whether large weights stay narrow
        guard.keep(model)
        generator = torch.Generator().manual_seed(seed)
        zeros = {name: each for name, each in model.named_parameters() if each.requires_grad}
        zeros = {name: each for name, each in zeros.items() if zero_weights.is_zero(each)}
        self.zero_weights = {name: zero_weights.random_like(each.detach(), generator) for name, each in zeros.items()}

    def run(
        self,
        job: Job,
        *,
        jitter: Jitter = NO_JITTER,
        listen: Listen | None = None,
        then: Callable[[Any], None] | None = None,
    ) -> Result:
        """Raises `SubjectError`. `then` gets the driver's result while the shadow is up, and turns gradients on.

        The large weights of a large model are widened only while they are in use. The first job of its kind shows
        whether the model puts up with that.
        """
        attempt = functools.partial(self._run, job, jitter, listen, then)
        if not (self.is_exact and self._large) or callable(job.options.get("accumulate")):  # that may use `.grad`
            return attempt(spares=False)
        if job.has_gradients in self._spares:
            return attempt(spares=self._spares[job.has_gradients])
        with suppress(user_code.SubjectError):
            result = attempt(spares=True)
            self._spares[job.has_gradients] = True
            return result
        result = attempt(spares=False)
        self._spares[job.has_gradients] = False
        return result

    def unfold_gradients(self, what: str) -> None:
        """From now on jobs give every element of their gradients. `what` says why that is needed."""
        size = _WIDE_SETS * torch.float64.itemsize * sum(weight.numel() for weight in self._large)
        memory.require(size, self._large[0].device, what, "Check a copy of the model that has fewer layers.")
        self._spares[True] = False

    def _run(
        self, job: Job, jitter: Jitter, listen: Listen | None, then: Callable[[Any], None] | None, *, spares: bool
    ) -> Result:
        self._guard.reset()
        model = self._prepared(job)
        narrow = _large_weights(model) if spares else []
        # What `prepare` has written to the model is not in the copies that are kept.
        copies = (self._copies if job.prepare is None else WideCopies()) if self.is_exact else None
        shadow = LiveShadow(copies, fix_draws=not job.real_draws, jitter=jitter.share)
        args, kwargs = _handed_over(job.inputs, shadow)
        options = _handed_over(dict(job.options), shadow)
        given = {name: address(tensor) for name, tensor in named_tensors(args, kwargs).items()}
        states = _other_generators()
        steady = set(map(address, _saved_tensors(model))) if jitter.spares_saved else set()
        on_access = _spare(narrow, shadow, job)
        with _plainly(job.has_gradients or then is not None), shadow.running(_stored_tensors(model, narrow), steady):
            self._wake_zeros()
            listening = nullcontext() if listen is None else listen(model)
            with on_access.installed(model), _noting_calls(model) as calls, listening:
                result = user_code.forward(job.driver, (model, args, kwargs), options, _culprit_of_error(job))
                if then is not None:
                    then(result)
        folded = _put_in_folds(result, on_access.by_name(model))
        has_drawn = shadow.has_drawn or _other_generators() != states
        unread = {name for name, place in given.items() if place not in shadow.read}
        return Result(self._outputs(result), shadow.eps, has_drawn, shadow.has_recomputed, unread, calls, folded)

    def reset(self) -> None:
        """Undo the last run, so that the model can be looked at."""
        self._guard.reset()

    def _prepared(self, job: Job) -> nn.Module:
        if job.prepare is None:
            return self.model
        model: nn.Module = user_code.forward(job.prepare, (self.model,), job.prepare_options, "Reloading")
        self._guard.reseed()
        return model

    def _wake_zeros(self) -> None:
        for name, values in self.zero_weights.items() if self.wakes_zeros else ():
            self.model.get_parameter(name).data.copy_(values)

    def _outputs(self, result: Any) -> dict[str, Tensor]:
        """A real run's may lie in the model's own memory, which the next run resets."""
        tensors = [(name, measures.dense(each.detach())) for name, each in tree.tensors(result, "output")]
        return {name: each if self.is_exact else each.clone() for name, each in tensors if _torch.is_dense(each)}


@contextmanager
def _plainly(with_gradients: bool) -> Iterator[None]:
    """The model's warnings would be about inputs that the user never gave it."""
    with (
        _torch.eager_if_compiled(),
        _torch.no_fused_transformers(),
        torch.inference_mode(False),
        torch.set_grad_enabled(with_gradients),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@contextmanager
def _noting_calls(model: nn.Module) -> Iterator[list[ModuleCall]]:
    paths = {module: path for path, module in model.named_modules()}
    calls: list[ModuleCall] = []

    def around(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        shapes = (tuple(each.shape) for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        calls.append(ModuleCall(module, next(shapes, ())))
        progress.reach([paths.get(module, "")])
        return call(*args, **kwargs)

    with _torch.MODULE_CALLS.installed(around):
        yield calls


def _culprit_of_error(job: Job) -> str:
    functions = [f"{key}=" for key, value in job.options.items() if key in _USERS_FUNCTIONS and callable(value)]
    return " or ".join(["The model", *functions])


def _handed_over(value: Any, shadow: LiveShadow) -> Any:
    """With each `Inputs` as fresh args and kwargs, which the model may change as it likes."""
    if isinstance(value, Inputs):
        return tree.snapshot((value.args, value.kwargs), shadow.own_copy)
    if isinstance(value, dict):
        return {key: _handed_over(each, shadow) for key, each in value.items()}
    return [_handed_over(each, shadow) for each in value] if isinstance(value, list) else value


def _spare(weights: list[Tensor], shadow: LiveShadow, job: Job) -> WideOnAccess:
    """Get some weights ready to stay narrow. The shadow widens them as they are read, unless they need a gradient."""
    if job.has_gradients:
        return WideOnAccess(shadow, [weight for weight in weights if weight.requires_grad])
    for weight in weights:
        weight.requires_grad_(False)  # a backward would give it a float64 gradient, which autograd refuses
    return WideOnAccess(shadow, [])


def _put_in_folds(result: Any, folds: dict[str, Tensor]) -> set[str]:
    """Replace gradients in the result of a job that has them. Returns the names of those outputs."""
    if folds:
        result["gradient"].update(folds)
    return {name for name, _ in tree.tensors({"gradient": folds}, "output")}


def _large_weights(model: nn.Module) -> list[Tensor]:
    """Those that are not worth holding in float64. One that is all zero may get other values for a run."""
    weights: list[Tensor] = [
        each for each in model.parameters() if _torch.is_dense(each) and each.dtype != torch.float64
    ]
    large = [each for each in weights if folding.can_fold(each.shape, each.dtype) and not zero_weights.is_zero(each)]
    return large if scratch.is_large(large) else []


def _stored_tensors(model: nn.Module, left_out: list[Tensor]) -> list[Tensor]:
    """Its weights and buffers, and the tensors in its attributes, such as a cache."""
    attributes = (value for module in model.modules() for value in _torch.plain_attributes(module).values())
    parts = (part for value in attributes for _, part in tree.walk(value, depth=_ATTRIBUTE_DEPTH))
    tensors = (each for each in itertools.chain(model.parameters(), model.buffers(), parts) if isinstance(each, Tensor))
    skipped = set(left_out)
    return [each for each in tensors if each not in skipped]


def _saved_tensors(model: nn.Module) -> list[Tensor]:
    saved = model.state_dict().keys()
    return [*model.parameters(), *(buffer for name, buffer in model.named_buffers() if name in saved)]


def _other_generators() -> tuple[Any, ...]:
    """The states of Python's and NumPy's."""
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]
