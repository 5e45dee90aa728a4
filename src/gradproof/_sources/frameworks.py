"""Functions of NumPy, JAX and TensorFlow as subjects of any check."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradproof._report import GradproofError
from gradproof._report.words import counted
from gradproof._run import arguments, tree
from gradproof._sources.arrays import Array, BuildArguments, ForeignResult, as_torch_function, to_tensor
from gradproof._sources.source import require


def from_numpy(forward: Callable[..., Any], backward: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A torch function that calls NumPy code.

    Args:
        forward: Gets an array in place of each tensor, and returns an array or a tuple of them.
        backward: Gets `(grad_output, *args, **kwargs)`, where `grad_output` is a tuple if the output is. It returns
            a tuple with the gradient of each positional argument, or None for one that has none; a lone array is
            the first one's. Without it the function has no gradient, which will do for a reference.

    Example:
        >>> import numpy as np
        >>> import torch
        >>> import gradproof as gp
        >>> square = gp.from_numpy(np.square, lambda grad_output, x: 2 * x * grad_output)
        >>> x = torch.tensor([1.0, 3.0], requires_grad=True)
        >>> square(x).sum().backward()
        >>> x.grad
        tensor([2., 6.])
    """
    arguments.function(forward, "forward")
    if backward is not None:
        arguments.function(backward, "backward")
    return as_torch_function(functools.partial(_run_numpy, forward, backward), forward, backward)


def from_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A torch function that calls JAX code. Its backward is `jax.vjp`, so a `custom_vjp` is what gets checked.

    Tensors become JAX arrays, wherever they are nested, and other arguments stay as they are. 64-bit types are
    switched on for a call with float64 tensors, or with integers that do not fit 32 bits.

    Example:
        >>> import jax
        >>> import torch
        >>> import gradproof as gp
        >>> x = torch.linspace(-2, 2, 8, requires_grad=True)
        >>> gp.check_gradients(gp.from_jax(jax.nn.gelu), x).verdict
        'pass'
    """
    jax = require("jax", "jax", "from_jax")
    arguments.function(fn, "fn")
    # A `custom_vjp` keeps its backward as `bwd`.
    return as_torch_function(functools.partial(_run_jax, jax, fn), fn, getattr(fn, "bwd", None))


def from_tensorflow(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A torch function that calls TensorFlow code. Its backward is a `GradientTape`'s, so `tf.custom_gradient` counts.

    Tensors become TensorFlow tensors, wherever they are nested, and other arguments stay as they are. A gradient
    that comes as `IndexedSlices` is summed into a dense one.

    Example:
        >>> import tensorflow as tf
        >>> import torch
        >>> import gradproof as gp
        >>> x = torch.linspace(-2, 2, 8, requires_grad=True)
        >>> gp.check_gradients(gp.from_tensorflow(tf.nn.gelu), x).verdict
        'pass'
    """
    tf = require("tensorflow", "tensorflow", "from_tensorflow")
    arguments.function(fn, "fn")
    return as_torch_function(functools.partial(_run_tensorflow, tf, fn), fn)


def _spread(gradients: Iterable[Any], needs_grad: list[bool]) -> list[Any]:
    """From the gradients of the inputs that need one to those of all inputs, with None for the others."""
    remaining = iter(gradients)
    return [next(remaining) if needed else None for needed in needs_grad]


def _run_numpy(
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None,
    arrays: list[Array],
    needs_grad: list[bool],
    build_arguments: BuildArguments,
) -> ForeignResult:
    args, kwargs = build_arguments(arrays)
    result = forward(*args, **kwargs)
    if result is None:
        raise GradproofError(f"{arguments.title(forward)} returns None. Return its result.")
    several = isinstance(result, tuple | list)

    def nest(outputs: Sequence[Any]) -> Any:
        return tuple(outputs) if several else outputs[0]

    def vjp(cotangents: list[Array]) -> Sequence[Any]:
        assert backward is not None
        returned = _as_tuple(backward(nest(cotangents), *args, **kwargs))
        by_array = _gradients_by_array(returned, args)
        needed = itertools.compress(arrays, needs_grad)
        if len(returned) > len(args) or any(id(array) not in by_array for array in needed):
            raise GradproofError(
                f"backward returns {counted(len(returned), 'gradient')} for {len(args)} positional arguments. "
                "Return one for each, None where there is none, and pass what needs a gradient by position."
            )
        return [by_array.get(id(array)) for array in arrays]

    return ForeignResult(_as_tuple(result), nest, vjp if backward is not None and any(needs_grad) else None)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _gradients_by_array(returned: tuple[Any, ...], args: Sequence[Any]) -> dict[int, Any]:
    """By `id`, the gradient or None that a backward returned for each array. One that is passed twice gets the sum."""
    by_place = dict(tree.walk(returned))
    by_array: dict[int, Any] = {}
    for place, array in tree.walk(args):
        if not isinstance(array, np.ndarray) or place not in by_place:
            continue
        gradient, earlier = by_place[place], by_array.get(id(array))
        if earlier is None:
            by_array[id(array)] = gradient
        elif gradient is not None:
            by_array[id(array)] = earlier + gradient
    return by_array


def _run_jax(
    jax: Any, fn: Callable[..., Any], arrays: list[Array], needs_grad: list[bool], build_arguments: BuildArguments
) -> ForeignResult:
    is_wide = any(map(_needs_64_bits, arrays))

    def precision() -> AbstractContextManager[object]:
        """By default JAX would round doubles to 32 bits, and drop the upper half of an integer."""
        return jax.enable_x64(True) if is_wide else nullcontext()

    def of_primals(*primals: Any) -> Any:
        """`fn` as a function of only the inputs that need a gradient."""
        traced = zip(_spread(primals, needs_grad), values, strict=True)
        args, kwargs = build_arguments([value if primal is None else primal for primal, value in traced])
        return fn(*args, **kwargs)

    def vjp(cotangents: list[Array]) -> Sequence[Any]:
        with precision():
            flat = [_jax_cotangent(jax, cotangent) for cotangent in cotangents]
            gradients = jax_vjp(jax.tree.unflatten(structure, flat))
        return _spread((_conjugate(np.asarray(gradient)) for gradient in gradients), needs_grad)

    with precision():
        values = [jax.numpy.array(array) for array in arrays]
        if any(needs_grad):
            result, jax_vjp = jax.vjp(of_primals, *itertools.compress(values, needs_grad))
        else:
            result = of_primals()
    outputs, structure = jax.tree.flatten(result)
    return ForeignResult(outputs, functools.partial(jax.tree.unflatten, structure), vjp if any(needs_grad) else None)


def _needs_64_bits(array: Array) -> bool:
    """Indices are int64 in torch whatever their values, and JAX code is mostly written for int32."""
    if array.dtype in (np.int64, np.uint64):
        return not np.array_equal(array, array.astype(f"{array.dtype.kind}4"))
    return array.dtype in (np.float64, np.complex128)


def _jax_cotangent(jax: Any, cotangent: Array) -> Any:
    """JAX wants one for an integer output too, of the empty dtype `float0`."""
    if jax.numpy.issubdtype(cotangent.dtype, jax.numpy.inexact):
        return jax.numpy.array(_conjugate(cotangent))
    return np.zeros(cotangent.shape, jax.dtypes.float0)


def _conjugate(array: Array) -> Array:
    """JAX's complex gradient is the conjugate of torch's."""
    return array.conj() if np.iscomplexobj(array) else array


def _run_tensorflow(
    tf: Any, fn: Callable[..., Any], arrays: list[Array], needs_grad: list[bool], build_arguments: BuildArguments
) -> ForeignResult:
    def constant(array: Array) -> Any:
        return tf.constant(np.array(array, order="C"))

    values = [constant(array) for array in arrays]
    watched = list(itertools.compress(values, needs_grad))
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(watched)
        args, kwargs = build_arguments(values)
        result = fn(*args, **kwargs)
        outputs = [tf.convert_to_tensor(output) for output in tf.nest.flatten(result)]

    def vjp(cotangents: list[Array]) -> Sequence[Any]:
        is_float = [output.dtype.is_floating or output.dtype.is_complex for output in outputs]
        targets = list(itertools.compress(outputs, is_float))
        output_gradients = [constant(cotangent) for cotangent in itertools.compress(cotangents, is_float)]
        gradients = _spread(tape.gradient(targets, watched, output_gradients), needs_grad)
        return [
            _dense_gradient(gradient, array.shape) if isinstance(gradient, tf.IndexedSlices) else gradient
            for gradient, array in zip(gradients, arrays, strict=True)
        ]

    return ForeignResult(outputs, functools.partial(tf.nest.pack_sequence_as, result), vjp if watched else None)


def _dense_gradient(slices: Any, shape: tuple[int, ...]) -> Tensor:
    """Repeated rows are added in at least float32, so that no rounding of ours counts against the kernel."""
    rows = to_tensor(slices.indices).long().reshape(-1)
    values = to_tensor(slices.values)
    values = values.to(torch.promote_types(values.dtype, torch.float32)).reshape(len(rows), *shape[1:])
    return values.new_zeros(shape).index_add_(0, rows, values)
