"""`gradproof check`."""

from dataclasses import replace
from typing import Annotated

import typer

import gradproof
from gradproof._cli import options, output
from gradproof._overrides import announce


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL)],
    dtype: Annotated[options.DtypeChoice | None, typer.Option(help="Cast the model and its inputs.")] = None,
    device: options.Device = None,
    shadow_device: options.ShadowDevice = None,
    train: options.Train = False,
    allow: options.Allow = None,
    include: options.Include = None,
    seed: options.Seed = 0,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Check that a model's outputs are finite and its gradients are right."""
    with output.clear_errors():
        output.require_writable(json, html)
        with output.working():
            announce(f"loading {model}")
            from gradproof._cli import models

            notes: list[str] = []
            loaded = models.load(model, models.LoadSettings(dtype, device, train, seed), notes=notes)
            report = gradproof.check(
                loaded.model,
                loaded.args,
                loaded.kwargs,
                allow=allow or (),
                include=include or None,
                seed=seed,
                shadow_device=shadow_device,
            )
        output.finish(replace(report, title=model, notes=notes + report.notes), json, html)
