"""Public bugs and awkward healthy code, with default arguments, on many seeds."""

import pytest
import torch

import gradproof as gp
from tests.cases import awkward_cases, gradient_cases, sweeps
from tests.cases.tools import only_finding, passes

SEEDS = sweeps.seeds(1, 20)


def wrong_tensors(case):
    """The tensors whose gradient differs between the twins, in any of the ways that a backward can be fed."""
    found = set()
    runs = [case["make"](buggy) for buggy in (True, False)]
    names = [f"args[{i}]" for i, arg in enumerate(runs[0][1]) if arg.requires_grad]
    names += [name for name, _ in getattr(runs[0][0], "named_parameters", list)()]
    results = []
    for fn, args in runs:
        torch.manual_seed(0)
        leaves = [arg for arg in args if arg.requires_grad] + list(getattr(fn, "parameters", list)())
        output = fn(*args)
        seed = torch.randn((*output.shape, 2), dtype=output.dtype)[..., 0]
        for _ in range(2):
            grads = torch.autograd.grad(
                output, leaves, seed, create_graph=case["order"] == 2, retain_graph=True, materialize_grads=True
            )
        if case["order"] == 2:
            grads = torch.autograd.grad(grads[0].square().sum() + 0 * leaves[0].sum(), leaves)
        results.append(grads)
    for name, got, right in zip(names, *results, strict=True):
        if not (got - right).norm() <= 1e-4 * right.norm():
            found.add(name)
    return found


@SEEDS
@pytest.mark.parametrize("name", gradient_cases.BUGS)
def test_bug_is_found_in_the_wrong_tensors_and_no_others(name, seeds):
    case = gradient_cases.BUGS[name]
    culprit = f"args[{case['arg']}]" if isinstance(case["arg"], int) else case["arg"]
    wrong = wrong_tensors(case)
    for seed in seeds:
        report = gp.check_gradients(*case["make"](True), order=case["order"], seed=seed)
        assert len(report.findings) == 1, str(report)
        assert culprit in report.findings[0].names
        assert set(report.findings[0].names) == wrong


@SEEDS
@pytest.mark.parametrize("name", gradient_cases.BUGS)
def test_healthy_twin_passes(name, seeds):
    case = gradient_cases.BUGS[name]
    for seed in seeds:
        passes(gp.check_gradients(*case["make"](False), order=case["order"], seed=seed))


@SEEDS
@pytest.mark.parametrize("name", gradient_cases.HEALTHY)
def test_awkward_healthy_gradient_passes(name, seeds):
    for seed in seeds:
        assert passes(gp.check_gradients(*gradient_cases.HEALTHY[name](), seed=seed)).resolution < 1e-5


@SEEDS
@pytest.mark.parametrize("name", awkward_cases.AWKWARD)
def test_code_that_resists_another_precision_is_judged_both_ways(name, seeds):
    for seed in seeds:
        fn, args = awkward_cases.AWKWARD[name]()
        passes(gp.check_gradients(fn, args, seed=seed))
        finding = only_finding(
            gp.check_gradients(lambda x, fn=fn: fn(awkward_cases.off_by_one_percent(x)), args, seed=seed)
        )
        assert finding.names == ("args[0]",)
        assert "1.01 times too large" in finding.message


@SEEDS
def test_torchs_own_bug_in_attention_is_found(seeds):
    for seed in seeds:
        finding = only_finding(gp.check_gradients(*awkward_cases.attention_on_a_masked_row(), seed=seed))
        assert "ScaledDotProduct" in finding.evidence["node"]


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("bag_mean_not_divided", "wrong-gradient", "8.00 times too large; 8 is the size of dim 1 of args[1]"),
        ("gather_duplicates_overwritten", "wrong-gradient", "index is repeated"),
        ("complex_matmul_missing_conj", "wrong-gradient", "conjugates"),
        ("checkpoint_redraws_dropout", "wrong-gradient", "preserve_rng_state"),
        ("grad_output_strides_ignored", "grad-output-layout", ".contiguous()"),
        ("grad_output_overwritten", "backward-overwrites", "incoming gradient"),
        ("where_hides_sqrt_of_zero", "non-finite-gradient", "torch.where"),
        ("learned_adjacency_detached", "cut-gradient", "detach"),
        ("bfloat16_accumulation", "inaccurate-gradient", "wider dtype"),
    ],
)
def test_finding_says_why(name, kind, words):
    assert words in only_finding(gp.check_gradients(*gradient_cases.BUGS[name]["make"](True)), kind).message
