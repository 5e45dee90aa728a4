"""Weights that do not learn, although every gradient is right."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence

import gradproof as gp
from tests.cases.tools import Apply, Net, only_finding, passes, randn

HOLDERS = {
    "rest[0].weight": (lambda layer: [layer], lambda rest, x: rest[0](x)),
    "rest['a'][0].weight": (lambda layer: {"a": (layer,)}, lambda rest, x: rest["a"][0](x)),
    "rest.layer.weight": (lambda layer: types.SimpleNamespace(layer=layer), lambda rest, x: rest.layer(x)),
    "rest[0]": (lambda layer: [layer.weight], lambda rest, x: x @ rest[0]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_layer_that_the_model_does_not_list(name):
    hold, use = HOLDERS[name]
    layer, x = nn.Linear(4, 4, bias=False), randn(3, 4)
    model = Net(lambda self, x: use(self.rest, self.first(x)), first=nn.Linear(4, 4), rest=hold(layer))
    assert [each.names for each in passes(gp.check(model, x)).warnings] == [(name,)]
    lacking, whole = torch.optim.SGD(model.parameters()), torch.optim.SGD([*model.parameters(), layer.weight])
    assert only_finding(gp.check(model, x, optimizer=lacking), "never-stepped").names == (name,)
    assert not gp.check(model, x, optimizer=whole).findings


def test_a_listed_or_frozen_layer_is_no_warning():
    for rest in (nn.ModuleList([nn.Linear(4, 4)]), [nn.Linear(4, 4).requires_grad_(False)]):
        model = Net(lambda self, x: self.rest[0](self.first(x)), first=nn.Linear(4, 4), rest=rest)
        assert not passes(gp.check(model, randn(3, 4), optimizer=torch.optim.SGD(model.parameters()))).warnings


@pytest.mark.parametrize(
    "gain", [lambda: torch.ones(4, requires_grad=True), lambda: nn.Parameter(torch.ones(4).double()).float()]
)
def test_a_tensor_that_is_no_parameter(gain):
    model = Net(lambda self, x: self.first(x) * self.gain, first=nn.Linear(4, 4), gain=gain())
    report = gp.check(model, randn(3, 4), optimizer=torch.optim.SGD(model.parameters()))
    assert only_finding(report, "never-stepped").names == ("gain",)


def test_a_layer_that_the_forward_makes():
    model = Net(lambda self, x: nn.Linear(4, 2)(self.first(x)), first=nn.Linear(4, 4))
    assert [each.kind for each in passes(gp.check(model, randn(3, 4))).warnings] == ["never-stepped"]
    only_finding(gp.check(model, randn(3, 4), optimizer=torch.optim.SGD(model.parameters())), "never-stepped")


def test_a_lazy_layer_in_a_plain_list_is_refused():
    with pytest.raises(gp.GradproofError, match="not initialised"):
        gp.check(Net(lambda self, x: self.rest[0](x), rest=[nn.LazyLinear(2)]), randn(3, 4))


def test_a_draw_that_cuts_off_every_weight_is_no_pass():
    report = gp.check(nn.Sequential(nn.Linear(4, 8), Apply(lambda h: 2 * gaussian(h).sample())), torch.randn(6, 4))
    assert (report.verdict, [each.kind for each in report.warnings]) == ("inconclusive", ["cut-gradient"])


def gaussian(h):
    return Normal(h[:, :4], h[:, 4:].exp())


def with_kl(self, h):
    return self.after(gaussian(h).sample()).square().mean() + kl_divergence(gaussian(h), Normal(0, 1)).mean()


def reinforce(distribution, self):
    action = distribution.sample()
    return -(distribution.log_prob(action) * action.detach().float().cos()).mean()


def by_hand(self, h):
    action = torch.multinomial(h.softmax(-1), 1)
    return h.log_softmax(-1).gather(1, action).sum()


def scored_twice(self, h):
    action = gaussian(h).sample()
    return gaussian(h).log_prob(action).sum(-1) * self.after(action).sum(-1)


DRAWS = {
    "a VAE": (True, lambda self, h: self.after(gaussian(h).sample())),
    "with a KL term": (True, with_kl),
    "a discrete code": (True, lambda self, h: self.after(Bernoulli(logits=h[:, :4]).sample())),
    "rsample": (False, lambda self, h: self.after(gaussian(h).rsample())),
    "a Gaussian policy": (False, lambda self, h: reinforce(gaussian(h), self)),
    "a categorical policy": (False, lambda self, h: reinforce(Categorical(logits=h), self)),
    "a Bernoulli policy": (False, lambda self, h: reinforce(Bernoulli(logits=h), self)),
    "a policy by hand": (False, by_hand),
    "with a critic": (False, scored_twice),
    "an action to be scored later": (False, lambda self, h: (gaussian(h).sample(), h)),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("seed", range(2))
def test_a_draw_is_a_warning_only_where_nothing_takes_the_place_of_its_gradient(name, seed):
    warned, body = DRAWS[name]
    model = nn.Sequential(nn.Linear(4, 8), Net(body, after=nn.Linear(4, 4)))
    report = passes(gp.check(model, randn(6, 4).detach(), seed=seed))
    assert [(each.kind, each.site) for each in report.warnings] == [("cut-gradient", "1")] * warned
    assert not gp.check(model, randn(6, 4).detach(), allow="1").warnings


@pytest.mark.parametrize(
    ("chosen", "eps", "dtype", "warned"),
    [
        (1, 1e-20, torch.float32, True),
        (1, 1e-6, torch.float32, True),
        (1, 1e-9, torch.bfloat16, True),
        (1, 1e-2, torch.float32, False),
        (2, 1e-20, torch.float32, False),
        (2, 1e-9, torch.bfloat16, False),
    ],
)
def test_a_router_whose_gradient_cancels(chosen, eps, dtype, warned):
    def body(self, x):
        weights = self.gate(x).softmax(-1).topk(chosen).values
        return (weights / (weights.sum(-1, keepdim=True) + eps))[:, :1] * self.expert(x)

    model = Net(body, gate=nn.Linear(8, 4, bias=False), expert=nn.Linear(8, 8)).to(dtype)
    report = passes(gp.check(model, randn(32, 8, dtype=dtype)))
    assert [(each.site, each.names) for each in report.warnings] == [("gate", ("gate.weight",))] * warned


def test_a_small_gradient_and_a_bias_that_cancels_are_no_warning():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), Apply(lambda x: 1e-7 * F.gelu(x)), nn.Linear(8, 8))
    assert not passes(gp.check(model, randn(32, 8))).warnings
    report = passes(gp.check(model[:2], randn(32, 8)))
    assert not report.warnings and any("0.bias cancels" in note for note in report.notes)


@pytest.mark.parametrize("zeros", [["b"], ["a", "b"]])
def test_zero_factors_that_hide_each_other(zeros):
    model = Net(lambda self, x: x + self.b(self.a(x)), a=nn.Linear(8, 2, bias=False), b=nn.Linear(2, 8, bias=False))
    for name in zeros:
        nn.init.zeros_(model.get_submodule(name).weight)
    warned = [each.names for each in passes(gp.check(model, randn(4, 8))).warnings]
    assert warned == ([("a.weight", "b.weight")] if len(zeros) == 2 else [])
