"""`include=`: the chosen call sites as subjects of their own, on the inputs that they get in the model."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._report import GradproofError, closest
from gradproof._run import tree
from gradproof._run.subject import Subject


def split(subject: Subject, globs: tuple[str, ...]) -> Iterator[Subject]:
    """The outermost call sites that the globs name, in call order."""
    sites = subject.sites
    calls: dict[str, tuple[nn.Module, Any]] = {}
    seen: list[str] = []

    def copy(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(measures.is_float(tensor.dtype) and tensor.requires_grad)

    def on_call(module: nn.Module, args: Any, kwargs: Any) -> None:
        site = sites.stack[-1]
        if sites.path(module) == site.partition("#")[0]:
            seen.append(site)
            if sites.matches(site, globs) and not any(outer in calls for outer in sites.stack):
                calls[site] = module, tree.snapshot((args, kwargs), copy)

    subject.guard.reset()
    with _torch.eager(), sites.follow(on_call):
        subject.call()
    unmatched = [glob for glob in globs if not any(sites.matches(site, [glob]) for site in seen)]
    if unmatched:
        hint = closest(unmatched[0], seen) or " It names modules, and this function calls none."
        raise GradproofError(f"include={unmatched[0]!r} matches no call site that ran.{hint}")
    while calls:
        site = next(iter(calls))
        module, (args, kwargs) = calls.pop(site)
        yield Subject(module, args, kwargs, subject.guard, subject.seed, within=(subject, site))
