"""Half-precision models on a CPU that is slow at their matrix products."""

import copy

import pytest
import torch
from torch import nn

import gradproof as gp
from gradproof import _torch
from gradproof._shadow import products
from tests.cases.tools import Apply, mlp, only_finding, passes, randn, scaled


@pytest.fixture(autouse=True)
def slow_cpu(monkeypatch):
    monkeypatch.setattr(_torch, "cpu_multiplies", lambda dtype: False)
    monkeypatch.setattr(products, "_LARGE", 1)


def twins(dtype):
    reference = mlp(nn.LayerNorm(16), torch.tanh)
    return reference, copy.deepcopy(reference).to(dtype), randn(32, 16).detach()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_widened_product_is_the_exact_one_rounded_once(dtype):
    c, a, b = (randn(3, 40, 40, seed=seed, dtype=dtype).detach() for seed in range(3))
    with products.widening():
        got = torch.baddbmm(c, a, b, beta=0.5, alpha=2)
    exact = torch.baddbmm(c.double(), a.double(), b.double(), beta=0.5, alpha=2)
    assert got.dtype == dtype
    assert (got == exact.to(dtype)).float().mean() > 0.99


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_cast_passes_and_its_faults_are_named(dtype):
    reference, candidate, x = twins(dtype)
    assert any("summed in float32" in note for note in passes(gp.compare(reference, candidate, x)).notes)
    candidate[3] = Apply(lambda x: scaled(1.01)(x).tanh())
    assert only_finding(gp.compare(reference, candidate, x), "different-gradient").site == "3"
    candidate[1].eps = 1e-6
    assert gp.compare(reference, candidate, x).findings[0].site == "1"


@pytest.mark.parametrize("factor", [1.0, 1.5])
def test_a_compiled_function_still_gets_its_real_run(factor):
    torch.compiler.reset()
    reference, candidate, x = twins(torch.bfloat16)
    candidate[3] = Apply(torch.compile(lambda x: x.tanh(), backend=lambda *_: lambda x: (x.tanh() * factor,)))
    assert gp.compare(reference, candidate, x).verdict == ("pass" if factor == 1 else "fail")
