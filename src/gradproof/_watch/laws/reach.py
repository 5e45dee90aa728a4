"""Each trainable weight that the loss depends on gets a gradient."""

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gradproof._numerics.tolerances import training as rules
from gradproof._report import Finding, Kind
from gradproof._run.frames import Line
from gradproof._watch import samples
from gradproof._watch.events import Backward, Move, Update
from gradproof._watch.findings import Problem
from gradproof._watch.flow import Flow, Op
from gradproof._watch.law import Law
from gradproof._watch.registry import Weight
from gradproof._watch.samples import Sample


class _Path(NamedTuple):
    """How a weight's values get to the loss.

    Attributes:
        advice: Words for where the gradient stops on the way back, and `line` that place.
        is_target: They meet no trained layer on the way, like the targets from a second network.
        under_no_grad: Its module ran with gradients off.
    """

    advice: str
    line: Line | None
    is_target: bool
    under_no_grad: bool


@dataclass
class _Absence:
    """A weight has had no gradient in the updates since step `since`, and has kept its `value`."""

    value: Sample | None
    since: int
    updates: int = 0
    path: _Path | None = None
    is_unused: bool = False
    is_settled: bool = False
    told: Finding | None = None


class GradientsReachWeights(Law):
    """A weight that the loss does not depend on, such as an unused head, is fine. Only the flow tells the two apart."""

    title = "each weight that the loss depends on gets a gradient"

    def start(self) -> None:
        self._absent: WeakKeyDictionary[Weight, _Absence] = WeakKeyDictionary()
        self._backwards: list[tuple[Flow, Op]] = []

    def before_backward(self, backward: Backward) -> None:
        if backward.flow is not None and backward.root is not None:
            self._backwards.append((backward.flow, backward.root))

    def end_step(self) -> None:
        self._backwards = []

    def before_update(self, update: Update) -> None:
        # A step without any gradient is for the laws about clearing and about stale optimizers.
        was_cleared = any(self.run.ledger[move.weight].lost for move in update.moves)
        if not update.moves or (was_cleared and not any(move.has_gradient for move in update.moves)):
            return
        self.tested = True
        for move in update.moves:
            self._note(move)
        open_ones = {move.weight: each for move in update.moves if (each := self._absent.get(move.weight))}
        open_ones = {weight: each for weight, each in open_ones.items() if not each.is_settled}
        if open_ones and self._backwards:
            self._trace(open_ones)
        self._judge(open_ones, update)

    def _note(self, move: Move) -> None:
        weight, absence = move.weight, self._absent.get(move.weight)
        was_dropped = bool(self.run.ledger[weight].lost)  # the user's own way to freeze it
        if move.has_gradient or was_dropped or not weight.tensor.requires_grad or move.before is None:
            if absence is not None:
                self._release(weight, absence, f"gets a gradient, or is frozen, from step {self.clock.step} on")
        elif absence is None:
            self._absent[weight] = _Absence(move.before, self.clock.step, updates=1)
        elif not samples.are_equal(move.before, absence.value):  # such as a moving average
            absence.is_settled = True
        else:
            absence.updates += 1

    def _release(self, weight: Weight, absence: _Absence, reason: str) -> None:
        del self._absent[weight]
        if absence.told is not None and not any(each.told is absence.told for each in self._absent.values()):
            self.run.findings.withdraw(absence.told, f"{weight.name} {reason}.")

    def _trace(self, open_ones: dict[Weight, _Absence]) -> None:
        paths = {weight: path for flow, root in self._backwards for weight, path in _paths(flow, root).items()}
        is_complete = all(flow.complete for flow, _ in self._backwards)
        for weight, absence in open_ones.items():
            absence.path = paths.get(weight, absence.path)
            absence.is_unused = absence.path is None and is_complete

    def _judge(self, open_ones: dict[Weight, _Absence], update: Update) -> None:
        groups: dict[tuple[str, Line | None, bool], list[Weight]] = {}
        for weight, absence in open_ones.items():
            if absence.path is not None and absence.updates >= rules.CUT_STEPS:
                is_meant = absence.path.is_target or (absence.path.under_no_grad and self.run.looks_frozen(weight))
                groups.setdefault((absence.path.advice, absence.path.line, not is_meant), []).append(weight)
            elif absence.path is not None:
                self.clock.look_again()
            elif not absence.is_unused and absence.updates <= rules.CUT_STEPS:
                # Layers that are skipped at random would ask for many deep looks, so this waits a little.
                self.clock.look_deeply() if absence.updates >= rules.IN_A_ROW else self.clock.look_again()
        for (advice, line, certain), weights in groups.items():
            self._tell(weights, advice, line or update.line, certain)

    def _tell(self, weights: list[Weight], advice: str, line: Line | None, certain: bool) -> None:
        problem = Problem(
            kind=Kind.CUT_GRADIENT,
            message=lambda names: (
                f"The loss depends on {names}, which the optimizer holds, but no gradient arrives. {advice}"
            ),
            line=line,
            phase="backward",
            certain=certain,
            weights=weights,
            step=self._absent[weights[0]].since,
            key=advice,
        )
        finding = self.tell(problem)
        for weight in weights:
            self._absent[weight].told, self._absent[weight].is_settled = finding, True

    def doubt(self) -> str | None:
        open_ones = {w: each for w, each in self._absent.items() if not each.is_settled and not each.is_unused}
        for weight, absence in open_ones.items():
            if absence.path is not None and absence.since == 0:
                return f"{weight.name} has had none, and the run was too short to tell whether that lasts."
            if absence.path is None and absence.updates > rules.CUT_STEPS and absence.since == 0 and weight.model:
                return f"{weight.name} gets none, and compiled code hides whether the loss depends on it."
        return None


def _paths(flow: Flow, root: Op) -> dict[Weight, _Path]:
    """Walks back from the loss, and notes the last place where autograd's graph ended while the values went on."""
    found: dict[Weight, _Path] = {}
    seen: set[tuple[Op, bool]] = set()
    todo: list[tuple[Op, Op | None, bool]] = [(root, None, False)]
    while todo:
        op, cut, in_network = todo.pop()
        feeds_weights = any(each.weight is not None and each.tracked for each in op.operands)
        in_network = in_network or (op.tracked and (feeds_weights or op in flow.model_outputs))
        for operand in op.operands:
            next_cut = op if operand.tracked and (not op.tracked or op.name in _STOPS) else cut
            if operand.weight is not None and (in_network or operand.weight not in found):
                is_off = next_cut is not None and next_cut.grad == "no_grad"
                line = None if next_cut is None else next_cut.line
                found[operand.weight] = _Path(_advice(next_cut), line, not in_network, is_off)
            elif operand.is_float and (operand, in_network) not in seen:
                seen.add((operand, in_network))
                todo.append((operand, next_cut, in_network))
    return found


_STOPS = ("detach", "data", "tensor")
"""Their results may be made to require a gradient afterwards, which does not bring the graph back."""


def _advice(cut: Op | None) -> str:
    if cut is None:
        return "Look for a cached copy of them, or for inputs= in the call of backward()."
    if cut.grad == "hidden":
        return (
            "They run within a reentrant checkpoint none of whose inputs requires a gradient. Pass "
            "use_reentrant=False, or call model.enable_input_require_grads()."
        )
    if cut.grad == "no_grad":
        return "They are used under no_grad. Remove that, or freeze them with requires_grad_(False) if it is meant."
    if any(each.weight is not None for each in cut.operands) and cut.name not in _STOPS:
        return "Autocast has kept a cast of them that was made under no_grad. Enter autocast anew for each forward."
    what = {"data": ".data", "tensor": "torch.tensor()"}.get(cut.name, f"{cut.name}()")
    return f"{what} takes their values out of the graph. Remove it, or freeze them if that is meant."
