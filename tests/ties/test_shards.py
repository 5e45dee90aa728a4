"""Shards of which this rank cannot compare the values. A fake process group stands in for the other rank."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import gradproof as gp
from tests.cases.tools import only_finding, passes

WHOLE = torch.arange(16.0).view(4, 4)
ELSEWHERE = "on the other rank"


@pytest.fixture(scope="module")
def shard():
    """Makes what the second of two ranks holds of a tensor."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    both, other = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [0])

    def make(whole, placement):
        if placement is None:
            return whole.clone()
        mesh, placement = (other, Replicate()) if placement is ELSEWHERE else (both, placement)
        local = whole.tensor_split(2, placement.dim)[1] if placement.is_shard() else whole
        return DTensor.from_local(local.clone(), mesh, [placement], shape=whole.shape, stride=whole.stride())

    yield make
    torch.distributed.destroy_process_group()


def pair(a, b=None):
    first = nn.Parameter(a)
    return nn.ParameterDict({"a": first, "b": first if b is None else nn.Parameter(b)})


def audit(a, b):
    return gp.check_ties(pair(torch.zeros(a.shape)), checkpoint={"a": a, "b": b})


@pytest.mark.parametrize("other", [Shard(0), Replicate(), None], ids=str)
def test_matching_shards_are_compared(shard, other):
    passes(audit(shard(WHOLE, Shard(0)), shard(WHOLE, other)))
    only_finding(audit(shard(WHOLE, Shard(0)), shard(-WHOLE, other)), "checkpoint-conflict")
    model = pair(shard(WHOLE, Shard(0)), shard(WHOLE, other))
    gp.find_ties(pair(WHOLE)).restore(model)
    assert model["a"] is model["b"]


@pytest.mark.parametrize(
    "placements", [(Shard(0), Shard(1)), (Replicate(), Partial()), (Shard(0), ELSEWHERE), (None, ELSEWHERE)], ids=str
)
def test_shards_that_do_not_match_never_agree(shard, placements):
    changed = WHOLE.clone()
    changed[0, 3] += not isinstance(placements[1], Partial)  # no rank holds it of both a row and a column shard
    a, b = shard(WHOLE, placements[0]), shard(changed, placements[1])
    report = audit(a, b)
    assert report.verdict == "inconclusive" and "matching shards" in report.summary, report
    model, ties = pair(a, b), gp.find_ties(pair(WHOLE))
    with pytest.raises(gp.GradproofError, match="sharded differently"):
        ties.restore(model)
    ties.restore(model, keep="a")
    assert model["a"] is model["b"]


def test_a_rank_with_an_empty_shard_cannot_tell_but_loses_nothing(shard):
    a, b = shard(WHOLE[:1], Shard(0)), shard(-WHOLE[:1], Shard(0))
    assert audit(a, b).verdict == "inconclusive"
    model = pair(a, b)
    gp.find_ties(pair(WHOLE[:1])).restore(model)
    assert model["a"] is model["b"]


def test_sharded_views_are_not_compared(shard):
    model = nn.Module()
    model.register_buffer("a", WHOLE.clone())
    model.register_buffer("b", model.a.T)
    passes(gp.check_ties(model, checkpoint={"a": WHOLE, "b": WHOLE.T}))
    model.a = shard(WHOLE, Shard(0))
    model.b = model.a.T
    assert gp.check_ties(model, checkpoint={"a": WHOLE, "b": -WHOLE.T}).verdict == "inconclusive"
