"""Gradients that are cut, and surrogates that are allowed."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradproof as gp
from tests.cases.awkward_cases import custom
from tests.cases.tools import Apply, Net, mlp, only_finding, passes, randn, scaled, text_at


def by_detach(x):
    return x * x.norm().detach()


def by_data(x):
    return x * x.data.sin()


def by_no_grad(x):
    with torch.no_grad():
        scale = x.norm()
    return x * scale


def by_item(x):
    return x * x.norm().item()


def by_numpy(x):
    return x + torch.from_numpy(x.detach().numpy() ** 2)


def by_new_leaf(x):
    return x + x.detach().requires_grad_().sin()


def in_place(x):
    y = x.clone()
    y.data.mul_(2)
    return y


def by_detach_(x):
    scale = x.norm()
    scale.detach_()
    return x * scale


def by_parameter(x):
    return x * nn.Parameter(x)


def wholly(x):
    return x.sin().detach()


CUTS = {
    by_detach: "detach()",
    by_data: ".data",
    by_no_grad: "no_grad",
    by_item: "item()",
    by_numpy: "numpy()",
    by_new_leaf: "detach()",
    in_place: ".data",
    by_detach_: "detach_()",
    by_parameter: "nn.Parameter",
    wholly: "detach()",
}


@pytest.mark.parametrize("cut", CUTS)
def test_cut_is_found_with_its_line_and_can_be_allowed(cut):
    model, x = mlp(torch.tanh, cut), randn(4, 16)
    for seed in range(5):
        finding = only_finding(gp.check_gradients(model, x, seed=seed), "cut-gradient")
        assert finding.site == "3"
        assert CUTS[cut] in text_at(finding.source)
        assert finding.names == ("args[0]", "0.weight", "0.bias", "2.weight", "2.bias")
        passes(gp.check_gradients(model, x, allow=["3"], seed=seed))
    passes(gp.check_gradients(model, x, allow=[finding.source]))


@pytest.mark.parametrize("cut", CUTS)
def test_cut_in_a_plain_function(cut):
    assert only_finding(gp.check_gradients(cut, randn(4, 4)), "cut-gradient").names == ("args[0]",)


def test_a_cut_and_a_wrong_backward_are_both_reported():
    report = gp.check_gradients(mlp(by_detach, scaled(1.01)), randn(4, 16))
    assert [(f.kind, f.site) for f in report.findings] == [("cut-gradient", "1"), ("wrong-gradient", "3")]


def test_a_harmless_detach_beside_a_harmful_one_is_not_named():
    model = mlp(lambda x: (x - x.amax(1, keepdim=True).detach()).softmax(1), by_detach)
    assert only_finding(gp.check_gradients(model, randn(4, 16)), "cut-gradient").site == "3"


def test_a_parameter_that_a_function_captures():
    layer = nn.Linear(4, 4)
    op = custom(lambda x: x @ layer.weight, lambda x, g: g @ layer.weight.T)
    assert only_finding(gp.check_gradients(op, randn(2, 4)), "cut-gradient").names != ("args[0]",)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpoint_without_an_input_that_requires_a_gradient():
    model = mlp(torch.tanh)

    def fn(x):
        return model[2](checkpoint(model[0], x, use_reentrant=True))

    passes(gp.check_gradients(fn, randn(4, 16)))
    finding = only_finding(gp.check_gradients(fn, randn(4, 16).detach()))
    assert finding.names == ("0.weight", "0.bias") and "use_reentrant=False" in finding.message


SURROGATES = {
    "straight-through by detach": lambda x: x + (x.round() - x).detach(),
    "straight-through Function": custom(torch.round, lambda x, g: g),
    "sign with a clipped gradient": custom(torch.sign, lambda x, g: g * (x.abs() < 1)),
    "gradient reversal": custom(lambda x: x.view_as(x), lambda x, g: -g),
    "opaque straight-through": custom(lambda x: torch.from_numpy(x.detach().numpy().round()), lambda x, g: g),
}


@pytest.mark.parametrize("name", SURROGATES)
def test_allow_accepts_a_surrogate_and_still_checks_both_sides_of_it(name):
    surrogate, x = SURROGATES[name], randn(8, 16, scale=3)
    for seed in range(5):
        assert gp.check_gradients(mlp(surrogate), x, seed=seed).findings[0].site == "1"
        report = passes(gp.check_gradients(mlp(surrogate), x, allow=["1"], seed=seed))
        assert any("Accepted by allow=" in note for note in report.notes)
        assert only_finding(gp.check_gradients(mlp(scaled(1.01), surrogate), x, allow=["3"], seed=seed)).site == "1"
        assert only_finding(gp.check_gradients(mlp(surrogate, scaled(1.01)), x, allow=["1"], seed=seed)).site == "3"


def test_allow_of_a_container_covers_its_children_unless_it_has_a_surrogate_itself():
    reverse, x = SURROGATES["gradient reversal"], randn(4, 16)
    passes(gp.check_gradients(mlp(mlp(reverse)), x, allow=["1"]))
    inner = mlp(scaled(1.01))
    outer = Apply(lambda x: reverse(inner(x)))
    outer.inner = inner
    assert only_finding(gp.check_gradients(mlp(outer), x, allow=["1"])).site == "1.inner.1"


def test_allow_that_matches_nothing_is_noted():
    assert "matched no surrogate" in passes(gp.check_gradients(mlp(torch.tanh), randn(4, 16), allow="typo")).notes[0]


@pytest.mark.parametrize(
    ("draw", "warned"),
    [
        (lambda x: torch.distributions.Normal(x, 1.0).sample(), True),
        (lambda x: torch.distributions.Gamma(x.exp(), 1.0).sample(), True),
        (lambda x: torch.normal(x, x.exp()), True),
        (lambda x: torch.distributions.Normal(x, 1.0).rsample(), False),
        (lambda x: x + x.clone().normal_(), False),
        (nn.Dropout(0.5), False),
    ],
)
def test_a_draw_that_stops_a_gradient_is_a_warning(draw, warned):
    report = passes(gp.check_gradients(mlp(draw), randn(8, 16).detach()))
    expected = [("cut-gradient", "1", ("0.weight", "0.bias"))] if warned else []
    assert [(each.kind, each.site, each.names) for each in report.warnings] == expected
    assert not any("do not depend" in note or "rightly so" in note for note in report.notes)


def test_a_saved_constant_that_two_lines_read_is_one_finding():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x * x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            (square,) = ctx.saved_tensors
            part = grad * square
            return part + 2 * grad * square

    passes(gp.check_gradients(Cube, randn(5, 3)))
    assert "saved as a constant" in only_finding(gp.check_gradients(Cube, randn(5, 3), order=2)).message


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_weight_that_gets_new_data_in_the_forward_is_one_cut(factor):
    """As in a max-norm constraint. The layer that then reads it is not at fault, and a wrong backward still is."""

    def constrained(self, x):
        self.layer.weight.data = self.layer.weight.data.renorm(2, 0, 0.3)
        return scaled(factor)(self.layer(x)) + x @ self.layer.weight

    report = gp.check(Net(constrained, layer=nn.Linear(4, 4)), randn(5, 4))
    others = [finding.evidence["node"] for finding in report.findings[1:]]
    assert (report.findings[0].kind, others) == ("cut-gradient", [] if factor == 1 else ["OpBackward"])


def test_so_is_a_weight_that_is_initialised_from_the_first_batch():
    def normalised(self, x):
        with torch.no_grad():
            self.gain.data = 1 / x.std(0)
        return x * self.gain

    only_finding(gp.check(Net(normalised, gain=nn.Parameter(torch.ones(4))), randn(5, 4)), "cut-gradient")
