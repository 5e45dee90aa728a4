"""The causes that a steered search can find, each with its message."""

import re
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from gradproof._compare.discrepancy import Cause, FixedWords, TensorName
from gradproof._compare.steered.weight_faults import ChangedWeight
from gradproof._numerics import measures, patterns
from gradproof._numerics.quantisation import Rounding
from gradproof._numerics.tolerances import shipped as rules
from gradproof._report import Kind
from gradproof._report.words import amount, listing, percent


@dataclass(frozen=True)
class Effect:
    """What is seen of a fault: `tensor` is off by `error`, or is a multiple of the right one."""

    tensor: TensorName
    error: float
    factor: patterns.Pattern | None = None

    def __str__(self) -> str:
        return f"{self.tensor} {f'is off by {amount(self.error)}' if self.factor is None else self.factor.describe()}"


@dataclass(frozen=True)
class Shipped(Cause):
    """A cause in a model that messages call `noun`."""

    noun: str
    effect: Effect


@dataclass(frozen=True)
class OtherFormula(Shipped):
    """The general cause."""

    kind = Kind.DIFFERENT_CODE
    next_step = "Look for a step that is missing, or a default or an order of axes that differs."
    honest: float
    dtype: torch.dtype

    def describe(self) -> str:
        cost = f"rounding to {measures.dtype_name(self.dtype)} explains only {amount(self.honest)}"
        rounding = "in exact arithmetic" if self.dtype == torch.float64 else f"where {cost}"
        return f"This site is computed differently in {self.noun}: on the same inputs {self.effect}, {rounding}."


@dataclass(frozen=True)
class Inaccurate(Shipped):
    """The formula is right in float64, and the real run is not."""

    kind = Kind.LOST_PRECISION
    honest: float
    dtype: torch.dtype

    def describe(self) -> str:
        return (
            f"The formula is the same, but in {self.noun} {self.effect}, where {measures.dtype_name(self.dtype)} "
            f"explains {amount(self.honest)}. Use a more stable form, or a wider dtype here."
        )


@dataclass(frozen=True)
class StrayCast(Shipped):
    """A node rounds below the precision that the model declares."""

    kind = Kind.LOST_PRECISION
    next_step = "Keep that operator in the wider dtype."
    node: str
    dtype: torch.dtype

    def describe(self) -> str:
        return (
            f"In {self.noun}, {self.node} rounds to {measures.dtype_name(self.dtype)} where the reference does not, so "
            f"{self.effect}."
        )


@dataclass(frozen=True)
class AddedStep(Shipped):
    """The right value is there, and is then changed."""

    kind = Kind.DIFFERENT_CODE
    ops: tuple[str, ...]

    def describe(self) -> str:
        return (
            f"The right value is computed here, but {self.noun} then applies {listing(self.ops)}, and the reference "
            f"does not. That changes it by {amount(self.effect.error)}."
        )

    def signature(self) -> Hashable:
        return self.ops


@dataclass(frozen=True)
class SkippedStep(Shipped):
    """The candidate goes on with a value that the reference changes first."""

    kind = Kind.DIFFERENT_CODE

    def describe(self) -> str:
        return (
            f"The last step of this site is missing in {self.noun}, which goes on with the value before it: "
            f"{self.effect}."
        )


@dataclass(frozen=True)
class LostTrail(Shipped):
    """No value of the candidate answers to the site's result, or to those after it."""

    kind = Kind.DIFFERENT_CODE
    shows_at: str

    def describe(self) -> str:
        return (
            f"Up to this site the two agree. Its result is nowhere in {self.noun}, and at "
            f"{self.shows_at or 'the root'} {self.effect}."
        )


@dataclass(frozen=True)
class TrainMode(Shipped):
    """The candidate draws random numbers, or uses the batch's statistics."""

    kind = Kind.DIFFERENT_CODE
    node: str
    advice: str

    def describe(self) -> str:
        return (
            f"Here {self.noun} is still in train mode: {self.node} moves the values by {amount(self.effect.error)}. "
            f"{self.advice}"
        )


@dataclass(frozen=True)
class NonFinite(Shipped):
    """NaN or infinity, where the reference has numbers."""

    kind = Kind.NON_FINITE_VALUE
    count: int
    node: str | None
    infinite_constant: str | None
    is_quantised: bool

    def describe(self) -> str:
        words = f"In {self.noun}, {self.effect.tensor} has {self.count:,} NaN or infinite values."
        if self.node is not None:
            words += f" The first NaN comes from {self.node}."
        if self.is_quantised:
            return f"{words} Look for a scale of 0, which a row of zeros gets, such as that of the padding token."
        if self.infinite_constant is None:
            return f"{words} Compute this site in a wider dtype if it overflows."
        return f"{words} The constant {self.infinite_constant} is infinite: for a mask, use the dtype's lowest number."


@dataclass(frozen=True)
class WrongFold(Shipped):
    """Two layers were made one, and that is not what they compute together."""

    kind = Kind.DIFFERENT_WEIGHTS
    sites: tuple[str, ...]

    def describe(self) -> str:
        return (
            f"{' and '.join(self.sites)} are folded into one layer in {self.noun}, but that is not what the two "
            f"compute together: {self.effect}. For a BatchNorm, with s = gamma / sqrt(running_var + eps), the fold's "
            "weight is s * weight and its bias s * (bias - running_mean) + beta."
        )


@dataclass(frozen=True)
class OtherWeights(Shipped):
    """With the candidate's tensors, the reference gives the candidate's result."""

    kind = Kind.DIFFERENT_WEIGHTS
    weights: tuple[ChangedWeight, ...]

    def describe(self) -> str:
        first = self.weights[0]
        name = first.name if first.stored == first.name else f"{first.stored}, which stands for {first.name},"
        return f"In {self.noun}, {name} {first.pattern.describe()}, so {self.effect}. Convert the weights again."

    def signature(self) -> Hashable:
        return re.sub(r"\d+", "", self.weights[0].name), getattr(
            self.weights[0].pattern, "relation", self.weights[0].pattern
        )


@dataclass(frozen=True)
class BadQuantisation(Shipped):
    """A quantised layer loses much more than its format must."""

    kind = Kind.WRONG_QUANTISATION
    form: str
    honest: float
    how: str | None

    def describe(self) -> str:
        return (
            f"This layer loses too much accuracy: {self.effect}, where its format should cost {amount(self.honest)} "
            f"on these weights and inputs ({self.form})."
        )

    def signature(self) -> Hashable:
        return self.how


@dataclass(frozen=True)
class OtherOutputs(Cause):
    """The outputs cannot be paired. Each side's are listed with their shapes."""

    kind = Kind.WRONG_SHAPE
    noun: str
    ours: str
    theirs: str

    def describe(self) -> str:
        return (
            f"The reference returns {self.ours}, and {self.noun} {self.theirs}. If only a part of the model was "
            "converted, pass that part as the reference."
        )


@dataclass(frozen=True)
class BadRange:
    """The range of an activation's quantiser does not suit its values."""

    rounding: Rounding

    @property
    def how(self) -> str:
        """The word for `evidence["how"]`."""
        return "clipped" if rules.is_clipping(self.rounding) else "too coarse"

    def describe(self) -> str:
        """The sentence."""
        advice = "Calibrate again, with this checkpoint and with inputs like these."
        if rules.is_clipping(self.rounding):
            return f"{percent(self.rounding.clipped)} of its activations are clipped. {advice}"
        return f"The range of its activations is {self.rounding.headroom:.0f} times wider than these need. {advice}"


@dataclass(frozen=True)
class MissingWeights:
    """The candidate has nothing for some of the site's weights."""

    names: list[str]

    def describe(self) -> str:
        """The sentence."""
        return f"Nothing there has the values of {listing(self.names)}."


@dataclass(frozen=True)
class OtherCheckpoint:
    """Many layers have other weights."""

    count: int

    def describe(self) -> str:
        """The sentence."""
        return f"In all, {self.count} layers differ in this way. Check that both models come from the same checkpoint."


class Advice(FixedWords):
    """What to try."""

    GELU = "GELU has an exact form and a tanh approximation, and torch's default is not JAX's: check approximate=."
    SATURATION = (
        "On a CPU without VNNI, products of 8-bit activations and 8-bit weights overflow: try reduce_range=True."
    )
    TRAINING = "The reference is in train mode here: call .eval() on it."
