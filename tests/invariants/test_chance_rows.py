"""An argument that is as long as the batch need not have rows."""

import pytest
import torch

import gradproof as gp
from tests.cases.tools import Net, only_finding, passes, randn

FORMS = pytest.mark.parametrize("form", [list, torch.tensor])


def normalising(leak):
    def forward(self, images, mean, std, gain):
        mean, std = (torch.as_tensor(each).to(images)[:, None, None] for each in (mean, std))
        scaled = (images - mean) / std * torch.as_tensor(gain).to(images)[:, None, None, None]
        return scaled + leak * images.mean(0)

    return Net(forward)


def arguments(form):
    """The last one really has a value for each row."""
    return randn(3, 3, 4, 5), form([0.1, 0.2, 0.3]), form([1.0, 2.0, 3.0]), form([4.0, 5.0, 6.0])


@FORMS
def test_a_value_for_each_channel_stays_whole(form):
    passes(gp.check_invariants(normalising(0), arguments(form), expect="batch"))


@FORMS
def test_a_leak_is_still_found(form):
    report = gp.check_invariants(normalising(1e-6), arguments(form), expect="batch")
    assert "depends on row" in only_finding(report, "broken-invariant").message
