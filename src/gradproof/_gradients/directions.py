"""The directions along which probes move the inputs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gradproof._gradients.shadow import Direction, Point, Shadow, Source
from gradproof._numerics import measures


def _pattern(like: Tensor, generator: torch.Generator) -> Tensor:
    return measures.random_signs(like, generator, torch.complex64 if like.is_complex() else torch.float32)


def balanced(
    shadow: Shadow, point: Point, generator: torch.Generator, sources: Iterable[Source] | None = None
) -> Direction:
    """A random direction in which every tensor weighs about the same, so that a small bias does not drown."""
    chosen = [s for s in (shadow.sources if sources is None else sources) if shadow.value(point, s).numel()]
    loudest = max((point.sizes[source] * point.norms[source] for source in chosen), default=0.0)
    direction = {}
    for source in chosen:
        factor = max(point.sizes[source], 1.0)
        if loudest and point.norms[source]:
            factor = min(factor, loudest / point.norms[source])
        direction[source] = _pattern(shadow.value(point, source), generator), factor
    return direction


def natural(shadow: Shadow, point: Point, generator: torch.Generator, size: float) -> Direction:
    """A random move of each tensor by `size` times its own scale."""
    return {
        source: (_pattern(shadow.value(point, source), generator), size * (point.sizes[source] or 1.0))
        for source in shadow.sources
    }


def relative(shadow: Shadow, point: Point, generator: torch.Generator, size: float = 1.0) -> Direction:
    """A random move of each element in proportion to itself, which never crosses zero."""
    values = {source: measures.finite(measures.wide(shadow.value(point, source))) for source in shadow.sources}
    return {source: (_pattern(value, generator) * value.abs(), size) for source, value in values.items()}


def along_ties(shadow: Shadow, point: Point, generator: torch.Generator) -> Direction:
    """A direction in which equal values stay equal and zeros stay zero, so that it runs along the kinks."""
    salt = 1e3 * (1 + float(torch.rand((), generator=generator)))
    direction = {}
    for source in shadow.sources:
        value = measures.finite(measures.wide(shadow.value(point, source)))
        direction[source] = value * torch.sin(salt * value.abs().clamp(min=1e-300).log() + salt), 1.0
    return direction


def element(shadow: Shadow, point: Point, source: Source, index: Iterable[int], unit: complex = 1) -> Direction:
    """A move of one element."""
    value = shadow.value(point, source)
    pattern = torch.zeros(value.shape, dtype=torch.complex64 if value.is_complex() else torch.float32)
    pattern[tuple(index)] = torch.tensor(unit)
    return {source: (pattern.to(value.device), point.sizes[source] or 1.0)}


def scale(point: Point, direction: Direction) -> float:
    """How large the change along a direction typically is: what a gap is measured against."""
    parts = []
    for source, (pattern, factor) in direction.items():
        gradient = point.gradient(source)
        if gradient is not None and point.norms[source]:
            even = pattern.dtype.to_real() == torch.float32 and pattern.numel() > 4096
            quick = even and bool((pattern.reshape(-1)[:: pattern.numel() // 61] != 0).all())
            parts.append(factor * (point.norms[source] if quick else measures.norm(gradient * pattern)))
    return measures.total(parts)
