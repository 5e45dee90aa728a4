"""How many re-created public bugs each tool tells from its healthy twin. Run `python -m benchmarks.detection`."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import gradproof as gp
from benchmarks import aims
from tests.cases.gradient_cases import BUGS, HEALTHY

SEEDS = range(20)

Tool = Callable[[Any, tuple[Any, ...], int, int], bool | None]


def ours(fn: Any, args: tuple[Any, ...], order: int, seed: int) -> bool | None:
    return {"pass": True, "fail": False}.get(gp.check_gradients(fn, args, order=order, seed=seed).verdict)


def fast_gradcheck(fn: Any, args: tuple[Any, ...], order: int, seed: int, wide: bool, **options: float) -> bool | None:
    """Fast mode, with the random draws repeated and a module's parameters passed as inputs, as its users must."""
    names = [name for name, _ in fn.named_parameters()] if isinstance(fn, nn.Module) else []
    inputs = [*args, *(fn.parameters() if names else ())]
    if wide:
        inputs = [
            t.detach().to(torch.complex128 if t.is_complex() else torch.float64).requires_grad_()
            if t.requires_grad
            else t
            for t in inputs
        ]
        fn = fn.double() if isinstance(fn, nn.Module) else fn

    def call(*tensors: Any) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            if not names:
                return fn(*tensors)
            return torch.func.functional_call(
                fn, dict(zip(names, tensors[len(args) :], strict=True)), tensors[: len(args)]
            )

    torch.manual_seed(seed)
    check = torch.autograd.gradcheck if order == 1 else torch.autograd.gradgradcheck
    return bool(check(call, inputs, fast_mode=True, raise_exception=False, **options))


TOOLS: dict[str, Tool] = {
    "gradproof": ours,
    "fast gradcheck, as given": partial(fast_gradcheck, wide=False),
    "fast gradcheck, cast to float64": partial(fast_gradcheck, wide=True),
    "fast gradcheck, float64 and atol=1e-9": partial(fast_gradcheck, wide=True, atol=1e-9),
}


def without_slow_message() -> None:
    """After a failure, fast mode builds the whole Jacobian just for its message, which may not fit the memory."""
    torch.autograd.gradcheck.__globals__["_run_slow_mode_and_get_error"] = lambda *args, **kwargs: ""


def main() -> None:
    warnings.simplefilter("ignore")
    without_slow_message()
    print(f"| Tool | Bugs told from their twins, of {len(BUGS)} | Awkward healthy cases passed, of {len(HEALTHY)} |")
    print("| --- | --- | --- |")
    for name, tool in TOOLS.items():
        told = sum(
            all(
                tool(*case["make"](buggy), case["order"], seed) == (not buggy)
                for seed in SEEDS
                for buggy in (True, False)
            )
            for case in BUGS.values()
        )
        passed = sum(all(tool(*make(), 1, seed) for seed in SEEDS) for make in HEALTHY.values())
        print(f"| {name} | {told} | {passed} |", flush=True)
        if tool is ours:
            aims.hold("The number of bugs told from their twins", told, least=len(BUGS))
            aims.hold("The number of awkward cases passed", passed, least=len(HEALTHY))


if __name__ == "__main__":
    main()
