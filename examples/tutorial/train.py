"""Trains the estimator. It has a bug on purpose: docs/tutorial.md finds and fixes it."""

import torch
from model import Estimator, make_batch
from torch.nn.functional import mse_loss

torch.manual_seed(0)
model = Estimator()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)

for step in range(151):
    digits, mask, means = make_batch(32)
    loss = mse_loss(model(digits, mask), means)
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss:.4f}")

model.eval()
for padding in (0, 500):
    digits = torch.tensor([[7, 9] + [10] * padding])
    print(f"mean of 7 and 9, with {padding} pads: {model(digits, digits != 10).item():.2f}")
