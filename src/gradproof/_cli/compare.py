"""`gradproof compare`."""

from dataclasses import replace
from typing import Annotated

import typer

import gradproof
from gradproof._cli import files, options, output
from gradproof._overrides import announce
from gradproof._report import GradproofError


def command(
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help=f"Gives the inputs too. {options.MODEL}")],
    candidate: Annotated[
        str | None,
        typer.Argument(
            metavar="[CANDIDATE]", help="Also model.onnx. It may return only a model. By default the reference."
        ),
    ] = None,
    dtype: Annotated[options.DtypeChoice | None, typer.Option(help="Cast the candidate.")] = None,
    device: options.Device = None,
    shadow_device: options.ShadowDevice = None,
    train: options.Train = False,
    names: options.NamesFile = None,
    backward: Annotated[bool, typer.Option(help="Compare the gradients too.")] = True,
    allow: options.Allow = None,
    include: options.Include = None,
    seed: options.Seed = 0,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Compare two models, or one with its own cast, and name the module in which they part."""
    with output.clear_errors():
        if candidate is None and dtype is None:
            raise GradproofError("Name a second model, or give --dtype to compare the model with its own cast.")
        output.require_writable(json, html)
        mapping = None if names is None else files.read_names(names)
        with output.working():
            announce(f"loading {reference}")
            from gradproof._cli import models

            settings = models.LoadSettings(dtype=dtype, device=device, train=train, seed=seed)
            notes: list[str] = []
            loaded, candidate_model = models.load_pair(reference, candidate, settings, notes)
            report = gradproof.compare(
                loaded.model,
                candidate_model,
                loaded.args,
                loaded.kwargs,
                names=mapping,
                backward=backward,
                allow=allow or (),
                include=include or None,
                seed=seed,
                shadow_device=shadow_device,
            )
        cast = f" in {dtype}" if dtype else ""
        title = f"{candidate or reference}{cast} against {reference}"
        output.finish(replace(report, title=title, notes=list(dict.fromkeys(notes + report.notes))), json, html)
