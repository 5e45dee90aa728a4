"""`order`, `forward_mode`, `exhaustive`, `include`, `loss` and `optimizer`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from tests.cases import decoder, sweeps
from tests.cases.awkward_cases import custom
from tests.cases.tools import Apply, mlp, only_finding, passes, randn, scaled


@pytest.mark.parametrize(
    "middle", [nn.Tanh(), nn.ReLU(), nn.LayerNorm(16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Identity()], ids=repr
)
def test_second_order_and_forward_mode_of_stock_layers(middle):
    for seed in range(3):
        passes(gp.check_gradients(mlp(middle), randn(8, 16, seed=seed), order=2, forward_mode=True, seed=seed))


@pytest.mark.parametrize(
    ("slope", "kind"),
    [
        (lambda x: x.cos(), None),
        (lambda x: x.detach().cos(), "cut-gradient"),
        (lambda x: scaled(1.01)(x).cos(), "wrong-gradient"),
        (lambda x: torch.from_numpy(x.detach().numpy()).cos(), "cut-gradient"),
    ],
)
def test_second_order(slope, kind):
    model, x = mlp(custom(torch.sin, lambda x, g: g * slope(x))), randn(4, 16)
    passes(gp.check_gradients(model, x))
    report = gp.check_gradients(model, x, order=2)
    assert report.ok if kind is None else only_finding(report, kind).site == "1"


def sine(tangent_factor, opaque=False):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return torch.from_numpy(x.detach().numpy()).sin() if opaque else x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0].cos()

        @staticmethod
        def jvp(ctx, tangent):
            return tangent_factor * tangent * ctx.saved_tensors[0].cos()

    return Sine.apply


@pytest.mark.parametrize("opaque", [False, True])
def test_forward_mode(opaque):
    for seed in range(5):
        x = randn(4, 16, seed=seed)
        passes(gp.check_gradients(mlp(sine(1.0, opaque)), x, forward_mode=True, seed=seed))
        passes(gp.check_gradients(mlp(sine(1.01, opaque)), x, seed=seed))
        finding = only_finding(
            gp.check_gradients(mlp(sine(1.01, opaque)), x, forward_mode=True, seed=seed), "wrong-tangent"
        )
        assert "2.weight" not in finding.names
        assert opaque or (finding.site == "1" and "1.01 times too large" in finding.message)


def test_forward_mode_without_a_jvp_is_inconclusive():
    report = gp.check_gradients(scaled(1), randn(4), forward_mode=True)
    assert report.verdict == "inconclusive" and "jvp" in report.summary


@pytest.mark.parametrize("opaque", [False, True])
def test_exhaustive_finds_what_only_a_sparse_gradient_shows(opaque):
    def operator(buggy):
        def backward(x, g):
            return 2 * g * (0 if buggy and not g[0].any() else 1)

        return custom(lambda x: 2 * (torch.from_numpy(x.detach().numpy()) if opaque else x), backward)

    x = randn(4, 3)
    passes(gp.check_gradients(operator(True), x))
    assert "12 x 12" in passes(gp.check_gradients(operator(False), x, exhaustive=True)).notes[-1]
    assert only_finding(gp.check_gradients(operator(True), x, exhaustive=True)).evidence["index"][0] > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_exhaustive_accepts_kinks_and_rounding(dtype):
    x = randn(3, 4, dtype=dtype).detach().triu().requires_grad_()
    passes(gp.check_gradients(lambda x: x.abs().softmax(1) @ x.abs().T, x, exhaustive=True))


def test_exhaustive_is_refused_with_its_cost():
    with pytest.raises(gp.GradproofError, match=r"65,536 x 65,536 entries \(32.0 GiB\)"):
        gp.check_gradients(torch.sin, randn(256, 256), exhaustive=True)


def test_include_checks_only_those_sites_and_keeps_their_names():
    model, ids = decoder.build(), decoder.tokens(2, 8)
    model.layers[2].mlp.act = Apply(lambda x: F.silu(scaled(1.01)(x)))
    assert "Only the call sites" in passes(gp.check_gradients(model, ids, include=["layers.[01]", "embed"])).notes[-1]
    finding = only_finding(gp.check_gradients(model, ids, include=["layers.*.mlp"]))
    assert finding.site == "layers.2.mlp.act"
    assert finding.names == ("layers.2.mlp.args[0]", "layers.2.mlp.gate_proj.weight")
    passes(gp.check_gradients(model, ids, include="layers.2", allow="layers.2.mlp.act"))


def test_include_that_matches_nothing_suggests_names():
    with pytest.raises(gp.GradproofError, match=r"closest: layers\.0\.mlp"):
        gp.check_gradients(decoder.build(), decoder.tokens(1, 4), include=["layer.0.mlp"])


@sweeps.seeds(1, 5)
def test_check_with_a_loss(seeds):
    model, ids = decoder.build(), decoder.tokens(2, 16)

    def loss(logits):
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())

    for seed in seeds:
        passes(gp.check(model, ids, loss=loss, seed=seed))
        assert only_finding(gp.check(model, ids, loss=lambda out: loss(scaled(1.01)(out)), seed=seed)).site == ""


def test_check_notes_what_is_frozen_unused_or_not_optimised():
    model = mlp(torch.tanh)
    model[0].bias.requires_grad_(False)
    model.spare = nn.Parameter(torch.ones(2))
    notes = " ".join(
        passes(gp.check(model, randn(4, 16), optimizer=torch.optim.SGD([model[0].weight, model.spare]))).notes
    )
    assert "No gradient reaches spare" in notes
    assert "Frozen, so not checked: 0.bias" in notes
    assert "No optimizer holds 2.weight, 2.bias" in notes


def test_the_same_seed_gives_the_same_report():
    model, x = mlp(nn.Dropout(0.5), scaled(1.01)), randn(4, 16)
    first, second, other = (gp.check_gradients(model, x, seed=seed).to_dict() for seed in (1, 1, 2))
    assert first == second != other


def test_exhaustive_finds_a_faulty_row_among_many_that_a_surrogate_makes_differ():
    surrogate, x = Apply(scaled(3.0)), randn(24)
    for factor, verdict in ((1.0, "pass"), (1.1, "fail")):
        sparse = custom(torch.clone, lambda x, g, f=factor: g * (1 if g.all() else f))
        model = Apply(lambda x, sparse=sparse: torch.cat([surrogate(x[:20]), sparse(x[20:])]))
        model.surrogate = surrogate
        assert gp.check_gradients(model, x, exhaustive=True, allow=["surrogate"]).verdict == verdict
