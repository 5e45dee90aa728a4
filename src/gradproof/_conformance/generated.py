"""Inputs from a function of sizes and options."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradproof._conformance.cases import Case, Inputs, Space
from gradproof._report import GradproofError
from gradproof._run import user_code


class Make:
    """Makes the tensors of one case, in its dtype and on its device.

    Attributes:
        dtype: The dtype of the case.
        device: Its device.
    """

    def __init__(self, dtype: torch.dtype, device: str, special: float | None) -> None:
        self.dtype, self.device, self._special = dtype, torch.device(device), special

    def __call__(
        self,
        *shape: int | Sequence[int],
        scale: float = 1.0,
        low: float | None = None,
        high: float | None = None,
        grad: bool = True,
        special: bool = True,
    ) -> Tensor:
        """Normal values times `scale`, or uniform ones from `low` to `high`.

        Its gradient is checked unless `grad` is false, and it gets the special values unless `special` is.
        """
        if (low is None) != (high is None):
            raise GradproofError("make() needs both low= and high=, or neither.")
        wide = torch.complex128 if self.dtype.is_complex else torch.float64
        values = torch.empty(_flat(shape), dtype=wide, device="cpu")
        values = values.normal_() if low is None or high is None else values.uniform_(low, high)
        values *= scale
        if special and self._special is not None and values.numel():
            _scatter(values, self._special)
        return values.to(self.dtype).to(self.device).requires_grad_(grad)

    def indices(self, high: int, *shape: int | Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
        """Whole numbers from 0 to `high - 1`."""
        return torch.randint(max(high, 1), _flat(shape), device="cpu").to(self.device, dtype)


@dataclass(kw_only=True)
class Generated(Space):
    """The inputs that `function(make, **sizes, **options)` returns."""

    function: Callable[..., Any]

    def build(self, case: Case) -> Inputs | None:
        special = None if case.special is None else self.specials[case.special]
        dtype = getattr(torch, case.dtype)
        if special is not None and math.isfinite(special) and abs(special) > torch.finfo(dtype).max:
            return None
        torch.manual_seed(hash((self.seed, case.draw, case.sizes)) % 2**63)
        named = dict(zip(self.sizes, case.sizes, strict=True)) | self.chosen(case)
        what = f"The spec's function, given {', '.join(f'{key}={value!r}' for key, value in named.items())},"
        made = user_code.forward(self.function, (Make(dtype, case.device, special),), named, what)
        return None if made is None else as_inputs(made, "What the spec's function returns")

    def cost(self, sizes: Sequence[int]) -> float:
        return float(math.prod(max(size, 1) for size in sizes))


def as_inputs(value: Any, what: str) -> Inputs:
    """A call from a tensor, a tuple of arguments, a dict of keywords, or `(args, kwargs)`."""
    if isinstance(value, Tensor):
        return Inputs((value,), {})
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return Inputs((), dict(value))
    if not isinstance(value, tuple | list):
        raise GradproofError(f"{what} must be a tuple of arguments or (args, kwargs), not {type(value).__name__}.")
    if len(value) == 2 and isinstance(value[0], tuple | list) and isinstance(value[1], Mapping):
        return Inputs(tuple(value[0]), dict(value[1]))
    return Inputs(tuple(value), {})


def _flat(shape: Sequence[int | Sequence[int]]) -> list[int]:
    return [size for part in shape for size in ([part] if isinstance(part, int) else part)]


def _scatter(values: Tensor, special: float) -> None:
    """Put the value in a whole row, in the first half of another, and here and there. One row is left clean."""
    rows = values.view(-1, values.shape[-1] if values.ndim else 1)
    chosen = torch.rand(rows.shape, device="cpu") < 1 / 8
    chosen[0, : (rows.shape[1] + 1) // 2] = True
    if len(rows) > 1:
        chosen[-1] = False
    if len(rows) > 2:
        chosen[1] = True
    rows[chosen] = special
