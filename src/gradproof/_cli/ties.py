"""`gradproof ties`."""

from dataclasses import replace
from typing import Annotated

import typer

import gradproof
from gradproof._cli import files, options, output
from gradproof._overrides import announce


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL)],
    tie: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Names that should be one weight.")] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="PATH", help="A .safetensors or .pt file, or a folder.")
    ] = None,
    rules: Annotated[
        str | None, typer.Option(metavar="FILE", help="JSON or TOML rules for lr_mult and decay_mult.")
    ] = None,
    shares: Annotated[
        bool, typer.Option("--shares", help="Run the model, and show each use's share of the gradient.")
    ] = False,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """List a model's tied weights, and check them against what is expected, a checkpoint and rules."""
    with output.clear_errors():
        output.require_writable(json, html)
        parsed_rules = None if rules is None else files.read_rules(rules)
        expected = [_names_in(group) for group in tie] if tie else None
        notes: list[str] = []
        with output.working():
            announce(f"loading {model}")
            from gradproof._cli import models

            loaded = models.load(model, models.LoadSettings(), needs_inputs=shares, notes=notes)
            report = gradproof.check_ties(
                loaded.model,
                expected=expected,
                checkpoint=checkpoint,
                rules=parsed_rules,
                args=loaded.args if shares else None,
                kwargs=loaded.kwargs if shares else None,
            )
        output.finish(replace(report, title=f"ties of {model}", notes=notes + report.notes), json, html)


def _names_in(group: str) -> list[str]:
    """From "a,b", or from "a = b" as a report writes a tie."""
    return [name.strip() for name in group.replace("=", ",").split(",")]
