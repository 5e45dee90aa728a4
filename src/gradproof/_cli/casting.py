"""Casts and moves a module for `--dtype` and `--device`, without holding its weights twice."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._report import GradproofError
from gradproof._sources import hf_offloaded


def convert(model: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> None:
    """Cast and move a model in place. Torch frees each old tensor as it goes."""
    if device is not None or dtype is not None:
        _refuse_offloaded(model)
        model.to(device=device, dtype=dtype)


def cast_copy(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """What `copy.deepcopy(model).to(dtype)` gives, but no weight is ever copied in its old dtype.

    The copy starts out on the model's own memory. Its own `to` then does the cast, since a module may override that to
    keep some weights in float32.
    """
    _refuse_offloaded(model)
    duplicate, borrowed = _copy_on_same_memory(model, dtype)
    type(duplicate).to(duplicate, dtype=dtype)  # accelerate puts a `to` on the instance that is bound to the original
    for weak, original in borrowed:
        tensor = weak()  # a buffer that was cast has been replaced, and is gone
        if tensor is not None and tensor.is_set_to(original):
            tensor.data = original.detach().clone()
    return duplicate


def _copy_on_same_memory(
    model: nn.Module, dtype: torch.dtype | None
) -> tuple[nn.Module, list[tuple[weakref.ref[Tensor], Tensor]]]:
    """A deep copy in which the tensors that are to be cast are only aliases, and each alias with its original."""
    originals = [tensor for tensor in (*model.parameters(), *model.buffers()) if _is_cast_plainly(tensor, dtype)]
    # `deepcopy` takes what is in its memo as already copied, so a tied weight gets one alias.
    memo: dict[int, Any] = {id(tensor): _alias(tensor) for tensor in originals}
    borrowed = [(weakref.ref(memo[id(tensor)]), tensor) for tensor in originals]
    return copy.deepcopy(model, memo), borrowed


def _is_cast_plainly(tensor: Tensor, dtype: torch.dtype | None) -> bool:
    """A subclass may have its own way to be copied and cast."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and _torch.is_dense(tensor)
    return is_plain and tensor.is_floating_point() and dtype not in (None, tensor.dtype)


def _alias(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor.data, tensor.requires_grad)
    return tensor.data.requires_grad_(tensor.requires_grad)


def _refuse_offloaded(model: nn.Module) -> None:
    if any(map(hf_offloaded.offloading_hooks, model.modules())):
        raise GradproofError(
            "--dtype and --device cannot change a model that accelerate has offloaded. Leave them out, and choose the "
            "dtype and the device where you offload it."
        )
