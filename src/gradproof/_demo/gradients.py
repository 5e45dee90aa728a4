"""Models with wrong gradients. Findings point into this file, as they would into a user's."""

from typing import Any

import torch
from torch import Tensor, nn

from gradproof._check import check
from gradproof._gradients import check_gradients
from gradproof._report import Report

WIDTH, VOCABULARY = 64, 256


class FusedSiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x: Tensor = ctx.saved_tensors[0]
        gate = x.sigmoid()
        return 1.01 * grad * gate * (1 + x * (1 - gate))


class FusedActivation(nn.Module):
    def forward(self, x: Tensor) -> Any:
        return FusedSiLU.apply(x)  # type: ignore[no-untyped-call]


class DetachedNorm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * x.square().mean(-1, keepdim=True).rsqrt().detach()


class BagMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(table, ids)
        return table[ids].mean(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        table, ids = ctx.saved_tensors
        return torch.zeros_like(table).index_add_(0, ids.flatten(), grad.repeat_interleave(ids.shape[1], 0)), None


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        result: Tensor = grad * ctx.saved_tensors[0].cos()
        result[731, 42] *= 1.01
        return result


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm: nn.Module = nn.RMSNorm(WIDTH, 1e-5)
        self.attention = nn.MultiheadAttention(WIDTH, 4, dropout=0.1, batch_first=True)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.act: nn.Module = nn.SiLU()
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Any:
        h = self.norm(x)
        return x + self.attention(h, h, h, need_weights=False)[0] + self.down(self.act(self.up(h)))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(4)))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids: Tensor) -> Any:
        return self.head(self.layers(self.embed(ids)))


def _check_transformer(swaps: dict[str, nn.Module]) -> Report:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, ids = Transformer().bfloat16(), torch.randint(VOCABULARY, (4, 32))
    for site, module in swaps.items():
        model.set_submodule(site, module)
    return check(model, ids)


def healthy() -> Report:
    return _check_transformer({})


def activation() -> Report:
    return _check_transformer({"layers.2.act": FusedActivation()})


def detached() -> Report:
    return _check_transformer({"layers.1.norm": DetachedNorm()})


def bag() -> Report:
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(2000, WIDTH, generator=generator, requires_grad=True)
    return check_gradients(BagMean.apply, (table, torch.randint(2000, (256, 8), generator=generator)))


def needle() -> Report:
    x = torch.randn(1000, 1000, generator=torch.Generator().manual_seed(0), requires_grad=True)
    return check_gradients(Sine.apply, x)
