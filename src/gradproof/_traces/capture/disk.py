"""What a recorder says after its first step: how fast it will fill the disk."""

import shutil
import sys
from pathlib import Path

from gradproof._run import sketch
from gradproof._run.model import Run
from gradproof._run.values import Value
from gradproof._traces.capture.scope import Scope
from gradproof._traces.store import folder

_FEW_STEPS = 10_000
"""If the disk has room for fewer, the ways to record less are named."""

_UNITS = ("bytes", "kB", "MB", "GB", "TB", "PB")


def forecast(scope: Scope, step: Run) -> None:
    """Print one line. Rank 0 speaks for all, and takes the others to write as much."""
    if scope.seat.rank:
        return
    try:
        written = _size(folder.step_folder(folder.rank_folder(scope.path, scope.seat), step.step))
        free = shutil.disk_usage(scope.path).free
    except OSError:
        return
    follows = scope.steps is None or step.step + 1 in scope.steps
    each = max(written - _reused_bytes(step, follows), 1) * scope.seat.size
    text = (
        f"gradproof wrote {_in_units(written * scope.seat.size)} for step {step.step}, and will write about "
        f"{_in_units(each)} for each further recorded step. The disk has room for {free // each:,} of them."
    )
    if free // each < _FEW_STEPS:
        text += " To write less, record fewer steps" + (", or only sketches." if scope.detail == "full" else ".")
    print(text, file=sys.stderr)


def _size(place: Path) -> int:
    return sum(file.stat().st_size for file in place.iterdir())


def _reused_bytes(step: Run, follows: bool) -> int:
    """What the next recorded step need not write: the weights that stay, and all its first ones if it `follows`."""
    reused = {weight.value.digest: weight.value for weight in step.weights if follows or not weight.changed}
    return sum(map(_bytes, reused.values()))


def _bytes(value: Value) -> int:
    return value.count * value.dtype.itemsize if value.whole else 4 * sketch.LENGTH


def _in_units(size: float) -> str:
    power = min((len(str(round(size))) - 1) // 3, len(_UNITS) - 1)
    return f"{size / 1000**power:.{1 if power else 0}f} {_UNITS[power]}"
