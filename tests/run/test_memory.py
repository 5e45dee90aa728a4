"""Large tensors take other paths through memory than small ones, and must come out the same."""

import copy

import pytest
import torch

import gradproof as gp
from gradproof._numerics import measures
from gradproof._run import memory
from tests.cases import decoder
from tests.cases.tools import Apply, only_finding, passes, scaled


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(memory, "HUGE_BYTES", 8)
    monkeypatch.setattr(measures, "_PIECE", 500)


@pytest.mark.parametrize("shape", [(4001,), (1, 3, 2001), (2, 3000), (700, 3)], ids=str)
def test_pieces_cover_each_element_once(shape):
    a = torch.arange(torch.Size(shape).numel()).view(shape)
    parts = list(measures.pieces(a, -a))
    assert torch.equal(torch.cat([x.flatten() for x, _ in parts]), a.flatten())
    assert all(torch.equal(x, -y) and x.numel() <= 1000 for x, y in parts)
    assert measures.peak(-a.float()) == a.numel() - 1


def test_checks_tell_a_fault_from_its_twin():
    model, ids = decoder.build(), decoder.tokens(2, 6)
    model.layers = model.layers[:1]
    other = copy.deepcopy(model)
    passes(gp.check_gradients(other, ids))
    passes(gp.compare(model, other, ids))
    other.layers[0].mlp.act = Apply(lambda x: torch.nn.functional.silu(scaled(1.001)(x)))
    assert only_finding(gp.check_gradients(other, ids)).site == "layers.0.mlp.act"
    assert only_finding(gp.compare(model, other, ids), "different-gradient").site == "layers.0.mlp.act"
