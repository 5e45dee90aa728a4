"""Each micro-batch that a loop runs forward also gets a backward."""

from dataclasses import dataclass

from gradproof._report import Kind
from gradproof._run.frames import Line
from gradproof._watch.events import Backward, Forward, Position
from gradproof._watch.findings import Problem
from gradproof._watch.law import Law

_MOST_CALLS = 256


@dataclass
class _Call:
    nodes: range
    batch: float | None
    line: Line | None
    reached: bool = False


class MicroBatchesReachBackward(Law):
    """It breaks when the backward sits with the step, under the `if` that ends the accumulation."""

    title = "each micro-batch gets a backward"

    def start(self) -> None:
        self._unreached = self.streaks()
        self._calls: dict[Position, list[_Call]] = {}

    def after_forward(self, forward: Forward) -> None:
        is_on_data = forward.inputs and not any(each.requires_grad for each in forward.inputs)
        if self.clock.looking and forward.position and forward.grad == "grad" and forward.nodes and is_on_data:
            calls = self._calls.setdefault(forward.position, [])
            if len(calls) < _MOST_CALLS:
                calls.append(_Call(forward.nodes, forward.batch, forward.line))

    def before_backward(self, backward: Backward) -> None:
        waiting = [call for calls in self._calls.values() for call in calls if not call.reached]
        if backward.graph is not None and waiting:
            numbers = backward.graph.numbers.keys()
            for call in waiting:
                call.reached = not numbers.isdisjoint(reversed(call.nodes))

    def end_step(self) -> None:
        for position, (*earlier, last) in self._calls.items():
            if not last.reached:
                continue
            self.tested = True
            # A loop that refines one input, or picks the best of several, is no loop over micro-batches.
            are_batches = len({call.batch for call in [*earlier, last]}) == len(earlier) + 1
            is_lost = bool(earlier) and are_batches and not any(call.reached for call in earlier)
            began = self._unreached.count(position, is_lost)
            if began is not None:
                message = (
                    f"This line runs {len(earlier) + 1} micro-batches forward for each step, and only the last gets a "
                    "backward. Call backward() for each, or add up their losses."
                )
                self.tell(
                    Problem(kind=Kind.LOST_GRADIENT, message=message, line=last.line, phase="backward", step=began)
                )
        self._calls = {}
