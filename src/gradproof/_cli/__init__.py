"""The `gradproof` command. Nothing here imports torch until a command runs, so `--help` is quick."""

import io
import sys

import typer

from gradproof._cli import check, compare, demo, diff, explain, invariants, op, record, scripts, show, ties, watch
from gradproof._cli.overview import CommandsByJob

app = typer.Typer(
    cls=CommandsByJob,
    help="Find silent numerical bugs in PyTorch code, and where they are.",
    epilog="gradproof COMMAND --help lists the options of a command.\n\n"
    "Exit codes: 0 pass, 1 fail, 2 bad usage or input, 3 inconclusive.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(demo.command)
app.command("check")(check.command)
app.command("invariants")(invariants.command)
app.command("compare")(compare.command)
app.command("watch", context_settings=scripts.SETTINGS)(watch.command)
app.command("record", context_settings=scripts.SETTINGS)(record.command)
app.command("diff")(diff.command)
app.command("show")(show.command)
app.command("op")(op.command)
app.command("ties")(ties.command)
app.command("explain")(explain.command)


def main() -> None:
    """Run the command line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a module's name may not fit the terminal's encoding
    app(prog_name="gradproof")
