"""A model against its port."""

import copy

import torch
from torch import nn

from gradproof._compare import compare
from gradproof._demo.gradients import VOCABULARY, WIDTH, Transformer
from gradproof._report import Report


def _compare_with_copy(eps: float) -> Report:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        reference, ids = Transformer(), torch.randint(VOCABULARY, (4, 32))
    port = copy.deepcopy(reference)
    port.set_submodule("layers.2.norm", nn.RMSNorm(WIDTH, eps))
    return compare(reference, port.bfloat16(), ids)


def cast() -> Report:
    return _compare_with_copy(eps=1e-5)


def epsilon() -> Report:
    return _compare_with_copy(eps=1e-6)
