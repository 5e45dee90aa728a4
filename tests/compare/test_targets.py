"""compare also differentiates inputs that need no gradient. That must not harm a loss which cannot bear it."""

import copy

import pytest
import torch

import gradproof as gp
from tests.cases.tools import Net, covered, only_finding, passes, randn, scaled


def raises_in_the_backward(x, target):
    weights = target.sum(0).reciprocal()
    weights[weights.isinf()] = 0
    return (weights * x * target).sum()


def raises_in_the_forward(x, target):
    assert not target.requires_grad
    return (x * target).sum()


def has_no_slope_at_zero(x, target):
    return (x * target.sqrt()).sum()


LOSSES = [raises_in_the_backward, raises_in_the_forward, has_no_slope_at_zero]


@pytest.mark.parametrize("loss", LOSSES)
def test_the_prediction_is_still_compared(loss):
    args = randn(4, 4), torch.eye(4)
    assert covered(passes(gp.compare(loss, lambda x, target: loss(x, target), args)), "args[0]") == "verified"
    only_finding(gp.compare(loss, lambda x, target: loss(scaled(1.01)(x), target), args), "different-gradient")


def test_a_gradient_that_the_user_asks_for_is_not_dropped():
    args = randn(4, 4), torch.eye(4).requires_grad_()
    report = gp.compare(has_no_slope_at_zero, lambda *both: has_no_slope_at_zero(*both), args)
    only_finding(report, "non-finite-gradient")
    with pytest.raises(gp.GradproofError, match="inplace"):
        gp.compare(raises_in_the_backward, lambda *both: raises_in_the_backward(*both), args)


def test_a_part_is_compared_although_the_whole_refuses_such_inputs():
    model = Net(lambda self, x, target: raises_in_the_forward(self.layer(x), target), layer=torch.nn.Linear(4, 4))
    passes(gp.compare(model, copy.deepcopy(model), (randn(4, 4), torch.eye(4)), include=["layer"]))
