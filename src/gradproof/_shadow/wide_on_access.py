"""Gradients in the live shadow, for a model that is too large to have all its weights and gradients in float64.

Autograd gives a gradient the dtype of its weight, so a float64 gradient needs a float64 weight. Here each access to a
large parameter makes one, which lives only as long as its operator runs. Its gradient is folded as it appears.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import folding
from gradproof._shadow.live import LiveShadow


class _NarrowView(NamedTuple):
    """What the graph saves in the place of a view of a widened weight."""

    weight: Tensor
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class WideOnAccess:
    """One run.

    Attributes:
        folds: The fold of each weight's gradient, over all backwards.
    """

    def __init__(self, shadow: LiveShadow, weights: Sequence[Tensor]) -> None:
        self.folds = {weight: weight.new_zeros(folding.BINS, dtype=torch.float64) for weight in weights}
        self._shadow = shadow
        self._copies: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()

    @contextmanager
    def installed(self, model: nn.Module) -> Iterator[None]:
        """A context in which `module.weight` gives such a copy, while `parameters()` gives the weight itself."""
        with ExitStack() as stack:
            if self.folds:
                for module in model.modules():
                    stack.enter_context(_torch.parameters_read_through(module, self._read))
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))
                stack.callback(setattr, self._shadow, "before_write", self._shadow.before_write)
                self._shadow.before_write = self._refuse_write
            yield

    def by_name(self, model: nn.Module) -> dict[str, Tensor]:
        """The `folds`, under the names that the model has for their weights."""
        return {name: self.folds[weight] for name, weight in model.named_parameters() if weight in self.folds}

    def _refuse_write(self, tensor: Tensor) -> None:
        if _torch.is_dense(tensor) and tensor.untyped_storage() in self._copies:
            raise RuntimeError("the forward changes a large weight in place, and this run has only copies of those")

    def _read(self, weight: Any) -> Any:
        return _widen(weight, self) if isinstance(weight, Tensor) and weight in self.folds else weight

    def widened(self, weight: Tensor) -> Tensor:
        """A new copy."""
        with _torch.invisible():
            wide = self._shadow.widened(weight.detach())
        self._copies[wide.untyped_storage()] = weight
        return wide

    def add(self, weight: Tensor, gradient: Tensor) -> None:
        """Take in a part of a gradient. `.grad` gets zeros that take no memory, to show that there was one."""
        with _torch.invisible():
            self.folds[weight] += folding.fold(gradient)
            weight.grad = weight.new_zeros(()).expand_as(weight)

    def _pack(self, tensor: Tensor) -> Tensor | _NarrowView:
        weight = self._copies.get(tensor.untyped_storage()) if _torch.is_dense(tensor) else None
        if weight is None:
            return tensor.detach()
        return _NarrowView(weight, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _unpack(self, saved: Tensor | _NarrowView) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        return self.widened(saved.weight).as_strided(saved.shape, saved.stride, saved.offset)


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, run: WideOnAccess) -> Tensor:
        ctx.weight, ctx.run = weight, run
        return run.widened(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.run.add(ctx.weight, gradient)
        return None, None


_widen: Callable[[Tensor, WideOnAccess], Tensor] = _Widen.apply
