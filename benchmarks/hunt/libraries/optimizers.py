"""Optimizers, which are watched in a small training loop."""

import inspect
from functools import partial

import torch

from benchmarks.hunt import trials
from benchmarks.hunt.subjects import NoInputError, Subject, public


def usable(optimizer):
    if not trials.train(optimizer).isfinite().all():
        raise NoInputError("the loss is not finite")
    return optimizer


def optimizers(module):
    classes = {each: name for name, each in public(module) if inspect.isclass(each)}
    return [
        Subject(name, partial(usable, each), "optimizer")
        for each, name in classes.items()
        if issubclass(each, torch.optim.Optimizer)
    ]


def pytorch_optimizer():
    import pytorch_optimizer

    return optimizers(pytorch_optimizer)


def torch_optimizer():
    import torch_optimizer

    return optimizers(torch_optimizer)
