"""Captures the calls of a job with the values of their tensors, and the gradients that pass through them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._run import tree
from gradproof._run.capture import Boundary, Capture, Modes
from gradproof._run.model import Call, MicroBatch, Port, Run
from gradproof._run.sites import SiteCounter, Sites
from gradproof._run.values import Value


@dataclass(eq=False, kw_only=True)
class LiveCall(Call):
    """A call that knows its module. It is `recomputed` if it ran within a backward."""

    module: nn.Module
    recomputed: bool


class ValueCapture(Capture[LiveCall]):
    """One job's calls.

    Args:
        with_gradients: Each call gets tensors of its own, so that its ports hear of its own gradients and no others.
        tracks_all: An output that needs no gradient gets one all the same, as that of a frozen layer.
    """

    def __init__(self, with_gradients: bool = False, tracks_all: bool = False) -> None:
        super().__init__(Run(micro_batches=[MicroBatch()]))
        self._with_gradients = with_gradients
        self._tracks_all = tracks_all
        self._counters = {False: SiteCounter(), True: SiteCounter()}

    @property
    def top_calls(self) -> list[LiveCall]:
        """The outermost ones. A `decode` may call the parts of a model, and a backward recomputes its blocks."""
        return [call for call in self.run.micro_batches[0].calls if isinstance(call, LiveCall)]

    @contextmanager
    def listening(self, model: nn.Module) -> Iterator[None]:
        """Capture the calls of this model's modules."""
        with _torch.MODULE_CALLS.installed(functools.partial(self._around, Sites({"": model}))):
            yield

    def _around(self, sites: Sites, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        path, depth = sites.path(module), len(self.open_calls)
        if path is None or _torch.in_transform() or (depth and self.open_calls[-1].path == path):
            return run(*args, **kwargs)
        recomputed = _torch.running_node() is not None
        site = self._counters[recomputed].next_site(path) if path else ""
        call = LiveCall(site, module=_torch.unwrapped(module), recomputed=recomputed)
        if self._with_gradients:
            args, values = _with_own(self._own_input, (args, tuple(kwargs.values())), {})
            kwargs = dict(zip(kwargs, values, strict=True))
        try:
            self.enter(call, module, Modes.now(), args, kwargs)
            result = run(*args, **kwargs)
            result = _with_own(self._own_output, result, {}) if self._with_gradients else result
            self.leave(result)
        finally:
            self.unwind(depth)
        return result

    def _own_input(self, tensor: Tensor) -> Tensor:
        """A view, since a call may work in place."""
        return tensor.view_as(tensor) if tensor.requires_grad else tensor

    def _own_output(self, tensor: Tensor) -> Tensor:
        """A copy, since autograd forgets the hooks of a view that is later changed in place."""
        if self._tracks_all and not tensor.requires_grad and torch.is_grad_enabled():
            tensor = tensor.detach().requires_grad_()
        return tensor.clone() if tensor.requires_grad else tensor

    def take_inputs(self, args: Any, kwargs: Any) -> Boundary:
        return self._boundary(tree.argument_tensors(args, kwargs))

    def take_outputs(self, result: Any) -> Boundary:
        return self._boundary(tree.tensors(result, "output"))

    def _boundary(self, tensors: list[tuple[str, Tensor]]) -> Boundary:
        return Boundary({name: self._port(each) for name, each in tensors if _torch.is_dense(each) and each.numel()})

    def _port(self, tensor: Tensor) -> Port:
        port = Port(_kept(tensor), tensor.requires_grad)
        if self._with_gradients and tensor.grad_fn is not None:
            tensor.register_hook(functools.partial(_keep_gradient, port))
        return port


def _kept(tensor: Tensor) -> Value:
    with _torch.invisible():
        return Value.of(tensor.detach().clone())


def _keep_gradient(port: Port, gradient: Tensor | None) -> None:
    if gradient is not None:
        port.gradient = _kept(measures.dense(gradient))


def _with_own(make: Callable[[Tensor], Tensor], value: Any, made: dict[int, Tensor]) -> Any:
    """Unlike `tree.replace`, this opens only tuples: a call may add to a cache in any other container."""
    if type(value) is tuple:
        return tuple(_with_own(make, each, made) for each in value)
    if not isinstance(value, Tensor) or not _torch.is_dense(value) or not measures.is_float(value.dtype):
        return value
    if id(value) not in made:
        made[id(value)] = make(value)
    return made[id(value)]
