"""The one threshold of the audit of ties. All else there is exact: two names hold equal values, or they do not."""

_LEAST_RESIDUAL_LIMIT = 1e-6


def share_residual_limit(eps: float, cancellation: float) -> float:
    """How far the gradients of a weight's uses may be from adding up to the weight's own. More means a hook.

    Autograd rounds as it adds them, by a share of the terms and not of their sum. `cancellation` is the sum of their
    norms over the norm of their sum. The limit never falls below a few spacings of float32, even in float64.
    """
    return max(4 * eps * max(1.0, cancellation), _LEAST_RESIDUAL_LIMIT)
