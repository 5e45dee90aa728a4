"""A reference function and a few samples: each planted fault is found and described, and its twin passes."""

import math

import pytest
import torch
from torch import nn

import gradproof as gp
from tests.cases import sweeps
from tests.cases.gradient_cases import FORWARD
from tests.cases.kernel_cases import HONEST, KERNELS, draw
from tests.cases.tools import only_finding, passes

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in (1,))]


def run_script(finding, kernel):
    try:
        exec(finding.evidence["script"], {"kernel": kernel})
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", sweeps.one_in(4, FORWARD))
def test_public_forward_bugs(name, seed):
    reports = []
    for buggy in (True, False):
        kernel, reference, args = FORWARD[name](buggy)
        reports.append(gp.check_op(reference, kernel, samples=[args], seed=seed))
    assert [report.verdict for report in reports] == ["fail", "pass"], "\n".join(map(str, reports))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "name",
    [
        *sweeps.one_in(3, [name for name in KERNELS if "_in_half" not in name]),
        *(pytest.param(name, marks=pytest.mark.heavy) for name in KERNELS if "_in_half" in name),
    ],
)
def test_planted_fault_and_twin(name, seed):
    make, kind, words = KERNELS[name]
    kernel, reference, samples = make(True)
    dtypes = None if seed or "float16" in words else [samples[0][0].dtype]
    report = gp.check_op(reference, kernel, samples=samples, dtypes=dtypes, seed=seed)
    assert len(report.findings) == 1, report
    finding = report.findings[0]
    assert kind in finding.kind and words.lower() in finding.message.lower(), report
    with pytest.raises(AssertionError):
        run_script(finding, make(True)[0])
    run_script(finding, make(False)[0])
    passes(gp.check_op(reference, make(False)[0], samples=samples, dtypes=dtypes, seed=seed))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", sweeps.one_in(3, HONEST))
def test_other_rounding_and_other_ties_pass(name, seed):
    kernel, reference, samples = HONEST[name]
    dtypes = None if seed or name == "integers" else [samples[0][0].dtype]
    passes(gp.check_op(reference, kernel, samples=samples, dtypes=dtypes, seed=seed))


def test_attention_never_gets_fewer_keys_than_values():
    """Torch's fused kernel takes them, and writes out of bounds."""
    lengths = set()

    def kernel(q, k, v):
        lengths.add((k.shape[-2], v.shape[-2]))
        return (q @ k.mT / max(q.shape[-1], 1) ** 0.5).softmax(-1) @ v

    samples = [tuple(draw(1, 2, 6, 4, seed=seed) for seed in range(3))]
    passes(gp.check_op(nn.functional.scaled_dot_product_attention, kernel, samples=samples, dtypes=["float32"]))
    assert len(lengths) > 3 and all(keys == values for keys, values in lengths)


def test_shrinks_to_the_vector_width():
    kernel, reference, args = FORWARD["blend_arguments_swapped"](True)
    finding = only_finding(gp.check_op(reference, kernel, samples=[args], dtypes=["float32"]), "wrong-value")
    assert finding.evidence["shapes"] == {"args[0]": [16, 1]}
    assert finding.evidence["pattern"] == "only when args[0].shape[0] is 16 or more"


def test_refusals_are_listed_and_are_not_findings():
    def kernel(x):
        if x.dtype != torch.float32 or not x.is_contiguous() or x.shape[1] % 8:
            raise ValueError("float32, packed, in eights")
        return x.exp()

    report = passes(gp.check_op(torch.exp, kernel, samples=[(draw(4, 16),)]))
    notes = " ".join(report.notes)
    assert "Unsupported dtypes: float64, bfloat16, float16" in notes and "Unsupported layouts: transposed" in notes
    assert "args[0].shape[1]=1," in notes and "in eights" in notes
    assert {
        "dtype": "float16",
        "device": "cpu",
        "varied": "contiguous",
        "passed": 0,
        "failed": 0,
        "unsupported": 1,
        "known": 0,
    } in report.grid
    assert "1 refused" in str(report)


@pytest.mark.parametrize(
    ("reference", "kernel", "x", "words"),
    [
        (torch.exp, lambda x: x.no_such_method(), draw(4), "refuses every case"),
        (torch.log, torch.log, -draw(4, 5).abs(), "nothing finite"),
        (torch.exp, torch.exp, torch.full((4,), math.nan), "nothing finite"),
        (lambda x: nn.functional.dropout(x), torch.clone, draw(4), "random numbers"),
    ],
)
def test_nothing_compared_is_no_pass(reference, kernel, x, words):
    report = gp.check_op(reference, kernel, samples=[(x,)], dtypes=["float32"])
    assert report.verdict == "inconclusive" and words in report.summary


@pytest.mark.heavy
def test_float32_inside_float64_is_a_finding_only_when_float64_is_asked_for():
    kernel, x = (lambda x: x.float().exp().to(x.dtype)), draw(4, 9)
    assert "only as accurate" in " ".join(passes(gp.check_op(torch.exp, kernel, samples=[(x,)])).notes)
    assert gp.check_op(torch.exp, kernel, samples=[(x.double(),)]).verdict == "fail"
    assert gp.check_op(torch.exp, kernel, samples=[(x,)], dtypes=[torch.float64]).verdict == "fail"


def test_values_stay_within_the_samples_range():
    x, ids, seen = draw(6, 9).abs() + 1, torch.tensor([4, 0, 0, 5]), []

    def kernel(x, ids):
        seen.append((x.detach().clone(), ids.clone()))
        return x[ids].log()

    passes(gp.check_op(lambda x, ids: x.log()[ids], kernel, samples=[(x, ids)], dtypes=["float32"]))
    assert all(x.min() <= t.min() and t.max() <= x.max() for t, _ in seen if t.numel())
    assert all(i.min() >= 0 and i.max() < len(t) for t, i in seen if i.numel())
    assert {0, 1, 4099} <= {t.shape[1] for t, _ in seen} and {1, 4099} <= {len(t) for t, _ in seen}


@pytest.mark.parametrize("interrupt", [False, True])
def test_leaves_the_world_alone(interrupt):
    norm, x, calls = nn.BatchNorm1d(5), draw(8, 5, grad=True), []
    before = x.detach().clone(), torch.get_rng_state()

    def kernel(x):
        calls.append(torch.rand(1))
        if interrupt and len(calls) == 20:
            raise KeyboardInterrupt
        return norm(x.mul_(1) if not x.requires_grad else x)

    try:
        gp.check_op(norm, kernel, samples=[(x,)], dtypes=["float32"])
    except KeyboardInterrupt:
        assert interrupt
    assert torch.equal(x, before[0]) and torch.equal(torch.get_rng_state(), before[1]) and x.grad is None
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any() and norm.weight.grad is None


@pytest.mark.parametrize(
    ("reference", "options", "words"),
    [
        (torch.exp, {}, "pass samples="),
        ("soft_max", {}, "It has attention, cross_entropy"),
        (torch.exp, {"samples": []}, "is empty"),
        (torch.exp, {"samples": draw(3)}, "list of calls"),
        (torch.exp, {"samples": [(1.0,)]}, "holds no tensor"),
        (torch.exp, {"samples": [(draw(3), draw(3))]}, r"On samples\[0\].* the reference raised TypeError"),
        ("gelu", {"dtypes": [torch.int8]}, "dtypes= takes"),
        ("gelu", {"devices": ["gpu"]}, "Try cpu or cuda"),
        (lambda x: None, {"samples": [draw(3)]}, "returns no tensor"),
    ],
)
def test_misuse(reference, options, words):
    with pytest.raises(gp.GradproofError, match=words):
        gp.check_op(reference, torch.exp, **options)


@pytest.mark.cuda
def test_a_fault_only_on_the_gpu():
    report = gp.check_op(torch.exp, lambda x: x.exp() * (1 + x.is_cuda), samples=[draw(4, 5)], devices=["cpu", "cuda"])
    assert "only on cuda" in only_finding(report, "wrong-value").message
