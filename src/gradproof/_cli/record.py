"""`gradproof record`."""

import re
import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from gradproof._cli import output, scripts
from gradproof._report import GradproofError
from gradproof._views.terminal import printable

if TYPE_CHECKING:
    from gradproof._traces.capture.script import ScriptRecorder

_STEP_RANGE = re.compile(r"(?P<first>[0-9]{1,17})(?:-(?P<last>[0-9]{1,17}))?")


class Detail(StrEnum):
    """How much of each tensor to keep."""

    full = "full"
    sketch = "sketch"


GlobOption = list[str] | None


def command(
    script: scripts.Script,
    out: Annotated[str | None, typer.Option(metavar="FOLDER", help="Where to write the trace. Required.")] = None,
    arguments: scripts.Arguments = None,
    steps: Annotated[str | None, typer.Option(metavar="LIST", help="Such as 0,10,20-25. By default all.")] = None,
    detail: Annotated[Detail, typer.Option(help="A sketch keeps about 5 KB of each tensor.")] = Detail.full,
    include: Annotated[GlobOption, typer.Option(metavar="GLOB", help="Record only these call sites.")] = None,
    exclude: Annotated[GlobOption, typer.Option(metavar="GLOB", help="Leave out these call sites and weights.")] = None,
    model: Annotated[str | None, typer.Option(metavar="CLASS", help="Record the first module of this class.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a trace that is there.")] = False,
) -> None:
    """Run a training script as it is, and record it. Options go before the script; what follows it is its own."""
    with output.clear_errors():
        folder = _require_script_and_folder(script, out)
        chosen = None if steps is None else _parse_steps(steps)
        from gradproof._traces.capture.scope import Ranges, Scope
        from gradproof._traces.capture.script import ScriptRecorder

        ranges = None if chosen is None else Ranges(chosen)
        scope = Scope.of(folder, ranges, detail.value, include or None, exclude or None, overwrite)
        recorder = ScriptRecorder(scope, model)
        exit_code = scripts.run_within(recorder, script, arguments or [])
        if recorder.written and recorder.models:
            if scope.seat.rank == 0:
                _print_summary(recorder, scope.seat.size, folder)
        elif exit_code == 0:  # a script that failed has said why itself
            raise GradproofError(recorder.why_nothing(script))
        raise typer.Exit(exit_code)


def _require_script_and_folder(script: str, out: str | None) -> str:
    """Returns the folder."""
    scripts.require_file(script, "record --out FOLDER")
    if out is None:  # the parser's own message would call it missing even where it follows the script
        raise GradproofError(
            "record needs --out before the script's name, since all that follows goes to the script. "
            f"Write: gradproof record --out FOLDER {script} ARGS"
        )
    return out


def _parse_steps(text: str) -> list[range]:
    ranges = []
    for part in re.split(r"[,\s]+", text.strip(", ")):
        match = _STEP_RANGE.fullmatch(part)
        steps = range(int(match["first"]), int(match["last"] or match["first"]) + 1) if match else None
        if not steps:  # a falling range is empty
            raise GradproofError(f"--steps takes numbers and rising ranges, such as 0,10,20-25, not {text!r:.60}.")
        ranges.append(steps)
    return ranges


def _print_summary(recorder: "ScriptRecorder", ranks: int, folder: str) -> None:
    from gradproof._report.words import steps_text

    recorded = f"{steps_text(recorder.written)} of {' and '.join(recorder.models)}"
    if ranks > 1:
        recorded += f" on rank 0 of {ranks}"
    print(printable(f"gradproof recorded {recorded} in {folder}."), file=sys.stderr)
