"""Misuse gets an error that names the cause and the way out."""

import itertools
import os

import pytest
import torch
from torch import nn

import gradproof as gp
from gradproof._run import memory
from tests.cases.awkward_cases import custom
from tests.cases.tools import passes, randn


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gp.check_gradients(torch.sin, torch.ones(3)), "requires_grad_"),
        (lambda: gp.check_gradients(torch.argmax, randn(3)), "no floating-point tensor"),
        (lambda: gp.check_gradients(lambda x: torch.ones(3), randn(3)), "No output depends on args"),
        (lambda: gp.check_gradients(nn.Linear, randn(3)), "instance"),
        (lambda: gp.check_gradients("sin", randn(3)), "function or a module"),
        (lambda: gp.check_gradients(torch.sin, {"input": randn(3)}), "as kwargs"),
        (lambda: gp.check_gradients(torch.add, randn(3), randn(3)), "kwargs must be a dict"),
        (lambda: gp.check_gradients(torch.sin, randn(3), order=3), "1 or 2"),
        (lambda: gp.check_gradients(torch.sin, randn(3), seed=-1), "seed"),
        (lambda: gp.check_gradients(torch.sin, randn(3), allow=[nn.ReLU()]), "names of call sites"),
        (lambda: gp.check_gradients(torch.sin, randn(3), include=[]), "empty"),
        (lambda: gp.check_gradients(nn.LazyLinear(2), randn(3)), "lazy module"),
        (lambda: gp.check_gradients(nn.Linear(3, 2, device="meta"), randn(3)), "meta device"),
        (lambda: gp.check(nn.Linear(3, 2), randn(3), loss=lambda out: out), "one floating-point number"),
        (lambda: gp.check(nn.Linear(3, 2), randn(3), optimizer="adam"), "torch optimizer"),
    ],
)
def test_misuse(call, words):
    with pytest.raises(gp.GradproofError, match=words):
        call()


def test_a_function_that_raises_shows_the_users_own_frame():
    def project(x):
        return x @ torch.ones(7, 7)

    with pytest.raises(gp.GradproofError, match="RuntimeError") as caught:
        gp.check_gradients(project, randn(2, 3))
    assert "in project" in str(caught.value) and "x @ torch.ones(7, 7)" in str(caught.value)
    assert "user_code.py" not in str(caught.value)


def test_a_backward_that_raises():
    with pytest.raises(gp.GradproofError, match=r"(?s)The backward raised ZeroDivisionError.*1 / 0"):
        gp.check_gradients(custom(torch.clone, lambda x, g: 1 / 0), randn(3))


def test_a_function_that_does_not_repeat_is_inconclusive():
    counter = itertools.count(2)
    for fn in (lambda x: x * int.from_bytes(os.urandom(3)), lambda x: x[: next(counter)]):
        report = gp.check_gradients(fn, randn(30))
        assert report.verdict == "inconclusive" and "does not repeat" in report.summary


def test_sums_in_a_varying_order_are_fine():
    counter = itertools.count()
    passes(gp.check_gradients(lambda x: x.roll(next(counter), 0).cumsum(0)[-1], randn(500, 8)))


def test_a_shadow_that_would_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda device: 2**20)
    with pytest.raises(gp.GradproofError, match="include="):
        gp.check_gradients(torch.sin, randn(2000, 2000))
