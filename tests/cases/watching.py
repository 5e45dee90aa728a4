"""A small training loop whose every part can be replaced, and ways to watch one."""

import contextlib
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import gradproof as gp


def watched(loop, *args, **options):
    """The report of a quiet watch. An error inside the watcher would only make it inconclusive, so that is raised."""
    with gp.watch(on_finding="quiet", **options) as watcher:
        loop(*args)
    assert "An error inside" not in str(watcher.report), watcher.report
    assert not torch.overrides._get_current_function_mode_stack()
    return watcher.report


def kinds(findings):
    return [finding.kind for finding in findings]


def is_quiet(report):
    assert (report.verdict, report.warnings) == ("pass", []), str(report)
    return True


def net(outputs=4, **middle):
    return nn.Sequential(OrderedDict(body=nn.Linear(8, 16), **middle, act=nn.Tanh(), head=nn.Linear(16, outputs)))


def batches(count, rows=6):
    source = torch.Generator().manual_seed(torch.initial_seed() + 1)
    for _ in range(count):
        x = torch.randn(rows, 8, generator=source)
        yield x, x[:, :4].argmax(1)


def train(model=None, optimizer=None, *, steps=14, loss=F.cross_entropy, before=None, between=None, forward=None):
    """`before(step)` runs ahead of each forward, and `between(step)` after each backward. Returns the model."""
    model = model or net()
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(batches(steps)):
        if before:
            before(step)
        optimizer.zero_grad()
        loss((forward or model)(x), y).backward()
        if between:
            between(step)
        optimizer.step()
    return model


def final_bits(loop, watch):
    """The weights and buffers that the optimizers of a loop leave, and the state of the generator."""
    optimizers = {}

    def keep(optimizer, args, kwargs):
        optimizers[id(optimizer)] = optimizer

    torch.manual_seed(0)
    context = gp.watch(on_finding="quiet") if watch else contextlib.nullcontext()
    with context, register_optimizer_step_post_hook(keep):
        model = loop()
    tensors = [tensor for each in optimizers.values() for group in each.param_groups for tensor in group["params"]]
    tensors += list(model.buffers()) if isinstance(model, nn.Module) else []
    return [each.detach().flatten().view(torch.uint8).tolist() for each in [*tensors, torch.get_rng_state()]]
