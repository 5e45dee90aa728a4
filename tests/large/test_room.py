"""What a check holds in memory, where the rest waits, and the refusal of what cannot fit."""

import copy
import gc
import subprocess
import sys

import pytest
import torch
from torch import nn

import gradproof as gp
from gradproof._invariants.runner import Runner
from gradproof._overrides import OVERRIDES
from gradproof._run import free_memory, guard, memory, progress, scratch
from gradproof._run.subject import Subject
from gradproof._shadow.options import Options
from gradproof._shadow.recording import record
from gradproof._shadow.replay import Replay
from tests.cases import decoder
from tests.cases.tools import ROOT, Net, mlp, only_finding, passes, randn, scaled
from tests.cases.waits import counting_waits

MIB = 2**20


def with_other_eps(model):
    other = copy.deepcopy(model)
    other.norm.eps = 1e-3
    return other


def of_depth(depth):
    model = decoder.build()
    model.layers = model.layers[:depth]
    return model


@pytest.mark.parametrize(
    "check",
    [lambda model, ids: passes(gp.check(model, ids)), lambda model, ids: gp.compare(model, with_other_eps(model), ids)],
    ids=["check", "compare"],
)
def test_a_replay_holds_no_more_of_a_deeper_model(large, monkeypatch, check):
    held, step = [], Replay.step

    def counting(replay, op):
        step(replay, op)
        held[-1] = max(held[-1], sum(each.nbytes for each in replay.data._data.values()))

    monkeypatch.setattr(Replay, "step", counting)
    for depth in (1, 2):
        held.append(0)
        check(of_depth(depth), decoder.tokens(1, 4))
    assert 0 < held[1] < 1.1 * held[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.bool], ids=str)
def test_a_parked_tensor_comes_back(large, dtype):
    tensor = torch.randn(40, 50).to(dtype)[3:].T.conj()
    kept = scratch.Shelf().put(tensor, copy=True)
    expected = tensor.clone()
    tensor.zero_()
    assert kept.is_parked and torch.equal(kept.tensor(), expected) and not kept.is_zero()
    assert tensor.untyped_storage().resizable()


def test_the_file_is_reused_and_goes_with_its_last_tensor(large):
    first = scratch.Shelf().put(torch.ones(100))
    size = scratch.open_file().size
    for value in range(5):
        assert scratch.Shelf().put(torch.full((100,), float(value))).tensor()[7] == value
    assert scratch.open_file().size <= size + 400 and first.tensor().all()


def test_without_room_on_the_disk_memory_is_used(large, monkeypatch):
    monkeypatch.setattr(scratch, "disk_holds", lambda size: False)
    monkeypatch.setattr(scratch, "_files", type(scratch._files)())
    assert not scratch.Shelf().put(torch.ones(100)).is_parked
    assert only_finding(gp.check(mlp(scaled(1.01)), randn(4, 16))).site == "1"


def unseen_write(self, x):
    self.view[-1, -1] += 1
    return self.layer(x)


def seen_write(self, x):
    self.layer.weight.data.mul_(2)
    return self.layer(x)


def interrupted_write(self, x):
    unseen_write(self, x)
    raise KeyboardInterrupt


@pytest.mark.parametrize("body", [unseen_write, seen_write, interrupted_write])
@pytest.mark.parametrize("check", [gp.check, gp.check_invariants, lambda m, x: gp.compare(m, m.layer, x)])
def test_parked_weights_are_restored(large, check, body):
    layer = nn.Linear(128, 128)
    model, before = Net(body, layer=layer, view=layer.weight.detach().numpy()), layer.weight.detach().clone()
    address = layer.weight.data_ptr()
    try:
        check(model, randn(4, 128))
    except KeyboardInterrupt:
        assert body is interrupted_write
    assert torch.equal(layer.weight, before) and layer.weight.data_ptr() == address and layer.weight.requires_grad


def test_a_weight_that_the_forward_changes_is_replayed_from_its_start(large):
    passes(gp.check_gradients(Net(seen_write, layer=nn.Linear(32, 32)), randn(4, 32), allow="*"))
    reference = Net(seen_write, layer=nn.Linear(32, 32))
    passes(gp.compare(reference, copy.deepcopy(reference).double(), randn(4, 32)))


def test_a_write_that_nothing_announces_is_seen_at_the_end():
    """It lies beyond the bytes that have a checksum, so only the sums show it, which are compared last of all."""
    buffer = torch.ones(8192)
    view = buffer.numpy()

    def function(x):
        first = x * buffer
        view[-9] = 5
        return first + x * buffer

    def written_openly(x):
        return x + x * torch.where(torch.arange(8192) == 8183, 5.0, 1.0)

    passes(gp.compare(written_openly, function, randn(8192), backward=False))
    assert buffer.eq(1).all()


def waits_while_taping(model, ids):
    with guard.Guard(0) as kept:
        subject = Subject(model, (ids,), {}, kept, 0)
        record(subject, Options())
        with counting_waits() as waits:
            record(subject, Options())
    return waits.total()


class MaskedAttention(decoder.Attention):
    def scores(self, q, k):
        return super().scores(q, k) + self.mask


def test_taping_waits_for_the_device_only_around_opaque_code():
    ids, mask, counts = decoder.tokens(2, 64), torch.full((64, 64), -1e9).triu(1), []
    for depth in (1, 3):
        model = of_depth(depth)
        for layer in model.layers:
            layer.attn.__class__, layer.attn.mask = MaskedAttention, mask
        counts.append(waits_while_taping(model, ids))
    assert counts[0] == counts[1] < 12
    model.layers[0].mlp.act = Net(lambda self, x: scaled(1)(x))
    assert waits_while_taping(model, ids) > counts[0]


# Refusals


def wide_model():
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6)))


@pytest.mark.parametrize("check", [gp.check, lambda model, x: gp.compare(model, model, x)], ids=["check", "compare"])
def test_weights_that_cannot_fit_are_refused_before_any_copy(monkeypatch, check):
    monkeypatch.setattr(memory, "available", lambda device: 20 * MIB)
    monkeypatch.setattr(guard.Guard, "keep", lambda *args: pytest.fail("a copy was made"))
    with pytest.raises(gp.GradproofError, match=r"needs about 0.02 GiB more on cpu, and 0.02 GiB are free.*include="):
        check(wide_model(), randn(2, 1024))


def test_the_ways_out_work(monkeypatch):
    model, x = wide_model(), randn(2, 1024)
    monkeypatch.setattr(memory, "available", lambda device: 20 * MIB)
    monkeypatch.setattr("gradproof._shadow.room._METER_BYTES", 2**30)
    passes(gp.check(model, x, include="2"))


def test_a_forward_that_cannot_fit_is_stopped(monkeypatch):
    free = iter([900 * MIB, 100 * MIB])
    monkeypatch.setattr(memory, "available", lambda device: next(free))
    with pytest.raises(gp.GradproofError, match=r"had taken 0.81 GiB when it got to 1, and 0.10 GiB are left.*smaller"):
        gp.check(nn.Sequential(nn.Linear(1, 1024, bias=False), nn.Tanh(), nn.Tanh()), torch.ones(8192, 1))


def test_a_failed_allocation_is_a_refusal():
    with pytest.raises(gp.GradproofError, match=r"ran out of memory\. Use a smaller batch"):
        gp.check_gradients(lambda x: x + torch.empty(2**50).sum(), randn(3))


UNDER_A_CAP = """
import resource, sys, torch, gradproof as gp
from gradproof._run.free_memory import _sizes, Path

gp.check(torch.nn.Linear(2, 2), torch.ones(2))
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(16)))
limit, used = getattr(resource, sys.argv[1]), _sizes(Path("/proc/self/status"))[sys.argv[2]]
resource.setrlimit(limit, (used + 2**27, resource.RLIM_INFINITY))
for check in (gp.check, lambda model, x: gp.compare(model, model, x)):
    try:
        check(model, torch.ones(2, 2048))
    except gp.GradproofError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("limit", "figure"), [("RLIMIT_AS", "VmSize"), pytest.param("RLIMIT_DATA", "VmData", marks=pytest.mark.heavy)]
)
def test_under_a_real_cap(limit, figure):
    command = [sys.executable, "-c", UNDER_A_CAP, limit, figure]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout.splitlines()
    assert len(lines) == 2 and all("needs about 0.25 GiB" in line for line in lines)


def fake_system(root, files):
    for name, text in {"proc/meminfo": "MemAvailable: 1000 kB\nHugePages_Total: 0\n", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return free_memory.on_host(root)


SYSTEMS = {
    "no limit": ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"}, 1_024_000),
    "a container": (
        {
            "proc/self/cgroup": "0::/\n",
            "sys/fs/cgroup/memory.max": "5000\n",
            "sys/fs/cgroup/memory.stat": "anon 1000\nfile 3900\nshmem 500\n",
        },
        3500,
    ),
    "a limit on the job around this step": (
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/memory.max": "5000\n",
            "sys/fs/cgroup/job/memory.stat": "anon 2000\n",
        },
        3000,
    ),
    "version 1": (
        {
            "proc/self/cgroup": "4:memory:/job\n1:cpu:/\n0::/\n",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/job/memory.stat": "total_cache 900\ntotal_rss 4000\n",
        },
        1000,
    ),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_limits_of_a_container(tmp_path, name):
    files, free = SYSTEMS[name]
    assert fake_system(tmp_path, files) == free


# Progress


def test_long_work_says_which_block_it_is_at(monkeypatch, capsys):
    model, ids = of_depth(1), decoder.tokens(1, 4)
    passes(gp.check(model, ids))
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "SECONDS_PER_LINE", 0)
    passes(gp.check(model, ids))
    assert "is probing the float64 shadow: backward of layers.0\n" in capsys.readouterr().err
    passes(gp.check_invariants(model, ids, expect="causal"))
    assert "is testing causal: forward of layers.0\n" in capsys.readouterr().err


def test_a_front_end_gets_the_progress_in_place_of_stderr(monkeypatch, capsys):
    shown = []
    monkeypatch.setattr(OVERRIDES, "progress", shown.append)
    monkeypatch.setattr(progress, "_SECONDS_PER_STATUS", 0)
    gp.compare(of_depth(1), with_other_eps(of_depth(1)), decoder.tokens(1, 4))
    assert "running both in the float64 shadow: forward of layers.0" in shown and not capsys.readouterr().err


def test_nothing_lingers_after_a_check(large):
    gc.collect()
    gc.disable()
    try:
        passes(gp.check(mlp(torch.tanh), randn(4, 16)))
        assert not scratch._files
    finally:
        gc.enable()


def test_the_invariants_name_their_own_way_out(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda device: 20 * MIB)
    with pytest.raises(gp.GradproofError, match=r"Free some memory, or name fewer properties in expect=\.$"):
        gp.check_invariants(nn.Linear(2048, 2048), randn(2, 2048))


def test_statistics_that_differ_need_no_whole_gradients(large, monkeypatch):
    monkeypatch.setattr(Runner, "unfold_gradients", lambda *args: pytest.fail("the gradients agree"))
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Tanh())
    assert "statistics twice" in gp.check_invariants(model, randn(4, 32)).warnings[-1].message
