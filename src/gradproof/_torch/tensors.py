"""The memory of tensors: storages, views and version counters."""

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


def storage_id(storage: torch.UntypedStorage) -> int:
    """Identifies a storage for as long as a `StorageWeakRef` to it lives."""
    return int(storage._cdata)


def revive(weak: StorageWeakRef) -> torch.UntypedStorage | None:
    """The storage behind a weak reference, if it still lives."""
    storage: torch.UntypedStorage | None = torch.UntypedStorage._new_with_weak_ptr(weak.cdata)
    return storage


def is_strided(tensor: Tensor) -> bool:
    """Whether the tensor is a strided view of a storage, if only on the meta device."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor._is_zerotensor() or is_wrapper(tensor))


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is a strided view of real memory."""
    return is_strided(tensor) and not (tensor.is_meta or tensor.is_quantized)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor is a subclass that implements operators itself."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """What a wrapper is made of, such as codes and scales, if it tells."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    names = flatten()[0] if flatten is not None else []
    return {name: inner for name in names if isinstance(inner := getattr(tensor, name), Tensor)}


def has_memory(tensor: Tensor) -> bool:
    """Whether a tensor holds its values itself, as opposed to a subclass that only wraps others."""
    try:
        return tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        return False


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that autograd takes this one for a view of."""
    return tensor._base


def negated_view(tensor: Tensor) -> Tensor:
    """The same memory, read with the opposite sign."""
    return torch._neg_view(tensor)


def version(tensor: Tensor) -> int:
    """Counts the in-place operators that a tensor's memory has seen."""
    return 0 if tensor.is_inference() else tensor._version


def stored_values(sparse: Tensor) -> Tensor:
    """The values of a sparse tensor, without coalescing it."""
    return sparse._values() if sparse.layout == torch.sparse_coo else sparse.values()


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """The norm of each, in a few kernels. Those in half precision are summed in float32."""
    return list(torch._foreach_norm(tensors)) if tensors else []
