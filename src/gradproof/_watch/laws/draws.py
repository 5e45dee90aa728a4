"""Training draws new random numbers in each step, and evaluation depends on none."""

import math
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._report import Kind
from gradproof._run import memory
from gradproof._run.frames import Line
from gradproof._watch import dependence, samples
from gradproof._watch.events import Backward, Forward, Update, rng_states
from gradproof._watch.findings import Problem
from gradproof._watch.flow import Op
from gradproof._watch.law import Law
from gradproof._watch.rerun import CannotRerunError

_REMEMBERED_STEPS = 256
_FEWEST_REPEATS = 3
_MOST_TRIES = 2
_MOST_DRAWS = 64
_FEWEST_NUMBERS = 8
_SAMPLERS = ("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "normal", "uniform")

State = tuple[memory.Fingerprint, ...]


def _fingerprint(states: dict[str, Tensor]) -> State:
    return tuple(memory.fingerprint(state.untyped_storage()) for state in states.values())


class DrawsMoveOn(Law):
    """A step repeats an earlier one's draws if it drew something, and left the generators in the same state."""

    title = "random draws do not repeat"
    only_in_looks = False
    untested = "Training drew no random numbers."

    def start(self) -> None:
        self._device = torch.device("cpu")
        self._start: State | None = None
        self._ends: deque[tuple[int, State]] = deque(maxlen=_REMEMBERED_STEPS)
        self._stepper = 0
        self._seeded = False
        self._seed_line: Line | None = None
        self._line: Line | None = None
        self._repeats: list[int] = []
        self._draws: dict[Op, samples.Reading] = {}
        self._first_draws: dict[Line | None, tuple[int, float]] = {}

    def on_op(self, op: Op, inputs: list[Tensor], result: Tensor) -> None:
        """A generator of the user's own shows only in what it draws."""
        if op.name in _SAMPLERS and math.prod(op.shape) >= _FEWEST_NUMBERS and len(self._draws) < _MOST_DRAWS:
            digest = samples.digest([result])
            self._draws.update({} if digest is None else {op: digest})

    def before_backward(self, backward: Backward) -> None:
        if backward.root is None or not self._draws:
            return
        for op in filter(self._draws.__contains__, backward.root.ancestors()):
            digest = float(self._draws.pop(op))
            step, first = self._first_draws.setdefault(op.line, (self.clock.step, digest))
            if step < self.clock.step and digest == first:
                self._tell("This line seeds its generator anew, or something before it does.", op.line, self.clock.step)

    def on_seed(self, line: Line | None) -> None:
        self._seeded, self._seed_line = True, line

    def after_forward(self, forward: Forward) -> None:
        if not forward.builds_graph:  # what an evaluation draws or seeds is not this step's
            self._start, self._seeded = None, False
            return
        self._line = forward.line
        self._device = forward.inputs[0].device if forward.inputs else self._device
        if self._start is None:
            self._start = _fingerprint(forward.rng_states)

    def before_update(self, update: Update) -> None:
        self._stepper = id(update.stepper)

    def end_step(self) -> None:
        self._draws = {}
        states = rng_states(self._device)
        end = _fingerprint(states)
        has_drawn = self._has_drawn_since_seeding(states) if self._seeded else self._start not in (None, end)
        self._start, self._seeded = end, False
        if not has_drawn:
            return
        self.tested = True
        if (self._stepper, end) not in self._ends:
            self._ends.append((self._stepper, end))
        elif len(self._repeats) < _FEWEST_REPEATS:
            self._repeats.append(self.clock.step)
            if len(self._repeats) == _FEWEST_REPEATS:
                cause = "Something seeds the global generator within the loop."
                self._tell(cause, self._seed_line or self._line, self._repeats[0])

    def _has_drawn_since_seeding(self, states: dict[str, Tensor]) -> bool:
        fresh = {kind: torch.Generator(kind).manual_seed(torch.initial_seed()).get_state() for kind in states}
        return _fingerprint(fresh) != _fingerprint(states)

    def _tell(self, cause: str, line: Line | None, step: int) -> None:
        message = (
            f"Training draws the same random numbers as in earlier steps, so its noise or sampling repeats. {cause} "
            "Seed once, before the loop, and give validation a torch.Generator of its own."
        )
        if not self.told:
            self.tell(
                Problem(kind=Kind.REPEATED_DRAWS, message=message, line=line, phase="forward", certain=False, step=step)
            )


class EvalIsDeterministic(Law):
    """A draw may be harmless, as for a layer that eval mode never drops. Two reruns show whether it matters."""

    title = "eval mode is not random"
    only_in_looks = False
    untested = "No model was called in eval mode."

    def start(self) -> None:
        self._tries = _torch.WeakIdKeyDictionary()

    def after_forward(self, forward: Forward) -> None:
        if forward.training or forward.builds_graph or self._tries.get(forward.module, 0) >= _MOST_TRIES:
            return
        self.tested = True
        device = forward.inputs[0].device if forward.inputs else torch.device("cpu")
        if _fingerprint(rng_states(device)) == _fingerprint(forward.rng_states):
            return
        self._tries[forward.module] = self._tries.get(forward.module, 0) + 1
        with suppress(CannotRerunError):
            change = dependence.Change(other_seed=True)
            if dependence.effect(forward, change).leaks:
                self._tell(forward, dependence.locate(forward, change).module)

    def _tell(self, forward: Forward, module: nn.Module | None) -> None:
        site = (None if module is None else self.run.registry.site(module)) or forward.site
        if module is not None and module.training:
            advice = "It is still in train mode: call eval() on it, or register it so that model.eval() reaches it."
        else:
            advice = "Unless that is meant, draw only if self.training, as in F.dropout(x, p, training=self.training)."
        problem = Problem(
            kind=Kind.RANDOM_IN_EVAL,
            message=lambda name: f"In eval mode the output depends on random numbers that {name} draws. {advice}",
            line=dependence.own_code(module) or forward.line,
            phase="forward",
            certain=False,
            sites=[site],
        )
        self.tell(problem)
