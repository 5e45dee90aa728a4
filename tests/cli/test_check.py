"""`gradproof check` and `gradproof demo`."""

import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from gradproof import _demo
from gradproof._cli import app, overview
from tests.cases.tools import ROOT

EXAMPLE = ROOT / "examples" / "fused_activation.py"

MODELS = """
import os, torch

def chatty():
    print("building")
    return torch.nn.Linear(3, 2), (torch.ones(3),), {}

def unsteady():
    return (lambda x: x * int.from_bytes(os.urandom(3))), torch.ones(3, requires_grad=True)

def strict():
    class Strict(torch.nn.Linear):
        def forward(self, x, ids):
            assert self.training and x.dtype == self.weight.dtype == torch.bfloat16 and ids.dtype == torch.long
            return super().forward(x)
    return Strict(3, 2).eval(), (torch.ones(3),), {"ids": torch.arange(3)}

def bare():
    return torch.nn.Linear(3, 2)

def raises():
    raise KeyError("\\x1b[31mred")

instance = torch.nn.Linear(3, 2)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_models.py").write_text(MODELS)
    (tmp_path / "unfinished.py").write_text("def build(:\n")
    yield lambda *words: CliRunner().invoke(app, [str(word) for word in words])
    for name in ("my_models", "my_models_under_check"):
        sys.modules.pop(name, None)


def test_exit_codes(run):
    assert run("check", f"{EXAMPLE}:healthy").exit_code == 0
    failed = run("check", f"{EXAMPLE}:broken")
    assert failed.exit_code == 1
    assert "1.01 times too large" in failed.stdout and "fused_activation.py:18" in failed.stdout
    assert run("check", f"{EXAMPLE}:broken", "--allow", "1").exit_code == 0
    assert run("check", f"{EXAMPLE}:broken", "--include", "3").exit_code == 0
    assert run("check", "my_models.py:unsteady").exit_code == 3


def test_json_on_stdout_is_free_of_the_models_own_prints(run):
    result = run("check", "my_models:chatty", "--json", "-")
    assert json.loads(result.stdout)["verdict"] == "pass"
    assert "building" in result.stderr


def test_json_file(run, tmp_path):
    assert run("check", f"{EXAMPLE}:broken", "--json", "out.json").exit_code == 1
    assert json.loads((tmp_path / "out.json").read_text())["findings"][0]["site"] == "1"


def test_dtype_device_and_train(run):
    assert run("check", "my_models.py:strict", "--dtype", "bfloat16", "--train", "--device", "cpu").exit_code == 0
    assert run("check", "my_models.py:strict", "--dtype", "bfloat16").exit_code == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gpt2"], "names no model"),
        (["distilbert/distilgpt2"], "write hf:distilbert/distilgpt2"),
        (["missing.py:build"], "no Python file missing.py"),
        (["no.such.package:build"], "no module no.such.package"),
        (["my_models.py:chaty"], "closest: chatty"),
        (["my_models.py:bare"], "must return (model, args)"),
        (["my_models.py:instance"], "Name a function"),
        (["my_models.py:raises"], "my_models.py:22"),
        (["unfinished.py:build"], "SyntaxError"),
        (["hf:./nowhere"], "no folder"),
        (["hf:."], "Cannot load hf:."),
        (["my_models.py:chatty", "--device", "toaster"], "--device toaster"),
        (["my_models.py:chatty", "--dtype", "int8"], "bfloat16"),
        (["my_models.py:chatty", "--json", "no/folder.json"], "folder that exists"),
    ],
)
def test_bad_input(run, words, message):
    result = run("check", *words)
    assert result.exit_code == 2
    assert message in result.stderr
    assert "Traceback" not in result.output and "\x1b" not in result.output


@pytest.mark.heavy
def test_demo_finds_each_planted_bug(run):
    result = run("demo")
    assert result.exit_code == 0
    assert result.stdout.count("FAIL") == sum(scene.planted is not None for scene in _demo.SCENES)


def test_demo_fails_when_a_bug_is_missed(run, monkeypatch):
    monkeypatch.setattr(_demo, "SCENES", [_demo.DemoScene("A miss.", _demo.SCENES[0].run, _demo.SCENES[1].planted)])
    assert run("demo").exit_code == 1


def test_help_and_the_plugin_need_no_torch():
    code = "import sys, gradproof, gradproof._cli, gradproof.pytest_plugin; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert (
        "check" in subprocess.run([sys.executable, "-m", "gradproof", "--help"], capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_each_command_has_its_help(command):
    result = CliRunner().invoke(app, [command, "--help"])
    assert result.exit_code == 0 and "Usage:" in result.stdout, result.output


def test_help_lists_each_command_once_under_its_job():
    text = CliRunner().invoke(app, ["--help"], terminal_width=78).stdout
    listed = [name for summaries in overview.JOBS.values() for name in summaries]
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
    assert "\nDebug a training run:\n  watch  " in text and "Commands:" not in text
    assert all(summary in text for summaries in overview.JOBS.values() for summary in summaries.values())  # unwrapped
