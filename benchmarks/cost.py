"""What a gradient check costs, in training steps and in a step's peak memory, and beside slow `gradcheck`.

Run `python -m benchmarks.cost [WORD]`; a word keeps only the rows that contain it. Each row runs in fresh processes.
Peak memory is resident memory above that of the bare imports, so it includes the weights; it is read from Linux's
/proc.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import gradproof as gp
from benchmarks import aims
from tests.cases import decoder
from tests.cases.awkward_cases import custom
from tests.cases.tools import Apply, scaled

Setup = tuple[nn.Module, Tensor, dict[str, Any], str]


def small_decoder(batch: int) -> Setup:
    return decoder.build(), decoder.tokens(batch, 128), {}, "layers.3.mlp.act"


def distilgpt2(batch: int) -> Setup:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    ids = torch.randint(model.config.vocab_size, (batch, 128), generator=torch.Generator().manual_seed(0))
    return model, ids, {"use_cache": False}, "transformer.h.3.mlp.act"


ROWS: dict[str, Callable[[], Setup]] = {
    "decoder, 8 x 128": lambda: small_decoder(8),
    "decoder, 80 x 128": lambda: small_decoder(80),
    "distilgpt2, 4 x 128": lambda: distilgpt2(4),
}


def seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def training_step(model: nn.Module, ids: Tensor, kwargs: dict[str, Any]) -> None:
    output = model(ids, **kwargs)
    logits = output if isinstance(output, Tensor) else output.logits
    nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
    model.zero_grad()


def resident(key: str) -> int:
    lines = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[key].split()[0]) * 1024


def measure(row: str) -> dict[str, float]:
    """One row, in this process."""
    if "gpt2" in row:
        from transformers import GPT2LMHeadModel  # noqa: F401
    gp.check_gradients(torch.sin, torch.ones(3, requires_grad=True))  # torch loads much of itself on first use
    bare = resident("VmRSS")
    model, ids, kwargs, site = ROWS[row]()

    step = partial(training_step, model, ids, kwargs)

    def passing() -> None:
        assert gp.check_gradients(model, ids, kwargs)

    def failing() -> None:
        assert gp.check_gradients(model, ids, kwargs).findings[0].site == f"{site}.1"

    step()
    result = {"step bytes": resident("VmHWM") - bare}
    step_time = seconds(step, 5)
    repeats = 3 if step_time < 1 else 1
    result["pass"] = seconds(passing, repeats)
    result["pass bytes"] = resident("VmHWM") - bare
    result["step"] = min(step_time, seconds(step, 5))
    model.set_submodule(site, nn.Sequential(model.get_submodule(site), Apply(scaled(1.01))))
    result["fail"] = seconds(failing, repeats)
    return result


def against_gradcheck() -> None:
    print("\n| Operator with 4,096 inputs | Slow gradcheck | gradproof | Times faster |\n| --- | --- | --- | --- |")
    x = torch.randn(64, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    operators: dict[str, Callable[[Tensor], Tensor]] = {
        "softmax": lambda x: x.softmax(1),
        "custom sine": custom(torch.sin, lambda x, g: g * x.cos()),
        "custom sum of squares": custom(lambda x: x.square().sum(), lambda x, g: 2 * g * x),
    }
    for name, fn in operators.items():
        assert gp.check_gradients(fn, x)
        ours = seconds(lambda fn=fn: gp.check_gradients(fn, x), 21)
        theirs = seconds(lambda fn=fn: torch.autograd.gradcheck(fn, x), 3)
        print(f"| {name} | {theirs:.2f} s | {1000 * ours:.1f} ms | {theirs / ours:.0f} |")
        aims.hold(f"The gain over slow gradcheck for {name}", theirs / ours, least=100)


def main(word: str = "") -> None:
    print(
        "| Model | Step | Passing check | Its peak memory | Failing check, located |\n| --- | --- | --- | --- | --- |"
    )
    for row in (row for row in ROWS if word in row):
        command = [sys.executable, "-m", "benchmarks.cost", "--row", row]
        r = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print(
            f"| {row} | {r['step']:.2f} s, {r['step bytes'] / 2**20:,.0f} MiB | {r['pass'] / r['step']:.1f} steps | "
            f"{r['pass bytes'] / r['step bytes']:.1f} times | {r['fail'] / r['step']:.0f} steps |",
            flush=True,
        )
        aims.hold(f"A passing check of {row}, in steps,", r["pass"] / r["step"], most=6 if "gpt2" in row else 25)
        aims.hold(f"Its memory for {row}, in a step's,", r["pass bytes"] / r["step bytes"], most=2)
        aims.hold(f"A failing check of {row}, in steps,", r["fail"] / r["step"], most=25)
    if word in "gradcheck":
        against_gradcheck()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--row"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        main(*sys.argv[1:])
