"""Forward plus backward of `gp.ops.embedding_bag`, beside torch's and beside gather, multiply and sum.

Run `python -m benchmarks.embedding_bag`. The two sides of a row take turns, and the ratio is the median of their pairs.
"""

import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F

import gradproof as gp
from benchmarks import aims

ROWS, WIDTH, BAGS, LENGTH = 100_000, 128, 2048, 64
PAIRS = 21


def gathered_mean(indices, table, weights):
    return (F.embedding(indices, table) * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)


def step(function, leaves, seed):
    start = time.perf_counter()
    torch.autograd.grad(function(), leaves, seed)
    return time.perf_counter() - start


def largest_allocation(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    return max(event.self_cpu_memory_usage for event in profile.events()) / 2**20


def row(label, dtype, combiner, weighted, sparse=False, aim=1.1):
    torch.manual_seed(0)
    table, seed = torch.randn(ROWS, WIDTH, dtype=dtype, requires_grad=True), torch.randn(BAGS, WIDTH, dtype=dtype)
    indices = torch.randint(ROWS, (BAGS, LENGTH))
    weights = torch.rand(BAGS, LENGTH, dtype=dtype).add_(0.1).requires_grad_() if weighted else None
    ours = partial(gp.ops.embedding_bag, indices, table, weights=weights, combiner=combiner, sparse=sparse)
    name, peer = (
        "torch",
        partial(F.embedding_bag, indices, table, mode=combiner, per_sample_weights=weights, sparse=sparse),
    )
    if weighted and combiner == "mean":
        name, peer = "gather, multiply, sum", partial(gathered_mean, indices, table, weights)
    works = [partial(step, function, [table] + [weights] * weighted, seed) for function in (ours, peer)]
    pairs = [[work() for work in works] for _ in range(PAIRS + 2)][2:]
    mine, theirs = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    ratio = statistics.median(a / b for a, b in pairs)
    sizes = " and ".join(f"{largest_allocation(work):.0f}" for work in works)
    print(f"| {label} | {mine:.0f} ms | {name}: {theirs:.0f} ms | {ratio:.2f} | {sizes} MiB |", flush=True)
    aims.hold(f"The embedding bag's time for {label}, against {name},", ratio, most=aim)


def main():
    print("| Mode | Ours | Peer | Ours / peer | Largest allocation |\n| --- | --- | --- | --- | --- |")
    row("sum", torch.float32, "sum", False)
    row("weighted sum", torch.float32, "sum", True)
    row("mean", torch.float32, "mean", False)
    row("max", torch.float32, "max", False)
    row("sum, sparse gradient", torch.float32, "sum", False, sparse=True)
    row("weighted mean", torch.float32, "mean", True, aim=1 / 3)
    row("sum in bfloat16", torch.bfloat16, "sum", False, aim=1.5)  # torch's backward sums in bfloat16


if __name__ == "__main__":
    main()
