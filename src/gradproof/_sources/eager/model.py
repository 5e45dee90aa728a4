"""Runs a torch module or function: traced, steered, as it is, or for its gradients."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._run import reachable, tree, user_code
from gradproof._run.graph import Graph
from gradproof._run.guard import Guard
from gradproof._run.sites import Sites
from gradproof._shadow.live import LiveShadow, WideCopies
from gradproof._sources.eager.tracing import Tracer, ports, value_name
from gradproof._sources.source import Inputs, NoExactRunError, Source, Tensors

Around = Callable[[str, nn.Module | None, Callable[..., Any], Any, Any], Any]
_Weights = dict[Tensor, Tensor]


class _Finished(BaseException):
    """Ends a run that has given all that was wanted. No `except Exception` in the model stops it."""


class EagerModel(Source):
    """A module, or a function with the modules that it holds.

    Args:
        role: What an error calls it, such as "The reference".
    """

    noun = "the quantised model"
    advice_for_training = "Call .eval() on it."
    has_exact = True
    has_backward = True

    def __init__(self, function: Callable[..., Any], role: str, guard: Guard) -> None:
        super().__init__()
        self.function = function
        self._role = role
        self._guard = guard
        self._wide_copies = WideCopies()
        self._steerable: set[str] = set()
        held = list(reachable.captured(function))
        modules = reachable.distinct_modules(held)
        self.sites = Sites({"" if len(modules) == 1 else name: module for name, module in modules})
        roots = self.sites.roots.items()
        self._stored = dict(each for prefix, root in roots for each in reachable.module_tensors(prefix, root))
        self._stored |= {name: each for name, each in held if isinstance(each, Tensor) and name not in self._stored}
        guard.keep([module for _, module in modules])

    def trace(self, inputs: Inputs, exact: bool = False) -> Graph:
        tracer = Tracer(self._stored, self._guard.keep_tensor)
        with self._running(inputs) as own, _torch.OPERATORS.installed(tracer.origins):
            self._call(own, tracer.around)
        self._steerable |= tracer.steerable
        if exact:
            tracer.graph.values |= self.steer(inputs, {}, tracer.graph.values, exact=True)
        return tracer.graph

    def steer(self, inputs: Inputs, fed: Tensors, wanted: Collection[str], exact: bool = False) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}

        def visit(name: str, tensor: Tensor) -> None:
            with _torch.invisible():
                if name in wanted:
                    found[name] = tensor.dequantize() if tensor.is_quantized else tensor.clone()
                    if len(found) == len(wanted):
                        raise _Finished
                # In place, since the code around the call may use the tensor again, as a residual connection does.
                if name in fed and name in self._steerable and fed[name].shape == tensor.shape:
                    tensor.copy_(fed[name])

        weights = {self._stored[name]: value for name, value in fed.items() if name in self._stored}
        with self._running(inputs, exact, weights) as own, suppress(_Finished):
            self._call(own, _visiting(visit))
        return found

    def outputs(self, inputs: Inputs) -> dict[str, Tensor]:
        found = ports(self.result(inputs), "output", is_root=True)
        return {port: each.dequantize() if each.is_quantized else each for port, each in found}

    def result(self, inputs: Inputs) -> Any:
        with self._running(inputs) as own:
            return user_code.forward(self.function, *own, self._role)

    def gradients(
        self, inputs: Inputs, cotangents: Tensors, wanted: Collection[str], exact: bool = False
    ) -> dict[str, Tensor]:
        edges: dict[str, Any] = {}
        results: dict[str, Tensor] = {}

        def visit(name: str, tensor: Tensor) -> None:
            if name in cotangents:
                results[name] = tensor
            if name not in wanted or name not in self._steerable or not torch.is_grad_enabled():
                return
            if not tensor.requires_grad:  # an input, or the result of a frozen layer
                tensor.add_(torch.zeros((), dtype=tensor.dtype, device=tensor.device, requires_grad=True))
            edges[name] = get_gradient_edge(tensor)

        with self._running(inputs, exact) as own, torch.enable_grad():
            self._call(own, _visiting(visit))
            edges |= {name: each for name, each in self._stored.items() if name in wanted and each.requires_grad}
            roots = {name: each for name, each in results.items() if each.requires_grad}
            if not roots or not edges:
                return {}
            starts = [cotangents[name].to(each.device) for name, each in roots.items()]
            options = {"grad_outputs": starts, "allow_unused": True}
            found = user_code.forward(torch.autograd.grad, (list(roots.values()), list(edges.values())), options)
        return {name: measures.dense(each) for name, each in zip(edges, found, strict=True) if each is not None}

    def _call(self, inputs: Inputs, around: Around) -> Any:
        with self.sites.follow(around_site=around):
            root = self.sites.roots.get("")
            return user_code.forward(around, ("", root, self.function, *inputs), {}, self._role)

    @contextmanager
    def _running(self, inputs: Inputs, exact: bool = False, weights: _Weights | None = None) -> Iterator[Inputs]:
        """Each run starts from the user's state, but for some other `weights`, and gets inputs of its own."""
        self._guard.reset()
        copies = WideCopies() if weights else self._wide_copies
        shadow = LiveShadow(copies if exact else None, fix_draws=False)
        stored = list(self._stored.values()) if exact else []
        own = tree.snapshot(inputs, lambda each: shadow.own_copy(self._adapted(each)))
        with ExitStack() as stack:
            stack.enter_context(_torch.eager_if_compiled())
            stack.enter_context(_torch.no_fused_transformers())
            stack.enter_context(torch.no_grad())
            stack.enter_context(_pointed_back([*stored, *(weights or ())]))
            for weight, value in (weights or {}).items():
                weight.data = value.to(weight.device, weight.dtype)
            if exact:
                stack.enter_context(shadow.running(stored))
            yield own
        if exact and shadow.eps > measures.eps(torch.float64):
            raise NoExactRunError

    def _adapted(self, tensor: Tensor) -> Tensor:
        """A float input follows a model that is all in one other dtype, as a quantised copy in bfloat16 is."""
        dtypes = {each.dtype for each in self._stored.values() if isinstance(each, nn.Parameter)}
        dtypes = {dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1}
        return measures.cast(tensor, dtypes.pop()) if len(dtypes) == 1 and tensor.is_floating_point() else tensor


def _visiting(visit: Callable[[str, Tensor], None]) -> Around:
    """Shows each tensor at the boundary of a call, under the name that it has if it is first seen there."""

    def around(site: str, module: nn.Module | None, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        for port, tensor in [*ports(args, "args", not site), *ports(kwargs, "kwargs", not site)]:
            visit(value_name(site, port), tensor)
        result = run(*args, **kwargs)
        for port, tensor in ports(result, "output", not site):
            visit(value_name(site, port), tensor)
        return result

    return around


@contextmanager
def _pointed_back(weights: list[Tensor]) -> Iterator[None]:
    """Within this, weights may point at other values. Their own memory is never written to."""
    before = [(weight, weight.data, weight.grad) for weight in weights if weight.is_leaf and _torch.is_dense(weight)]
    try:
        yield
    finally:
        for weight, data, grad in before:
            weight.data, weight.grad = data, grad
