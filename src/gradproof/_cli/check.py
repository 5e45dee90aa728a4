"""`gradproof check`."""

from dataclasses import replace
from enum import StrEnum
from typing import Annotated

import typer

import gradproof
from gradproof._cli import output
from gradproof._overrides import announce


class Dtype(StrEnum):
    """The dtypes that a model can be cast to."""

    float64 = "float64"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="file.py:name or package.module:name (a function that returns (model, args) or (model, args, "
            "kwargs)), hf:ID or hf:FOLDER.",
        ),
    ],
    dtype: Annotated[Dtype | None, typer.Option(help="Cast the model and its inputs.")] = None,
    device: Annotated[str | None, typer.Option(help="Move them, for example to cuda.")] = None,
    train: Annotated[bool, typer.Option("--train", help="Put the model in train mode.")] = False,
    allow: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Accept a surrogate gradient here.")] = None,
    include: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Check only these call sites.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, metavar="N", help="Seeds every random draw.")] = 0,
    json: Annotated[str | None, typer.Option(metavar="FILE", help="Write the report as JSON; - for stdout.")] = None,
) -> None:
    """Check that a model's outputs are finite and its gradients are right."""
    with output.clear_errors():
        output.require_writable(json)
        with output.working():
            announce(f"loading {model}")
            import torch

            from gradproof._cli import models

            torch.manual_seed(seed)
            subject, args, kwargs = models.load(model, dtype and dtype.value, device, train)
            report = gradproof.check(subject, args, kwargs, allow=allow or (), include=include or None, seed=seed)
        output.finish(replace(report, title=model), json)
