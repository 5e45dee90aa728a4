"""Healthy code of many kinds passes, and the same code with a 1% fault at its input does not."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradproof as gp
from tests.cases import sweeps
from tests.cases.awkward_cases import custom
from tests.cases.tools import mlp, only_finding, passes, randn, scaled


def in_place_on_views(x):
    y = x.clone()
    row = y[3]
    y[:, 2:5] += x[:, :3].sin()
    y[1].add_(y[2] * 3)
    return y + row


def filled_in_a_loop(x):
    out = torch.empty_like(x)
    for i in range(len(x)):
        out[i] = x[i].tanh() * (out[i - 1].clone() if i else 1)
    return out


def mixture_of_experts(x):
    weights, chosen = x[:, :4].softmax(1).topk(2)
    out = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        rows, slots = torch.where(chosen == expert)
        out.index_add_(0, rows, (x[rows] * (expert + 1)).tanh() * weights[rows, slots, None])
    return out


def logged(x):
    y = x.sin()
    assert y.mean().item() < 10 and np.isfinite(y.detach().float().numpy()).all()
    return y * 2 if y.abs().max() > 0.1 else y


def stable_softmax(x):
    e = (x - x.max(1, keepdim=True).values.detach()).exp()
    return e / e.sum(1, keepdim=True)


def stable_logsumexp(x):
    shifted = x - x.amax(1, keepdim=True).detach()
    return shifted.exp().sum(1).log() + x.amax(1).detach()


def mask_without_gradient(x):
    with torch.no_grad():
        keep = (x > x.mean()).to(x.dtype)
    return x * keep


def autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.gelu(x @ x.T).softmax(-1) @ x


def gradient_penalty(x):
    (slope,) = torch.autograd.grad(x.tanh().square().sum(), x, create_graph=True)
    return slope.norm(dim=1)


def own_generator(x, generator=torch.Generator().manual_seed(3)):  # noqa: B008
    return x * torch.rand(x.shape, generator=generator).to(x.dtype)


def short_constants(x, g):
    t = torch.tanh(0.7978846 * x * (1 + 0.044715 * x * x))
    return g * (0.5 * x * (1 - t * t) * (0.7978846 + 0.1070322 * x * x) + 0.5 * (1 + t))


def masked_writes(x, g):
    g = g.clone()
    g[x < 0] *= 0.1
    return g


FUNCTIONS = {
    "tied maxima": lambda x: torch.cat([x, x], 1).amax(1),
    "median of ties": lambda x: torch.stack([x, x, x]).median(0).values,
    "max pool after relu": lambda x: F.max_pool2d(x.relu()[None], 2),
    "sort": lambda x: x.sort(1).values.cumsum(1),
    "clamp": lambda x: x.clamp(-0.5, 0.5),
    "large offset": lambda x: x + 1e4,
    "huge": lambda x: x * 1e20,
    "tiny": lambda x: x * 1e-20,
    "scalar": lambda x: x.tanh().mean(),
    "saturated": lambda x: (20 * x).sigmoid(),
    "-inf scores": lambda x: x.masked_fill(torch.eye(16, dtype=torch.bool), -torch.inf).log_softmax(1),
    "fully masked rows": lambda x: (x + torch.full((16, 16), -1e9).triu(-3).to(x.dtype)).softmax(1),
    "boolean index": lambda x: x[x > 0].square(),
    "nested outputs": lambda x: {"a": [x.sin(), (x.cos(), 3)], "index": x.argmax(), "same": x},
    "views": in_place_on_views,
    "loop": filled_in_a_loop,
    "experts": mixture_of_experts,
    "logged": logged,
    "stable softmax": stable_softmax,
    "stable logsumexp": stable_logsumexp,
    "mask under no_grad": mask_without_gradient,
    "autocast": autocast,
    "gradient penalty": gradient_penalty,
    "dropout": lambda x: F.dropout(x, 0.3) + torch.native_dropout(x, 0.3, True)[0] + F.rrelu(x, training=True),
    "python random": lambda x: x * random.random(),
    "own generator": own_generator,
    "checkpoint": lambda x: checkpoint(lambda y: F.dropout(y.sin(), 0.2) @ y, x, use_reentrant=False),
    "reentrant checkpoint": lambda x: checkpoint(lambda y: F.dropout(y.sin(), 0.2) @ y, x, use_reentrant=True),
    "fft": lambda x: torch.fft.rfft(x.float()).abs(),
    "complex": lambda x: torch.view_as_complex(x.float().view(16, 8, 2)).conj().exp(),
    "vmap": lambda x: torch.vmap(lambda row: row.sin() * row.sum())(x),
    "func.grad": lambda x: torch.func.grad(lambda y: y.sin().square().sum())(x),
    "cholesky": lambda x: torch.linalg.cholesky((x @ x.T).float() + 10 * torch.eye(16)),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(1, 2, 8, 16)] * 3, is_causal=True),
    "sparse product": lambda x: torch.sparse.mm(torch.eye(16).roll(1, 0).to_sparse(), x.float()),
    "constants of 7 digits": custom(lambda x: F.gelu(x, approximate="tanh"), short_constants),
    "masked writes": lambda x: custom(lambda y: F.leaky_relu(y, 0.1), masked_writes)(x.sin() - x.cos()),
    "custom tanh": lambda x: custom(torch.tanh, lambda y, g: g * (1 - y.tanh() ** 2))(4 * x),
    "custom under checkpoint": lambda x: checkpoint(
        lambda y: custom(torch.sin, lambda z, g: g * z.cos())(y @ y), x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
@sweeps.seeds(1, 4)
def test_function(name, dtype, seeds):
    fn = FUNCTIONS[name]
    for seed in seeds:
        x = randn(16, 16, seed=seed, dtype=dtype)
        passes(gp.check_gradients(fn, x, seed=seed))
        finding = only_finding(gp.check_gradients(lambda x: fn(scaled(1.01)(x)), x, seed=seed))
        assert finding.evidence["node"] == "OpBackward"


MODULES = {
    "lstm": lambda: nn.LSTM(16, 8, 2, bidirectional=True, dropout=0.2),
    "gru": lambda: nn.GRU(16, 8),
    "encoder layer": lambda: nn.TransformerEncoderLayer(16, 2, 32),
    "encoder layer in eval": lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(),
    "bias before batch norm": lambda: nn.Sequential(nn.Conv1d(6, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True)),
    "batch norm twice": lambda: nn.Sequential(*[nn.BatchNorm1d(6), nn.Tanh()] * 2),
    "instance norm": lambda: nn.InstanceNorm1d(6, affine=True, track_running_stats=True),
    "in place on its input": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(16, 4)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 4)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 4)),
    "hooked spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(16, 4)),
    "orthogonal": lambda: nn.utils.parametrizations.orthogonal(nn.Linear(16, 4)),
    "called twice": lambda: nn.Sequential(*[nn.Linear(16, 16), nn.Tanh()] * 2),
}


@pytest.mark.parametrize("name", MODULES)
@sweeps.seeds(1, 4)
def test_module(name, seeds):
    for seed in seeds:
        model, x = MODULES[name](), randn(4, 6, 16, seed=seed)
        passes(gp.check_gradients(model, x, seed=seed))
        finding = only_finding(gp.check_gradients(lambda x, model=model: model(scaled(1.01)(x)), x, seed=seed))
        assert finding.names == ("args[0]",)


@pytest.mark.parametrize("dtype", [torch.float16, torch.complex64, torch.complex128], ids=str)
def test_other_dtypes(dtype):
    x, w = randn(8, 16, dtype=dtype), randn(16, 4, seed=1, dtype=dtype, scale=0.1)
    passes(gp.check_gradients(lambda x, w: (x @ w).tanh(), (x, w)))
    assert only_finding(gp.check_gradients(lambda x, w: (x @ scaled(1.01)(w)).tanh(), (x, w))).names == ("args[1]",)


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"padding_idx": 0}, "padding_idx"),
        ({"scale_grad_by_freq": True}, "scale_grad_by_freq"),
        ({"max_norm": 1.0}, "max_norm"),
        ({"sparse": True, "padding_idx": 0}, "padding_idx"),
    ],
)
def test_what_torch_documents_is_a_note(options, feature):
    ids = torch.tensor([[0, 1, 1, 5], [7, 0, 1, 2]])
    model = nn.Sequential(nn.Embedding(9, 16, **options), mlp(torch.tanh))
    assert any(feature in note for note in passes(gp.check_gradients(model, ids)).notes)
    model[1] = mlp(scaled(1.01))
    assert only_finding(gp.check_gradients(model, ids)).site == "1.1"


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.gumbel_softmax(x, hard=True),
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
        lambda x: torch.distributions.Gamma(x.exp(), 1.0).rsample(),
    ],
)
def test_torchs_own_surrogates_are_notes(fn):
    assert "on purpose" in passes(gp.check_gradients(mlp(fn), randn(4, 16))).notes[0]
    assert only_finding(gp.check_gradients(mlp(scaled(1.01), fn), randn(4, 16))).site == "1"
    assert only_finding(gp.check_gradients(mlp(fn, scaled(1.01)), randn(4, 16))).site == "3"


def test_arguments_that_share_memory():
    base = randn(8, 8).detach()
    a, b = base[:6].requires_grad_(), base[3:].T.requires_grad_()
    passes(gp.check_gradients(lambda a, b, c, d: (a @ b).sin() + c.sum() * d.sum(), (a, b, base, a)))
    assert not gp.check_gradients(lambda a, b: a @ scaled(1.01)(b), (a, b))


@pytest.mark.parametrize("fresh", [torch.Tensor.detach, lambda x: x[None], lambda x: x.data, lambda x: x])
def test_model_that_differentiates_with_respect_to_its_own_input(fresh):
    def slopes(model):
        def fn(x):
            x = fresh(x).requires_grad_()
            return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0] + model(x)

        return fn

    x = randn(4, 16).detach()
    passes(gp.check_gradients(slopes(mlp(torch.tanh)), x))
    assert not gp.check_gradients(slopes(mlp(torch.tanh, scaled(1.01))), x)
    assert not x.requires_grad


def test_expanded_and_empty_arguments():
    passes(gp.check_gradients(lambda a, b: torch.cat([a.sin(), b]), (randn(1, 4).expand(3, 4), randn(0, 4))))


def test_values_that_span_many_magnitudes():
    x = torch.logspace(-12, 3, 200).requires_grad_()
    passes(gp.check_gradients(torch.log, x))
    assert not gp.check_gradients(lambda x: scaled(1.01)(x).log(), x)


@pytest.mark.parametrize(
    "fn", [lambda x: x.softmax(1).sum(1), lambda x: x - x, torch.floor, lambda x: 1 + (x - 9).erf()]
)
def test_a_gradient_that_is_truly_zero_passes_and_says_so(fn):
    assert "zero" in passes(gp.check_gradients(fn, randn(4, 4, scale=0.5))).notes[0]


@pytest.mark.parametrize(
    "fn", [torch.relu, torch.abs, lambda x: x.amax(1), lambda x: x.median(1).values, lambda x: x.norm()]
)
def test_any_subgradient_is_accepted(fn):
    for seed in range(20):
        passes(gp.check_gradients(fn, torch.zeros(4, 3, requires_grad=True), seed=seed))
        passes(gp.check_gradients(lambda x: fn(x).sum(), torch.zeros(4, 3, requires_grad=True), seed=seed))


def test_the_whole_gradient_for_each_of_several_tied_maxima_is_no_subgradient():
    x = torch.tensor([[1.0, 3.0, 3.0], [2.0, 2.0, 0.5]], requires_grad=True)

    def maximum(share):
        def backward(x, g):
            top = x == x.amax(1, keepdim=True)
            return g[:, None] * top / (top.sum(1, keepdim=True) if share else 1)

        return custom(lambda x: x.amax(1), backward)

    for seed in range(10):
        passes(gp.check_gradients(maximum(share=True), x, seed=seed))
        assert "equal values" in only_finding(gp.check_gradients(maximum(share=False), x, seed=seed)).message


def test_changes_lost_even_in_float64_are_inconclusive():
    assert gp.check_gradients(lambda x: x + 1e20, randn(8)).verdict == "inconclusive"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_a_constant_batch_before_a_batch_norm(fill, seed):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(392, 3)]
    passes(gp.check_gradients(nn.Sequential(*layers), torch.full((2, 3, 16, 16), fill)))
