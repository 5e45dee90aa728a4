"""The same checks on a GPU. Run with `make test-cuda`."""

import pytest
import torch
from torch import nn

import gradproof as gp
from tests.cases.tools import Apply, only_finding, passes, randn, scaled

pytestmark = pytest.mark.cuda

MODELS = {
    "attention": lambda: nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0),
    "dropout": lambda: nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.2)),
    "convolution": lambda: nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.ReLU()),
    "lstm": lambda: nn.LSTM(32, 16),
    "atomic sums": lambda: Apply(
        lambda x: torch.zeros_like(x).index_add(0, torch.arange(len(x), device=x.device) % 2, x)
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_on_the_gpu(name, dtype):
    model, x = MODELS[name]().to("cuda", dtype), randn(64, 8, 32, dtype=dtype).cuda()
    state = torch.cuda.get_rng_state()
    passes(gp.check_gradients(model, x))
    assert only_finding(gp.check_gradients(lambda x: model(scaled(1.01)(x)), x)).names == ("args[0]",)
    assert torch.equal(state, torch.cuda.get_rng_state())
