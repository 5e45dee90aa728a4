"""`torch.cond` and its relatives, whose branches torch would trace out of sight."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.nn.attention.flex_attention import flex_attention

import gradproof as gp
from gradproof import _torch
from tests.cases.tools import Apply, only_finding, passes, randn, scaled


class Branching(nn.Module):
    def __init__(self, inner=torch.tanh):
        super().__init__()
        self.up, self.down, self.inner = nn.Linear(8, 8), nn.Linear(8, 8), Apply(inner)

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.inner(self.up(x)), lambda x: self.down(x).cos(), (x,))


class Looping(Branching):
    def forward(self, x):
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, self.inner(self.up(x))), (torch.tensor(0), x))[
            1
        ]


def positive(seed=0):
    return randn(4, 8, seed=seed).abs().detach().requires_grad_()


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Torch compiles these operators. If it met a branch again with another constant, it would make that dynamic."""
    torch.compiler.reset()


NO_BACKWARD = pytest.mark.skipif(torch.__version__ < "2.9", reason="while_loop has a backward only from torch 2.9 on")


@pytest.mark.parametrize("kind", [Branching, pytest.param(Looping, marks=NO_BACKWARD)])
def test_a_wrong_backward_in_a_branch_is_told_from_its_twin(kind):
    wrong = scaled(1.01)
    for seed in range(3):
        passes(gp.check(kind(), positive(seed), seed=seed))
        report = gp.check(kind(lambda x: wrong(x.tanh())), positive(seed), seed=seed)
        assert report.findings and {finding.site.partition("#")[0] for finding in report.findings} == {"inner"}


def test_only_the_branch_that_is_taken_counts():
    wrong = scaled(2.0)
    passes(gp.check_gradients(Branching(lambda x: wrong(x)), -positive()))


def test_compare_names_the_module_in_a_branch():
    reference = Branching()
    candidate = copy.deepcopy(reference)
    passes(gp.compare(reference, candidate, positive()))
    candidate.inner.function = lambda x: 1.001 * x.tanh()
    assert only_finding(gp.compare(reference, candidate, positive()), "different-code").site == "inner"


LOOPS = {
    "map": lambda op, x: map_rows(lambda row: op(row.sin()), x),
    "scan": lambda op, x: scan(lambda carry, row: (op(carry * row.sin()), carry + row), x[0].cos(), x)[1],
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_wrong_backward_in_a_loop_over_rows_is_told_from_its_twin(name):
    right, wrong = scaled(1.0), scaled(1.01)
    passes(gp.check_gradients(lambda x: LOOPS[name](right, x), positive()))
    torch.compiler.reset()
    assert gp.check_gradients(lambda x: LOOPS[name](wrong, x), positive()).verdict == "fail"


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_gives_what_torch_gives(name):
    x = positive().detach()
    expected = LOOPS[name](torch.tanh, x)
    with _torch.eager():
        assert torch.equal(LOOPS[name](torch.tanh, x), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_compared_as_one_operator():
    def attention(scale):
        return Apply(lambda x: F.scaled_dot_product_attention(x, x, x, scale=scale))

    x, flex = randn(1, 2, 8, 16).detach(), Apply(lambda x: flex_attention(x, x, x))
    passes(gp.compare(attention(0.25), flex, x, backward=False))
    only_finding(gp.compare(attention(0.26), flex, x, backward=False), "different-code")
