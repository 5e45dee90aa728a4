"""What outlives a call, and what only looks like padding, rounding or several faults."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from gradproof._numerics import patterns
from tests.cases.tools import Apply, mlp, only_finding, passes, randn
from tests.compare.test_blame import MASK, and_removed, into_layer_before, trained
from tests.compare.test_hidden import Net, X, named, places, status

# A copy of a weight that is older than the run


@pytest.mark.parametrize(
    ("cast", "keep"),
    [
        (torch.Tensor.double, lambda self: vars(self)),
        (torch.Tensor.bfloat16, lambda self: vars(self)),
        (torch.Tensor.clone, lambda self: self.cache),
    ],
)
def test_a_cast_that_was_cached_under_no_grad(cast, keep):
    def cached(self, x):
        if "copy" not in keep(self):
            keep(self)["copy"] = cast(self.weight)
        return F.linear(cast(x), keep(self)["copy"], cast(self.bias)).float()

    layer = Net(lambda self, x: F.linear(cast(x), cast(self.weight), cast(self.bias)).float(), cache={})
    layer.weight, layer.bias = nn.Linear(16, 16).parameters()
    reference = mlp(layer)
    candidate = copy.deepcopy(reference)
    candidate[1].body = cached
    passes(gp.compare(reference, candidate, X))
    with torch.no_grad():
        candidate(X)
    finding = only_finding(gp.compare(reference, candidate, X), "cut-gradient")
    assert (finding.site, finding.names) == ("1", ("1.weight",))
    passes(gp.compare(reference, candidate, X, allow="1"))
    passes(gp.compare(reference, candidate, X, backward=False))


def test_weights_that_were_fused_into_a_parameter_or_into_a_constant():
    reference = Net(lambda self, x: torch.cat([self.q(x), self.k(x)], -1), q=nn.Linear(16, 4, False))
    reference.k = nn.Linear(16, 4, False)
    candidate = copy.deepcopy(reference)
    candidate.body = lambda self, x: F.linear(x, self.qk)
    candidate.qk = torch.cat([candidate.q.weight, candidate.k.weight]).detach()
    assert only_finding(gp.compare(reference, candidate, X), "cut-gradient").names == ("q.weight", "k.weight")
    candidate.qk = nn.Parameter(candidate.qk)
    del candidate.q, candidate.k
    passes(gp.compare(reference, candidate, X))


# The first call


def wrong_at_first(factor):
    factors = iter([factor])
    return Apply(lambda x: x.sin() * next(factors, 1))


@pytest.mark.parametrize("after", [nn.Tanh(), nn.Dropout(0.2), Apply(lambda x: x + torch.randn_like(x))])
def test_a_first_call_that_is_wrong(after):
    reference = mlp(wrong_at_first(1), after)
    candidate = copy.deepcopy(reference)
    passes(gp.compare(reference, candidate, X))
    candidate[1] = wrong_at_first(1.1)
    assert only_finding(gp.compare(reference, candidate, X), "not-repeatable").site == "1"
    candidate[1] = wrong_at_first(1.1)
    passes(gp.compare(reference, candidate, X, allow="1"))
    reference[1] = wrong_at_first(1.1)
    assert [each.kind for each in passes(gp.compare(reference, candidate, X)).warnings] == ["not-repeatable"]


def test_a_first_call_that_draws_a_table_is_not_wrong():
    tables = []

    def noisy(x):
        if not tables:
            tables.append(torch.rand(3))
        return F.dropout(x)

    passes(gp.compare(lambda x: F.dropout(x), noisy, X))


# Sparse state


def with_edges(body, layout=torch.sparse_coo):
    layer = Net(body, rate=0.9)
    layer.register_buffer("edges", torch.rand(6, 6).tril().to_sparse(layout=layout))
    return mlp(layer)


@pytest.mark.parametrize(
    "update", [lambda self: self.edges.mul_(self.rate), lambda self: setattr(self, "edges", self.edges * self.rate)]
)
def test_a_sparse_buffer_that_is_updated(update):
    reference = with_edges(lambda self, x: (update(self), x.tanh())[1])
    cast, wrong = copy.deepcopy(reference).bfloat16(), copy.deepcopy(reference)
    wrong[1].rate = 0.89
    assert status(passes(gp.compare(copy.deepcopy(reference), cast, X)), "1.edges", "forward") == "verified"
    finding = only_finding(gp.compare(reference, wrong, X), "different-weights")
    assert (finding.site, finding.names) == ("1", ("1.edges",))


def test_a_sparse_buffer_that_differs_is_not_blamed_on_the_code():
    reference = with_edges(lambda self, x: self.rate * (self.edges @ x))
    candidate = copy.deepcopy(reference)
    passes(gp.compare(reference, copy.deepcopy(reference).bfloat16(), X))
    candidate[1].rate = 0.8
    only_finding(gp.compare(reference, candidate, X), "different-code")
    candidate[1].rate, candidate[1].edges = 0.9, 2 * candidate[1].edges
    finding = only_finding(gp.compare(reference, candidate, X), "different-weights")
    assert (finding.site, finding.names) == ("1", ("1.edges",))


# Dims that are as long as the mask


def test_classes_are_no_padding():
    reference = Net(lambda self, x, attention_mask: self.head(x[:, 0]), head=nn.Linear(8, 6))
    candidate, inputs = copy.deepcopy(reference), (randn(2, 6, 8), {"attention_mask": MASK[1:]})
    passes(gp.compare(reference, candidate, *inputs))
    candidate.head.weight.data[4:] = candidate.head.weight.data[4:].flip(0)
    assert only_finding(gp.compare(reference, candidate, *inputs), "different-weights").site == "head"


@pytest.mark.parametrize("name", ["memory_key_padding_mask", "attention_mask"])
def test_the_positions_of_another_sequence_are_no_padding(name):
    def build(last):
        return Net(
            lambda self, x, **masks: self.at(x), at=Apply(lambda x: x + torch.arange(6).clamp(max=last)[:, None])
        )

    inputs = randn(2, 6, 8), {name: MASK[1:] if name == "attention_mask" else MASK[1:] == 0}
    passes(gp.compare(build(5), build(6), *inputs))
    assert places(gp.compare(build(5), build(3), *inputs)) == [("at", "forward")]


@pytest.mark.parametrize(
    "is_real", [lambda ids, lengths: ids != 0, lambda ids, lengths: torch.arange(6) < lengths[:, None]]
)
def test_a_port_may_know_the_padding_from_other_arguments(is_real):
    reference = Net(lambda self, ids, lengths, attention_mask: self.table(ids), table=nn.Embedding(9, 4))
    port = copy.deepcopy(reference)
    port.body = lambda self, ids, lengths, attention_mask: self.table(ids) * is_real(ids, lengths)[..., None]
    passes(gp.compare(reference, port, (MASK * torch.arange(3, 9), MASK.sum(1)), {"attention_mask": MASK}))


# Half precision


def variance(x, offset):
    return (x + offset).square().mean(1) - (x + offset).mean(1) ** 2


@pytest.mark.parametrize(
    "result",
    [
        lambda x, offset: variance(x, offset)[0].item(),
        lambda x, offset: variance(x, offset).detach().float().numpy(),
        lambda x, offset: (x + offset).argmax(-1),
        lambda x, offset: (x + offset).argmax(-1).tolist(),
    ],
)
@pytest.mark.parametrize("offset", [0, 500])
def test_numbers_and_indices_that_are_far_off(result, offset):
    reference = nn.Sequential(nn.Linear(16, 16), Apply(lambda x: result(x, offset)))
    report = gp.compare(reference, copy.deepcopy(reference).bfloat16(), X)
    assert bool(report) == (offset == 0)
    assert not any(note.startswith("Only in the") for note in report.notes)


def test_a_model_that_was_cast_in_place():
    model = nn.Linear(16, 2)
    with pytest.raises(gp.GradproofError, match="one model, in bfloat16"):
        gp.compare(model, model.bfloat16(), X)
    with pytest.raises(gp.GradproofError, match=r"^The reference raised"):
        gp.compare(model, copy.deepcopy(model), X)


# One cause


@pytest.mark.parametrize("fold", [into_layer_before, and_removed])
def test_a_fold_that_lost_its_bias_is_one_finding(fold):
    reference = named(fc0=nn.Linear(16, 16), norm0=trained(nn.BatchNorm1d(16)), act=nn.ReLU()).eval()
    port = copy.deepcopy(reference)
    fold(port, 0)
    report = passes(gp.compare(reference, port, X))
    assert not any(row["part"] == "buffer" for row in report.coverage)
    port.fc0.bias.data.zero_()
    assert only_finding(gp.compare(reference, port, X), "different-weights").site == "fc0"
    port.fc0.bias.data.copy_(nn.utils.fuse_linear_bn_eval(reference.fc0, reference.norm0).bias * 1.1)
    finding = only_finding(gp.compare(reference, port, X), "different-weights")
    assert finding.site == "fc0" and "norm0 seems to be folded" in finding.message
    with torch.no_grad():
        real = float((port.fc0(X) - reference[:2](X)).norm() / reference[:2](X).norm())
    assert (finding.evidence["folded"], finding.evidence["error"]) == ("norm0", pytest.approx(real, rel=1e-3))


def test_a_missing_create_graph_is_one_finding():
    def penalised(self, x):
        score = self.critic(x).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=self.create_graph, retain_graph=True)
        return score + (slope.norm(dim=1) - 1).square().mean()

    reference = Net(penalised, critic=mlp(nn.Tanh()), create_graph=True)
    candidate = copy.deepcopy(reference)
    passes(gp.compare(reference, candidate, X))
    candidate.create_graph = False
    assert "Pass create_graph=True" in only_finding(gp.compare(reference, candidate, X), "cut-gradient").message


@pytest.mark.parametrize("seed", range(3))
def test_a_fault_behind_a_clamped_gate(seed):
    gate = nn.Parameter(torch.zeros(()))
    reference = Net(lambda self, x: x + self.gate.clamp(0, 1) * self.f(x), f=nn.Tanh(), gate=gate)
    candidate = copy.deepcopy(reference)
    assert status(passes(gp.compare(reference, candidate, X, seed=seed)), "f", "backward") == "verified"
    candidate.f = nn.ReLU()
    assert places(gp.compare(reference, candidate, X, seed=seed)) == [("f", "forward")]


def test_a_round_factor_is_not_explained_by_a_square_root():
    assert patterns.scaled(2, [("x", (4, 8))]).describe() == "is 2.00 times too large"
    assert "square root of 8" in patterns.scaled(8**0.5, [("x", (4, 8))]).describe()


@pytest.mark.parametrize("changed", range(3))
def test_another_rate_of_dropout_leaves_the_later_ones_their_draws(changed):
    reference = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1)) for _ in range(3)))
    candidate = copy.deepcopy(reference)
    candidate[changed][1].p = 0.2
    assert [each.site for each in gp.compare(reference, candidate, randn(4, 16)).findings] == [f"{changed}.1"]


def test_a_hook_that_is_not_run_is_a_note():
    reference, x = nn.Linear(16, 16), randn(4, 16)
    candidate = copy.deepcopy(reference)
    assert not gp.check(candidate, x).notes
    candidate.weight.register_post_accumulate_grad_hook(lambda weight: pytest.fail("it may step an optimizer"))
    for report in (gp.check(candidate, x), gp.compare(reference, candidate, x)):
        assert "post-accumulate hooks on weight was not checked" in passes(report).notes[0]
