"""A recorded step keeps its results on the device, and what it stores does not depend on that."""

import copy
import json
import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import gradproof as gp
from gradproof._run import shards, sketch, staging
from tests.cases.tools import Apply, passes, scaled
from tests.cases.waits import as_on_an_accelerator, counting_waits, waits_in_each

STEPS = 2


class Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(2)


class Block(nn.Module):
    """Masks, NaN, a custom backward, dropout, buffers, and tensors that change in place or behind autograd's back."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.act = nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(inplace=True)
        self.custom, self.drop = Apply(Overwriting.apply), nn.Dropout(0.1)
        self.hide = Apply(lambda x: [x.masked_fill(x < 0, bad) for bad in (-math.inf, torch.finfo().min, math.nan)])
        self.sneak = Apply(lambda x: (x.data.add_(1), x)[1])

    def forward(self, x):
        self.hide(x.detach().float())
        return x + self.drop(self.custom(self.act(self.norm(self.sneak(self.linear(x))))))


def training(depth, dtype=torch.float32, scaler=None, **options):
    """A model, its optimizer, and a step with two micro-batches and clipping that leaves its gradients behind."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(depth))).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    def step():
        for x in torch.randn(2, 80, 64).to(dtype):
            scaler.scale(model(x).float().square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer), scaler.update()
        model[0].zero_grad(set_to_none=False)

    return model, optimizer, step


def added_waits(path, make, detail="sketch"):
    """For each step, how many more waits it has than without a recorder. On a CPU, AdamW reads its own counts."""
    *_, step = make()
    plain = waits_in_each(step, STEPS)
    model, optimizer, step = make()
    with gp.record(model, path, optimizer=optimizer, detail=detail):
        recorded = waits_in_each(step, STEPS)
    assert gp.open_trace(path).steps == list(range(STEPS))
    return [ours - theirs for ours, theirs in zip(recorded, plain, strict=True)]


def test_the_counter_counts():
    x = torch.ones(3)
    with counting_waits() as waits:
        x.sum().item(), float(x[0]), bool(x[0]), x.tolist(), x.numpy(force=True), torch.equal(x, x), x.to("cpu")
        assert waits.total() == 7
        host = x.cpu()
        host.numpy(), host.tolist(), (x + x).to(torch.float64), host.to(x.device, non_blocking=True)
        assert waits.total() == 8
        host.to(x.device).tolist()
        assert waits.total() == 10


@pytest.mark.parametrize(("depth", "dtype"), [(1, torch.float32), (4, torch.float32), (1, torch.bfloat16)], ids=str)
def test_a_sketched_step_waits_once(depth, dtype, tmp_path):
    assert added_waits(tmp_path, lambda: training(depth, dtype, lr=torch.tensor(1e-3))) == [1] * STEPS


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_adds_one_wait(fused, tmp_path):
    assert added_waits(tmp_path, lambda: training(1, scaler=torch.amp.GradScaler("cpu"), fused=fused)) == [2] * STEPS


def test_a_full_step_waits_only_for_its_large_tensors(tmp_path):
    assert added_waits(tmp_path / "small", lambda: training(1), "full") == [1] * STEPS
    model = Apply(torch.neg)
    with counting_waits() as waits, gp.record(model, tmp_path / "large"):
        model(torch.randn(2**17))
    assert waits.total() <= 2 * 3 + 1  # the input is met twice


def test_a_shard_is_sketched_without_a_wait():
    values, frames = torch.randn(300, 250), [shards.Frame([600, 250], [300, 0]), shards.Frame([300, 500], [0, 250])]
    with counting_waits() as waits:
        found = shards.ShardSketch(values, frames, results := staging.Staging())
        assert not waits
        results.wait()
    torch.testing.assert_close(found.tensor(), shards.sketch_of(values, frames), rtol=1e-4, atol=1e-3)


def index_of(path, step):
    """A step's index without what may differ by rounding: the norms, and the digests of the sketches."""
    data = json.loads((path / f"step-{step:06d}" / "step.json").read_text())["data"]
    for entry in data["tensors"]:
        entry.pop("norm"), entry.pop("check", None)
    return data


@pytest.mark.parametrize("detail", ["full", "sketch"])
def test_an_accelerator_stores_what_a_cpu_does(detail, tmp_path):
    for name, device in (("a", nullcontext()), ("b", as_on_an_accelerator())):
        model, optimizer, step = training(2)
        with device, gp.record(model, tmp_path / name, optimizer=optimizer, detail=detail):
            step(), step()
    index = index_of(tmp_path / "b", 1)
    assert index == index_of(tmp_path / "a", 1)
    assert all(f'"{key}"' in json.dumps(index) for key in ("bad", "overwrites", "stale", "exp_avg", "lr", "same_as"))


@pytest.mark.parametrize(("limit", "waits"), [("_MOST_ON_DEVICE", range(1, 2)), ("_MOST_IN_ALL", range(2, 20))])
def test_results_that_outgrow_their_room_leave_the_device_early(limit, waits, tmp_path, monkeypatch):
    def download(queue, groups, wait, original=staging.Queue.download):
        sizes.append(sum(tensor.nbytes for group in groups for tensor in group))
        return original(queue, groups, wait)

    sizes = []
    added_waits(tmp_path / "a", lambda: training(1))
    monkeypatch.setattr(staging, limit, 2**17)
    monkeypatch.setattr(staging.Queue, "download", download)
    assert all(count in waits for count in added_waits(tmp_path / "b", lambda: training(1)))
    assert len(sizes) > 2 * STEPS and max(sizes) < 2**17 + 2**15
    assert index_of(tmp_path / "a", 1) == index_of(tmp_path / "b", 1)


@pytest.mark.parametrize("count", [1025, 150_000])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        *((torch.float32, size) for size in (0.0, 1e-30, 1.0, 1e30)),
        *((torch.float64, size) for size in (1e-200, 1e200)),
        *((dtype, 100.0) for dtype in (torch.float16, torch.bfloat16, torch.int16, torch.bool)),
    ],
    ids=str,
)
def test_the_norm_needs_no_look_at_the_values(dtype, size, count):
    values = (torch.rand(count, dtype=torch.float64) * size).to(dtype)
    norm = float((values.double() / (size or 1)).norm()) * size
    peeked = sketch.summarise(values, sketched=True)
    with as_on_an_accelerator():
        blind = sketch.summarise(values, sketched=True)
    assert (blind.digest, blind.bad) == (sketch.digest(values), 0)
    assert [peeked.norm, blind.norm] == pytest.approx([norm, norm], rel=1e-4, abs=0)
    torch.testing.assert_close(blind.sketch, peeked.sketch, rtol=0, atol=1e-6 * norm)


@pytest.mark.parametrize("device", [nullcontext, as_on_an_accelerator])
@pytest.mark.parametrize(("dtype", "times"), [(torch.float32, 300), (torch.float16, 300), (torch.float32, 220_000)])
def test_masks_and_nan_are_cleaned(dtype, times, device):
    values = torch.tensor([-math.inf, torch.finfo(dtype).min, math.nan, math.inf, 3.0], dtype=dtype).repeat(times)
    expected = sketch.summarise(torch.tensor([-1.0, -1.0, 0.0, 0.0, 3.0]).repeat(times), sketched=True)
    with device():
        found = sketch.summarise(values, sketched=True)
    assert found.bad == 2 * times and found.norm == pytest.approx(expected.norm, rel=1e-5)
    assert torch.equal(found.sketch, expected.sketch)


def test_a_step_that_a_fused_optimizer_skips_is_known(tmp_path):
    model, optimizer, step = training(1, scaler=torch.amp.GradScaler("cpu", 4.0), fused=True)
    with as_on_an_accelerator(), gp.record(model, tmp_path, optimizer=optimizer, detail="sketch"):
        step()
        model[0].linear.bias.grad.fill_(math.inf)
        step()
    first, second = index_of(tmp_path, 0), index_of(tmp_path, 1)
    assert ("skips" in first, second["skips"], first["weights"][0]["applied_scale"]) == (False, [1], 4.0)


def test_a_fault_is_found_between_the_two_ways(tmp_path):
    def run(name, factor, device):
        model = nn.Sequential(copy.deepcopy(linear), Apply(scaled(factor)), nn.Tanh())
        with device, gp.record(model, tmp_path / name, detail="sketch"):
            model(x).square().sum().backward()
        return tmp_path / name

    linear, x = nn.Linear(64, 64), torch.randn(3000, 64)
    reference = run("a", 1.0, nullcontext())
    passes(gp.diff(reference, run("b", 1.0, as_on_an_accelerator()), exact=True))
    assert [found.site for found in gp.diff(reference, run("c", 1.01, as_on_an_accelerator())).findings] == ["1"]
