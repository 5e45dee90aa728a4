"""Inputs made from one of the user's samples, by changing its dtype and those sizes that the reference lets change.

Nothing says which dimensions of a sample belong together, as the inner ones of a matrix product do. So dimensions of
equal size are changed in ever larger sets, and each smallest set that the reference accepts becomes an axis.
"""

import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._conformance import resizing
from gradproof._conformance.cases import Case, InputSpace, OpArguments, derived_seed
from gradproof._numerics import measures
from gradproof._run import user_code

_MOST_DIMS_TO_SPLIT = 7
"""More dimensions of one size have too many subsets to try, so they change all together or not at all."""

_PRODUCTS_PER_ELEMENT = 64
"""A matrix product does about this many multiplications in the time that one element takes elsewhere."""

_LOOSEST_INDEX_BOUND = 8
"""Indices into a size would hardly all stay below an eighth of it."""


class _SampleDim(NamedTuple):
    """One dimension of one of the sample's tensors, which is given by its number."""

    tensor: int
    dim: int


@dataclass(frozen=True)
class _SampleAxis:
    """Dimensions of one size that change together.

    Attributes:
        with_integers: Plain integers of that size among the arguments change too, as `normalized_shape` must.
    """

    size: int
    dims: frozenset[_SampleDim]
    with_integers: bool


@dataclass(kw_only=True)
class SampleSpace(InputSpace):
    """One sample and its variations."""

    sample: OpArguments
    axes: list[_SampleAxis] = field(default_factory=list)

    @property
    def own_dtype(self) -> torch.dtype:
        """The sample's dtype, in place of which a case has its own."""
        return self.named_dtypes[0]

    def require_gradients(self, required: Sequence[bool]) -> None:
        """Make some of the sample's tensors require a gradient, though the user has not asked for that."""
        pairs = zip(self.sample.tensors, required, strict=True)
        self.sample = self.sample.replaced([tensor.detach().requires_grad_(flag) for tensor, flag in pairs])
        self.backward_optional = True

    def is_sample(self, case: Case) -> bool:
        same_values = case.sizes == self.usual_sizes and not any(case.starts) and not case.draw
        return same_values and case.torch_dtype == self.own_dtype

    def keeps_strides(self, case: Case) -> bool:
        return self.is_sample(case)

    def cost(self, sizes: Sequence[int]) -> float:
        elements = sum(math.prod(shape) for shape in self._shapes(sizes))
        # The reference may be a matrix product of the three largest sizes.
        products = math.prod(sorted(max(size, 1) for size in sizes)[-3:])
        return max(elements, products / _PRODUCTS_PER_ELEMENT)

    def build(self, case: Case) -> OpArguments | None:
        generator = torch.Generator().manual_seed(derived_seed(self.seed, case.draw))
        tensors = []
        for given, shape, starts in zip(self.sample.tensors, self._shapes(case.sizes), self._starts(case), strict=True):
            values = self._values(given.detach(), shape, starts, case, generator)
            if values is not None and measures.is_float(given.dtype) and given.dtype == self.own_dtype:
                values = _cast(values, case.torch_dtype)
            if values is None:
                return None
            # On the sample's own device, a tensor that the user left on the CPU stays there.
            device = given.device if case.device == self.sample.device else case.device
            tensors.append(values.to(device).requires_grad_(given.requires_grad))
        return self._with_integers_resized(self.sample.replaced(tensors), case)

    def _shapes(self, sizes: Sequence[int]) -> list[list[int]]:
        """The shape of each tensor when the axes have these sizes."""
        return self._put_along_axes(sizes, [list(tensor.shape) for tensor in self.sample.tensors])

    def _starts(self, case: Case) -> list[list[int]]:
        """For each tensor and dim, where in the sample the case's values begin."""
        # Another draw starts elsewhere in the sample, so that rows keep their company.
        starts = [start + case.draw * (1 + axis.size // 3) for start, axis in zip(case.starts, self.axes, strict=True)]
        return self._put_along_axes(starts, [[0] * tensor.ndim for tensor in self.sample.tensors])

    def _put_along_axes(self, values: Sequence[int], by_tensor_and_dim: list[list[int]]) -> list[list[int]]:
        for axis, value in zip(self.axes, values, strict=True):
            for tensor, dim in axis.dims:
                by_tensor_and_dim[tensor][dim] = value
        return by_tensor_and_dim

    def _values(
        self, given: Tensor, shape: list[int], starts: list[int], case: Case, generator: torch.Generator
    ) -> Tensor | None:
        """One tensor of the sample at the case's sizes. None if it has no such form."""
        if not _torch.is_dense(given):
            return given
        if self.is_sample(case) and case.device == self.sample.device:
            return given  # with its own strides, which any copy would lose
        if not given.numel():
            return given if shape == list(given.shape) else given.cpu().new_empty(shape)
        if not measures.is_float(given.dtype):
            given = given.cpu()
            return resizing.integers(given, shape, starts, self._index_bound(given, case))
        values = resizing.floats(given.cpu(), shape, starts, generator)
        if case.draw and given.ndim and not self.axes:  # with no axis to start elsewhere on, draws would be equal
            return values.roll(case.draw, 0)
        return values

    def _index_bound(self, integers: Tensor, case: Case) -> resizing.IndexBound | None:
        """Integers are taken for indices into the smallest size that holds them, unless they are far below it."""
        if integers.dtype not in (torch.int32, torch.int64):
            return None
        top = int(integers.max())
        holding = [
            resizing.IndexBound(axis.size, size)
            for axis, size in zip(self.axes, case.sizes, strict=True)
            if 0 < top <= axis.size
        ]
        if close := [bound for bound in holding if bound.old <= _LOOSEST_INDEX_BOUND * (top + 1)]:
            return min(close)
        # They may be no indices, so they never grow. In case they are, they shrink with the size.
        return min((resizing.IndexBound(old, min(old, new)) for old, new in holding), default=None)

    def _with_integers_resized(self, inputs: OpArguments, case: Case) -> OpArguments:
        new_sizes = {axis.size: size for axis, size in zip(self.axes, case.sizes, strict=True) if axis.with_integers}
        kwargs = {key: _renumbered(value, new_sizes) for key, value in inputs.kwargs.items()}
        return OpArguments(_renumbered(inputs.args, new_sizes), kwargs)


def space_of(sample: OpArguments, number: int, seed: int, reference: Callable[..., Any]) -> SampleSpace:
    """Find the axes of a sample, by trying other sizes on the reference."""
    dtype = varied_dtype(sample)
    device = "cpu" if _runs_on_cpu(reference, sample) else sample.device
    constants = _constants(sample, reference)
    space = SampleSpace(number=number, seed=seed, sizes={}, named_dtypes=(dtype,), sample=sample, constants=constants)

    def can_change(axis: _SampleAxis) -> bool:
        with_axis = replace(space, axes=[axis])
        for size in (axis.size - 1, axis.size // 2, axis.size + 2):  # it may have to stay even, or stay a divisor
            if size <= 1:  # broadcasting accepts 1 in any place
                continue
            inputs = with_axis.build(Case(number, measures.dtype_name(dtype), device, sizes=(size,), starts=(0,)))
            if inputs is not None and _accepts(reference, inputs):
                return True
        return False

    axes = [axis for size, dims in _dims_by_size(sample).items() for axis in _split_into_axes(size, dims, can_change)]
    return replace(space, axes=axes, sizes={_axis_name(axis, sample): axis.size for axis in axes})


def varied_dtype(sample: OpArguments) -> torch.dtype:
    """The dtype that is varied: that of the first floating-point tensor. Tensors in other dtypes keep theirs."""
    floats = [tensor for tensor in sample.tensors if measures.is_float(tensor.dtype)]
    non_scalars = [tensor for tensor in floats if tensor.ndim]  # a scalar, such as a scale, often stays in float32
    return (non_scalars or floats or sample.tensors)[0].dtype


def _dims_by_size(sample: OpArguments) -> dict[int, list[_SampleDim]]:
    dims = defaultdict(list)
    for number, tensor in enumerate(sample.tensors):
        if not _torch.is_dense(tensor):
            continue
        for dim, size in enumerate(tensor.shape):
            if size > 1:
                dims[size].append(_SampleDim(number, dim))
    return dims


def _split_into_axes(
    size: int, dims: list[_SampleDim], can_change: Callable[[_SampleAxis], bool]
) -> Iterator[_SampleAxis]:
    """The smallest sets of dimensions of one size that can change without the others."""
    left = set(dims)
    counts = range(1, len(dims) + 1) if len(dims) <= _MOST_DIMS_TO_SPLIT else [len(dims)]
    for with_integers, count in itertools.product((False, True), counts):
        for chosen in itertools.combinations(sorted(left), count):
            axis = _SampleAxis(size, frozenset(chosen), with_integers)
            if axis.dims <= left and can_change(axis):
                left -= axis.dims
                yield axis


def _axis_name(axis: _SampleAxis, sample: OpArguments) -> str:
    first = min(axis.dims)
    return f"{sample.names[first.tensor]}.shape[{first.dim}]"


def _runs_on_cpu(reference: Callable[..., Any], sample: OpArguments) -> bool:
    """Whether sizes can be tried on the CPU, where an index out of range is only an exception."""
    return sample.device == "cpu" or _accepts(reference, sample.replaced([tensor.cpu() for tensor in sample.tensors]))


def _accepts(reference: Callable[..., Any], inputs: OpArguments) -> bool:
    try:
        with _torch.eager_if_compiled(), _torch.CheckedSizes():
            inputs.copied().given_to(reference, "The reference")
    except user_code.SubjectError:
        return False
    return True


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The tensor in another dtype, unless that cannot hold its values."""
    if dtype == tensor.dtype:
        return tensor
    values = measures.finite(measures.wide(tensor))
    limits = torch.finfo(dtype)
    if measures.peak(values) > limits.max or 0 < measures.rms(values) < limits.tiny:
        return None
    return tensor.to(dtype)


def _renumbered(value: Any, new_sizes: Mapping[int, int]) -> Any:
    """An argument with its plain integers replaced, in sequences too."""
    if type(value) in (tuple, list, torch.Size):
        return type(value)([_renumbered(item, new_sizes) for item in value])
    return new_sizes.get(value, value) if type(value) is int else value


def _constants(sample: OpArguments, reference: Callable[..., Any]) -> dict[str, Any]:
    """The arguments that are plain values, under the reference's names for them if it has any."""
    named = _by_parameter_name(sample, reference)
    if named is None:
        named = {f"args[{i}]": value for i, value in enumerate(sample.args)} | sample.kwargs
    return {key: value for key, value in named.items() if isinstance(value, str | int | float | torch.dtype | None)}


def _by_parameter_name(sample: OpArguments, reference: Callable[..., Any]) -> dict[str, Any] | None:
    try:
        bound = inspect.signature(reference).bind(*sample.args, **sample.kwargs)
    except (TypeError, ValueError):  # a built-in has no signature
        return None
    kinds = {parameter.kind for parameter in bound.signature.parameters.values()}
    if kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}:
        return None
    bound.apply_defaults()
    return dict(bound.arguments)
