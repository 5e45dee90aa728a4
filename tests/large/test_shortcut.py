"""The shortcut passes models whose differing code is equivalent, and never one that the full search would fail."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradproof as gp
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.roles import CANDIDATE
from gradproof._shadow.replay import Replay
from tests.cases import sweeps
from tests.cases.awkward_cases import custom
from tests.cases.tools import Apply, Net, covered, mlp, only_finding, passes, randn, scaled

pytestmark = pytest.mark.usefixtures("large")


@pytest.fixture
def replayed(monkeypatch):
    """The call sites of which some operator ran in the shadow."""
    sites, step = set(), Replay.step
    monkeypatch.setattr(Replay, "step", lambda self, op: sites.add(op.place.site) or step(self, op))
    return sites


def pair(ours, theirs):
    """Two residual networks that differ at the site `branch.1`."""
    reference = Net(lambda self, x: x + self.branch(x), branch=mlp(ours, torch.tanh))
    candidate = copy.deepcopy(reference)
    candidate.branch[1] = theirs if isinstance(theirs, nn.Module) else Apply(theirs)
    return reference, candidate


def silu_with_backward(factor):
    return custom(F.silu, lambda x, g: factor * g * x.sigmoid() * (1 + x * (1 - x.sigmoid())))


def with_hook(x):
    result = F.silu(x)
    if result.requires_grad:
        result.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
    return result


EQUIVALENT = {
    "spelled out": (F.silu, lambda x: x * x.sigmoid()),
    "custom backward": (F.silu, silu_with_backward(1)),
    "in place": (F.relu, lambda x: F.relu(x * 1, inplace=True)),
    "norm": (lambda x: F.layer_norm(x, [16], eps=0), lambda x: (x - x.mean(1, True)) / x.std(1, False, True)),
}
DIFFERENT = {
    "a tiny factor": (F.silu, lambda x: F.silu(x) * (1 + 1e-5), "different-code"),
    "only for large values": (F.silu, lambda x: F.silu(x.clamp(max=1)), "different-code"),
    "wrong backward": (F.silu, silu_with_backward(1.001), "different-gradient"),
    "detach": (F.silu, lambda x: x * x.sigmoid().detach(), "cut-gradient"),
    "lost precision": (F.silu, lambda x: F.silu(x) + 4096 - 4096, "lost-precision"),
    "a cast": (F.silu, lambda x: F.silu(x).half().float(), "lost-precision"),
    "opaque": (F.silu, custom(lambda x: torch.from_numpy(x.numpy().clip(0)), lambda x, g: g), "different-code"),
}


def test_a_copy_needs_no_shadow(replayed):
    report = passes(gp.compare(*pair(F.silu, F.silu), randn(8, 16)))
    assert not replayed and not report.notes
    assert {covered(report, name) for name in ("branch.0.weight", "branch.1", "args[0]")} == {"verified"}


@sweeps.seeds(1, 20)
@pytest.mark.parametrize("name", EQUIVALENT)
def test_only_the_site_that_differs_is_replayed(name, seeds, replayed):
    for seed in seeds:
        report = passes(gp.compare(*pair(*EQUIVALENT[name]), randn(8, 16, seed=seed), seed=seed))
        assert replayed == {"branch.1"} and "branch.1" in report.notes[-1]
        assert report.resolution <= 1e-8


@sweeps.seeds(1, 20)
@pytest.mark.parametrize("name", DIFFERENT)
def test_a_difference_is_named(name, seeds):
    ours, theirs, kind = DIFFERENT[name]
    for seed in seeds:
        report = gp.compare(*pair(ours, theirs), randn(8, 16, seed=seed, scale=2), seed=seed)
        assert only_finding(report, kind).site == "branch.1"


def test_a_hook_is_no_linear_backward():
    assert gp.compare(*pair(F.silu, with_hook), randn(8, 16)).findings[0].kind == "different-gradient"


def test_one_element_of_a_weight():
    reference, candidate = pair(F.silu, F.silu)
    candidate.branch[2].weight.data[3, 4] *= 1.001
    assert only_finding(gp.compare(reference, candidate, randn(8, 16)), "different-weights").site == "branch.2"


def test_a_constant_that_is_no_weight():
    def with_table(last):
        return lambda x: x * torch.tensor([1.0] * 15 + [last])

    assert only_finding(gp.compare(*pair(with_table(1), with_table(2)), randn(8, 16)), "different-code")


@pytest.mark.parametrize("swapped", [lambda a, b: (b, a), lambda a, b: (a.T, b)], ids=["order", "view"])
def test_equal_operators_whose_results_are_handed_on_otherwise(swapped):
    reference = Net(lambda self, x: (self.a(x), self.b(x)), a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    candidate = copy.deepcopy(reference)
    candidate.body = lambda self, x: swapped(self.a(x), self.b(x))
    assert gp.compare(reference, candidate, randn(16, 16)).verdict == "fail"


def test_a_lost_tie():
    reference, candidate = pair(F.silu, F.silu)
    reference.branch[2].weight = reference.branch[0].weight
    candidate.branch[2].weight.data.copy_(candidate.branch[0].weight)
    assert gp.compare(reference, candidate, randn(8, 16)).verdict == "fail"


def test_a_wrong_gradient_for_a_weight_of_the_site_that_differs():
    def with_gain(function):
        return Net(lambda self, x: x * function(self.gain), gain=nn.Parameter(torch.linspace(1, 2, 16)))

    passes(gp.compare(*pair(with_gain(torch.clone), with_gain(scaled(1))), randn(8, 16)))
    report = gp.compare(*pair(with_gain(torch.clone), with_gain(scaled(1.001))), randn(8, 16))
    assert only_finding(report, "different-gradient").names == ("branch.1.gain",)


def test_what_gets_no_gradient_is_not_claimed():
    reference = Net(
        lambda self, x: self.a(x) + 0 * self.b(self.c(x)), a=nn.Linear(16, 16), b=nn.Tanh(), c=nn.Linear(16, 16)
    )
    report = passes(gp.compare(reference, copy.deepcopy(reference), randn(8, 16)))
    assert [covered(report, name) for name in ("a", "b", "c.weight")] == [
        "verified",
        "not applicable",
        "not applicable",
    ]


def test_a_claim_that_is_never_measured_is_not_taken_as_shown(monkeypatch):
    replay = Shadows.replay

    def losing_the_candidate(self, role, watch, **options):
        if role is CANDIDATE and self.excerpts:
            watch.clear()
        return replay(self, role, watch, **options)

    monkeypatch.setattr(Shadows, "replay", losing_the_candidate)
    report = gp.compare(*pair(F.silu, lambda x: F.silu(x) * 1.001), randn(8, 16))
    assert only_finding(report, "different-code").site == "branch.1"


def test_a_traceback_can_show_the_arguments_of_a_search(monkeypatch):
    """Pytest prints them, and a generated repr of the graph would take hours."""
    seen, replay = [], Shadows.replay
    monkeypatch.setattr(Shadows, "replay", lambda self, *args, **kw: seen.append(self) or replay(self, *args, **kw))
    gp.compare(*pair(F.silu, F.gelu), randn(8, 16))
    model = seen[0].models.candidate
    assert max(len(repr(each)) for each in [seen[0], seen[0].root, model, model.tape, *model.tape.entries]) < 1000
