"""What the output tensors alone would not show: zero weights, plain values, writes, and what lies beside `allow=`."""

import copy
import dataclasses
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from tests.cases import sweeps
from tests.cases.tools import Apply, mlp, only_finding, passes, randn, scaled

X = randn(6, 16).detach()
DTYPES = pytest.mark.parametrize("dtype", sweeps.one_in(2, [torch.bfloat16, torch.float32]), ids=str)


class Net(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def places(report):
    return [(finding.site, finding.phase) for finding in report.findings]


def status(report, name, phase):
    (row,) = [row for row in report.coverage if (row["name"], row["phase"]) == (name, phase)]
    return row["status"]


def zeroed(layer):
    nn.init.zeros_(layer.weight)
    return layer


# Coverage


def test_a_healthy_copy_verifies_every_output_site_and_gradient():
    reference = mlp(nn.BatchNorm1d(16), nn.Tanh())
    report = passes(gp.compare(reference, copy.deepcopy(reference), X))
    verified = {(row["part"], row["name"], row["phase"]) for row in report.coverage if row["status"] == "verified"}
    wanted = {("site", site, phase) for site in ["", *"01234"] for phase in ("forward", "backward")}
    wanted |= {("weight", name, "backward") for name, _ in reference.named_parameters() if name != "0.bias"}
    wanted |= {("buffer", f"1.{name}", "forward") for name in ("running_mean", "running_var", "num_batches_tracked")}
    assert verified == wanted | {("output", "output", "forward"), ("argument", "args[0]", "backward")}
    assert status(report, "0.bias", "backward") == "not applicable"  # the norm takes it out again
    assert report.resolution == 1e-10 and not report.warnings


def test_what_the_user_leaves_out_is_excluded():
    reference = mlp(nn.Tanh())
    candidate = copy.deepcopy(reference)
    report = passes(gp.compare(reference, candidate, X, backward=False))
    assert status(report, "0.weight", "backward") == "excluded" and "backward" not in report.summary
    candidate[1] = nn.GELU()
    assert status(passes(gp.compare(reference, candidate, X, allow="1")), "1", "forward") == "excluded"


def test_a_dead_branch_is_not_called_verified():
    reference = Net(lambda self, x: (self.dead(x), self.live(x))[1], dead=nn.Tanh(), live=nn.Linear(16, 2))
    candidate = copy.deepcopy(reference)
    candidate.dead = nn.ReLU()
    report = passes(gp.compare(reference, candidate, X))
    assert status(report, "dead", "forward") == status(report, "dead", "backward") == "not applicable"
    assert any("change no result" in note and "dead" in note for note in report.notes)


@pytest.mark.parametrize(
    ("function", "x"), [(lambda x: x.sum(), X[:0]), (lambda x: x.sum(0) + 1, X[:0]), (torch.relu, -X.abs())]
)
def test_no_rows_and_only_zeros_verify_nothing(function, x):
    assert gp.compare(function, lambda x: function(3 * x), x).verdict == "inconclusive"


def test_a_numpy_candidate_has_no_backward_and_its_forward_counts():
    layer = nn.Linear(16, 4)
    weight, bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()
    for wrap in (torch.from_numpy, np.asarray):
        report = passes(gp.compare(layer, lambda x, wrap=wrap: wrap(x.detach().numpy() @ weight.T + bias), X))
        assert "backward" not in report.summary and any("no backward" in note for note in report.notes)
        only_finding(gp.compare(layer, lambda x, wrap=wrap: wrap(x.detach().numpy() @ weight.T), X), "different-code")


def test_the_same_weights_and_code_are_a_warning_and_other_code_is_none():
    model = mlp(nn.Tanh())
    for twin in (model, copy.copy(model), lambda x: model(x)):
        assert len(passes(gp.compare(model, twin, X)).warnings) == 1
    port = copy.copy(model)
    port._modules = dict(model._modules) | {"1": Apply(lambda x: 2 * (2 * x).sigmoid() - 1)}
    assert not passes(gp.compare(model, port, X)).warnings


# Zero weights

HIDERS = {
    "adapter": lambda: Net(
        lambda self, x: x + self.b(self.f(self.a(x))),
        a=nn.Linear(16, 4),
        f=nn.Tanh(),
        b=zeroed(nn.Linear(4, 16, bias=False)),
    ),
    "gate": lambda: Net(
        lambda self, x: x + self.gate.tanh() * self.f(x), f=nn.Tanh(), gate=nn.Parameter(torch.zeros(()))
    ),
    "norm": lambda: Net(lambda self, x: x + self.norm(self.f(x)), f=nn.Tanh(), norm=zeroed(nn.LayerNorm(16))),
    "frozen": lambda: Net(
        lambda self, x: x + self.b(self.f(x)), f=nn.Tanh(), b=zeroed(nn.Linear(16, 16)).requires_grad_(False)
    ),
    "head": lambda: named(a=nn.Linear(16, 8), f=nn.Tanh(), b=zeroed(nn.Linear(8, 2, bias=False))),
}


@DTYPES
@pytest.mark.parametrize("name", HIDERS)
def test_a_fault_behind_a_zero_weight_is_named_at_its_site(name, dtype):
    reference = HIDERS[name]()
    candidate = copy.deepcopy(reference).to(dtype)
    before = copy.deepcopy(candidate.state_dict())
    report = passes(gp.compare(reference, candidate, X))
    assert status(report, "f", "forward") == status(report, "f", "backward") == "verified"
    candidate.f = Apply(lambda x: scaled(1.01)(x).tanh())
    assert places(gp.compare(reference, candidate, X)) == [("f", "backward")]
    candidate.f = nn.Softsign()
    assert places(gp.compare(reference, candidate, X)) == [("f", "forward")]
    assert places(gp.compare(reference, candidate, X, backward=False)) == [("f", "forward")]
    passes(gp.compare(reference, candidate, X, allow="f"))
    torch.testing.assert_close(candidate.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("width", [4, 16])
def test_a_zero_weight_that_is_renamed_and_transposed(width):
    reference = Net(
        lambda self, x: x + self.b(self.f(self.a(x))),
        a=nn.Linear(16, width),
        f=nn.Tanh(),
        b=zeroed(nn.Linear(width, 16, bias=False)),
    )
    up = Net(lambda self, x: x @ self.kernel, kernel=nn.Parameter(torch.zeros(width, 16)))
    port = Net(
        lambda self, x: x + self.up(self.act(self.down(x))), down=copy.deepcopy(reference.a), act=nn.Tanh(), up=up
    )
    assert status(passes(gp.compare(reference, port, X)), "down.weight", "backward") == "verified"
    port.act = Apply(lambda x: scaled(2)(x).tanh())
    assert places(gp.compare(reference, port, X)) == [("act", "backward")]


def test_a_zero_weight_that_is_an_argument():
    args = X, randn(16, 4), torch.zeros(4, 16, requires_grad=True)
    passes(gp.compare(lambda x, a, b: x + x @ a @ b, lambda x, a, b: x + x @ (a @ b), args))
    assert not gp.compare(lambda x, a, b: x + x @ a @ b, lambda x, a, b: x + scaled(2)(x @ a) @ b, args)


def test_a_zero_gate_that_is_a_buffer():
    reference = Net(lambda self, x: x + self.gate * self.f(x), f=nn.Tanh())
    reference.register_buffer("gate", torch.zeros(()))
    candidate = copy.deepcopy(reference)
    passes(gp.compare(reference, candidate, X))
    candidate.f = nn.ReLU()
    assert places(gp.compare(reference, candidate, X)) == [("f", "forward")]


def test_a_zero_bias_needs_no_second_comparison():
    reference = mlp(nn.LayerNorm(16))
    assert not passes(gp.compare(reference, copy.deepcopy(reference), X)).notes


# Outputs that are no dense floating-point tensors


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    score: float


RETURNS = {
    "number": lambda y, bug: (y, y.square().mean().item() * (1.01 if bug else 1)),
    "dataclass": lambda y, bug: Result(y, float(y.abs().sum()) + bug),
    "count": lambda y, bug: {"y": y, "rows": len(y) + bug},
    "array": lambda y, bug: y.detach().float().numpy() + bug / 100,
    "list": lambda y, bug: (y, y[:, 0].tolist()[bug:]),
    "string": lambda y, bug: (y, "mean" if bug else "sum"),
    "none": lambda y, bug: (y, None if bug else 1.0),
    "sparse": lambda y, bug: (y.float() * (1 + bug)).to_sparse(),
    "scale": lambda y, bug: torch.distributions.Normal(y, 1.0 + bug),
    "family": lambda y, bug: (torch.distributions.Laplace if bug else torch.distributions.Normal)(y, 1.0),
    "probs": lambda y, bug: torch.distributions.Categorical(logits=(1 + bug) * y),
    "boolean": lambda y, bug: (y, y.abs() > (0.1 if bug else 100)),
    "integer": lambda y, bug: (y, torch.arange(len(y)) + bug),
    "integer array": lambda y, bug: (y, np.arange(len(y)) + bug),
}


@DTYPES
@pytest.mark.parametrize("name", RETURNS)
def test_every_kind_of_output_is_compared(name, dtype):
    reference = Net(lambda self, x: RETURNS[name](self.net(x), self.bug), net=mlp(nn.Tanh()), bug=False)
    candidate = copy.deepcopy(reference).to(dtype)
    report = passes(gp.compare(reference, candidate, X))
    assert all(row["status"] == "verified" for row in report.coverage if row["part"] == "output")
    candidate.bug = True
    assert places(gp.compare(reference, candidate, X)) == [("", "forward")]


def test_a_fault_that_shows_only_in_a_number_is_named_at_its_site():
    reference = Net(lambda self, x: self.net(x).square().mean().item(), net=mlp(nn.LayerNorm(16)))
    candidate = copy.deepcopy(reference)
    candidate.net[1].eps = 1e-6
    assert places(gp.compare(reference, candidate, X)) == [("net.1", "forward")]


def test_integers_from_code_outside_torch():
    def choose(pick):
        return lambda x: torch.from_numpy(pick(x.detach().numpy(), -1))

    passes(gp.compare(lambda x: x.argmax(-1), choose(np.argmax), X))
    only_finding(gp.compare(lambda x: x.argmax(-1), choose(np.argmin), X), "different-code")


def test_a_value_that_changes_on_every_call_is_a_note():
    ticks = iter(range(1000))
    report = passes(gp.compare(lambda x: (x.sin(), next(ticks)), lambda x: (x.sin(), next(ticks)), X))
    assert status(report, "output[1]", "forward") == "not applicable"


def test_a_distribution_is_the_same_from_logits_and_from_probabilities():
    categorical = torch.distributions.Categorical
    passes(gp.compare(lambda x: categorical(logits=x), lambda x: categorical(probs=x.softmax(-1)), X))
    assert not gp.compare(lambda x: categorical(logits=x), lambda x: categorical(probs=x.sigmoid()), X)


# Writes


@pytest.mark.parametrize("state", [{0: 0}, np.zeros(2)], ids=["dict", "array"])
def test_a_plain_value_that_is_left_in_an_argument(state):
    def counting(step):
        def function(x, state):
            state[0] += step
            return 2 * x

        return function

    passes(gp.compare(counting(1), counting(1), (X, state)))
    only_finding(gp.compare(counting(1), counting(2), (X, state)), "different-code")
    only_finding(gp.compare(counting(1), counting(0), (X, state)), "different-code")
    assert state[0] == 0


def fills_slot(self, x, cache):
    cache[self.slot] = self.proj(x).detach() * self.factor
    return x.tanh()


def appends(self, x, cache):
    if self.factor:
        cache.append(self.proj(x) * self.factor)
    return x.tanh()


@DTYPES
@pytest.mark.parametrize(("body", "cache"), [(fills_slot, torch.zeros(3, 6, 16)), (appends, [])])
def test_a_write_to_a_cache_is_named_at_the_layer_that_makes_it(body, cache, dtype):
    def run(self, x, cache):
        for layer in self.layers:
            x = layer(x, cache)
        return x

    layers = nn.ModuleList(Net(body, proj=nn.Linear(16, 16), slot=slot, factor=1.0) for slot in range(3))
    reference = Net(run, layers=layers)
    candidate = copy.deepcopy(reference).to(dtype)
    report = passes(gp.compare(reference, candidate, (X, cache)))
    assert any(
        (row["part"], row["phase"], row["status"]) == ("argument", "forward", "verified") for row in report.coverage
    )
    candidate.layers[1].factor = 1.001
    assert places(gp.compare(reference, candidate, (X, cache))) == [("layers.1", "forward")]
    candidate.layers[1].factor = 1.0
    candidate.layers[1].proj.bias.data += 1
    assert places(gp.compare(reference, candidate, (X, cache))) == [("layers.1.proj", "forward")]
    assert not len(cache) or not cache.any()


def test_a_write_that_only_one_side_makes():
    def writing(x, total):
        total += x.detach()
        return 2 * x

    args = X, torch.zeros(6, 16)
    assert "Only the reference" in only_finding(gp.compare(writing, lambda x, _: 2 * x, args), "different-code").message
    assert "Only the candidate" in only_finding(gp.compare(torch.relu, torch.relu_, X), "different-code").message


def test_functions_that_return_nothing_and_write_their_result():
    def into(function):
        def write(x, out):
            out.copy_(function(x.detach()))

        return write

    args = X, torch.zeros(6, 16)
    passes(gp.compare(into(F.silu), into(lambda x: x * x.sigmoid()), args))
    only_finding(gp.compare(into(F.silu), into(F.gelu), args), "different-code")


def in_place(self, x):
    self.mean.lerp_(x.detach().mean(0), self.rate)


def rebinding(self, x):
    self.mean = self.mean + self.rate * (x.detach().mean(0) - self.mean)


def through_data(self, x):
    self.mean.data = self.mean + self.rate * (x.detach().mean(0) - self.mean)


@DTYPES
@pytest.mark.parametrize("update", [in_place, rebinding, through_data])
def test_a_buffer_is_compared_however_it_is_updated(update, dtype):
    def tracker(update, rate):
        layer = Net(lambda self, x: update(self, x) or x.tanh(), rate=rate)
        layer.register_buffer("mean", torch.zeros(16))
        return layer

    reference = mlp(tracker(in_place, 0.1))
    candidate = copy.deepcopy(reference)
    candidate[1] = tracker(update, 0.1)
    assert status(passes(gp.compare(reference, candidate.to(dtype), X)), "1.mean", "forward") == "verified"
    candidate[1].rate = 0.11
    finding = only_finding(gp.compare(reference, candidate, X), "different-weights")
    assert (finding.site, finding.names) == ("1", ("1.mean",)) and "rate=0.11" in finding.message
    passes(gp.compare(reference, candidate, X, allow="1"))
    candidate[1].body = lambda self, x: x.tanh()
    assert places(gp.compare(reference, candidate, X)) == [("1", "forward")]


def test_running_statistics_do_not_inherit_an_earlier_fault():
    reference = mlp(nn.Tanh(), nn.BatchNorm1d(16))
    candidate = copy.deepcopy(reference)
    candidate[1] = nn.GELU()
    assert places(gp.compare(reference, candidate, X)) == [("1", "forward")]
    passes(gp.compare(reference, candidate, X, allow="1"))
    candidate[3].momentum = 0.2
    assert places(gp.compare(reference, candidate, X, allow="1")) == [("3", "forward")]


# Beside allow=


@pytest.mark.parametrize("other", [nn.GELU(), nn.LeakyReLU(0.1, inplace=True), Apply(lambda x: scaled(2)(x).relu())])
@pytest.mark.parametrize("site", ["", "up"])
def test_a_wrong_backward_around_or_before_an_allowed_site(other, site):
    def body(self, x):
        return self.down(self.act(self.up(self.between(self.stem(x)))))

    parts = {name: nn.Linear(16, 16) for name in ("stem", "up", "down")}
    reference, x = Net(body, act=nn.ReLU(inplace=True), between=torch.clone, **parts), randn(2, 3, 16)
    candidate = copy.deepcopy(reference)
    candidate.act = other
    passes(gp.compare(reference, candidate, x, allow="act"))
    if site:
        candidate.up.forward = lambda x: nn.Linear.forward(candidate.up, scaled(1.01)(x))
    else:
        candidate.between = scaled(1.01)
    assert places(gp.compare(reference, candidate, x, allow="act")) == [(site, "backward")]


def test_a_detach_just_before_an_allowed_site():
    reference = Net(
        lambda self, x: x + self.act(self.pass_on(self.stem(x))),
        stem=nn.Linear(16, 16),
        act=nn.Tanh(),
        pass_on=torch.clone,
    )
    candidate = copy.deepcopy(reference)
    candidate.act = nn.GELU()
    passes(gp.compare(reference, candidate, X, allow="act"))
    candidate.pass_on = lambda x: x.detach()
    assert only_finding(gp.compare(reference, candidate, X, allow="act"), "cut-gradient").site == ""


# Half precision


@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (100, "fail")])
def test_a_formula_that_cannot_work_in_half_precision(offset, verdict):
    variance = Apply(
        lambda x: (x + offset).square().mean(-1, keepdim=True) - (x + offset).mean(-1, keepdim=True) ** 2 + 0 * x
    )
    reference = mlp(variance)
    report = gp.compare(reference, copy.deepcopy(reference).bfloat16(), X)
    assert report.verdict == verdict and all((f.kind, f.site) == ("lost-precision", "1") for f in report.findings)


@pytest.mark.parametrize(("depth", "verdict"), [(1, "pass"), (14, "inconclusive")])
def test_rounding_that_grows_from_site_to_site(depth, verdict):
    reference = nn.Sequential(nn.Linear(16, 16), *(Apply(lambda x: (3 * x).sin()) for _ in range(depth)))
    assert gp.compare(reference, copy.deepcopy(reference).bfloat16(), X, backward=False).verdict == verdict


@pytest.mark.parametrize(("scale", "verdict"), [(1.0, "pass"), (1e-9, "inconclusive")])
def test_gradients_that_underflow(scale, verdict):
    reference = mlp(nn.Tanh())
    report = gp.compare(reference, copy.deepcopy(reference).half(), X, loss=lambda y: scale * y.float().square().sum())
    assert report.verdict == verdict
