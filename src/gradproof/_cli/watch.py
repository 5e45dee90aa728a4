"""`gradproof watch`."""

import os
import sys
from contextlib import nullcontext, redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from gradproof._cli import options, output, scripts
from gradproof._report import Finding, GradproofError

if TYPE_CHECKING:
    from gradproof._watch import Watcher

_INTERRUPTED = 130
_OWN_OPTIONS = frozenset({"--stop-after", "--allow", "--every", "--json", "--html"})


def command(
    script: scripts.Script,
    arguments: scripts.Arguments = None,
    stop_after: Annotated[int | None, typer.Option(min=1, metavar="N", help="End the script after N steps.")] = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="KIND|GLOB", help="Accept a kind of finding, or any at these modules.")
    ] = None,
    every: Annotated[int, typer.Option(min=1, metavar="N", help="After 16 steps, read values in two of each N.")] = 64,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Run a training script as it is, and say what is silently wrong with it. Options go before the script."""
    with output.clear_errors():
        scripts.require_file(script, "watch --stop-after 20")
        output.require_writable(json, html)
        json, html = _absolute(json), _absolute(html)  # the script may change the working directory
        from gradproof._watch import Watcher, peers

        allowed = tuple(each.strip() for several in allow or () for each in several.split(","))
        watcher = Watcher([], [], allowed, _tell, every, stop_after)
        with redirect_stdout(sys.stderr) if json == "-" else nullcontext():
            script_code = _run(watcher, script, arguments or [])
        if script_code and (misplaced := _OWN_OPTIONS.intersection(arguments or ())):
            print(f"note: {min(misplaced)} went to the script. Options of watch go before its name.", file=sys.stderr)
        # If another rank left with an error, the launcher would end rank 0 before it has written the report.
        if peers.rank() == 0:
            _finish(watcher, json, html, script_code)
        if script_code:
            output.show(watcher.report)
        raise typer.Exit(script_code)


def _absolute(path: str | None) -> str | None:
    return path if path in (None, "-") else os.path.abspath(path or "")


def _tell(finding: Finding) -> None:
    from gradproof._watch import api, peers

    if peers.rank() == 0:
        print(f"\n{api.describe(finding)}", file=sys.stderr)


def _run(watcher: "Watcher", script: str, arguments: list[str]) -> int:
    from gradproof._watch.api import StopTraining

    try:
        return scripts.run_within(watcher, script, arguments)
    except StopTraining:
        return 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except GradproofError as error:  # the script may use gradproof itself
        print(f"error: {script} raised {error}", file=sys.stderr)
        return output.BAD_INPUT


def _finish(watcher: "Watcher", json: str | None, html: str | None, script_code: int) -> None:
    """A script that failed keeps its own exit code."""
    try:
        output.finish(watcher.report, json, html)
    except typer.Exit as verdict:
        raise typer.Exit(script_code or verdict.exit_code) from None
