"""Both sides of each rule by which the gradient check judges: through the real check first, and then on numbers."""

import math
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradproof as gp
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._numerics.tolerances import rounding_of_difference
from tests.cases.awkward_cases import custom
from tests.cases.tools import only_finding, passes, randn, scaled

FLOAT64, FLOAT32, BFLOAT16 = (torch.finfo(dtype).eps for dtype in (torch.float64, torch.float32, torch.bfloat16))


def through_numpy(function):
    """The same values, where the shadow cannot see how they are made."""
    return lambda *tensors: function(*(torch.from_numpy(tensor.detach().numpy().copy()) for tensor in tensors))


def compiled_with_gradient_times(factor, function):
    """The function under a compiler that is right in the forward, and scales the gradient."""
    torch.compiler.reset()
    return torch.compile(function, backend=lambda graph, _: lambda *args: list(map(scaled(factor), graph(*args))))


class FaultyCosine(TorchDispatchMode):
    """The float32 kernel of `cos`, which the backward of `sin` calls, is off by a relative error."""

    def __init__(self, error):
        super().__init__()
        self.error = error

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.cos.default and result.dtype == torch.float32:
            return result * (1 + self.error)
        return result


def test_a_constant_may_be_rounded_to_seven_digits_but_not_to_five():
    x = randn(64, dtype=torch.float64)
    passes(gp.check_gradients(scaled(1 + 1e-6), x))
    only_finding(gp.check_gradients(scaled(1 + 1e-5), x))


def test_one_element_that_drowns_in_a_random_direction_has_its_own_limit():
    def off_in_one(factor):
        factors = torch.ones(100_000, dtype=torch.float64)
        factors[7] = factor
        return scaled(factors)

    x = randn(100_000, dtype=torch.float64)
    passes(gp.check_gradients(off_in_one(1 + 1e-6), x))
    assert only_finding(gp.check_gradients(off_in_one(1 + 2e-5), x)).evidence["index"] == [7]


def test_an_offset_that_swallows_every_step_makes_the_check_inconclusive():
    x = randn(16, dtype=torch.float64)
    assert 1e-7 < passes(gp.check_gradients(lambda x: x + 1e9, x)).resolution <= 1e-3
    assert gp.check_gradients(lambda x: x + 1e14, x).verdict == "inconclusive"


def resolutions_with_offsets(exponents):
    """Each doubling of an offset doubles the rounding, and so the resolution at any one step. None if inconclusive."""
    x = randn(16, dtype=torch.float64)
    reports = [gp.check_gradients(partial(torch.add, other=2.0**exponent), x) for exponent in exponents]
    return [report.resolution if report.ok else None for report in reports]


def test_another_step_is_tried_only_if_the_resolution_is_not_sharp():
    assert 0.5e-5 < max(resolutions_with_offsets(range(6, 12))) <= 1e-5


def test_a_pass_may_be_coarse_but_only_up_to_a_limit():
    resolutions = resolutions_with_offsets(range(33, 39))
    assert 0.5e-3 < max(filter(None, resolutions)) <= 1e-3
    assert resolutions[-1] is None


def test_on_a_kink_a_subgradient_passes_and_a_wrong_slope_beside_it_does_not():
    def relu(slope):
        return custom(torch.relu, lambda x, g: g * (slope * (x > 0) + 0.5 * (x == 0)))

    x = torch.tensor([-1.0, 0.0, 0.0, 2.0], requires_grad=True)
    assert "kink" in passes(gp.check_gradients(relu(1.0), x)).notes[0]
    only_finding(gp.check_gradients(relu(1.001), x))


def test_two_errors_are_right_together_only_if_they_undo_each_other():
    x = randn(16, dtype=torch.float64)
    passes(gp.check_gradients(lambda x: scaled(0.5)(scaled(2.0)(x)), x))
    assert not gp.check_gradients(lambda x: scaled(0.501)(scaled(2.0)(x)), x).ok


def test_lost_digits_are_a_finding_only_once_they_could_do_harm():
    def cancelling(offset):
        return custom(torch.clone, lambda x, g: (g + offset) - offset)

    x = randn(32, 32)
    passes(gp.check_gradients(cancelling(2.0**10), x))  # a relative error of 3e-5
    only_finding(gp.check_gradients(cancelling(2.0**14), x), "inaccurate-gradient")


def test_a_layout_may_change_a_gradient_by_rounding_only():
    def by_layout(factor):
        return custom(torch.clone, lambda x, g: g if g.is_contiguous() else g * factor)

    x = randn(8, 8)
    passes(gp.check_gradients(by_layout(1 + 5e-5), x))
    only_finding(gp.check_gradients(by_layout(1 + 2e-4), x), "grad-output-layout")


def test_the_real_run_may_differ_from_the_eager_one_by_rounding_only():
    x = randn(16, 16)
    passes(gp.check_gradients(compiled_with_gradient_times(1 + 5e-5, lambda x: x.sin()), x))
    only_finding(gp.check_gradients(compiled_with_gradient_times(1 + 2e-4, lambda x: x.sin()), x))


def test_each_operator_of_a_real_run_may_lose_a_few_spacings():
    def sixteen_operators(x):
        for _ in range(8):
            x = x * 2 / 2
        return x

    x = randn(16, 16, dtype=torch.bfloat16)
    passes(gp.check_gradients(compiled_with_gradient_times(1.1, sixteen_operators), x))
    only_finding(gp.check_gradients(compiled_with_gradient_times(1.2, sixteen_operators), x))


def test_one_of_torchs_own_kernels_is_blamed_only_for_a_gross_error():
    x = randn(16, 16)
    with FaultyCosine(0.2):
        assert "by 20%" in passes(gp.check_gradients(torch.sin, x)).notes[0]
    with FaultyCosine(0.3):
        assert "a float32 kernel errs" in only_finding(gp.check_gradients(torch.sin, x)).message


def test_terms_that_cancel_in_full_may_all_round_the_same_way():
    def constant(x):
        return 1 + x.sin() - x.double().sin()

    x = randn(16, 16)
    with FaultyCosine(128 * FLOAT32):
        passes(gp.check_gradients(constant, x))
    with FaultyCosine(256 * FLOAT32):
        only_finding(gp.check_gradients(constant, x))


def test_two_runs_may_differ_by_the_order_of_their_sums_only():
    def drifting(share):
        generator = torch.Generator().manual_seed(0)
        offsets = iter(share * torch.randn(1000, 64, generator=generator))  # an iterator's state is not put back
        return lambda x: x + next(offsets)

    x = randn(64)
    passes(gp.check_gradients(drifting(3e-6), x))
    assert "does not repeat itself" in gp.check_gradients(drifting(3e-5), x).summary


def test_a_value_that_left_torch_counts_once_it_moves_the_outputs():
    x = torch.linspace(1, 2, 8, requires_grad=True)
    passes(gp.check_gradients(lambda x: x + 2e-5 * x.mean().item(), x))
    only_finding(gp.check_gradients(lambda x: x + 2e-4 * x.mean().item(), x), "cut-gradient")


def opaque_sine(factor):
    return custom(through_numpy(torch.sin), through_numpy(lambda x, g: factor * g * x.cos()))


def test_an_opaque_kernel_is_held_to_the_resolution_that_its_pass_states():
    x = randn(32, 32)
    resolution = passes(gp.check_gradients(opaque_sine(1 + 1e-7), x)).resolution
    only_finding(gp.check_gradients(opaque_sine(1 + resolution), x))


def test_the_stated_resolution_is_about_where_errors_of_random_sign_are_seen():
    x = randn(32, 32)
    signs = 2.0 * torch.randint(2, x.shape) - 1
    resolution = passes(gp.check_gradients(opaque_sine(1), x)).resolution

    def times_seen_in_8(error):
        return sum(not gp.check_gradients(opaque_sine(1 + error * signs), x, seed=seed).ok for seed in range(8))

    assert times_seen_in_8(resolution) == 8
    assert times_seen_in_8(resolution / 3) < 7


@pytest.mark.parametrize(("opaque", "inside", "outside"), [(False, 1e-6, 1e-5), (True, 2e-5, 2e-3)])
def test_a_tangent_is_held_finely_in_the_shadow_and_coarsely_against_the_backward(opaque, inside, outside):
    def double(error):
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return through_numpy(lambda x: 2 * x)(x) if opaque else 2 * x

            @staticmethod
            def backward(ctx, g):
                return 2 * g

            @staticmethod
            def jvp(ctx, tangent):
                return 2 * (1 + error) * tangent

        return Double.apply

    x = randn(1, dtype=torch.float64)
    passes(gp.check_gradients(double(inside), x, forward_mode=True))
    only_finding(gp.check_gradients(double(outside), x, forward_mode=True), "wrong-tangent")


def one(value):
    return torch.tensor([value], dtype=torch.float64)


def segment_gap_counts(gap, **noise):
    """For a segment along which a float64 kernel changes by 1."""
    sources = {"output_bends": 0.0, "slope_bends": 0.0, "level": 0.0, "grain": 0.0} | noise
    shared_bend = sources.pop("shared_bend", 0.0)
    return gap > tolerances.segment_threshold(
        tolerances.segment_noise(**sources, eps=FLOAT64), shared_bend, 1.0, FLOAT64
    )


# Each row has a question about one number, a number for which the answer is no, and one close by for which it is yes.
BOUNDARIES = {
    "a gap outgrows noise": (lambda gap: gap > tolerances.smallest_gap(1e-3, 0, 1), 5e-3, 7e-3),
    "a gap outgrows rounding": (lambda gap: gap > tolerances.smallest_gap(0, 1e-3, 1), 5e-3, 7e-3),
    "a gap with no noise counts": (lambda gap: gap > tolerances.smallest_gap(0, 0, 100), 5e-6, 2e-5),
    "a gap repeats": (lambda again: tolerances.gap_repeats(1, again), 1.3, 1.2),
    "noise is rounding": (lambda noise: tolerances.is_rounding_noise(noise, 1e-9), 4e-8, 2e-8),
    "noise that shrinks slowly is a kink": (lambda growth: tolerances.is_kink(growth, 1, 1e-9), 0.7, 0.9),
    "noise that grows slowly is a kink": (lambda growth: tolerances.is_kink(growth, 1, 1e-9), 1.3, 1.2),
    "steady noise beyond rounding is a kink": (lambda noise: tolerances.is_kink(1, noise, 1e-9), 2e-8, 4e-8),
    "a tiny gradient is flat": (lambda change: tolerances.is_flat(change, 0, 1), 2e-10, 5e-11),
    "a sharply seen zero is flat": (lambda threshold: tolerances.is_flat(0, threshold, 100), 2e-4, 5e-5),
    "one-sided slopes agree": (lambda noise: tolerances.one_sided_slopes_agree(noise, -2), 0.03, 0.01),
    "sharp slopes add up": (lambda defect: tolerances.slopes_add_up(defect, 1, 0), 0.05, 0.03),
    "noisy slopes add up": (lambda defect: tolerances.slopes_add_up(defect, 1, 0.1), 0.25, 0.15),
    "slopes as noisy as the gap add up": (lambda defect: tolerances.slopes_add_up(defect, 1, 0.9), 0.7, 0.5),
    "a gradient fades": (lambda beside: tolerances.has_faded(1, beside, 1), 2e-6, 5e-7),
    "a gradient was there to fade": (lambda at_point: tolerances.has_faded(at_point, 0, 1), 5e-10, 2e-9),
    "a small part drowns": (lambda own: tolerances.is_drowned(own, 1, 1e-7), 2e-5, 5e-6),
    "a part is real enough to drown": (lambda own: tolerances.is_drowned(own, 1, 1e-7), 5e-12, 2e-11),
    "an error outgrows a bfloat16 constant": (lambda error: error > tolerances.element_tolerance(BFLOAT16), 3e-3, 5e-3),
    "a zero gradient beside a large one is wrong": (
        lambda got: tolerances.element_excess(one(got), one(0.0), 2e-6, largest=100).item() > 1,
        5e-10,
        2e-9,
    ),
    "an entry of a float32 Jacobian differs": (
        lambda error: error > tolerances.jacobian_limit(one(1.0), one(0.0), one(1.0), FLOAT32).item(),
        1.5e-6,
        3e-6,
    ),
    "an entry of a bfloat16 Jacobian differs": (
        lambda error: error > tolerances.jacobian_limit(one(1.0), one(0.0), one(1.0), BFLOAT16).item(),
        0.1,
        0.15,
    ),
    "a tangent outgrows the noise of its neighbours": (
        lambda error: error > tolerances.tangent_floor(one(0.0), one(1e-3), one(0.0), 2.0**-25),
        0.02,
        0.04,
    ),
    "a tangent outgrows its own noise": (
        lambda error: error > tolerances.tangent_limit(one(0.0), one(1e-3), 0).item(),
        5e-3,
        7e-3,
    ),
    "a node has a part in the gap": (lambda off: tolerances.breaks_balance(off, 1e-3, 1, 0, 1e-8), 4e-4, 6e-4),
    "a loud node has a part in the gap": (lambda off: tolerances.breaks_balance(off, 0, 1e3, 0, 1e-8), 2e-4, 4e-4),
    "a node outgrows its rounding": (lambda off: tolerances.breaks_balance(off, 0, 0, 1e4, 1e-8), 5e-4, 2e-3),
    "two effects cancel": (lambda other: tolerances.cancel_out(1, other), -1.0002, -1.00005),
    "an inner value swallows the step": (lambda inner: tolerances.swallows_step(inner, 10), 15, 25),
    "a pass rules an error out": (lambda resolution: tolerances.would_see(resolution, 1e-2), 2e-3, 5e-4),
    "bfloat16 gradients disagree": (lambda error: error > tolerances.rounding_limit(BFLOAT16), 0.025, 0.04),
    "the two modes disagree in bfloat16": (lambda error: error > tolerances.mode_limit(BFLOAT16), 0.1, 0.15),
    "an error outgrows emulated rounding": (lambda error: tolerances.exceeds_rounding(error, 1e-3), 3e-3, 5e-3),
    "an error outgrows kinks": (lambda error: tolerances.exceeds_kinks(error, 1e-3), 1.5e-3, 2.5e-3),
    "a loss outgrows cancellation": (lambda error: error > rounding_of_difference(BFLOAT16, 10), 0.1, 0.2),
    "a zero gradient is 10% off": (lambda error: error > 0.1 * tolerances.gradient_size(0, 100, 1), 5e-4, 2e-3),
    "a quiet result is 10% off": (lambda error: error > 0.1 * tolerances.layout_floor(0, 1), 5e-4, 2e-3),
    "the shadow follows the real run": (lambda distance: tolerances.follows_real_run(distance, 10), 0.02, 0.005),
    "bfloat16 runs differ": (lambda distance: tolerances.outputs_differ(distance, 1, BFLOAT16), 0.025, 0.04),
    "the real run is another function": (lambda far: tolerances.computes_other_values(far, 1, FLOAT32), 1e-4, 2e-4),
    "a nudge shows in bfloat16": (lambda distance: tolerances.nudge_shows(distance, 1, BFLOAT16), 5e-5, 2e-4),
    "outputs follow a nudge by degrees": (lambda at_double: tolerances.grows_with_nudge(1, at_double), 1.1, 1.3),
    "a clean segment has a gap": (segment_gap_counts, 5e-7, 2e-6),
    "a gap outgrows bent outputs": (lambda gap: segment_gap_counts(gap, output_bends=0.01), 0.008, 0.012),
    "a gap outgrows bent slopes": (lambda gap: segment_gap_counts(gap, slope_bends=0.01), 0.011, 0.014),
    "a gap outgrows a shared bend": (lambda gap: segment_gap_counts(gap, shared_bend=-0.01), 0.002, 0.004),
    "a gap outgrows the outputs' spacing": (lambda gap: segment_gap_counts(gap, grain=0.01), 0.012, 0.018),
    "a gap outgrows a large level": (lambda gap: segment_gap_counts(gap, level=2.0**45), 0.008, 0.012),
    "a sharp half segment has half the gap": (lambda half: tolerances.gap_scales(1, half, 0), 0.7, 0.6),
    "a noisy half segment has half the gap": (lambda half: tolerances.gap_scales(1, half, math.inf), 1.0, 0.9),
    "a float32 kernel is resolved": (lambda resolution: tolerances.kernel_is_resolved(resolution, FLOAT32), 0.06, 0.04),
    "a bfloat16 kernel is resolved": (lambda resolution: tolerances.kernel_is_resolved(resolution, BFLOAT16), 0.3, 0.2),
}


@pytest.mark.parametrize("name", BOUNDARIES)
def test_boundary(name):
    question, no, yes = BOUNDARIES[name]
    assert not question(no)
    assert question(yes)


@pytest.mark.parametrize(("offset", "verdict"), [(64, "pass"), (512, "inconclusive")])
def test_real_gradients_that_are_half_rounding_are_no_pass(offset, verdict):
    # The offset rounds the gradient, which is x, to steps of 0.5 or of 4.
    report = gp.check_gradients(lambda x: (x + offset - offset).square(), randn(256, dtype=torch.bfloat16))
    assert report.verdict == verdict


@pytest.mark.parametrize(("offset", "verdict"), [(256, "pass"), (4096, "inconclusive")])
def test_one_gradient_that_is_all_rounding_is_no_pass(offset, verdict):
    def function(x, y):
        return (x + offset - offset).square() + 10 * y

    args = randn(256, dtype=torch.bfloat16), randn(256, seed=1, dtype=torch.bfloat16)
    assert gp.check_gradients(function, args).verdict == verdict


@pytest.mark.parametrize(("gain", "verdict"), [(1, "pass"), (2**10, "inconclusive")])
def test_a_saturated_gradient_may_be_all_rounding_unless_it_is_magnified(gain, verdict):
    x = torch.full((8,), 4.0 / gain, dtype=torch.bfloat16, requires_grad=True)
    assert gp.check_gradients(lambda x: (gain * x).tanh(), x).verdict == verdict
