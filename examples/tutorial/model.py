"""Estimates the mean of a sequence of digits. It has bugs on purpose: docs/tutorial.md finds and fixes them."""

import torch
from torch import nn


class LeanTanh(torch.autograd.Function):
    """A tanh that saves its output for the backward, and not its input."""

    @staticmethod
    def forward(ctx, x):
        y = x.tanh()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * (1 - y)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return x + LeanTanh.apply(self.linear(x))


class MeanPool(nn.Module):
    def forward(self, x, mask):
        return x.sum(1) / mask.sum(1, keepdim=True)


class Estimator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 16, padding_idx=10)
        self.block = Block()
        self.pool = MeanPool()
        self.head = nn.Linear(16, 1)

    def forward(self, digits, attention_mask):
        x = self.block(self.embed(digits))
        return self.head(self.pool(x, attention_mask)).squeeze(1)


def make_batch(rows):
    """Rows of 2 to 12 digits that are padded with the token 10, their mask, and the mean of each."""
    mask = torch.arange(12) < torch.randint(2, 13, (rows, 1))
    digits = torch.randint(10, (rows, 12))
    return digits.where(mask, 10), mask, (digits * mask).sum(1) / mask.sum(1)


def build():
    """What gradproof's commands ask for: the model, and the arguments of one call."""
    digits, mask, _ = make_batch(4)
    return Estimator(), (digits, mask)
