"""A program in plain torch that fails for as long as a kernel has one fault."""

import ast
import base64
import inspect
import os
import sys
import textwrap
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._conformance.cases import Inputs
from gradproof._conformance.faults import Fault
from gradproof._numerics import measures
from gradproof._report import Kind
from gradproof._run import frames

MOST_ELEMENTS = 2**21
_SPELLED = 256

_HELPERS = '''

def tensor(values, dtype, shape, strides=None, offset=0):
    """Values in the layout that failed, with NaN in the memory around them."""
    if isinstance(values, str):
        values = torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(values))), dtype=dtype)
    values = torch.as_tensor(values, dtype=dtype).reshape(shape).to(DEVICE)
    if strides is None:
        return values
    size = offset + values.numel() + sum(step * n for step, n in zip(strides, shape)) + 64
    block = values.new_full((size,), nan if dtype.is_floating_point else 0)
    places = torch.arange(size, device=DEVICE).as_strided(shape, strides, offset)
    block[places] = values
    return block.new_empty(0).set_(block.untyped_storage(), offset, shape, strides)


def flat(result):
    """Each tensor in a result."""
    if isinstance(result, (dict, list, tuple)):
        return [t for part in (result.values() if isinstance(result, dict) else result) for t in flat(part)]
    return [] if result is None else [torch.as_tensor(result)]
'''


class _UnwritableError(Exception):
    """A value has no source text."""


def write(
    fault: Fault,
    inputs: Inputs,
    cotangents: list[Tensor],
    written: list[int],
    before: Inputs | None,
    origin: list[str],
    about: str,
) -> str | None:
    """The script for inputs in their layouts. None if they are too large, or hold objects that have no literal."""
    tensors = [tensor for _, tensor in inputs.tensors()]
    if sum(t.numel() for t in tensors + cotangents) > MOST_ELEMENTS or not all(map(_torch.is_dense, tensors)):
        return None
    names = {id(tensor): f"t{i}" for i, tensor in enumerate(tensors)}
    try:
        parts = [_source(arg, names) for arg in inputs.args]
        parts += [
            f"{key}={_source(value, names)}" if key.isidentifier() else f"**{{{key!r}: {_source(value, names)}}}"
            for key, value in inputs.kwargs.items()
        ]
    except _UnwritableError:
        return None
    body = [
        f"t{i} = {_tensor(t, True)}" + ".requires_grad_()" * (fault.graph and t.requires_grad)
        for i, t in enumerate(tensors)
    ]
    if fault.backward:
        body.append(f"seeds = [{', '.join(_tensor(seed, True) for seed in cotangents)}]")
    watched = fault.kind in (Kind.CHANGES_INPUT, Kind.BACKWARD_OVERWRITES)
    target = f"t{fault.index}" if fault.index < len(tensors) else f"seeds[{fault.index - len(tensors)}]"
    body += [f"memory = {target}.untyped_storage().tolist()"] * watched
    body += [f"leaf{i} = t{i}" for i, t in enumerate(tensors) if fault.backward and t.requires_grad]
    body += [f"t{i} = t{i}.clone()" for i in written if fault.graph]
    run = f"flat(kernel({', '.join(parts)}))" + (f" + [{', '.join(f't{i}' for i in written)}]" if written else "")
    if before is not None and not fault.backward:
        body.append(f"values = [t.clone() for t in ({''.join(name + ', ' for name in names.values())})]")
        body += [f"t{i}.detach().copy_({_tensor(tensor)})" for i, (_, tensor) in enumerate(before.tensors())]
        body += [f"first = {run}", "kept = [output.clone() for output in first]"]
        body += [f"t{i}.detach().copy_(values[{i}])" for i in range(len(tensors))]
    elif before is None and fault.kind == Kind.NOT_REPEATABLE:
        body += ["for _ in range(3):", f"    {run}"]
    body.append(f"outputs = {run}")
    if before is not None and fault.backward:
        body += [f"t{i} = {_tensor(t)}.requires_grad_({t.requires_grad})" for i, (_, t) in enumerate(before.tensors())]
        body.append(run)
    if fault.backward:
        leaves = ", ".join(f"leaf{i}" for i, tensor in enumerate(tensors) if tensor.requires_grad)
        body += [
            "pairs = [(output, seed) for output, seed in zip(outputs, seeds) if output.requires_grad]",
            'assert pairs, "no output has a backward"',
            *[
                f"grads = torch.autograd.grad([p[0] for p in pairs], [{leaves}], [p[1] for p in pairs], True, "
                "allow_unused=True)"
            ]
            * (2 if fault.kind == Kind.BACKWARD_NOT_REPEATABLE else 1),
        ]
    body += (
        [f'assert {target}.untyped_storage().tolist() == memory, "{target} has changed"']
        if watched
        else _asserts(fault, tensors, len(cotangents))
    )
    poison = ["torch.use_deterministic_algorithms(True, warn_only=True)  # fills torch.empty with NaN"] * fault.poisoned
    head = [f"# {line}" for line in textwrap.wrap(about, 110)]
    head += [
        "import base64",
        "import importlib",
        "import sys",
        "import zlib",
        "from math import inf, nan",
        "",
        "import torch",
        "",
        *origin,
        f"DEVICE = {inputs.device!r}",
        *poison,
    ]
    return (
        "\n".join(head) + "\n" + _HELPERS + "\n\n" + "\n".join(body) + '\nprint("The kernel is right on this input.")\n'
    )


def origin(kernel: Callable[..., Any]) -> list[str]:
    """Lines that bind the name `kernel` in another process."""
    owner = getattr(kernel, "__self__", None)
    if isinstance(owner, type) and (lines := _lookup(owner)):
        return [*lines[:-1], f"{lines[-1]}.{kernel.__name__}"]
    return _lookup(kernel) or [
        "kernel = globals().get('kernel')  # it has no importable name, so put yours here",
        'assert kernel, "Set `kernel` at the top of this script."',
    ]


def _lookup(value: Any) -> list[str] | None:
    callers, frame = [], inspect.currentframe()
    while frame is not None:
        callers += [frame.f_globals] * frames.is_users(frame.f_code.co_filename)
        frame = frame.f_back
    modules = [
        sys.modules.get(name or "") for name in (getattr(value, "__module__", None), "torch", "torch.nn.functional")
    ]
    homes = [vars(module) for module in modules if module is not None] + callers
    for home in homes:
        name = next((key for key, item in list(home.items()) if item is value), None)
        file = home.get("__file__") or ""
        if name is not None and file.endswith(".py"):
            return importing(home["__name__"] if not frames.is_users(file) or home.get("__package__") else file, name)
    return None


def importing(where: str, name: str) -> list[str]:
    """Lines that bind `kernel` to an attribute of a module or of a Python file."""
    folders = [os.getcwd()]
    if where.endswith(".py"):
        folder, file = os.path.split(os.path.abspath(os.path.expanduser(where)))
        folders, where = [folder, *folders], file.removesuffix(".py")
    return [
        f"sys.path[:0] = {folders!r}",
        f"kernel = globals().get('kernel') or importlib.import_module({where!r}).{name}",
    ]


def _asserts(fault: Fault, tensors: list[Tensor], count: int) -> list[str]:
    if fault.kind == Kind.CRASH:
        return []
    if fault.kind in (Kind.WRONG_SHAPE, Kind.WRONG_DTYPE):
        what = (
            "len(outputs)"
            if fault.index < 0
            else f"outputs[{fault.index}].{'shape' if fault.kind == Kind.WRONG_SHAPE else 'dtype'}"
        )
        return [f"assert {what} == {fault.expected!r}, {what}"]
    if fault.limit is None:
        return [
            'torch.testing.assert_close(first, kept, rtol=0, atol=0, equal_nan=True, msg="the first output changed")'
        ]
    place = sum(tensor.requires_grad for tensor in tensors[: fault.index - count])
    return [
        f"got = grads[{place}]" if fault.backward else f"got = outputs[{fault.index}]",
        *['assert got is not None, "it gets no gradient"'] * fault.backward,
        f"expected = {_tensor(fault.expected)}  # from the reference, in exact arithmetic",
        f"limit = {_tensor(fault.limit)}  # what rounding explains",
        f"got = got.detach().to_dense().to({(torch.complex128 if fault.expected.is_complex() else torch.float64)})",
        "right = ((got - expected.to(got.dtype)).abs() <= limit) | (got == expected) | limit.isinf() | "
        "(got.isnan() & expected.isnan())",
        'assert right.all(), f"at {(~right).nonzero()[:4].tolist()}: {got[~right][:4]} for {expected[~right][:4]}"',
    ]


def _tensor(tensor: Tensor, layout: bool = False) -> str:
    values = tensor.detach().cpu().resolve_conj().reshape(-1).contiguous()
    if values.numel() <= _SPELLED and not (values.is_complex() and not measures.all_finite(values)):
        data = repr(values.tolist())
    else:
        data = repr(base64.b64encode(zlib.compress(values.clone().view(torch.uint8).numpy().tobytes())).decode())
    strides = f", {tensor.stride()}, {tensor.storage_offset()}" * layout
    return f"tensor({data}, {tensor.dtype}, {tuple(tensor.shape)}{strides})"


def _source(value: Any, names: Mapping[int, str]) -> str:
    if isinstance(value, Tensor):
        return names[id(value)]
    if type(value) in (tuple, list):
        items = "".join(f"{_source(item, names)}, " for item in value)
        return f"({items.rstrip()})" if type(value) is tuple else f"[{items.rstrip(', ')}]"
    if type(value) is dict:
        return "{" + ", ".join(f"{_source(key, names)}: {_source(item, names)}" for key, item in value.items()) + "}"
    if isinstance(value, torch.dtype | torch.Size) or type(value) is float:
        return repr(value)
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError) as error:
        raise _UnwritableError from error
    return repr(value)
