"""The directions along which finite differences move the variables."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from gradproof._gradients.point import BasePoint, Direction, Move, Variable
from gradproof._numerics import folding, measures
from gradproof._numerics.folding import Tiled
from gradproof._shadow.replay import Pattern, values_of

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
        direction[variable] = Move(random_pattern(point, variable, generator), factor)
    return direction


def by_tensor_size(point: BasePoint, variables: Iterable[Variable], generator: torch.Generator) -> Direction:
    """A random move of each tensor by about its own root mean square."""
    return {
        variable: Move(random_pattern(point, variable, generator), point.sizes[variable] or 1.0)
        for variable in variables
    }


def by_element_size(point: BasePoint, variables: Iterable[Variable], generator: torch.Generator) -> Direction:
    """A random move of each element in proportion to itself, so that a small step never crosses zero."""

    def scaled_by_size(variable: Variable, signs: Pattern) -> Tensor:
        return values_of(signs) * _finite_value(point, variable).abs()

    return {
        each: Move(made_late(point, partial(scaled_by_size, each, random_pattern(point, each, generator))), 1.0)
        for each in variables
    }


def along_ties(point: BasePoint, variables: Iterable[Variable], generator: torch.Generator) -> Direction:
    """A direction in which equal values stay equal and zeros stay zero, so that it runs along the kinks."""
    frequency = _HASH_FREQUENCY * (1 + float(torch.rand((), generator=generator)))

    def hashed(variable: Variable) -> Tensor:
        value = _finite_value(point, variable)
        log_size = value.abs().clamp(min=_SMALLEST_LOGGED).log()
        return value * torch.sin(frequency * log_size + frequency)

    return {variable: Move(made_late(point, partial(hashed, variable)), 1.0) for variable in variables}


def random_pattern(point: BasePoint, variable: Variable, generator: torch.Generator) -> Pattern:
    """Random signs and sizes for a variable. Where its gradient is folded they are tiled, so that the fold will do."""
    like = point.value(variable)
    if point.folds and folding.can_fold(like.shape, like.dtype):
        tile = measures.random_signed_sizes(like.new_empty(folding.BINS), generator, torch.float32)
        return Tiled(tile, tuple(like.shape))
    return measures.random_signed_sizes(like, generator, _pattern_dtype(like))


def made_late(point: BasePoint, make: Callable[[], Tensor]) -> Pattern:
    """A pattern of a large model is made each time that it is used, since all of them would be as large as it."""
    return make if point.folds else make()


def crossing(point: BasePoint, variable: Variable, move: Move, generator: torch.Generator) -> Pattern:
    """A move's pattern times random signs and sizes."""
    if isinstance(move.source, Tiled):
        tile = move.source.tile
        return move.source._replace(tile=tile * measures.random_signed_sizes(tile, generator))
    if point.folds:
        signs = random_pattern(point, variable, generator)
        return lambda: move.pattern * values_of(signs).real
    return move.pattern * measures.random_signed_sizes(move.pattern.real, generator)


def summed(point: BasePoint, first: Pattern, second: Pattern, weight: float) -> Pattern:
    """`first + weight * second`, in float64 so that it is their very sum."""
    if isinstance(first, Tiled) and isinstance(second, Tiled):
        return first._replace(tile=weight * measures.wide(second.tile) + first.tile)
    return made_late(point, lambda: weight * measures.wide(values_of(second)) + values_of(first))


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
    return {variable: Move(move.source, factor * move.factor) for variable, move in direction.items()}


def typical_change(point: BasePoint, direction: Direction) -> float:
    """How large the slope along a direction would typically be with other signs: what a gap is measured against."""
    moves = {variable: move for variable, move in direction.items() if point.norms[variable]}
    uneven = [variable for variable, move in moves.items() if not _is_large_and_even(move.source)]
    norms = point.of_gradients(uneven, lambda each, gradient: measures.norm(gradient * moves[each].pattern))
    return measures.total(move.factor * norms.get(each, point.norms[each]) for each, move in moves.items())


def _is_large_and_even(pattern: Pattern) -> bool:
    """Whether a pattern is many random signs, so that multiplying by it would barely change a norm."""
    if not isinstance(pattern, Tensor):
        return isinstance(pattern, Tiled)
    if pattern.dtype.to_real() != torch.float32 or pattern.numel() <= _LARGE_PATTERN:
        return False
    # The only other float32 pattern is that of `one_element`, and a few samples show its zeros.
    samples = pattern.reshape(-1)[:: pattern.numel() // _PATTERN_SAMPLES]
    return bool((samples != 0).all())


def _pattern_dtype(like: Tensor) -> torch.dtype:
    return torch.complex64 if like.is_complex() else torch.float32


def _finite_value(point: BasePoint, variable: Variable) -> Tensor:
    return measures.finite(measures.wide(point.value(variable)))
