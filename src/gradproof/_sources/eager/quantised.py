"""How torch's quantised layers keep their weights, and which operators quantise values."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import quantisation
from gradproof._numerics.quantisation import Rounding

_REDUCED_LEVELS = 127
"""torch.ao's kernels give up one bit of an activation, so that their 16-bit sums cannot overflow."""

_FEWEST_LEVELS = 7
"""A clamp to a narrower range, such as ReLU6's, is part of the formula."""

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
    if not type(module).__module__.startswith("torch.ao.") and not callable(getattr(type(module), "weight", None)):
        return {}
    if callable(getattr(module, "get_weight", None)):
        weights = module.get_weight()  # type: ignore[operator]
    elif callable(getattr(type(module), "weight", None)):
        weights = {"weight": module.weight()}  # type: ignore[operator]
    else:
        return {}
    # One that is packed in float16 is unpacked in float32.
    return {name: each if each.is_quantized else each.half() for name, each in weights.items()}


def is_quantised(candidate: Any, reference: Any) -> bool:
    """Whether the candidate stores weights as codes, or simulates that, where the reference has floats."""
    if not isinstance(candidate, nn.Module):
        return False
    ours = _signs_of_quantisation(reference) if isinstance(reference, nn.Module) else 0
    return _signs_of_quantisation(candidate) > ours and _float_elements(reference) != 0


def _signs_of_quantisation(model: nn.Module) -> int:
    """How many modules are quantised. An index is an integer tensor too, but it comes with no scale."""
    count = 0
    for module in model.modules():
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        own += [(name, each) for name, each in _torch.plain_attributes(module).items() if isinstance(each, Tensor)]
        parts = [part for name, each in own if not nn.parameter.is_lazy(each) for _, part in stored_parts(name, each)]
        has_codes = any(quantisation.is_code(part) and _is_weight_like(part) for part in parts)
        has_floats = any(part.is_floating_point() and part.ndim > 1 and part.requires_grad for part in parts)
        is_packed = type(module).__module__.startswith("torch.ao.nn.") and "quantized" in type(module).__module__
        count += (has_codes and not has_floats) or is_packed or hasattr(module, "fake_quant_enabled")
    return count


def _is_weight_like(codes: Tensor) -> bool:
    """Codes of one byte may be packed into a vector. Wider ones are only known in a matrix."""
    return codes.numel() > 1 and (codes.ndim > 1 or codes.itemsize == 1)


def _float_elements(model: Any) -> int | None:
    return sum(each.numel() for each in model.parameters()) if isinstance(model, nn.Module) else None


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
    if isinstance(result, Tensor) and result.is_quantized and not schema.stock:
        return _of_quantised_result(result)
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


def _of_quantised_result(result: Tensor) -> Rounding | None:
    if result.qscheme() != torch.per_tensor_affine:
        return None
    return quantisation.of_codes(result.int_repr(), result.q_zero_point(), result.q_scale(), _bounds(result))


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
