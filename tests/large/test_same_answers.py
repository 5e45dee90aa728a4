"""What is spared on a large model changes no finding and no coverage."""

import copy

import pytest
import torch
from torch import nn

import gradproof as gp
from gradproof._gradients.second_opinion import SecondOpinion
from tests.cases import decoder, divergence_cases, gradient_cases, invariance_cases, sweeps
from tests.cases.awkward_cases import custom
from tests.cases.large import treat_all_as_large
from tests.cases.tools import Apply, Net, mlp, only_finding, passes, randn, scaled


def gist(report):
    findings = [(each.kind, each.site, each.phase, each.names) for each in report.findings]
    return report.verdict, findings, {(row["name"], row["phase"], row["status"]) for row in report.coverage}


def same_when_large(monkeypatch, check):
    small = check()
    treat_all_as_large(monkeypatch)
    large = check()
    assert gist(large) == gist(small), f"{small}\n{large}"
    return small, large


@pytest.mark.parametrize("buggy", [True, False])
@pytest.mark.parametrize("name", sweeps.one_in(10, gradient_cases.BUGS))
def test_gradient_cases(monkeypatch, name, buggy):
    case = gradient_cases.BUGS[name]
    _, large = same_when_large(monkeypatch, lambda: gp.check_gradients(*case["make"](buggy), order=case["order"]))
    assert large.verdict == ("fail" if buggy else "pass")


@pytest.mark.heavy
@pytest.mark.parametrize("name", divergence_cases.BUGS)
def test_porting_bugs(monkeypatch, name):
    _, large = same_when_large(monkeypatch, lambda: gp.compare(*divergence_cases.BUGS[name]["make"]()))
    assert [each.site for each in large.findings] == [divergence_cases.BUGS[name]["culprit"]]


@pytest.mark.heavy
@pytest.mark.parametrize("name", divergence_cases.BENIGN)
def test_benign_pairs(monkeypatch, name):
    _, large = same_when_large(monkeypatch, lambda: gp.compare(*divergence_cases.BENIGN[name]()))
    passes(large)


def one_block():
    model = decoder.build()
    model.layers = model.layers[:1]
    return model


def test_a_decoder_is_checked_as_finely(monkeypatch):
    small, large = same_when_large(monkeypatch, lambda: gp.check(one_block(), decoder.tokens(2, 6)))
    assert passes(large).resolution < 10 * small.resolution


def with_spoiled_weight_gradient(factors):
    """A wide layer, so that its weight's gradient is folded with the real number of bins."""
    layer = nn.Linear(256, 256, bias=False)
    spoil = scaled(factors)
    return Net(lambda self, x: x @ spoil(self.layer.weight).T, layer=layer)


@sweeps.seeds(1, 10)
def test_one_element_of_a_folded_gradient_is_found(monkeypatch, seeds):
    treat_all_as_large(monkeypatch, bins=4093)
    for seed in seeds:
        factors, x = torch.ones(256, 256), randn(8, 256, seed=seed).detach()
        passes(gp.check_gradients(with_spoiled_weight_gradient(factors), x, seed=seed))
        model = with_spoiled_weight_gradient(factors)
        factors[17, 40 + seed] = 1.001
        finding = only_finding(gp.check_gradients(model, x, seed=seed))
        assert (finding.names, finding.evidence["index"]) == (("layer.weight",), [17, 40 + seed])


def test_an_element_that_its_bin_dilutes_is_still_disputed(monkeypatch):
    """It is off by 1.5 times the limit of a typical element, and by less than the limit of its bin."""
    treat_all_as_large(monkeypatch, bins=4093)
    disputed, original = [], SecondOpinion.disputed.func
    monkeypatch.setattr(SecondOpinion.disputed, "func", lambda self: disputed.append(original(self)) or disputed[-1])
    place = torch.zeros(256, 256, dtype=torch.float64)
    place[3, 5] = 1

    def backward(_, grad):
        return grad + place * 3e-6 * (grad.square().mean().sqrt() + grad.abs())

    gp.check_gradients(custom(torch.clone, backward), randn(256, 256, dtype=torch.float64))
    assert [variable.name for variable in disputed[0]] == ["args[0]"]


def test_a_rounded_constant_passes_in_a_folded_gradient(monkeypatch):
    treat_all_as_large(monkeypatch, bins=4093)
    passes(gp.check_gradients(with_spoiled_weight_gradient(1 + 5e-7).double(), randn(8, 256).detach().double()))


def test_a_cut_shows_its_element(monkeypatch):
    model, x = mlp(lambda x: x * x.detach(), width=32), randn(4, 32)
    small, large = same_when_large(monkeypatch, lambda: gp.check_gradients(model, x))
    assert only_finding(large, "cut-gradient").evidence["tensor"] in small.findings[0].names


def test_a_kink_is_stepped_off(monkeypatch):
    model, x = mlp(torch.relu, width=32), randn(4, 32)
    model[0].bias.data.zero_()
    x.data[0] = 0
    _, large = same_when_large(monkeypatch, lambda: gp.check_gradients(model, x))
    assert "kink" in " ".join(passes(large).notes)


def test_a_wrong_gradient_of_a_weight_is_diagnosed_in_full(monkeypatch):
    factors, x = torch.ones(256, 256), randn(8, 256)
    reference = with_spoiled_weight_gradient(1.0)
    candidate = with_spoiled_weight_gradient(factors)
    candidate.load_state_dict(reference.state_dict())
    factors[17, 40] = 1.001
    small, large = same_when_large(monkeypatch, lambda: gp.compare(reference, candidate, x))
    assert only_finding(large, "different-gradient").evidence["index"] == [17, 40]
    assert large.findings[0].message == small.findings[0].message


def test_a_cast_copy(monkeypatch):
    reference, ids = one_block(), decoder.tokens(2, 6)
    candidate = copy.deepcopy(reference).bfloat16()
    candidate.layers[0].mlp_norm.eps = 1e-6
    _, large = same_when_large(monkeypatch, lambda: gp.compare(reference, candidate, ids))
    assert only_finding(large, "different-code").site == "layers.0.mlp_norm"


@pytest.mark.parametrize("buggy", [True, False])
@pytest.mark.parametrize("name", sweeps.one_in(18, invariance_cases.BUGS))
def test_invariance_cases(monkeypatch, name, buggy):
    _, large = same_when_large(monkeypatch, lambda: gp.check_invariants(**invariance_cases.BUGS[name]["make"](buggy)))
    assert large.verdict == ("fail" if buggy else "pass")


def test_invariants_of_a_layer_that_compares_dtypes(monkeypatch):
    model = Net(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(32, 32, batch_first=True))
    properties = ["batch", "causal", "checkpointing"]
    small, large = same_when_large(monkeypatch, lambda: gp.check_invariants(model, randn(2, 6, 32), expect=properties))
    assert passes(large).resolution == small.resolution


def test_a_recomputation_that_differs_is_located_from_whole_gradients(monkeypatch):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.calls = nn.Linear(32, 32), 0

        def forward(self, x):
            self.calls += 1
            return self.layer(x * self.calls).tanh()

    model = nn.Sequential(nn.Linear(32, 32), Counting(), Apply(torch.sin))
    small, large = same_when_large(
        monkeypatch, lambda: gp.check_invariants(model, randn(4, 32), expect="checkpointing")
    )
    assert only_finding(large, small.findings[0].kind).message == small.findings[0].message


def test_a_weight_that_a_recomputation_changes_again(monkeypatch):
    def shrinking(self, x):
        self.codes.data.mul_(0.9)
        return (x @ self.codes.clone()).square()

    model = nn.Sequential(nn.Linear(32, 32), Net(shrinking, codes=nn.Parameter(randn(32, 32).detach())))
    _, large = same_when_large(monkeypatch, lambda: gp.check_invariants(model, randn(4, 32), expect="checkpointing"))
    assert large.verdict == "fail"
