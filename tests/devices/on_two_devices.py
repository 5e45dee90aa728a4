"""Models that lie on the CPU and on the stand-in at once. `test_two_devices.py` runs this in a process of its own."""

import copy
from contextlib import nullcontext

import accelerate
import pytest
import torch
from torch import nn

import gradproof as gp
from tests.cases import decoder
from tests.cases.tools import mlp, only_finding, passes, randn, scaled
from tests.devices import stand_in
from tests.devices.stand_in import DEVICE


def healthy():
    torch.manual_seed(0)
    return mlp(nn.LayerNorm(16), torch.tanh)


def by_hand(model, folder):
    """The last three layers are on the device, and so is the output."""
    for layer in model[2:]:
        layer.to(DEVICE)
    model[2].register_forward_pre_hook(lambda module, args: args[0].to(DEVICE))
    return model


def dispatched(model, folder):
    """The CPU computes the first two layers, and the device the rest."""
    places = {str(index): "cpu" if index < 2 else DEVICE for index in range(len(model))}
    return accelerate.dispatch_model(model, places, main_device="cpu")


def partly_offloaded(model, folder):
    places = {"0": DEVICE, "1": "cpu", "2": "disk", "3": DEVICE, "4": "cpu"}
    return accelerate.dispatch_model(model, places, offload_dir=folder)


def offloaded(model, folder):
    return accelerate.cpu_offload(model, DEVICE, offload_buffers=True)


spreads = pytest.mark.parametrize("spread", [by_hand, dispatched, partly_offloaded, offloaded])


@pytest.fixture(autouse=True)
def what_the_stand_in_lacks(monkeypatch):
    """It has no allocator whose cache accelerate could empty, and its `remainder` takes no Python number."""
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    for name in ("remainder", "__mod__"):
        monkeypatch.setattr(torch.Tensor, name, lambda x, number: torch.remainder(x, x.new_full((), number)))


@pytest.fixture(params=["with float64", "without"])
def either_device(request):
    with stand_in.with_float64() if request.param == "with float64" else nullcontext():
        yield


@spreads
def test_gradients(spread, either_device, tmp_path):
    model, x = spread(healthy(), tmp_path), randn(4, 16)
    passes(gp.check(model, x))
    passes(gp.check_gradients(model, x, order=2))
    model[3].function = scaled(1.01)
    assert only_finding(gp.check(model, x)).site == "3"


@spreads
@pytest.mark.parametrize("order", [1, -1])
def test_compare(spread, order, either_device, tmp_path):
    model, x = spread(healthy(), tmp_path), randn(4, 16)
    pair = (healthy(), model)[::order]
    passes(gp.compare(*pair, x))
    model[3].function = lambda x: scaled(1.01)(x.tanh())
    assert [finding.site for finding in gp.compare(*pair, x).findings] == ["3"]


@pytest.mark.parametrize("spread", [partly_offloaded, offloaded])
def test_a_wrong_eps_on_the_other_device(spread, either_device, tmp_path):
    model = spread(healthy(), tmp_path)
    model[1].eps = 1e-4
    assert only_finding(gp.compare(healthy(), model, randn(4, 16)), "different-code").site == "1"


@spreads
def test_compare_across_dtypes(spread, either_device, tmp_path):
    passes(gp.compare(healthy(), spread(healthy().bfloat16(), tmp_path), randn(4, 16)))


@spreads
def test_invariants(spread, either_device, tmp_path):
    model, x = spread(healthy(), tmp_path), randn(4, 6, 16)
    passes(gp.check_invariants(model, x, expect=["batch", "causal", "reload", "repeat"]))
    model[3].function = lambda x: x + x.mean(0).tanh()
    assert [finding.site for finding in gp.check_invariants(model, x, expect="batch").findings] == ["3"]


@spreads
def test_a_recomputed_layer_is_moved_again(spread, tmp_path):
    passes(gp.check_invariants(spread(healthy(), tmp_path), randn(4, 6, 16), expect="checkpointing"))


def test_an_offloaded_tie_gets_the_gradient_of_both_uses(either_device):
    model, ids = accelerate.cpu_offload(decoder.build(), DEVICE), decoder.tokens(length=8)
    passes(gp.check(model, ids))
    passes(gp.compare(decoder.build(), model, ids))
    assert all(weight.is_meta for weight in model.parameters())


def test_offloaded_running_statistics_are_updated_as_resident_ones(either_device):
    model, x = mlp(nn.BatchNorm1d(16)), randn(8, 16)
    passes(gp.compare(model, offloaded(copy.deepcopy(model), None), x))
