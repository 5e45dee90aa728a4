"""A keyword that a check does not take gets a hint."""

import inspect

import pytest
import torch
from captum.attr import IntegratedGradients, LayerIntegratedGradients

import gradproof as gp

CHECKS = [
    gp.check,
    gp.check_gradients,
    gp.check_invariants,
    gp.check_op,
    gp.check_ties,
    gp.compare,
    gp.OpSpec,
    gp.watch,
]
ORIGINALS = [
    (gp.check_gradients, torch.autograd.gradcheck),
    (gp.check_gradients, torch.autograd.gradgradcheck),
    (gp.explain, IntegratedGradients),
    (gp.explain, IntegratedGradients.attribute),
    (gp.explain, LayerIntegratedGradients),
    (gp.explain, LayerIntegratedGradients.attribute),
]


def refusal(check, *keywords):
    with pytest.raises(TypeError) as caught:
        check(**dict.fromkeys(keywords))
    assert isinstance(caught.value, gp.GradproofError)
    return str(caught.value)


@pytest.mark.parametrize(("check", "original"), ORIGINALS, ids=lambda each: each.__qualname__)
def test_each_keyword_of_the_original_is_taken_or_has_its_own_hint(check, original):
    for keyword in inspect.signature(original).parameters.keys() - {"self", *inspect.signature(check).parameters}:
        message = refusal(check, keyword)
        assert f"takes no {keyword}=." in message and "for your model" not in message and "call gp." not in message


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_a_tolerance_is_not_needed(check):
    assert refusal(check, "atol", "rtol").startswith(f"gp.{check.__name__} takes no atol= or rtol=. Leave it out")


@pytest.mark.parametrize(
    ("check", "keyword", "words"),
    [
        (gp.check_gradients, "fast_mode", "exhaustive=True"),
        (gp.check, "check_forward_ad", "call gp.check_gradients. There, pass forward_mode=True."),
        (gp.check, "baselines", "call gp.explain"),
        (gp.explain, "atol", "Pass tolerance="),
        (gp.diff, "atol", "exact=True"),
        (gp.check_op, "inputs", "samples="),
        (gp.compare, "alow", "The closest: allow."),
        (gp.check, "attention_mask", "kwargs={'attention_mask': ...}"),
        (gp.diff, "colour", "It takes reference, candidate, names,"),
    ],
)
def test_the_hint_suits_the_check(check, keyword, words):
    assert words in refusal(check, keyword)


def test_all_are_told_at_once():
    assert len(refusal(gp.check_gradients, "eps", "atol", "rtol", "fast_mode").splitlines()) == 3


def test_the_models_own_keywords_are_left_alone():
    x = torch.ones(3, requires_grad=True)
    assert gp.check_gradients(lambda x, eps: (x + eps).sqrt(), x, kwargs={"eps": 1e-6})
