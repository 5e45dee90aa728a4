"""`gradproof record`, `diff` and `show`."""

import json
import runpy
import sys

import pytest
from typer.testing import CliRunner

import gradproof as gp
from gradproof._cli import app
from tests.cases.tools import ROOT
from tests.cases.training import Regression, record_once, train

PLAIN = ROOT / "examples" / "train.py"


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def script(tmp_path, body):
    (tmp_path / "script.py").write_text("import sys, torch\nfrom torch import nn\n" + body)
    return tmp_path / "script.py"


def test_a_plain_loop(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    runpy.run_path(str(PLAIN), run_name="__main__")
    first = run("record", "--steps", "0,3-4", "--out", tmp_path / "a", PLAIN)
    assert (first.exit_code, first.stdout) == (
        0,
        capsys.readouterr().out,
    ) and "steps 0, 3, 4 of Sequential" in first.stderr
    assert run("record", "--detail", "sketch", "--out", tmp_path / "b", PLAIN, "--decay-norms").exit_code == 0
    assert run("diff", tmp_path / "a", tmp_path / "a", "--exact").exit_code == 0
    result = run("diff", tmp_path / "a", tmp_path / "b", "--json", "-", "--html", tmp_path / "out.html")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (result.exit_code, finding["step"], finding["phase"], finding["names"]) == (1, 0, "update", ["1.weight"])
    again = run("record", "--out", tmp_path / "a", PLAIN)
    assert again.exit_code == 2 and "--overwrite" in again.stderr and "last loss" not in again.stdout


def test_the_hugging_face_trainer(tmp_path):
    for name, norm in (("a", 1), ("b", 0.5)):
        result = run("record", "--out", tmp_path / name, ROOT / "examples" / "trainer.py", "--max-grad-norm", norm)
        assert result.exit_code == 0, result.stderr
    trace = gp.open_trace(tmp_path / "a")
    assert (trace.steps, trace.micro_batches(2)) == ([0, 1, 2], 2) and "transformer.h.1.mlp" in trace.sites(2)
    (finding,) = gp.diff(tmp_path / "a", tmp_path / "b").findings
    assert (finding.step, finding.phase, finding.evidence["cause"]) == (0, "update", "clipping")


DISTILLING = """
class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
    def loss(self, x, target):
        return (self.layer(x) - target).square().sum()
teacher, student, head = nn.Linear(2, 2), Student(), nn.PReLU()
teacher(torch.ones(2))
optimizer = torch.optim.SGD([*student.parameters(), *head.parameters()])
for _ in range(2):
    head(student.loss(torch.ones(2), teacher(torch.ones(2)))).backward()
    optimizer.step()
"""


def test_the_model_is_what_the_optimizer_trains(tmp_path):
    result = run("record", "--out", tmp_path / "a", script(tmp_path, DISTILLING))
    assert "steps 0, 1 of Student and PReLU" in result.stderr
    assert gp.open_trace(tmp_path / "a").sites(0) == gp.open_trace(tmp_path / "a").sites(1) == ["layer", "PReLU"]
    assert run("record", "--model", "PReLU", "--out", tmp_path / "b", tmp_path / "script.py").exit_code == 0
    assert gp.open_trace(tmp_path / "b").parameters(1) == ["weight"]


@pytest.mark.parametrize(
    ("body", "options", "code", "words"),
    [
        ("nn.Linear(1, 1)(torch.ones(1)); 1 / 0", [], 2, "ZeroDivisionError"),
        ("nn.Linear(1, 1)(torch.ones(1)); sys.exit(7)", [], 7, "recorded step 0"),
        ("pass", [], 2, "called no module"),
        ("def (", [], 2, "SyntaxError"),
        (DISTILLING, ["--steps", "50"], 2, "Check --steps"),
        (DISTILLING, ["--steps", "5-1"], 2, "rising ranges"),
        (DISTILLING, ["--model", "Absent"], 2, "Check --model"),
        (DISTILLING, ["--include", "layers"], 2, "The closest: layer"),
    ],
)
def test_a_script_that_goes_wrong(body, options, code, words, tmp_path):
    result = run("record", "--out", tmp_path / "a", *options, script(tmp_path, body))
    assert result.exit_code == code and words in result.stderr and "Traceback" not in result.stderr


def test_a_live_reference(tmp_path):
    example = ROOT / "examples" / "port.py"
    built = runpy.run_path(str(example))
    record_once(built["port"]()[0], (built["reference"]()[1][0].bfloat16(),), tmp_path / "a")
    assert run("diff", f"{example}:port", tmp_path / "a").exit_code == 0
    result = run("diff", f"{example}:reference", tmp_path / "a", "--json", "-")
    assert json.loads(result.stdout)["findings"][0]["site"] == "blocks.2.ln"


def test_show(tmp_path):
    def each(model, step):
        if step == 1:
            model[1].register_forward_hook(lambda module, args, output: output.log())

    healthy = run("show", train(Regression, Regression.model(), tmp_path / "a", length=3), "--step", 2)
    assert healthy.exit_code == 0 and "float32 [32, 16]" in healthy.stdout and "steps 0 to 2" in healthy.stdout
    result = run("show", train(Regression, Regression.model(), tmp_path / "b", length=3, each=each), "--json", "-")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (result.exit_code, finding["kind"], finding["step"], finding["site"]) == (1, "non-finite-value", 1, "1")
    for words in (["show", tmp_path / "a", "--step", 9], ["show", tmp_path], ["diff", tmp_path / "a", tmp_path / "c"]):
        assert run(*words).exit_code == 2 and "could not finish" not in run(*words).stderr


def test_the_help_of_diff_says_what_its_seed_is_for():
    words = " ".join(CliRunner().invoke(app, ["diff", "--help"]).stdout.split())
    assert "Seeds the building of REFERENCE" in words and "every random draw" not in words


WITHOUT_FORWARD = """
class Lit(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(2, 1)
    def training_step(self, x):
        return self.head(self.backbone(x)).sum()
backbone = nn.Linear(2, 2)
if "shapes" in sys.argv:
    backbone(torch.ones(2))
model = Lit(backbone)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(2):
    if "by hand" in sys.argv:
        model.head(model.backbone(torch.ones(2))).backward()
        optimizer.step()
    else:
        optimizer.step(lambda: model.training_step(torch.ones(2)).backward())
"""


@pytest.mark.parametrize(
    ("options", "arguments"), [([], []), (["--model", "Lit"], []), ([], ["shapes"]), ([], ["by hand"])]
)
def test_a_model_without_a_forward_keeps_its_names(options, arguments, tmp_path):
    result = run("record", "--out", tmp_path / "a", *options, script(tmp_path, WITHOUT_FORWARD), *arguments)
    assert "steps 0, 1 of Lit in" in result.stderr
    assert gp.open_trace(tmp_path / "a").sites(0) == ["backbone", "head"]


RESUMING = """
torch.manual_seed(0)
model, data, path = nn.Linear(4, 4), torch.randn(5, 3, 4), sys.argv[1]
optimizer = torch.optim.Adam(model.parameters())
for name in sys.argv[2:]:
    globals()[name].load_state_dict(torch.load(path, weights_only=True)[name])
for step in range(2 if sys.argv[2:] else 0, 5):
    if step == 2 and not sys.argv[2:]:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    optimizer.zero_grad()
    model(data[step]).square().mean().backward()
    optimizer.step()
"""


def test_a_resumed_script_lines_up(tmp_path):
    for name, loaded in {"a": [], "b": ["model", "optimizer"], "c": ["model"]}.items():
        run("record", "--out", tmp_path / name, script(tmp_path, RESUMING), tmp_path / "saved.pt", *loaded)
    assert run("diff", tmp_path / "a", tmp_path / "b").exit_code == 0
    (finding,) = json.loads(run("diff", tmp_path / "a", tmp_path / "c", "--json", "-").stdout)["findings"]
    assert finding["step"] == 2 and "optimizer has no state" in finding["message"]


@pytest.mark.parametrize("body", ["import absent_module", "sys.exit(2)", "pass"])
def test_a_script_that_never_trained_can_be_run_again(body, tmp_path):
    assert run("record", "--out", tmp_path / "a", script(tmp_path, body)).exit_code == 2
    assert run("record", "--out", tmp_path / "a", script(tmp_path, DISTILLING)).exit_code == 0
