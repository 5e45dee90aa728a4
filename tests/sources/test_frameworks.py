"""NumPy, and the real JAX and TensorFlow."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from tests.cases.tools import ROOT, mlp, only_finding, passes, randn, text_at


def numpy_product(slope):
    def backward(grad, x, w, scale=1.0):
        return slope * scale * grad * w, scale * (grad * x).sum(0)

    return gp.from_numpy(lambda x, w, scale=1.0: scale * x * w, backward)


def test_numpy_gradient_both_ways():
    args = randn(8, 16), randn(16, seed=1)
    passes(gp.check_gradients(numpy_product(1.0), args, {"scale": 3.0}))
    finding = only_finding(gp.check_gradients(numpy_product(1.01), args))
    assert finding.names == ("args[0]",) and "def backward" in text_at(finding.source)
    passes(gp.check_op(torch.mul, numpy_product(1.0), samples=[args], dtypes=["float32", "float64"]))
    assert only_finding(gp.check_op(torch.mul, numpy_product(1.01), samples=[args], dtypes=["float32"])).names == (
        "args[0]",
    )


def test_numpy_inside_a_model_and_with_several_outputs():
    def layer(slope):
        both = gp.from_numpy(lambda x: (np.tanh(x), x.argmax(-1)), lambda g, x: slope * g[0] / np.cosh(x) ** 2)
        return lambda x: both(x)[0]

    passes(gp.check(mlp(layer(1.0)), randn(4, 16)))
    assert only_finding(gp.check(mlp(layer(1.02)), randn(4, 16))).site == "1"


def test_numpy_as_a_reference_without_a_backward():
    from tests.cases.awkward_cases import custom

    def check(slope):
        kernel = custom(torch.sin, lambda x, g: slope * g * x.cos())
        return gp.check_op(gp.from_numpy(np.sin), kernel, samples=[(randn(5, 6),)], dtypes=["float32"])

    assert "finite differences" in " ".join(passes(check(1.0)).notes)
    only_finding(check(1.01))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.heavy)])  # ml_dtypes
def test_a_result_is_a_copy_that_may_be_changed(dtype, rows):
    def backwards(x):
        view = x[::-1]
        view.flags.writeable = False
        return view

    x = randn(rows, 4, dtype=dtype)
    before = x.detach().clone()
    y = gp.from_numpy(backwards, lambda g, x: g[::-1])(x).mul_(2)
    assert torch.equal(y, 2 * before.flip(0)) and torch.equal(x, before)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 2))


@pytest.mark.heavy
def test_a_row_of_an_opaque_gradient_that_cancels_may_be_rounded():
    """Six rows are weighted means of equal values, so the gradient of their weights is zero but for rounding."""
    values = randn(16, 16).detach().numpy().copy()
    values[:6] = values[:6, :1]

    def forward(w):
        return (w / w.sum(1, keepdims=True) * values).sum(1)

    def backward(g, w):
        total = w.sum(1, keepdims=True, dtype=np.float64)
        return g[:, None] * (values / total - (w / total**2 * values).sum(1, keepdims=True))

    def check(error):
        def kernel(w):
            mean = (w * torch.from_numpy(values)).sum(1) / w.sum(1)
            return mean + error * (w[0] - w[0].detach()).sum() * (torch.arange(16) == 0)

        reference = gp.from_numpy(lambda w: forward(w).astype(w.dtype), backward)
        return gp.check_op(reference, kernel, samples=[(randn(16, 16, seed=1).abs() + 0.1,)], dtypes=["float32"])

    passes(check(0))
    only_finding(check(1e-3))


def test_numpy_misuse():
    with pytest.raises(gp.GradproofError, match="1 gradient for 2 positional"):
        gp.check_gradients(gp.from_numpy(np.multiply, lambda g, a, b: g * b), (randn(3), randn(3)))
    with pytest.raises(gp.GradproofError, match=r"shape \[2, 3\] for an argument of shape \[3\]"):
        gp.check_gradients(gp.from_numpy(np.add, lambda g, a, b: (g, g)), (randn(2, 3), randn(3)))
    with pytest.raises(gp.GradproofError, match="no second derivative"):
        gp.check_gradients(gp.from_numpy(np.exp, lambda g, x: g * np.exp(x)), randn(3), order=2)


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
def test_a_missing_framework_says_what_to_install(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(gp.GradproofError, match=rf"gradproof\[{name}\]"):
        getattr(gp, f"from_{name}")(abs)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["with_jax", "with_tensorflow"])
def test_framework(name):
    """Each in a process of its own, since their compilers and Triton's do not share one."""
    code = f"from tests.sources.test_frameworks import {name}; {name}()"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def with_jax():
    import jax
    import jax.numpy as jnp

    def softplus(slope):
        @jax.custom_vjp
        def f(x):
            return jnp.logaddexp(x, 0)

        f.defvjp(lambda x: (f(x), x), lambda x, g: (slope * g * jax.nn.sigmoid(x),))
        return gp.from_jax(f)

    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        x = randn(32, 33, dtype=dtype)
        assert softplus(1.0)(x).dtype == dtype
        passes(gp.check_gradients(softplus(1.0), x))
        assert only_finding(gp.check_gradients(softplus(1.3 if dtype == torch.bfloat16 else 1.01), x)).names == (
            "args[0]",
        )
    lookup = gp.from_jax(lambda table, ids: table[ids % 7])
    for large in (2**31, 2**33 + 5, -(2**31) - 1):
        table = torch.arange(7.0, requires_grad=True)
        row = lookup(table, torch.tensor([large]))
        assert row.dtype == torch.float32 and row.item() == large % 7
        assert torch.autograd.grad(row, table)[0].argmax() == large % 7
    assert gp.from_jax(jnp.negative)(torch.tensor([2**31 - 1])).dtype == torch.int32
    assert not jax.config.jax_enable_x64
    samples = [(randn(4, 9),)]
    passes(gp.check_op(F.softplus, softplus(1.0), samples=samples, dtypes=["float32", "bfloat16"]))
    only_finding(gp.check_op(F.softplus, softplus(1.01), samples=samples, dtypes=["float32"]))

    nested = gp.from_jax(lambda p, ids, power: {"rows": p["table"][ids] ** power, "best": p["table"].argmax()})
    args = {"table": randn(6, 3)}, torch.tensor([1, 1, 4]), 2
    assert nested(*args)["best"] == args[0]["table"].argmax()
    passes(gp.check_gradients(nested, args))
    passes(gp.check_gradients(gp.from_jax(lambda z: z * jnp.abs(z) + 1j * z * z), randn(5, 4, dtype=torch.complex64)))


def with_tensorflow():
    import tensorflow as tf

    def gather(repeats):
        @tf.custom_gradient
        def f(table, ids):
            def backward(g):
                if repeats:
                    return tf.IndexedSlices(g, ids, tf.shape(table)), None
                return tf.tensor_scatter_nd_update(tf.zeros_like(table), ids[:, None], g), None

            return tf.gather(table, ids), backward

        return gp.from_tensorflow(f)

    torch.manual_seed(0)  # this runs in a process of its own
    args = randn(20, 8), torch.randint(20, (30,))
    passes(gp.check_gradients(gather(True), args))
    assert only_finding(gp.check_gradients(gather(False), args)).names == ("args[0]",)
    passes(gp.check_op(lambda table, ids: table[ids], gather(True), samples=[args]))
    only_finding(gp.check_op(lambda table, ids: table[ids], gather(False), samples=[args], dtypes=["float32"]))

    def lookup(indices, table, weights, combiner):
        ids = tf.RaggedTensor.from_tensor(indices).to_sparse()
        values = None if weights is None else ids.with_values(tf.reshape(weights, [-1]))
        return tf.nn.embedding_lookup_sparse(table, ids, values, combiner=combiner)

    def ours(indices, table, weights, combiner):
        return gp.ops.embedding_bag(indices, table, weights=weights, combiner=combiner)

    indices, table, weights = torch.randint(20, (7, 5)), randn(20, 8), (torch.rand(7, 5) + 0.1).requires_grad_()
    samples = [(indices, table, w, combiner) for combiner in ("sum", "mean", "sqrtn") for w in (weights, None)]
    for sample in samples:
        results = [f(*sample) for f in (ours, gp.from_tensorflow(lookup))]
        leaves = [table] + [weights] * (sample[2] is not None)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), leaves) for result in results))
    known = {"TensorFlow returns no row for an empty bag at the end": {"args[0].shape[1]": 0}}
    passes(
        gp.check_op(gp.OpSpec(gp.from_tensorflow(lookup), samples[2:3], known_failures=known), ours, dtypes=["float32"])
    )
