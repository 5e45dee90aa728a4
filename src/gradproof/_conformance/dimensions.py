"""Which dimensions of which tensors an axis stands for, found by changing its size and watching the shapes."""

from dataclasses import dataclass, replace

from gradproof._conformance.cases import Case, InputSpace
from gradproof._numerics import measures


@dataclass(frozen=True)
class _TensorDim:
    tensor: str
    dim: int
    is_last: bool


def is_last_dim(space: InputSpace, case: Case, axis: int) -> bool:
    """Whether an axis is the last dimension of the first floating-point argument, along which kernels vectorize."""
    inputs = space.build(case)
    dims = _dims_of(space, case, axis)
    if inputs is None or not dims:
        return False
    float_names = [name for name, tensor in inputs.named_tensors if measures.is_float(tensor.dtype)]
    first = (float_names or inputs.names)[0]
    return any(dim.is_last and dim.tensor == first for dim in dims)


def axis_name(space: InputSpace, case: Case, axis: int) -> str:
    """Such as "the last dimension", "rows (dim 0 of args[0])" or "args[0].shape[1]"."""
    name = list(space.sizes)[axis]
    usual = replace(case, sizes=space.usual_sizes)
    if is_last_dim(space, usual, axis):
        return "the last dimension"
    dims = _dims_of(space, usual, axis)
    if dims and name.isidentifier():  # a name from a spec, which does not say where the size is
        return f"{name} (dim {dims[0].dim} of {dims[0].tensor})"
    return name


def _dims_of(space: InputSpace, case: Case, axis: int) -> list[_TensorDim]:
    """The dimensions that equal the size of an axis."""
    size = max(case.sizes[axis], 2)
    other_size = size - 2 if size > 2 else 1  # an even size may have to stay even
    inputs = space.build(case.with_size(axis, size))
    other_inputs = space.build(case.with_size(axis, other_size))
    if inputs is None or other_inputs is None:
        return []
    found = []
    for (name, tensor), other in zip(inputs.named_tensors, other_inputs.tensors, strict=False):
        if tensor.ndim != other.ndim:
            continue
        for dim in range(tensor.ndim):
            if (tensor.shape[dim], other.shape[dim]) == (size, other_size):
                found.append(_TensorDim(name, dim, is_last=dim == tensor.ndim - 1))
    return found
