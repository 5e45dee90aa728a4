"""Models with wrong gradients. Findings point into this file, as they would into a user's."""

from typing import Any

import torch
from torch import Tensor, nn

from gradproof._check import check
from gradproof._demo.model import VOCABULARY, WIDTH, Transformer
from gradproof._gradients import check_gradients
from gradproof._report import Report

ONE_PERCENT_OFF = 1.01


class FusedSiLU(torch.autograd.Function):
    """SiLU, with a backward that is 1% too large."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x: Tensor = ctx.saved_tensors[0]
        gate = x.sigmoid()
        return ONE_PERCENT_OFF * grad * gate * (1 + x * (1 - gate))


class FusedActivation(nn.Module):
    """`FusedSiLU` as a module."""

    def forward(self, x: Tensor) -> Any:
        return FusedSiLU.apply(x)  # type: ignore[no-untyped-call]


class DetachedNorm(nn.Module):
    """An RMS norm whose scale gets no gradient."""

    def forward(self, x: Tensor) -> Tensor:
        return x * x.square().mean(-1, keepdim=True).rsqrt().detach()


class BagMean(torch.autograd.Function):
    """The mean of each bag of rows, with a backward that does not divide by the size of the bag."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(table, ids)
        return table[ids].mean(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        table, ids = ctx.saved_tensors
        per_row = grad.repeat_interleave(ids.shape[1], 0)
        return torch.zeros_like(table).index_add_(0, ids.flatten(), per_row), None


class Sine(torch.autograd.Function):
    """The sine, with a backward that is wrong in a single element."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        result: Tensor = grad * ctx.saved_tensors[0].cos()
        result[731, 42] *= ONE_PERCENT_OFF
        return result


def _check_transformer(swaps: dict[str, nn.Module]) -> Report:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = Transformer().bfloat16()
        ids = torch.randint(VOCABULARY, (4, 32))
    for site, module in swaps.items():
        model.set_submodule(site, module)
    return check(model, ids)


def healthy() -> Report:
    return _check_transformer({})


def wrong_activation() -> Report:
    return _check_transformer({"layers.2.act": FusedActivation()})


def detached_norm() -> Report:
    return _check_transformer({"layers.1.norm": DetachedNorm()})


def bag_without_mean() -> Report:
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(2000, WIDTH, generator=generator, requires_grad=True)
    return check_gradients(BagMean.apply, (table, torch.randint(2000, (256, 8), generator=generator)))


def one_wrong_element() -> Report:
    x = torch.randn(1000, 1000, generator=torch.Generator().manual_seed(0), requires_grad=True)
    return check_gradients(Sine.apply, x)
