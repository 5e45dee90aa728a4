"""NaN and infinity in outputs and gradients, and where they are born."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._report import Finding, Kind
from gradproof._run.subject import Results, Subject
from gradproof._shadow import operators
from gradproof._shadow.recording import Recording
from gradproof._shadow.tape import Buffer, Load, Op, Tape, node_evidence


def bad_outputs(run: Results) -> list[int]:
    """The outputs with NaN or +inf. A masked score is -inf on purpose."""
    suspect = [(i, measures.real(output)) for i, output in enumerate(run.outputs) if not measures.all_finite(output)]
    return [i for i, output in suspect if (output.isnan() | output.isposinf()).any()]


def bad_gradients(run: Results) -> list[int]:
    """The leaves with NaN or infinity in their gradient."""
    return [i for i, gradient in enumerate(run.gradients) if gradient is not None and not measures.all_finite(gradient)]


def output_finding(subject: Subject, traced: Recording, real: Results) -> Finding:
    """Name the first line that turns finite values into NaN or infinity on the way to an output."""
    index = bad_outputs(real)[0]
    mark, name = traced.outputs[index].value, subject.output_names[index]
    origin, buffer = _origin(traced.tape, mark.ref.buffer, mark.position, 0)
    evidence = _element(name, real.outputs[index], lambda value: value.isnan() | value.isposinf())
    what = f"{'The ' + name if name.startswith('output') else 'T' + name[1:]} holds {_word(evidence)}"
    given = [n for n, t in subject.named() if _torch.is_dense(t) and buffer.key == _key(t)] if origin is None else []
    if given:
        message = f"{what}, which comes from {given[0]}."
        return Finding(kind=Kind.NON_FINITE_VALUE, message=message, names=(given[0],), phase="input", evidence=evidence)
    return Finding(
        kind=Kind.NON_FINITE_VALUE,
        message=f"{what}{_born(origin)}.",
        site=origin.place.site if origin else None,
        phase="forward",
        source=str(origin.place.line) if origin and origin.place.line else None,
        evidence=evidence,
    )


def gradient_findings(traced: Recording, real: Results) -> list[Finding]:
    """One finding for each node whose backward turns finite gradients into NaN or infinity."""
    tape = traced.tape
    run = traced.native if bad_gradients(traced.native) else real
    groups: dict[Any, list[tuple[int, Op | Load | None]]] = {}
    for index in bad_gradients(run):
        mark = traced.leaves[index].gradient
        origin = _origin(tape, mark.ref.buffer, mark.position, tape.forward_end)[0] if mark else None
        groups.setdefault(origin and origin.place.line, []).append((index, origin))
    found = []
    for group in groups.values():
        index, origin = group[0]
        name, gradient = traced.leaves[index].name, run.gradients[index]
        assert gradient is not None
        evidence = _element(name, gradient, lambda value: ~value.isfinite())
        message = f"The gradient of {name} holds {_word(evidence)}{_born(origin)}"
        if origin is not None and origin.node is not None:
            evidence |= node_evidence([each.node for _, each in group if each and each.node])
            message += f" within {origin.node.name}"
            selects = any(_torch.schema(op.func).name == "where" for op in tape.ops(range(origin.position)))
            if selects and not origin.node.custom and _word(evidence) == "NaN":
                message += ". torch.where does not keep NaN out of a gradient: make the input of that line safe instead"
        line = origin and (origin.place.line or (origin.node.defined_at if origin.node else None))
        found.append(
            Finding(
                kind=Kind.NON_FINITE_GRADIENT,
                message=message + ".",
                site=origin.place.site if origin else None,
                names=tuple(traced.leaves[i].name for i, _ in group),
                phase="backward",
                source=str(line) if line else None,
                evidence=evidence,
            )
        )
    return found


def _key(tensor: Tensor) -> tuple[int, torch.dtype]:
    return _torch.storage_id(tensor.untyped_storage()), tensor.dtype.to_real()


def _origin(tape: Tape, buffer: Buffer, before: int, earliest: int) -> tuple[Op | Load | None, Buffer]:
    """Follow spoiled values back to the entry that made them, or to the older buffer that held them."""
    wanted, origin = [buffer], None
    for position in sorted((p for p in tape.spoiled if earliest <= p < before), reverse=True):
        entry = tape.entries[position]
        if isinstance(entry, Op | Load):
            results = entry.results if isinstance(entry, Op) else [entry.ref]
            if any(ref.buffer in wanted for ref in results):
                origin, wanted = entry, [ref.buffer for ref in tape.spoiled[position]]
    if wanted and not earliest and wanted[0].key is not None:
        return None, wanted[0]
    return origin, buffer


def _born(origin: Op | Load | None) -> str:
    if origin is None:
        return ", though not when the same code runs eagerly"
    if isinstance(origin, Load):
        return ", which an opaque kernel wrote or left unwritten"
    info = _torch.schema(origin.func)
    if operators.is_uninitialised(info):
        return f", which stands for memory from torch.{info.name} that was never written"
    return f", born in the operator {info.name}"


def _element(name: str, tensor: Tensor, test: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    value = measures.wide(tensor)
    bad = test(measures.real(value))
    bad = bad.any(-1) if value.is_complex() else bad
    index = measures.unravel(int(bad.reshape(-1).byte().argmax()), value.shape)
    return {
        "tensor": name,
        "index": list(index),
        "got": value[index].item(),
        "count": int(bad.sum()),
        "heatmap": measures.heatmap(bad.double()),
    }


def _word(evidence: dict[str, Any]) -> str:
    return "NaN" if evidence["got"] != evidence["got"] else "infinity"
