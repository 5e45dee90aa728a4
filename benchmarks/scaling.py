"""The memory and time of each check on a model of real proportions, and how they grow with its depth.

Run `python -m benchmarks.scaling [weights|input|depth|large]`. Each figure comes from a fresh process. Memory is the
peak of its resident set, from Linux's /proc. What waits in the temporary file is listed beside it.
"""

import copy
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gradproof as gp
from benchmarks import aims
from benchmarks.cost import resident, seconds, training_step
from gradproof._run import scratch

KWARGS = {"use_cache": False}


class Size(NamedTuple):
    """Of a Llama and its input."""

    layers: int = 24
    width: int = 768
    vocabulary: int = 4000
    tokens: tuple[int, int] = (1, 16)
    dtype: str = "float32"


LONG_INPUT = Size(layers=8, width=256, vocabulary=1000, tokens=(8, 512))
LARGE = Size(layers=28, width=2048, vocabulary=32000, dtype="bfloat16")


def llama(size: Size) -> nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        intermediate_size=size.width * 11 // 4,
        num_hidden_layers=size.layers,
        num_attention_heads=size.width // 64,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, size.dtype)).eval()


def with_other_code(model: nn.Module) -> nn.Module:
    """A copy in which one activation is spelled out."""

    class SpelledOut(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x * x.sigmoid()

    other = copy.deepcopy(model)
    other.model.layers[3].mlp.act_fn = SpelledOut()
    return other


def with_wrong_eps(model: nn.Module) -> nn.Module:
    other = copy.deepcopy(model)
    other.model.layers[3].input_layernorm.variance_epsilon = 1e-5
    return other


def in_bfloat16(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).bfloat16()


def compared(model: nn.Module, other: nn.Module, ids: Tensor) -> gp.Report:
    return gp.compare(model, other, ids, KWARGS)


def names_the_eps(model: nn.Module, other: nn.Module, ids: Tensor, backward: bool = True) -> bool:
    report = gp.compare(model, other, ids, KWARGS, backward=backward)
    return [finding.site for finding in report.findings] == ["model.layers.3.input_layernorm"]


class Work(NamedTuple):
    """`run(model, other, ids)` must be true. `make_other` gives the second model, if there is one."""

    run: Callable[[nn.Module, Any, Tensor], object]
    make_other: Callable[[nn.Module], nn.Module | None] = lambda model: None


FORWARD_PROPERTIES = ["batch", "causal", "padding", "cache", "repeat"]
WORK = {
    "step": Work(lambda model, _, ids: training_step(model, ids, KWARGS) is None),
    "check": Work(lambda model, _, ids: gp.check(model, ids, KWARGS)),
    "compare, other code": Work(compared, with_other_code),
    "compare, wrong eps": Work(names_the_eps, with_wrong_eps),
    "compare, bfloat16 copy": Work(compared, in_bfloat16),
    "compare, wrong eps, backward=False": Work(partial(names_the_eps, backward=False), with_wrong_eps),
    "invariants of the forward": Work(lambda model, _, ids: gp.check_invariants(model, ids, expect=FORWARD_PROPERTIES)),
    "all invariants": Work(lambda model, _, ids: gp.check_invariants(model, ids)),
}


def measure(work: str, size: Size) -> dict[str, float]:
    """One figure, in this process."""
    run, make_other = WORK[work]
    tiny = llama(Size(layers=4, width=64, vocabulary=50))  # torch and transformers load much on first use
    run(tiny, make_other(tiny), torch.arange(16).view(2, 8))
    bare = resident("VmRSS")
    model = llama(size)
    other = make_other(model)
    ids = torch.randint(size.vocabulary, size.tokens, generator=torch.Generator().manual_seed(0))
    loaded = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    file = scratch.open_file()
    start = time.perf_counter()
    assert run(model, other, ids)
    elapsed = time.perf_counter() - start
    peak = resident("VmHWM")
    return {
        "weights": 4 * sum(weight.numel() for weight in model.parameters()),
        "beyond": peak - loaded,
        "with models": peak - bare,
        "process": peak,
        "disk": file.size,
        "seconds": seconds(lambda: run(model, other, ids), 3) if work == "step" else elapsed,
    }


def in_fresh_process(work: str, size: Size) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.scaling", "--one", json.dumps([work, size])]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def against_weights() -> None:
    print("| Work | Memory beyond the models | Temporary file | Time |\n| --- | --- | --- | --- |")
    for work in WORK:
        found = in_fresh_process(work, Size(tokens=(2, 16)))
        memory, disk = found["beyond"] / found["weights"], found["disk"] / found["weights"]
        print(f"| {work} | {memory:.2f} | {disk:.1f} | {found['seconds']:.1f} s |", flush=True)
        is_forward = "backward=False" in work or "invariants" in work
        if work != "step":
            aims.hold(f"The memory of {work}, in float32 weights,", memory, most=0.5 if is_forward else 1.5)


def against_step() -> None:
    step = in_fresh_process("step", LONG_INPUT)
    print(f"A step takes {step['seconds']:.1f} s and {step['with models'] / 2**20:,.0f} MiB.\n")
    print("| Work | Peak memory | Temporary file | Time |\n| --- | --- | --- | --- |")
    for work in ("check", "compare, other code", "compare, wrong eps", "compare, bfloat16 copy"):
        found = in_fresh_process(work, LONG_INPUT)
        memory, disk = found["with models"] / step["with models"], found["disk"] / step["with models"]
        print(f"| {work} | {memory:.2f} | {disk:.1f} | {found['seconds'] / step['seconds']:.1f} steps |", flush=True)
        aims.hold(f"The memory of {work} on a long input, in a step's,", memory, most=2)


def by_depth() -> None:
    depths = (10, 25, 50, 100)
    print(f"| Layers | {' | '.join(map(str, depths))} |\n|{' --- |' * (len(depths) + 1)}")
    for work in ("check", "compare, other code", "compare, wrong eps"):
        rows = [in_fresh_process(work, Size(depth, width=384, vocabulary=1000, tokens=(1, 64))) for depth in depths]
        cells = [f"{row['seconds']:.1f} s, {row['beyond'] / 2**20:,.0f} MiB" for row in rows]
        print(f"| {work} | {' | '.join(cells)} |", flush=True)
        for key in ("seconds", "beyond"):
            growth = rows[-1][key] / rows[0][key] / (depths[-1] / depths[0])
            aims.hold(f"The growth of {work} in {key}, against linear,", growth, most=1.25)


def large_model() -> None:
    print("| Work | Whole process | Temporary file | Time |\n| --- | --- | --- | --- |")
    for work in ("check", "compare, wrong eps"):
        found = in_fresh_process(work, LARGE)
        figures = f"{found['process'] / 1e9:.1f} GB | {found['disk'] / 1e9:.1f} GB | {found['seconds']:.0f} s"
        print(f"| {work}, {found['weights'] / 4e9:.2f} billion | {figures} |", flush=True)
        aims.hold(f"The memory of {work} of the large Llama, in GB,", found["process"] / 1e9, most=12)


TABLES = {"weights": against_weights, "input": against_step, "depth": by_depth, "large": large_model}


def main(*names: str) -> None:
    for name in names or TABLES:
        TABLES[name]()
        print()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        name, fields = json.loads(sys.argv[2])
        print(json.dumps(measure(name, Size(*fields))))
    else:
        main(*sys.argv[1:])
