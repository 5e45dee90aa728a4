"""`gradproof show`."""

from typing import Annotated

import typer

from gradproof._cli import options, output
from gradproof._views import terminal


def command(
    trace: Annotated[str, typer.Argument(metavar="TRACE", help="What diff takes.")],
    step: Annotated[int | None, typer.Option(min=0, metavar="N", help="List the call sites of this step.")] = None,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Show what a trace holds, check its files, and find where NaN first appears."""
    with output.clear_errors():
        output.require_writable(json, html)
        with output.working():
            from gradproof._traces.overview import overview

            report = overview(trace, step)
        if json != "-" and report.sites:
            print(terminal.site_table(report.sites) + "\n")
        output.finish(report, json, html)
