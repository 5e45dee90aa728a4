"""Accuracy, NaN and infinity, and the habits of kernels."""

import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from tests.cases import sweeps
from tests.cases.awkward_cases import custom
from tests.cases.tools import mlp, only_finding, passes, randn, text_at


def bias_add(wide):
    class BiasAdd(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias):
            return x + bias

        @staticmethod
        def backward(ctx, g):
            total = torch.zeros(g.shape[1], dtype=torch.float32 if wide else g.dtype)
            for row in g:
                total += row
            return g, total.to(g.dtype)

    return BiasAdd.apply


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_running_sum_in_half_precision(dtype):
    for seed in range(5):
        args = randn(512, 64, dtype=dtype), randn(64, dtype=dtype)
        passes(gp.check_gradients(bias_add(wide=True), args, seed=seed))
        finding = only_finding(gp.check_gradients(bias_add(wide=False), args, seed=seed), "inaccurate-gradient")
        assert finding.names == ("args[1]",)


def test_backward_that_takes_a_variance_from_raw_squares():
    def spread(variance):
        return custom(
            lambda x: x.std(1, correction=0),
            lambda x, g: (x - x.mean(1, True)) * (g / variance(x).sqrt())[:, None] / 64,
        )

    for seed in range(5):
        x = randn(32, 64, seed=seed) + 300
        passes(gp.check_gradients(spread(lambda x: x.var(1, correction=0)), x))
        only_finding(
            gp.check_gradients(spread(lambda x: x.square().mean(1) - x.mean(1).square()), x), "inaccurate-gradient"
        )


def test_backward_that_drops_to_half_precision():
    for seed in range(5):
        x = randn(32, 32, seed=seed)
        passes(gp.check_gradients(custom(torch.sin, lambda x, g: g * x.cos()), x))
        only_finding(gp.check_gradients(custom(torch.sin, lambda x, g: g * x.half().cos()), x), "inaccurate-gradient")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(1, 3), (4, 16), (64, 128)], ids=str)
@sweeps.seeds(2, 10)
def test_honest_backward_in_its_own_dtype_is_not_blamed(dtype, shape, seeds):
    def norm_backward(x, g):
        r = (x.var(1, correction=0, keepdim=True) + 1e-5).rsqrt()
        z = (x - x.mean(1, keepdim=True)) * r
        return r * (g - g.mean(1, keepdim=True) - z * (g * z).mean(1, keepdim=True))

    w = randn(shape[1], shape[1], seed=99, dtype=dtype).detach()
    operators = [
        custom(lambda x: F.layer_norm(x, x.shape[1:]), norm_backward),
        custom(lambda x: x.softmax(1), lambda x, g: x.softmax(1) * (g - (g * x.softmax(1)).sum(1, keepdim=True))),
        custom(torch.sigmoid, lambda x, g: g * x.sigmoid() * (1 - x.sigmoid())),
        custom(lambda x: (x @ w).relu(), lambda x, g: (g * (x @ w > 0)) @ w.T),
    ]
    for seed in seeds:
        for operator in operators:
            passes(gp.check_gradients(operator, randn(*shape, seed=seed, dtype=dtype, scale=1 + seed), seed=seed))


def test_an_infinite_mask_does_not_excuse_a_backward_that_drops_to_half_precision():
    mask = torch.full((16, 16), -torch.inf).triu(1)

    def masked_softmax(dtype):
        def backward(x, g):
            y = x.softmax(1)
            return (y * (g - (g * y).sum(1, keepdim=True))).to(dtype).float()

        return lambda x: custom(lambda x: x.softmax(1), backward)(x + mask)

    passes(gp.check_gradients(masked_softmax(torch.float32), randn(16, 16)))
    only_finding(gp.check_gradients(masked_softmax(torch.bfloat16), randn(16, 16)), "inaccurate-gradient")


def test_rounding_in_a_stock_operator_is_a_note_with_its_size():
    ids = torch.zeros(5000, dtype=torch.long)
    report = passes(gp.check_gradients(lambda table: F.embedding(ids, table), randn(2, 64, dtype=torch.bfloat16)))
    assert "Rounding in bfloat16" in report.notes[0] and "%" in report.notes[0]


def test_infinite_gradient():
    passes(gp.check_gradients(torch.sqrt, torch.full((3,), 1e-3, requires_grad=True)))
    finding = only_finding(gp.check_gradients(torch.sqrt, torch.zeros(3, requires_grad=True)), "non-finite-gradient")
    assert finding.evidence["node"] == "SqrtBackward0" and "infinity" in finding.message


def test_nan_in_the_forward_is_traced_to_its_birth():
    finding = only_finding(gp.check(mlp(torch.tanh, lambda x: x.log(), torch.tanh), randn(4, 16)), "non-finite-value")
    assert (finding.site, finding.phase) == ("3", "forward")
    assert "x.log()" in text_at(finding.source)


def test_nan_in_an_input_is_named():
    x = torch.tensor([1.0, torch.nan])
    finding = only_finding(gp.check(lambda w, x: w * x, (randn(2), x)), "non-finite-value")
    assert (finding.names, finding.phase) == (("args[1]",), "input")


def test_gradient_that_is_left_unwritten():
    def backward(x, g):
        result = torch.empty_like(g)
        result[:-1] = g[:-1]
        return result

    assert (
        "never written"
        in only_finding(gp.check_gradients(custom(torch.clone, backward), randn(9, 4)), "non-finite-gradient").message
    )


def test_float16_overflow_from_the_probe_alone_is_no_finding():
    x = torch.full((2,), 1e-3, dtype=torch.float16, requires_grad=True)
    assert "scaled" in passes(gp.check_gradients(lambda x: x * 1000 * 1000, x)).notes[0]


def test_float16_overflow_on_the_way_to_a_gradient_that_fits():
    x = randn(64, dtype=torch.float16, scale=50)
    passes(gp.check_gradients(custom(lambda x: x * x / 1000, lambda x, g: g * x / 500), x))
    report = gp.check_gradients(custom(lambda x: x * x / 1000, lambda x, g: g * 1000 * x / 1000 / 500), x)
    only_finding(report, "non-finite-gradient")


def test_backward_that_takes_an_expanded_gradient_for_a_full_one():
    def backward(x, g):
        return 2 * (g.as_strided(g.shape, x.stride()) if 0 in g.stride() else g)

    assert (
        "expanded"
        in only_finding(
            gp.check_gradients(custom(lambda x: 2 * x, backward), randn(4, 4)), "grad-output-layout"
        ).message
    )


def test_backward_that_refuses_a_strided_gradient_is_a_note():
    def backward(x, g):
        assert g.is_contiguous(), "must be contiguous"
        return g

    assert "refuses a strided" in passes(gp.check_gradients(custom(torch.clone, backward), randn(4, 4))).notes[0]


@pytest.mark.parametrize("buggy", [False, True])
def test_backward_that_uses_up_what_it_saved(buggy):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.exp()
            return x.exp()

        @staticmethod
        def backward(ctx, g):
            return ctx.slope.mul_(g) if buggy else ctx.slope * g

    report = gp.check_gradients(mlp(Exp.apply), randn(4, 16))
    assert [(f.kind, f.site) for f in report.findings] == [("backward-not-repeatable", "1")] * buggy


@pytest.mark.parametrize("buggy", [False, True])
def test_shortcut_for_a_gradient_of_exactly_one(buggy):
    def backward(x, g):
        return x * (1 if buggy else 2) if g.item() == 1 else 2 * x * g

    for loss in (None, lambda out: out):
        report = gp.check(custom(lambda x: x.square().sum(), backward), randn(4, 4), loss=loss)
        assert "exactly 1" in only_finding(report).message if buggy else report.ok


@pytest.mark.parametrize("buggy", [False, True])
def test_shortcut_for_an_unused_output(buggy):
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return 2 * x, 3 * x

        @staticmethod
        def backward(ctx, a, b):
            if buggy and (a is None or b is None):
                return None
            return (0 if a is None else 2 * a) + (0 if b is None else 3 * b)

    report = gp.check_gradients(Both.apply, randn(4, 4))
    assert "not used" in only_finding(report).message if buggy else report.ok


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_forward_that_bisects(factor):
    def root(x):
        low, high = torch.zeros_like(x), torch.full_like(x, 4)
        for _ in range(24):
            middle = (low + high) / 2
            above = middle**2 > x
            low, high = torch.where(above, low, middle), torch.where(above, middle, high)
        return low

    x = torch.linspace(1, 9, 64, requires_grad=True)
    assert gp.check_gradients(custom(root, lambda x, g: factor * g / (2 * x.sqrt())), x).ok == (factor == 1)


def test_saved_tensor_that_is_changed_through_data():
    def fn(x):
        h = x * 2
        y = h.sin()
        h.data.zero_()
        return y

    finding = only_finding(gp.check_gradients(fn, randn(4)))
    assert "has changed" in finding.message and "zero_" in text_at(finding.source)
