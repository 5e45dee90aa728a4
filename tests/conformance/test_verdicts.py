"""What a sweep has seen, or could not see, reaches its verdict."""

import pytest
import torch

import gradproof as gp
from tests.cases.awkward_cases import custom
from tests.cases.kernel_cases import draw
from tests.cases.tools import only_finding, passes


def check(kernel, *samples, reference=torch.sin, **more):
    return gp.check_op(gp.OpSpec(reference, list(samples), dtypes=["float32"], **more), kernel)


def sine(raises, error=RuntimeError):
    """A right sine, whose backward raises where `raises(x, g)`."""

    def backward(x, g):
        if raises(x, g):
            raise error("out of order")
        return g * x.cos()

    return custom(torch.sin, backward)


def forward_only(function):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return function(x)

    return Op.apply


@torch.library.custom_op("gradproof_verdicts::sine", mutates_args=())
def registered_sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


def through_numpy(x):
    return torch.tensor(x.numpy()).sin()


@pytest.mark.parametrize("grad", [True, False])
def test_a_backward_that_always_raises_is_no_pass(grad):
    report = check(sine(lambda x, g: True), draw(5, grad=grad))
    assert report.verdict == "inconclusive" and "backward raises" in report.summary, report
    assert "RuntimeError: out of order" in report.summary
    assert passes(check(sine(lambda x, g: False), draw(5, grad=grad))).summary.startswith("Values and gradients")


def test_a_backward_that_raises_on_some_cases_passes_only_if_that_is_declared():
    def strided(x, g):
        return not g.is_contiguous()

    x = draw(5, grad=True)
    report = check(sine(strided), x)
    assert report.verdict == "inconclusive" and "a slice with a step of 2" in report.summary, report
    assert "Unsupported gradients" in " ".join(passes(check(sine(strided, NotImplementedError), x)).notes)
    known = {"packed gradients only": {"layout": ["strided", "expanded"], "phase": "backward"}}
    assert "Known to fail" in " ".join(passes(check(sine(strided), x, known_failures=known)).notes)


@pytest.mark.parametrize("kernel", [forward_only(torch.sin), registered_sine, through_numpy])
def test_a_kernel_without_a_backward_passes_unless_a_sample_wants_one(kernel):
    assert passes(check(kernel, draw())).summary.startswith("Values agree")
    report = check(kernel, draw(grad=True))
    assert report.verdict == "inconclusive" and "No gradient" in report.summary, report


def test_gradients_of_one_sample_do_not_vouch_for_another():
    kernel = sine(lambda x, g: x.sum() < 0, NotImplementedError)
    x = torch.tensor(1.0, requires_grad=True)
    passes(check(kernel, x))
    report = check(kernel, x, torch.tensor(-1.0, requires_grad=True))
    assert report.verdict == "inconclusive" and "samples[1]" in report.summary, report


def test_the_catalogue_asks_for_no_backward_but_accepts_no_broken_one():
    def verdict(wrap):
        def kernel(x):
            assert x.shape == (5, 24)
            return wrap(torch.nn.functional.gelu)(x)

        spec = gp.OpSpec("gelu", options={"ndim": [2], "magnitude": [1]}, special_values=[])
        return gp.check_op(spec, kernel, dtypes=["float32"], devices=["cpu"]).verdict

    assert verdict(forward_only) == "pass"
    assert verdict(lambda gelu: custom(gelu, lambda x, g: g.no_such_method())) == "inconclusive"


def test_a_fault_on_the_way_to_a_small_jacobian_is_reported():
    def check_with(wrong_size):
        return check(lambda x: x.sin() + (len(x) == wrong_size), draw(300, grad=True), exhaustive=True)

    assert only_finding(check_with(150), "wrong-value").evidence["shapes"] == {"args[0]": [150]}
    assert "Every entry of the Jacobian" in " ".join(passes(check_with(None)).notes)


def test_state_that_shows_only_while_shrinking_is_reported():
    def kinds(stateful):
        calls = []

        def kernel(x):  # only the bisection from 129 to 255 comes to 192
            calls.extend([1] * (len(x) == 192))
            return x.sin() + (len(x) >= 200 or (stateful and len(x) == 192 and len(calls) > 1))

        return [finding.kind for finding in check(kernel, draw(5)).findings]

    assert kinds(True) == ["not-repeatable", "wrong-value"]
    assert kinds(False) == ["wrong-value"]


@pytest.mark.parametrize("backward", [False, True])
def test_a_second_call_that_is_wrong_by_itself_counts_as_failed(backward):
    x = draw(5, grad=backward)

    def second_calls(buggy):
        def off(t):  # the second call has the sample's values in another order
            return buggy and len(t) == 5 and bool(t[0] == x[2])

        kernel = custom(lambda t: t.sin() + (off(t) and not backward), lambda t, g: g * t.cos() + off(t))
        report = check(kernel, x)
        (cell,) = (cell for cell in report.grid if cell["varied"] == "second call")
        return cell["passed"], cell["failed"], [finding.kind for finding in report.findings]

    assert second_calls(True) == (0, 2, ["wrong-gradient" if backward else "wrong-value"])
    assert second_calls(False) == (2, 0, [])


def test_a_fault_that_is_gone_on_the_next_call_is_still_reported():
    def kernel(wrong_calls):
        x, calls = draw(5), []

        def sin(t):
            calls.extend([1] * (len(t) == 5 and bool(t[0] == x[2])))
            return t.sin() + (len(t) == 5 and bool(t[0] == x[2]) and len(calls) <= wrong_calls)

        return sin

    only_finding(check(kernel(4), draw(5)), "not-repeatable")
    passes(check(kernel(0), draw(5)))


@pytest.mark.parametrize("seed", [1, pytest.param(0, marks=pytest.mark.heavy)])
def test_many_samples_share_out_all_the_sizes(seed):
    def sizes(count):
        seen = set()
        samples = [draw(5, seed=number) for number in range(count)]

        def kernel(x):
            seen.add(len(x))
            assert len(x) == 5  # a refusal keeps the test quick
            return -x

        passes(gp.check_op(torch.neg, kernel, samples=samples, dtypes=["float32"], seed=seed))
        return seen

    assert sizes(4) == sizes(1)


def test_a_fault_in_one_wide_block_is_found():
    def kernel(buggy):
        return lambda x: x.sin() + (buggy and 1 << (len(x) - 1).bit_length() == 2048 and len(x) > 1500)

    only_finding(check(kernel(True), draw(5)), "wrong-value")
    passes(check(kernel(False), draw(5)))


def test_samples_may_be_an_iterator():
    passes(gp.check_op(torch.sin, torch.sin, samples=iter([draw()]), dtypes=["float32"]))
    only_finding(gp.check_op(torch.sin, torch.cos, samples=iter([draw()]), dtypes=["float32"]), "wrong-value")
