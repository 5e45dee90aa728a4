"""Finds the positions of a long input that an earlier one may depend on, so that only those need a cut.

One backward serves a whole window of positions. Each output is weighted far less than the one before it. In a causal
model a position's gradient then has the weight of its own output, and one that an earlier output reads stands out.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._invariants.inputs import Inputs
from gradproof._invariants.output_axes import Layout, unflattened
from gradproof._invariants.runner import Runner
from gradproof._invariants.trials import Job
from gradproof._run import tree
from gradproof._run.user_code import SubjectError

_WINDOW = 48
_MOST_WINDOWS = 8
_DECADES = 500
"""Of float64's 600, over which a window's weights are spread."""

_STANDS_OUT = 30.0
_MOST_SUSPECTS = 4


def suspects(runner: Runner, layout: Layout, inputs: Inputs) -> list[int]:
    """None are known for a model without gradients. They are only tried, so a wrong one does no harm."""
    name = layout.first_with(lambda axes: axes.sequence)
    source = _Source(inputs)
    found: dict[int, float] = {}

    def backward(result: Any) -> None:
        axes = layout.axes[name or ""]
        output = unflattened(dict(tree.tensors(result, "output"))[name or ""], axes, inputs).movedim(
            axes.sequence[0], 0
        )
        size = max(_WINDOW, -(-inputs.length // _MOST_WINDOWS))
        for start in range(0, inputs.length - 1, size) if source.tensor is not None else ():
            found.update(_standing_out(output, source, range(start, min(start + size, inputs.length))))

    with suppress(SubjectError, RuntimeError):
        if runner.is_exact:
            runner.run(
                Job(inputs.real_row() if not inputs.is_padded else inputs), listen=source.listening, then=backward
            )
    return sorted(found, key=found.__getitem__, reverse=True)[:_MOST_SUSPECTS]


class _Source:
    """The first floating-point tensor that has the rows and positions of the input, such as its embedding."""

    def __init__(self, inputs: Inputs) -> None:
        self.tensor: Tensor | None = None
        self.axis = inputs.axes[inputs.main].sequence[0]
        self._data = inputs.data

    @contextmanager
    def listening(self, model: nn.Module) -> Iterator[None]:
        with _torch.MODULE_CALLS.installed(self._around):
            yield

    def _around(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args = (self._tapped(args[0]), *args[1:]) if args else args
        return self._tapped(call(*args, **kwargs))

    def _tapped(self, value: Any) -> Any:
        if self.tensor is not None or not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        if value.shape[: self._data.ndim] != self._data.shape:
            return value
        self.tensor = value.detach().requires_grad_()
        return self.tensor.clone()


def _standing_out(output: Tensor, source: _Source, window: range) -> dict[int, float]:
    """The positions whose gradient is far larger than their weight explains, each with the factor."""
    assert source.tensor is not None
    places = torch.arange(len(output), device=output.device, dtype=torch.float64)
    weights = 10 ** (_DECADES / 2 - _DECADES * (places - window.start).clamp(0, len(window)) / len(window))
    is_inside = (places >= window.start) & (places < window.stop)
    pattern = torch.arange(1, output[0].numel() + 1, device=output.device).sin().view(output[0].shape)
    cotangent = weights.where(is_inside, 0).view(-1, *[1] * pattern.ndim) * pattern
    (gradient,) = torch.autograd.grad(output, source.tensor, cotangent, retain_graph=True)
    factors = gradient.movedim(source.axis, 0).flatten(1).nan_to_num(0).abs().amax(1) / weights
    usual = float(factors[is_inside].median()) or 1.0
    later = range(window.start + 1, len(output))
    return {place: float(factors[place]) / usual for place in later if factors[place] > _STANDS_OUT * usual}
