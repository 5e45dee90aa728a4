"""Each limit of a kernel sweep from both sides: an error just inside it passes, and one just outside is seen."""

import math

import pytest
import torch

import gradproof as gp
from gradproof._numerics.tolerances import kernels as rules
from tests.cases.awkward_cases import custom

EPS = torch.finfo(torch.float32).eps


def check(reference, kernel, x):
    """A sweep of a few cases, since the spec has one input and no sizes."""
    spec = gp.OpSpec(reference, lambda make: x.detach().clone().requires_grad_(x.requires_grad), dtypes=[x.dtype])
    return gp.check_op(spec, kernel, devices=["cpu"])


def verdicts(reference, make_kernel, x, inside, outside):
    return [check(reference, make_kernel(error), x).verdict for error in (inside, outside)]


def copy_that_adds(error, where=0):
    """A kernel for `torch.clone`. That rounds nothing, so its limits are the dtype's alone."""

    def kernel(x):
        result = x.clone()
        result[where] += error
        return result

    return kernel


def float32_rounding(**options):
    return rules.kernel_rounding(EPS, torch.float32, 16, **options)


def measured(size, noise=None, own_error=None, **options):
    zeros = torch.zeros_like(size)
    own = rules.reference_rounding(zeros if own_error is None else own_error)
    noise = zeros if noise is None else noise
    return rules.measured_limit(float32_rounding(), size, rules.typical_size(size), noise, own, **options)


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64)


@pytest.mark.parametrize(
    ("dtype", "length", "inside", "outside"),
    [
        (torch.float32, 16, 68, 76),
        (torch.float64, 16, 68, 76),
        (torch.float32, 1024, 120, 136),  # a longer sum may lose more
        (torch.bfloat16, 16, 3, 5),
        (torch.float16, 1024, 3, 5),  # but not in half precision
    ],
)
def test_one_element_may_be_off_by_some_spacings(dtype, length, inside, outside):
    eps = torch.finfo(dtype).eps
    x = torch.ones(length, dtype=dtype)
    assert verdicts(torch.clone, copy_that_adds, x, inside * eps, outside * eps) == ["pass", "fail"]


def test_a_gradient_may_be_off_by_more_than_an_output():
    def kernel(error):
        return custom(torch.clone, lambda x, g: g * (1 + error))

    x = torch.ones(16, requires_grad=True)
    assert verdicts(torch.clone, kernel, x, 500 * EPS, 800 * EPS) == ["pass", "fail"]


def test_many_elements_may_not_all_use_their_limit():
    def kernel(error):
        return copy_that_adds(error, slice(None))

    assert verdicts(torch.clone, kernel, torch.ones(256), 26 * EPS, 32 * EPS) == ["pass", "fail"]
    assert check(torch.clone, kernel(32 * EPS), torch.ones(255)).verdict == "pass"


def test_float32_inside_float64_gets_little_more_than_its_rounding():
    def verdict(error):
        spec = gp.OpSpec(torch.clone, lambda make: torch.ones(16, dtype=make.dtype))
        wrong = copy_that_adds(error)
        return gp.check_op(spec, lambda x: wrong(x) if x.dtype == torch.float64 else x.clone(), devices=["cpu"]).verdict

    assert [verdict(19 * EPS), verdict(21 * EPS)] == ["pass", "fail"]


@pytest.mark.parametrize(("dtype", "inside", "outside"), [(torch.float32, 60, 70), (torch.float16, 3 / 1024, 5 / 1024)])
def test_a_zero_may_be_off_by_what_underflow_loses(dtype, inside, outside):
    tiny = torch.finfo(dtype).tiny
    x = torch.zeros(16, dtype=dtype)
    assert verdicts(torch.clone, copy_that_adds, x, inside * tiny, outside * tiny) == ["pass", "fail"]


def test_only_a_value_near_the_top_of_the_range_may_overflow():
    def verdict(top):
        x = torch.tensor([top, 1.0], dtype=torch.float16)
        return check(torch.clone, lambda x: x.masked_fill(x > 2, math.inf) if x[1] < 2 else 1 / 0, x).verdict

    assert [verdict(65_200), verdict(64_800)] == ["pass", "fail"]


def test_whole_numbers_must_be_exact():
    def kernel(error):
        return lambda x: x.long() + error

    assert verdicts(lambda x: x.long(), kernel, torch.full((4,), 1000.5), 0, 1) == ["pass", "fail"]


def test_a_whole_number_may_take_a_step_only_near_a_boundary():
    def verdict(x):
        return check(lambda x: (x * 0.125).long(), lambda x: (x * 0.125).long() - 1, torch.full((4,), x)).verdict

    assert [verdict(8 + 8 * 32 * EPS), verdict(8 + 8 * 512 * EPS)] == ["pass", "fail"]


def test_a_gradient_may_take_the_other_side_only_on_a_kink():
    def verdict(x):
        always_passes_it_on = custom(torch.relu, lambda x, g: g)
        return check(torch.relu, always_passes_it_on, torch.full((8,), x, requires_grad=True)).verdict

    assert [verdict(0.0), verdict(-1e-6)] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("dtype", "result_dtype", "inside", "outside"),
    [
        (torch.float32, torch.float32, 60, 70),
        (torch.bfloat16, torch.bfloat16, 10, 14),
        (torch.float32, torch.int64, 240, 270),
    ],
)
def test_kinks_are_sought_some_spacings_away(dtype, result_dtype, inside, outside):
    eps = torch.finfo(dtype).eps
    assert inside * eps < rules.kink_eps(eps, result_dtype) < outside * eps


def test_half_a_jump_in_a_replay_allows_a_whole_one_and_a_smooth_move_allows_none():
    up, down = torch.tensor([0.5, 0.5]), torch.tensor([0.0, -0.5])
    assert rules.limit_with_jumps(torch.zeros(2), rules.jumps_at_kinks(up, down, torch.float32)).tolist() == [1, 0]


def test_a_boundary_allows_a_whole_number_one_step_however_far_a_replay_moved_it():
    up, down = torch.tensor([3.0, 0.0]), torch.tensor([-3.0, 0.0])
    assert rules.limit_with_jumps(torch.zeros(2), rules.jumps_at_kinks(up, down, torch.int64)).tolist() == [1, 0]


def test_a_maximum_may_pass_its_gradient_to_any_tied_element_but_not_to_a_close_second():
    def to_the_last_that_is_close(x, g):
        close = x >= x.amax() - 2.0**-38
        return g * (close & (close.cumsum(0) == close.sum()))

    def verdict(second):
        x = torch.tensor([1.0, second], dtype=torch.float64, requires_grad=True)
        return check(torch.amax, custom(torch.amax, to_the_last_that_is_close), x).verdict

    assert [verdict(1.0), verdict(1 - 2.0**-40)] == ["pass", "fail"]


def test_only_tied_elements_may_share_a_gradient_in_any_way():
    jumps = rules.jumps_with_ties(torch.zeros(2), torch.tensor([1.5e-6, 2.5e-6]), torch.ones(2), 1.0)
    assert jumps[0] == 0 and 2.5 < jumps[1] < 3.5


def test_a_few_huge_elements_do_not_loosen_the_limit_of_the_rest():
    def limit_of_last(huge):
        size = ones(100)
        size[:huge] = 1e6
        return rules.spacing_limit(float32_rounding(), size, rules.typical_size(size))[-1]

    assert limit_of_last(25) < 200 * EPS
    assert limit_of_last(26) > 1


def test_the_typical_size_is_the_root_mean_square_up_to_twice_the_upper_quartile():
    def typical(last_quarter):
        return rules.typical_size(torch.cat([ones(75), last_quarter * ones(25)]))

    assert typical(3) == pytest.approx(math.sqrt(3))
    assert typical(4) == 2  # the root mean square is 2.2


def test_the_sample_of_a_large_result_reaches_every_column():
    size = ones(4096, 2)
    size[:, 0] = 1e-3
    assert rules.typical_size(size) == pytest.approx(math.sqrt(0.5), rel=0.01)


def test_a_quiet_row_is_held_to_its_own_scale():
    def allows(error, scale, width):
        size = ones(8, width)
        size[0] = scale
        return error <= rules.spacing_limit(float32_rounding(), size, 1.0)[0, 0]

    assert allows(30 * EPS, 1e-3, 16)
    assert not allows(30 * EPS, 5e-4, 16)
    assert allows(30 * EPS, 5e-4, 15)  # so short a row may be small by chance
    assert allows(30 * EPS, 0, 16)


def test_a_small_result_takes_its_typical_size_from_a_larger_case():
    assert rules.lacks_typical_size(ones(63), 1.0) and rules.lacks_typical_size(0 * ones(64), 0.0)
    assert not rules.lacks_typical_size(ones(64), 1.0)


def test_terms_that_cancel_allow_what_rounding_them_costs():
    def kernel(error):
        return lambda x: x + error

    def reference(x):
        return (x + 1024) - 1024

    assert verdicts(reference, kernel, torch.ones(16), 1024 * EPS, 1000 * 1024 * EPS) == ["pass", "fail"]
    assert check(torch.clone, kernel(1024 * EPS), torch.ones(16)).verdict == "fail"


def test_an_element_without_noise_gets_a_share_of_the_terms_that_cancel_elsewhere():
    noise = 1024 * EPS * ones(16)
    noise[0] = 0
    assert 70 < measured(ones(16), noise)[0] / (1024 * EPS) < 75


def test_a_result_that_is_rounded_once_gets_less_of_the_noise():
    noise, own = ones(1), rules.reference_rounding(0 * ones(1))
    half = rules.kernel_rounding(torch.finfo(torch.float16).eps, torch.int64, 16)
    assert 2 < rules.measured_integer_limit(half, noise, own) < 3
    assert 7 < rules.measured_integer_limit(float32_rounding(), noise, own) < 9


def test_a_kernel_may_be_off_where_the_reference_is():
    own_error = torch.tensor([0.01, 0.0, math.inf], dtype=torch.float64)
    limit = measured(ones(3), own_error=own_error)
    assert 0.055 < limit[0] < 0.065
    assert 0.03 < limit[1] < 0.05  # the reference is right there by luck
    assert limit[2] == math.inf


def test_a_row_that_cancels_in_an_opaque_reference_is_not_a_quiet_one():
    def allows(error, left_over, opaque):
        size = ones(8, 16)
        size[0] = left_over
        return error <= measured(size, opaque_gradient=opaque)[0, 0]

    assert allows(EPS, 1e-14, opaque=True)
    assert not allows(EPS, 2e-14, opaque=True)
    assert not allows(EPS, 1e-14, opaque=False)


def test_a_coarse_reference_widens_the_limit():
    def allows(error, coarse):
        return error <= rules.spacing_limit(float32_rounding(coarse_reference=coarse), ones(1), 1.0)

    assert allows(140 * EPS, coarse=True)
    assert not allows(150 * EPS, coarse=True) and not allows(140 * EPS, coarse=False)


def test_float8_may_round_once_but_not_to_the_next_value():
    limit = rules.spacing_limit(rules.kernel_rounding(EPS, torch.float8_e4m3fn, 16), 2 * ones(1), 0.0)
    assert 0.125 < limit < 0.25  # its values at 2 are 0.25 apart


def test_a_float8_result_is_judged_without_any_wider_float_beside_it():
    def verdict(factor):
        spec = gp.OpSpec(lambda ids: ids.to(torch.float8_e4m3fn), lambda make: torch.arange(1, 5), dtypes=["float32"])
        return gp.check_op(spec, lambda ids: (factor * ids).to(torch.float8_e4m3fn), devices=["cpu"]).verdict

    assert [verdict(1), verdict(2)] == ["pass", "fail"]


def test_a_limit_as_large_as_the_value_proves_nothing():
    assert rules.could_have_failed(torch.tensor([0.45, 0.55]), torch.ones(2)).tolist() == [True, False]


def test_a_float64_call_that_gives_garbage_is_not_taken_for_exact():
    assert rules.is_same_computation(1.4 * ones(4), torch.ones(4))
    assert not rules.is_same_computation(1.6 * ones(4), torch.ones(4))


def test_an_error_near_its_limit_gets_no_exact_edge():
    def pattern(error_ratio):
        def kernel(x):
            return copy_that_adds(error_ratio * 2 * 40 * EPS)(x) if len(x) == 64 else x.clone()

        spec = gp.OpSpec(torch.clone, lambda make, n: torch.ones(n), sizes={"n": 64}, dtypes=["float32"])
        return gp.check_op(spec, kernel, devices=["cpu"]).findings[0].evidence["pattern"]

    assert pattern(9) == "only when the last dimension is large (64 here)"
    assert pattern(11) == "only when the last dimension is 64"


def test_only_a_pass_with_room_to_spare_rules_out_a_gradual_failure():
    assert rules.passes_narrowly(0.55) and not rules.passes_narrowly(0.45)


def test_a_dtype_that_would_hide_an_error_says_nothing_about_it():
    half_eps = torch.finfo(torch.float16).eps
    assert rules.could_show_at(half_eps, 2100, EPS) and not rules.could_show_at(half_eps, 2000, EPS)


def test_nan_is_another_sort_of_error_than_a_very_wrong_number():
    assert rules.is_unbounded(math.inf) and not rules.is_unbounded(1e30)


def test_a_failure_is_much_worse_from_ten_times_on():
    assert rules.is_much_worse(0.11, 0.01) and not rules.is_much_worse(0.09, 0.01)
    assert rules.is_much_worse(math.inf, 1.0) and not rules.is_much_worse(math.inf, math.inf)


def test_a_result_is_zero_if_it_is_far_below_its_limit():
    assert rules.is_zero_but_for_rounding(2000, in_double=False)
    assert not rules.is_zero_but_for_rounding(500, in_double=False)
    assert rules.is_zero_but_for_rounding(500, in_double=True)
