"""What recording and diffing cost.

Run `python -m benchmarks.recording [cost|waits|memory|cuda]`. The modes take turns within one process, so that a
busy machine slows them alike. Peak memory is read from Linux's /proc.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import gradproof as gp
from benchmarks import aims
from tests.cases import decoder
from tests.cases.training import Language, reordered, train
from tests.cases.waits import waits_in_each


@contextmanager
def by_hand(model: nn.Module, optimizer: torch.optim.Optimizer, path: Path) -> Iterator[None]:
    """Hooks that `torch.save` each module's inputs and outputs, their gradients, and the weights with theirs."""
    path.mkdir()
    numbers = iter(range(10**9))

    def save(value: Any) -> None:
        torch.save(value, path / f"{next(numbers)}.pt")

    def hook(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        results = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
        for tensor in [*args, *kwargs.values(), *results]:
            if isinstance(tensor, Tensor):
                save(tensor.detach())
                if tensor.requires_grad:
                    tensor.register_hook(save)

    handles = [module.register_forward_hook(hook, with_kwargs=True) for module in model.modules()]
    handles.append(optimizer.register_step_pre_hook(lambda *_: save([(p, p.grad) for p in model.parameters()])))
    handles.append(optimizer.register_step_post_hook(lambda *_: save(list(model.parameters()))))
    yield
    for handle in handles:
        handle.remove()


def cost(device: str = "cpu") -> None:
    from transformers import AutoModelForCausalLM, GPT2Config

    if device == "cpu":
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    else:
        model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=6)).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    ids = torch.randint(model.config.vocab_size, (4, 128), device=device)

    def step() -> float:
        start = time.perf_counter()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    modes: dict[str, Callable[[Path], AbstractContextManager[Any]]] = {
        "no recorder": lambda path: nullcontext(),
        "a step that is not recorded": lambda path: gp.record(model, path, optimizer=optimizer, steps=[5]),
        "sketch": lambda path: gp.record(model, path, optimizer=optimizer, detail="sketch"),
        "full": lambda path: gp.record(model, path, optimizer=optimizer),
        "hooks with `torch.save`": lambda path: by_hand(model, optimizer, path),
    }
    print("| Mode | Step | Against no recorder | Range | Written |\n| --- | --- | --- | --- | --- |")
    names, ratios, written = list(modes), {}, {}
    for group, rounds in ((names[:3], 15), ([names[0], *names[3:]], 7)):  # gigabytes of writes slow what follows them
        times: dict[str, list[float]] = {name: [] for name in group}
        sizes = {}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "trace"
            for turn in range(rounds + 1):
                for name in group[turn % 3 :] + group[: turn % 3]:
                    with modes[name](path):
                        count = 2 if name == "sketch" else 1  # a run's first sketch also has the weights' to make
                        times[name].append([step() for _ in range(count)][-1])
                    sizes[name] = sum(file.stat().st_size for file in path.rglob("*.*")) / count
                    shutil.rmtree(path, ignore_errors=True)
        for name, (_, *found) in times.items():
            low, middle, high = statistics.quantiles(a / b for a, b in zip(found, times[names[0]][1:], strict=True))
            figures = f"{statistics.median(found):.3g} s | {middle:.2f} | {low:.2f} to {high:.2f}"
            print(f"| {name} | {figures} | {sizes[name] / 1e6:,.1f} MB |")
            ratios[name], written[name] = middle, sizes[name] / 1e6
    aims.hold("A step that is not recorded, against no recorder,", ratios[names[1]], most=1.05)
    aims.hold("A sketched step, against no recorder,", ratios["sketch"], most=1.1)
    aims.hold("A sketched step in MB", written["sketch"], most=10)
    aims.hold("A full step's time, against hooks,", ratios["full"] / ratios[names[-1]], most=1)
    aims.hold("A full step's size, against hooks,", written["full"] / written[names[-1]], most=1)


def waits(steps: int = 3) -> None:
    """Counts the calls that would wait for an accelerator, beyond those of the same step without a recorder."""
    model, ids = decoder.build().train(), decoder.tokens(length=65)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        Language.loss(model(ids[:, :-1]), ids[:, 1:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    plain, most = waits_in_each(step, steps), {}
    print("| Detail | Waits for the device in a step |\n| --- | --- |")
    for detail in ("sketch", "full"):
        with tempfile.TemporaryDirectory() as folder, gp.record(model, folder, optimizer=optimizer, detail=detail):
            recorded = waits_in_each(step, steps)
        most[detail] = max(ours - theirs for ours, theirs in zip(recorded, plain, strict=True))
        print(f"| {detail} | {most[detail]} |")
    aims.hold("The number of waits in a sketched step", most["sketch"], most=2)


def memory() -> None:
    model = Language.model()
    print("| Steps | Each trace | Time of `diff` | Its peak memory |\n| --- | --- | --- | --- |")
    peaks = []
    for length in (20, 200):
        with tempfile.TemporaryDirectory() as folder:
            a, b = (
                train(Language, m, Path(folder) / n, length=length) for n, m in (("a", model), ("b", reordered(model)))
            )
            size = sum(file.stat().st_size for file in a.rglob("*.*")) / 1e6
            code = f"from benchmarks.recording import diff_alone; diff_alone({str(a)!r}, {str(b)!r})"
            figures = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
            print(f"| {length} | {size:,.0f} MB | {figures.strip()} |")
            peaks.append(float(figures.split()[-2]))
    aims.hold("The memory of a diff of 200 steps, against 20,", peaks[1] / peaks[0], most=1.1)


def diff_alone(a: str, b: str) -> None:
    start = time.perf_counter()
    gp.diff(a, b).raise_if_failed()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(f"{time.perf_counter() - start:.1f} s | {int(status['VmHWM'].split()[0]) / 1024:.0f} MiB")


if __name__ == "__main__":
    import warnings

    warnings.filterwarnings("ignore", "gradproof recorded nothing")
    parts: dict[str, Callable[[], None]] = {
        "cost": cost,
        "waits": waits,
        "memory": memory,
        "cuda": lambda: cost("cuda"),
    }
    for part in sys.argv[1:] or ["cost", "waits", "memory"]:
        parts[part]()
