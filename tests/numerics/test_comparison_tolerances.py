"""Both sides of each rule by which two runs are compared: what rounding does passes, and a small fault does not."""

import copy
import math

import pytest
import torch
from torch import nn

import gradproof as gp
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.drift.history import History
from gradproof._numerics import masks
from gradproof._numerics.tolerances import comparison as exact
from gradproof._numerics.tolerances import drift
from tests.cases.tools import Apply, mlp, only_finding, passes, scaled
from tests.cases.training import record_once

F64, F32, BF16 = (torch.finfo(dtype).eps for dtype in (torch.float64, torch.float32, torch.bfloat16))


def error(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())


def product_error(dtype, terms):
    """Of a matrix product in some dtype, from inputs that it holds exactly."""
    a, b = torch.randn(64, terms).to(dtype), torch.randn(terms, 64).to(dtype)
    return error(a @ b, a.double() @ b.double())


# Two runs that cannot be replayed


@pytest.mark.parametrize(("dtype", "fault"), [(torch.float32, 1e-4), (torch.float16, 5e-3), (torch.bfloat16, 3e-2)])
def test_a_site_may_round_a_long_sum(dtype, fault):
    assert product_error(dtype, 4096) < drift.site_rounding(torch.finfo(dtype).eps) < fault


def test_float64_is_held_to_its_own_precision():
    assert 1e3 * F64 < drift.site_rounding(F64) < F32 / 100


def test_the_same_numbers_may_differ_by_a_cast_and_no_more():
    x = torch.randn(1000, dtype=torch.float64)
    assert error(x.bfloat16(), x) < drift.same_numbers(BF16) < 0.01
    assert error(x.float(), x) < drift.same_numbers(F32) < 1e-5


def test_weights_of_one_dtype_are_held_closer_than_a_cast():
    x = torch.randn(1000)
    assert error(x.bfloat16(), x) < drift.weight_cast_limit(BF16, same_dtype=False) < 0.01
    assert error(x.half().bfloat16(), x.bfloat16()) < drift.weight_cast_limit(BF16, same_dtype=True) < BF16 / 2


def test_an_input_may_carry_the_last_outputs_error_but_is_never_other_data():
    assert drift.input_limit(F32, 0.0, later_in_step=False) < 1e-5 < drift.input_limit(F32, 0.0, later_in_step=True)
    assert 1e-3 < drift.input_limit(F32, 1e-3, later_in_step=False) < 0.02
    assert drift.input_limit(F32, 0.5, later_in_step=True) < 0.11
    assert drift.input_limit(0.0, 0.5, later_in_step=True) == 0  # integers


def test_an_inherited_error_may_grow_tenfold_times_the_gain():
    assert 9e-3 < drift.forward_limit(F32, inherited=1e-3, gain=1) < 2e-2
    assert 9e-2 < drift.forward_limit(F32, inherited=1e-3, gain=10) < 2e-1


def test_a_gradient_whose_terms_cancel_keeps_their_errors():
    terms = torch.randn(4096, 64)
    terms -= terms.mean(0)
    noise = (terms.sum(0) - terms.flip(0).sum(0)).norm() / terms.sum(0).norm()
    cancellation = terms.norm() / terms.sum(0).norm()
    assert (
        drift.backward_limit(F32, 0, 1, cancellation=1) < 1e-4 < noise < drift.backward_limit(F32, 0, 1, cancellation)
    )


def test_an_update_is_held_to_a_thousandth_unless_its_gradient_was_off_or_it_is_tiny():
    assert 1e-5 < drift.update_limit(F32, 0, count=256) < 1e-3
    assert drift.update_limit(F32, 1e-3, count=256) < 0.05 < drift.update_limit(F32, 1e-3, count=4)


def test_clipping_may_spread_an_error_but_adds_none():
    assert 2e-4 < drift.clipping_limit(F32, 1e-4) < 1e-3


@pytest.mark.parametrize(("changed", "excused"), [(0.005, True), (0.1, False)])
def test_rounding_flips_few_indices(changed, excused):
    assert drift.may_be_flipped_indices(changed, inherited=1e-7, count=10_000) == excused


@pytest.mark.parametrize(("excess", "share", "excused"), [(0.05, 0.01, True), (0.05, 0.6, False), (0.5, 0.01, False)])
def test_jumps_move_few_rows(excess, share, excused):
    assert drift.may_be_jumps(excess, share, inherited=1e-7, rows=1000) == excused


def test_kinks_explain_what_a_perturbed_relu_does_and_not_a_wrong_slope():
    x, forward_error = torch.randn(10**6), 1e-3
    moved = x + forward_error * torch.randn_like(x)
    assert drift.may_be_kinks(error(moved > 0, x > 0), forward_error, len(x))
    assert not drift.may_be_kinks(0.3, forward_error, len(x))
    assert not drift.may_be_kinks(1e-6, 0.0, len(x))  # equal forwards cross nothing


def test_a_custom_backward_is_believed_to_have_kinks_only_if_few_elements_differ():
    assert drift.may_be_hidden_kinks(0.01, 1e-6) and not drift.may_be_hidden_kinks(0.05, 1e-6)


def test_quantised_values_lie_on_a_grid_and_others_do_not():
    x = torch.randn(256)
    assert drift.lies_on_a_grid(len((10 * x).round().unique()), 256) and not drift.lies_on_a_grid(len(x.unique()), 256)


def test_other_experts_explain_only_a_moderate_error_in_half_precision():
    assert drift.may_be_rerouting(0.1, honest=BF16, gradient=False)
    assert not drift.may_be_rerouting(0.9, honest=BF16, gradient=False)
    assert not drift.may_be_rerouting(0.1, honest=F32, gradient=False)


@pytest.mark.parametrize(("count", "believed"), [(10**6, True), (100, False)])
def test_crossings_in_every_step_are_believed_only_of_a_large_tensor(count, believed):
    history, found = History(), Discrepancy(cause=None, phase="backward")
    chance = drift.chance_of_crossing(count, inherited=1e-7, density=drift.KINK_DENSITY)
    verdicts = [history.count_crossing("site", chance, found) for _ in range(5)]
    assert verdicts[0] is None and (verdicts[-1] is None) == believed


@pytest.mark.parametrize(("inside", "outputs", "excused"), [(1.4, 1e-7, True), (0.01, 1e-7, False), (1.4, 1e-3, False)])
def test_a_convention_is_another_tensor_inside_and_none_outside(inside, outputs, excused):
    assert drift.is_convention(inside, outputs, inherited=1e-7) == excused


def test_one_weight_stands_out_only_far_beyond_the_usual_drift():
    assert drift.stands_out(0.5, usual=1e-4) and not drift.stands_out(5e-3, usual=1e-4)


def test_updates_from_the_same_bits_may_differ_only_in_rounding():
    assert not drift.exceeds_exact_update(2 * F32, F32, weight=1.0, update=1e-3)
    assert drift.exceeds_exact_update(1e-5, F32, weight=1.0, update=1e-3)


def test_replicas_may_round_their_update_apart():
    assert not drift.replicas_updated_apart(F32, F32, weight=1.0, update=1e-3)
    assert drift.replicas_updated_apart(1e-4, F32, weight=1.0, update=1e-3)


def test_ratios_of_gradients_are_told_from_the_number_of_ranks():
    assert drift.is_about_one(1.1) and not drift.is_about_one(2) and not drift.is_about_one(0.5)
    assert drift.is_same_factor(8 * (1 + BF16), 8) and not drift.is_same_factor(7, 8)


@pytest.mark.parametrize(("factor", "verdict"), [(1 + 5e-6, "pass"), (1 + 2e-4, "fail")])
@pytest.mark.parametrize("fault", [lambda factor: lambda x: factor * x, scaled], ids=["forward", "backward"])
def test_the_smallest_fault_that_a_float32_diff_sees(fault, factor, verdict, tmp_path):
    reference, x = mlp(torch.clone), torch.randn(32, 16)
    candidate = copy.deepcopy(reference)
    candidate[1] = Apply(fault(factor))
    paths = [record_once(model, (x,), tmp_path / name, "full") for name, model in (("a", reference), ("b", candidate))]
    assert gp.diff(*paths).verdict == verdict


# Two models in the shadow


@pytest.mark.parametrize(("dtype", "fault"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
def test_a_real_error_may_be_a_few_times_the_honest_one(dtype, fault):
    eps, honest = torch.finfo(dtype).eps, product_error(dtype, 512)
    limit = exact.error_limit(eps, exact.honest_error(eps, honest, gradient=False), 4096, gradient=False)
    assert 2 * honest < limit < fault


def test_an_honest_error_that_could_not_be_measured_is_a_few_roundings():
    assert product_error(torch.bfloat16, 512) < exact.honest_error(BF16, None, gradient=False) <= BF16
    assert BF16 < exact.honest_error(BF16, None, gradient=True) < 0.05


def test_few_elements_may_all_round_badly():
    assert exact.honest_floor(BF16, count=4096) < BF16 / 2 < exact.honest_floor(BF16, count=4)


@pytest.mark.parametrize(("factor", "verdict"), [(1 + 1e-12, "pass"), (1 + 1e-8 / 3, "fail")])
def test_the_smallest_fault_that_compare_sees(factor, verdict):
    reference = mlp(torch.clone).double()
    candidate = copy.deepcopy(reference)
    candidate[1] = Apply(lambda x: factor * x)
    assert gp.compare(reference, candidate, torch.randn(8, 16, dtype=torch.float64)).verdict == verdict


def test_a_hook_on_a_weight_is_seen_down_to_the_limit_of_whole_gradients():
    reference, x = nn.Linear(8, 8), torch.randn(4, 8)
    for factor, check in ((1 + 1e-12, passes), (1 + 1e-5, lambda report: only_finding(report, "different-gradient"))):
        candidate = copy.deepcopy(reference)
        candidate.weight.register_hook(lambda gradient, factor=factor: gradient * factor)
        check(gp.compare(reference, candidate, x))


def test_only_a_fraction_of_a_usual_size_counts_as_rounded():
    rounded = torch.tensor(math.sqrt(3072)).bfloat16()
    assert abs(float(rounded) / math.sqrt(3072) - 1) < exact.constant_rounding(rounded) < 0.02
    assert [exact.constant_rounding(torch.tensor(value)) for value in (8.0, 1e-6, -1e9)] == [0, 0, 0]


@pytest.mark.parametrize(("number", "expected"), [(0.7978846, True), (0.125, False), (math.pi, False), (1e-5, False)])
def test_a_constant_typed_to_seven_digits_is_recognised(number, expected):
    assert exact.is_shortened(number) == expected


@pytest.mark.parametrize(("inside", "output", "gone"), [(1.0, 1e-7, True), (1.0, 1e-4, False), (1e-4, 1e-9, False)])
def test_only_a_large_difference_can_vanish(inside, output, gone):
    assert exact.has_vanished(inside, output) == gone


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_cast_is_told_from_a_change_of_a_few_spacings(dtype):
    weight = torch.randn(64, 64, dtype=torch.float64)
    assert exact.equal_up_to_cast(weight, weight.to(dtype))
    assert not exact.equal_up_to_cast(weight, (weight * (1 + 8 * torch.finfo(dtype).eps)).to(dtype))


def test_a_fresh_weight_is_uncorrelated_and_a_trained_one_is_not():
    weight = torch.randn(64, 64)
    assert exact.is_uncorrelated(weight, torch.randn(64, 64))
    assert not exact.is_uncorrelated(weight, weight + 3 * torch.randn(64, 64))


@pytest.mark.parametrize(("centre", "flattened"), [(0.0, False), (7.0, True)])
def test_a_cast_flattens_only_values_that_lie_close_together(centre, flattened):
    assert exact.is_flattened(centre + 0.06 * torch.rand(16), torch.bfloat16) == flattened
    assert not exact.is_flattened(torch.ones(16), torch.bfloat16)


@pytest.mark.parametrize(("wrong", "seen"), [(3, False), (10, True)])
def test_only_a_few_rows_may_flip(wrong, seen):
    expected = torch.randn(32, 4)
    got = torch.cat([-expected[:wrong], expected[wrong:]])
    assert bool(masks.error_without_worst_rows(got, expected, exact.rows_that_may_flip)) == seen


def test_a_long_sum_is_rounding_and_a_tenth_is_not():
    assert not exact.is_beyond_rounding(product_error(torch.bfloat16, 4096), BF16)
    assert exact.is_beyond_rounding(0.1, BF16)


def test_kinks_explain_what_rounded_weights_do_to_a_gradient_and_no_wrong_slope():
    x, forward_error = torch.randn(10**6), 1e-4
    moved = x + forward_error * torch.randn_like(x)
    assert error(moved > 0, x > 0) < exact.kinked_gradient_limit(forward_error) < 0.05
    assert exact.kinked_gradient_limit(1e-14) == exact.EXACT_GRADIENT


@pytest.mark.parametrize(("factor", "verdict"), [(1 + 1e-6, "pass"), (1 + 1e-4, "fail")])
def test_the_smallest_fault_that_shows_in_a_python_number(factor, verdict):
    report = gp.compare(lambda x: x.norm().item(), lambda x: factor * x.norm().item(), torch.randn(8))
    assert report.verdict == verdict


def test_tensors_agree_in_part_only_where_they_are_not_zero():
    x = torch.randn(8, 8)
    assert masks.agrees_in_part(x.triu(), x, exact.VISIBLE)
    assert not masks.agrees_in_part(1.01 * x.relu(), x.relu(), exact.VISIBLE)


@pytest.mark.parametrize(("hidden", "same"), [(-1e4, True), (-9984.0, True), (-1e9, True), (-1e3, False)])
def test_masks_are_equal_whichever_large_number_they_hide_with(hidden, same):
    scores = torch.randn(8, 8)
    expected, got = (scores.masked_fill(torch.ones(8, 8).triu(1) > 0, value) for value in (-1e30, hidden))
    assert (masks.relative_error(got, expected) == 0) == same
