"""`gp.compare` beside TorchLens and hooks with `allclose`: what each names, and what each costs.

Run `python -m benchmarks.comparison [score|cost|html]`; without a word, all of them.
"""

import copy
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import gradproof as gp
from benchmarks import aims
from benchmarks.cost import distilgpt2, seconds, training_step
from tests.cases.divergence_cases import BENIGN, BUGS

Tool = Callable[[nn.Module, nn.Module, tuple[Any, ...], dict[str, Any]], str | None]
"""Returns the first site that it blames, or None."""


def ours(reference: nn.Module, candidate: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    report = gp.compare(reference, candidate, args, kwargs)
    return None if report.ok else report.findings[0].site if report.findings else "inconclusive"


def hooks(
    reference: nn.Module, candidate: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tolerance: float
) -> str | None:
    """The usual script: the first module to return whose output is not close."""

    def outputs(model: nn.Module) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}

        def keep(name: str, module: nn.Module, args: Any, output: Any) -> None:
            found.setdefault(name, (output if isinstance(output, Tensor) else output[0]).detach().float().clone())

        handles = [module.register_forward_hook(partial(keep, name)) for name, module in model.named_modules()]
        with torch.no_grad():
            model(*args, **kwargs)
        for handle in handles:
            handle.remove()
        return found

    expected = outputs(reference)
    shared = ((name, got) for name, got in outputs(candidate).items() if name in expected)
    return next((name for name, got in shared if not torch.allclose(got, expected[name], tolerance, tolerance)), None)


def lens(
    reference: nn.Module, candidate: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], **options: float
) -> str | None:
    """The innermost module around the operation that `first_divergence` returns."""
    import torchlens

    traces = [torchlens.trace(model, args, kwargs) for model in (reference, candidate)]
    row = torchlens.debug.first_divergence(*traces, **options)
    if row is None:
        return None
    modules = traces[row["status"] == "only-b"][row["op"]].modules
    return modules[-1].partition(":")[0] if modules else ""


TOOLS: dict[str, Tool] = {
    "gradproof": ours,
    "TorchLens, default tolerance": lens,
    "TorchLens, 1e-2": partial(lens, rtol=1e-2, atol=1e-2),
    **{f"hooks with allclose, {t:.0e}": partial(hooks, tolerance=t) for t in (1e-5, 1e-3, 1e-1)},
}


def score() -> None:
    print(f"| Tool | Bugs named exactly, of {len(BUGS)} | False alarms, of {len(BENIGN)} |\n| --- | --- | --- |")
    for name, tool in TOOLS.items():
        named = sum(tool(*case["make"](), {}) == case["culprit"] for case in BUGS.values())
        alarms = sum(tool(*make(), {}) is not None for make in BENIGN.values())
        print(f"| {name} | {named} | {alarms} |", flush=True)
        if tool is ours:
            aims.hold("The number of faulty ports that are named", named, least=len(BUGS))
            aims.hold("The number of faithful ports that fail", alarms, most=0)


def cost() -> None:
    reference, ids, kwargs, site = distilgpt2(4)
    step = seconds(partial(training_step, reference, ids, kwargs), 5)
    candidates = {"one fused GELU": copy.deepcopy(reference), "bfloat16 copy": copy.deepcopy(reference).bfloat16()}
    candidates["one fused GELU"].set_submodule(site, nn.GELU(approximate="tanh"))  # the same formula in other code
    candidates["with one exact GELU"] = broken = copy.deepcopy(reference).bfloat16()
    broken.set_submodule(site, nn.GELU())
    print(f"| distilgpt2, 4 x 128; a step is {step:.2f} s | {' | '.join(candidates)} |\n|" + " --- |" * 4)
    for name in ("gradproof", "TorchLens, default tolerance", "hooks with allclose, 1e-03"):
        cells = []
        for label, candidate in candidates.items():
            answers: list[str | None] = []
            run = partial(TOOLS[name], reference, candidate, (ids,), kwargs)
            steps = seconds(lambda run=run, answers=answers: answers.append(run()), 1) / step
            cells.append(
                f"{steps:.1f} steps, {'right' if answers == [site if candidate is broken else None] else 'wrong'}"
            )
            if name == "gradproof":
                aims.hold(f"A comparison in steps, {label},", steps, most=5 if label == "one fused GELU" else 30)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def html() -> None:
    from playwright.sync_api import sync_playwright

    reference = nn.Sequential(*(nn.Sequential(*(nn.Linear(8, 8) for _ in range(49))) for _ in range(100)))
    report = gp.compare(reference, copy.deepcopy(reference).bfloat16(), torch.ones(2, 8), backward=False)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report.save(file := Path(folder, "report.html"))
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page(offline=True)
        print(f"| HTML report of {len(report.sites):,} call sites | Time until drawn |\n| --- | --- |")
        for name, action in [
            ("open", partial(page.goto, file.as_uri())),
            ("unfold all", partial(page.click, "#unfold")),
            ("filter", partial(page.fill, "#filter", "77.4")),
        ]:
            drawn = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
            print(
                f"| {name} | {seconds(lambda action=action, drawn=drawn: (action(), page.evaluate(drawn)), 1):.2f} s |"
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gp.compare(torch.sin, torch.sin, torch.ones(3))  # torch loads much of itself on first use
    for part in (score, cost, html):
        if sys.argv[1:] in ([], [part.__name__]):
            part()
            print()
