"""A fault anywhere in a random, awkward model is found, or lies where the coverage does not claim to have looked."""

import copy

import pytest
import torch

import gradproof as gp
from gradproof._run import tree
from tests.cases.awkward_models import BACKWARD_FAULTS, FORWARD_FAULTS, build, with_fault
from tests.cases.sweeps import one_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MODELS, PER_TEST = 2_000, 20
COMPARED_ONE_IN = 4


def plain_results(model, args):
    """The outputs and gradients in plain torch and float64, after training has moved the zero weights."""
    model, args = copy.deepcopy(model).double(), [x.detach().double().requires_grad_(x.requires_grad) for x in args]
    torch.manual_seed(0)
    for weight in model.parameters():
        if not weight.any():
            weight.data.normal_(std=0.1)
    outputs = [each.to_dense() for _, each in tree.tensors((model(*args), args[1])) if each.is_floating_point()]
    sum((each * torch.randn_like(each)).sum() for each in outputs).backward()
    return outputs + [each.grad for each in (args[0], *model.parameters()) if each.grad is not None]


def has_effect(healthy, faulty, args):
    """A saturated softmax can shrink a fault to 1e-9, which no float32 model with values near 1 would feel."""
    pairs = zip(plain_results(healthy, args), plain_results(faulty, args), strict=True)
    return not all(torch.allclose(one, other, rtol=1e-9, atol=1e-8) for one, other in pairs)


def judge(report, path, healthy, faulty, args):
    """Returns whether the fault was found."""
    if report.verdict == "fail":
        assert report.findings[0].site.partition("#")[0] == path, f"{path}\n{report}"
        return True
    statuses = {row["status"] for row in report.coverage if row["name"].partition("#")[0] == path}
    if "not checked" in statuses:
        assert report.verdict == "inconclusive"
    else:
        assert not has_effect(healthy, faulty, args), f"{path}\n{report}"
    return False


def check_one(seed):
    healthy, args = build(seed)
    report = gp.check(healthy, args, seed=seed)
    assert report.ok, str(report)  # a few have a saturated attention, and rightly get a warning
    faulty, path = with_fault(healthy, seed, BACKWARD_FAULTS)
    return judge(gp.check(faulty, args, seed=seed), path, healthy, faulty, args)


def compare_one(seed):
    healthy, args = build(seed)
    report = gp.compare(healthy, copy.deepcopy(healthy), args, seed=seed)
    assert report.ok and not report.warnings, str(report)
    faulty, path = with_fault(healthy, seed, BACKWARD_FAULTS | FORWARD_FAULTS)
    judge(gp.compare(healthy, faulty, args, seed=seed), path, healthy, faulty, args)


@pytest.mark.parametrize("start", one_in(MODELS, range(0, MODELS, PER_TEST)))
def test_a_fault_is_found_or_lies_where_nothing_is_claimed(start):
    found = 0
    for seed in range(start, start + PER_TEST):
        try:
            found += check_one(seed)
            if seed % COMPARED_ONE_IN == 0:
                compare_one(seed)
        except BaseException as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert found >= PER_TEST / 4  # most faults have an effect, so a check that never tells would not get this far
