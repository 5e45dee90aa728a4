"""A model whose answer for one row depends on the rest of the batch."""

import torch
from torch import Tensor, nn

from gradproof._demo.model import VOCABULARY, Transformer
from gradproof._invariants import check_invariants
from gradproof._report import Report


class WholeBatchNorm(nn.Module):
    """An RMS norm that takes its mean over everything, and not over the last dim."""

    def forward(self, x: Tensor) -> Tensor:
        return x * x.square().mean().rsqrt()


def norm_across_rows() -> Report:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = Transformer().eval()
        ids = torch.randint(VOCABULARY, (4, 16))
    model.set_submodule("layers.1.norm", WholeBatchNorm())
    return check_invariants(model, ids, expect=["batch"])
