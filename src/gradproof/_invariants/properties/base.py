"""What the judge asks of each property."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from gradproof import _torch
from gradproof._invariants import locate
from gradproof._invariants.dependence import Dependence
from gradproof._invariants.inputs import Inputs
from gradproof._invariants.locate import Culprit
from gradproof._invariants.outcomes import Comparer, Outcome
from gradproof._invariants.target import Target
from gradproof._invariants.trials import Trial, UntestableError
from gradproof._report import GradproofError

SEVERAL_ROWS = "with several rows"


class Property:
    """One thing that the answer must not depend on. A subclass gives the trials, and overrides what it needs.

    Attributes:
        advice: Where to look when it breaks.
        follows_from: Faults of these properties break this one too, so at the same site they are one finding.
        axis: What the picture of a failure has along its sides, if it has one.
        wakes_zeros: Weights that are all zero get other values first, since they would hide a leak before them.
        counts_draws: Random numbers that make a difference break it. Otherwise they make it untestable.
    """

    name: ClassVar[str]
    advice: ClassVar[str]
    follows_from: ClassVar[tuple[str, ...]] = ()
    axis: ClassVar[Literal["row", "position"] | None] = None
    wakes_zeros: ClassVar[bool] = True
    counts_draws: ClassVar[bool] = False

    def __init__(self, target: Target) -> None:
        self.target = target

    def why_not_promised(self) -> str | None:
        """Why it is left out unless `expect=` names it."""
        return None

    def start(self) -> Inputs:
        """The inputs to vary. Raises `UntestableError`."""
        return self.target.inputs

    def trials(self, inputs: Inputs) -> Iterator[Trial]:
        """For the inputs from `start` or a part of them, the simplest first."""
        raise NotImplementedError

    def require_reached(self, outcome: Outcome) -> None:
        """Raise `UntestableError` if a trial held only because its variation never reached the model."""
        if outcome.trial.must_read in outcome.varied.unread:
            raise UntestableError(f"the model never reads {outcome.trial.must_read}")

    def locate(self, comparer: Comparer, outcome: Outcome) -> Culprit:
        """The innermost call that is to blame."""
        return locate.in_forward(comparer, outcome)

    def excuse(self, outcome: Outcome, culprit: Culprit) -> str | None:
        """Why a failure may be by design, and what to do then."""
        module = culprit.module
        if module is not None and _torch.is_batch_norm(module) and (self.target.model.training or module.training):
            return (
                "In train mode batch norm takes its statistics from the whole input. For inference call model.eval()."
            )
        return outcome.trial.excuse

    def may_depend(self, trial: Trial, output: int, source: int) -> bool:
        """Whether one place along `axis` of the varied job may depend on another."""
        places = trial.varied_part.positions or ()
        return output not in places or source in places

    def describe(self, comparer: Comparer, outcome: Outcome, dependence: Dependence | None) -> str | None:
        """A sentence on what the answer depends on."""
        return None

    def advise(self, outcome: Outcome, culprit: Culprit) -> str:
        """Where to look."""
        return self.advice

    def require_positions(self, inputs: Inputs, fewest: int = 2) -> None:
        """Raise unless the input has a sequence of at least so many real positions."""
        if self.target.expects(self.name) and self.target.hf is None:
            self._refuse_features(inputs)
        if not inputs.length:
            raise UntestableError("the input has no dim for positions")
        if inputs.real_row().length < fewest:
            raise UntestableError(f"the input has fewer than {fewest} real positions. Pass a longer one")

    def _refuse_features(self, inputs: Inputs) -> None:
        """A model may take only one length. But if that is the last dim of real numbers, it is their width."""
        error, data = self.target.layout(inputs).length_error, inputs.data
        if error is not None and data.is_floating_point() and inputs.axes[inputs.main].sequence == (data.ndim - 1,):
            raise GradproofError(
                f"sequence_dim={self.target.options.sequence_dim} seems to be the features of {inputs.main}, of shape "
                f"{list(data.shape)}: with fewer of them the model raises {error}. Give the dim of the positions."
            )
