"""Kernels outside the dispatcher, and compiled code."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from tests.cases import sweeps
from tests.cases.awkward_cases import custom
from tests.cases.tools import mlp, only_finding, passes, randn, scaled, text_at


def hidden(function):
    """The same values, by way of NumPy."""

    def run(*tensors):
        arrays = [torch.from_numpy(t.detach().double().numpy().copy()) for t in tensors]
        return function(*arrays).to(tensors[0].dtype)

    return run


def kernel(function, damage=lambda grad: grad):
    def backward(x, g):
        with torch.enable_grad():
            return damage(torch.autograd.grad(function(x.requires_grad_()), x, g)[0])

    return custom(hidden(function), hidden(backward))


KERNELS = {
    "layer norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "softmax": lambda x: x.softmax(-1),
    "relu": torch.relu,
    "exp": lambda x: (2 * x).exp(),
    "log": lambda x: x.abs().add(1e-3).log(),
    "maximum": lambda x: x.amax(-1),
    "sort": lambda x: x.sort(-1).values,
    "loss": lambda x: x.logsumexp(-1).mean(),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", KERNELS)
@sweeps.seeds(1, 8)
def test_healthy_kernel_never_fails_and_errors_above_its_stated_resolution_are_found(name, dtype, seeds):
    for seed in seeds:
        x = randn(64, 64, seed=seed, dtype=dtype)
        report = gp.check_gradients(kernel(KERNELS[name]), x, seed=seed)
        assert report.verdict == "pass" or (dtype.itemsize == 2 and report.verdict == "inconclusive"), str(report)
        if report.ok:
            factor = 1.01 if dtype.itemsize > 2 else 1.5
            assert only_finding(gp.check_gradients(kernel(KERNELS[name], lambda g, f=factor: f * g), x, seed=seed))


@pytest.mark.parametrize("name", sweeps.one_in(2, ["layer norm", "softmax"]))
def test_stated_resolution_is_calibrated(name):
    found = 0
    for seed in range(20):
        x = randn(64, 64, seed=seed)
        size = passes(gp.check_gradients(kernel(KERNELS[name]), x, seed=seed)).resolution
        noise = size * randn(64, 64, seed=100 + seed).detach()
        found += not gp.check_gradients(kernel(KERNELS[name], lambda g, noise=noise: g * (1 + noise)), x, seed=seed)
    assert size < 1e-3 and found >= 18


def test_wrong_element_of_a_kernel_is_named():
    def damage(grad):
        grad[17, 5] *= 1.1
        return grad

    evidence = only_finding(gp.check_gradients(kernel(torch.exp, damage), randn(32, 32))).evidence
    assert evidence["index"] == [17, 5]
    assert evidence["got"] / evidence["expected"] == pytest.approx(1.1, abs=0.01)


def test_a_kernel_does_not_blunt_the_check_of_the_rest():
    x, tanh = randn(8, 16, dtype=torch.bfloat16), kernel(torch.tanh)
    passes(gp.check_gradients(mlp(tanh).bfloat16(), x))
    assert only_finding(gp.check_gradients(mlp(scaled(1.0001), tanh).bfloat16(), x)).site == "1"
    finding = only_finding(gp.check_gradients(mlp(tanh, scaled(1.0001)).bfloat16(), x))
    assert (finding.site, finding.names) == ("3", ("args[0]", "0.weight", "0.bias", "2.weight", "2.bias"))


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_scalar_taken_out_inside_a_function(factor):
    op = custom(lambda x: x * x.sum().item(), lambda x, g: factor * (g * x.sum() + (g * x).sum().item()))
    assert gp.check_gradients(op, randn(8, 8)).verdict == ("pass" if factor == 1 else "fail")


@torch.library.custom_op("gradproof_tests::scaled_sine", mutates_args=())
def scaled_sine(x: torch.Tensor, weight: torch.Tensor, error: float) -> torch.Tensor:
    return torch.from_numpy(np.sin(x.detach().numpy()) * weight.detach().numpy())


def scaled_sine_backward(ctx, g):
    x, weight = ctx.saved_tensors
    return g * x.cos() * weight, ctx.error * (g * x.sin()).sum(0), None


def scaled_sine_context(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.error = inputs[2]


scaled_sine.register_autograd(scaled_sine_backward, setup_context=scaled_sine_context)


def test_torch_library_operator():
    x, weight = randn(32, 8), randn(8, seed=1)
    assert "opaque" in passes(gp.check_gradients(scaled_sine, (x, weight, 1.0))).notes[0]
    finding = only_finding(gp.check_gradients(lambda x, w: scaled_sine(x.tanh(), w, 1.01), (x, weight)))
    assert finding.names == ("args[1]",)
    assert "ctx.error *" in text_at(finding.source)


EXTENSION = """
torch::Tensor squared(torch::Tensor x) {
  x = x.contiguous();
  auto y = torch::empty_like(x);
  for (int64_t i = 0; i < x.numel(); i++) y.data_ptr<float>()[i] = x.data_ptr<float>()[i] * x.data_ptr<float>()[i];
  return y;
}
struct Square : torch::autograd::Function<Square> {
  static torch::Tensor forward(torch::autograd::AutogradContext* ctx, torch::Tensor x, double slope, bool raw) {
    ctx->save_for_backward({x});
    ctx->saved_data["slope"] = slope;
    return raw ? squared(x) : x * x;
  }
  static torch::autograd::tensor_list backward(torch::autograd::AutogradContext* ctx, torch::autograd::tensor_list g) {
    return {g[0] * ctx->get_saved_variables()[0] * ctx->saved_data["slope"].toDouble(), {}, {}};
  }
};
torch::Tensor differentiable(torch::Tensor x, double slope, bool raw) { return Square::apply(x, slope, raw); }
"""


@pytest.mark.heavy
def test_cpp_extension(tmp_path):
    from torch.utils.cpp_extension import load_inline

    cpp = load_inline("squares", EXTENSION, functions=["squared", "differentiable"], build_directory=str(tmp_path))
    x = randn(8, 16)
    for make in (
        lambda slope: custom(cpp.squared, lambda x, g: slope * x * g),
        lambda slope: lambda x: cpp.differentiable(x, slope, True),
        lambda slope: lambda x: cpp.differentiable(x, slope, False),
    ):
        passes(gp.check_gradients(mlp(make(2.0)), x))
        assert only_finding(gp.check_gradients(mlp(make(2.02)), x)).site == "1"
        assert only_finding(gp.check_gradients(mlp(scaled(1.0001), make(2.0)), x)).site == "1"
    assert gp.check_gradients(lambda x: x + cpp.squared(x), x).verdict == "fail"


def counting_backend(calls, factor=1.0):
    """A compiler that counts its runs, and can get the gradient wrong."""

    def backend(graph, inputs):
        def run(*args):
            calls.append(1)
            return [scaled(factor)(output) for output in graph(*args)]

        return run

    return backend


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_compiled_model_is_judged_as_compiled_and_stays_compiled(factor):
    torch.compiler.reset()
    calls, x = [], randn(4, 16)
    model = torch.compile(mlp(torch.tanh), backend=counting_backend(calls, factor))
    report = gp.check_gradients(model, x)
    if factor == 1:
        passes(report)
    else:
        assert "torch.compile" in only_finding(report).message and "0.weight" in report.findings[0].names
        assert "torch.cond and torch.while_loop" in report.findings[0].message
    before = len(calls)
    model(x)
    assert before > 0 and len(calls) == before + 1


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_an_infinite_mask_does_not_excuse_a_compiled_gradient(factor):
    torch.compiler.reset()
    mask = torch.full((16, 16), -torch.inf).triu(1)
    fn = torch.compile(lambda x: (x + mask).softmax(1), backend=counting_backend([], factor))
    assert gp.check_gradients(fn, randn(16, 16)).verdict == ("pass" if factor == 1 else "fail")


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("middle", [torch.nn.GELU(), torch.nn.Dropout(0.2)], ids=["gelu", "dropout"])
def test_inductor(middle, dtype):
    torch.compiler.reset()
    x = randn(32, 16, dtype=dtype)
    model = torch.compile(mlp(middle, torch.nn.LayerNorm(16)).to(dtype))
    model(x).sum().backward()
    passes(gp.check_gradients(model, x))
    assert only_finding(gp.check_gradients(torch.compile(mlp(middle, scaled(1.01)).to(dtype)), x)).site == "3"


@pytest.mark.heavy
def test_a_small_scalar_loss_whose_rounding_is_far_above_its_own_spacing():
    def loss(slope):
        def forward(z):
            z = z.detach().numpy()
            return torch.tensor(np.log(np.exp(z - z.max()).sum()) + z.max() - z[2])

        return custom(forward, lambda z, g: slope * g * (z.softmax(0) - torch.eye(4)[2]))

    z = torch.tensor([1.4, -1.2, 6.1, 0.5], requires_grad=True)
    assert not any(gp.check_gradients(loss(1.0), z, seed=seed).findings for seed in range(60))
    only_finding(gp.check_gradients(loss(1.05), z))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_an_operator_that_saves_indices_only_under_autograd():
    def largest(slope):
        return lambda x: torch.sparse.mm(torch.eye(5).to_sparse_csr(), scaled(slope)(x), "amax")

    passes(gp.check_gradients(largest(1.0), randn(5, 3)))
    only_finding(gp.check_gradients(largest(1.01), randn(5, 3)))
