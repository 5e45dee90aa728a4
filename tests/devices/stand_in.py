"""An accelerator that behaves as Apple's MPS does, built on torch's support for backends written in Python.

Its tensors lie in ordinary memory and are computed by the CPU's kernels. But it refuses float64, refuses to mix with
CPU tensors, has a generator of its own, and has MPS's own operators for `linear` and `max_pool2d`, whose backwards
exist on no other device. Importing it changes torch for good, so only a process of its own may do that.
"""

import contextlib
import functools

import torch
from torch.utils import _pytree, backend_registration

from gradproof import _torch

NAME = "standin"
aten = torch.ops.aten

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_generator = torch.Generator().manual_seed(0)
_widened = None


class _Backend(backend_registration._DummyBackendModule):
    _initialized = True  # or else `checkpoint` does not keep this generator

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device(self, index):
        return contextlib.nullcontext()


backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
DEVICE = torch.device(NAME, 0)


@contextlib.contextmanager
def with_float64():
    """Let it compute in float64, as a CUDA device does. Gives a list of the shapes of the float64 tensors it makes."""
    global _widened
    _widened = []
    _torch.has_float64.cache_clear()
    assert _torch.has_float64(DEVICE)
    _widened.clear()
    try:
        yield _widened
    finally:
        _widened = None
        _torch.has_float64.cache_clear()


def _alias(tensor, storage, empty):
    shape = storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, empty, *shape)
    torch._C._set_conj(empty, tensor.is_conj())
    torch._C._set_neg(empty, tensor.is_neg())
    return empty


def _storage_on_host(storage):
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())


def _storage_on_device(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.owner = host
    return storage


def _on_host(tensor):
    """The same memory, as a CPU tensor."""
    return _alias(tensor, _storage_on_host(tensor.untyped_storage()), torch.empty(0, dtype=tensor.dtype, device="cpu"))


def _on_device(tensor):
    """The same memory, as a tensor of this device."""
    if tensor.dtype in (torch.float64, torch.complex128):
        if _widened is None:
            raise TypeError(f"Cannot convert a {NAME} tensor to float64, as this device does not support float64.")
        _widened.append(tensor.shape)
    storage = _storage_on_device(tensor.untyped_storage())
    return _alias(tensor, storage, torch._C._acc.create_empty_tensor((0,), tensor.dtype))


@contextlib.contextmanager
def _own_generator():
    with torch.random.fork_rng([], device_type=NAME):
        torch.set_rng_state(_generator.get_state())
        yield
        _generator.set_state(torch.get_rng_state())


def _run(operator, *args, **kwargs):
    """Any operator, by the CPU's kernel."""
    name = operator.overloadpacket.__name__
    if operator.is_view or name == "set_":
        return operator.redispatch(_CPU_KERNEL, *args, **kwargs)
    if name == "copy_" and args[0].dtype == torch.float64 and not args[1].is_cpu and _widened is None:
        raise TypeError(f"A {NAME} tensor must move to the CPU before it can become float64.")
    given = {}

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu:
            if value.ndim and name != "copy_" and not (name.lstrip("_").startswith("index") and value is not args[0]):
                raise RuntimeError(f"{name} expected all tensors on one device, but found {NAME} and cpu.")
            host = value
        else:
            host = _on_host(value) if value.numel() else torch.empty_like(value, device="cpu")
        given[id(host)] = host, value
        return host

    def to_device(host):
        if id(host) not in given:
            return _on_device(host)
        original = given[id(host)][1]
        if original.shape != host.shape:  # an empty `out=` has grown
            _alias(host, _on_device(host).untyped_storage(), original)
        return original

    host_args, host_kwargs = _pytree.tree_map(to_host, (args, kwargs))
    with _own_generator() if torch.Tag.nondeterministic_seeded in operator.tags else contextlib.nullcontext():
        result = operator(*host_args, **host_kwargs)
    return _pytree.tree_map_only(torch.Tensor, to_device, result)


def _linear(x, weight, bias=None):
    return x @ weight.T if bias is None else x @ weight.T + bias


def _linear_backward(x, grad, weight, wanted):
    rows = grad.reshape(-1, grad.shape[-1])
    gradients = grad @ weight, rows.T @ x.reshape(-1, x.shape[-1]), rows.sum(0)
    return tuple(gradient if flag else None for gradient, flag in zip(gradients, wanted, strict=True))


def _max_pool2d(x, *options):
    return aten.max_pool2d_with_indices(x, *options)[0]


def _max_pool2d_backward(grad, x, *options):
    places = aten.max_pool2d_with_indices(x, *options)[1]
    return x.new_zeros(x.shape).flatten(-2).scatter_add(-1, places.flatten(-2), grad.flatten(-2)).view(x.shape)


def _operators():
    """Each gets a kernel of its own, since torch does not find a fallback in Python under a dispatch mode."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has_kernel(name, "CPU") and not has_kernel(name, "CompositeImplicitAutograd"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, packet), overload or "default")
    # Torch's generic forms of these would ask for kernels that the CPU does not have.
    yield from (aten.copy_.default, aten.convolution.default, aten.convolution_backward.default)


_kernels = torch.library.Library("aten", "IMPL")
for _operator in _operators():
    _kernels.impl(_operator, functools.partial(_run, _operator), "PrivateUse1")
for _kernel in (_linear, _linear_backward, _max_pool2d, _max_pool2d_backward):
    _kernels.impl(_kernel.__name__.lstrip("_"), _kernel, "PrivateUse1")


def _clone_storage(storage, original=torch.UntypedStorage.clone):
    """A backend written in Python has no allocator, which `copy.deepcopy` would ask for."""
    return _storage_on_device(original(_storage_on_host(storage))) if storage.device == DEVICE else original(storage)


def _is_resizable(storage, original=torch.UntypedStorage.resizable):
    """It is how gradproof tells memory that torch allocated, as it does on a real device."""
    return storage.device == DEVICE or original(storage)


torch.UntypedStorage.clone, torch.UntypedStorage.resizable = _clone_storage, _is_resizable
