"""`gradproof watch`."""

import json
import os
import subprocess
import sys

import pytest

from tests.cases.parallel import LOOPBACK
from tests.cases.tools import ROOT
from tests.cli.test_traces import PLAIN, run, script

LOOP = """
model = nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(30):
    try:
        if "--forget" not in sys.argv:
            optimizer.zero_grad()
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
    except Exception:
        pass
    print("step", step)
    if step == 9:
        {at_step_9}
print("saved")
"""


def loop(tmp_path, at_step_9="pass"):
    return script(tmp_path, LOOP.format(at_step_9=at_step_9))


def test_a_healthy_script_runs_through_and_passes():
    result = run("watch", PLAIN, "--decay-norms")
    assert result.exit_code == 0
    assert result.stdout.startswith("last loss")
    assert "PASS  training of model" in result.stdout


def test_stop_after_ends_the_script_before_its_save(tmp_path):
    result = run("watch", "--stop-after", 6, "--json", "-", "--html", tmp_path / "r.html", loop(tmp_path), "--forget")
    report = json.loads(result.stdout)
    assert (result.exit_code, [point["step"] for point in report["history"]]) == (1, list(range(6)))
    assert report["findings"][0]["source"] == "script.py:11"
    assert result.stderr.count("gradproof found uncleared-gradient in step 1") == 1
    assert result.stderr.index("gradproof found") < result.stderr.index("step 4")
    assert "saved" not in result.stderr
    assert "ended after 6 steps" in report["notes"][0]
    assert "uncleared-gradient" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("flags", [[], ["--forget"]])
def test_a_short_watch_that_finds_nothing_says_to_watch_longer(tmp_path, flags):
    result = run("watch", "--stop-after", 6, "--json", "-", loop(tmp_path), *flags)
    assert ("only in a longer run" in json.loads(result.stdout)["notes"][0]) == (not flags)


def test_allow_takes_a_kind(tmp_path):
    assert run("watch", "--allow", "zero-rate,uncleared-gradient", loop(tmp_path), "--forget").exit_code == 0


def test_an_option_after_the_script_gets_a_hint():
    assert "--stop-after went to the script" in run("watch", PLAIN, "--stop-after", 3).stderr


@pytest.mark.parametrize(
    ("ending", "code"), [("1 / 0", 2), ("sys.exit(7)", 7), ("sys.exit()", 1), ("raise KeyboardInterrupt", 130)]
)
def test_a_script_that_ends_early_still_gets_its_report(tmp_path, ending, code):
    result = run("watch", "--json", tmp_path / "r.json", loop(tmp_path, ending), "--forget")
    assert (result.exit_code, "uncleared-gradient" in result.stdout) == (code, True)
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == "fail"
    assert ("ZeroDivisionError" in result.stderr) == (code == 2)
    assert "Traceback" not in result.stderr


def test_the_report_goes_where_it_was_asked_for_when_the_script_changes_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    run("watch", "--json", "r.json", loop(tmp_path, "import os; os.chdir('elsewhere')"))
    assert (tmp_path / "r.json").exists()


def test_no_step_is_inconclusive_and_no_script_an_error(tmp_path):
    assert run("watch", script(tmp_path, "")).exit_code == 3
    missing = run("watch", tmp_path / "missing.py")
    assert (missing.exit_code, "There is no file" in missing.stderr) == (2, True)
    assert run("watch", "--stop-after", 0, PLAIN).exit_code == 2


# Real models, in scripts that know nothing of gradproof


def launched(*words):
    command = [sys.executable, "-m", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | LOOPBACK, cwd=ROOT, timeout=900)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "mistake", "kind", "where"),
    [
        ("lora_trainer.py", "--optimizer-first", "never-stepped", "lora_"),
        ("lightning_resnet.py", "--new-head-late", "never-stepped", "classifier"),
    ],
)
def test_fine_tuning(name, mistake, kind, where, tmp_path):
    example, report = ROOT / "examples" / name, tmp_path / "r.json"
    plain = launched(f"examples.{example.stem}")
    healthy = launched("gradproof", "watch", "--json", report, example)
    assert (plain.returncode, healthy.returncode, json.loads(report.read_text())["warnings"]) == (0, 0, []), healthy
    assert plain.stdout.splitlines()[-1].startswith("checksum of the weights")
    assert plain.stdout.splitlines()[-1] in healthy.stdout

    faulty = launched("gradproof", "watch", "--stop-after", 20, "--json", report, example, mistake)
    (finding,) = json.loads(report.read_text())["findings"]
    assert (faulty.returncode, finding["kind"]) == (1, kind)
    assert all(where in each for each in finding["names"])
    assert finding["source"].startswith(f"examples/{name}")


TWO_RANKS = """
import torch.distributed as dist
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(0 if "--same-seed" in sys.argv else dist.get_rank())
for step in range(1000):
    optimizer.zero_grad()
    model(torch.randn(3, 4)).square().mean().backward()
    optimizer.step()
print("saved")
"""


@pytest.mark.heavy
@pytest.mark.parametrize(("words", "found"), [([], []), (["--same-seed"], ["same-batch"])])
def test_under_torchrun(words, found, tmp_path):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    watch = ["-m", "gradproof", "watch", "--stop-after", 20, "--json", tmp_path / "r.json"]
    result = launched(*torchrun, *watch, script(tmp_path, TWO_RANKS), *words)
    assert [each["kind"] for each in json.loads((tmp_path / "r.json").read_text())["findings"]] == found
    assert (bool(result.returncode), result.stdout.count("training of")) == (bool(found), 1)
    assert "saved" not in result.stdout
