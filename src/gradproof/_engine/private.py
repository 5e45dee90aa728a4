"""Every private name of torch that gradproof relies on. A new torch release is checked here first."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.autograd.graph import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

__all__ = ["StorageWeakRef", "WeakIdKeyDictionary"]

WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""The attributes under which torch's wrappers keep the user's module."""


class Mode(TorchDispatchMode):
    """Sees each operator below autograd, higher-order ones too."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it only ever runs with the compiler switched off


@dataclass(frozen=True)
class Schema:
    """What an operator declares about itself."""

    name: str
    stock: bool
    view: bool = False
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    outs: tuple[str, ...] = ()
    tags: frozenset[str] = frozenset()

    def argument(self, name: str, args: Any, kwargs: Any) -> Any:
        """The value passed for `name`, or None."""
        if name in kwargs or name not in self.arguments:
            return kwargs.get(name)
        position = self.arguments.index(name)
        return args[position] if position < len(args) else None


@functools.cache
def schema(func: Any) -> Schema:
    """Describe an operator. Higher-order operators have no schema, and count as foreign."""
    if not isinstance(func, torch._ops.OpOverload):
        return Schema(str(func), stock=False)
    arguments = func._schema.arguments
    written = [a for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    stock = func.namespace in ("aten", "prim", "prims", "profiler")
    return Schema(
        name=func.overloadpacket.__name__ if stock else func._schema.name,
        stock=stock,
        view=stock and (func.is_view or torch.Tag.inplace_view in func.tags),
        arguments=tuple(a.name for a in arguments),
        written=tuple(a.name for a in written),
        outs=tuple(a.name for a in written if a.is_out),
        tags=frozenset(tag.name for tag in func.tags),
    )


def overloads(func: Any) -> Any:
    """All overloads of an operator, as one function that picks among them."""
    return func.overloadpacket


def no_autocast() -> AbstractContextManager[Any]:
    """A context without autocast, on any device."""
    context: AbstractContextManager[Any] = torch._C._DisableAutocast()
    return context


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Make torch build recurrent layers and attention from simple operators."""
    mkldnn, cudnn = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    try:
        torch._C._set_mkldnn_enabled(False)
        torch._C._set_cudnn_enabled(False)
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch._C._set_mkldnn_enabled(mkldnn)
        torch._C._set_cudnn_enabled(cudnn)


def eager() -> AbstractContextManager[Any]:
    """A context in which compiled modules run their own code. It spares the compiler's import where none can exist."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def no_cudnn_rnn(model: nn.Module) -> Iterator[None]:
    """Keep a model's recurrent layers off cuDNN, which has no backward in eval mode."""
    before = torch._C._get_cudnn_enabled()
    try:
        torch._C._set_cudnn_enabled(before and not any(isinstance(part, nn.RNNBase) for part in model.modules()))
        yield
    finally:
        torch._C._set_cudnn_enabled(before)


def unobserved() -> AbstractContextManager[Any]:
    """A context in which dispatch modes see nothing."""
    context: AbstractContextManager[Any] = torch._C._DisableTorchDispatch()
    return context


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


def around_to_local(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send each `DTensor.to_local` through `wrapper(tensor, call, args, kwargs)`, if DTensors are in use."""
    owner = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if owner is None:
        return nullcontext()
    original = owner.to_local

    def to_local(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(tensor, *args, **kwargs)
        return wrapper(tensor, functools.partial(original, tensor), args, kwargs)

    return patched(owner, "to_local", to_local)


def _fsdp_groups(root: nn.Module) -> list[Any]:
    states = [module._get_fsdp_state() for module in root.modules() if hasattr(type(module), "_get_fsdp_state")]  # type: ignore[operator]
    return [group for state in states for group in state._fsdp_param_groups]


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


def is_sharded(root: nn.Module) -> bool:
    """Whether other ranks hold parts of a model's weights, so that its forward makes collectives."""
    found = map(sharding, [*root.parameters(), *resting(root).values()])
    return any(each is not None and len(each.ranks) > 1 for each in found)


def class_name(module: nn.Module) -> str:
    """The name of a module's class, without the subclass that FSDP2 gives it."""
    return next(kind.__name__ for kind in type(module).__mro__ if not hasattr(kind, "_get_fsdp_state"))


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor is a subclass that implements operators itself."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def in_transform() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that autograd takes this one for a view of."""
    return tensor._base


def negated_view(tensor: Tensor) -> Tensor:
    """The same memory, read with the opposite sign."""
    return torch._neg_view(tensor)


def node_number(node: Any) -> int:
    """The number of an autograd node; nodes count up as a thread makes them."""
    return int(node._sequence_nr())


def last_node_number() -> int:
    """The number of the autograd node that this thread made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_node() -> Node | None:
    """The autograd node whose backward is running."""
    node: Node | None = torch._C._current_autograd_node()
    return node


def function_of(node: Node) -> Any:
    """The `autograd.Function` behind a node, or None for a node written in C++."""
    return node._forward_cls if isinstance(node, BackwardCFunction) else None


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Set an attribute of a class or module, and put back exactly what was there."""
    missing = object()
    before = vars(owner).get(name, missing)
    try:
        setattr(owner, name, replacement)
        yield
    finally:
        if before is not missing:
            setattr(owner, name, before)
        elif name in vars(owner):
            delattr(owner, name)


def around_functions(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send each `Function.apply` through `wrapper(cls, apply, args, kwargs)`.

    The patch sits below `Function` in the class order, so it also catches an `Op.apply` that was bound earlier.
    """

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(cls, super(_SingleLevelFunction, cls).apply, args, kwargs)

    return patched(_SingleLevelFunction, "apply", classmethod(apply))


def around_modules(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send each call of a module, its hooks included, through `wrapper(module, call, args, kwargs)`."""
    original = nn.Module._call_impl

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(module, functools.partial(original, module), args, kwargs)

    return patched(nn.Module, "_call_impl", call)


def around_calls(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Like `around_modules`, but further out: it also sees a module after `.compile()`, and never compiled code."""
    original = nn.Module.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        return wrapper(module, functools.partial(original, module), args, kwargs)

    return patched(nn.Module, "__call__", call)


def around_backwards(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send each `backward` and `autograd.grad` through `wrapper((accumulates, creates graph), run, args, kwargs)`."""
    original = vars(torch.autograd)["_engine_run_backward"]

    def run(*args: Any, **kwargs: Any) -> Any:
        return wrapper((bool(kwargs.get("accumulate_grad")), bool(args[3])), original, args, kwargs)

    return patched(torch.autograd, "_engine_run_backward", run)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, run as it is even when compiled code calls it."""
    shielded = _disable_dynamo(functools.partial(function))
    return lambda *args: (shielded if "torch._dynamo" in sys.modules else function)(*args)


@contextmanager
def invisible() -> Iterator[None]:
    """Arithmetic that no mode, autocast or graph of the user's takes part in."""
    with unobserved(), torch._C.DisableTorchFunction(), no_autocast(), torch.no_grad():
        yield


def in_function_forward() -> bool:
    """Whether the forward of an `autograd.Function` is running, as under reentrant checkpointing."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def cpu_matmul_is_exact() -> bool:
    """Whether products of float32 matrices on the CPU keep all their digits."""
    return torch._C._get_fp32_precision_getter("mkldnn", "matmul") in ("none", "ieee")


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether torch has a fast CPU kernel for products of matrices in bfloat16, or in float16."""
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch._C._has_mkldnn and torch._C._get_mkldnn_enabled() and bool(getattr(torch.ops.mkldnn, name)())


@contextmanager
def compiled_calls() -> Iterator[list[Any]]:
    """Collect an entry for each compiled function that is called meanwhile, even if it is made to run eagerly."""
    from torch._dynamo import eval_frame

    found: list[Any] = []
    original = eval_frame._callback_from_stance

    def choose(callback: Any) -> Any:
        found.extend([callback] if callback else [])
        return original(callback)

    with patched(eval_frame, "_callback_from_stance", choose):
        yield found


def is_tracing() -> bool:
    """Whether `torch.jit.trace` is running."""
    return torch._C._is_tracing()


def version(tensor: Tensor) -> int:
    """Counts the in-place operators that a tensor's memory has seen."""
    return 0 if tensor.is_inference() else tensor._version


def hook_first(tensor: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """Register a hook ahead of those that a tensor has, and return its handle. None if it has no hooks."""
    hooks = tensor._backward_hooks
    if not hooks:
        return None
    others = dict(hooks)
    hooks.clear()
    handle = tensor.register_hook(hook)
    hooks.update(others)
    return handle


def on_grad_mode(listener: Callable[[bool], None]) -> AbstractContextManager[None]:
    """Call `listener(enabled)` before Python code switches gradients on or off."""
    original = torch._C._set_grad_enabled

    def switch(enabled: bool) -> None:
        listener(enabled)
        original(enabled)

    return patched(torch._C, "_set_grad_enabled", switch)


def wrapper_name(module: nn.Module) -> str | None:
    """The attribute that holds the user's module, if this is one of torch's wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return next((name for name in WRAPPER_NAMES if name in module._modules), None)


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's module inside any of torch's wrappers."""
    while (name := wrapper_name(module)) is not None:
        module = getattr(module, name)
    return module


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` or `.compile()` was applied to this very module."""
    forward = vars(module).get("forward")
    return (
        "_orig_mod" in module._modules
        or bool(module._compiled_call_impl)
        or hasattr(forward, "_torchdynamo_orig_callable")
    )


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table in which a module keeps its own parameters."""
    return module._parameters


def rebind(module: nn.Module, key: str, tensor: Tensor) -> None:
    """Put a tensor in the place of a parameter or a buffer, which stays what it was."""
    if key in module._parameters:
        setattr(module, key, tensor)
    else:
        module._buffers[key] = tensor


def is_saved(module: nn.Module, key: str) -> bool:
    """Whether a parameter or buffer is part of the module's state dict."""
    return key not in module._non_persistent_buffers_set
