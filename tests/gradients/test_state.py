"""Backwards that are right in one plain run, and wrong beside the other calls of a training loop."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradproof as gp
from tests.cases.awkward_cases import custom
from tests.cases.tools import Net, covered, mlp, only_finding, passes, randn


def on_attribute(layer, make):
    if layer.cache is None or (layer.refreshes and torch.is_grad_enabled()):
        layer.cache = make()
    return layer.cache


def in_dict(layer, make):
    if "cpu" not in layer.by_device or (layer.refreshes and torch.is_grad_enabled()):
        layer.by_device["cpu"] = make()
    return layer.by_device["cpu"]


DERIVED = {
    "cast": lambda weight: weight.bfloat16().float(),
    "transposed": lambda weight: weight.T.contiguous().T,
    "normalised": lambda weight: 3 * F.normalize(weight),
}


def caching(keep, derive, refreshes):
    def body(self, x):
        return F.linear(x, keep(self, lambda: DERIVED[derive](self.weight)))

    return mlp(Net(body, weight=nn.Parameter(torch.randn(16, 16)), cache=None, by_device={}, refreshes=refreshes))


@pytest.mark.parametrize("keep", [on_attribute, in_dict])
@pytest.mark.parametrize("derive", DERIVED)
@pytest.mark.parametrize("validated", [False, True])
def test_a_weight_that_is_cached_without_a_graph(keep, derive, validated):
    healthy, faulty, x = caching(keep, derive, True), caching(keep, derive, False), randn(8, 16)
    if validated:
        with torch.no_grad():
            healthy(x), faulty(x)
    assert not passes(gp.check(healthy, x)).warnings
    finding = only_finding(report := gp.check(faulty, x), "cut-gradient")
    assert covered(report, "1.weight") == "failed"
    assert (finding.site, finding.names) == ("1", ("1.weight",))
    assert (faulty[1].cache is not None or bool(faulty[1].by_device)) == validated


@pytest.mark.parametrize(("drift", "verdict"), [(0.05, "fail"), (1.0, "pass")])
def test_a_copy_outside_the_model_is_known_by_its_values(drift, verdict):
    weight = nn.Parameter(torch.randn(16, 16))
    copies = {"w": (weight + drift * torch.randn(16, 16)).detach().half()}
    model = mlp(Net(lambda self, x: x @ copies["w"].float(), weight=weight))
    assert gp.check(model, randn(8, 16)).verdict == verdict


def test_a_cache_for_inference_is_only_a_warning():
    report = passes(gp.check(caching(on_attribute, "cast", False).eval(), randn(8, 16)))
    assert [each.kind for each in report.warnings] == ["cut-gradient"]


def test_a_cache_with_an_old_graph_is_not_checked():
    model, x = caching(on_attribute, "cast", False), randn(8, 16)
    model(x)
    report = gp.check(model, x)
    assert (report.verdict, covered(report, "1.weight")) == ("inconclusive", "not checked")


@pytest.mark.parametrize("called", [False, True])
def test_a_model_that_remembers_has_no_cache(called):
    def body(self, x):
        y = (self.cell(x) + (self.start if self.state is None else self.state)).tanh()
        self.state = y.detach()
        return y

    model, x = Net(body, cell=nn.Linear(16, 16), start=nn.Parameter(torch.randn(8, 16)), state=None), randn(8, 16)
    if called:
        model(x)
    assert not passes(gp.check(model, x)).warnings


def add_to(weight, own):
    weight.grad = own if weight.grad is None else weight.grad + own


def copy_into(weight, own):
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    weight.grad.copy_(own)


@pytest.mark.parametrize("store", [add_to, copy_into, lambda weight, own: setattr(weight, "grad", own)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_backward_that_stores_a_gradient_must_add_it(store, dtype):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.x, ctx.weight = x, weight
            return x @ weight

        @staticmethod
        def backward(ctx, grad):
            store(ctx.weight, ctx.x.T @ grad)
            return grad @ ctx.weight.T, None

    model = mlp(Net(lambda self, x: Fused.apply(x, self.weight), weight=nn.Parameter(torch.randn(16, 16)))).to(dtype)
    report = gp.check(model, randn(8, 16, dtype=dtype))
    if store is add_to:
        passes(report)
    else:
        finding = only_finding(report, "backward-overwrites")
        assert (finding.site, finding.names) == ("1", ("1.weight",))
    assert model[1].weight.grad is None


@pytest.mark.parametrize("kept", ["slope", "mask"])
@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_state_that_a_second_forward_replaces(kept, tokens, shared):
    class Act(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            holder = Act if shared else ctx
            holder.slope = x.cos() if kept == "slope" else torch.rand_like(x).round()
            return x.sin() if kept == "slope" else x * holder.slope

        @staticmethod
        def backward(ctx, grad):
            return grad * (Act if shared else ctx).slope

    model = nn.Sequential(nn.Embedding(9, 16) if tokens else nn.Identity(), *mlp(Act.apply))
    report = gp.check(model, torch.arange(8) if tokens else randn(8, 16))
    assert [finding.site for finding in report.findings] == ["2"] * shared, str(report)
    assert report.ok != shared


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("on_module", [False, True])
def test_a_checkpoint_that_reads_what_the_last_forward_left(reentrant, on_module):
    def body(self, x):
        self.gate = gate = torch.rand(8, 16)
        return checkpoint(lambda h: self.net(h * (self.gate if on_module else gate)), x, use_reentrant=reentrant)

    report = gp.check(Net(body, net=mlp(torch.tanh)), randn(8, 16))
    assert report.verdict == ("fail" if on_module else "pass"), str(report)


def test_an_allowed_surrogate_may_follow_a_schedule():
    def body(self, x):
        self.calls += 1
        return custom(torch.clone, lambda _, grad: -self.calls * grad)(x)

    passes(gp.check(mlp(Net(body, calls=0)), randn(8, 16), allow="1"))


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("clears", [False, True])
def test_a_kernel_that_is_wrong_on_its_first_call(phase, opaque, clears):
    def double(x):
        values = x.detach().numpy() if opaque else x
        total = 0
        for _ in range(1 if hasattr(double, "tuned") else 3):
            total = (0 if clears else total) + 2 * values
        double.tuned = True
        return torch.from_numpy(np.array(total)) if opaque else total

    if phase == "forward":
        kernel = custom(double, lambda x, grad: 2 * grad)
    else:
        kernel = custom(lambda x: 2 * x, lambda x, grad: double(grad))
    report = gp.check(mlp(kernel), randn(8, 16))
    if clears:
        passes(report)
    else:
        finding = only_finding(report, "not-repeatable")
        assert (finding.site, finding.phase) == ("1", phase)
