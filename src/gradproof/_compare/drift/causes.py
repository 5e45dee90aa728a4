"""What the search by drift can say by itself, where the diagnosis finds no better cause."""

from dataclasses import dataclass
from enum import Enum

from gradproof._compare.discrepancy import Cause, Describable, FixedWords, TensorName
from gradproof._compare.mismatch import Symptom
from gradproof._compare.roles import Role
from gradproof._report import Kind


class Agreed(Enum):
    """How much is known to agree before a tensor that differs. Each has the message for that."""

    NOTHING_RECORDED = "The code before this point, which was not recorded, is at fault: {}."
    INPUTS_AND_WEIGHTS = "This site's inputs and weights agree, but {}."
    INPUTS_AND_SOME_WEIGHTS = (
        "This site's inputs agree, but {}. Some of its weights could not be compared, so look at them and at their "
        "updates as well as the code."
    )
    INPUTS = "This site's input agrees, but {}. The dump has no weights, so look at them as well as the code."
    EARLIER_SITES = "This is the first site to differ: {}. Look at its code, its weights and the code that feeds it."


@dataclass(frozen=True)
class AddsError(Cause):
    """The general cause of a forward that differs."""

    kind = Kind.DIFFERENT_CODE
    next_step = "With both models at hand, gp.compare can tell more."
    agreed: Agreed
    symptom: Symptom

    def describe(self) -> str:
        return self.agreed.value.format(self.symptom)


@dataclass(frozen=True)
class OtherIndices(Cause):
    """In a dump without inputs, the very first tensor is of integers and differs."""

    kind = Kind.DIFFERENT_BATCH
    name: str
    effect: Describable

    def describe(self) -> str:
        return f"The runs get different data: the first integer tensor, {self.name}, {self.effect.describe()}."


@dataclass(frozen=True)
class OtherBits(Cause):
    """A difference within rounding, where the user demands equal bits."""

    kind = Kind.DIFFERENT_BITS
    symptom: Symptom

    def describe(self) -> str:
        if self.symptom.tensor.gradient:
            return f"The forward and the incoming gradient have the same bits, but {self.symptom}."
        return f"This site gets the same bits in both runs, but {self.symptom}."


@dataclass(frozen=True)
class NonFiniteValue(Cause):
    """A tensor holds NaN or infinity on one side only."""

    kind = Kind.NON_FINITE_VALUE
    tensor: TensorName
    role: Role
    count: int

    def describe(self) -> str:
        return (
            f"NaN or infinity first appears in {self.tensor}, in {self.count:,} elements and only in the {self.role}."
        )


class NonFiniteGradient(NonFiniteValue):
    """The same for a gradient."""

    kind = Kind.NON_FINITE_GRADIENT


@dataclass(frozen=True)
class WrongLoss(Cause):
    """The gradient differs already when it reaches the model."""

    kind = Kind.DIFFERENT_GRADIENT
    symptom: Symptom

    def describe(self) -> str:
        return f"The forward agrees, but {self.symptom}. Look at the code after it: the loss and its labels."


@dataclass(frozen=True)
class WrongSomewhere(Cause):
    """A weight's gradient differs, and nothing else could be compared."""

    kind = Kind.DIFFERENT_GRADIENT
    symptom: Symptom

    def describe(self) -> str:
        return f"No call site could be compared, and {self.symptom}. The cause may lie in the forward or the backward."


@dataclass(frozen=True)
class WrongIdentity(Cause):
    """A site that is the identity on one side changes the gradient on the other."""

    kind = Kind.DIFFERENT_GRADIENT
    role: Role
    effect: Describable

    def describe(self) -> str:
        return (
            f"This site hands its input on unchanged, but in the {self.role} the gradient that it sends back "
            f"{self.effect.describe()}."
        )


class Advice(FixedWords):
    """Further sentences for these causes."""

    ORDER_IS_A_GUESS = "Neither side tells the order of the calls, so this is a guess from the errors."
    SCALED_LOSS = "If the model computes the loss, look at how that is scaled."
    CUSTOM_BACKWARD = "This site has a custom backward: check it with gp.check_gradients."
    HOOK_OR_PENALTY = "A hook on the weight, or a penalty in the loss, does that too."
    MOST_GRADIENTS = "So do most others: look at how gradients are accumulated, averaged or hooked."
    TIED_IN_ONE = "Only one of the runs ties this weight."


CROSSING_NOTE = "Rounding put some elements on the other side of a kink or a choice, such as a ReLU or a top-k."
