"""Values that go to Python or NumPy. Most are only logged, but one that comes back into the result is a cut.

The tape cannot follow them, so the forward is run again with each such value *nudged*, that is scaled a little, to see
whether the outputs follow.
"""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from gradproof import _torch
from gradproof._gradients.waivers import Waivers, describe_place
from gradproof._numerics import measures
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run import frames, user_code
from gradproof._run.frames import Line
from gradproof._run.subject import Subject
from gradproof._shadow.recording import Recording
from gradproof._shadow.tape import Escape

_COPYING_CALLS = ("item", "tolist", "numpy")

_NUDGE = 1 / 32
"""Several spacings even of bfloat16."""


def check(subject: Subject, recording: Recording, waivers: Waivers, builder: ReportBuilder) -> None:
    """Report each line on which a value leaves torch and the outputs depend on it."""
    by_line: dict[Line, list[Escape]] = {}
    for escape in recording.tape.escapes:
        if escape.how in _COPYING_CALLS and escape.place.line is not None:
            by_line.setdefault(escape.place.line, []).append(escape)
    for line in _lines_that_matter(subject, recording, list(by_line)):
        escapes = by_line[line]
        if all(waivers.allows(escape.place) for escape in escapes):
            builder.accept(f"{escapes[0].how}() {describe_place(escapes[0].place)}")
        else:
            builder.findings.append(_finding(recording, escapes))


def _lines_that_matter(subject: Subject, recording: Recording, lines: list[Line]) -> list[Line]:
    if not lines:
        return []
    plain = _nudged_outputs(subject, (), 1.0)
    if plain is None:
        return []
    runs = _NudgedRuns(subject, plain, measures.eps(recording.lowest_dtype))
    if len(lines) > 1 and not runs.outputs_follow(lines):  # usually none does, and one run shows that
        return []
    return [line for line in lines if runs.outputs_follow([line])]


class _NudgedRuns:
    """Compares nudged forwards with the `plain` outputs."""

    def __init__(self, subject: Subject, plain: list[Tensor], eps: float) -> None:
        self._subject = subject
        self._plain = plain
        self._eps = eps
        self._size = measures.total(measures.norm(measures.finite(output)) for output in plain)

    def outputs_follow(self, lines: Collection[Line]) -> bool:
        """Whether the outputs are computed from the values. A branch on them acts on one side, or not by degrees."""
        up = self._distance(lines, _NUDGE)
        if up is None or self._distance(lines, -_NUDGE) is None:
            return False
        twice_up = self._distance(lines, 2 * _NUDGE)
        return twice_up is not None and tolerances.grows_with_nudge(up, twice_up)

    def _distance(self, lines: Collection[Line], nudge: float) -> float | None:
        """How far the outputs move. None if they stay, or if the forward raises or gives other shapes."""
        outputs = _nudged_outputs(self._subject, lines, 1 + nudge)
        if outputs is None or [output.shape for output in outputs] != [output.shape for output in self._plain]:
            return None
        distance = measures.total(map(measures.distance, outputs, self._plain))
        return distance if tolerances.nudge_shows(distance, self._size, self._eps) else None


class _Nudger(_torch.Mode):
    """Scales the values that leave torch on some lines."""

    def __init__(self, lines: Collection[Line], factor: float) -> None:
        super().__init__()
        self._lines = lines
        self._factor = factor

    def leaving(self, how: str, tensor: Tensor) -> Tensor:
        if how in _COPYING_CALLS and measures.is_float(tensor.dtype) and frames.current_line() in self._lines:
            return tensor.detach() * self._factor
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _torch.schema(func).reads_scalar:
            args = (self.leaving("item", args[0]),)
        return func(*args, **(kwargs or {}))


def _nudged_outputs(subject: Subject, lines: Collection[Line], factor: float) -> list[Tensor] | None:
    subject.guard.reset()
    nudger = _Nudger(lines, factor)
    try:
        with _torch.eager(), _torch.EXITS.installed(nudger.leaving), nudger:
            return [output.detach().clone() for output in subject.forward()]
    except user_code.SubjectError:
        return None


def _finding(recording: Recording, escapes: list[Escape]) -> Finding:
    first = escapes[0]
    leaves = recording.feeding([escape.mark.ref.buffer for escape in escapes], escapes[-1].mark.position)
    return Finding(
        kind=Kind.CUT_GRADIENT,
        message=f"{first.how}() takes a value out of torch here, and the result depends on it, so its gradient "
        "is lost. Keep it a tensor, or pass the site or the source shown here to allow=.",
        site=first.place.site,
        names=tuple(leaf.name for leaf in leaves),
        phase="forward",
        source=str(first.place.line),
        evidence={"how": first.how, "sites": list(dict.fromkeys(escape.place.site for escape in escapes))},
    )
