"""The limits for additive masks, each from both sides."""

import pytest
import torch

from gradproof import _torch
from gradproof._shadow.buffers import constant
from gradproof._shadow.operators import MaskSoftener

ADD = _torch.schema(torch.ops.aten.add.Tensor)


def soften(scores, mask):
    return MaskSoftener().soften(ADD, [scores, mask], [constant(scores), constant(mask)], live=[True, False])


@pytest.mark.parametrize(("level", "softened"), [(-0.99e8, False), (-1e8, True), (-torch.inf, False)])
def test_only_a_finite_mask_that_swallows_the_scores_is_softened(level, softened):
    mask = torch.tensor([0, 0, level, level])
    assert (soften(torch.ones(4), mask) is not None) == softened


@pytest.mark.parametrize("score", [0.0, 1.0, 1e4])
def test_a_softened_mask_hides_the_largest_score_but_not_a_small_step(score):
    scores = torch.tensor([-score, score], dtype=torch.float64)
    masked = scores + soften(scores, torch.tensor([0, -1e9])).values
    assert masked.softmax(0).tolist() == [1, 0]
    step = 1e-9
    assert float(masked[1] + step - masked[1]) == pytest.approx(step, rel=0.05)
