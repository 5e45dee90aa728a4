"""compare also differentiates inputs that need no gradient. That must not harm a loss which cannot bear it."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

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


@pytest.mark.parametrize("loss", LOSSES)
def test_only_the_harmful_input_is_left_out_and_it_is_named(loss):
    args = torch.randn(4, 4), torch.eye(4)
    report = passes(gp.compare(loss, lambda x, target: loss(x, target), args))
    assert [note.split()[3] for note in report.notes if "was not compared" in note] == ["args[1]"]
    only_finding(gp.compare(loss, lambda x, target: loss(scaled(1.01)(x), target), args), "different-gradient")


def test_it_is_also_named_if_only_the_candidate_refuses():
    report = passes(gp.compare(lambda x, y: (x * y).sum(), raises_in_the_forward, (torch.randn(4, 4), torch.eye(4))))
    assert any("args[1] was not compared" in note and "AssertionError" in note for note in report.notes)


def test_an_error_that_we_did_not_cause_is_raised():
    with pytest.raises(gp.GradproofError, match="The candidate raised ZeroDivisionError"):
        gp.compare(torch.sin, lambda x: 1 / 0, torch.randn(4))


def test_a_gradient_that_the_user_asks_for_is_not_dropped():
    args = randn(4, 4), torch.eye(4).requires_grad_()
    report = gp.compare(has_no_slope_at_zero, lambda *both: has_no_slope_at_zero(*both), args)
    only_finding(report, "non-finite-gradient")
    with pytest.raises(gp.GradproofError, match="inplace"):
        gp.compare(raises_in_the_backward, lambda *both: raises_in_the_backward(*both), args)


def test_a_part_is_compared_although_the_whole_refuses_such_inputs():
    model = Net(lambda self, x, target: raises_in_the_forward(self.layer(x), target), layer=torch.nn.Linear(4, 4))
    passes(gp.compare(model, copy.deepcopy(model), (randn(4, 4), torch.eye(4)), include=["layer"]))


def test_without_a_backward_no_gradient_is_added():
    report = passes(gp.compare(raises_in_the_forward, lambda x, y: (x * y).sum(), (torch.ones(4),) * 2, backward=False))
    assert not report.notes and "the backward excluded" in str(report)


@pytest.mark.parametrize("loss", LOSSES)
def test_it_is_left_out_under_reentrant_checkpointing_too(loss):
    def forward(self, x, target):
        return loss(checkpoint(self.layer, x, use_reentrant=True), target)

    model = Net(forward, layer=torch.nn.Linear(4, 4))
    report = passes(gp.compare(model, copy.deepcopy(model), (randn(4, 4), torch.eye(4))))
    assert [note.split()[3] for note in report.notes if "was not compared" in note] == ["args[1]"]
