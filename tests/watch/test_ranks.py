"""Two ranks under DDP and FSDP2. All loops share one job, since starting it takes longer than they do."""

import json
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradproof as gp
from tests.cases.parallel import launch
from tests.cases.tools import Apply
from tests.cases.watching import batches, final_bits, net


def summed_over_ranks(x):
    total = x.detach().mean(0)
    dist.all_reduce(total)
    return x - total


def job(layout, mistake=None):
    rank = dist.get_rank()
    torch.manual_seed(0)
    has_nan = mistake == "nan on rank 1" and rank == 1
    inner = model = net(
        layer=Apply(summed_over_ranks if layout == "collective" else torch.log if has_nan else torch.sin)
    )
    if layout == "fsdp":
        for module in (model.body, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    elif layout != "by hand":
        model = DistributedDataParallel(model)
    optimizer = torch.optim.Adam((inner.body if mistake == "head left out" else model).parameters(), lr=0.01)
    torch.manual_seed(0 if mistake == "same batch" else rank)
    for x, y in batches(10):
        if mistake != "not cleared":
            optimizer.zero_grad()
        F.cross_entropy((inner if mistake == "bypassed" else model)(x), y).backward()
        for weight in model.parameters() if layout == "by hand" and mistake is None else ():
            dist.all_reduce(weight.grad)
        optimizer.step()
        if mistake == "rate on rank 0" and rank == 0:
            optimizer.param_groups[0]["lr"] *= 0.9
        if mistake == "written on rank 1" and rank == 1:
            inner.head.weight.data.mul_(0.99)


EXPECTED = {
    ("ddp", None): ([], []),
    ("fsdp", None): ([], []),
    ("by hand", None): ([], []),
    ("collective", None): ([], []),
    ("ddp", "bypassed"): (["replicas-differ"], []),
    ("ddp", "same batch"): (["same-batch"], []),
    ("fsdp", "same batch"): (["same-batch"], []),
    ("ddp", "rate on rank 0"): (["replicas-differ"], []),
    ("ddp", "written on rank 1"): (["replicas-differ"], []),
    ("by hand", "never reduced"): ([], ["replicas-differ"]),
    ("fsdp", "not cleared"): (["uncleared-gradient"], []),
    ("fsdp", "head left out"): (["never-stepped"], []),
}


def run_all(folder):
    reports = {}
    for case in [*EXPECTED, ("ddp", "nan on rank 1")]:
        with gp.watch(on_finding="quiet") as watcher:
            job(*case)
        reports[str(case)] = watcher.report.to_dict()
    assert final_bits(lambda: job("ddp"), watch=True) == final_bits(lambda: job("ddp"), watch=False)
    start = time.monotonic()
    if dist.get_rank() == 0:
        with gp.watch(on_finding="quiet") as watcher:
            job("collective")
        reports["alone"] = watcher.report.to_dict()
    else:
        job("collective")
    assert time.monotonic() - start < 60
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(reports))


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(2, "tests.watch.test_ranks:run_all", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.heavy
def test_two_ranks(reports):
    for own in reports:
        found = {
            case: tuple([each["kind"] for each in own[str(case)][key]] for key in ("findings", "warnings"))
            for case in EXPECTED
        }
        assert found == EXPECTED
        assert {own[str(case)]["verdict"] for case in EXPECTED if not EXPECTED[case][0]} == {"pass"}

    def finding(*case):
        return reports[0][str(case)]["findings"][0]

    assert "without its DDP wrapper" in finding("ddp", "bypassed")["message"]
    assert "learning rate differs" in finding("ddp", "rate on rank 0")["message"]
    assert finding("ddp", "written on rank 1")["names"] == ["head.weight"]
    assert finding("fsdp", "head left out")["names"] == ["head.weight", "head.bias"]
    assert finding("ddp", "same batch")["evidence"]["ranks"] == [0, 1]
    # Rank 0 only gets the NaN, and takes over from rank 1 where it was born.
    born = [each for each in reports[0][str(("ddp", "nan on rank 1"))]["findings"] if each["site"] == "layer"]
    assert [each["evidence"]["ranks"] for each in born] == [[1]]
    # A rank that watches alone waits for nobody, and says what it could not test.
    reasons = [row["reason"] for row in reports[0]["alone"]["coverage"]]
    assert reports[0]["alone"]["verdict"] == "pass"
    assert "No other rank's watcher was heard from." in reasons
    assert "It was not tested, since the forward talks to other ranks." in reasons
