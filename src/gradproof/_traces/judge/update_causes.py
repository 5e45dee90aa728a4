"""What can go wrong between the gradients and the next weights."""

from dataclasses import dataclass
from enum import Enum
from typing import ClassVar

from gradproof._compare.discrepancy import Cause, Describable
from gradproof._compare.roles import Both, Role
from gradproof._numerics import patterns
from gradproof._report import Kind
from gradproof._report.words import amount
from gradproof._run.distance import Distance
from gradproof._run.sites import SettingChange


@dataclass(frozen=True)
class UpdateCause(Cause):
    """Its signature is the "cause" in a finding's evidence. Weights with the same one share a finding."""

    kind = Kind.DIFFERENT_UPDATE
    label: ClassVar[str]
    name: str

    def signature(self) -> str:
        return self.label


@dataclass(frozen=True)
class OtherClipping(UpdateCause):
    """The gradient was changed differently after the backward. `factors` is what that did to its norm."""

    label = "clipping"
    distance: Distance
    factors: Both[float]

    def describe(self) -> str:
        return (
            f"The backward agrees, but the gradient of {self.name} {self.distance.describe()} when the optimizer gets "
            f"it. In between, the candidate scales its norm by {self.factors.candidate:.4g} and the reference by "
            f"{self.factors.reference:.4g}. Look at gradient clipping, unscaling, and where zero_grad is called."
        )


class OtherClippingBits(OtherClipping):
    """The same within rounding, where the user demands equal bits."""

    kind = Kind.DIFFERENT_BITS
    label = "bits"


@dataclass(frozen=True)
class NoOptimizer(UpdateCause):
    """One run never updates the weight."""

    label = "missing"
    role: Role

    def describe(self) -> str:
        return f"No optimizer of the {self.role} holds {self.name}, so it is never updated."


@dataclass(frozen=True)
class OtherOptimizerSettings(UpdateCause):
    """The same class of optimizer has other settings."""

    changes: list[SettingChange]
    gradients_agree: bool = True

    def signature(self) -> str:
        return ", ".join(change.key for change in self.changes)

    def describe(self) -> str:
        theirs = ", ".join(f"{change.key}={_short(change.candidate)}" for change in self.changes)
        ours = ", ".join(f"{change.key}={_short(change.reference)}" for change in self.changes)
        lead = "The gradients agree, but the" if self.gradients_agree else "The"
        return f"{lead} candidate updates {self.name} with {theirs} and the reference with {ours}."


def _short(setting: object) -> str:
    """Seven digits tell apart any two settings that count as different."""
    return f"{setting:.7g}" if isinstance(setting, float) else f"{setting!r:.40}"


@dataclass(frozen=True)
class OtherUpdateBits(UpdateCause):
    """The update differs within rounding, where the user demands equal bits."""

    kind = Kind.DIFFERENT_BITS
    label = "bits"

    def describe(self) -> str:
        return f"The gradients have the same bits, but {self.name} has not after the update."


@dataclass(frozen=True)
class OtherUpdate(UpdateCause):
    """The optimizer did something else with the same gradient."""

    label = "update"
    effect: Describable

    def describe(self) -> str:
        return f"The gradients agree, but the update of {self.name} {self.effect.describe()}."


class Likeness(Enum):
    """How the candidate's update relates to the reference's."""

    ONLY_IN_CANDIDATE = "happens only in the candidate"
    ONLY_IN_REFERENCE = "happens only in the reference"
    SCALED = "{scaled}, as with another learning rate"
    DECAYED = "differs by {figure:.3g} times the weight, as with another weight decay"
    IN_FEW_ELEMENTS = "differs in some of its elements"
    OTHER = "differs by {amount}"


@dataclass(frozen=True)
class UpdateEffect:
    """A likeness with its figure."""

    likeness: Likeness
    figure: float = 1.0

    def describe(self) -> str:
        """Finish the sentence "The update ..."."""
        scaled = patterns.scaled(self.figure, []).describe() if self.likeness is Likeness.SCALED else ""
        return self.likeness.value.format(figure=self.figure, scaled=scaled, amount=amount(self.figure))


@dataclass(frozen=True)
class OtherOptimizer:
    """A hint: the optimizers are of different classes, and differ in the settings `keys`."""

    types: Both[str]
    keys: list[str]

    def describe(self) -> str:
        """The sentence."""
        settings = f", with another {', '.join(self.keys)}" if self.keys else ""
        return f"The candidate uses {self.types.candidate}, and the reference {self.types.reference}{settings}."
