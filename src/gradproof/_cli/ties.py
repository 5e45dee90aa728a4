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
        table = None if rules is None else files.read_rules(rules)
        expected = [[name.strip() for name in group.replace("=", ",").split(",")] for group in tie] if tie else None
        with output.working():
            announce(f"loading {model}")
            from gradproof._cli import models

            subject, args, kwargs = models.load(model, None, None, False, 0, inputs=shares)
            inputs = (args, kwargs) if shares else (None, None)
            report = gradproof.check_ties(
                subject, expected=expected, checkpoint=checkpoint, rules=table, args=inputs[0], kwargs=inputs[1]
            )
        output.finish(replace(report, title=f"ties of {model}"), json, html)
