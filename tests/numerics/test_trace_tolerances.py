"""The thresholds by which a diff accounts for what it has compared, each from both sides."""

import math

import torch

from gradproof._numerics.tolerances import drift as rules

SINGLE, HALF = torch.finfo(torch.float32).eps, torch.finfo(torch.bfloat16).eps


def test_a_limit_that_is_blind_verifies_only_what_is_near():
    assert (rules.resolution(1e-6, 1e-4), rules.resolution(0.49, 3.0)) == (1e-4, 0.5)
    assert rules.resolution(0.51, 3.0) == math.inf


def test_a_gradient_is_noise_only_if_its_terms_cancel():
    assert rules.is_all_noise(1.0, SINGLE, 0.0, 1e5) and not rules.is_all_noise(1.0, SINGLE, 0.0, 1e4)
    assert not rules.is_all_noise(1.0, SINGLE, 0.9, 100)
    assert rules.is_all_noise(0.6, HALF, 0.01, 100) and not rules.is_all_noise(0.4, HALF, 0.01, 100)


def test_a_lone_flip_needs_drift():
    assert rules.may_be_flipped_indices(1 / 20, SINGLE, 20, drifted=True)
    assert not rules.may_be_flipped_indices(1 / 20, SINGLE, 20, drifted=False)


def test_a_kink_in_a_loss_changes_few_rows():
    assert rules.may_be_kinks_of_loss(0.19, SINGLE, 100) and not rules.may_be_kinks_of_loss(0.21, SINGLE, 100)


def test_the_first_fault_leads_unless_another_is_far_worse():
    assert rules.is_far_worse(0.11, 0.01) and not rules.is_far_worse(0.09, 0.01)
