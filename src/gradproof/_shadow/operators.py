"""What the recorder must know about single operators, beyond what their schemas declare."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures, placement
from gradproof._numerics.tolerances.masks import MASK_LEVEL, soft_mask_depth
from gradproof._shadow.operands import flatten
from gradproof._shadow.tape import Ref
from gradproof._torch import Schema

_MASK_POSITIONS = {"add": None, "add_": 1, "baddbmm": 0}
"""The operators that may add a mask, and which of their tensors it then is. None stands for either."""

_RUNNING_STATISTICS = ("running_mean", "running_var")


def is_uninitialised(schema: Schema) -> bool:
    """Whether it returns memory that nothing has written."""
    return schema.stock and schema.name.removeprefix("new_").startswith("empty")


def is_random(schema: Schema, args: Any, kwargs: Any) -> bool:
    """Whether this call draws random numbers."""
    if "nondeterministic_seeded" not in schema.tags:
        return False
    for switch in ("dropout_p", "training"):
        if switch in schema.arguments:
            return bool(schema.argument(switch, args, kwargs))
    return True


def drops_gradient(schema: Schema, differentiable: bool) -> bool:
    """Whether this random operator sends no gradient to the parameters of its distribution.

    The gamma sampler alone has a derivative, which counts if autograd follows the call, as `differentiable` says.
    """
    if schema.name == _torch.GAMMA_SAMPLER:
        return not differentiable
    return schema.name.removesuffix("_") in _torch.SAMPLERS


def written_tensors(schema: Schema, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that it declares it will change in place."""
    if not schema.written:
        return []
    return flatten([schema.argument(name, args, kwargs) for name in schema.written])


def running_statistics(schema: Schema, args: Any, kwargs: Any) -> list[Tensor]:
    """The running mean and variance of batch norm, which it updates without always declaring it."""
    if "batch_norm" not in schema.name or "backward" in schema.name or "running_mean" not in schema.arguments:
        return []
    return flatten([schema.argument(name, args, kwargs) for name in _RUNNING_STATISTICS])


def require_indices_in_range(schema: Schema, args: Any) -> None:
    """A lookup past the end of a table raises on a CPU, and leaves a GPU unusable for the rest of the process."""
    if schema.name == "embedding" and args[1].numel() and int(args[1].max()) >= len(args[0]):
        raise IndexError(f"index {int(args[1].max())} is out of range for an embedding of {len(args[0])} rows")


def steering(schema: Schema, tensors: list[Tensor]) -> list[int]:
    """Which of its tensors decide a shape. A replay must see these as the real run did."""
    if schema.name in _torch.BOOLEAN_INDEXING:  # the first tensor is the one that is indexed
        return [index for index in range(1, len(tensors)) if tensors[index].dtype == torch.bool]
    if "dynamic_output_shape" not in schema.tags:
        return []
    if "nonzero" in schema.name or "unique" in schema.name:  # here floating-point values decide it too
        return list(range(len(tensors)))
    return [index for index, tensor in enumerate(tensors) if not measures.is_float(tensor.dtype)]


class SoftenedMask(NamedTuple):
    """Gentler `values` for the additive mask that is tensor number `argument` of an operator.

    They leave a softmax as it is, unless the mask `hides_a_row` in full.
    """

    argument: int
    values: Tensor
    hides_a_row: bool


class MaskSoftener:
    """Gives the additions of a mask a gentler one, with the same effect on a softmax.

    Beside a mask of -1e9 even float64 has no room for a small step, so a fully masked row would look like noise. To
    tell a mask waits for the device, so that is done once for each, and not in each layer.
    """

    def __init__(self) -> None:
        self._hides_a_row: dict[Ref, bool | None] = {}  # None for a constant that is no mask

    def soften(self, schema: Schema, tensors: list[Tensor], refs: list[Ref], live: list[bool]) -> SoftenedMask | None:
        """None unless this call adds a mask."""
        index = _added_constant(schema, live)
        if index is None:
            return None
        if refs[index] not in self._hides_a_row or refs[index].buffer.written:
            self._hides_a_row[refs[index]] = _hides_a_row(tensors[index])
        if (hides_a_row := self._hides_a_row[refs[index]]) is None:
            return None
        return SoftenedMask(index, _softened(tensors[index], tensors[:index] + tensors[index + 1 :]), hides_a_row)


def _hides_a_row(tensor: Tensor) -> bool | None:
    """None if it is no mask that could be softened. -inf means the same in every dtype."""
    if not _has_masked_and_open_elements(tensor):
        return None
    hidden = tensor <= MASK_LEVEL
    return bool(hidden.all(-1).any()) if (hidden & tensor.isfinite()).any() else None


def _softened(tensor: Tensor, scores: list[Tensor]) -> Tensor:
    mask = measures.wide(tensor)
    peaks = [
        measures.wide(each.nan_to_num(0, 0, 0).abs().max()) for each in map(measures.dense, scores) if each.numel()
    ]
    largest_score = torch.stack([mask.new_zeros(()), *(peak.to(mask) for peak in peaks)]).max()
    # The logarithm keeps the order of masks of different depths, such as the sum of two.
    softened = -soft_mask_depth(largest_score) * (1 + (mask / MASK_LEVEL).log())
    return torch.where((mask <= MASK_LEVEL) & mask.isfinite(), softened, mask)


def _added_constant(schema: Schema, live: list[bool]) -> int | None:
    """Which tensor it is, if the operator adds one constant to values that are live."""
    if schema.name not in _MASK_POSITIONS or len(live) < 2 or live.count(False) != 1:
        return None
    index = live.index(False)
    return index if _MASK_POSITIONS[schema.name] in (None, index) else None


def _has_masked_and_open_elements(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() < 2 or tensor.layout != torch.strided:
        return False
    if tensor.dtype.itemsize < 2:  # float8 has no `aminmax`
        return False
    lowest, highest = tensor.aminmax()
    return float(lowest) <= MASK_LEVEL < float(highest)


class AlteredGradient(NamedTuple):
    """A documented `feature` of torch that changes a gradient, and the part of a gradient that it `passes`."""

    feature: str
    passes: Callable[[Tensor], Tensor]


def altered_gradient(schema: Schema, args: Any, kwargs: Any) -> AlteredGradient | None:
    """How this call alters the gradient of its first argument on purpose, if it does."""
    if schema.name in _torch.ON_SYMMETRIC_MATRICES:
        return AlteredGradient("a matrix that is taken to be symmetric", lambda change: (change + change.mH) / 2)
    if schema.name in _torch.EMBEDDINGS:
        return _altered_embedding_gradient(schema, args, kwargs)
    return None


def _altered_embedding_gradient(schema: Schema, args: Any, kwargs: Any) -> AlteredGradient | None:
    """`padding_idx` zeroes the gradient of one row, and `scale_grad_by_freq` divides each by its number of uses."""
    rows = len(args[0])
    indices = placement.moved(args[1]).reshape(-1).long()
    # An embedding bag leaves its padding out of the forward too, so its gradient is the true one.
    padding = schema.argument("padding_idx", args, kwargs) if schema.name == "embedding" else None
    padded = padding is not None and padding >= 0 and bool((indices == padding).any())
    by_frequency = bool(schema.argument("scale_grad_by_freq", args, kwargs))
    if not (padded or by_frequency):
        return None

    features = []
    row_factors = torch.ones(rows, dtype=torch.float64, device=indices.device)
    if padded:
        features.append("padding_idx")
        row_factors[padding] = 0
    if by_frequency:
        features.append("scale_grad_by_freq")
        row_factors /= indices.bincount(minlength=rows).clamp(min=1)
    return AlteredGradient(" and ".join(features), row_factors[:, None].mul)
