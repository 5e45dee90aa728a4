"""How the commands build a model from a function, and what they say when it returns something else."""

import json
import sys

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from gradproof._cli import app
from tests.cases.training import record_once

MODELS = """
import random, numpy, torch
from torch import nn
X = torch.randn(2, 4) + random.random() + numpy.random.rand()
def bare():
    model = nn.Linear(4, 4)
    model.bias.data += random.random() + numpy.random.rand()
    return model
def whole(): return bare(), (X,)
def later(): return torch.rand(1).numel() and whole()
def plain(): return nn.Linear(4, 4)
def keywords(): return bare(), {"input": X}
"""


@pytest.fixture(autouse=True)
def drawing(tmp_path, monkeypatch):
    (tmp_path / "drawing.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("drawing", None)


def run(line):
    return CliRunner().invoke(app, line.split())


def kinds(line):
    return [finding["kind"] for finding in json.loads(run(f"{line} --json -").stdout)["findings"]]


def test_draws_at_import_do_not_part_two_models_and_draws_in_the_function_do():
    assert run("compare drawing.py:whole drawing.py:bare --seed 3").exit_code == 0
    assert kinds("compare drawing.py:whole drawing.py:later") == ["different-weights"]


def test_the_import_is_seeded():
    inputs = []
    for seed in (1, 1, 2):
        run(f"check drawing.py:bare --seed {seed}")
        inputs.append(sys.modules.pop("drawing").X)
    assert torch.equal(inputs[0], inputs[1]) and not torch.equal(inputs[0], inputs[2])


def test_diff_builds_what_a_seeded_script_built(tmp_path):
    for seed in (0, 7):
        torch.manual_seed(seed)
        record_once(nn.Linear(4, 4), (torch.randn(2, 4),), tmp_path / str(seed))
    assert run("diff drawing.py:plain 0").exit_code == run("diff drawing.py:plain 7 --seed 7").exit_code == 0
    assert kinds("diff drawing.py:plain 7") == ["different-weights"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("compare drawing.py:bare drawing.py:whole", "not a model alone"),
        ("check drawing.py:keywords", "return model, (), kwargs"),
        ("record drawing.py --out x", "Write: gradproof record --out FOLDER drawing.py"),
    ],
)
def test_a_refusal_gives_the_way_out(line, words):
    result = run(line)
    assert result.exit_code == 2 and words in result.stderr


@pytest.mark.parametrize("seed", [0, 42])
def test_a_file_that_seeds_itself_builds_what_it_would_in_a_script(seed, tmp_path):
    (tmp_path / "drawing.py").write_text(f"from torch import manual_seed\nmanual_seed({seed})\n{MODELS}")
    torch.manual_seed(seed)
    x = torch.randn(2, 4)
    record_once(nn.Linear(4, 4), (x,), tmp_path / "run")
    assert run("diff drawing.py:plain run").exit_code == 0
    assert run("compare drawing.py:whole drawing.py:bare").exit_code == 0
