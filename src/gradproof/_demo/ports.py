"""A model against its port."""

import copy

import torch
from torch import nn

from gradproof._compare import compare
from gradproof._demo.model import NORM_EPS, VOCABULARY, WIDTH, Transformer
from gradproof._report import Report

_PORTED_EPS = 1e-6


def _compare_with_copy(eps: float) -> Report:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        reference = Transformer()
        ids = torch.randint(VOCABULARY, (4, 32))
    port = copy.deepcopy(reference)
    port.set_submodule("layers.2.norm", nn.RMSNorm(WIDTH, eps))
    return compare(reference, port.bfloat16(), ids)


def healthy_cast() -> Report:
    return _compare_with_copy(eps=NORM_EPS)


def changed_eps() -> Report:
    return _compare_with_copy(eps=_PORTED_EPS)
