import math

import pytest
import torch

import gradproof as gp
from tests.cases.awkward_cases import custom
from tests.cases.tools import only_finding, passes


def reference(x, *, reduce):
    return x.logsumexp(-1) if reduce == "logsumexp" else x.sum(-1)


def inputs(make, rows, width, reduce):
    return (make(rows, width),), {"reduce": reduce}


def spec(**more):
    options = {"reduce": ["sum", "logsumexp"]}
    return gp.OpSpec(
        reference, inputs, sizes={"rows": 4, "width": 9}, options=options, **{"dtypes": ["float32"]} | more
    )


def unguarded(x, *, reduce):
    top = x.detach().amax(-1, keepdim=True)
    return (x - top).exp().sum(-1).log() + top[..., 0] if reduce == "logsumexp" else x.sum(-1)


def test_special_values_and_options_are_named():
    passes(gp.check_op(spec(), unguarded))
    finding = only_finding(gp.check_op(spec(special_values=[0, -math.inf]), unguarded), "wrong-value")
    assert "when the input holds -inf" in finding.message and "reduce='logsumexp'" in finding.message
    assert finding.evidence["case"]["special"] == -math.inf


@pytest.mark.parametrize(
    "rule", [{"reduce": "logsumexp", "special": [-math.inf]}, lambda case: case["special"] is not None]
)
@pytest.mark.heavy
def test_known_failures_excuse_only_their_cases(rule):
    marked = spec(special_values=[-math.inf], known_failures={"a masked row gives NaN": rule})
    assert "Known to fail" in " ".join(passes(gp.check_op(marked, unguarded)).notes)
    assert "No case failed" in " ".join(passes(gp.check_op(marked, reference)).notes)
    only_finding(gp.check_op(marked, lambda x, reduce: unguarded(x, reduce=reduce) + (len(x) == 7)), "wrong-value")


def test_a_known_failure_excuses_only_the_tensors_that_it_names():
    def check(*wrong):
        double = custom(torch.clone, lambda x, g: 2 * g)
        known = {"the weight's gradient is doubled": {"at_fault": "args[1]", "layout": "offset"}}

        def kernel(*args):
            shifted = args[1].storage_offset()
            return torch.mul(*(double(t) if shifted and i in wrong else t for i, t in enumerate(args)))

        sample = tuple(torch.tensor(value, requires_grad=True) for value in (2.0, 3.0))
        return gp.check_op(gp.OpSpec(torch.mul, [sample], dtypes=["float32"], known_failures=known), kernel)

    assert "Known to fail" in " ".join(passes(check(1)).notes)
    assert check(0).verdict == check(0, 1).verdict == "fail"


@pytest.mark.parametrize("name", ["mode", "values"])
def test_the_name_of_an_option_does_not_change_the_findings(name):
    def kernel(x, kind):
        return x.sin() + (kind == 1 or len(x) >= 64)

    made = gp.OpSpec(
        lambda x, kind: x.sin(),
        lambda make, n, **kind: (make(n, grad=False), kind[name]),
        sizes={"n": 5},
        options={name: [0, 1]},
        dtypes=["float32"],
    )
    patterns = [finding.evidence["pattern"] for finding in gp.check_op(made, kernel, devices=["cpu"]).findings]
    assert patterns == [f"only for {name}=1", "only when the last dimension is 64 or more"]


def test_exhaustive_finds_a_backward_that_only_sparse_gradients_upset():
    def kernel(buggy):
        return custom(torch.sin, lambda x, g: g * x.cos() * (2 if buggy and (g == 0).any() else 1))

    def check(buggy, exhaustive):
        made = gp.OpSpec(torch.sin, lambda make, n: make(n), sizes={"n": 9}, dtypes=["float32"], exhaustive=exhaustive)
        return gp.check_op(made, kernel(buggy))

    passes(check(True, False))
    only_finding(check(True, True))
    assert "Every entry of the Jacobian" in " ".join(passes(check(False, True)).notes)


def test_finds_a_kernel_that_needs_other_sizes_and_options():
    def kernel(x, *, reduce):
        assert reduce == "logsumexp" and x.shape[-1] % 16 == 0
        return x.logsumexp(-1)

    assert "Unsupported options: reduce='sum'" in " ".join(passes(gp.check_op(spec(), kernel)).notes)


def test_one_line_makes_pytest_cases(pytester):
    pytester.makepyfile(
        """
        import torch
        import gradproof as gp

        def kernel(x):
            assert x.dtype != torch.float64
            return x.exp() * (2 if x.dtype.itemsize == 2 else 1)

        spec = gp.OpSpec(torch.exp, [torch.ones(())], known_failures={"not done yet": {"dtype": "float16"}})
        test_exp = spec.as_test(kernel)
        test_broken = spec.as_test(lambda x: 1 / 0)
        """
    )
    result = pytester.runpytest_inprocess("-v", "-p", "no:xdist")
    result.assert_outcomes(passed=1, skipped=1, xfailed=1, failed=5)
    result.stdout.fnmatch_lines(["*test_exp[[]bfloat16-cpu[]] FAILED*", "*wrong-value*"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sizes": {"rows": 4}}, "each size and option by name"),
        ({"sizes": {"rows": 4, "width": [1, 2]}}, "the usual size"),
        ({"options": {"reduce": "sum"}}, "a list of values"),
        ({"known_failures": {"why": {"combiner": "mean"}}}, "names 'combiner'"),
        ({"known_failures": ["float16"]}, "must be a dict"),
        ({"special_values": ["inf"]}, "list of numbers"),
        ({"samples": [torch.ones(3)]}, "need a function"),
    ],
)
def test_misuse(options, words):
    usual = {"samples": inputs, "sizes": {"rows": 4, "width": 9}, "options": {"reduce": ["sum"]}}
    with pytest.raises(gp.GradproofError, match=words):
        gp.check_op(gp.OpSpec(reference, **usual | options), reference)
