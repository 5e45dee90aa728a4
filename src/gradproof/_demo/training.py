"""A training loop with a mistake, under the watcher."""

import torch
from torch import nn

from gradproof._demo.model import VOCABULARY, WIDTH, Transformer
from gradproof._report import Report
from gradproof._watch import watch

_STEPS = 10
_CLASSES = 3


def head_replaced_too_late() -> Report:
    """The language model is fine-tuned as a classifier."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = Transformer()
        batches = torch.randint(VOCABULARY, (_STEPS, 4, 16))
        with watch(on_finding="quiet") as watcher:
            optimizer = torch.optim.AdamW(model.parameters())
            model.head = nn.Linear(WIDTH, _CLASSES)
            for ids in batches:
                nn.functional.cross_entropy(model(ids).mean(1), ids[:, 0] % _CLASSES).backward()
                optimizer.step()
                optimizer.zero_grad()
    return watcher.report
