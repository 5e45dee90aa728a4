"""The directions along which finite differences move the variables."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gradproof._gradients.balance import BasePoint, Direction, Move, Variable
from gradproof._numerics import measures

_HASH_FREQUENCY = 1e3
"""`sin(frequency * log|x|)` stands in for a random function of x, so it must differ for values that are close."""

_SMALLEST_LOGGED = 1e-300
"""Keeps the logarithm of a zero finite."""

_LARGE_PATTERN = 4096
_PATTERN_SAMPLES = 61


def balanced(point: BasePoint, variables: Iterable[Variable], generator: torch.Generator) -> Direction:
    """A random direction in which every tensor weighs about the same, so that a small bias does not drown."""
    chosen = [variable for variable in variables if point.value(variable).numel()]
    largest_change = max((point.sizes[variable] * point.norms[variable] for variable in chosen), default=0.0)
    direction = {}
    for variable in chosen:
        # A tensor with a tiny gradient would need a huge move to catch up, and so leave the linear range.
        factor = max(point.sizes[variable], 1.0)
        if largest_change and point.norms[variable]:
            factor = min(factor, largest_change / point.norms[variable])
        direction[variable] = Move(_random_pattern(point.value(variable), generator), factor)
    return direction


def by_tensor_size(point: BasePoint, variables: Iterable[Variable], generator: torch.Generator) -> Direction:
    """A random move of each tensor by about its own root mean square."""
    return {
        variable: Move(_random_pattern(point.value(variable), generator), point.sizes[variable] or 1.0)
        for variable in variables
    }


def by_element_size(point: BasePoint, variables: Iterable[Variable], generator: torch.Generator) -> Direction:
    """A random move of each element in proportion to itself, so that a small step never crosses zero."""
    direction = {}
    for variable in variables:
        value = _finite_value(point, variable)
        direction[variable] = Move(_random_pattern(value, generator) * value.abs(), 1.0)
    return direction


def along_ties(point: BasePoint, variables: Iterable[Variable], generator: torch.Generator) -> Direction:
    """A direction in which equal values stay equal and zeros stay zero, so that it runs along the kinks."""
    frequency = _HASH_FREQUENCY * (1 + float(torch.rand((), generator=generator)))
    direction = {}
    for variable in variables:
        value = _finite_value(point, variable)
        log_size = value.abs().clamp(min=_SMALLEST_LOGGED).log()
        direction[variable] = Move(value * torch.sin(frequency * log_size + frequency), 1.0)
    return direction


def one_element(point: BasePoint, variable: Variable, index: Iterable[int], unit: complex = 1) -> Direction:
    """A move of one element. For a complex one, `unit` says which way in the plane."""
    value = point.value(variable)
    pattern = torch.zeros(value.shape, dtype=_pattern_dtype(value))
    pattern[tuple(index)] = torch.tensor(unit)
    return {variable: Move(pattern.to(value.device), point.sizes[variable] or 1.0)}


def units(tensor: Tensor) -> tuple[complex, ...]:
    """The independent ways in which an element of this tensor can move."""
    return (1, 1j) if tensor.is_complex() else (1,)


def scaled(direction: Direction, factor: float) -> Direction:
    """The same direction, `factor` times as long."""
    return {variable: Move(move.pattern, factor * move.factor) for variable, move in direction.items()}


def typical_change(point: BasePoint, direction: Direction) -> float:
    """How large the slope along a direction would typically be with other signs: what a gap is measured against."""
    parts = []
    for variable, move in direction.items():
        gradient = point.gradient(variable)
        if gradient is None or not point.norms[variable]:
            continue
        if _is_large_and_even(move.pattern):
            parts.append(move.factor * point.norms[variable])
        else:
            parts.append(move.factor * measures.norm(gradient * move.pattern))
    return measures.total(parts)


def _is_large_and_even(pattern: Tensor) -> bool:
    """Whether a pattern is many random signs, so that multiplying by it would barely change a norm."""
    if pattern.dtype.to_real() != torch.float32 or pattern.numel() <= _LARGE_PATTERN:
        return False
    # The only other float32 pattern is that of `one_element`, and a few samples show its zeros.
    samples = pattern.reshape(-1)[:: pattern.numel() // _PATTERN_SAMPLES]
    return bool((samples != 0).all())


def _pattern_dtype(like: Tensor) -> torch.dtype:
    return torch.complex64 if like.is_complex() else torch.float32


def _random_pattern(like: Tensor, generator: torch.Generator) -> Tensor:
    return measures.random_signed_sizes(like, generator, _pattern_dtype(like))


def _finite_value(point: BasePoint, variable: Variable) -> Tensor:
    return measures.finite(measures.wide(point.value(variable)))
