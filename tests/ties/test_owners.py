"""The owner map, and tying a model again."""

import copy
import itertools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradproof as gp
from tests.cases.decoder import build
from tests.cases.tools import passes

TIED = [["embed.weight", "head.weight"]]

VIEWS = st.one_of(
    st.tuples(
        st.just("view"),
        st.integers(0, 1),
        st.integers(0, 5),
        st.integers(1, 3),
        st.integers(0, 5),
        st.integers(1, 3),
        st.booleans(),
    ),
    st.tuples(st.sampled_from(["parameter", "module", "buffer"]), st.integers(0, 99)),
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(VIEWS, min_size=1, max_size=8), st.sampled_from(["cpu", "meta"]))
def test_random_sharing_against_brute_force(plan, device):
    pools, addresses = [torch.zeros(6, 6, device=device) for _ in range(2)], torch.arange(72).view(2, 6, 6)
    model, cells = nn.ModuleList(), []
    for kind, *how in plan:
        holder = nn.Module()
        if kind == "view" or not cells:
            pool, top, down, left, across, flip = how if kind == "view" else (0, 0, 1, 0, 1, False)
            view, places = (t[top : top + 3 : down, left::across] for t in (pools[pool], addresses[pool]))
            holder.w = nn.Parameter(view.T if flip else view)
            cells.append(set(places.flatten().tolist()))
        else:
            earlier = model[how[0] % len(cells)]
            if kind == "module":
                holder = earlier
            elif kind == "buffer":
                holder.register_buffer("w", earlier.w.detach())
            else:
                holder.w = earlier.w if isinstance(earlier.w, nn.Parameter) else nn.Parameter(earlier.w)
            cells.append(cells[how[0] % len(cells)])
        model.append(holder)
    owners = list(range(len(cells)))
    for _, a, b in itertools.product(owners, repeat=3):
        if cells[a] & cells[b]:
            owners[a] = owners[b] = min(owners[a], owners[b])
    ties = gp.find_ties(model)
    assert [ties.owner(f"{index}.w") for index in range(len(cells))] == [f"{owner}.w" for owner in owners]
    groups = [[f"{index}.w" for index, each in enumerate(owners) if each == owner] for owner in sorted(set(owners))]
    assert ties.groups == [group for group in groups if len(group) > 1]


def test_no_value_is_read():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **(kwargs or {}))

    model = build()
    optimizer = torch.optim.SGD(model.parameters())
    with Counting() as mode:
        passes(gp.check_ties(model, expected=TIED, optimizer=optimizer, rules={"*": {"lr_mult": 2}}))
    assert mode.count == 0


def test_two_storages_on_one_memory_and_wrappers():
    array, model = torch.ones(4, 4).numpy(), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LazyLinear(3))
    for layer in model[:2]:
        layer.weight, layer.bias = nn.Parameter(torch.from_numpy(array)), nn.Parameter(torch.empty(0))
    ties = pickle.loads(pickle.dumps(gp.find_ties(nn.DataParallel(model))))
    assert ties.groups == [["0.weight", "1.weight"]] and ties.owner("module.1.weight") == "0.weight"
    with pytest.raises(gp.GradproofError, match=r"The closest: 1\.bias"):
        ties.owner("1.bia")


def test_dtensors():
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(build(), mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        assert gp.find_ties(model).groups == TIED
        passes(
            gp.check_ties(
                model, expected=TIED, optimizer=torch.optim.SGD(model.parameters()), checkpoint=model.state_dict()
            )
        )
        model.head.weight = nn.Parameter(model.embed.weight.detach())
        assert [f.kind for f in gp.check_ties(model).findings] == ["half-tie"]
        model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
        assert [f.kind for f in gp.check_ties(model, expected=TIED).findings] == ["lost-tie"]
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("way", ["assign", "copy", "meta"])
def test_restore(way):
    model = build()
    ties, state = gp.find_ties(model), copy.deepcopy(model.state_dict())
    if way == "copy":
        model.head = copy.deepcopy(model.head)
    else:
        model = model if way == "assign" else model.to("meta")
        model.load_state_dict(
            {k: v for k, v in state.items() if way == "assign" or k != "embed.weight"}, strict=False, assign=True
        )
    assert not gp.check_ties(model, expected=ties)
    ties.restore(model)
    assert model.head.weight is model.embed.weight and torch.equal(model.head.weight, state["head.weight"])


def test_restore_refuses_to_lose_values():
    model = build()
    model.layers[1].mlp_norm.weight = model.layers[0].mlp_norm.weight
    ties = gp.find_ties(model)
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    second = model.layers[1].mlp_norm.weight = nn.Parameter(torch.ones(128))
    for keep, words in (
        (None, "differ by"),
        ("head.weight", "differ by"),
        ("norm.weight", "none of these"),
        (TIED[0], "Choose one"),
    ):
        with pytest.raises(gp.GradproofError, match=words):
            ties.restore(model, keep)
    assert model.head.weight is not model.embed.weight
    ties.restore(model, keep="layers.1.mlp_norm.weight")
    assert model.layers[0].mlp_norm.weight is second and model.head.weight is model.embed.weight


def test_restore_a_transposed_view():
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3))
    model[1].weight = nn.Parameter(model[0].weight.T)
    ties = gp.find_ties(model)
    model.double()
    assert gp.find_ties(model).groups == []
    ties.restore(model)
    assert gp.find_ties(model).groups == ties.groups and torch.equal(model[1].weight, model[0].weight.T)
