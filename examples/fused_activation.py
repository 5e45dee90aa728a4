"""A model with a hand-written activation. Try `gradproof check examples/fused_activation.py:broken`."""

import torch
from torch import nn


class FusedSiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, error):
        ctx.save_for_backward(x)
        ctx.error = error
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return (1 + ctx.error) * grad * gate * (1 + x * (1 - gate)), None


class Activation(nn.Module):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def forward(self, x):
        return FusedSiLU.apply(x, self.error)


def healthy(error=0.0):
    model = nn.Sequential(nn.Linear(32, 64), Activation(error), nn.Dropout(0.1), nn.Linear(64, 10))
    return model, (torch.randn(16, 32),)


def broken():
    return healthy(error=0.01)
