"""Brings the shared state up to date at each event of the run, and then tells the laws.

`observer.py` calls these methods, each so that an error in it cannot reach the training.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradproof import _torch
from gradproof._run import frames, tree
from gradproof._run.capture import grad_mode
from gradproof._watch import samples
from gradproof._watch.events import Backward, Clip, Forward, Move, Update, rng_states, tensors_in
from gradproof._watch.flow import Flow, Op
from gradproof._watch.graph import Graph
from gradproof._watch.history import History
from gradproof._watch.law import Law, WatchedRun
from gradproof._watch.registry import Site, Stepper, Weight
from gradproof._watch.samples import Reading

_MOST_FORWARDS = 16
_MOST_SCALED_LOSSES = 8
_MOST_INPUTS = 4
_MOST_SETUPS = 256
_MOST_LOSSES = 256
"""Of one step. A loop that never steps would otherwise keep them all."""

Event = Callable[..., None]
"""A method of `Law`."""


class Dispatcher:
    """Knows the present step.

    Attributes:
        on_step_end: Called before the laws judge a step, and `on_step_start` once the next has begun.
        backwards: How many the run has had.
    """

    def __init__(self, run: WatchedRun, laws: Sequence[Law], history: History) -> None:
        self.run = run
        self.on_step_end: Callable[[], None] = lambda: None
        self.on_step_start: Callable[[], None] = lambda: None
        self.backwards = 0
        self._laws = laws
        self._listeners: dict[tuple[Event, bool], list[Law]] = {}
        self._history = history
        self._forwards: deque[Forward] = deque(maxlen=_MOST_FORWARDS)
        self._first_since_backward: Forward | None = None
        self._scaled: deque[tuple[int, GradScaler, Tensor]] = deque(maxlen=_MOST_SCALED_LOSSES)
        self._setups: set[Any] = set()
        self._losses = 0
        self._has_digest = self._has_updated = False

    def _hearing(self, event: Event) -> Sequence[Law]:
        """The laws that override an event, and are awake. Calling all of them would show in the time of a step."""
        if self.run.spoiled:
            return ()
        key = event, self.run.clock.began_looking
        if key not in self._listeners:
            awake = [law for law in self._laws if self.run.clock.began_looking or not law.only_in_looks]
            self._listeners[key] = [law for law in awake if getattr(type(law), event.__name__) is not event]
        return self._listeners[key]

    @property
    def looking(self) -> bool:
        """Whether values are read now."""
        return self.run.clock.looking and not self.run.spoiled

    # Forwards

    def begin_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Forward | None:
        """None for a module without weights."""
        if _torch.in_transform() or _torch.is_tracing():
            return None
        site = self.run.registry.meet(module)
        if site is None:
            self._keep_for_rerun(module, args, kwargs)
            return None
        forward = _describe(module, site, args, kwargs)
        if self.looking or not forward.builds_graph:
            forward.position = frames.position()
        if forward.builds_graph:
            self._note_setup(id(site.model), site.path, forward.training)
            if self.looking or not self._has_digest:
                forward.digest = samples.digest([each for each in forward.inputs if each.is_leaf][:_MOST_INPUTS])
                self._has_digest = self._has_digest or forward.digest is not None
        return forward

    def _keep_for_rerun(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """NaN may be born in a model's part without weights, or in a loss. A transform of the data is neither."""
        site = self.run.registry.site(module)
        if site is None and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            site = Site.outside_models(module)
        if site is not None and torch.is_grad_enabled():
            self._forwards.append(_without_graphs(_describe(module, site, args, kwargs)))

    def end_forward(self, forward: Forward) -> None:
        """The call has returned."""
        forward.nodes = range(forward.nodes.start, _torch.last_node_number() + 1)
        for law in self._hearing(Law.after_forward):
            law.after_forward(forward)
        if forward.builds_graph:
            self._forwards.append(_without_graphs(forward))
            self._first_since_backward = self._first_since_backward or forward

    def on_op(self, op: Op, inputs: list[Tensor], result: Tensor) -> None:
        """A deep look has seen a function."""
        for law in self._hearing(Law.on_op):
            law.on_op(op, inputs, result)

    def _note_setup(self, *setup: Any) -> None:
        if setup not in self._setups and len(self._setups) < _MOST_SETUPS:
            self._setups.add(setup)
            self.run.clock.note_change()

    # Backwards

    def note_scaled(self, scaler: GradScaler, loss: Any, scaled: Any) -> None:
        """A scaler has multiplied a loss."""
        if scaler.is_enabled() and isinstance(scaled, Tensor) and scaled.grad_fn is not None:
            self._scaled.append((_torch.node_number(scaled.grad_fn), scaler, loss.detach()))

    def begin_backward(self, roots: list[Tensor], flow: Flow | None) -> Backward:
        """A backward that accumulates is about to run."""
        self.backwards += 1
        self.run.clock.count_backward()
        graph = Graph.behind(roots) if self.looking else None
        scaler, loss = self._unscaled(roots, graph)
        backward = Backward(self._read(loss), scaler, list(self._forwards), frames.own_line(), graph)
        if graph is not None:
            self._read_graph(backward, graph)
            if flow is not None and not flow.is_full and len(roots) == 1:
                backward.flow, backward.root = flow, flow.op_of(roots[0])
            self.run.ledger.reconcile()
        elif backward.is_non_finite and not self.run.spoiled:
            backward.graph = Graph.behind(roots)
        self._keep_loss(loss)
        for law in self._hearing(Law.before_backward):
            law.before_backward(backward)
        backward.graph = None
        return backward

    def _unscaled(self, roots: list[Tensor], graph: Graph | None) -> tuple[GradScaler | None, Reading | None]:
        """The scaler that has multiplied the loss, and the loss before that."""
        if self._scaled:
            own = {_torch.node_number(root.grad_fn) for root in roots if root.grad_fn is not None}
            for numbers in (own, () if graph is None else graph.numbers):
                for number, scaler, loss in reversed(self._scaled):
                    if number in numbers:
                        return scaler, samples.reading(loss)
        return None, samples.reading(roots[0]) if len(roots) == 1 else None

    def _read_graph(self, backward: Backward, graph: Graph) -> None:
        leaves = graph.leaves()
        weights = self.run.registry.find(leaf.tensor for leaf in leaves)
        backward.position = frames.position()
        backward.leaves = {weight: leaf for weight, leaf in zip(weights, leaves, strict=True) if weight is not None}
        # Checkpointing makes a frozen embedding's output require a gradient, which nobody reads.
        inputs = {id(each) for forward in self._forwards for each in forward.inputs}
        others = [leaf.tensor for weight, leaf in zip(weights, leaves, strict=True) if weight is None]
        backward.has_other_leaves = any(id(each) in inputs or not self._is_made_in_model(each) for each in others)

    def _is_made_in_model(self, leaf: Tensor) -> bool:
        return any(leaf.shape[:-1] == each.shape for forward in self._forwards for each in forward.inputs)

    def _keep_loss(self, loss: Reading | None) -> None:
        """Only those before the step's first update: later ones are a closure's repeats, or another model's."""
        if loss is not None and not self._has_updated and self._losses < _MOST_LOSSES:
            self._losses += 1
            self.run.readings.later(loss, functools.partial(self._take_loss, self.run.clock.step))

    def _take_loss(self, step: int, loss: float) -> None:
        self._history.add_loss(step, loss)
        for law in self._hearing(Law.on_loss):
            law.on_loss(step, loss)

    def end_backward(self, backward: Backward) -> None:
        """It has run."""
        if backward.position is not None:
            first = self._first_since_backward
            backward.delivered = self.run.ledger.deliver(backward, None if first is None else first.batch).weights
        self._first_since_backward = None
        for law in self._hearing(Law.after_backward):
            law.after_backward(backward)

    # Between the backward and the update

    def note_clearing(self) -> None:
        """A `zero_grad` is about to run, in a look."""
        self.run.ledger.note_clearing(frames.own_line())

    def before_clip(self, tensors: list[Tensor], limit: Any) -> None:
        """Gradients are about to be clipped, in a look."""
        weights = [weight for weight in self.run.registry.find(tensors) if weight is not None]
        if weights or not tensors:
            self.run.ledger.reconcile(weights)
            clip = Clip(weights, float(limit), frames.own_line())
            for law in self._hearing(Law.before_clip):
                law.before_clip(clip)

    def before_unscale(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        """A scaler is about to unscale gradients or to step on them, in a look."""
        stepper = self.run.registry.stepper(optimizer)
        self.run.ledger.reconcile(self.run.registry.holdings(stepper))
        for law in self._hearing(Law.before_unscale):
            law.before_unscale(stepper, scaler)

    def after_unscale(self, optimizer: Optimizer) -> None:
        """It has unscaled them, in a look."""
        self.run.ledger.unscale(self.run.registry.stepper(optimizer).weights)

    def after_scheduler(self, scheduler: LRScheduler) -> None:
        """A scheduler has stepped."""
        line = frames.own_line()
        for law in self._hearing(Law.after_scheduler):
            law.after_scheduler(scheduler, line)

    def on_seed(self) -> None:
        """`manual_seed` is running."""
        line = frames.own_line()
        for law in self._hearing(Law.on_seed):
            law.on_seed(line)

    # Updates

    def note_optimizer(self, optimizer: Optimizer) -> None:
        """An optimizer has been made."""
        stepper = self.run.registry.stepper(optimizer, made_here=True)
        if self.run.clock.step == 0:
            self.run.clock.expect(stepper)

    def take_turn(self, optimizer: Optimizer) -> Stepper | None:
        """An optimizer's step has been called. None if the user did not ask to watch it."""
        stepper = self.run.registry.stepper(optimizer)
        if not self.run.registry.counts(stepper):
            stepper.updates += 1
            self.run.has_other_steps = True
            return None
        if self.run.clock.has_updated(stepper):
            self._end_step()
        return stepper

    def begin_update(self, optimizer: Optimizer, stepper: Stepper, scaler: GradScaler | None, skipped: bool) -> Update:
        """The optimizer has its gradients: at once, or when its closure has returned."""
        self._has_updated = True
        groups = optimizer.param_groups
        self._note_setup(id(stepper), sum(len(group["params"]) for group in groups), self._count_trainable())
        rates = [self._read(group.get("lr")) for group in groups]
        # A fused optimizer is told to skip by a flag on the device.
        skipped = skipped or (scaler is not None and bool(self._read(getattr(optimizer, "found_inf", None))))
        moves = self._begin_moves(stepper) if self.looking else []
        update = Update(optimizer, stepper, frames.own_line(), rates, moves, scaler, skipped)
        for law in self._hearing(Law.before_update):
            law.before_update(update)
        return update

    def _count_trainable(self) -> int:
        return sum(weight.tensor.requires_grad for weight in self.run.registry.weights)

    def _read(self, number: Any) -> float | None:
        if isinstance(number, Tensor):
            return float(number) if self.looking else samples.peek(number)
        return float(number) if isinstance(number, int | float) else None

    def _begin_moves(self, stepper: Stepper) -> list[Move]:
        self.run.readings.flush()
        held = {weight: group for weight, group in self.run.registry.holdings(stepper).items() if weight.tensor.is_leaf}
        self.run.ledger.reconcile(held)
        norms = samples.norms([weight.tensor.grad for weight in held])
        values = samples.take([weight.tensor for weight in held])
        return [
            Move(weight, group, self.run.ledger[weight].sample, norm, value)
            for (weight, group), norm, value in zip(held.items(), norms, values, strict=True)
        ]

    def before_further_closure(self, update: Update) -> None:
        """The optimizer evaluates again within its step, so it has used the gradients of the last evaluation."""
        if update.moves:
            self.run.ledger.use(update.stepper)

    def end_update(self, update: Update) -> None:
        """The optimizer has returned."""
        if update.moves:
            weights: list[Weight] = [move.weight for move in update.moves]
            for move, value in zip(update.moves, samples.take([weight.tensor for weight in weights]), strict=True):
                move.after = value
                move.weight.stepped = move.weight.stepped or move.has_gradient
            self.run.ledger.use(update.stepper)
            self.run.registry.note_trained(weights)
        update.stepper.updates += 1
        self.run.has_stepped = True
        self._history.add_update(self.run.clock.step, update)
        for law in self._hearing(Law.after_update):
            law.after_update(update)
        if self.run.clock.count_update(update.stepper):
            self._end_step()

    def _end_step(self) -> None:
        self.on_step_end()
        if self.run.clock.looking:
            self.run.readings.flush()
        for law in self._hearing(Law.end_step):
            law.end_step()
        self._forwards.clear()
        self._scaled.clear()
        self._first_since_backward, self._losses = None, 0
        self._has_digest = self._has_updated = False
        was_looking = self.run.clock.looking
        self.run.clock.advance()
        if self.run.clock.looking and not was_looking:
            self.run.registry.refresh()
        elif was_looking and not self.run.clock.looking:
            self.run.ledger.forget()
        self.on_step_start()

    def end_run(self, finished: bool) -> None:
        """The watch is over."""
        self.run.readings.flush()
        for law in () if self.run.spoiled else self._laws:
            law.end_run(finished)
        for law in self._laws:
            law.close()
        self._forwards.clear()
        self._scaled.clear()
        self._first_since_backward = None


def _describe(module: nn.Module, site: Site, args: Any, kwargs: Any) -> Forward:
    inputs = tensors_in((args, kwargs))
    return Forward(
        module=module,
        site=site,
        args=args,
        kwargs=kwargs,
        inputs=inputs,
        training=_torch.unwrapped(module).training,
        grad=grad_mode(),
        autocast=_torch.autocast_dtypes(),
        rng_states=rng_states(inputs[0].device if inputs else torch.device("cpu")),
        line=frames.own_line(),
        nodes=range(_torch.last_node_number() + 1, 0),
    )


def _without_graphs(forward: Forward) -> Forward:
    """A forward is kept in case it must be run again, and must not keep alive the graphs of earlier ones."""
    if any(each.grad_fn is not None for each in forward.inputs):
        arguments = (forward.args, forward.kwargs)
        forward.args, forward.kwargs = tree.replace(arguments, _cut_loose)
        forward.inputs = list(map(_cut_loose, forward.inputs))
    return forward


def _cut_loose(tensor: Tensor) -> Tensor:
    return tensor if tensor.grad_fn is None else tensor.detach().requires_grad_()
