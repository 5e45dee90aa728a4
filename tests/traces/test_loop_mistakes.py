"""Loops that leave out a stage, die, or call the model in another way, and weights that are shared."""

from contextlib import suppress

import pytest
import torch
from torch import nn

import gradproof as gp
from tests.cases.tools import only_finding, passes
from tests.cases.training import reordered


def mlp(activation=nn.Tanh):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), activation(), nn.Linear(16, 2))


def loop(path, *mistakes, model=None, length=2, **options):
    model = model or mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with suppress(MemoryError), gp.record(model, path, optimizer=optimizer, **options):
        for step in range(length):
            x = torch.randn(8, 8, generator=torch.Generator().manual_seed(step))
            if "no call" not in mistakes:
                loss = (model.forward(x) if "forward" in mistakes else model(x)).square().mean()
                if "no backward" not in mistakes:
                    (loss.detach().requires_grad_() if "detached" in mistakes else loss).backward()
            if "dies" in mistakes and step == 1:
                raise MemoryError
            if "no step" not in mistakes:
                optimizer.step()
            optimizer.zero_grad()
    return path


@pytest.mark.parametrize("options", [{}, {"length": 1, "detail": "sketch"}])
@pytest.mark.parametrize(
    ("mistakes", "phase", "words"),
    [
        (["no backward"], "backward", "runs no backward"),
        (["no backward", "no step"], "backward", "runs no backward"),
        (["detached"], "backward", "does not reach the model"),
        (["no step"], "update", "Call optimizer.step()"),
    ],
)
def test_a_stage_that_is_left_out(mistakes, phase, words, options, tmp_path):
    right, wrong = loop(tmp_path / "a", **options), loop(tmp_path / "b", *mistakes, **options)
    for report, role in ((gp.diff(right, wrong), "candidate"), (gp.diff(wrong, right), "reference")):
        (finding,) = report.findings
        assert (finding.step, finding.phase) == (0, phase), str(report)
        assert words in finding.message and finding.message.startswith(f"The {role}")


def test_a_forward_may_be_held_to_a_run_with_a_backward(tmp_path):
    a, b = loop(tmp_path / "a", "no step", length=1), loop(tmp_path / "b", "no step", "no backward", length=1)
    assert "(forward only)" in passes(gp.diff(a, b)).summary


def test_a_model_that_runs_on_one_side_only(tmp_path):
    report = gp.diff(loop(tmp_path / "a"), loop(tmp_path / "b", "no call"))
    assert report.verdict == "inconclusive" and "candidate's model was never called in step 0" in report.summary


def test_the_update_of_a_step_that_died_is_not_claimed(tmp_path):
    summary = passes(gp.diff(loop(tmp_path / "a"), loop(tmp_path / "b", "dies"))).summary
    assert "same bits in step 0 (forward, backward and update) and step 1 (forward and backward)" in summary


def test_a_script_that_calls_forward_itself(tmp_path):
    a, b = loop(tmp_path / "a"), loop(tmp_path / "b", "forward", model=reordered(mlp()))
    c = loop(tmp_path / "c", "forward", model=mlp(nn.Softsign))
    for order in (1, -1):
        assert "model.forward(x)" in " ".join(passes(gp.diff(*[a, b][::order])).notes)
        assert only_finding(gp.diff(*[a, c][::order]), "different-code").site == "2"


class Labels(nn.Module):
    def __init__(self, names):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.names = nn.Linear(4, 3), names

    def forward(self, x):
        return [self.names[i] for i in self.layer(x).argmax(1)]


def test_results_that_are_text(tmp_path):
    for names in ("abc", "bac"):
        model = Labels(names)
        with gp.record(model, tmp_path / names):
            model(torch.randn(16, 4))
    for reference in (tmp_path / "abc", Labels("abc")):
        passes(gp.diff(reference, tmp_path / "abc"))
        assert only_finding(gp.diff(reference, tmp_path / "bac"), "different-code").site == ""


def shared(how, seed=0):
    torch.manual_seed(seed)
    first = nn.Linear(8, 8)
    model = nn.Sequential(first, nn.LayerNorm(8), nn.ReLU(), first if how == "reused" else nn.Linear(8, 8))
    if how == "tied":
        model[3].weight = first.weight
    return model


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("how", ["tied", "reused"])
def test_a_live_reference_checks_a_shared_gradient(how, seed, tmp_path):
    report = passes(gp.diff(shared(how, seed), loop(tmp_path / "a", model=reordered(shared(how, seed)), length=1)))
    rows = {(row["name"], row["phase"]): row["status"] for row in report.coverage}
    assert rows["0.weight", "backward"] == "verified"
    hooked = shared(how, seed)
    hooked[0].weight.register_hook(lambda gradient: 1.01 * gradient)
    finding = only_finding(gp.diff(shared(how, seed), loop(tmp_path / "b", model=hooked)), "different-gradient")
    assert (finding.step, list(finding.names)) == (0, ["0.weight"])


@pytest.mark.parametrize("steps", [None, [1]])
def test_a_live_reference_names_a_lost_tie(steps, tmp_path):
    model = shared("tied")
    model[3].weight = nn.Parameter(model[0].weight.detach().clone())
    finding = only_finding(gp.diff(shared("tied"), loop(tmp_path, model=model, steps=steps)), "different-gradient")
    assert "The reference ties 0.weight and 3.weight" in finding.message
