"""The loops of `training_cases`, by the rules at its top."""

import functools

import pytest

from gradproof._watch import samples
from tests.cases import training_cases
from tests.cases.sweeps import one_in
from tests.cases.tools import text_at
from tests.cases.watching import final_bits, is_quiet, kinds, watched

KINDS = {
    "zero_grad_missing": ("uncleared-gradient", "optimizer.step()"),
    "zero_grad_inside_accumulation": ("lost-gradient", "optimizer.zero_grad()"),
    "head_replaced_after_optimizer": ("never-stepped", "torch.optim.Adam("),
    "layers_in_plain_list": ("never-stepped", "torch.optim.Adam("),
    "unfrozen_outside_optimizer": ("never-stepped", "torch.optim.Adam("),
    "clip_before_unscale": ("misplaced-clip", "clip_grad_norm_"),
    "clip_before_backward": ("misplaced-clip", "clip_grad_norm_"),
    "scaler_skips_every_step": ("skipped-step", ".sqrt()"),
    "warmup_never_stepped": ("zero-rate", "torch.optim.AdamW("),
    "left_in_eval_mode": ("wrong-mode", "model(x)"),
    "dropout_active_in_eval": ("random-in-eval", "def forward"),
    "bf16_swallows_updates": ("lost-update", "optimizer.step()"),
    "lora_reentrant_checkpoint": ("cut-gradient", "self.down(x)"),
    "softmax_before_cross_entropy": ("double-activation", "criterion(model(x), y)"),
    "loss_broadcasts": ("broadcast-loss", "predicted - x"),
    "labels_shifted_twice": ("shifted-labels", "F.cross_entropy("),
    "all_labels_ignored": ("no-labels", "loss.backward()"),
    "padding_in_loss": ("padding-in-loss", "F.cross_entropy("),
    "reseeded_by_validation": ("repeated-draws", "torch.manual_seed(11)"),
    "same_batch_every_step": ("repeated-batches", "model(x)"),
    "sampler_epoch_not_set": ("repeated-batches", "model(x)"),
    "optimizer_state_lost_on_resume": ("lost-optimizer-state", "torch.optim.Adam("),
    "graph_kept_across_steps": ("stale-weights", "retain_graph=True"),
    "attention_across_batch": ("mixes-rows", "model(ids)"),
}


@pytest.mark.parametrize("name", training_cases.BUGS)
def test_a_bug_is_told_once_with_its_place_and_its_twin_is_quiet(name):
    case, (kind, line) = training_cases.BUGS[name], KINDS[name]
    report = watched(case["make"], True)
    (told,) = report.findings if case["certain"] else report.warnings
    assert kinds(report.findings + report.warnings) == [kind]
    assert line in text_at(told.source)
    assert told.step in range(20)
    named = [told.site, *told.names]
    assert all(any(f"{each}.".startswith(f"{path}.") for each in named) for path in case["names"])
    assert is_quiet(watched(case["make"], False))


@pytest.mark.parametrize("name", ["same_batch_every_step", "sampler_epoch_not_set", "optimizer_state_lost_on_resume"])
def test_with_the_digests_of_an_accelerator(name, monkeypatch):
    monkeypatch.setattr(samples, "is_on_cpu", lambda tensor: False)
    test_a_bug_is_told_once_with_its_place_and_its_twin_is_quiet(name)


@pytest.mark.parametrize("name", training_cases.HEALTHY)
def test_a_loop_that_only_looks_suspicious_is_quiet(name):
    assert is_quiet(watched(training_cases.HEALTHY[name]))


LOOPS = {name: functools.partial(case["make"], True) for name, case in training_cases.BUGS.items()}
LOOPS |= training_cases.HEALTHY


@pytest.mark.parametrize("name", one_in(6, LOOPS))
def test_the_run_keeps_its_bits(name):
    assert final_bits(LOOPS[name], watch=True) == final_bits(LOOPS[name], watch=False)
