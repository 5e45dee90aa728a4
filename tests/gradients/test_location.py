"""A failure names the tensor, the element, the call site, the line and the cause."""

import pytest
import torch
from torch import nn

import gradproof as gp
from tests.cases import decoder, sweeps
from tests.cases.awkward_cases import custom
from tests.cases.tools import Apply, mlp, only_finding, passes, randn, scaled, text_at


@pytest.mark.parametrize("seed", sweeps.one_in(5, range(10)))
def test_one_element_among_a_million(seed):
    index = torch.randint(1000, (2,), generator=torch.Generator().manual_seed(seed)).tolist()

    def backward(x, g):
        result = g * x.cos()
        result[tuple(index)] *= 1.01
        return result

    finding = only_finding(gp.check_gradients(custom(torch.sin, backward), randn(1000, 1000), seed=seed))
    assert finding.evidence["index"] == index
    assert finding.evidence["got"] / finding.evidence["expected"] == pytest.approx(1.01)


class NormWithWrongBias(nn.LayerNorm):
    def forward(self, x):
        return nn.functional.layer_norm(x, self.normalized_shape, self.weight, scaled(1.01)(self.bias))


@pytest.mark.parametrize("layer", sweeps.one_in(5, range(6)))
@pytest.mark.parametrize("hook", [False, True])
@pytest.mark.heavy
def test_one_layer_norm_bias_in_a_transformer(layer, hook):
    model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(6)))
    x = randn(4, 32, 64)
    passes(gp.check_gradients(model, x, seed=layer))
    if hook:
        model[layer].norm1.bias.register_hook(lambda grad: 1.01 * grad)
    else:
        model[layer].norm1 = NormWithWrongBias(64)
    finding = only_finding(gp.check_gradients(model, x, seed=layer))
    assert finding.names == (f"{layer}.norm1.bias",)
    assert finding.site == f"{layer}.norm1"
    assert "1.01 times too large" in finding.message


def test_site_line_and_tensors():
    def backward(x, g):
        return 1.01 * g * x.cos()

    finding = only_finding(gp.check_gradients(mlp(torch.tanh, custom(torch.sin, backward)), randn(4, 16)))
    assert (finding.site, finding.phase) == ("3", "backward")
    assert finding.names == ("args[0]", "0.weight", "0.bias", "2.weight", "2.bias")
    assert "1.01 * g" in text_at(finding.source)
    assert "self.function(" in text_at(finding.evidence["called_at"])


def test_a_bug_in_every_layer_is_one_finding_and_two_bugs_are_two():
    class Halved(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, g: g / 2)

    model = decoder.build()
    for layer in model.layers:
        layer.mlp.act = nn.Sequential(nn.SiLU(), Apply(scaled(1.01)))
    finding = only_finding(gp.check_gradients(model, decoder.tokens(2, 16)))
    assert finding.evidence["sites"] == [f"layers.{i}.mlp.act.1" for i in reversed(range(6))]
    model.layers[1].attn_norm = Apply(Halved.apply)
    assert [f.site for f in gp.check_gradients(model, decoder.tokens(2, 16)).findings] == [
        "layers.5.mlp.act.1",
        "layers.1.attn_norm",
    ]


def test_the_second_call_of_a_module_is_its_own_site():
    shared = Apply(lambda x: scaled(1.01 if x.shape[1] == 8 else 1)(x))
    model = nn.Sequential(shared, nn.Linear(16, 8), shared)
    assert only_finding(gp.check_gradients(model, randn(4, 16))).site == "0#1"


def test_nested_keyword_and_captured_tensors_are_named():
    gain, model = randn(4, seed=1), nn.Linear(4, 4)

    def fn(batch, *, extra):
        return model(scaled(2)(batch["x"][1] * extra * gain * model.bias)) + batch["x"][0]

    finding = only_finding(gp.check_gradients(fn, ({"x": [randn(4), randn(4, seed=2)]},), {"extra": randn(4, seed=3)}))
    assert set(finding.names) == {"args[0]['x'][1]", "kwargs['extra']", "gain", "bias"}


def test_a_tied_weight_has_its_first_name():
    model = decoder.build()
    model.head.forward = lambda x: x @ scaled(1.01)(model.head.weight).T
    finding = only_finding(gp.check_gradients(model, decoder.tokens(2, 8)))
    assert (finding.names, finding.site) == (("embed.weight",), "head")


def test_a_hook_on_an_activation():
    def clipped(x):
        x.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        return x

    model = mlp(nn.Tanh(), clipped)
    finding = only_finding(gp.check_gradients(model, randn(4, 16)))
    assert "hook" in finding.message and "clamp" in text_at(finding.source)
    passes(gp.check_gradients(model, randn(4, 16), allow=[finding.site]))


def test_two_scalings_that_undo_each_other_are_not_blamed():
    class Off(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, g: g * 1.01)

    def pair(x):
        return scaled(4)(scaled(0.25)(x).tanh())

    passes(gp.check_gradients(mlp(pair), randn(4, 16)))
    assert only_finding(gp.check_gradients(mlp(pair, Off.apply), randn(4, 16))).site == "3"


def zero_tail(g):
    return torch.cat([g[:-3], 0 * g[-3:]])


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (lambda g: -g, "has the wrong sign"),
        (lambda g: 0 * g, "is zero"),
        (lambda g: None, "is zero"),
        (lambda g: g.T, "is transposed"),
        (lambda g: g / 16, "16.00 times too small; 16 is the size of dim 0 of args[0]"),
        (lambda g: g * 4, "the square root of 16"),
        (lambda g: g * 16 / 15, "n/(n-1) for n=16"),
        (zero_tail, "is zero only in the last 3 of the 16 indices of dim 0"),
        (lambda g: g * torch.arange(2.0, 18)[:, None], "a different factor for each index of dim 0"),
    ],
)
def test_cause(backward, words):
    assert (
        words in only_finding(gp.check_gradients(custom(torch.clone, lambda x, g: backward(g)), randn(16, 16))).message
    )


def test_cause_of_a_conjugated_gradient():
    report = gp.check_gradients(custom(torch.clone, lambda x, g: g.conj()), randn(4, 4, dtype=torch.complex64))
    assert "is the conjugate" in only_finding(report).message


@pytest.mark.parametrize("buggy", [False, True])
def test_sparse_gradient(buggy):
    ids = torch.tensor([1, 3, 3, 7])

    def backward(table, g):
        return torch.sparse_coo_tensor(ids[None], g * (1.01 if buggy else 1), table.shape, check_invariants=True)

    assert gp.check_gradients(custom(lambda table: table[ids], backward), randn(9, 4)).ok != buggy


def test_one_piece_of_code_that_is_wrong_in_two_ways():
    assert [f.site for f in gp.check_gradients(mlp(scaled(2), scaled(3)), randn(4, 16)).findings] == ["3", "1"]


def test_one_element_behind_masked_attention():
    """A tiny error is left to the second opinion, which must get through an operator that refuses a mask's gradient."""
    factor = torch.ones(2, 4, 64, 64)
    factor[1, 2, 3, 4] = 1.0001

    def attention(spoil):
        def function(q, k, v):
            mask = torch.zeros(64, 64).masked_fill(torch.arange(64) > 50, -torch.inf)
            return torch.nn.functional.scaled_dot_product_attention(q, k, scaled(spoil)(v), mask)

        return function

    args = tuple(randn(2, 4, 64, 64, seed=seed) for seed in range(3))
    passes(gp.check_gradients(attention(1.0), args))
    assert only_finding(gp.check_gradients(attention(factor), args)).evidence["index"] == [1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(4))
def test_a_fault_that_shows_only_while_the_labels_keep_their_values(seed):
    x, labels = randn(6, 5, seed=seed), randn(6, 5, seed=9).detach().sign()
    x.data[2, 3], labels[2, 3] = -2.0, 1.0
    factors = torch.ones(6, 5)
    spoiled = custom(torch.clone, lambda x, g: g * factors)

    def check():
        def loss(x, labels):
            return torch.nn.functional.hinge_embedding_loss(spoiled(x), labels, reduction="none")

        return gp.check_gradients(loss, (x, labels.requires_grad_()), seed=seed)

    assert check().verdict == "pass"
    factors[2, 3] = 2
    assert only_finding(check()).evidence["index"] == [2, 3]
