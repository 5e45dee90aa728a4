"""A plain training loop that knows nothing of gradproof.

gradproof record --steps 0-9 --out run-a examples/train.py
gradproof record --steps 0-9 --out run-b examples/train.py --decay-norms
gradproof diff run-a run-b
"""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--decay-norms", action="store_true")
options = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 10))
groups = [
    {"params": [*model[0].parameters(), *model[3].parameters()]},
    {"params": model[1].parameters(), "weight_decay": 0.01 if options.decay_norms else 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=1e-3)

for _ in range(20):
    x = torch.randn(16, 32)
    loss = nn.functional.cross_entropy(model(x), x[:, :10].argmax(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"last loss: {loss:.4f}")
