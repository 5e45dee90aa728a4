"""The plugin, in pytest runs of its own."""

import pytest
import torch
from torch import nn

from gradproof._traces import snapshot
from tests.cases.tools import ROOT

PRELUDE = """
import torch, gradproof as gp

class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, g: g * 2)

def x(size=3):
    return torch.ones(size, requires_grad=True)
"""


def run(pytester, body, *flags):
    pytester.makepyfile(PRELUDE + body)
    return pytester.runpytest_subprocess(*flags)


def test_a_failed_assert_shows_the_whole_report(pytester):
    body = """
def test_direct():
    assert gp.check_gradients(Doubled.apply, x())

def test_attribute():
    assert gp.check_gradients(Doubled.apply, x()).ok

def test_variable():
    report = gp.check_gradients(Doubled.apply, x())
    assert report.verdict == "pass"

def test_unrelated():
    report = gp.check_gradients(Doubled.apply, x())
    assert 1 == 2

def test_healthy():
    assert gp.check_gradients(torch.sin, x())
"""
    result = run(pytester, body)
    result.assert_outcomes(failed=4, passed=1)
    sections = result.stdout.str().partition("short test summary")[0].split(" test_")
    shown = {s.split()[0] for s in sections if "2.00 times too large" in s and "node       DoubledBackward" in s}
    assert {name.partition("(")[0] for name in shown} == {"direct", "attribute", "variable"}


@pytest.mark.heavy
def test_flags_apply_to_every_check(pytester):
    body = """
def test_seed():
    first, second = (gp.check(Doubled.apply, x(), seed=seed).to_dict() for seed in (1, 2))
    assert first == second

def test_exhaustive():
    assert "3 x 3 entries" in gp.check_gradients(torch.sin, x()).notes[0]
    assert "Not checked exhaustively" in gp.check_gradients(torch.sin, x(100_000)).notes[0]
"""
    run(pytester, body).assert_outcomes(failed=2)
    run(pytester, body, "--gradproof-seed", "7", "--gradproof-exhaustive").assert_outcomes(passed=2)


def test_a_run_that_does_not_use_it_is_left_alone(pytester):
    pytester.makepyfile("""
import sys

def test_nothing_heavy_is_imported():
    assert "gradproof.pytest_plugin" in sys.modules and not {"torch", "numpy", "rich"} & set(sys.modules)

def test_fails():
    assert 1 == 2
""")
    pytester.runpytest_subprocess("-W", "error::pytest.PytestWarning").assert_outcomes(passed=1, failed=1)


def test_bad_seed(pytester):
    assert pytester.runpytest_subprocess("--gradproof-seed", "x").ret == pytest.ExitCode.USAGE_ERROR


@pytest.mark.heavy
def test_snapshot(pytester, monkeypatch):
    pytester.makepyfile("""
import os, pytest, torch

@pytest.mark.parametrize("name", ["../a", "../A"])
def test_model(gradproof_snapshot, name):
    torch.manual_seed(len(name) + ord(name[-1]))
    norm = torch.nn.LayerNorm(64, float(os.environ["EPS"]))
    norm.label = os.environ.get("LABEL", "old")
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout(), norm)
    gradproof_snapshot(model, torch.randn(64, 64))
    gradproof_snapshot(model.eval(), torch.randn(8, 64), loss=lambda output: output[:, 0].sum())
    assert model[0].weight.grad is None
""")
    monkeypatch.setenv("EPS", "1e-5")
    missing = pytester.runpytest_subprocess()
    missing.assert_outcomes(failed=2)
    assert "Run pytest with --gradproof-update" in missing.stdout.str()
    pytester.runpytest_subprocess("--gradproof-update").assert_outcomes(passed=2)
    assert len(list(pytester.path.glob("gradproof_snapshots/test_snapshot/*/trace.json"))) == 4
    monkeypatch.setenv("LABEL", "new")
    harmless = pytester.runpytest_subprocess()
    harmless.assert_outcomes(passed=2)
    assert harmless.stdout.str().count("2 has label='new'") == 2
    monkeypatch.setenv("EPS", "1e-3")
    changed = pytester.runpytest_subprocess()
    changed.assert_outcomes(failed=2)
    assert "eps=0.001" in changed.stdout.str()
    pytester.runpytest_subprocess("--gradproof-update").assert_outcomes(passed=2)
    updated = pytester.runpytest_subprocess()
    updated.assert_outcomes(passed=2)
    assert "settings differ" not in updated.stdout.str()


def test_the_snapshot_in_the_docs(pytester):
    page = (ROOT / "docs" / "pytest.md").read_text()
    pytester.makepyfile("import torch\n" + page.partition("```py\n")[2].partition("```")[0])
    pytester.runpytest_subprocess("--gradproof-update").assert_outcomes(passed=1)


class Scale(nn.Module):
    def __init__(self, scale, operator):
        super().__init__()
        self.scale, self.operator = scale, operator

    def forward(self, x):
        return self.operator(x, self.scale)


def against_snapshot(path, old, new):
    for layer in (old, new):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), layer, nn.Dropout())
        result = snapshot.check(path, model, torch.randn(8, 16), None, None, update=layer is old)
    return result


@pytest.mark.parametrize("eps", [1e-6, 1e-12])
def test_a_setting_with_a_tiny_effect_fails_the_snapshot(tmp_path, eps):
    report, _ = against_snapshot(tmp_path, nn.LayerNorm(16), nn.LayerNorm(16, eps))
    (finding,) = report.findings
    assert finding.site == "1" and f"eps={eps} and the reference eps=1e-05" in finding.message


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (nn.LayerNorm(16), nn.LayerNorm(16), None),
        (nn.ReLU(), nn.ReLU(inplace=True), "1 has inplace=True and the reference inplace=False"),
        (nn.Dropout(0.1).eval(), nn.Dropout(0.2).eval(), "1 has p=0.2 and the reference p=0.1"),
        (Scale(0.2, torch.mul), Scale(5.0, torch.div), "1 has scale=5.0 and the reference scale=0.2"),
    ],
)
def test_a_setting_without_an_effect_is_only_told(tmp_path, old, new, words):
    report, changed = against_snapshot(tmp_path, old, new)
    assert (report.verdict, changed) == ("pass", words)
