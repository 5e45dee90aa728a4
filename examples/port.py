"""A model, and a renamed bfloat16 port with one wrong eps.

Try `gradproof compare examples/port.py:reference examples/port.py:port --html report.html`.
"""

from collections import OrderedDict

import torch
from torch import nn


def layer(names):
    parts = nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)
    return nn.Sequential(OrderedDict(zip(names, parts, strict=True)))


def reference():
    torch.manual_seed(0)
    return nn.Sequential(*(layer(["norm", "up", "act", "down"]) for _ in range(6))), (torch.randn(4, 32, 64),)


def port():
    torch.manual_seed(0)
    model = nn.Sequential(OrderedDict(blocks=nn.Sequential(*(layer(["ln", "fc1", "gelu", "fc2"]) for _ in range(6)))))
    model.blocks[2].ln.eps = 1e-6
    return model.bfloat16(), ()
