"""What recording costs each rank as a job grows from 1 to 4 processes.

Run `python -m benchmarks.distributed`. Each rank has a batch of its own size, and one thread. Where ranks outnumber
cores the clock says little, so the time is that which each rank's main thread spends on the CPU: a recorded step less
an unrecorded one, as the median of rounds that take turns.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import gradproof as gp
from benchmarks import aims
from tests.cases import parallel

ROUNDS, ROWS = 21, 4
SIZES = {"VOCABULARY": 4096, "WIDTH": 512, "HEAD": 64, "LENGTH": 128}
LAYOUTS = {"DDP": "ddp", "FSDP2": "fsdp", "tensor parallel": "tp"}


def measure(folder):
    """Runs on each rank."""
    vars(parallel).update(SIZES)
    found = {}
    for layout in LAYOUTS.values():
        torch.manual_seed(0)
        model = parallel.wrapped(parallel.Model(), parallel.Run(layout), "cpu")[0]
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        ids = torch.randint(SIZES["VOCABULARY"], (ROWS, SIZES["LENGTH"]))

        def step(model=model, optimizer=optimizer, ids=ids):
            dist.barrier()
            start = time.thread_time()
            model(ids, ids).backward()
            optimizer.step()
            optimizer.zero_grad()
            return time.thread_time() - start

        times = {"none": [], "sketch": [], "full": []}
        for _ in range(ROUNDS + 1):
            times["none"].append(step())
            for detail in ("sketch", "full"):
                with gp.record(model, Path(folder, layout, detail), optimizer=optimizer, detail=detail, overwrite=True):
                    times[detail].append(step())
        for detail in ("sketch", "full"):
            extra = statistics.median(a - b for a, b in zip(times[detail][1:], times["none"][1:], strict=True))
            steps = Path(folder, layout, detail).glob(
                "**/step-000000" if dist.get_world_size() == 1 else f"rank-{dist.get_rank():05d}/step-000000"
            )
            found[f"{layout} {detail}"] = extra, sum(file.stat().st_size for step in steps for file in step.iterdir())
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(found))


def main():
    results = {}
    for size in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            parallel.launch(size, "benchmarks.distributed:measure", folder)
            results[size] = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(size)]
    print("| Layout | Detail | 1 process | 2 | 4 | 4 / 1, time | 4 / 1, bytes |\n|" + " --- |" * 7)
    for name, layout in LAYOUTS.items():
        for detail in ("sketch", "full"):
            rows = [[rank[f"{layout} {detail}"] for rank in ranks] for ranks in results.values()]
            costs = [(statistics.mean(t for t, _ in row), max(size for _, size in row)) for row in rows]
            cells = " | ".join(f"{1000 * seconds:.0f} ms, {size / 1e6:.3g} MB" for seconds, size in costs)
            print(
                f"| {name} | {detail} | {cells} | {costs[2][0] / costs[0][0]:.2f} | {costs[2][1] / costs[0][1]:.2f} |"
            )
            for what, four, one in zip(("time", "bytes"), costs[2], costs[0], strict=True):
                aims.hold(f"A rank's {what} among 4 against 1, {name}, {detail},", four / one, most=1.1)


if __name__ == "__main__":
    main()
