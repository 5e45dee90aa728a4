"""A function on NumPy arrays, with its own gradient, as a function on tensors.

The foreign code runs inside a `torch.autograd.Function`, so every check sees it as one opaque kernel with a custom
backward. Each framework only has to supply a `RunForeign`.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import arguments, frames, tree

Array = np.ndarray[Any, Any]

Vjp = Callable[[list[Array]], Sequence[Any]]
"""The vector-Jacobian product: from the cotangent of each output to the gradient of each input, or None."""

BuildArguments = Callable[[Sequence[Any]], tuple[Any, Any]]
"""Puts values in the places of a call's tensors, and returns its `(args, kwargs)`."""


class ForeignResult(NamedTuple):
    """What a foreign function returned.

    Attributes:
        outputs: Flat.
        nest: Puts tensors into the structure that the outputs had.
        vjp: Its backward, if it has one and some input needs a gradient.
    """

    outputs: Sequence[Any]
    nest: Callable[[list[Tensor]], Any]
    vjp: Vjp | None


RunForeign = Callable[[list[Array], list[bool], BuildArguments], ForeignResult]
"""Calls a foreign function on arrays, given whether each of them needs a gradient."""


@dataclass
class _ForeignCall:
    """The parts of one call that are not tensors. A Function can only return tensors, so its forward sets `nest`."""

    build_arguments: BuildArguments
    needs_grad: list[bool]
    nest: Callable[[list[Tensor]], Any] = tuple


def as_torch_function(
    run: RunForeign, forward: Callable[..., Any], backward: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """A torch function that does its work through `run`. Findings name `forward`, and point to `backward`."""
    name = arguments.title(forward)
    operator = _autograd_function(name, run, forward, backward or forward)

    @functools.wraps(forward, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        # A tensor that is passed twice is one array on the other side too.
        tensors = {id(tensor): tensor for _, tensor in tree.tensors((args, kwargs))}

        def build_arguments(values: Sequence[Any]) -> tuple[Any, Any]:
            value_by_id = dict(zip(tensors, values, strict=True))
            foreign_args, foreign_kwargs = tree.replace((args, kwargs), lambda tensor: value_by_id[id(tensor)])
            return foreign_args, foreign_kwargs

        needs_grad = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors.values()]
        call = _ForeignCall(build_arguments, needs_grad)
        outputs = operator.apply(call, *tensors.values())
        return call.nest(list(outputs))

    function.__name__ = name
    return function


def _autograd_function(
    name: str, run: RunForeign, user_forward: Callable[..., Any], user_backward: Callable[..., Any]
) -> Any:
    """A subclass of `torch.autograd.Function` that is called `name`, as its node in the graph then is."""

    def forward(ctx: Any, call: _ForeignCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = run([to_array(tensor) for tensor in tensors], call.needs_grad, call.build_arguments)
        device = device_of(tensors)
        outputs = tuple(to_tensor(output).to(device) for output in result.outputs)
        constant = [output for output in outputs if result.vjp is None or not measures.is_float(output.dtype)]
        ctx.mark_non_differentiable(*constant)
        ctx.save_for_backward(*tensors)
        ctx.vjp_of_call = result.vjp
        ctx.needs_grad = call.needs_grad
        call.nest = result.nest
        return outputs

    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise GradproofError(f"{name} runs outside torch, so it has no second derivative here. Use order=1.")
        foreign = ctx.vjp_of_call([to_array(cotangent) for cotangent in cotangents])
        gradients = [
            _gradient(gradient, tensor, name) if needed and gradient is not None else None
            for gradient, tensor, needed in zip(foreign, ctx.saved_tensors, ctx.needs_grad, strict=True)
        ]
        return None, *gradients

    # A finding's source follows `__wrapped__`, and so leads to the user's code and not to this file.
    for ours, theirs in ((forward, user_forward), (backward, user_backward)):
        if frames.definition(theirs) is not None:
            vars(ours)["__wrapped__"] = theirs
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)


def device_of(tensors: Iterable[Tensor]) -> str:
    """Where the work of a call is done: on the device of its first tensor that is not on the CPU."""
    return next((str(tensor.device) for tensor in tensors if not tensor.is_cpu), "cpu")


def to_array(tensor: Tensor) -> Array:
    """The tensor's own memory and strides, where it is on the CPU."""
    tensor = measures.dense(tensor.detach()).cpu().resolve_conj().resolve_neg()
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    try:
        import ml_dtypes
    except ImportError as error:
        raise TypeError("NumPy has no bfloat16 without the package ml_dtypes") from error
    array: Array = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return array


def to_tensor(value: Any) -> Tensor:
    """A copy of anything that NumPy can read."""
    array = np.asarray(value, order="C")
    if any(step < 0 or step % array.itemsize for step in array.strides):  # NumPy ignores the stride of a size of 1
        array = array.copy()
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.view(np.int16), device="cpu").view(torch.bfloat16)
    return torch.tensor(array, device="cpu")


def _gradient(value: Any, like: Tensor, name: str) -> Tensor:
    gradient = value if isinstance(value, Tensor) else to_tensor(value)
    if gradient.shape != like.shape:
        raise GradproofError(
            f"The backward of {name} returns a gradient of shape {list(gradient.shape)} for an argument of shape "
            f"{list(like.shape)}."
        )
    return gradient.to(like.device, like.dtype)
