"""The folder on disk: what is never lost, and what a damaged file says."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradproof as gp
from gradproof._run import sketch
from gradproof._traces.store import folder
from tests.cases.tools import ROOT, passes
from tests.cases.training import Regression, train

STORED = Path(__file__).parent / "stored"


def guarded_run(path, detail, rows=3, ranks=1, rank=0):
    """The run behind `stored/`. Its numbers come from formulas, so that no generator can change them.

    Those of version 2 were recorded on two ranks.
    """
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    for index, p in enumerate(model.parameters()):
        p.data = (torch.arange(p.numel(), dtype=torch.float64) + index).sin().view_as(p).float()
    if ranks > 1:
        fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    x = torch.arange(4 * (40_000 if detail == "sketch" else rows), dtype=torch.float64).cos().view(-1, 4).float()
    with gp.record(model, path, optimizer=optimizer, detail=detail, steps=[1]):
        for _ in range(2):
            optimizer.zero_grad()
            model(x.chunk(ranks)[rank]).square().mean().backward()
            optimizer.step()
    return model, x


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("detail", ["full", "sketch"])
def test_a_trace_of_each_format_still_opens(version, detail, tmp_path):
    model, x = guarded_run(tmp_path, detail, rows=2 + version)
    trace = gp.open_trace(STORED / f"v{version}-{detail}")
    assert (trace.steps, trace.detail, trace.sites(1)) == ([1], detail, ["", "0", "1", "2"])
    assert torch.allclose(trace.parameter(1, "0.weight") + trace.update(1, "0.weight"), model[0].weight, atol=1e-5)
    assert torch.allclose(trace.gradient(1, "2.bias"), model[2].bias.grad, atol=1e-5)
    assert trace.summary(1, "")["args[0]"]["rms"] == pytest.approx(float(x.square().mean().sqrt()), 1e-4)
    assert passes(gp.diff(STORED / f"v{version}-{detail}", tmp_path)).resolution < 1e-2


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1025, 400_000), st.sampled_from(["noise", "one element", "constant", "one column"]))
def test_a_sketch_measures_any_difference(size, kind):
    difference = torch.randn(size) if kind == "noise" else torch.full((size,), float(kind == "constant"))
    difference[size // 3 :: size if kind == "one element" else 128] += kind.startswith("one")
    estimate = sketch.summarise(difference, sketched=True).sketch[: sketch.PROJECTED].norm()
    assert 0.4 < estimate / difference.norm() < 2 if kind == "constant" else 0.8 < estimate / difference.norm() < 1.25


@pytest.fixture
def trace(tmp_path):
    return train(Regression, Regression.model(), tmp_path / "run", length=2)


def test_only_a_trace_is_overwritten(trace, tmp_path):
    model = Regression.model()
    (trace / "notes.txt").write_text("mine")
    with pytest.raises(gp.GradproofError, match="overwrite=True"):
        gp.record(model, trace)
    train(Regression, model, trace, length=1, overwrite=True)
    assert gp.open_trace(trace).steps == [0] and (trace / "notes.txt").read_text() == "mine"
    (tmp_path / "trace.json").write_text('{"traceEvents": []}')
    for path in (tmp_path, trace / "notes.txt"):
        with pytest.raises(gp.GradproofError, match="is not a trace"):
            gp.record(model, path, overwrite=True)


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position:][1:]


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "one bit": lambda data: flipped(
        data, re.search(rb'"norm":\d|"version":\d|.(?=.{40}\Z)', data, re.DOTALL).end() - 1
    ),
    "foreign": lambda data: b'{"a": 1}' if data.startswith(b'{"') else safetensors.torch.save({"0": torch.ones(3)}),
    "nested": lambda data: b"[" * 100_000,
    "missing": None,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["trace.json", "step-000001/step.json", "step-000001/0.safetensors"])
def test_a_damaged_file_is_named(name, damage, trace, tmp_path):
    other = shutil.copytree(trace, tmp_path / "copy")
    data = (other / name).read_bytes()
    (other / name).unlink()
    if DAMAGE[damage]:
        changed = (
            flipped(data, data.index(b"version") + 10)
            if (damage, name) == ("one bit", "trace.json")
            else DAMAGE[damage](data)
        )
        (other / name).write_bytes(changed)
    with pytest.raises(gp.GradproofError, match=re.escape(str(other / name))):
        gp.diff(trace, other)


def test_a_newer_format(trace):
    (trace / "trace.json").write_text('{"format": "gradproof-trace", "version": 99, "detail": "other"}')
    with pytest.raises(gp.GradproofError, match=r"trace\.json has format version 99.*Upgrade"):
        gp.open_trace(trace)


def test_a_link_out_of_the_folder_is_not_followed(trace, tmp_path):
    shard = trace / "step-000000" / "0.safetensors"
    shard.symlink_to(shard.rename(tmp_path / "outside"))
    with pytest.raises(gp.GradproofError, match="leads out of the trace"):
        gp.open_trace(trace).output(0, "")


def test_line_ends_and_layout_of_the_json_do_not_matter(trace):
    for path in trace.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), newline="\r\n")
    passes(gp.diff(trace, trace))


def test_an_index_with_a_valid_checksum_and_wrong_contents(trace, tmp_path):
    other = shutil.copytree(trace, tmp_path / "copy")
    index = other / "step-000000" / "step.json"
    text = json.dumps(json.loads(index.read_text())["data"])
    spots = list(re.finditer(r'(?<=: )(-?[\d.e-]+|"[^"]*"|true|\[[\d, ]*\])', text))
    junk = st.sampled_from(
        ["0", "3", "-1", "1e300", '"../../x"', '"int8"', "null", "[]", "[0]", "{}", "true", "99999999999"]
    )

    @settings(max_examples=150, deadline=None, derandomize=True)
    @given(st.sampled_from(spots), junk)
    def attempt(spot, value):
        folder.write_index(index, json.loads(text[: spot.start()] + value + text[spot.end() :]))
        try:
            assert gp.diff(trace, other).to_dict()["verdict"] in ("pass", "fail", "inconclusive")
        except gp.GradproofError as error:
            assert str(other) in str(error)

    attempt()


def test_a_full_disk_loses_a_step_and_not_the_run(tmp_path, monkeypatch):
    def each(model, step):
        def full(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.undo()
        if step == 1:
            monkeypatch.setattr(safetensors.torch, "save_file", full)

    with pytest.warns(RuntimeWarning, match="step 1 .* No space left"):
        train(Regression, Regression.model(), tmp_path / "a", length=3, each=each)
    with warnings.catch_warnings(action="error"):
        train(Regression, Regression.model(), tmp_path / "b", length=3, each=each)
    assert sorted(path.name for path in (tmp_path / "b").iterdir()) == ["step-000000", "step-000002", "trace.json"]


def test_kill_9(tmp_path):
    script = f"""
import os
from tests.cases.training import *
def each(model, step):
    if step == 2:
        model[2].register_forward_hook(lambda *_: os.kill(os.getpid(), 9))
train(Regression, Regression.model(), {str(tmp_path)!r}, each=each)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGKILL
    assert gp.open_trace(tmp_path).steps == [0, 1] and (tmp_path / "step-000002.partial").exists()
    passes(gp.diff(tmp_path, tmp_path))
    train(Regression, Regression.model(), tmp_path, length=1, overwrite=True)
    assert not (tmp_path / "step-000002.partial").exists()


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def with_frozen_layer():
    model = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 1024), nn.Linear(1024, 1))
    model[1].requires_grad_(False)
    return model


def reload(model, step):
    model[1].weight.data = model[1].weight.data.clone()


@pytest.mark.parametrize("options", [{}, {"steps": [1, 3, 4]}, {"each": reload}])
def test_an_unchanged_tensor_is_stored_once(options, tmp_path):
    model = with_frozen_layer()
    trace = gp.open_trace(train(Regression, model, tmp_path, length=5, **options))
    sizes = [size_of(folder.step_folder(tmp_path, step)) for step in trace.steps]
    assert sizes[0] > model[1].weight.nbytes > 2 * max(sizes[1:])
    assert torch.equal(trace.parameter(4, "1.weight"), model[1].weight)


def test_the_same_digest_is_not_enough_to_share(tmp_path):
    model, x = nn.Identity(), torch.randn(64, 508, dtype=torch.float64)
    assert sketch.digest(x) == sketch.digest(x.flip(1))
    with gp.record(model, tmp_path) as recorder:
        for batch in (x, x.flip(1)):
            model(batch)
            recorder.step()
    assert torch.equal(gp.open_trace(tmp_path).output(1, ""), x.flip(1))


def test_a_step_that_others_refer_to_is_missing(tmp_path):
    shutil.rmtree(folder.step_folder(train(Regression, with_frozen_layer(), tmp_path, length=2), 0))
    with pytest.raises(gp.GradproofError, match=r"shares tensors with .*step-000000, which is missing"):
        gp.diff(tmp_path, tmp_path)


def test_steps_that_are_removed_during_the_run_are_not_referred_to(tmp_path):
    def clean(model, step):
        if step == 1:
            shutil.rmtree(folder.step_folder(tmp_path, 0))

    passes(gp.diff(train(Regression, with_frozen_layer(), tmp_path, length=3, each=clean), tmp_path))


def test_the_first_step_tells_how_fast_the_disk_fills(tmp_path, capsys):
    train(Regression, with_frozen_layer(), tmp_path, length=3)
    (kilobytes,) = re.findall(r"about ([0-9.]+) kB for each further", capsys.readouterr().err)
    assert float(kilobytes) == pytest.approx(size_of(folder.step_folder(tmp_path, 2)) / 1000, rel=0.1)


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_files_have_the_mode_of_the_umask(umask, tmp_path):
    before = os.umask(umask)
    try:
        path = train(Regression, with_frozen_layer(), tmp_path / "run", length=1)
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in path.rglob("*") if file.is_file()} == {0o666 & ~umask}


def test_a_run_that_fails_before_its_first_step_leaves_the_path_free(tmp_path):
    model = Regression.model()
    with pytest.raises(FileNotFoundError), gp.record(model, tmp_path / "run"):
        (tmp_path / "data").read_text()
    assert gp.open_trace(train(Regression, model, tmp_path / "run", length=1)).steps == [0]


def sharing_run(path, detail):
    """The run behind the stored traces of version 3, whose second step refers to its first."""
    model = nn.Sequential(nn.Linear(30, 40), nn.Tanh(), nn.Linear(40, 2))
    for index, p in enumerate(model.parameters()):
        p.data = (torch.arange(p.numel(), dtype=torch.float64) + index).sin().view_as(p).float() / 4
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5)
    with gp.record(model, path, optimizer=optimizer, detail=detail):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.arange(90, dtype=torch.float64).cos().view(3, 30).float()).square().mean().backward()
            optimizer.step()
    return path


@pytest.mark.parametrize("detail", ["full", "sketch"])
def test_a_trace_of_version_3_still_opens(detail, tmp_path):
    stored = STORED / f"v3-{detail}"
    assert '"same_as":{"step":0' in (stored / "step-000001" / "step.json").read_text()
    assert "steps 0, 1" in passes(gp.diff(stored, sharing_run(tmp_path, detail))).summary
