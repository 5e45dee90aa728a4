"""Builds the tree of calls of a `Run` while a model runs. Live checks and recorded traces share it.

They differ only in what becomes of a tensor, which a subclass says: a check puts it on the tape, a trace in a file.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._run import frames, sites
from gradproof._run.model import Call, Description, GradMode, Port, Run

C = TypeVar("C", bound=Call)


class Modes(NamedTuple):
    """The global modes that a call runs under. Take them before our own bookkeeping switches any off."""

    grad: GradMode
    autocast: torch.dtype | None

    @classmethod
    def now(cls) -> "Modes":
        """Those of this thread at this moment."""
        autocast = max(_torch.autocast_dtypes().values(), key=measures.eps, default=None)
        return cls(grad_mode(), autocast)


def grad_mode() -> GradMode:
    """Whether this thread builds a graph at this moment."""
    if torch.is_grad_enabled():
        return "grad"
    return "hidden" if _torch.in_function_forward() else "no_grad"


class Boundary(NamedTuple):
    """The tensors that go into a call or come out of it, and their nesting if that is kept."""

    ports: Mapping[str, Port]
    layout: Any = None


class Capture(ABC, Generic[C]):
    """Adds each call to the last micro-batch of `run`, under the calls that are open."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.open_calls: list[C] = []

    def enter(self, call: C, module: nn.Module | None, modes: Modes, args: Any, kwargs: Any) -> None:
        """A call begins. A plain function has no module."""
        call.inputs, call.input_layout = self.take_inputs(args, kwargs)
        call.grad_mode, call.autocast = modes
        call.compiled = module is not None and _torch.is_compiled(module)
        if call.path not in self.run.modules:
            self.run.modules[call.path] = self.describe(module)
        if self.open_calls:
            self.open_calls[-1].children.append(call)
        else:
            self.run.micro_batches[-1].calls.append(call)
        self.open_calls.append(call)

    def leave(self, result: Any) -> None:
        """The innermost open call returns."""
        call = self.open_calls.pop()
        call.outputs, call.output_layout = self.take_outputs(result)

    def unwind(self, depth: int) -> None:
        """Close the calls that an exception has left, down to `depth` open ones."""
        del self.open_calls[depth:]

    def describe(self, module: nn.Module | None) -> Description:
        """A module's class, settings and code, as they are at its first call."""
        if module is None:
            return Description("function")
        inner = _torch.unwrapped(module)
        line = frames.definition(getattr(inner, "forward", None))
        return Description(_torch.class_name(inner), sites.settings(inner), None if line is None else str(line))

    @abstractmethod
    def take_inputs(self, args: Any, kwargs: Any) -> Boundary:
        """Keep the tensors among a call's arguments, under names such as `args[0]`."""

    @abstractmethod
    def take_outputs(self, result: Any) -> Boundary:
        """Keep the tensors in a call's result, under names such as `output[0]`."""
