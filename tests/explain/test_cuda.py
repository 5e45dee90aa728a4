"""Explanations and ties on a GPU. Run with `make test-cuda`."""

import copy

import pytest
import torch
from torch import nn

import gradproof as gp
from tests.cases.decoder import build, tokens
from tests.cases.tools import Apply, passes

pytestmark = pytest.mark.cuda


def test_a_recurrent_model_explains_as_on_the_cpu():
    model = nn.Sequential(nn.Embedding(30, 8), nn.LSTM(8, 8, batch_first=True), Apply(lambda y: y[0]), nn.Linear(8, 3))
    ids = torch.randint(30, (5, 7))
    cpu, gpu = gp.explain(model, ids), gp.explain(copy.deepcopy(model).cuda(), ids.cuda())
    assert gpu.converged and torch.allclose(gpu.attributions["0"].cpu(), cpu.attributions["0"], atol=2e-3) and str(gpu)


def test_real_lack_of_memory():
    total = torch.cuda.get_device_properties(0).total_memory

    def hungry(x):
        torch.empty(len(x) * total // 20, dtype=torch.uint8, device="cuda")
        return x.tanh().sum(1)

    result = gp.explain(hungry, torch.randn(64, 4, device="cuda"))
    assert result.converged and "halved" in " ".join(result.report.notes)


def test_ties_on_the_gpu():
    model = build().cuda()
    passes(gp.check_ties(model, expected=build(), checkpoint=build().state_dict(), args=tokens().cuda()))
    model.load_state_dict(model.state_dict(), assign=True)
    assert gp.check_ties(model).findings[0].kind == "half-tie"
