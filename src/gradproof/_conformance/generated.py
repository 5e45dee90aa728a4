"""Inputs from a function of sizes and options."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._conformance import validation
from gradproof._conformance.cases import Case, InputSpace, OpArguments, derived_seed
from gradproof._report import GradproofError
from gradproof._run import user_code

_SPECIAL_SHARE = 1 / 8
"""The share of the elements that get the special value at random."""


class Make:
    """Makes the tensors of one case, in its dtype and on its device.

    Attributes:
        dtype: The dtype of the case.
        device: Its device.
    """

    def __init__(self, dtype: torch.dtype, device: str, special: float | None) -> None:
        self.dtype = dtype
        self.device = torch.device(device)
        self._special = special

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
        # Drawn wide and on the CPU, so that a case has the same values in each dtype and on each device.
        wide = torch.complex128 if self.dtype.is_complex else torch.float64
        values = torch.empty(_flat(shape), dtype=wide, device="cpu")
        values = values.normal_() if low is None or high is None else values.uniform_(low, high)
        values *= scale
        if special and self._special is not None and values.numel():
            _mix_in(values, self._special)
        return values.to(self.dtype).to(self.device).requires_grad_(grad)

    def indices(self, high: int, *shape: int | Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
        """Whole numbers from 0 to `high - 1`."""
        return torch.randint(max(high, 1), _flat(shape), device="cpu").to(self.device, dtype)


@dataclass(kw_only=True)
class GeneratedSpace(InputSpace):
    """The inputs that `function(make, **sizes, **options)` returns."""

    function: Callable[..., Any]

    def build(self, case: Case) -> OpArguments | None:
        special = self.special_value(case)
        if special is not None and _overflows(special, case.torch_dtype):
            return None
        # Not `torch.manual_seed`: it formats a traceback for each idle backend, which costs more than most inputs.
        seed = derived_seed(self.seed, case.draw, case.sizes)
        torch.default_generator.manual_seed(seed)
        _torch.seed_accelerator(torch.device(case.device).type, seed)
        named = self.sizes_and_options(case)
        who = f"The spec's function, given {', '.join(f'{key}={value!r}' for key, value in named.items())},"
        made = user_code.forward(self.function, (Make(case.torch_dtype, case.device, special),), named, who)
        return None if made is None else validation.call(made, "What the spec's function returns")

    def cost(self, sizes: Sequence[int]) -> float:
        return float(math.prod(max(size, 1) for size in sizes))


def _overflows(value: float, dtype: torch.dtype) -> bool:
    return math.isfinite(value) and abs(value) > torch.finfo(dtype).max


def _flat(shape: Sequence[int | Sequence[int]]) -> list[int]:
    """A shape that was given as sizes, as sequences of sizes, or as both."""
    sizes: list[int] = []
    for part in shape:
        sizes += [part] if isinstance(part, int) else part
    return sizes


def _mix_in(values: Tensor, special: float) -> None:
    """Put the value in a whole row, in the first half of another, and here and there. One row is left clean."""
    rows = values.view(-1, values.shape[-1] if values.ndim else 1)
    chosen = torch.rand(rows.shape, device="cpu") < _SPECIAL_SHARE
    chosen[0, : (rows.shape[1] + 1) // 2] = True
    if len(rows) > 1:
        chosen[-1] = False
    if len(rows) > 2:
        chosen[1] = True
    rows[chosen] = special
