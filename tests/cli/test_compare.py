"""`gradproof compare`, and the files of names that it reads."""

import json

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from gradproof import GradproofError, compare
from gradproof._cli import app
from gradproof._cli.files import MAX_BYTES, read_names
from tests.cases import shipping
from tests.cases.tools import ROOT

EXAMPLE = ROOT / "examples" / "port.py"
NAMES = {"layers.*": "blocks.*", "größe": "size"}


def run(*words):
    return CliRunner().invoke(app, ["compare", *map(str, words)])


def test_two_models(tmp_path):
    assert run(f"{EXAMPLE}:reference", f"{EXAMPLE}:reference").exit_code == 0
    result = run(f"{EXAMPLE}:reference", f"{EXAMPLE}:port", "--json", "-", "--html", tmp_path / "out.html")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["findings"][0]["site"] == "blocks.2.ln"
    assert "blocks.2.ln" in (tmp_path / "out.html").read_text()
    assert run(f"{EXAMPLE}:reference", f"{EXAMPLE}:port", "--allow", "*.ln", "--no-backward").exit_code == 0


def test_a_model_against_its_own_cast_ranks_the_sites():
    result = run(f"{EXAMPLE}:reference", "--dtype", "bfloat16")
    assert result.exit_code == 0 and "lose most precision" in result.stdout


def test_names_file(tmp_path):
    (tmp_path / "names.toml").write_text('"*.norm" = "blocks.*.ln"\nunused = "other"\n')
    result = run(f"{EXAMPLE}:reference", f"{EXAMPLE}:port", "--names", tmp_path / "names.toml")
    assert result.exit_code == 1 and "candidate: unused." in result.stdout


def test_one_model_needs_a_dtype():
    result = run(f"{EXAMPLE}:reference")
    assert result.exit_code == 2 and "--dtype" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(NAMES, indent=1, ensure_ascii=False)),
        ("a.txt", json.dumps(NAMES)),
        ("a.txt", f"```json\r\n{json.dumps(NAMES)}\r\n```\r\n"),
        ("a.TOML", '# a comment\r\n"layers.*" = "blocks.*"\r\n"größe" = "size"\r\n'),
        ("a.toml", '[names]\nlayers."*" = "blocks.*"\n"größe" = " size"'),
    ],
)
def test_names_read_the_same_however_they_are_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_names(str(tmp_path / name)) == NAMES


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.json", b'{"a": "b",}', "not valid JSON"),
        ("a.toml", b"layers.* = blocks.*", "not valid TOML"),
        ("a.json", b'{\n"a": "b",\n}', "trailing comma|Remove the comma"),
        ("a.toml", 'a =\xa0"b"'.encode(), r"a =\\xa0"),
        ("a.json", b"\n", "is empty"),
        ("a.json", b'["a"]', "no map of names"),
        ("a.json", b'{"a": null}', "not a name"),
        ("a.json", b'{"a": "b", "a": "c"}', "two different values"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.json", b'{"\xe9": "b"}', "UTF-8"),
        ("a.json", b" " * (MAX_BYTES + 1), "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_names_file(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(GradproofError, match=words):
        read_names(str(tmp_path / name))


class Drop(nn.Module):
    def __init__(self, drop):
        super().__init__()
        self.drop = drop

    def forward(self, x):
        return nn.functional.dropout(x, self.drop, self.training)


@pytest.mark.parametrize(
    ("reference", "candidate", "opening"),
    [
        (nn.Dropout(), nn.Dropout().eval(), "The candidate is in eval mode here and the reference in train mode"),
        (nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4), "The candidate is in train mode"),
        (nn.Dropout().eval(), Drop(0.5), "The candidate is in train mode"),
        (nn.LayerNorm(4), nn.LayerNorm(4, 0.1).eval(), "This site's own code is at fault"),
        (nn.Tanh(), nn.Sigmoid().eval(), "This site's own code is at fault"),
    ],
)
def test_a_finding_leads_with_the_mode_only_where_that_can_be_the_cause(reference, candidate, opening):
    (finding,) = compare(reference, candidate, torch.randn(8, 4), backward=False).findings
    assert finding.message.startswith(opening)


SHIPPED = """
import torch
from torch import nn

def model(eps=1e-5):
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32, eps)).eval(), torch.randn(8, 16)

def other():
    return model(1e-3)

def program():
    module, x = other()
    return torch.export.export(module, (x,))
"""


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shipped.py").write_text(SHIPPED)
    for eps, name in ((1e-5, "model.onnx"), (1e-3, "Other.ONNX")):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32, eps)).eval()
        shipping.to_onnx(module, (torch.randn(8, 16),), name, dynamo=False)


@pytest.mark.parametrize(
    ("words", "sites"),
    [
        (["shipped.py:model", "model.onnx"], []),
        (["shipped.py:model", "Other.ONNX"], ["1"]),
        (["model.onnx", "shipped.py:other"], ["1"]),
        (["model.onnx", "Other.ONNX"], ["1"]),
        (["shipped.py:model", "shipped.py:program"], ["1"]),
    ],
)
def test_what_is_shipped(shipped, words, sites):
    result = run(*words, "--json", "-", "--html", "report.html")
    assert [finding["site"] for finding in json.loads(result.stdout)["findings"]] == sites
    assert result.exit_code == bool(sites)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compare", "shipped.py:model", "absent.onnx"], "No such file"),
        (["compare", "shipped.py:model", "model.pt2"], "unpickles"),
        (["compare", "shipped.py:model", "model.onnx", "--dtype", "float16"], "Leave them out"),
        (["check", "model.onnx"], "gradproof compare MODEL model.onnx"),
    ],
)
def test_a_file_that_cannot_be_used_gets_a_clear_error(shipped, words, message):
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 2 and message in " ".join(result.stderr.split())
