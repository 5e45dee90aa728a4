"""Each weight that gets a gradient is moved by something."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakSet

import torch

from gradproof._numerics import measures
from gradproof._numerics.tolerances import training as rules
from gradproof._report import Finding, Kind
from gradproof._run.frames import Line
from gradproof._watch import samples
from gradproof._watch.events import Backward, Update
from gradproof._watch.findings import Problem
from gradproof._watch.law import Law
from gradproof._watch.registry import Model, Stepper, Weight
from gradproof._watch.samples import Sample

_MOST_NAMES = 4096


@dataclass
class _Idle:
    """A weight that gets gradients, that no optimizer has stepped, and that still has the `value` of step `since`."""

    value: Sample | None
    since: int
    line: Line | None
    holder: Stepper | None
    backwards: int = 0
    clearings: int = 0
    told: Finding | None = None
    is_settled: bool = False


class WeightsAreStepped(Law):
    """It judges by values, so a weight that is updated by hand, or copied from a master, needs no optimizer."""

    title = "each weight with a gradient is stepped"

    def start(self) -> None:
        self._idle: WeakKeyDictionary[Weight, _Idle] = WeakKeyDictionary()
        self._moving: WeakSet[Weight] = WeakSet()
        self._births: WeakKeyDictionary[Model, Counter[str]] = WeakKeyDictionary()

    def before_backward(self, backward: Backward) -> None:
        for weight, idle in self._idle.items() if backward.leaves else ():
            idle.clearings += weight in backward.leaves and self.run.ledger[weight].sample is None

    def after_backward(self, backward: Backward) -> None:
        if not backward.delivered:
            return
        self.tested = True
        held = {weight for stepper in self.run.registry.steppers if stepper.updates for weight in stepper.weights}
        weights = [w for w in self.run.registry.weights if w in backward.delivered and w not in held]
        weights = [weight for weight in weights if weight not in self._moving]
        for weight, value in zip(weights, samples.take([weight.tensor for weight in weights]), strict=True):
            self._note(weight, value, backward.line)
        if self._idle:
            self._judge(at_end=False)

    def _note(self, weight: Weight, value: Sample | None, line: Line | None) -> None:
        if weight not in self._idle:
            gradient = samples.plain(weight.tensor.grad)
            if value is None or gradient is None or not measures.any_nonzero(gradient):
                return
            self._idle[weight] = _Idle(value, self.clock.step, line, self._holder(weight))
            self._count_birth(weight, line)
        elif not samples.are_equal(value, self._idle[weight].value):
            self._moving.add(weight)
            self._release(weight, "moves after all")
            return
        self._idle[weight].backwards += 1

    def after_update(self, update: Update) -> None:
        for move in update.moves:
            self._release(move.weight, f"is stepped from step {self.clock.step} on")
            if move.weight.model is not None and move.weight.model in self._births:
                self._births[move.weight.model].pop(move.weight.name, None)

    def _release(self, weight: Weight, reason: str) -> None:
        idle = self._idle.pop(weight, None)
        if idle is not None and idle.told is not None and not any(o.told is idle.told for o in self._idle.values()):
            self.run.findings.withdraw(idle.told, f"{weight.name} {reason}.")

    def _count_birth(self, weight: Weight, line: Line | None) -> None:
        """A layer that is built in the forward is another weight in each step, under the same name."""
        births = Counter() if weight.model is None else self._births.setdefault(weight.model, Counter())
        if len(births) < _MOST_NAMES:
            births[weight.name] += 1
        if births[weight.name] == rules.IN_A_ROW and self.clock.step and self._holder(weight) is None:
            self._tell(
                [weight],
                lambda names: (
                    f"{names} is a new Parameter in each step, so it never learns. Build its layer once, in __init__."
                ),
                line,
            )

    def end_run(self, finished: bool) -> None:
        if finished:
            self._judge(at_end=True)

    def doubt(self) -> str | None:
        is_open = any(not idle.is_settled for idle in self._idle.values()) and self.clock.step <= rules.UNHELD_STEPS
        return "Some have not moved yet, and the run was too short to tell. Watch more steps." if is_open else None

    # The verdict

    def _judge(self, at_end: bool) -> None:
        open_ones = {weight: idle for weight, idle in self._idle.items() if not idle.is_settled and weight.model}
        if any(self.clock.step - idle.since <= rules.IDLE_OPTIMIZER_STEPS for idle in open_ones.values()):
            self.clock.look_again()
        due = [w for w, idle in open_ones.items() if self._has_waited(idle, rules.UNHELD_STEPS, at_end)]
        if not due:
            return
        if any(self._holder(weight) is None for weight in due):
            self.run.registry.find_older_optimizers(due)
        by_holder: dict[Stepper | None, list[Weight]] = {}
        for weight in due:
            # By the end of a function that trains, its optimizer is gone.
            by_holder.setdefault(self._idle[weight].holder if at_end else self._holder(weight), []).append(weight)
        for holder, weights in by_holder.items():
            if holder is None:
                self._judge_unheld(weights)
            elif not holder.updates and self._has_waited(self._idle[weights[0]], rules.IDLE_OPTIMIZER_STEPS, at_end):
                self._tell_idle_optimizer(holder, weights)

    def _has_waited(self, idle: _Idle, steps: int, at_end: bool) -> bool:
        """Where no optimizer steps at all, each clearing of the gradients stands for a step."""
        if at_end:
            return idle.backwards >= rules.FEWEST_BACKWARDS
        return min(idle.backwards, max(self.clock.step - idle.since, idle.clearings)) >= steps

    def _holder(self, weight: Weight) -> Stepper | None:
        for stepper in self.run.registry.steppers:
            if weight in (stepper.weights or self.run.registry.holdings(stepper)):
                return stepper
        return None

    def _judge_unheld(self, weights: list[Weight]) -> None:
        for weight in weights:
            self._idle[weight].is_settled = True
        active = [stepper for stepper in self.run.registry.steppers if stepper.updates]
        if not active:
            return
        held = [weight for stepper in active for weight in stepper.weights if weight.tensor.requires_grad]
        copies = [weight for weight in held if weight.model is None and weight.stepped and not weight.replaced]
        if copies and self._judge_copies(weights, copies):
            return
        is_stale = any(each.replaced or (not each.stepped and each.model is not weights[0].model) for each in held)
        trains_inputs = bool(copies) and all(weight.model is None for weight in held)
        for certain, group in self._by_certainty(weights, trains_inputs).items():
            self._tell(group, _why_unheld(group, is_stale, certain), active[-1].made_at, certain)

    def _by_certainty(self, weights: list[Weight], trains_inputs: bool) -> dict[bool, list[Weight]]:
        """A weight may be meant to stay fixed if it looks frozen, or if only inputs train, as in style transfer."""
        groups: dict[bool, list[Weight]] = {True: [], False: []}
        for weight in weights:
            may_be_meant = trains_inputs or self.run.looks_frozen(weight)
            groups[not may_be_meant].append(weight)
        return {certain: group for certain, group in groups.items() if group}

    def _judge_copies(self, weights: list[Weight], copies: list[Weight]) -> bool:
        """Whether the optimizer steps copies of these weights, as with float32 masters. They must be copied back."""
        if any(weight.model is weights[0].model for weight in self._moving):
            return True
        twins = {w: [each for each in copies if each.tensor.shape == w.tensor.shape] for w in weights}
        if not all(twins.values()):
            in_flat_copies = sum(each.tensor.numel() for each in copies if each.tensor.ndim == 1)
            return in_flat_copies >= sum(weight.tensor.numel() for weight in weights)
        if behind := [weight for weight in weights if not any(_is_copy(weight, each) for each in twins[weight])]:
            self._tell(
                behind,
                lambda names: (
                    f"The optimizer steps copies of {names}, and they are never copied back, so the model does not "
                    "change. Copy them into the model after each step, with copy_()."
                ),
                None,
                kind=Kind.LOST_UPDATE,
            )
        return True

    def _tell_idle_optimizer(self, holder: Stepper, weights: list[Weight]) -> None:
        def message(names: str) -> str:
            made = f"made at {holder.made_at} " if holder.made_at else ""
            return f"The optimizer {made}that holds {names} never steps, although gradients arrive. Call its step()."

        self._tell(weights, message, None)

    def _tell(
        self,
        weights: list[Weight],
        message: Callable[[str], str],
        line: Line | None,
        certain: bool = True,
        kind: Kind = Kind.NEVER_STEPPED,
    ) -> None:
        first = self._idle[weights[0]]
        problem = Problem(
            kind=kind,
            message=message,
            line=line or first.line,
            phase="update",
            certain=certain,
            weights=weights,
            step=first.since,
            key=weights[0].name.rpartition(".")[0],
        )
        finding = self.tell(problem)
        for weight in weights:
            self._idle[weight].told, self._idle[weight].is_settled = finding, True


def _why_unheld(weights: list[Weight], is_stale: bool, certain: bool) -> Callable[[str], str]:
    if not certain:
        cause = "If they are meant to stay fixed, requires_grad_(False) saves their gradients."
    elif not weights[0].registered:
        cause = (
            "They are kept in a plain list or dict, which parameters() leaves out. Use nn.ModuleList or nn.ModuleDict."
        )
    elif is_stale:
        cause = (
            "The optimizer holds other tensors, which get no gradient. Build it after layers are replaced, copied or "
            "loaded."
        )
    else:
        cause = "Add them with add_param_group(), or freeze them with requires_grad_(False) if that is meant."
    return lambda names: f"No optimizer holds {names}, so gradients arrive and nothing changes. {cause}"


def _is_copy(weight: Weight, master: Weight) -> bool:
    own, other = samples.take([weight.tensor, master.tensor])
    if own is None or other is None:
        return True
    return samples.are_equal(own, torch.from_numpy(other).to(weight.tensor.dtype.to_real()).double().numpy())
