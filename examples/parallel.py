"""A training script that runs in one process, or under torchrun with FSDP2. It knows nothing of gradproof.

With --clip-own-shards each rank clips by the norm of its own shards, a bug that trains almost as well.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8))
if size > 1:
    dist.init_process_group("gloo")
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    model.set_force_sum_reduction_for_comms(True)  # in torch 2.8, gloo sums when it is asked to average
optimizer = torch.optim.AdamW(model.parameters())
data = torch.Generator().manual_seed(1)

for _ in range(5):
    x, labels = torch.randn(32, 64, generator=data), torch.randint(8, (32,), generator=data)
    nn.functional.cross_entropy(model(x.chunk(size)[rank]), labels.chunk(size)[rank]).backward()
    if "--clip-own-shards" in sys.argv and size > 1:
        shards = [parameter.grad.to_local() for parameter in model.parameters()]
        factor = (0.5 / nn.utils.get_total_norm(shards)).clamp(max=1)
        for shard in shards:
            shard.mul_(factor)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()

if size > 1:
    dist.destroy_process_group()
