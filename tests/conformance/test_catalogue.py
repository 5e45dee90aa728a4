"""Torch's own operators against the catalogue. Each exception is shown to be torch's fault, in plain torch."""

import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from gradproof._conformance.catalogue import ENTRIES
from tests.cases import sweeps
from tests.cases.tools import passes, scaled
from tests.cases.torch_operators import KNOWN, OPERATORS

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in (1, 2))])
@pytest.mark.parametrize("name", sweeps.one_in(2, OPERATORS))
def test_torch_passes(name, seed):
    assert {*OPERATORS, "weighted_embedding_bag"} == set(ENTRIES)
    report = passes(
        gp.check_op(
            gp.OpSpec(name, known_failures=KNOWN.get(name)),
            OPERATORS[name],
            dtypes=None if seed else ["float32"],
            devices="cpu",
            seed=seed,
        )
    )
    assert sum(cell["passed"] > 50 for cell in report.grid if cell["varied"] == "gradients") == (4 if seed else 1)


@pytest.mark.parametrize(("name", "index"), [("embedding_bag", 1), ("layer_norm", 0), ("layer_norm", 3)])
@pytest.mark.heavy
def test_torchs_known_faults_excuse_no_other_wrong_gradient(name, index):
    def verdict(factor):
        def kernel(*args, **kwargs):
            return OPERATORS[name](*args[:index], scaled(factor)(args[index]), *args[index + 1 :], **kwargs)

        entry = ENTRIES[name]
        options = {option: values[:1] for option, values in entry.options.items()}

        def usual(make, **chosen):
            return entry.inputs(make, **entry.sizes, **chosen)

        known = {why: lambda case, rule=rule: rule(entry.sizes | case) for why, rule in KNOWN[name].items()}
        spec = gp.OpSpec(entry.reference, usual, options=options, known_failures=known)
        return gp.check_op(spec, kernel, dtypes=["bfloat16"], devices=["cpu"]).verdict

    assert (verdict(1.5), verdict(1)) == ("fail", "pass")


@pytest.mark.parametrize("dtype", HALVES)
def test_torch_sums_an_embedding_bags_gradient_in_half_precision(dtype):
    table = torch.ones(1, 4, dtype=dtype, requires_grad=True)
    F.embedding_bag(torch.zeros(5000, 1, dtype=torch.int64), table, mode="sum").sum().backward()
    assert table.grad[0, 0] == {torch.bfloat16: 256, torch.float16: 2048}[dtype]  # not 5,000


@pytest.mark.parametrize("dtype", HALVES)
def test_torch_sums_layer_norms_parameter_gradients_in_half_precision(dtype):
    norm = torch.nn.LayerNorm(4, dtype=dtype)
    rows = 8192 * torch.get_num_threads()
    norm(torch.randn(rows, 4, dtype=dtype)).sum().backward()
    assert norm.bias.grad[0] <= rows / 4  # not `rows`


def test_torch_rounds_the_mean_that_layer_norm_saves():
    def gradient(dtype):
        x = torch.tensor([[4.0, 4.03125]], dtype=dtype, requires_grad=True)
        F.layer_norm(x, [2], torch.ones(2, dtype=dtype))[0, 0].backward()
        return x.grad.abs().max()

    assert gradient(torch.bfloat16) > 10 * gradient(torch.float64)


def test_torchs_renorm_backward_overflows_in_float16():
    x = torch.tensor([[300.0, 100.0]], dtype=torch.float16, requires_grad=True)
    x.renorm(3, 0, 1.0).sum().backward()
    assert not x.grad.isfinite().all()  # each is below 0.01


def test_torchs_mean_cross_entropy_overflows_in_float16():
    logits = torch.tensor([[0.0, 50.0]], dtype=torch.float16).repeat(2000, 1)
    assert F.cross_entropy(logits, torch.zeros(2000, dtype=torch.int64)).isinf()  # not 50
    logits = torch.tensor([[0.0] + [-50.0] * 1999], dtype=torch.float16)
    assert F.cross_entropy(logits, torch.tensor([0]), reduction="sum", label_smoothing=0.1).isinf()  # not 5


def naive_softmax(x, dim):
    return x.exp() / x.exp().sum(dim, keepdim=True)


def causal_from_the_end(q, k, v, is_causal=False):
    mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(k.shape[-2] - q.shape[-2]) if is_causal else None
    return F.scaled_dot_product_attention(q, k, v, mask)


def heads_tiled(q, k, v, enable_gqa=False):
    k, v = (t.repeat(1, q.shape[1] // t.shape[1], 1, 1) for t in (k, v))
    return F.scaled_dot_product_attention(q, k, v)


def mean_counts_ignored(logits, target, **options):
    if options.get("reduction", "mean") != "mean" or "weight" in options or target.is_floating_point():
        return F.cross_entropy(logits, target, **options)
    return F.cross_entropy(logits, target, reduction="none", **options).mean()


def mean_counts_padding(indices, table, offsets, mode, padding_idx=None):
    if mode != "mean" or padding_idx is None:
        return F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=padding_idx)
    return F.embedding_bag(indices, table * (torch.arange(len(table)) != padding_idx % len(table))[:, None], offsets)


def eps_outside(x, shape, weight, eps):
    result = x / (x.square().mean(list(range(-len(shape), 0)), keepdim=True).sqrt() + eps)
    return result if weight is None else result * weight


@pytest.mark.parametrize(
    ("name", "kernel", "words"),
    sweeps.one_in(
        5,
        [
            ("softmax", naive_softmax, "magnitude=50"),
            ("attention", causal_from_the_end, "is_causal=True"),
            ("attention", heads_tiled, "groups=2"),
            ("cross_entropy", mean_counts_ignored, "ignored=-100 or 0"),
            ("embedding_bag", mean_counts_padding, "mode='mean'"),
            ("rms_norm", eps_outside, ""),
            ("gelu", lambda x, approximate="none": F.gelu(x), "approximate='tanh'"),
        ],
    ),
)
def test_common_mistakes_are_found_without_a_sample(name, kernel, words):
    report = gp.check_op(name, kernel, dtypes=["float32"], devices=["cpu"])
    assert report.verdict == "fail" and words in report.findings[0].message, report
