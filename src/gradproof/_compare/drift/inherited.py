"""The error that reaches a site's own code in the forward, and how much that code may enlarge it."""

import math
from dataclasses import dataclass

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.drift.step import StepComparison, overall_error
from gradproof._compare.drift.weights import is_cast
from gradproof._numerics.tolerances import drift as rules
from gradproof._numerics.tolerances import one_rounding


@dataclass
class Inherited:
    """What has reached a pair's own code so far: its weights, its inputs and its children's outputs.

    A recorded backward tells for free how much each site amplifies. A tensor's *influence* is its size times the norm
    of its gradient: what a relative error in it does to the loss. If the input has ten times the influence of the
    output, then the site enlarges relative errors ten times.

    Attributes:
        eps: The precision of the code.
        error: The largest relative error among those tensors.
        influence: The largest influence among them.
        largest_rms: The largest root mean square among them.
        effect_on_loss: The most that the errors of one of them can move the loss.
        gain: The most that the code was allowed to enlarge errors. The backward uses it again.
        rerouted: Rounding changed a choice in the code, such as which experts run.
    """

    eps: float
    error: float = 0.0
    influence: float = 0.0
    largest_rms: float = 0.0
    effect_on_loss: float = 0.0
    gain: float = 1.0
    rerouted: bool = False

    def take(self, step: StepComparison, tensor: TensorPair) -> None:
        """One more tensor reaches the code."""
        distance, value = step.values(tensor), tensor.reference.value
        self.error = max(self.error, distance.relative)
        if value.is_float:
            gradient = gradient_norm(step, tensor)
            self.influence = max(self.influence, gradient * value.rms)
            self.largest_rms = max(self.largest_rms, value.rms)
            error = distance.error + one_rounding(self.eps) * distance.size
            self.effect_on_loss = max(self.effect_on_loss, gradient * error)

    def gain_to(self, rms: float, gradient: float, most: float) -> float:
        """How much the code may enlarge relative errors on the way to a tensor of this size and gradient norm."""
        if gradient and self.influence and rms:
            return max(1.0, min(self.influence / (gradient * rms), most))
        # Without gradients only cancellation shows: a result that is much smaller than what it was made of.
        cancellation = min(self.largest_rms / rms, most) if rms else 1.0
        return max(cancellation, rules.unmeasured_gain(self.eps))

    def error_of_sum(self, rms: float, gradient: float) -> float:
        """The relative error of a sum, such as a loss, if all the errors that it inherits lean one way."""
        if gradient and self.effect_on_loss:
            return self.effect_on_loss / (gradient * rms)
        return rules.GROWTH * self.error * self.largest_rms / rms


def gradient_norm(step: StepComparison, tensor: TensorPair) -> float:
    """From whichever side has a finite gradient, or else 0."""
    for port, scale in zip(tensor.ports, step.scales, strict=True):
        if port.gradient is not None and not port.gradient.non_finite:
            return port.gradient.norm / scale
    return 0.0


def weight_error(step: StepComparison, pair: CallPair, updated: bool) -> float:
    """The relative error that a site inherits from its weights. With `updated`, from their values after the step."""
    floats = [each for each in step.weights_of(pair) if each.candidate.value.is_float]
    # A buffer that differs from the start is a fault that has yet to show, and must not excuse itself.
    weights = [each for each in floats if not each.candidate.buffer or step.number > 0 or is_cast(step, each)]
    distances = [step.final_values(each) if updated else step.values(each) for each in weights]
    errors = [overall_error(distances)]
    output_rms = max((tensor.reference.value.rms for tensor in pair.outputs), default=0.0)
    for each, distance in zip(weights, distances, strict=True):
        value, error = each.candidate.value, distance.relative
        if len(value.shape) < 2 and len(weights) > 1 and output_rms:
            # A bias may be tiny and all noise. What counts is its error beside the output that it is added to.
            error = min(error, distance.error / math.sqrt(value.count or 1) / output_rms)
        errors.append(error)
    return max(errors)
