"""`include=`: the chosen call sites as subjects of their own, on the inputs that they get in the model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._report import GradproofError, closest
from gradproof._run import tree
from gradproof._run.subject import Subject


class _CapturedCall(NamedTuple):
    """A module, with copies of the arguments that it got at one call site."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def split(subject: Subject, globs: tuple[str, ...]) -> Iterator[Subject]:
    """The outermost call sites that the globs name, in call order."""
    calls, called_sites = _capture_calls(subject, globs)
    for glob in globs:
        if not any(subject.sites.matches(site, [glob]) for site in called_sites):
            hint = closest(glob, called_sites) or " It names modules, and this function calls none."
            raise GradproofError(f"include={glob!r} matches no call site that ran.{hint}")
    for site in list(calls):
        call = calls.pop(site)  # so that its arguments are freed once it has been checked
        yield Subject(call.module, call.args, call.kwargs, subject.guard, subject.seed, within=(subject, site))


def _capture_calls(subject: Subject, globs: tuple[str, ...]) -> tuple[dict[str, _CapturedCall], list[str]]:
    """Run the forward once. Returns the outermost calls that match, by site, and all the sites that ran."""
    sites = subject.sites
    calls: dict[str, _CapturedCall] = {}
    called_sites: list[str] = []

    def on_call(module: nn.Module, args: Any, kwargs: Any) -> None:
        site = sites.stack[-1]
        path = site.partition("#")[0]  # without the number of the call
        if sites.path(module) != path:  # this module has no site of its own
            return
        called_sites.append(site)
        if sites.matches(site, globs) and not any(outer in calls for outer in sites.stack):
            args, kwargs = tree.snapshot((args, kwargs), _copy_as_leaf)
            calls[site] = _CapturedCall(module, args, kwargs)

    subject.guard.reset()
    with _torch.eager(), sites.follow(on_call):
        subject.call()
    return calls, called_sites


def _copy_as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(measures.is_float(tensor.dtype) and tensor.requires_grad)
