"""What all commands share: progress on stderr, errors without a traceback, and the report with its exit code."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

import typer

from gradproof._overrides import OVERRIDES
from gradproof._report import GradproofError, Report
from gradproof._report.report import to_html, to_json, write
from gradproof._views import explanation, terminal

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}
BAD_INPUT = 2

ExplainedRows = list[dict[str, Any]] | None
"""The "rows" of `Explanation.to_dict()`, or None for any other report."""


@contextmanager
def clear_errors() -> Iterator[None]:
    """Turn an error into a message and exit code 2, since 1 means that a check failed."""
    try:
        yield
    except (typer.Exit, typer.Abort):
        raise
    except Exception as error:
        print("error: " + "\n".join(map(terminal.printable, describe_error(error).splitlines())), file=sys.stderr)
        raise typer.Exit(BAD_INPUT) from None


def describe_error(error: Exception) -> str:
    """The message of an error, ours or not."""
    if isinstance(error, GradproofError):
        return str(error)
    return f"gradproof could not finish. {type(error).__name__}: {error}"


@contextmanager
def working() -> Iterator[None]:
    """Show the present stage on a terminal. What the user's code prints goes to stderr, clear of the report."""
    from rich.console import Console
    from rich.text import Text

    with ExitStack() as stack:
        if sys.stderr.isatty():
            status = stack.enter_context(Console(stderr=True).status("starting"))
            stack.callback(setattr, OVERRIDES, "progress", OVERRIDES.progress)
            OVERRIDES.progress = lambda stage: status.update(Text(terminal.printable(stage)))
        stack.enter_context(redirect_stdout(sys.stderr))
        yield


def require_writable(json: str | None, html: str | None) -> None:
    """Refuse a bad path before the work, not after it."""
    if html == "-":
        raise GradproofError("--html needs a file name; only --json can write to stdout.")
    for path in (json, html):
        if path is not None and path != "-":
            require_file(path, "report")
    if json is not None and json == html:
        raise GradproofError(f"--json and --html both name {json}. Give two files.")


def require_file(path: str, what: str) -> None:
    """Refuse a path at which no file can be written."""
    if path == "-" or Path(path).is_dir() or not Path(path).parent.is_dir():
        raise GradproofError(f"Cannot write the {what} to {path!r}. Give a file in a folder that exists.")


def show(report: Report, rows: ExplainedRows = None) -> None:
    """Print a report, with the rows of an explanation if there are any."""
    from rich.console import Console

    console = Console(soft_wrap=True, highlight=False)
    if rows:
        coloured = bool(console.color_system) and not console.no_color
        lines = explanation.lines(report.to_dict() | {"rows": rows}, coloured)
    else:
        lines = terminal.lines(report.to_dict())
    console.print(terminal.styled(lines))


def finish(report: Report, json: str | None, html: str | None, rows: ExplainedRows = None) -> NoReturn:
    """Print or write the report, and exit with its code."""
    more = {"rows": rows} if rows else {}
    if json == "-":
        sys.stdout.write(to_json(report, more))
    else:
        show(report, rows)
        if json is not None:
            write(to_json(report, more), Path(json))
    if html is not None:
        write(explanation.page(report.to_dict() | more) if rows else to_html(report), Path(html))
    raise typer.Exit(EXIT_CODES[report.verdict])
