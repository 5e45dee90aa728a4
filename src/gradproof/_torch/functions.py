"""Custom `autograd.Function`s: each call of their forward, however `apply` was reached.

A patch on `Function.apply` cannot do this. From torch 2.14 on `apply` is a method in C++, and an alias such as
`op = Op.apply` goes straight there. But in every release that C++ code reads the same attributes of the class:
`_backward_cls` to make the node, then `forward`, then `setup_context` if there is one. So we listen to those reads.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from gradproof._torch.dispatch import in_transform
from gradproof._torch.interception import Interception, patched, probe_tensor


@dataclass(eq=False)
class FunctionCall:
    """One call of a Function's forward.

    Attributes:
        grad_enabled: Whether gradients were on where it was applied. Within the forward they are always off.
        args: The forward's arguments, without `ctx`.
        result: What the forward returned.
        node: Its `ctx`, which becomes the `grad_fn` of its outputs. Known once the forward is over.
    """

    function: Any
    grad_enabled: bool
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    node: Any = None

    @property
    def tracked(self) -> list[Tensor]:
        """The arguments that require a gradient. Autograd does not look into lists."""
        return [arg for arg in self.args if isinstance(arg, Tensor) and arg.requires_grad]

    @property
    def makes_node(self) -> bool:
        """Whether autograd adds this call to the graph."""
        return self.grad_enabled and bool(self.tracked)

    @property
    def outputs(self) -> dict[int, Tensor]:
        """The results that will require a gradient, by their `output_nr`."""
        excluded = {id(tensor) for tensor in self.node.non_differentiable or ()}
        results = self.result if isinstance(self.result, tuple) else (self.result,)
        return {
            number: result
            for number, result in enumerate(results)
            if isinstance(result, Tensor)
            and (result.is_floating_point() or result.is_complex())
            and id(result) not in excluded
        }

    @property
    def is_checkpoint(self) -> bool:
        """Whether this is torch's reentrant checkpoint."""
        return self.function is CheckpointFunction

    @property
    def preserves_rng_state(self) -> bool:
        """For a checkpoint, whether it repeats its random draws."""
        return bool(self.args[1])

    @property
    def wraps_library_operator(self) -> bool:
        """Whether `torch.library` made the Function for a custom operator. It cannot be applied by itself."""
        return bool(self.function.__name__.startswith("GeneratedBackwardFor_"))


class FunctionListener:
    """Hears of the Functions that this thread applies, outside `torch.func` transforms."""

    def around_forward(self, call: FunctionCall) -> AbstractContextManager[None]:
        """A context that is open while the forward and its `setup_context` run."""
        return nullcontext()

    def after_jvp(self, node: Node, tangents: Any) -> None:
        """The `jvp` of a call has returned."""

    def inline_checkpoint(self) -> bool:
        """Asked at each reentrant checkpoint. True runs its function as plain code, which builds the whole graph."""
        return False


def function_of(node: Node) -> Any:
    """The `autograd.Function` behind a node, or None for a node written in C++."""
    return node._forward_cls if isinstance(node, BackwardCFunction) else None


def in_function_forward() -> bool:
    """Whether the forward of an `autograd.Function` is running, as under reentrant checkpointing."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class _AttributeReads:
    """Follows `apply` through the attributes that it reads, and hands it wrappers that tell the listener."""

    def __init__(self, listener: FunctionListener) -> None:
        self._listener = listener
        self._before_forward: FunctionCall | None = None
        self._before_setup: tuple[FunctionCall, ExitStack] | None = None

    def substitute(self, function: Any, name: str, value: Any) -> Any:
        """What the reader of `function.name` gets in place of `value`."""
        if name == "_backward_cls":
            self._before_forward = FunctionCall(function, torch.is_grad_enabled())
        elif name == "forward" and self._before_forward is not None and self._before_forward.function is function:
            call, self._before_forward = self._before_forward, None
            return functools.partial(self._forward, call, value)
        elif name == "setup_context" and self._before_setup is not None:
            (call, stack), self._before_setup = self._before_setup, None
            return functools.partial(self._setup_context, call, stack, value)
        elif name == "jvp":
            return functools.wraps(value)(functools.partial(self._jvp, value))
        elif name == "apply" and function is CheckpointFunction and self._listener.inline_checkpoint():
            return _inlined_checkpoint
        return value

    def _forward(self, call: FunctionCall, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        takes_ctx = bool(args) and function_of(args[0]) is call.function
        call.args, call.kwargs = args[1:] if takes_ctx else args, kwargs
        with ExitStack() as stack:
            stack.enter_context(self._listener.around_forward(call))
            call.result = forward(*args, **kwargs)
            if takes_ctx:
                call.node = args[0]
            else:  # `setup_context` comes next, and is part of the call
                self._before_setup = call, stack.pop_all()
        return call.result

    def _setup_context(
        self, call: FunctionCall, stack: ExitStack, setup: Callable[..., Any], node: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        with stack:
            call.node = node
            return setup(node, *args, **kwargs)

    def _jvp(self, jvp: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tangents = jvp(*args, **kwargs)
        if args:
            self._listener.after_jvp(args[0], tangents)
        return tangents


def _inlined_checkpoint(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args)


def _install(listener: FunctionListener) -> AbstractContextManager[None]:
    metaclass: Any = type(Function)
    original, reads, thread = metaclass.__getattribute__, _AttributeReads(listener), threading.get_ident()

    def getattribute(function: Any, name: str) -> Any:
        value = original(function, name)
        if threading.get_ident() != thread or in_transform():
            return value
        return reads.substitute(function, name, value)

    return patched(metaclass, "__getattribute__", getattribute)


class _WithCtx(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return -x


class _WithSetup(Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return -x

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass


class _ProbeListener(FunctionListener):
    def __init__(self) -> None:
        self.nodes: list[Any] = []

    @contextmanager
    def around_forward(self, call: FunctionCall) -> Iterator[None]:
        yield
        if call.makes_node and list(call.outputs) == [0]:
            self.nodes.append(call.node)

    def inline_checkpoint(self) -> bool:
        return True


def _probe(install: Callable[[FunctionListener], AbstractContextManager[Any]]) -> bool:
    """Both styles of Function must be heard, through aliases that were bound before the patch."""
    aliases: list[Callable[[Tensor], Tensor]] = [_WithCtx.apply, _WithSetup.apply]
    leaf, listener = probe_tensor(), _ProbeListener()
    with install(listener):
        outputs = [apply(leaf) for apply in aliases]
        inlined = checkpoint(torch.neg, leaf, use_reentrant=True, preserve_rng_state=False)
    return listener.nodes == [output.grad_fn for output in outputs] and function_of(inlined.grad_fn) is None


FUNCTIONS: Interception[FunctionListener] = Interception("calls of a custom autograd.Function", _install, _probe)
