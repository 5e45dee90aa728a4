"""`torch.cond` and its relatives, whose branches torch would trace out of sight."""

import copy

import pytest
import torch
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.nn.attention.flex_attention import flex_attention

import gradproof as gp
from tests.cases.tools import Apply, only_finding, passes, randn, scaled


class Branching(nn.Module):
    def __init__(self, inner=torch.tanh):
        super().__init__()
        self.up, self.down, self.inner = nn.Linear(8, 8), nn.Linear(8, 8), Apply(inner)

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.inner(self.up(x)), lambda x: self.down(x).cos(), (x,))


class Looping(Branching):
    def forward(self, x):
        return torch.while_loop(
            lambda i, x: i < 3, lambda i, x: (i + 1, self.inner(self.up(x))), (torch.tensor(0), x)
        )[1]


def positive(seed=0):
    return randn(4, 8, seed=seed).abs().detach().requires_grad_()


@pytest.mark.parametrize("kind", [Branching, Looping])
def test_a_wrong_backward_in_a_branch_is_told_from_its_twin(kind):
    for seed in range(3):
        passes(gp.check(kind(), positive(seed), seed=seed))
        report = gp.check(kind(lambda x: scaled(1.01)(x.tanh())), positive(seed), seed=seed)
        assert report.findings and {finding.site.partition("#")[0] for finding in report.findings} == {"inner"}


def test_only_the_branch_that_is_taken_counts():
    passes(gp.check_gradients(Branching(scaled(2.0)), -positive()))


def test_compare_names_the_module_in_a_branch():
    reference = Branching()
    candidate = copy.deepcopy(reference)
    passes(gp.compare(reference, candidate, positive()))
    candidate.inner.function = lambda x: 1.001 * x.tanh()
    assert only_finding(gp.compare(reference, candidate, positive()), "different-code").site == "inner"


OTHERS = {
    "map": lambda x: map_rows(torch.sin, x),
    "scan": lambda x: scan(lambda carry, row: (carry * row.sin(), carry + row), x[0].cos(), x)[1],
    "flex_attention": lambda x: flex_attention(*[x.view(1, 1, 4, 8)] * 3),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", OTHERS)
def test_other_operators_that_trace_their_arguments_never_blame_the_user(name):
    def outcome(function):
        try:
            return gp.check_gradients(function, positive())
        except gp.GradproofError as error:
            return error

    print(outcome(OTHERS[name]))
    print(outcome(lambda x: OTHERS[name](scaled(1.01)(x))))
    try:
        OTHERS[name](positive()).sum().backward()
    except Exception as e:
        print("PLAIN", repr(e)[:200])
    assert 0
