"""A function on NumPy arrays, with its own gradient, as a function on tensors."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import arguments, frames, tree

Array = np.ndarray[Any, Any]
Pull = Callable[[list[Array]], Sequence[Any]]
"""From the gradient of each output to that of each input, or None."""

Build = Callable[[Sequence[Any]], tuple[Any, Any]]
"""Puts values in the places of a call's tensors, and returns its `(args, kwargs)`."""


class Ran(NamedTuple):
    """A foreign function's outputs, how to nest others in their places, and its backward if one was asked for."""

    outputs: Sequence[Any]
    nest: Callable[[list[Tensor]], Any]
    pull: Pull | None


Runner = Callable[[list[Array], list[bool], Build], Ran]
"""Calls a foreign function on arrays, of which some need a gradient."""


def bridged(run: Runner, forward: Callable[..., Any], backward: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A torch function that does its work through `run`. Findings name `forward`, and point to `backward`."""

    def go(ctx: Any, call: dict[str, Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        ran = run([to_array(tensor) for tensor in tensors], call["needs"], call["build"])
        device = device_of(tensors)
        outputs = tuple(to_tensor(output).to(device) for output in ran.outputs)
        ctx.mark_non_differentiable(*(t for t in outputs if ran.pull is None or not measures.is_float(t.dtype)))
        ctx.save_for_backward(*tensors)
        ctx.pull, ctx.needs, call["nest"] = ran.pull, call["needs"], ran.nest
        return outputs

    def back(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise GradproofError(f"{name} runs outside torch, so it has no second derivative here. Use order=1.")
        found = zip(ctx.pull([to_array(grad) for grad in grads]), ctx.saved_tensors, ctx.needs, strict=True)
        return None, *(
            _gradient(grad, tensor, name) if need and grad is not None else None for grad, tensor, need in found
        )

    name = arguments.title(forward)
    for ours, theirs in ((go, forward), (back, backward or forward)):
        if frames.definition(theirs) is not None:
            vars(ours)["__wrapped__"] = theirs
    methods = {"forward": staticmethod(go), "backward": staticmethod(back)}
    operator: Any = type(name, (torch.autograd.Function,), methods)

    @functools.wraps(forward, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        tensors = list({id(tensor): tensor for _, tensor in tree.tensors((args, kwargs))}.values())

        def build(values: Sequence[Any]) -> tuple[Any, Any]:
            places = dict(zip(map(id, tensors), values, strict=True))
            return tree.replace((args, kwargs), lambda tensor: places[id(tensor)])  # type: ignore[no-any-return]

        call: dict[str, Any] = {"build": build, "needs": [t.requires_grad and torch.is_grad_enabled() for t in tensors]}
        outputs = operator.apply(call, *tensors)
        return call["nest"](list(outputs))

    function.__name__ = name
    return function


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
