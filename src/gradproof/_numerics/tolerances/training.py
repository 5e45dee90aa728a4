"""When something that a watched run does counts as a mistake.

Most are counts of steps. Healthy loops do odd things once, such as dropping a batch or warming up from a rate of zero,
so a law has to break again and again before it is told.
"""

IN_A_ROW = 3
"""Steps in a row in which a gradient must be mishandled in the same way."""

UNHELD_STEPS = 4
"""Steps for which a weight outside all optimizers must get gradients and stand still."""

IDLE_OPTIMIZER_STEPS = 12
"""The same for a weight whose optimizer does not step. Critics and delayed policies wait for up to ten."""

FEWEST_BACKWARDS = 4
"""With fewer than these, a run that ends without a step may not have reached its first one."""

CUT_STEPS = 6
"""Steps for which a weight that the loss depends on must get no gradient, or have its update undone."""

STUCK_STEPS = 8
"""Steps for which a weight must stand still, or have a gradient or a rate of zero."""

STUCK_SHARE = 0.75
"""Elements near zero have fine spacing in any dtype, so a quarter of a tensor may move while the rest cannot."""

FULL_RATE = 0.25
"""Below this share of its peak, a rate is warming up or winding down, and updates may well round away."""

NEGLIGIBLE_GRADIENT = 1e-3
"""A gradient below this share of the usual one is rounding, like that of the bias of attention's keys."""

ENDLESS_SKIPS = 8
"""Steps in a row that a scaler must skip. Its scale must also be below 1, where it can no longer be the cause."""

HOPELESS_SKIPS = 12
"""As many skips in a row are enough if the scale does not fall, or if the run ends without any update."""

TINY_CLIP = 0.05
"""A limit on scaled gradients is meant for unscaled ones if, divided by the scale, it is below this."""

SPENT_RATE = 0.02
"""A schedule has ended once the rate is below this share of its peak."""

LATE_RATE = 0.25
"""A linear or cosine schedule is below this share of its peak only in the last third of its run."""

REPEATED_BATCHES = 6
"""Batches in a row that come in an order seen before. By chance that takes an epoch of three batches or fewer."""

PADDING_SHARE = 0.1
"""The share of the counted labels that must lie deep in the padding."""

MATCHING_LABELS = 0.95
"""Labels that equal the shifted inputs this often are those inputs. Masked-language labels do so a tenth as often."""

BALANCED_GRADIENT = 0.02
"""A cross entropy's gradient adds up to zero over the classes, to within this share of its label's in bfloat16."""

SAME_NORM_DIGITS = 5
"""Gradients whose norm is the same to this many digits, step after step, were clipped to it."""


def same_direction(eps: float) -> float:
    """How far a gradient may be from a multiple of itself, after it was multiplied in a dtype with this `eps`."""
    return max(4 * eps, 1e-5)


def leak(eps: float) -> float:
    """How far rounding may move a row's output when the other rows change, as when experts get other batches."""
    return max(2 * eps, 1e-4)


def sums_to_one(eps: float) -> float:
    """How far from 1 the sum of rounded probabilities may be."""
    return max(4 * eps, 1e-4)
