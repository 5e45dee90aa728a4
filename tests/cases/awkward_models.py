"""Random models from parts that hide faults, each with many places where one can be planted."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cases.tools import scaled

WIDTH = 6


def _hooked(x):
    x = x.clone()
    if x.requires_grad:
        x.register_hook(lambda grad: 1.02 * grad)
    return x.clone()  # on the spot's own output, a hook would belong to the code around it just as well


BACKWARD_FAULTS = {
    "1% too large": scaled(1.01),
    "the sign": scaled(-1.0),
    "a hook": _hooked,
    "half detached": lambda x: (x + x.detach()) / 2,
}
FORWARD_FAULTS = {"1% too large forward": lambda x: 1.01 * x, "shifted": lambda x: x + 0.01}


class Spot(nn.Module):
    """An activation with room for a fault. Some have a custom backward, which is right."""

    def __init__(self, draw):
        super().__init__()
        self.act = draw.choice([torch.tanh, F.gelu, F.silu, torch.sin])
        self.then = scaled(1.0) if draw.random() < 0.2 else torch.clone

    def forward(self, x):
        return self.then(self.act(x))


class Wrapper(nn.Module):
    def __init__(self, inner, draw):
        super().__init__()
        self.inner = inner
        self.variant = draw.random() < 0.5


class ZeroBranch(Wrapper):
    def __init__(self, inner, draw):
        super().__init__(inner, draw)
        self.out = nn.Linear(WIDTH, WIDTH, bias=self.variant)
        for weight in self.out.parameters():
            nn.init.zeros_(weight)

    def forward(self, x):
        return x + self.out(self.inner(x))


class ZeroGate(Wrapper):
    def __init__(self, inner, draw):
        super().__init__(inner, draw)
        self.gate = nn.Parameter(torch.zeros(() if self.variant else WIDTH))

    def forward(self, x):
        return x + self.gate.tanh() * self.inner(x)


class SwitchedOff(Wrapper):
    """A branch that is masked out, or that ends in a dead ReLU."""

    def __init__(self, inner, draw):
        super().__init__(inner, draw)
        self.register_buffer("mask", torch.zeros(WIDTH))

    def forward(self, x):
        return x + (self.mask * self.inner(x) if self.variant else F.relu(self.inner(x) - 1e3))


class Unused(Wrapper):
    """A branch whose result is dropped, or that never runs."""

    def forward(self, x):
        if self.variant:
            self.inner(x)
        return x * 1.5


class Checkpointed(Wrapper):
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.variant and x.requires_grad)


class Frozen(Wrapper):
    def __init__(self, inner, draw):
        super().__init__(inner.requires_grad_(False), draw)

    def forward(self, x):
        return self.inner(x)


class MaskedAttention(Wrapper):
    def forward(self, x):
        h = self.inner(x)
        visible = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        if self.variant:
            return x + F.scaled_dot_product_attention(h[:, None], h[:, None], x[:, None], attn_mask=visible)[:, 0]
        return x + (h @ h.mT + torch.where(visible, 0, -1e9)).softmax(-1) @ x


class Twice(Wrapper):
    def forward(self, x):
        return self.inner(self.inner(x))


WRAPPERS = [ZeroBranch, ZeroGate, SwitchedOff, Unused, Checkpointed, Frozen, MaskedAttention, Twice]

OUTPUTS = {
    "tensor": lambda y, out: y,
    "number": lambda y, out: {"y": y, "mean": y.mean().item(), "nothing": None},
    "array": lambda y, out: (y, y.detach().numpy().copy()),
    "integers": lambda y, out: [y.argmax(-1), y > 0, y],
    "sparse": lambda y, out: y.flatten(0, 1).to_sparse(),
    "distribution": lambda y, out: torch.distributions.Normal(y, y.square() + 1),
    "loss": lambda y, out: y.square().mean(),
    "written": lambda y, out: (out.copy_(y), y.detach().sum())[1],
}


def _part(draw, depth):
    if depth and draw.random() < 0.7:
        return draw.choice(WRAPPERS)(_chain(draw, depth - 1), draw)
    extra = draw.choice([nn.Identity, nn.Identity, lambda: nn.LayerNorm(WIDTH), lambda: nn.Dropout(0.2)])
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), Spot(draw), extra())


def _chain(draw, depth):
    return nn.Sequential(*(_part(draw, depth) for _ in range(draw.randint(1, 2))))


class AwkwardModel(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.body = nn.Sequential(_chain(draw, 2), _chain(draw, 1))
        self.head = nn.Linear(WIDTH, WIDTH)
        self.output = draw.choice(list(OUTPUTS))

    def forward(self, x, out):
        return OUTPUTS[self.output](self.head(self.body(x)), out)


def build(seed):
    """A healthy model, and its arguments."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model = AwkwardModel(draw)
    return model, (torch.randn(2, 3, WIDTH, requires_grad=draw.random() < 0.5), torch.zeros(2, 3, WIDTH))


def with_fault(model, seed, faults):
    """A copy with one of the faults at one of its spots, and the path of that."""
    draw, model = random.Random(f"fault {seed}"), copy.deepcopy(model)
    path, spot = draw.choice([(path, each) for path, each in model.named_modules() if isinstance(each, Spot)])
    spot.then = faults[draw.choice(list(faults))]
    return model, path
