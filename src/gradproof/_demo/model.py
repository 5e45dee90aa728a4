"""The healthy model into which the demo plants its bugs."""

from typing import Any

from torch import Tensor, nn

WIDTH = 64
VOCABULARY = 256
NORM_EPS = 1e-5
_DROPOUT = 0.1


class Layer(nn.Module):
    """Attention and an MLP side by side, after one norm."""

    def __init__(self) -> None:
        super().__init__()
        self.norm: nn.Module = nn.RMSNorm(WIDTH, NORM_EPS)
        self.attention = nn.MultiheadAttention(WIDTH, 4, dropout=_DROPOUT, batch_first=True)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.act: nn.Module = nn.SiLU()
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Any:
        normed = self.norm(x)
        attended, _ = self.attention(normed, normed, normed, need_weights=False)
        return x + attended + self.down(self.act(self.up(normed)))


class Transformer(nn.Module):
    """A small language model whose head is tied to its embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(4)))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids: Tensor) -> Any:
        return self.head(self.layers(self.embed(ids)))
