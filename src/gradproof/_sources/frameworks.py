"""Functions of NumPy, JAX and TensorFlow as subjects of any check."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradproof._report import GradproofError
from gradproof._run import arguments, tree
from gradproof._sources.arrays import Array, Build, Ran, bridged, to_tensor


def from_numpy(forward: Callable[..., Any], backward: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A torch function that calls NumPy code.

    Args:
        forward: Gets an array in place of each tensor, and returns an array or a tuple of them.
        backward: Gets `(grad_output, *args, **kwargs)`, where `grad_output` is a tuple if the output is. It returns
            a tuple with the gradient of each positional argument, or None for one that has none; a lone array is
            the first one's. Without it the function has no gradient, which will do for a reference.
    """
    arguments.function(forward, "forward")
    if backward is not None:
        arguments.function(backward, "backward")

    def run(arrays: list[Array], needs: list[bool], build: Build) -> Ran:
        args, kwargs = build(arrays)
        result = forward(*args, **kwargs)
        several = isinstance(result, tuple | list)
        if result is None:
            raise GradproofError(f"{arguments.title(forward)} returns None. Return its result.")

        def pull(grads: list[Array]) -> Sequence[Any]:
            assert backward is not None
            given = backward(tuple(grads) if several else grads[0], *args, **kwargs)
            return _by_array(given if isinstance(given, tuple | list) else (given,), args, arrays, needs)

        nest = tuple if several else lambda outputs: outputs[0]
        return Ran(result if several else [result], nest, pull if backward is not None and any(needs) else None)

    return bridged(run, forward, backward)


def from_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A torch function that calls JAX code. Its backward is `jax.vjp`, so a `custom_vjp` is what gets checked.

    Tensors become JAX arrays, wherever they are nested, and other arguments stay as they are. 64-bit types are
    switched on for a call with float64 tensors.
    """
    jax = _framework("jax")
    arguments.function(fn, "fn")

    def run(arrays: list[Array], needs: list[bool], build: Build) -> Ran:
        wide = any(array.dtype in (np.float64, np.complex128) for array in arrays)
        precision = (lambda: jax.enable_x64(True)) if wide else nullcontext

        def of_floats(*floats: Any) -> Any:
            supply = iter(floats)
            args, kwargs = build([next(supply) if need else value for value, need in zip(values, needs, strict=True)])
            return fn(*args, **kwargs)

        def pull(grads: list[Array]) -> Sequence[Any]:
            with precision():
                # JAX's cotangent is the conjugate of torch's gradient.
                seeds = [
                    jax.numpy.array(_conjugate(grad))
                    if jax.numpy.issubdtype(grad.dtype, jax.numpy.inexact)
                    else np.zeros(grad.shape, jax.dtypes.float0)
                    for grad in grads
                ]
                found = iter(vjp(jax.tree.unflatten(structure, seeds)))
            return [_conjugate(np.asarray(next(found))) if need else None for need in needs]

        with precision():
            values = [jax.numpy.array(array) for array in arrays]
            floats = [value for value, need in zip(values, needs, strict=True) if need]
            vjp: Any
            result, vjp = jax.vjp(of_floats, *floats) if floats else (of_floats(), None)
        outputs, structure = jax.tree.flatten(result)
        return Ran(outputs, lambda tensors: jax.tree.unflatten(structure, tensors), pull if floats else None)

    return bridged(run, fn, getattr(fn, "bwd", None))


def from_tensorflow(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A torch function that calls TensorFlow code. Its backward is a `GradientTape`'s, so `tf.custom_gradient` counts.

    Tensors become TensorFlow tensors, wherever they are nested, and other arguments stay as they are. A gradient
    that comes as `IndexedSlices` is summed into a dense one.
    """
    tf = _framework("tensorflow")
    arguments.function(fn, "fn")

    def run(arrays: list[Array], needs: list[bool], build: Build) -> Ran:
        values = [tf.constant(np.array(array, order="C")) for array in arrays]
        watched = [value for value, need in zip(values, needs, strict=True) if need]
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(watched)
            args, kwargs = build(values)
            result = fn(*args, **kwargs)
            outputs = [tf.convert_to_tensor(output) for output in tf.nest.flatten(result)]

        def pull(grads: list[Array]) -> Sequence[Any]:
            pairs = [
                (o, tf.constant(np.array(g, order="C")))
                for o, g in zip(outputs, grads, strict=True)
                if o.dtype.is_floating or o.dtype.is_complex
            ]
            found = iter(tape.gradient([output for output, _ in pairs], watched, [seed for _, seed in pairs]))
            gradients = [next(found) if need else None for need in needs]
            return [
                _summed(g, a.shape) if isinstance(g, tf.IndexedSlices) else g
                for g, a in zip(gradients, arrays, strict=True)
            ]

        return Ran(outputs, lambda tensors: tf.nest.pack_sequence_as(result, tensors), pull if watched else None)

    return bridged(run, fn)


def _framework(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise GradproofError(f"from_{name} needs {name}. Install it with: pip install 'gradproof[{name}]'") from error


def _conjugate(array: Array) -> Array:
    return array.conj() if np.iscomplexobj(array) else array


def _summed(slices: Any, shape: tuple[int, ...]) -> Tensor:
    """Repeated rows are added in at least float32, so that no rounding of ours counts against the kernel."""
    values, rows = to_tensor(slices.values), to_tensor(slices.indices).long().reshape(-1)
    values = values.to(torch.promote_types(values.dtype, torch.float32)).reshape(len(rows), *shape[1:])
    return values.new_zeros(shape).index_add_(0, rows, values)


def _by_array(given: Sequence[Any], args: Sequence[Any], arrays: list[Array], needs: list[bool]) -> list[Any]:
    """Sort the gradients of a call's arguments by array; one that is passed twice gets their sum."""
    places = [name for name, part in tree.walk(args) if isinstance(part, np.ndarray)]
    parts, grads = dict(tree.walk(args)), dict(tree.walk(tuple(given)))
    found: dict[int, Any] = {}
    for place in places:
        key, grad = id(parts[place]), grads.get(place)
        if grad is not None:
            found[key] = found[key] + grad if key in found else grad
    reached = {id(parts[place]) for place in places if place in grads}
    if len(given) > len(args) or any(
        need and id(array) not in reached for array, need in zip(arrays, needs, strict=True)
    ):
        raise GradproofError(
            f"backward returns {len(given)} gradient{'s' * (len(given) != 1)} for {len(args)} positional arguments. "
            "Return one for each, None where there is none, and pass what needs a gradient by position."
        )
    return [found.get(id(array)) for array in arrays]
