"""Layouts, the cost of quantised formats, and both sides of the rules for what is shipped."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradproof._numerics import layouts, quantisation
from gradproof._numerics.masks import relative_error
from gradproof._numerics.quantisation import Format, Rounding
from gradproof._numerics.tolerances import shipped as rules

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=5), st.data())
def test_a_layout_can_be_undone_and_sampled_without_being_applied(shape, data):
    tensor = torch.randn(shape)
    layout = data.draw(st.sampled_from(layouts.of_weights(tuple(shape), (tensor.numel(),))))
    assert torch.equal(layout.undo(layout.apply(tensor), tuple(shape)), tensor)
    assert torch.equal(layouts.samples(tensor, layout), layouts.samples(layout.apply(tensor)))


def test_a_value_may_be_reshaped_or_permuted_but_not_both():
    assert [each.permutation for each in layouts.of_values((2, 4, 5, 3), (2, 3, 4, 5), False)] == [None, (0, 3, 1, 2)]
    assert [each.permutation for each in layouts.of_values((2, 4, 5, 3), (2, 60), True)] == [None]
    assert [len(layouts.of_values((4, 4), (4, 4), permute)) for permute in (False, True)] == [1, 2]


@pytest.mark.parametrize(
    ("low", "high", "dtype", "bits"),
    [
        (-127, 90, torch.int8, 8),
        (-64, 64, torch.int8, 7),
        (-8, 7, torch.int8, 4),
        (0, 15, torch.uint8, 4),
        (64, 191, torch.uint8, 7),
        (-10, 11, torch.int8, 8),
    ],
)
def test_narrow_codes_must_reach_the_end_of_their_range(low, high, dtype, bits):
    assert quantisation.bits_in_use(torch.tensor([low, high], dtype=dtype)) == bits


def test_rounding_to_a_format_is_torchs():
    weight = torch.randn(16, 40) * torch.linspace(0.5, 2, 16)[:, None]
    scales, zeros = weight.abs().amax(1) / 127, torch.zeros(16, dtype=torch.int32)
    expected = torch.fake_quantize_per_channel_affine(weight, scales, zeros, 0, -127, 127)
    torch.testing.assert_close(quantisation.rounded(weight, Format(8, 16)), expected)
    errors = [relative_error(quantisation.rounded(weight, Format(4, count)), weight) for count in (1, 16, 48)]
    assert errors == sorted(errors, reverse=True)


def test_the_seen_error_of_a_quantiser_is_the_real_one():
    values = torch.randn(4096)
    step = values.abs().max() / 127
    real = relative_error((values / step).round() * step, values)
    assert quantisation.to_grid(values, step, torch.tensor(0.0), (-127, 127)).error == pytest.approx(real, rel=0.05)
    real = relative_error(values.to(torch.float8_e4m3fn).float(), values)
    assert real < quantisation.to_float8(values, torch.float8_e4m3fn).error < 1.5 * real


def test_a_wide_range_is_owed_to_the_format_only_up_to_a_point():
    assert rules.format_error(Rounding(1000, 0.1, headroom=16.0)) == 0.1
    assert rules.format_error(Rounding(1000, 0.4, headroom=64.0)) == 0.1


def test_only_rare_and_cheap_clipping_is_owed_to_the_format():
    def error(share, cost):
        return rules.format_error(Rounding(10_000, 0.01, headroom=1.0, clipped=share, clip_error=cost))

    assert error(0.004, 0.02) == math.hypot(0.01, 0.02)
    assert error(0.004, 0.5) == math.hypot(0.01, 0.03)
    assert error(0.006, 0.02) == 0.01


def test_the_least_limits_are_those_of_the_manual():
    limits = [rules.limit(rules.honest_floor(torch.finfo(each).eps, 64), 0.0, 64) for each in DTYPES]
    assert limits == pytest.approx([1e-8, 2e-6, 1.7e-3, 1.4e-2], rel=0.06)


def test_a_constant_tensor_is_quantised_finely():
    found = quantisation.to_grid(torch.ones(4), torch.tensor(1 / 200), torch.tensor(0.0), (0, 255))
    assert found.error < 0.002 and found.headroom < 2
