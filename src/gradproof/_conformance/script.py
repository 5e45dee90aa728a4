"""A program in plain torch that fails for as long as a kernel has one bug.

It makes the tensors `t0`, `t1` and so on, calls the kernel and perhaps its backward, and asserts what went wrong.
"""

import ast
import base64
import textwrap
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._conformance import layouts
from gradproof._conformance.cases import OpArguments
from gradproof._conformance.failures import KernelFailure, KernelSymptom
from gradproof._numerics import measures
from gradproof._report import Kind

_MOST_ELEMENTS = 2**21
_MOST_SPELLED_OUT = 256
"""A larger tensor is written as compressed bytes."""

_COMMENT_WIDTH = 110

_IMPORTS = """import base64
import importlib
import sys
import zlib
from math import inf, nan

import torch
"""

_HELPERS = '''

def tensor(values, dtype, shape, strides=None, offset=0):
    """Values in the layout that failed, with NaN in the memory around them."""
    if isinstance(values, str):
        values = torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(values))), dtype=dtype)
    values = torch.as_tensor(values, dtype=dtype).reshape(shape).to(DEVICE)
    if strides is None:
        return values
    places = torch.tensor(offset)
    for n, step in zip(shape, strides):
        places = places[..., None] + step * torch.arange(n)
    span = 1 + sum(step * (n - 1) for step, n in zip(strides, shape) if n)
    block = values.new_empty(offset + max(span, values.numel()) + 64)
    block[: 2**25].fill_(nan if dtype.is_floating_point else 0)  # the rest of a huge block stays untouched
    block[places.to(DEVICE)] = values
    return block.new_empty(0).set_(block.untyped_storage(), offset, shape, strides)


def flat(result):
    """Each tensor in a result."""
    if isinstance(result, (dict, list, tuple)):
        return [t for part in (result.values() if isinstance(result, dict) else result) for t in flat(part)]
    return [] if result is None else [torch.as_tensor(result)]
'''


@dataclass(frozen=True)
class ScriptedCall:
    """The call that a script repeats.

    Attributes:
        inputs: The arguments, in the layouts that failed. The `cotangents` are in theirs too.
        written: The numbers of the tensors that the operator changes in place.
        other_inputs: Those of another call that the failure needs, before the forward or before the backward.
    """

    inputs: OpArguments
    cotangents: Sequence[Tensor]
    written: Sequence[int]
    other_inputs: OpArguments | None


class _NoLiteralError(Exception):
    """A value cannot be written as source text."""


def write(call: ScriptedCall, failure: KernelFailure, import_lines: list[str], about: str) -> str | None:
    """The script. None if the inputs are too large, or hold objects that have no literal."""
    tensors = call.inputs.tensors
    elements = sum(tensor.numel() for tensor in [*tensors, *call.cotangents])
    if elements > _MOST_ELEMENTS or not all(map(_torch.is_dense, tensors)):
        return None
    if _changed_variable(call, failure) and any(map(layouts.is_far, tensors)):  # it would list the whole block
        return None
    try:
        run_kernel = _kernel_expression(call)
    except _NoLiteralError:
        return None

    body = _make_tensors(call, failure) + _keep_originals(call, failure)
    if failure.backward:
        body += _forward_and_backward(call, failure, run_kernel)
    else:
        body += _forward(call, failure, run_kernel)
    body += _assertions(call, failure)
    body.append('print("The kernel is right on this input.")')
    return "\n".join([*_header(call, failure, import_lines, about), _HELPERS, "", *body, ""])


def _header(call: ScriptedCall, failure: KernelFailure, import_lines: list[str], about: str) -> list[str]:
    lines = [f"# {line}" for line in textwrap.wrap(about, _COMMENT_WIDTH)]
    lines += [_IMPORTS, *import_lines, f"DEVICE = {call.inputs.device!r}"]
    if failure.needs_poison:
        lines.append("torch.use_deterministic_algorithms(True, warn_only=True)  # fills torch.empty with NaN")
    return lines


def _make_tensors(call: ScriptedCall, failure: KernelFailure) -> list[str]:
    lines = []
    for i, tensor in enumerate(call.inputs.tensors):
        suffix = ".requires_grad_()" if failure.needs_graph and tensor.requires_grad else ""
        lines.append(f"t{i} = {_tensor_source(tensor, with_layout=True)}{suffix}")
    if failure.backward:
        cotangents = [_tensor_source(cotangent, with_layout=True) for cotangent in call.cotangents]
        lines.append(f"seeds = [{', '.join(cotangents)}]")
    return lines


def _keep_originals(call: ScriptedCall, failure: KernelFailure) -> list[str]:
    """Keep what later lines need of the tensors as they were before the call."""
    lines = []
    if changed := _changed_variable(call, failure):
        lines.append(f"memory = {changed}.untyped_storage().tolist()")
    if failure.backward:
        lines += [f"leaf{i} = t{i}" for i in _leaf_numbers(call)]
    if failure.needs_graph:
        lines += [f"t{i} = t{i}.clone()" for i in call.written]  # autograd refuses writes into a leaf
    return lines


def _kernel_expression(call: ScriptedCall) -> str:
    """Source text that calls the kernel and gives a list of its outputs."""
    names = {id(tensor): f"t{i}" for i, tensor in enumerate(call.inputs.tensors)}
    arguments = [_literal(value, names) for value in call.inputs.args]
    for key, value in call.inputs.kwargs.items():
        source = _literal(value, names)
        arguments.append(f"{key}={source}" if key.isidentifier() else f"**{{{key!r}: {source}}}")
    expression = f"flat(kernel({', '.join(arguments)}))"
    if call.written:
        expression += f" + [{', '.join(f't{i}' for i in call.written)}]"
    return expression


def _forward(call: ScriptedCall, failure: KernelFailure, run_kernel: str) -> list[str]:
    if call.other_inputs is None:
        return [*_warm_up(failure, run_kernel), f"outputs = {run_kernel}"]
    # First a call on the other values, in the same memory.
    numbers = range(len(call.inputs.tensors))
    return [
        f"values = [t.clone() for t in ({''.join(f't{i}, ' for i in numbers)})]",
        *(f"t{i}.detach().copy_({_tensor_source(other)})" for i, other in enumerate(call.other_inputs.tensors)),
        f"first = {run_kernel}",
        "kept = [output.clone() for output in first]",
        *(f"t{i}.detach().copy_(values[{i}])" for i in numbers),
        f"outputs = {run_kernel}",
    ]


def _forward_and_backward(call: ScriptedCall, failure: KernelFailure, run_kernel: str) -> list[str]:
    if call.other_inputs is None:
        lines = [*_warm_up(failure, run_kernel), f"outputs = {run_kernel}"]
    else:  # a call on the other values comes between the forward and its backward
        lines = [f"outputs = {run_kernel}"]
        for i, other in enumerate(call.other_inputs.tensors):
            lines.append(f"t{i} = {_tensor_source(other)}.requires_grad_({other.requires_grad})")
        lines.append(run_kernel)

    leaves = ", ".join(f"leaf{i}" for i in _leaf_numbers(call))
    backward = (
        f"grads = torch.autograd.grad([p[0] for p in pairs], [{leaves}], [p[1] for p in pairs], True, "
        "allow_unused=True)"
    )
    lines += [
        "pairs = [(output, seed) for output, seed in zip(outputs, seeds) if output.requires_grad]",
        'assert pairs, "no output has a backward"',
        backward,
    ]
    if failure.kind == Kind.BACKWARD_NOT_REPEATABLE:
        lines.append(backward)
    return lines


def _warm_up(failure: KernelFailure, run_kernel: str) -> list[str]:
    """Earlier calls, for a kernel that goes wrong only on a later one."""
    only_later = failure.kind == Kind.NOT_REPEATABLE and not failure.is_only_at_first
    return ["for _ in range(3):", f"    {run_kernel}"] if only_later else []


def _assertions(call: ScriptedCall, failure: KernelFailure) -> list[str]:
    if failure.kind == Kind.CRASH:
        return []
    if changed := _changed_variable(call, failure):
        return [f'assert {changed}.untyped_storage().tolist() == memory, "{changed} has changed"']
    if failure.kind in (Kind.WRONG_SHAPE, Kind.WRONG_DTYPE):
        form = _wrong_form(failure)
        return [f"assert {form} == {failure.expected!r}, {form}"]
    if failure.limit is None:  # no value is wrong, but the second call has changed the output of the first
        return [
            'torch.testing.assert_close(first, kept, rtol=0, atol=0, equal_nan=True, msg="the first output changed")'
        ]
    return _pick_result(call, failure) + _compare_values(failure.expected, failure.limit)


def _wrong_form(failure: KernelFailure) -> str:
    if failure.symptom is KernelSymptom.WRONG_OUTPUT_COUNT:
        return "len(outputs)"
    attribute = "shape" if failure.kind == Kind.WRONG_SHAPE else "dtype"
    return f"outputs[{failure.index}].{attribute}"


def _pick_result(call: ScriptedCall, failure: KernelFailure) -> list[str]:
    if not failure.backward:
        return [f"got = outputs[{failure.index}]"]
    argument = failure.index - len(call.cotangents)  # the gradients are numbered on from the outputs
    leaves_before = sum(tensor.requires_grad for tensor in call.inputs.tensors[:argument])
    return [f"got = grads[{leaves_before}]", 'assert got is not None, "it gets no gradient"']


def _compare_values(expected: Tensor, limit: Tensor) -> list[str]:
    wide = torch.complex128 if expected.is_complex() else torch.float64
    return [
        f"expected = {_tensor_source(expected)}  # from the reference, in exact arithmetic",
        f"limit = {_tensor_source(limit)}  # what rounding explains",
        f"got = got.detach().to_dense().to({wide})",
        "right = ((got - expected.to(got.dtype)).abs() <= limit) | (got == expected) | limit.isinf() | "
        "(got.isnan() & expected.isnan())",
        'assert right.all(), f"at {(~right).nonzero()[:4].tolist()}: {got[~right][:4]} for {expected[~right][:4]}"',
    ]


def _changed_variable(call: ScriptedCall, failure: KernelFailure) -> str | None:
    """The script's name for the tensor that the kernel wrongly writes into, if that is the failure."""
    if failure.kind not in (Kind.CHANGES_INPUT, Kind.BACKWARD_OVERWRITES):
        return None
    count = len(call.inputs.tensors)
    return f"t{failure.index}" if failure.index < count else f"seeds[{failure.index - count}]"


def _leaf_numbers(call: ScriptedCall) -> list[int]:
    return [i for i, tensor in enumerate(call.inputs.tensors) if tensor.requires_grad]


def _tensor_source(tensor: Tensor, with_layout: bool = False) -> str:
    """A call of the script's `tensor` that makes this one."""
    values = tensor.detach().cpu().resolve_conj().reshape(-1).contiguous()
    has_literal = not values.is_complex() or measures.all_finite(values)  # Python cannot read "nanj" back
    if values.numel() <= _MOST_SPELLED_OUT and has_literal:
        data = repr(values.tolist())
    else:
        raw = values.clone().view(torch.uint8).numpy().tobytes()
        data = repr(base64.b64encode(zlib.compress(raw)).decode())
    layout = f", {tensor.stride()}, {tensor.storage_offset()}" if with_layout else ""
    return f"tensor({data}, {tensor.dtype}, {tuple(tensor.shape)}{layout})"


def _literal(value: Any, names: Mapping[int, str]) -> str:
    """Source text for an argument. `names` has the variable of each tensor, under its id."""
    if isinstance(value, Tensor):
        return names[id(value)]
    if type(value) is tuple:
        return "(" + " ".join(f"{_literal(item, names)}," for item in value) + ")"
    if type(value) is list:
        return "[" + ", ".join(_literal(item, names) for item in value) + "]"
    if type(value) is dict:
        return "{" + ", ".join(f"{_literal(key, names)}: {_literal(item, names)}" for key, item in value.items()) + "}"
    if not _repr_can_be_read(value):
        raise _NoLiteralError
    return repr(value)


def _repr_can_be_read(value: Any) -> bool:
    if isinstance(value, torch.dtype | torch.Size) or type(value) is float:  # the script imports torch, inf and nan
        return True
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return False
    return True
