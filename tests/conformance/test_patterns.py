"""Faults that need huge strides or a first call, and patterns that say no more than was seen."""

import pytest
import torch

import gradproof as gp
from tests.cases.awkward_cases import custom
from tests.cases.kernel_cases import draw
from tests.cases.tools import only_finding, passes
from tests.conformance.test_coverage import check
from tests.conformance.test_samples import run_script


def sweep(kernel, *args, reference=torch.sin, dtypes=("float32",)):
    return gp.check_op(reference, kernel, samples=[args], dtypes=dtypes)


def far(values, strides, offset=0):
    size = offset + sum(stride * (n - 1) for stride, n in zip(strides, values.shape, strict=True)) + 1
    return torch.empty(size, dtype=values.dtype).as_strided(values.shape, strides, offset).copy_(values)


def overflows(x):
    """Whether a byte offset into the tensor's block passes 2**27."""
    last = x.storage_offset() + sum(stride * (n - 1) for stride, n in zip(x.stride(), x.shape, strict=True))
    return last * x.element_size() >= 2**27


@pytest.mark.parametrize(
    "x",
    [
        lambda: far(draw(3, 4), (2**24, 1)),
        lambda: far(torch.ones(3, 4), (1, 2**24)),
        lambda: far(draw(3), (2**24,)),
        lambda: far(draw(3, 4), (4, 1), 2**25),
    ],
    ids=["rows", "columns", "vector", "offset"],
)
@pytest.mark.parametrize("backward", [False, True])
def test_a_fault_that_needs_the_samples_huge_strides(x, backward, monkeypatch):
    def kernel(buggy):
        def forward(x):
            return x.sin() + (buggy and not backward and overflows(x))

        return custom(forward, lambda x, g: g * x.cos() + (buggy and overflows(x)))

    fingerprint = gp._run.memory.fingerprint
    monkeypatch.setattr(
        "gradproof._run.memory.fingerprint", lambda block: fingerprint(block) if len(block) < 2**20 else 1 / 0
    )
    finding = only_finding(check(torch.sin, kernel(True), x()), "wrong-gradient" if backward else "wrong-value")
    assert finding.evidence["pattern"] == "only when args[0] has the sample's own strides"
    passes(check(torch.sin, kernel(False), x()))


def test_huge_strides_claim_no_size_or_dtype_and_have_a_script():
    def kernel(x):
        return x.sin() + overflows(x)

    finding = only_finding(sweep(kernel, far(draw(3), (2**24,)), dtypes=["float32", "float64"]), "wrong-value")
    assert finding.evidence["pattern"] == "only when args[0] has the sample's own strides"
    with pytest.raises(AssertionError):
        run_script(finding, kernel)
    run_script(finding, torch.sin)


def test_a_specs_function_may_make_huge_strides():
    spec = gp.OpSpec(torch.sin, lambda make: far(make(3, grad=False), (2**24,)), dtypes=["float32"])
    finding = only_finding(gp.check_op(spec, lambda x: x.sin() + overflows(x), devices=["cpu"]), "wrong-value")
    assert "own strides" in finding.evidence["pattern"]


def test_writes_with_huge_strides():
    def past_the_row(x):
        if overflows(x):
            x.as_strided((1,), (1,), x.shape[1]).zero_()
        return x.sin()

    only_finding(check(torch.sin, past_the_row, far(draw(3, 4), (2**24, 1))), "changes-input")

    def in_place(x):
        return x.mul_(3 if x.requires_grad and overflows(x) else 2)

    x = far(draw(3, 4), (2**24, 1)).requires_grad_()
    only_finding(check(lambda x: x.mul_(2), in_place, x), "wrong-value")
    passes(check(lambda x: x.mul_(2), lambda x: x.mul_(2), x))


def at_first(key, backward):
    """A sine that is three times too large whenever `key(x)` is new."""
    seen = set()

    def factor(x):
        is_new = key(x) not in seen
        seen.add(key(x))
        return 3 if is_new else 1

    if backward:
        return custom(torch.sin, lambda x, g: g * x.cos() * factor(x))
    return lambda x: x.sin() * factor(x)


@pytest.mark.parametrize(
    ("key", "new"),
    [
        (lambda x: 0, None),
        (lambda x: x.shape, "shape"),
        (lambda x: x.shape[-1], "size of the last dimension"),
        (lambda x: x.dtype, "dtype"),
    ],
)
@pytest.mark.parametrize(("backward", "grad"), [(False, False), (True, True), (True, False)])
def test_a_kernel_that_is_wrong_at_first(key, new, backward, grad):
    report = sweep(at_first(key, backward), draw(4, 6, grad=grad), dtypes=["float32", "float64"])
    finding = only_finding(report, "not-repeatable")
    assert "on the first call" in finding.message and finding.phase == ("backward" if backward else "forward")
    assert finding.evidence.get("pattern") == (new and f"only on the first call with a new {new}")
    with pytest.raises(AssertionError):
        run_script(finding, at_first(key, backward))
    run_script(finding, torch.sin)


def test_a_first_call_that_writes_into_its_input():
    calls = []

    def kernel(x):
        result = x.sin()
        calls.append(x.zero_() if not calls else None)
        return result

    assert "on the first call" in only_finding(sweep(kernel, draw(5)), "changes-input").message


@pytest.mark.parametrize(
    ("wrong", "accepted", "words"),
    [
        (range(128, 9999), range(129), "128, the largest that could be tried"),
        (range(100, 9999), range(129), "100 to 128 (the largest that could be tried)"),
        (range(16, 9999), range(257), "16 to 256 (the largest that could be tried)"),
        (range(100, 129), range(9999), "100 to 128"),
        (range(16, 301), range(9999), "16 to 300"),
        (range(13), range(8, 9999), "8 to 12"),
        (range(64, 9999), range(0, 9999, 16), "64 or more"),
    ],
)
def test_a_pattern_claims_only_sizes_that_were_judged(wrong, accepted, words):
    def kernel(x):
        assert len(x) in accepted
        return x.sin() + (len(x) in wrong)

    assert (
        only_finding(sweep(kernel, draw(32)), "wrong-value").evidence["pattern"]
        == f"only when the last dimension is {words}"
    )


def test_the_worst_result_is_shown_first():
    def reference(x):
        return x.sin(), x.cos()

    finding = only_finding(check(reference, lambda x: (1.001 * x.sin(), x.cos() / 0), draw(5)), "non-finite-value")
    assert finding.names == ("output[1]", "output[0]")

    def kernel(a, b):
        return custom(torch.clone, lambda x, g: 1.01 * g)(a) * custom(torch.clone, lambda x, g: -g)(b)

    assert only_finding(check(torch.mul, kernel, draw(5, grad=True), draw(5, grad=True))).names == (
        "args[1]",
        "args[0]",
    )


def test_a_mild_fault_does_not_hide_a_far_worse_one():
    def kernel(worse):
        return lambda x: x.sin() * (2 if worse and len(x) > 512 else 1.001)

    finding = only_finding(sweep(kernel(True), draw(5)), "wrong-value")
    assert "It is worse for (float32[1025])" in finding.message and finding.evidence["worst"]["wrong"] > 1000
    assert "worst" not in only_finding(sweep(kernel(False), draw(5)), "wrong-value").evidence
