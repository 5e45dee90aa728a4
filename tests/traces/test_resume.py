"""A run that is resumed from a checkpoint, with all of its state or without some."""

import copy

import pytest
import torch
from torch import nn

import gradproof as gp
from tests.cases.tools import only_finding, passes

DATA = torch.randn(8, 16, 8, generator=torch.Generator().manual_seed(0))


class Training:
    def __init__(self, seed=0, lr=1e-2):
        torch.manual_seed(seed)
        layers = [nn.Linear(8, 160), nn.BatchNorm1d(160), nn.Dropout(0.2), nn.Tanh(), nn.Linear(160, 4)]
        self.model, self.position = nn.Sequential(*layers), 0
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=lr)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)

    def train(self, steps):
        for _ in range(steps):
            self.model(DATA[self.position]).square().mean().backward()
            self.optimizer.step(), self.optimizer.zero_grad(), self.scheduler.step()
            self.position += 1

    def recorded(self, path, length, **options):
        with gp.record(self.model, path, optimizer=self.optimizer, **options):
            self.train(length)
        return path


def resumed(path, lost=(), seed=0, lr=1e-2, **options):
    """Steps 3 to 5 of a new process."""
    before = Training(seed, lr)
    before.train(3)
    generator, run = torch.get_rng_state(), Training(seed + 1, lr)
    weights = before.model.state_dict()
    for name, dtype in (("bfloat16", torch.bfloat16), ("float16", torch.float16)):
        if name in lost:
            weights = {key: value.to(dtype) for key, value in weights.items()}
    run.model.load_state_dict({k: v for k, v in weights.items() if not ("buffers" in lost and "running" in k)}, False)
    state = copy.deepcopy(before.optimizer.state_dict())
    run.optimizer.load_state_dict(state | {"state": {}} if "optimizer" in lost else state)
    if "scheduler" not in lost:
        run.scheduler.load_state_dict(before.scheduler.state_dict())
    if "generator" not in lost:
        torch.set_rng_state(generator)
    run.position = 0 if "position" in lost else before.position
    return run.recorded(path, 3, **options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return Training().recorded(tmp_path_factory.mktemp("original") / "run", 6)


@pytest.mark.parametrize("options", [{}, {"detail": "sketch"}, {"first_step": 3}])
def test_a_whole_checkpoint_passes_either_way_round(original, options, tmp_path):
    other = resumed(tmp_path, **options)
    for report in (gp.diff(original, other), gp.diff(other, original)):
        assert "same bits in steps 3 to 5" in passes(report).summary


LOSSES = {
    "bfloat16": ("different-weights", "rounded to bfloat16"),
    "position": ("different-batch", "position in the data"),
    "generator": ("different-draws", "random generator"),
    "optimizer": ("different-update", "optimizer has no state"),
    "scheduler": ("different-update", "scheduler"),
    "float16": ("different-weights", "rounded to float16"),
    "buffers": ("different-weights", "running_"),
}


@pytest.mark.parametrize("lost", LOSSES)
def test_one_loss_is_one_finding(original, lost, tmp_path):
    kind, words = LOSSES[lost]
    assert words in only_finding(gp.diff(original, resumed(tmp_path, [lost])), kind).message


@pytest.mark.parametrize("options", [{}, {"detail": "sketch"}, {"first_step": 3}])
def test_one_report_lists_every_loss(original, options, tmp_path):
    lost = list(LOSSES)[:5]
    report = gp.diff(original, resumed(tmp_path, lost, **options))
    assert [(f.kind, f.step) for f in report.findings] == [
        (LOSSES[each][0], 3 + (each == "scheduler")) for each in lost
    ]
    assert all(LOSSES[each][1] in finding.message for each, finding in zip(lost, report.findings, strict=True))


@pytest.mark.parametrize("seed", [1, 2])
def test_rounding_that_is_larger_than_an_update(seed, tmp_path):
    reference = Training(seed, lr=1e-5).recorded(tmp_path / "a", 6, detail="sketch")
    report = gp.diff(reference, resumed(tmp_path / "b", ["bfloat16"], seed, lr=1e-5, detail="sketch"))
    assert only_finding(report, "different-weights").step == 3


@pytest.mark.parametrize(("steps", "verdict"), [([0, 1, 2], "inconclusive"), ([0, 5], "pass"), ([4, 5], "pass")])
def test_the_original_lacks_the_step_of_the_checkpoint(steps, verdict, tmp_path):
    report = gp.diff(Training().recorded(tmp_path / "a", 6, steps=steps), resumed(tmp_path / "b"))
    assert report.verdict == verdict and "at step 3" in " ".join(report.notes), str(report)


def test_another_seed_is_no_resume(original, tmp_path):
    report = gp.diff(original, Training(seed=5).recorded(tmp_path, 2))
    assert only_finding(report, "different-weights").step == 0 and "resumes" not in str(report)


def test_a_warm_up_leaves_two_steps_with_the_same_weights(tmp_path):
    def warming_up():
        run = Training()
        run.scheduler = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda step: step / 4)
        return run

    reference, resuming = warming_up().recorded(tmp_path / "a", 3), warming_up()
    resuming.train(1)
    assert "steps 1, 2" in passes(gp.diff(reference, resuming.recorded(tmp_path / "b", 2))).summary
    skipping = warming_up()
    skipping.position = 1
    assert only_finding(gp.diff(reference, skipping.recorded(tmp_path / "c", 2)), "different-batch").step == 0


@pytest.mark.parametrize(("factor", "is_lost"), [(1.04, False), (1.06, True)])
def test_a_state_of_another_size(original, factor, is_lost, tmp_path):
    """With another batch the search cannot tell, so only the size of the state does."""
    run = Training()
    run.train(3)
    run.position = 0
    for state in run.optimizer.state.values():
        state["exp_avg"] *= factor
    assert ("another state" in str(gp.diff(original, run.recorded(tmp_path, 1)).findings[-1].message)) == is_lost


@pytest.mark.parametrize(("share", "lines_up"), [(0.2, True), (0.3, False)])
def test_weights_that_lie_between_two_steps(original, share, lines_up, tmp_path):
    run, trace = Training(), gp.open_trace(original)
    for name, weight in run.model.named_parameters():
        weight.data = trace.parameter(3, name) + share * trace.update(3, name)
    assert ("resumes" in " ".join(gp.diff(original, run.recorded(tmp_path, 1)).notes)) == lines_up


def test_a_first_step_that_is_too_high_is_corrected(original, tmp_path):
    report = passes(gp.diff(original, resumed(tmp_path, first_step=4)))
    assert "The candidate resumes the reference's run at step 3" in " ".join(report.notes)
