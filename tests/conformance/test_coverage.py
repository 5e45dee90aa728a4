"""A sweep accounts for each output, written argument and gradient, and claims no more than that."""

import math

import numpy as np
import pytest
import torch

import gradproof as gp
from tests.cases.awkward_cases import custom
from tests.cases.kernel_cases import draw
from tests.cases.tools import only_finding, passes


def check(reference, kernel, *args, **more):
    """On the sample's own shapes, which keeps the sweep short."""
    shapes = [tensor.shape for tensor in args]

    def same_shapes(*given):
        assert [tensor.shape for tensor in given] == shapes
        return reference(*given)

    return gp.check_op(same_shapes, kernel, samples=[args], **{"dtypes": ["float32"]} | more)


def statuses(report):
    return {(row["name"], row["phase"]): row["status"] for row in report.coverage}


def test_outputs_written_arguments_and_gradients():
    def function(x, scale, ids, total):
        total += x.detach().sum()
        return x[ids] * scale.detach(), x.argmax()

    args = draw(5, grad=True), draw(grad=True), torch.tensor([1, 3]), draw()
    report = passes(check(function, function, *args))
    assert statuses(report) == {
        ("output[0]", "forward"): "verified",
        ("output[1]", "forward"): "verified",
        ("args[3]", "forward"): "verified",
        ("args[0]", "backward"): "verified",
        ("args[1]", "backward"): "not applicable",
        ("args[3]", "backward"): "not applicable",
    }
    assert report.summary.startswith("Values and gradients")
    assert report.resolution == max(row["resolution"] or 0 for row in report.coverage) < 1e-3


def test_a_failure_marks_its_own_item():
    report = check(torch.sin, custom(torch.sin, lambda x, g: g), draw(5, grad=True))
    assert statuses(report) == {("output", "forward"): "verified", ("args[0]", "backward"): "failed"}


@pytest.mark.parametrize(
    "result",
    [
        lambda x: x.sum().item(),
        lambda x: complex(x.sum().item(), 1),
        lambda x: (x.detach().numpy() * 2, np.array(["a"])),
        lambda x: x.argsort(),
        lambda x: x > 0,
        lambda x: bool(x.sum() > 0),
        lambda x: (2 * x).to_sparse(),
    ],
    ids=["number", "complex", "array", "integers", "booleans", "bool", "sparse"],
)
@pytest.mark.parametrize("grad", [False, True])
def test_outputs_of_other_sorts(result, grad):
    x = draw(5, grad=grad)
    report = passes(check(result, result, x))
    has_backward = grad and getattr(result(x), "requires_grad", False)
    assert ("gradients" in report.summary) == has_backward
    assert statuses(report)["args[0]", "backward"] == ("verified" if has_backward else "not applicable")
    only_finding(check(result, lambda x: result(-x), x), "wrong-value")


def test_one_output_does_not_vouch_for_another():
    def function(x):
        return x.sin(), x * math.nan

    report = check(function, function, draw(5))
    assert report.verdict == "inconclusive" and "Not checked: output[1]" in report.summary, report


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_what_is_empty_or_cancels_does_not_apply(dtype):
    def function(x, shift):
        return (x + shift).softmax(0), x.new_empty(0)

    report = passes(check(function, function, draw(5, grad=True), draw(grad=True), dtypes=[dtype]))
    assert statuses(report)["output[1]", "forward"] == "not applicable"


@pytest.mark.parametrize("function", [torch.sin, torch.sum, torch.prod])
def test_empty_inputs_verify_nothing(function):
    report = gp.check_op(function, function, samples=[torch.empty(0, requires_grad=True)], dtypes=["float32"])
    assert report.verdict == "inconclusive" and "empty" in report.summary, report


def test_an_empty_batch_verifies_nothing_but_an_empty_cache_is_harmless():
    def loss(x, weight):
        return (x @ weight).sum()

    assert check(loss, loss, torch.empty(0, 3), draw(3, grad=True)).verdict == "inconclusive"
    passes(check(lambda *parts: torch.cat(parts), lambda *parts: torch.cat(parts), torch.empty(0), draw(3)))


def test_no_gradient_is_claimed_beside_a_nan():
    x = torch.tensor([-1.0, 2.0, 3.0], requires_grad=True)
    report = check(torch.log, torch.log, x)
    assert report.verdict == "inconclusive" and "Not checked: the gradient of args[0]" in report.summary, report


def test_a_refused_backward_is_not_checked():
    report = check(torch.sin, lambda x: torch.tensor(x.numpy()).sin(), draw(5, grad=True))
    assert statuses(report) == {("output", "forward"): "verified", ("args[0]", "backward"): "not checked"}


def test_finite_differences_verify_a_backward_that_the_reference_lacks():
    report = passes(check(gp.from_numpy(np.sin), torch.sin, draw(5, grad=True)))
    assert statuses(report)["args[0]", "backward"] == "verified" and report.summary.startswith("Values agree")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("convert", "words"),
    [
        (lambda x: torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged), "jagged"),
        (lambda x: torch.nested.nested_tensor([x[:2], x[2:]]), "nested"),
        (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), "quantized"),
    ],
)
def test_unsupported_tensors_are_refused(convert, words):
    x = draw(5, 2)
    for reference, sample in [(torch.relu, convert(x)), (convert, x)]:
        with pytest.raises(gp.GradproofError, match=words):
            gp.check_op(reference, reference, samples=[sample], dtypes=["float32"])
