"""The loss, the gradients and the buffers do not depend on whether the backward recomputes the forward."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from gradproof import _torch
from gradproof._invariants import drivers, locate
from gradproof._invariants.inputs import Inputs
from gradproof._invariants.locate import Culprit
from gradproof._invariants.outcomes import Comparer, Outcome
from gradproof._invariants.properties.base import Property
from gradproof._invariants.trials import Job, Trial, UntestableError
from gradproof._numerics import measures
from gradproof._run.user_code import SubjectError

_UPDATED_TWICE = "A recomputed layer updates its statistics twice. Leave it out of the checkpoint, or freeze them."

Switch = Callable[[Any, bool], None]


class Checkpointing(Property):
    """It uses the model's own switch if that has an effect, and else wraps its blocks. The draws are real ones."""

    name = "checkpointing"
    advice = (
        "Checkpointing runs the forward again in the backward. Look for an attribute or a buffer that changes in "
        "between, or for random numbers that do not come from torch's global generator."
    )

    def why_not_promised(self) -> str | None:
        has_weights = any(weight.requires_grad for weight in self.target.model.parameters())
        return None if has_weights else "no weight requires a gradient"

    def start(self) -> Inputs:
        if reason := self.why_not_promised():
            raise UntestableError(reason)
        target = self.target
        if target.options.loss is not None:  # it may have closed over labels, so it gets the inputs as they are
            inputs = probe = target.given_inputs
        else:
            inputs, probe = target.few_rows(), target.small_inputs
        for switch, train in self._ways():
            self._switch, self._train = switch, train
            if self._has_effect(probe):
                return inputs
        self._switch, self._train = drivers.by_wrapping, False
        if target.options.loss is not None:
            target.runner.run(self._job(inputs, on=False))  # an error in it is the user's to see
        return inputs

    def _has_effect(self, inputs: Inputs) -> bool:
        """A checkpoint that cuts the gradient recomputes nothing."""
        with suppress(SubjectError, UntestableError):
            outcome = Comparer(self.target.runner, self.target.layout(inputs)).run(next(self.trials(inputs)))
            return outcome.varied.has_recomputed or not outcome.holds
        return False

    def _ways(self) -> Iterator[tuple[Switch, bool]]:
        """The switches that the model may have. Most work only in train mode."""
        model = self.target.model
        flags = (name for module in model.modules() for name, value in vars(module).items() if isinstance(value, bool))
        has = {
            drivers.by_methods: hasattr(model, "gradient_checkpointing_enable"),
            drivers.by_setter: hasattr(model, "set_grad_checkpointing"),
            drivers.by_flags: any(name.endswith(("checkpoint", "checkpointing")) for name in flags),
        }
        modes = [False] if model.training else [True] if self.target.hf else [False, True]
        return ((switch, train) for switch, is_there in has.items() if is_there for train in modes)

    def trials(self, inputs: Inputs) -> Iterator[Trial]:
        how = "checkpoint() around its blocks" if self._switch is drivers.by_wrapping else "its own checkpointing"
        yield Trial(f"with {how}", self._job(inputs, on=False), self._job(inputs, on=True))

    def _job(self, inputs: Inputs, on: bool) -> Job:
        loss = self.target.options.loss or drivers.weighted_sum
        options = {"loss": loss, "switch": self._switch, "on": on, "train": self._train}
        return Job(inputs, drivers.trained, options, has_gradients=True, real_draws=True)

    def require_reached(self, outcome: Outcome) -> None:
        if not outcome.varied.has_recomputed:
            raise UntestableError("nothing was recomputed")
        if outcome.plain.has_recomputed:
            raise UntestableError("the model always recomputes. Give it gradient_checkpointing_enable and _disable")
        gradients = [each for name, each in outcome.plain.outputs.items() if name.startswith("output['gradient']")]
        if not any(map(measures.any_nonzero, gradients)):
            raise UntestableError("every gradient is zero")

    def locate(self, comparer: Comparer, outcome: Outcome) -> Culprit:
        if _is_about_buffer(outcome):
            return locate.owner_of(self.target.model, outcome.worst.name.split("'")[3])
        culprit = locate.in_recomputation(comparer, outcome)
        return culprit if culprit.site is not None else locate.in_training(comparer, outcome)

    def excuse(self, outcome: Outcome, culprit: Culprit) -> str | None:
        if _is_about_buffer(outcome) and culprit.module is not None and _torch.is_batch_norm(culprit.module):
            return _UPDATED_TWICE
        if self._switch is drivers.by_wrapping:
            return "The model has no checkpointing of its own, so this matters only if you add it."
        return None

    def advise(self, outcome: Outcome, culprit: Culprit) -> str:
        if _is_about_buffer(outcome):
            return _UPDATED_TWICE
        if outcome.worst.got.any():
            return self.advice
        return "It gets none at all, as in a reentrant checkpoint whose inputs need none. Pass use_reentrant=False."


def _is_about_buffer(outcome: Outcome) -> bool:
    return outcome.worst.name.startswith("output['buffer']")
