"""What watching a run costs.

Run `python -m benchmarks.watching [decoder|distilgpt2|waits|memory]`. A watch patches its whole process, so each mode
trains in a process of its own. They take turns step by step, so that a busy machine slows them alike.
"""

import gc
import multiprocessing
import sys
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import gradproof as gp
from benchmarks import aims
from gradproof._watch import samples
from gradproof._watch.clock import DEFAULT_EVERY, FIRST_LOOKS, is_planned_look
from tests.cases import decoder

Step = Callable[[], None]


def training(model: nn.Module, loss: Callable[[], Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def small_decoder(layers: int = decoder.DEPTH, length: int = 64) -> Step:
    model = decoder.build().train()
    model.layers = model.layers[:layers]

    def loss() -> Tensor:
        ids = torch.randint(decoder.VOCAB, (2, length + 1))
        return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    return training(model, loss)


def distilgpt2() -> Step:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()

    def loss() -> Tensor:
        ids = torch.randint(model.config.vocab_size, (4, 128))
        return model(ids, labels=ids, use_cache=False).loss

    return training(model, loss)


@contextmanager
def watching(every: int = DEFAULT_EVERY) -> Iterator[None]:
    with gp.watch(on_finding="raise", every=every) as watcher:
        yield
    watcher.report.raise_if_failed()  # a watcher that has given up costs nothing


def logging_norms():
    def log(optimizer, args, kwargs):
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.norm().item(), weight.grad.norm().item()

    return register_optimizer_step_pre_hook(log)


MODES = {
    "no watcher": nullcontext,
    "`gp.watch`": watching,
    "`gp.watch(every=1)`": lambda: watching(every=1),
    "logging each weight's and gradient's norm": logging_norms,
    "`detect_anomaly`": lambda: torch.autograd.set_detect_anomaly(True),
}


def serve(make: Callable[[], Step], mode: str, steps: int, pipe: Connection) -> None:
    """Train one step for each request, and answer with its time. The first and last include the set-up and report."""
    torch.manual_seed(0)
    step = make()
    for _ in range(2):
        step()
    pipe.send("ready")
    with ExitStack() as stack:
        for number in range(steps):
            pipe.recv()
            start = time.perf_counter()
            if number == 0:
                stack.enter_context(MODES[mode]())
            step()
            if number == steps - 1:
                stack.close()
            pipe.send(time.perf_counter() - start)


def take_turns(make: Callable[[], Step], modes: list[str], steps: int) -> dict[str, list[float]]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for mode in modes:
        pipes[mode], theirs = context.Pipe()
        context.Process(target=serve, args=(make, mode, steps, theirs), daemon=True).start()
        theirs.close()
        pipes[mode].recv()
    times: dict[str, list[float]] = {mode: [] for mode in modes}
    for number in range(steps):
        for mode in modes if number % 2 else reversed(modes):
            time.sleep(0.02)  # the last process's threads spin for a while after its step
            pipes[mode].send("step")
            times[mode].append(pipes[mode].recv())
    return times


def cost(name: str, make: Callable[[], Step], modes: list[str], steps: int, most: float) -> None:
    times = take_turns(make, modes, steps)
    plain = times.pop("no watcher")
    later = range(FIRST_LOOKS, steps)
    parts = [range(steps), range(FIRST_LOOKS), list(filter(is_planned_look, later))]
    parts.append([number for number in later if not is_planned_look(number)])
    print(f"{name}: {steps} steps of {sum(plain) / steps * 1000:,.0f} ms, against no watcher.\n")
    print("| Mode | Whole run | First 16 steps | Later looks | Other steps |\n| --- | --- | --- | --- | --- |")
    for mode, found in times.items():
        ratios = [sum(found[number] for number in part) / sum(plain[number] for number in part) for part in parts]
        print(f"| {mode} | {' | '.join(f'{ratio:.3f}' for ratio in ratios)} |")
    print()
    aims.hold(f"A watched run of {name}, against no watcher,", sum(times["`gp.watch`"]) / sum(plain), most=most)


def waits(steps: int = 300) -> None:
    """Counts the calls that would wait for an accelerator. There the watcher cannot peek into memory either."""
    model = decoder.build().train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)  # on a CPU, Adam reads its own count of steps
    counts: Counter[int] = Counter()
    number = 0

    def counted(original: Callable) -> Callable:
        return lambda *args, **kwargs: counts.update([number]) or original(*args, **kwargs)

    with watching(), ExitStack() as stack:
        for name in ("item", "tolist", "cpu", "numpy", "equal", "nonzero", "__float__", "__int__", "__bool__"):
            stack.enter_context(mock.patch.object(Tensor, name, counted(getattr(Tensor, name))))
        stack.enter_context(mock.patch.object(samples, "is_on_cpu", lambda tensor: False))
        for number in range(steps):
            ids = decoder.tokens(length=17, seed=number)
            F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
    looks = list(filter(is_planned_look, range(FIRST_LOOKS, steps)))
    others = [number for number in range(FIRST_LOOKS, steps) if number not in looks]
    in_others = sum(counts[number] for number in others)
    in_a_look = sum(counts[number] for number in looks) / len(looks)
    print(f"Waits for the device: {in_a_look:.0f} in a look, and {in_others} in all {len(others)} other steps.\n")
    aims.hold("The number of waits in steps that are no look", in_others, most=0)


def memory() -> None:
    """Python's heap shows each object that the watcher keeps, and the resident size shows tensors too."""
    step, heaps = small_decoder(layers=1, length=8), {}
    step()
    print("| After step | Python's heap since the start | Resident memory |\n| --- | --- | --- |")
    with watching():
        tracemalloc.start()
        for number in range(1, 10_001):
            step()
            if number in (1000, 2500, 5000, 7500, 10_000):
                gc.collect()
                heaps[number] = tracemalloc.get_traced_memory()[0] / 2**20
                status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
                print(f"| {number:,} | {heaps[number]:.2f} MiB | {int(status['VmRSS'].split()[0]) / 1024:.1f} MiB |")
    aims.hold("The growth of the heap from step 5,000 to 10,000, in MiB,", heaps[10_000] - heaps[5000], most=0.1)


PARTS = {
    "decoder": lambda: cost("the small decoder", small_decoder, list(MODES), steps=300, most=1.10),
    "distilgpt2": lambda: cost("distilgpt2", distilgpt2, list(MODES)[:2], steps=200, most=1.02),
    "waits": waits,
    "memory": memory,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
