"""Keeps a `Flow` going through the modules of a deep look, and out of the code that must not see a function mode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from gradproof import _torch
from gradproof._watch.events import Forward, tensors_in
from gradproof._watch.flow import Flow, Op
from gradproof._watch.registry import Registry
from gradproof._watch.rerun import CannotRerunError, rerun

_MOST_BACKWARDS = 4
_MOST_CALLS_WITHOUT_GRAPH = 32
"""More than these in a row are an evaluation or a rollout, which need not be slowed down."""


class DeepLook:
    """One step's flow. `safely` runs a part of the watcher so that an error in it never reaches the training."""

    def __init__(self, flow: Flow, registry: Registry, safely: Callable[..., Any]) -> None:
        self.flow = flow
        self._registry = registry
        self._safely = safely
        self._listening = self._is_resting = False
        self._compiled_calls = self._backwards = self._calls_without_graph = 0

    def close(self) -> None:
        """Stop for good."""
        self._listening = False
        self.flow.close()

    def count_backward(self) -> None:
        """Further micro-batches show nothing new."""
        self._backwards += 1
        if self._backwards >= _MOST_BACKWARDS:
            self.close()

    def rest(self) -> None:
        """What a clip or an optimizer computes leads to no loss, and is most of the functions of a step."""
        self._is_resting = self.flow.mode.take_away() or self._is_resting

    def wake(self) -> None:
        """End the `rest`."""
        if self._is_resting and not self.flow.is_full:
            self.flow.mode.put_in_place()
        self._is_resting = False

    def before_compiled_code(self) -> None:
        """The compiler would find another stack of modes than it has compiled for, and compile again."""
        self.flow.mode.take_away()
        self._is_resting = False
        self._compiled_calls += 1
        if not self.flow.in_model:
            self.flow.complete = False

    @_torch.skipped_by_compiler
    def around_forward(self, forward: Forward, call: Callable[..., Any]) -> Any:
        """Make a call of a model from outside any other."""
        self._calls_without_graph = 0 if forward.builds_graph else self._calls_without_graph + 1
        self._listening = not self.flow.is_full and self._calls_without_graph <= _MOST_CALLS_WITHOUT_GRAPH
        if not self._listening:
            self.flow.mode.take_away()
            return call(*forward.args, **forward.kwargs)
        self.flow.mode.put_in_place()
        stand_ins = self._safely(self._follow_uncompiled, forward) if forward.site.model.has_compiled_code else None
        compiled_calls, self.flow.in_model = self._compiled_calls, True
        try:
            if stand_ins is None:
                result = self.around_module(forward.module, call, forward.args, forward.kwargs)
            else:
                with self._lifted():
                    result = call(*forward.args, **forward.kwargs)
        finally:
            self.flow.in_model = False
        self._safely(self._end_forward, forward, result, stand_ins, self._compiled_calls > compiled_calls)
        return result

    @_torch.skipped_by_compiler
    def around_module(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make any call of a module."""
        if not self._listening:
            return call(*args, **kwargs)
        depth = len(self.flow.open_sites)
        is_one_operator = self._safely(self._enter, module)
        try:
            if not is_one_operator:
                return call(*args, **kwargs)
            with self._lifted():
                result = call(*args, **kwargs)
            self._safely(self._add_as_one, module, (args, kwargs), result)
            return result
        finally:
            del self.flow.open_sites[depth:]

    def _enter(self, module: nn.Module) -> bool:
        sites = self.flow.open_sites
        if self._registry.site(module) is None and sites and next(module.parameters(False), None) is not None:
            self._registry.name_stray(module, sites[-1])
        if (site := self._registry.site(module)) is not None:
            sites.append(site)
        return _torch.runs_as_one_operator(module)

    def _add_as_one(self, module: nn.Module, arguments: Any, result: Any) -> None:
        self.flow.add_call(type(module).__name__, [*tensors_in(arguments), *module.parameters()], tensors_in(result))

    @contextmanager
    def _lifted(self) -> Iterator[None]:
        self.flow.mode.take_away()
        self._listening = False
        try:
            yield
        finally:
            self._listening = not self.flow.is_full
            if self._listening:
                self.flow.mode.put_in_place()

    def _follow_uncompiled(self, forward: Forward) -> list[Op] | None:
        """Follow a rerun in the place of a call with compiled code. Returns the ops of its results."""
        ops: list[Op] = []
        self.flow.in_model, self.flow.paused = True, False
        with suppress(CannotRerunError), _saving_nothing():
            try:
                follow(self.flow, self._registry, forward, lambda result: ops.extend(self._ops_of(result)))
                return ops
            finally:
                self.flow.in_model, self.flow.paused = False, True
        return None

    def _ops_of(self, result: Any) -> list[Op]:
        with _torch.no_function_modes():
            return list(map(self.flow.op_of, tensors_in(result)))

    def _end_forward(self, forward: Forward, result: Any, stand_ins: list[Op] | None, ran_compiled: bool) -> None:
        if self.flow.is_full:
            return
        outputs = tensors_in(result)
        if stand_ins is not None and len(stand_ins) == len(outputs):
            for output, op in zip(outputs, stand_ins, strict=True):
                self.flow.bind(output, op)
        elif ran_compiled:
            forward.site.model.has_compiled_code, self.flow.complete = True, False
        self.flow.model_outputs.update(map(self.flow.op_of, outputs))
        self.flow.mode.put_in_place()


def follow(flow: Flow, registry: Registry, forward: Forward, then: Callable[[Any], None]) -> None:
    """Rerun a forward under a flow whose mode is in place. `then` gets the result."""

    def around(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        site, depth = registry.site(module), len(flow.open_sites)
        flow.open_sites += [] if site is None else [site]
        try:
            return call(*args, **kwargs)
        finally:
            del flow.open_sites[depth:]

    rerun(forward, grad=forward.grad == "grad", around=around, then=then)


def _saving_nothing() -> torch.autograd.graph.saved_tensors_hooks:
    """The rerun builds a graph only to show where gradients flow, so it need not keep its activations."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)
