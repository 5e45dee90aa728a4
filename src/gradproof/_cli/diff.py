"""`gradproof diff`."""

import os
from dataclasses import replace
from typing import Annotated, Any

import typer

import gradproof
from gradproof._cli import files, options, output
from gradproof._overrides import announce

_TRACE = "A folder from record, OLMo's dumps, or a .safetensors or .npz file of named outputs."


def command(
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help="A trace, or a model as in compare.")],
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help=_TRACE)],
    names: options.NamesFile = None,
    exact: Annotated[bool, typer.Option("--exact", help="Demand equal bits.")] = False,
    device: options.Device = None,
    shadow_device: options.ShadowDevice = None,
    train: options.Train = False,
    seed: options.ModelSeed = 0,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Find the step and the module at which two recorded runs part."""
    with output.clear_errors():
        output.require_writable(json, html)
        mapping = None if names is None else files.read_names(names)
        with output.working():
            trace_or_model: Any = reference
            notes: list[str] = []
            if _names_a_model(reference):
                announce(f"loading {reference}")
                from gradproof._cli import models

                settings = models.LoadSettings(device=device, train=train, seed=seed)
                trace_or_model = models.load(reference, settings, needs_inputs=False, notes=notes).model
            report = gradproof.diff(trace_or_model, candidate, names=mapping, exact=exact, shadow_device=shadow_device)
        output.finish(replace(report, title=f"{candidate} against {reference}", notes=notes + report.notes), json, html)


def _names_a_model(name: str) -> bool:
    """Each way to name a model has a colon. That of a Windows drive does not count, nor one in a path that exists."""
    _, without_drive = os.path.splitdrive(name)
    return ":" in without_drive and not os.path.exists(name)
