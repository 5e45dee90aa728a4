"""Values that go to Python or NumPy. Most are only logged; one that comes back into the result is a cut."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from gradproof import _torch
from gradproof._gradients.waivers import Waivers, at
from gradproof._numerics import measures
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run import frames, user_code
from gradproof._run.frames import Line
from gradproof._run.subject import Subject
from gradproof._shadow.recording import Recording
from gradproof._shadow.tape import Escape

_COPYING = ("item", "tolist", "numpy")
_NUDGE = 1 / 32


class _Nudger(_torch.Mode):
    """Scales the values that leave torch on some lines."""

    def __init__(self, lines: Collection[Line | None], factor: float) -> None:
        super().__init__()
        self._lines, self._factor = lines, factor

    def leaving(self, how: str, tensor: Tensor) -> Tensor:
        hit = how in _COPYING and measures.is_float(tensor.dtype) and frames.current_line() in self._lines
        return tensor.detach() * self._factor if hit else tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _torch.schema(func).reads_scalar:
            args = (self.leaving("item", args[0]),)
        return func(*args, **(kwargs or {}))


def check(subject: Subject, recording: Recording, waivers: Waivers, builder: ReportBuilder) -> None:
    """Nudge what leaves on each line, and see whether the outputs follow."""
    lines: dict[Line | None, list[Escape]] = {}
    for escape in recording.tape.escapes:
        if escape.how in _COPYING and escape.place.line is not None:
            lines.setdefault(escape.place.line, []).append(escape)

    def outputs(nudged: Collection[Line | None], factor: float) -> list[Tensor] | None:
        subject.guard.reset()
        nudger = _Nudger(nudged, factor)
        try:
            with _torch.eager(), _torch.EXITS.installed(nudger.leaving), nudger:
                return [output.detach().clone() for output in subject.forward()]
        except user_code.SubjectError:
            return None

    def matters(nudged: Collection[Line | None]) -> bool:
        """A branch on the value would change the outputs on one side at most, or not by degrees."""
        moves = []
        for factor in (1 + _NUDGE, 1 - _NUDGE, 1 + 2 * _NUDGE):
            moved = outputs(nudged, factor)
            if moved is None or plain is None or [t.shape for t in moved] != [t.shape for t in plain]:
                return False
            moves.append(measures.total(map(measures.distance, moved, plain)))
            if not moves[-1] > noise:
                return False
        return moves[2] > 1.2 * moves[0]

    if not lines:
        return
    plain = outputs((), 1.0)
    size = measures.total(measures.norm(measures.finite(output)) for output in plain or ())
    noise = min(16 * measures.eps(recording.lowest_dtype), 1e-4) * size
    if len(lines) > 1 and not matters(lines):
        return
    for line, escapes in lines.items():
        if not matters([line]):
            continue
        first = escapes[0]
        if all(waivers.allows(escape.place) for escape in escapes):
            builder.accept(f"{first.how}() {at(first.place)}")
            continue
        leaves = recording.feeding([e.mark.ref.buffer for e in escapes], escapes[-1].mark.position)
        builder.findings.append(
            Finding(
                kind=Kind.CUT_GRADIENT,
                message=f"{first.how}() takes a value out of torch here, and the result depends on it, so its gradient "
                "is lost. Keep it a tensor, or name the call site or the line in allow=.",
                site=first.place.site,
                names=tuple(leaf.name for leaf in leaves),
                phase="forward",
                source=str(line),
                evidence={"how": first.how, "sites": list(dict.fromkeys(escape.place.site for escape in escapes))},
            )
        )
