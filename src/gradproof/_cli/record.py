"""`gradproof record`."""

import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gradproof._cli import output
from gradproof._report import GradproofError
from gradproof._views.terminal import printable

SETTINGS = {"allow_interspersed_args": False}
"""Everything after the script's name is the script's."""


class Detail(StrEnum):
    """How much of each tensor to keep."""

    full = "full"
    sketch = "sketch"


Globs = list[str] | None


def command(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file that trains a model.")],
    out: Annotated[str | None, typer.Option(metavar="FOLDER", help="Where to write the trace. Required.")] = None,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on to the script.")] = None,
    steps: Annotated[str | None, typer.Option(metavar="LIST", help="Such as 0,10,20-25. By default all.")] = None,
    detail: Annotated[Detail, typer.Option(help="A sketch keeps about 5 KB of each tensor.")] = Detail.full,
    include: Annotated[Globs, typer.Option(metavar="GLOB", help="Record only these call sites.")] = None,
    exclude: Annotated[Globs, typer.Option(metavar="GLOB", help="Leave out these call sites and weights.")] = None,
    model: Annotated[str | None, typer.Option(metavar="CLASS", help="Record the first module of this class.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a trace that is there.")] = False,
) -> None:
    """Run a training script as it is, and record it. Options go before the script; what follows it is its own."""
    with output.clear_errors():
        if not Path(script).is_file():
            raise GradproofError(f"There is no file {script}. Write: gradproof record --out FOLDER train.py ARGS")
        if out is None:  # the parser's own message would call it missing even where it follows the script
            raise GradproofError(
                "record needs --out before the script's name, since all that follows goes to the script. "
                f"Write: gradproof record --out FOLDER {script} ARGS"
            )
        chosen = None if steps is None else _ranges(steps)
        from gradproof._report.words import steps_text
        from gradproof._traces.capture.scope import Ranges, Scope
        from gradproof._traces.capture.script import ScriptRecorder

        scope = Scope.of(out, chosen and Ranges(chosen), detail.value, include or None, exclude or None, overwrite)
        recorder, code = ScriptRecorder(scope, model), 0
        try:
            with recorder:
                recorder.run(script, arguments or [])
        except GradproofError:
            raise
        except SystemExit as stop:
            if stop.code not in (None, 0):
                code = _failed(script, stop)
        except Exception as error:
            code = _failed(script, error)
        if recorder.written and recorder.models:
            what = f"{steps_text(recorder.written)} of {' and '.join(recorder.models)}"
            ranks = f" on rank 0 of {scope.seat.size}" * (scope.seat.size > 1)
            if not scope.seat.rank:
                print(printable(f"gradproof recorded {what}{ranks} in {out}."), file=sys.stderr)
        elif not code:
            raise GradproofError(recorder.why_nothing(script))
        raise typer.Exit(code)


def _ranges(text: str) -> list[range]:
    parts = [re.fullmatch(r"([0-9]{1,17})(?:-([0-9]{1,17}))?", part) for part in re.split(r"[,\s]+", text.strip(", "))]
    found = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    if len(found) < len(parts) or not all(found):
        raise GradproofError(f"--steps takes numbers and rising ranges, such as 0,10,20-25, not {text!r:.60}.")
    return found


def _failed(script: str, error: BaseException) -> int:
    """Show the script's own error as Python would, and return its exit code."""
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return error.code
        print(error.code, file=sys.stderr)
        return 1
    from gradproof._run import frames

    print(f"error: {script} raised {frames.describe(error, most=20)}", file=sys.stderr)
    return output.BAD_INPUT
