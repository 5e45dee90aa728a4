"""DTensor, DDP and FSDP2: where a rank's shard lies, and which ranks work together."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradproof._torch.interception import Around, Interception, intercepts, patched


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor as it is. It waits for a collective that is under way."""
    shard: Any = getattr(tensor, "_local_tensor", tensor)
    found: Tensor = shard.trigger_wait() if type(shard).__name__ == "AsyncCollectiveTensor" else shard
    return found


class Sharding(NamedTuple):
    """Where a rank's shard lies in a DTensor.

    Attributes:
        term: If the ranks hold terms of a sum, the number of this one from 1, and otherwise 0.
        divisor: What that sum is to be divided by; 0 if the terms are combined in another way.
        ranks: All that hold a part or a copy.
    """

    shape: tuple[int, ...]
    start: tuple[int, ...]
    term: int
    divisor: int
    ranks: tuple[int, ...]


def sharding(tensor: Tensor) -> Sharding | None:
    """None for anything but a DTensor of which this rank has a part. It makes no collective."""
    spec = getattr(tensor, "_spec", None) if hasattr(tensor, "_local_tensor") else None
    return None if spec is None else _sharding(spec.mesh, tuple(spec.placements), tuple(tensor.shape))


@functools.lru_cache(4096)
def _sharding(mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]) -> Sharding | None:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    coordinate, term, divisor = mesh.get_coordinate(), 0, 1
    if coordinate is None:
        return None
    for dim, placement in enumerate(placements):
        if placement.is_partial():
            term = max(term - 1, 0) * mesh.size(dim) + coordinate[dim] + 1
            plain = type(placement).__name__ == "Partial"
            divisor *= {"sum": 1, "avg": mesh.size(dim)}.get(placement.reduce_op, 0) if plain else 0
    start = compute_local_shape_and_global_offset(shape, mesh, placements)[1]
    return Sharding(shape, tuple(map(int, start)), term, divisor, tuple(mesh.mesh.flatten().tolist()))


def _fsdp_groups(root: nn.Module) -> list[Any]:
    modules: list[Any] = [module for module in root.modules() if hasattr(type(module), "_get_fsdp_state")]
    return [group for module in modules for group in _groups_of(module._get_fsdp_state())]


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]  # up to torch 2.10


def resting(root: nn.Module) -> dict[int, Tensor]:
    """The sharded parameter behind each gathered one that FSDP2 puts in its place for a while, by `id`."""
    held = [each for group in _fsdp_groups(root) for each in group.fsdp_params]
    return {id(each._unsharded_param): each.sharded_param for each in held if hasattr(each, "_unsharded_param")}


def data_parallel_ranks(root: nn.Module) -> list[int] | None:
    """The ranks among which DDP or FSDP2 averages a model's gradients."""
    for module in root.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return list(torch.distributed.get_process_group_ranks(module.process_group))
    return max((group.mesh_info.mesh.mesh.flatten().tolist() for group in _fsdp_groups(root)), key=len, default=None)


def is_parallel(module: nn.Module) -> bool:
    """Whether DDP or FSDP acts on the calls of this very module, or its own weights are DTensors."""
    if isinstance(module, nn.parallel.DistributedDataParallel) or "_fsdp_wrapped_module" in module._modules:
        return True
    return hasattr(type(module), "_get_fsdp_state") or any(map(sharding, module.parameters(recurse=False)))


def takes_uneven_inputs(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """Whether it has been under `join()`, where the ranks take different numbers of steps."""
    return bool(wrapper._join_config.enable)


def default_store() -> Any:
    """The key-value store through which the ranks found each other. Using it is no collective."""
    return torch.distributed.distributed_c10d._get_default_store()


def is_collective(func: Any) -> bool:
    """Whether an operator talks to other ranks."""
    return "c10d" in getattr(func, "namespace", "")


def is_sharded(root: nn.Module) -> bool:
    """Whether other ranks hold parts of a model's weights, so that its forward makes collectives."""
    found = map(sharding, [*root.parameters(), *resting(root).values()])
    return any(each is not None and len(each.ranks) > 1 for each in found)


def class_name(module: nn.Module) -> str:
    """The name of a module's class, without the subclass that FSDP2 gives it."""
    return next(kind.__name__ for kind in type(module).__mro__ if not hasattr(kind, "_get_fsdp_state"))


def uses_dtensors() -> bool:
    """Whether the program has imported DTensor, which takes too long to import on the chance."""
    return _dtensor_class() is not None


def _dtensor_class() -> Any:
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def _install(around: Around) -> AbstractContextManager[None]:
    """`to_local` hands out the shard without any operator or hook."""
    original = _dtensor_class().to_local

    def to_local(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(tensor, *args, **kwargs)
        return around(tensor, functools.partial(original, tensor), args, kwargs)

    return patched(_dtensor_class(), "to_local", to_local)


def _probe(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
    # It has no mesh, since making one is a collective.
    hollow: Any = Tensor._make_wrapper_subclass(_dtensor_class(), (1,), device=torch.device("cpu"))
    return intercepts(install, lambda: hollow.to_local())


TO_LOCAL: Interception[Around] = Interception("calls of DTensor.to_local()", _install, _probe)
