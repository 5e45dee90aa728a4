"""Short training runs to record, and models that differ from their twins by rounding alone."""

import copy
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from tests.cases import decoder


def record_once(model, args, path, detail="full", **options):
    """One forward, and a backward from a seeded output gradient."""
    with gp.record(model, path, detail=detail, **options):
        output = model(*args)
        output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output))
    model.zero_grad()
    return path


class SplitLinear(nn.Linear):
    """A linear layer that sums in another order."""

    def forward(self, x):
        half = self.in_features // 2
        return F.linear(x[..., half:], self.weight[:, half:]) + F.linear(
            x[..., :half], self.weight[:, :half], self.bias
        )


def reordered(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = SplitLinear
    return model


class Language:
    """The decoder, cut to two layers."""

    @staticmethod
    def model():
        model = decoder.build(torch.initial_seed())
        model.layers = model.layers[:2]
        return model.train()

    @staticmethod
    def batch(generator):
        ids = torch.randint(decoder.VOCAB, (4, 17), generator=generator)
        return ids[:, :-1], ids[:, 1:]

    @staticmethod
    def loss(output, target):
        return F.cross_entropy(output.flatten(0, -2).float(), target.flatten())


class Classifier(Language):
    """Kinks, dropout, in-place operators, and a bias whose gradient is nothing but rounding."""

    @staticmethod
    def model():
        layers = [nn.Linear(32, 128), nn.BatchNorm1d(128), nn.ReLU(inplace=True), nn.Dropout(0.1)]
        return nn.Sequential(*layers, nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))

    @staticmethod
    def batch(generator):
        x = torch.randn(64, 32, generator=generator)
        return x, x[:, :10].argmax(1)


class Encoder(Language):
    """Torch's own layers, whose attention has a key bias without a gradient."""

    @staticmethod
    def model():
        layers = [nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True) for _ in range(2)]
        return nn.Sequential(nn.Embedding(decoder.VOCAB, 32), *layers, nn.Linear(32, decoder.VOCAB))


class Regression:
    """It converges, so that its gradients become small beside its outputs."""

    @staticmethod
    def model():
        return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

    @staticmethod
    def batch(generator):
        x = torch.randn(32, 8, generator=generator)
        return x, 3 + 0.01 * x[:, :1]

    @staticmethod
    def loss(output, target):
        return F.mse_loss(output.float(), target)


class Convolution(Language):
    @staticmethod
    def model():
        stem = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()]
        return nn.Sequential(nn.Linear(12, 12), *stem, nn.Linear(200, 10))

    @staticmethod
    def batch(generator):
        return torch.randn(8, 3, 12, 12, generator=generator), torch.randint(10, (8,), generator=generator)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(32, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(4))

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            result = result.index_add(0, rows, (expert(x[rows]) * weights[rows, slots, None]).to(x))
        return result


class Mixture(Classifier):
    @staticmethod
    def model():
        return nn.Sequential(nn.Linear(32, 32), Experts(), nn.LayerNorm(32), nn.Linear(32, 10))


TASKS = [Language, Classifier, Encoder, Regression, Convolution, Mixture]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


def train(
    task, model, path, *, length=20, optimizer=adamw, autocast=None, skip=None, parts=1, clip=None, each=None, **options
):
    """Train a copy of the model, recorded unless `path` is None. `each(model, step)` runs before every step."""
    model = copy.deepcopy(model)
    optimizer, generator = optimizer(model), torch.Generator().manual_seed(1)
    first, losses = next(model.parameters()), []
    with (
        torch.random.fork_rng(devices=[]),
        gp.record(model, path, optimizer=optimizer, **options) if path else nullcontext(),
    ):
        torch.manual_seed(2)
        for step in range(length):
            if each is not None:
                each(model, step)
            if step == skip:
                task.batch(generator)
            x, target = (
                t.to(first if t.is_floating_point() and i == 0 else first.device)
                for i, t in enumerate(task.batch(generator))
            )
            optimizer.zero_grad()
            for piece, wanted in zip(x.chunk(parts), target.chunk(parts), strict=True):
                with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
                    loss = task.loss(model(piece), wanted) / parts
                loss.backward()
                losses.append(loss.item())
            if clip is not None:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return path or (losses, model.state_dict())
