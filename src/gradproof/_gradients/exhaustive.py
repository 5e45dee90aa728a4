"""The whole Jacobian: each row from a real backward, each column from a finite difference."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from gradproof._gradients import directions, opaque, stages
from gradproof._gradients.shadow import Shadow
from gradproof._gradients.waivers import Waivers
from gradproof._numerics import measures
from gradproof._overrides import announce
from gradproof._report import GradproofError, ReportBuilder
from gradproof._run.subject import Subject
from gradproof._shadow.recording import Recording

MAX_ENTRIES = 2**25
MAX_OPERATORS = 5_000_000

_STEP = 2.0**-22
_ROWS_JUDGED = 64


class TooLargeError(GradproofError):
    """The whole Jacobian would take too long, or too much memory."""


def check(subject: Subject, recording: Recording, allow: tuple[str, ...], builder: ReportBuilder) -> None:
    """Compare every entry. The rows that differ most then get the full check, which knows kinks and locates."""
    columns = sum(measures.real(leaf.tensor).numel() for leaf in recording.leaves)
    rows = sum(measures.real(output).numel() for output in recording.native.outputs)
    passes = rows + 2 * columns
    if rows * columns > MAX_ENTRIES or passes * len(recording.tape.ops()) > MAX_OPERATORS:
        raise TooLargeError(
            f"The whole Jacobian has {rows:,} x {columns:,} entries ({8 * rows * columns / 2**30:,.1f} GiB), and takes "
            f"{rows:,} backward and {2 * columns:,} forward passes of {len(recording.tape.ops()):,} operators. The "
            f"limits are {MAX_ENTRIES:,} entries and {MAX_OPERATORS:,} operators. Use smaller inputs, or leave out "
            "exhaustive=True."
        )
    if not rows * columns:
        return
    announce(f"building the whole Jacobian, {rows:,} x {columns:,}")
    got = torch.stack([_row(subject, row) for row in range(rows)])
    eps = measures.eps(recording.lowest_dtype)
    waivers = Waivers(allow, subject.sites, recording.tape)
    in_shadow = not any(node.opaque for node in recording.tape.nodes)
    slopes = _shadow_columns(recording, waivers) if in_shadow else _real_columns(subject, recording, eps)
    typical = torch.linalg.vector_norm(got, dim=1) / max(columns, 1) ** 0.5
    worst = torch.zeros(rows, dtype=torch.float64, device=got.device)
    for column, (slope, noise) in enumerate(slopes):
        allowed = 6 * noise + max(8 * eps, 1e-6) * (slope.abs() + typical) + 1e-300
        worst = torch.maximum(worst, ((got[:, column] - slope).abs() / allowed).nan_to_num(nan=0.0))

    doubtful = [row for row in worst.argsort(descending=True)[:_ROWS_JUDGED].tolist() if worst[row] > 1]
    unsettled = int((worst > 1).sum()) - len(doubtful)
    for row in doubtful:
        alone, focused = ReportBuilder(), subject.seeded(_one_hot(subject, row))
        focused.one_row = True
        stages.run(focused, allow, alone)
        if alone.findings:
            for finding in alone.findings:
                finding.evidence["jacobian_row"] = row
            builder.findings += alone.findings
            return
        unsettled += bool(alone.doubts)
    settled = int((worst > 1).sum()) - unsettled
    builder.note(
        f"All {rows:,} x {columns:,} entries of the Jacobian were compared."
        + f" {settled:,} rows differ by kinks, surrogates or rounding." * bool(settled)
    )
    if unsettled:
        text = f"{unsettled:,} rows of the Jacobian differ from finite differences, and could not be judged one by one."
        if waivers.nodes or waivers.stock:
            builder.note(f"{text} An accepted surrogate makes rows differ.")
        else:
            builder.doubt(f"{text} Use smaller inputs, or a finer dtype.")


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([measures.real(measures.wide(tensor)).reshape(-1) for tensor in tensors])


def _one_hot(subject: Subject, row: int) -> list[Tensor]:
    cotangents = [torch.zeros_like(seed, memory_format=torch.contiguous_format) for seed in subject.cotangents or ()]
    for seed in cotangents:
        flat = measures.real(seed).view(-1)
        if 0 <= row < len(flat):
            flat[row] = 1
        row -= len(flat)
    return cotangents


def _row(subject: Subject, row: int) -> Tensor:
    gradients = subject.seeded(_one_hot(subject, row)).run().gradients
    return _flat([torch.zeros_like(t) if g is None else g for t, g in zip(subject.leaves, gradients, strict=True)])


def _elements(tensor: Tensor) -> Iterator[tuple[tuple[int, ...], complex]]:
    return itertools.product(itertools.product(*map(range, tensor.shape)), (1, 1j) if tensor.is_complex() else (1,))


def _shadow_columns(recording: Recording, waivers: Waivers) -> Iterator[tuple[Tensor, Tensor]]:
    shadow = Shadow(recording, (), dict.fromkeys(waivers.cuts + waivers.documented))
    point = shadow.settle()
    marks = [output.value for output in recording.outputs]
    centre = _flat([point.tensors[mark] for mark in marks])
    for source, leaf in zip(shadow.sources, recording.leaves, strict=True):
        for index, unit in _elements(leaf.tensor):
            direction = directions.element(shadow, point, source, index, unit)
            passes = (shadow.values(point, direction, step, marks) for step in (_STEP, -_STEP))
            ahead, behind = (_flat([values[mark] for mark in marks]) for values in passes)
            yield _difference(ahead, centre, behind, _STEP * direction[source][1], 2.0**-52)


def _real_columns(subject: Subject, recording: Recording, eps: float) -> Iterator[tuple[Tensor, Tensor]]:
    kernel = opaque.whole(subject, recording)
    centre = _flat(recording.native.outputs)
    for number, value in enumerate(kernel.inputs):
        step = 2.0 ** torch.tensor(eps ** (1 / 3) * (measures.rms(value) or 1.0)).log2().round().item()
        for index, unit in _elements(value):
            ends = [value.clone(), value.clone()]
            ends[0][index] += unit * step
            ends[1][index] -= unit * step
            ahead, behind = (_flat(kernel.run({number: end}, kernel.cotangents).outputs) for end in ends)
            yield _difference(ahead, centre, behind, abs(complex(ends[0][index]) - complex(ends[1][index])) / 2, eps)


def _difference(ahead: Tensor, centre: Tensor, behind: Tensor, step: float, eps: float) -> tuple[Tensor, Tensor]:
    noise = (ahead + behind - 2 * centre).abs() + eps * centre.abs()
    return (ahead - behind) / (2 * step), noise / (2 * step)
