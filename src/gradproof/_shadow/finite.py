"""NaN and infinity in outputs and gradients, and where they are born.

A recording with `Options.trace` lists each entry that produced such values, with its reads that had some already.
Following those reads back leads to the *origin*: the entry that made them from finite values.
"""

import cmath
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._report import Finding, Kind
from gradproof._run.frames import Line
from gradproof._run.subject import Results, Subject
from gradproof._shadow import operators
from gradproof._shadow.buffers import buffer_key
from gradproof._shadow.evidence import node_evidence
from gradproof._shadow.recording import Recording
from gradproof._shadow.tape import Buffer, Load, Mark, Op, Tape, results_of

_WHERE_HINT = "torch.where does not keep NaN out of a gradient: make the input of that line safe instead"


class _BadGradient(NamedTuple):
    """The gradient of a leaf. It has no `origin` if it was finite in the recorded run."""

    leaf_name: str
    values: Tensor
    origin: Op | Load | None


def bad_outputs(run: Results) -> list[int]:
    """The indices of the outputs with NaN or +inf."""
    return [
        index
        for index, output in enumerate(run.outputs)
        if not measures.all_finite(output) and _is_bad_output(measures.real(output)).any()
    ]


def bad_gradients(run: Results) -> list[int]:
    """The indices of the leaves with NaN or infinity in their gradient."""
    return [
        index
        for index, gradient in enumerate(run.gradients)
        if gradient is not None and not measures.all_finite(gradient)
    ]


def output_finding(subject: Subject, traced: Recording, real: Results) -> Finding:
    """Name the input, or else the first line, from which NaN or infinity reaches an output."""
    index = bad_outputs(real)[0]
    name = subject.output_names[index]
    evidence = _first_bad_element(name, real.outputs[index], _is_bad_output)
    # The outputs of a second-order check are named "the gradient of x", which has its article already.
    title = f"The {name}" if subject.first_order is None else name[0].upper() + name[1:]
    problem = f"{title} holds {_nan_or_infinity(evidence)}"

    origin, buffer = _output_origin(traced.tape, traced.outputs[index].value)
    given = _name_of_buffer(subject, buffer) if origin is None else None
    if given is not None:
        message = f"{problem}, which comes from {given}."
        return Finding(kind=Kind.NON_FINITE_VALUE, message=message, names=(given,), phase="input", evidence=evidence)
    return Finding(
        kind=Kind.NON_FINITE_VALUE,
        message=f"{problem}{_describe_origin(origin)}.",
        site=origin.place.site if origin else None,
        phase="forward",
        source=str(origin.place.line) if origin and origin.place.line else None,
        evidence=evidence,
    )


def gradient_findings(traced: Recording, real: Results) -> list[Finding]:
    """One finding for each line whose backward turns finite gradients into NaN or infinity."""
    tape = traced.tape
    run = traced.native if bad_gradients(traced.native) else real
    by_line: dict[Line | None, list[_BadGradient]] = {}
    for index in bad_gradients(run):
        leaf = traced.leaves[index]
        gradient = run.gradients[index]
        assert gradient is not None
        origin = None
        if leaf.gradient is not None:
            origin, _ = _trace_back(tape, leaf.gradient, earliest=tape.forward_end)
        line = origin.place.line if origin else None
        by_line.setdefault(line, []).append(_BadGradient(leaf.name, gradient, origin))
    return [_gradient_finding(tape, group) for group in by_line.values()]


def _gradient_finding(tape: Tape, group: list[_BadGradient]) -> Finding:
    """The finding for gradients that go wrong at the same line, in terms of the first of them."""
    name, gradient, origin = group[0]
    evidence = _first_bad_element(name, gradient, lambda value: ~value.isfinite())
    message = f"The gradient of {name} holds {_nan_or_infinity(evidence)}{_describe_origin(origin)}"
    if origin is not None and origin.node is not None:
        nodes = [each.origin.node for each in group if each.origin and each.origin.node]
        evidence |= node_evidence(nodes)
        message += f" within {origin.node.name}"
        if _may_come_from_where(tape, origin, evidence["got"]):
            message += f". {_WHERE_HINT}"
    return Finding(
        kind=Kind.NON_FINITE_GRADIENT,
        message=message + ".",
        site=origin.place.site if origin else None,
        names=tuple(each.leaf_name for each in group),
        phase="backward",
        source=_backward_source(origin),
        evidence=evidence,
    )


def _may_come_from_where(tape: Tape, origin: Op | Load, value: complex) -> bool:
    """`torch.where` sends a gradient of 0 to the branch that it did not take, and 0 times infinity is NaN there."""
    if origin.node is None or origin.node.custom or not cmath.isnan(value):
        return False
    return any(_torch.schema(op.func).name == "where" for op in tape.ops(range(origin.position)))


def _backward_source(origin: Op | Load | None) -> str | None:
    """The line of an entry in a backward, or failing that the line at which that backward is defined."""
    if origin is None:
        return None
    line = origin.place.line
    if line is None and origin.node is not None:
        line = origin.node.defined_at
    return str(line) if line else None


def _trace_back(tape: Tape, mark: Mark, earliest: int) -> tuple[Op | Load | None, list[Buffer]]:
    """Follow the bad values at a mark back, as far as position `earliest`.

    Returns the earliest entry that they came through, and the buffers that held bad values before it.
    """
    origin = None
    sources = [mark.ref.buffer]
    positions = [position for position in tape.spoiled if earliest <= position < mark.position]
    for position in sorted(positions, reverse=True):
        entry = tape.entries[position]
        if not isinstance(entry, Mark) and _writes_to(entry, sources):
            origin = entry
            sources = [ref.buffer for ref in tape.spoiled[position]]
    return origin, sources


def _writes_to(entry: Op | Load, buffers: list[Buffer]) -> bool:
    return any(ref.buffer in buffers for ref in results_of(entry))


def _output_origin(tape: Tape, output: Mark) -> tuple[Op | Load | None, Buffer]:
    """The entry that made an output's bad values. Where none did, the buffer that had them from the start."""
    origin, sources = _trace_back(tape, output, earliest=0)
    if sources and sources[0].key is not None:
        return None, sources[0]
    return origin, output.ref.buffer


def _name_of_buffer(subject: Subject, buffer: Buffer) -> str | None:
    """The name of an argument, parameter or captured tensor that lies in this buffer."""
    for name, tensor in subject.named():
        if _torch.is_dense(tensor) and buffer.key == buffer_key(tensor):
            return name
    return None


def _is_bad_output(values: Tensor) -> Tensor:
    """A masked score is -inf on purpose, so only NaN and +inf count."""
    return values.isnan() | values.isposinf()


def _first_bad_element(name: str, tensor: Tensor, is_bad: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """The evidence of a finding: the first bad element, how many there are, and where they lie."""
    values = measures.wide(tensor)
    bad = is_bad(measures.real(values))
    if values.is_complex():  # in either part
        bad = bad.any(-1)
    index = measures.unravel(int(bad.reshape(-1).byte().argmax()), values.shape)
    return {
        "tensor": name,
        "index": list(index),
        "got": values[index].item(),
        "count": int(bad.sum()),
        "heatmap": measures.heatmap(bad.double()),
    }


def _nan_or_infinity(evidence: dict[str, Any]) -> str:
    return "NaN" if cmath.isnan(evidence["got"]) else "infinity"


def _describe_origin(origin: Op | Load | None) -> str:
    """A clause to follow "The output holds NaN"."""
    if origin is None:
        return ", though not when the same code runs eagerly"
    if isinstance(origin, Load):
        return ", which a kernel outside torch wrote or left unwritten"
    schema = _torch.schema(origin.func)
    if operators.is_uninitialised(schema):
        return f", which stands for memory from torch.{schema.name} that was never written"
    return f", which first appears in the operator {schema.name}"
