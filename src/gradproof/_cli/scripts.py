"""What the commands that run a training script share."""

import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

import typer

from gradproof._cli import output
from gradproof._report import GradproofError

SETTINGS = {"allow_interspersed_args": False}
"""Everything after the script's name is the script's."""

Script = Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file that trains a model.")]
Arguments = Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on to the script.")]

_MOST_FRAMES_SHOWN = 20


def require_file(script: str, command: str) -> None:
    """Refuse a script that is not there."""
    if not Path(script).is_file():
        raise GradproofError(f"There is no file {script}. Write: gradproof {command} train.py ARGS")


def run_within(context: AbstractContextManager[Any], script: str, arguments: list[str]) -> int:
    """Returns the script's exit code, and shows its own error as Python would."""
    from gradproof._run import frames, scripts

    try:
        with context:
            scripts.run(script, arguments)
    except GradproofError:
        raise
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception as error:
        print(f"error: {script} raised {frames.describe(error, most=_MOST_FRAMES_SHOWN)}", file=sys.stderr)
        return output.BAD_INPUT
    return 0
