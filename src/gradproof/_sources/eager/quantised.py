"""How torch's quantised layers keep their weights, and which operators quantise values."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import quantisation
from gradproof._numerics.quantisation import Rounding
from gradproof._run import reachable

_REDUCED_LEVELS = 127
"""torch.ao's kernels give up one bit of an activation, so that their 16-bit sums cannot overflow."""

_FEWEST_LEVELS = 7
"""A clamp to a narrower range, such as ReLU6's, is part of the formula."""

_KEEPING_CODES = ("clone", "_unsafe_view", "relu", "max_pool2d", "quantized_max_pool2d")
_RECURRENT = ("quantized_lstm", "quantized_gru")


def stored_parts(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A tensor as plain ones: itself, or the codes and scales that it is made of."""
    if _torch.is_wrapper(tensor):
        for key, inner in _torch.inner_tensors(tensor).items():
            yield from stored_parts(f"{name}.{key}", inner)
    elif tensor.is_quantized:
        yield f"{name}.codes", tensor.int_repr()
        is_single = tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric)
        yield f"{name}.scale", torch.tensor([tensor.q_scale()]) if is_single else tensor.q_per_channel_scales()
    elif _torch.is_dense(tensor):
        yield name, tensor


def packed_weights(module: nn.Module) -> dict[str, Tensor]:
    """The weights of a torch.ao layer, which are no parameters: a method unpacks them."""
    layer: Any = module
    if not _is_ao_layer(module):
        return {}
    if hasattr(module, "get_weight"):
        weights = layer.get_weight()
    else:
        weights = {"weight": layer.weight()} if callable(getattr(module, "weight", None)) else {}
    # One that is packed in float16 is unpacked in float32.
    return {name: each if each.is_quantized else each.half() for name, each in weights.items()}


def is_quantised(candidate: Any, reference: Any) -> bool:
    """Whether the candidate has codes in the place of some of the reference's floats, or simulates that.

    A table of indices or a mask of bytes is made of integers too, but no floats have gone for it.
    """
    ours, theirs = _Contents.of(reference), _Contents.of(candidate)
    return theirs.ao_layers > ours.ao_layers or (theirs.codes > ours.codes and theirs.floats < ours.floats)


class _Contents(NamedTuple):
    """How many elements a model stores as floats and as codes, and how many of torch.ao's layers it has."""

    floats: int
    codes: int
    ao_layers: int

    @classmethod
    def of(cls, function: Any) -> "_Contents":
        """A tied weight counts at each of its places, since quantising unties it."""
        held = list(reachable.captured(function))
        modules = [module for _, root in reachable.distinct_modules(held) for module in root.modules()]
        tensors = [each for _, each in held if isinstance(each, Tensor)]
        tensors += [each for module in modules for each in _own_tensors(module)]
        parts = [part for each in tensors if not nn.parameter.is_lazy(each) for _, part in stored_parts("", each)]
        codes = sum(part.numel() for part in parts if quantisation.is_code(part))
        floats = sum(part.numel() for part in parts if part.is_floating_point() and part.itemsize > 1)
        return cls(floats, codes, sum(map(_is_ao_layer, modules)))


def _own_tensors(module: nn.Module) -> list[Tensor]:
    attributes = [each for each in _torch.plain_attributes(module).values() if isinstance(each, Tensor)]
    return [*module.parameters(recurse=False), *module.buffers(recurse=False), *attributes]


def _is_ao_layer(module: nn.Module) -> bool:
    """One with packed weights, or a `FakeQuantize`."""
    homes = [kind.__module__ for kind in type(module).__mro__]
    return any(home.startswith("torch.ao.nn.") and "quantized" in home for home in homes) or hasattr(
        module, "fake_quant_enabled"
    )


def rounding_of(schema: _torch.Schema, args: Any, kwargs: Any, result: Any) -> Rounding | None:
    """The rounding that an operator does, if it quantises."""
    name = schema.name.rpartition("::")[2].removesuffix("_")
    values = args[0] if args and isinstance(args[0], Tensor) else None
    if values is None or not values.numel() or not isinstance(result, Tensor | tuple):
        return None
    if name.startswith(("quantize_per_", "fake_quantize_per_", "_fake_quantize_per_")) and "dynamic" not in name:
        return _to_declared_grid(schema, args, kwargs, result)
    if name.endswith("_dynamic") or name in _RECURRENT:
        return quantisation.dynamic(values, _REDUCED_LEVELS)
    if isinstance(result, Tensor) and result.is_quantized and not schema.view and name not in _KEEPING_CODES:
        return _of_quantised_result(result, is_calibrated=not schema.stock)
    if name == "round" and values.is_floating_point():
        return quantisation.to_steps(values)
    if isinstance(result, Tensor) and result.is_floating_point() and result.itemsize == 1 < values.itemsize:
        return quantisation.to_float8(values, result.dtype)
    return None


def _to_declared_grid(schema: _torch.Schema, args: Any, kwargs: Any, result: Any) -> Rounding:
    values: Tensor = args[0]
    axis = schema.argument("axis", args, kwargs)
    shape = [-1 if dim == axis else 1 for dim in range(values.ndim)]
    scale, zero = (torch.as_tensor(each, device=values.device).float().reshape(shape) for each in args[1:3])
    low, high = (schema.argument(name, args, kwargs) for name in ("quant_min", "quant_max"))
    return quantisation.to_grid(values, scale, zero, _bounds(result) if low is None else (low, high))


def _of_quantised_result(result: Tensor, is_calibrated: bool) -> Rounding | None:
    """A pooling has the range of its input, and a sigmoid a fixed one. Neither can be too wide or too narrow."""
    if result.qscheme() != torch.per_tensor_affine:
        return None
    found = quantisation.of_codes(result.int_repr(), result.q_zero_point(), result.q_scale(), _bounds(result))
    return found if is_calibrated else quantisation.with_fixed_range(found)


def _bounds(quantised: Tensor) -> tuple[float, float]:
    limits = torch.iinfo(quantised.dtype)
    return limits.min, limits.max


def clamp_of(schema: _torch.Schema, args: Any, kwargs: Any) -> Rounding | None:
    """For a clamp to the range of some codes, what it clips. The `round` that goes with it comes before or after."""
    if schema.name.removesuffix("_") != "clamp" or not args[0].numel():
        return None
    low, high = (schema.argument(name, args, kwargs) for name in ("min", "max"))
    if not all(isinstance(each, int | float) and each % 1 == 0 for each in (low, high)) or high - low < _FEWEST_LEVELS:
        return None
    return replace(quantisation.to_steps(args[0], (low, high)), error=0.0)


def joined(roundings: list[Rounding]) -> tuple[Rounding, ...]:
    """With each `round` and the clamp of the same tensor as one. A clamp by itself quantises nothing."""
    clamps = {each.count: each for each in roundings if not each.error}
    return tuple(
        replace(clamps[each.count], error=each.error) if each.headroom is None and each.count in clamps else each
        for each in roundings
        if each.error
    )
