"""A small transformer trained in each parallel layout, healthy or with one planted fault.

`launch` starts real gloo processes, which meet through a file and talk over the loopback interface.
"""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from tests.cases.awkward_cases import custom

VOCABULARY, WIDTH, HEAD, LENGTH, BATCH = 97, 64, 16, 24, 8
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
GLOO_SUMS_FOR_AN_AVERAGE = torch.__version__ < "2.9"


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.up, self.act, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(self.act(self.up(self.norm2(x))))


class Model(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.embed, self.position = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList([Block(), Block()])
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, labels=None, count=None):
        x = self.embed(ids) + self.position(torch.arange(ids.shape[1], device=ids.device))
        for layer in self.layers:
            x = layer(x)
        logits = self.head(self.norm(x))
        if count is not None:
            return loss_of(logits, labels) * labels.numel() / count
        return logits if labels is None else loss_of(logits, labels)


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


@dataclass(frozen=True)
class Run:
    """One training run.

    `layout` is "single", "ddp", "fsdp", "hsdp", "tp", "sp" (with sequence parallelism), "fsdp+tp", "manual" (its own
    all-reduce of gradients) or "by hand" (tensor parallelism without DTensor).
    """

    layout: str = "single"
    detail: str = "full"
    autocast: bool = False
    fault: str | None = None
    variant: str | None = None
    steps: int = 5

    @property
    def name(self):
        return "-".join(str(value) for value in asdict(self).values())


def tensor_parallel(model, mesh, run):
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

    for number, layer in enumerate(model.layers):
        plan = {name: ColwiseParallel() for name in ("attention.q", "attention.k", "attention.v", "up")}
        plan |= {"attention.out": RowwiseParallel(), "down": RowwiseParallel()}
        if number == 1 and (run.fault == "all-reduce" or run.variant == "late all-reduce"):
            plan["down"] = RowwiseParallel(output_layouts=Partial())
        if run.layout == "sp":
            from torch.distributed.tensor.parallel import PrepareModuleInput

            parallelize_module(
                layer.norm2, mesh, PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
            )
            plan |= {"norm2": SequenceParallel(), "up": ColwiseParallel(input_layouts=Shard(1))}
        parallelize_module(layer, mesh, plan)
    if run.variant == "late all-reduce":
        last = model.layers[1]

        def forward(x):
            x = x + last.attention(last.norm1(x))
            term = last.down(last.act(last.up(last.norm2(x))))
            total = term.detach().clone()
            dist.all_reduce(total)
            return x + term + (total - term.detach())

        last.forward = forward
    if run.fault == "tie":
        parallelize_module(
            model,
            mesh,
            {"embed": RowwiseParallel(input_layouts=Replicate()), "head": ColwiseParallel(output_layouts=Replicate())},
        )


def wrapped(model, run, device):
    """The model to call, this rank's place among the data-parallel ones, and their number."""
    if run.layout == "single":
        return model, 0, 1
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    rank, size = dist.get_rank(), dist.get_world_size()
    shape = (size // 2, 2) if run.layout in ("fsdp+tp", "hsdp") else (size,)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("outer", "inner")[: len(shape)])
    if run.layout == "by hand":
        for layer in model.layers:
            layer.up.weight, layer.up.bias = (nn.Parameter(p.data.chunk(size)[rank]) for p in layer.up.parameters())
            layer.down.weight = nn.Parameter(layer.down.weight.data.chunk(size, 1)[rank].clone())
            layer.up.register_forward_pre_hook(lambda _, args: custom(torch.clone, lambda x, g: summed(g))(args[0]))
            join = torch.clone if run.fault == "all-reduce" else summed
            layer.down.forward = lambda x, d=layer.down, join=join: (
                custom(join, lambda x, g: g)(x @ d.weight.T) + d.bias
            )
        return model, 0, 1
    if run.layout == "ddp":
        if run.fault == "sync":
            nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
                model, ["layers.0.up.weight"]
            )
        model = nn.parallel.DistributedDataParallel(model)
        if run.fault == "sum":
            model.register_comm_hook(
                None,
                lambda _, bucket: (
                    dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])
                ),
            )
    if run.layout in ("tp", "sp"):
        tensor_parallel(model, mesh, run)
        return model, 0, 1
    if run.layout == "fsdp+tp":
        tensor_parallel(model, mesh["inner"], run)
        mesh, rank, size = mesh["outer"], rank // 2, size // 2
    if "sdp" in run.layout:
        for part in [*model.layers, model]:
            fully_shard(part, mesh=mesh)
            if GLOO_SUMS_FOR_AN_AVERAGE and run.variant != "gloo's average":
                part.set_force_sum_reduction_for_comms(True)
    return model, rank, size


def summed(tensor):
    dist.all_reduce(tensor := tensor.clone())
    return tensor


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def clip(parameters, own_norm):
    norms = [
        p.grad.full_tensor() if hasattr(p.grad, "full_tensor") and not own_norm else local(p.grad) for p in parameters
    ]
    factor = (0.2 / torch.stack([norm.norm() for norm in norms]).norm()).clamp(max=1)
    for parameter in parameters:
        local(parameter.grad).mul_(factor)


def train(run, folder, device="cpu"):
    torch.manual_seed(0)
    plain = Model(tied=run.variant == "tied" or run.fault == "tie").to(device)
    model, rank, size = wrapped(plain, run, device)
    if run.fault == "init" and dist.get_rank() == 1:
        local(plain.layers[1].norm1.weight.data).add_(0.01 * torch.randn(1, device=device))
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=2e-3 if run.fault == "lr" and dist.get_rank() == 1 else 1e-3, foreach=False
    )
    data = torch.randint(VOCABULARY, (run.steps, BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(1)).to(
        device
    )
    with gp.record(model, Path(folder, run.name), optimizer=optimizer, detail=run.detail):
        for step, batch in enumerate(data):
            rows = batch[: BATCH - (run.variant == "uneven")].tensor_split(size)[0 if run.fault == "batch" else rank]
            ids, labels = rows[:, :-1], rows[:, 1:]
            with torch.autocast(device, torch.bfloat16, enabled=run.autocast):
                if not (run.variant or "").endswith("count"):
                    loss = model(ids, labels) if run.variant == "own loss" else loss_of(model(ids), labels)
            if run.variant == "token count":  # as transformers' Trainer does it
                loss = model(ids, labels, torch.tensor(BATCH * LENGTH)) * size
            if run.variant == "own count":
                loss = model(ids, labels, torch.tensor(labels.numel()))
            if run.variant == "uneven":
                loss = loss * len(rows) * size / (BATCH - 1)
            if run.fault == "nan" and step == 1 and dist.get_rank() == 1:
                loss = loss * torch.nan
            (loss / size if run.variant == "shares" else loss).backward()
            for name, parameter in model.named_parameters() if run.layout == "manual" else ():
                if run.fault != "sync" or name != "layers.0.up.weight":
                    dist.all_reduce(parameter.grad)
                    parameter.grad /= 1 if run.fault == "sum" or run.variant == "shares" else size
            with torch.no_grad():
                clip(list(model.parameters()), own_norm=run.fault == "clip") if run.variant != "unclipped" else None
            if run.fault == "crash" and step == 2 and dist.get_rank() == 1:
                raise MemoryError
            if run.fault == "moments" and step == 1 and dist.get_rank() == 1:
                optimizer.state.clear()
            optimizer.step()
            optimizer.zero_grad()
            if run.fault == "crash" and step == 2:
                return
            if run.variant == "validation":
                with torch.no_grad():
                    model(batch[:, :-1].repeat(8, 1))


def launch(size, target, *words):
    """Run `module:function` with some words on each of `size` ranks."""
    import tempfile

    with tempfile.TemporaryDirectory() as meeting:
        command = [sys.executable, "-m", "tests.cases.parallel", meeting, str(size), target, *map(str, words)]
        logs = [Path(meeting, f"{rank}.log") for rank in range(size)]
        with contextlib.ExitStack() as stack:
            ranks = []
            for rank, log in enumerate(logs):
                env, file = os.environ | LOOPBACK | {"TEST_RANK": str(rank)}, stack.enter_context(log.open("w"))
                ranks.append(
                    subprocess.Popen(command, env=env, cwd=Path(__file__).parents[2], stdout=file, stderr=file)
                )
                stack.callback(ranks[-1].kill)
            codes = [process.wait(600) for process in ranks]
        outputs = [log.read_text() for log in logs]
    assert not any(codes), "\n".join(output[-3000:] for output in outputs)
    return outputs


def record_all(size, runs, folder, device="cpu"):
    outputs = launch(size, "tests.cases.parallel:train_all", folder, json.dumps([asdict(run) for run in runs]), device)
    assert not any("gradproof could not" in output for output in outputs), outputs[0][-3000:]


def train_all(folder, runs, device):
    for fields in json.loads(runs):
        with contextlib.suppress(MemoryError):
            train(Run(**fields), folder, device)


def _rank_main(meeting, size, target, *words):
    import datetime
    import importlib

    rank, nccl = int(os.environ["TEST_RANK"]), "cuda" in words
    if nccl:
        torch.cuda.set_device(rank)
    store, timeout = dist.FileStore(f"{meeting}/store", int(size)), datetime.timedelta(seconds=120)
    dist.init_process_group("nccl" if nccl else "gloo", store=store, rank=rank, world_size=int(size), timeout=timeout)
    module, _, name = target.partition(":")
    getattr(importlib.import_module(module), name)(*words)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _rank_main(*sys.argv[1:])
