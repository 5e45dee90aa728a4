"""The tolerances of ties and of attributions, each from both sides."""

import pytest
import torch
from torch import nn

import gradproof as gp
from gradproof._explain.quadrature import AdaptiveIntegral, Obstacle, PathSample
from gradproof._explain.reasons import EndFault, diagnose
from gradproof._numerics.tolerances import attributions as tolerances
from gradproof._numerics.tolerances.ties import share_residual_limit

EPS = torch.finfo(torch.float32).eps


@pytest.mark.parametrize(
    ("dtype", "error", "verdict"),
    [
        (torch.float64, 0.9e-6, "pass"),
        (torch.float64, 1.1e-6, "inconclusive"),
        (torch.bfloat16, 0.02, "pass"),
        (torch.bfloat16, 0.06, "inconclusive"),
    ],
)
def test_a_hook_that_scales_a_tied_gradient(dtype, error, verdict):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20)).to(dtype)
    model[1].weight = model[0].weight
    model[0].weight.register_hook(lambda gradient: (1 + error) * gradient)
    assert gp.check_ties(model, args=torch.randint(20, (4, 6))).verdict == verdict


def test_shares_that_cancel_may_miss_their_sum_by_more():
    assert 350 * EPS < share_residual_limit(EPS, cancellation=100) < 450 * EPS


@pytest.mark.parametrize(
    ("dtype", "unexplained", "converged"),
    [
        (torch.float32, 12 * EPS, True),
        (torch.float32, 20 * EPS, False),
        (torch.bfloat16, 0, True),
        (torch.bfloat16, 2**-7, False),
    ],
)
def test_a_change_of_the_target_that_no_gradient_explains(dtype, unexplained, converged):
    """The target is about 1 and hardly changes. In half precision, not even one spacing goes unseen."""
    explanation = gp.explain(lambda x: 1 + 0 * x[:, 0] + unexplained * x[:, 0].detach(), torch.ones(1, 1, dtype=dtype))
    assert explanation.converged == converged


def integrate(value, slope, *, ends=None, integrand=None, eps=EPS, tolerance=0.01):
    """Integrate a path that is given by functions of the position. `ends` are the target's true values."""
    baseline_value, input_value = ends or (value(0.0), value(1.0))
    integrand = integrand or (lambda t: [slope(t)])
    integral = AdaptiveIntegral(input_value, baseline_value, eps, tolerance)
    while integral.wanted:
        integral.take(
            [PathSample(value(t), slope(t), torch.tensor(integrand(t), dtype=torch.float64)) for t in integral.wanted]
        )
    return integral


@pytest.mark.parametrize(("spacings", "refined"), [(1.8, False), (2.2, True)])
def test_panels_are_not_split_for_the_rounding_of_their_ends(spacings, refined):
    """The values zigzag at the ends of the first panels, so their errors cancel in the sum."""
    integral = integrate(lambda t: 1 + spacings * EPS * (8 * t % 2 == 1), lambda t: 0.0, tolerance=1e-6)
    assert (integral.evaluations > 17) == refined


@pytest.mark.parametrize(("spacings", "cause"), [(3.5, Obstacle.ROUNDING), (4.5, EndFault.DEPENDS_ON_BATCH)])
def test_a_row_that_gives_another_value_when_it_runs_again(spacings, cause):
    integral = integrate(lambda t: 1.0, lambda t: 0.0, ends=(1.0, 1 + spacings * EPS), tolerance=1e-6)
    assert diagnose(integral, lambda: 1.0, whole_batch_only=False).cause is cause


@pytest.mark.parametrize(
    ("tolerance", "eps", "refined"),
    [(2.2e-3, EPS, False), (1.8e-3, EPS, True), (1e-6, 2.2e-3 / 16, False), (1e-6, 1.8e-3 / 16, True)],
)
def test_attributions_are_refined_to_the_tolerance_or_to_their_rounding(tolerance, eps, refined):
    """Two curved attributions cancel in the sum. The first estimate of their error is 1/512 of their size."""
    integral = integrate(
        lambda t: 0.0, lambda t: 0.0, integrand=lambda t: [t**2, -(t**2)], eps=eps, tolerance=tolerance
    )
    assert (integral.evaluations > 17) == refined


def test_an_error_that_more_points_do_not_reduce_is_a_wrong_gradient_only_if_it_is_spread_out():
    wrong_everywhere = integrate(lambda t: t, lambda t: 1.05)
    assert wrong_everywhere.obstacle is Obstacle.WRONG_GRADIENT

    def steps(t):
        return t + sum(t > place for place in (0.11, 0.33, 0.57, 0.71, 0.93))

    jumps = integrate(steps, lambda t: 1.0)
    assert jumps.obstacle is Obstacle.JUMP and jumps.evaluations > 128


@pytest.mark.parametrize(
    ("error", "share_of_worst_panel", "stalled"), [(0.75, 0.11, True), (0.65, 0.11, False), (0.75, 0.14, False)]
)
def test_where_an_error_counts_as_stalled(error, share_of_worst_panel, stalled):
    assert tolerances.has_stalled(error, 1.0, share_of_worst_panel * error) == stalled


def test_in_half_precision_only_a_change_below_a_hundredth_counts_as_rounding():
    assert 0.9 < tolerances.smallest_change(torch.finfo(torch.bfloat16).eps, 100) < 1.1


def test_an_error_that_shrinks_is_refined_until_it_fits():
    """Each of many kinks adds an error, so that is spread out too."""
    integral = integrate(
        lambda t: t + abs(37 * t % 2 - 1) / 37, lambda t: 2.0 if 37 * t % 2 > 1 else 0.0, tolerance=1e-3
    )
    assert integral.obstacle is None and integral.evaluations > 128


def batch_sizes(model, x, **options):
    """The numbers of rows with which `explain` calls a model."""
    sizes = set()
    model.register_forward_pre_hook(lambda _, args: sizes.add(len(args[0])))
    gp.explain(model, x, **options)
    return sizes


class ScaledByBatch(nn.Module):
    """A row's score is off by `error` in any batch but that of one row."""

    def __init__(self, error):
        super().__init__()
        self.error = error

    def forward(self, x):
        return x.sum(1) * (1 + self.error * (len(x) > 1))


@pytest.mark.parametrize(
    ("dtype", "error", "independent"),
    [
        (torch.float32, 0.9e-3, True),
        (torch.float32, 1.1e-3, False),
        (torch.bfloat16, 0.12, True),
        (torch.bfloat16, 0.17, False),
    ],
)
def test_rows_share_a_forward_only_if_they_are_independent(dtype, error, independent):
    sizes = batch_sizes(ScaledByBatch(error), torch.ones(3, 2, dtype=dtype), tolerance=0.5)
    assert (max(sizes) > 3) == independent


class FlatTokens(nn.Module):
    """A layer sees [rows * tokens, 1], and its output is off by `error` in any batch but that of one row."""

    def __init__(self, error):
        super().__init__()
        self.layer = nn.Identity()
        self.error = error

    def forward(self, x):
        scale = 1 + self.error * (len(x) > 1)
        return self.layer(scale * x.reshape(-1, 1)).view(len(x), -1).sum(1) / scale


@pytest.mark.parametrize(("error", "independent"), [(0.045, True), (0.055, False)])
def test_a_flattened_output_must_hold_each_rows_own_entries(error, independent):
    sizes = batch_sizes(FlatTokens(error), torch.ones(3, 2), layers="layer")
    assert (max(sizes) > 3) == independent
