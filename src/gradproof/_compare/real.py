"""The candidate as it really runs, with no recorder and no hook. This is what judges compiled code."""

from dataclasses import replace

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._compare import accuracy
from gradproof._compare.shadows import gap
from gradproof._compare.sides import Side
from gradproof._numerics import measures
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.words import percent
from gradproof._run import parts
from gradproof._run.subject import Results, Subject
from gradproof._shadow.tape import Load, Mark


def check(side: Side, exact: dict[Mark, Tensor], builder: ReportBuilder) -> list[Finding]:
    """Hold the real run to the eager run's own error. `exact` has the shadow's outputs and gradients."""
    subject, recording = side.subject, side.recording
    if side.tape.widened:
        dtype = measures.dtype_name(side.precision)
        builder.note(f"This CPU is slow at {dtype}, so large matrix products were summed in float32 and rounded once.")
        if _all_recorded(side):
            return []
    real, eager = subject.run(), recording.native
    tensors = [(name, end.value, "forward") for name, end in zip(subject.output_names, recording.outputs, strict=True)]
    tensors += [(leaf.name, leaf.gradient, "backward") for leaf in recording.leaves]  # type: ignore[misc]
    rows = zip(tensors, real.outputs + real.gradients, eager.outputs + eager.gradients, strict=True)
    least = 1e-3 * max((measures.rms(g) for g in eager.gradients if g is not None), default=0.0)
    compiled = [call for call in side.root.walk() if call.module is not None and _torch.is_compiled(call.module)]
    for (name, mark, phase), got, recorded in rows:
        if recorded is None or mark not in exact or (got is not None and not measures.distance(got, recorded)):
            continue
        got = torch.zeros_like(recorded) if got is None else got
        small = least * (phase == "backward")
        error, honest = (gap(measures.dense(value), exact[mark], small) for value in (got, recorded))
        # Rounding may put an element on the other side of a kink, which moves a gradient more than it moves a value.
        allowed = max(
            honest, accuracy.floor(side.precision, got.numel()) * (100 if small and side.precision.itemsize > 2 else 1)
        )
        if error <= accuracy.MARGIN * allowed:
            continue
        if any(getattr(entry, "random", False) for entry in side.tape.entries) and (compiled or side.redrawn):
            if compiled:
                builder.doubt(
                    "Compiled code draws its own random numbers, so only its eager form was compared. Use eval()."
                )
            return []
        if phase == "forward" and _unsteady(subject, real, side.precision):
            builder.doubt("The candidate gives other outputs on each run under the same seed. Make it repeatable.")
            return []
        site = _culprit(subject, [call.site for call in compiled]) if compiled else None
        how = "Compiled" if not side.tape.reentrant or compiled else "With reentrant checkpointing"
        what = f"the {name}" if phase == "forward" else f"the gradient of {name}"
        finding = Finding(
            kind=Kind.DIFFERENT_CODE if phase == "forward" else Kind.DIFFERENT_GRADIENT,
            message=f"{how}, {what} is off by {percent(min(error, 1e9))}; as plain eager code it is right.",
            site=site or side.root.site,
            phase="forward",
            evidence={"tensor": what, "error": error, "honest": honest, **measures.worst_element(got, exact[mark])},
        )
        return [finding if phase == "forward" else replace(finding, phase="backward", names=(name,))]
    return []


def _all_recorded(side: Side) -> bool:
    """Whether a real run would only repeat the recorded operators, which is not worth its slow products."""
    opaque = any(isinstance(entry, Load) and not entry.random for entry in side.tape.entries)
    return not (side.tape.compiled or side.tape.reentrant or opaque or any(node.opaque for node in side.tape.nodes))


def _unsteady(subject: Subject, first: Results, precision: torch.dtype) -> bool:
    pairs = zip(subject.run().outputs, first.outputs, strict=True)
    return any(gap(a, b) > accuracy.MARGIN * accuracy.floor(precision) for a, b in pairs)


def _culprit(subject: Subject, sites: list[str]) -> str | None:
    """Of several compiled modules, the one that strays furthest from its eager self on its own inputs."""
    if len(sites) == 1 or subject.root or "" in sites:
        return sites[0]
    gaps = {}
    for part in parts.split(subject, tuple(site if "#" in site else f"{site}#0" for site in sites)):
        with _torch.eager():
            eager = part.run()
        real = part.run()
        pairs = zip(real.outputs + real.gradients, eager.outputs + eager.gradients, strict=True)
        gaps[part.root[0]] = max((gap(a, b, 1e-6) for a, b in pairs if a is not None and b is not None), default=0.0)
    return max(gaps, key=gaps.__getitem__)
