"""When integrated gradients count as complete, and when more points will not make them so.

The user chooses one `tolerance`: the share of the target's change by which the attributions may miss it. These rules
say what rounding may add to that. `size` is the magnitude of the numbers involved, so the results are absolute.
"""

_FLOOR_SPACINGS = 1600
_LARGEST_FLOOR = 0.01


def smallest_change(eps: float, size: float) -> float:
    """A smaller change of the target is mostly rounding, so the miss is taken as a share of this instead.

    With the default tolerance of 1%, that allows a miss of 16 spacings. In half precision so many would accept any
    attributions, so the floor stops at 1% of the size.
    """
    return min(_FLOOR_SPACINGS * eps, _LARGEST_FLOOR) * size


def rerun_noise(eps: float, size: float) -> float:
    """How far the target may move when its row runs again in another batch, where sums run in another order."""
    return 4 * eps * size


def attribution_budget(tolerance: float, eps: float, size: float) -> float:
    """The error allowed in the single attributions, added up. No refinement gets below the gradients' rounding."""
    return max(tolerance, 16 * eps) * size


_STALLED_SHARE = 0.7
_SPREAD_OVER_PANELS = 8


def has_stalled(error: float, earlier_error: float, worst_panel: float) -> bool:
    """Whether the gradient is not the slope of the target, given the error now and with a quarter of the points.

    With a right gradient, four times the points take most of the error away. A jump keeps its error too, but in one
    panel, whereas a wrong gradient spreads it over the whole path.
    """
    return error > _STALLED_SHARE * earlier_error and worst_panel < error / _SPREAD_OVER_PANELS


_BATCH_SHARE = 1e-3


def batch_dependence_limit(eps: float, size: float) -> float:
    """A row whose scores move further when another row joins its batch depends on that row.

    Kernels are chosen by shape, and float32 products may run in TF32, so the dtype's own rounding is too tight.
    """
    return max(_BATCH_SHARE, 16 * eps) * size


SAME_ROW = 0.05
"""Entries that are taken for a row's own must match what it gave alone this closely. Another row's are off by about
their whole size, so this can leave room for any rounding."""
