"""The arguments and options that several commands take."""

from enum import StrEnum
from typing import Annotated

import typer


class DtypeChoice(StrEnum):
    """The dtypes that a model can be cast to."""

    float64 = "float64"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


_LARGEST_SEED = 2**63 - 1

MODEL = (
    "file.py:name or package.module:name (a function that returns (model, args) or (model, args, kwargs)), hf:ID or "
    "hf:FOLDER (a saved model or a peft adapter)."
)

Device = Annotated[str | None, typer.Option(help="Move the model and its inputs, for example to cuda.")]
ShadowDevice = Annotated[
    str | None, typer.Option(metavar="cpu", help="Run the float64 shadow on the CPU, to spare the device.")
]
Train = Annotated[bool, typer.Option("--train", help="Use train mode.")]
Allow = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Accept what is deliberate at these sites.")]
Include = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Work only on these call sites.")]
NamesFile = Annotated[str | None, typer.Option(metavar="FILE", help="A JSON or TOML map of module names.")]
Seed = Annotated[int, typer.Option(min=0, max=_LARGEST_SEED, metavar="N", help="Seeds every random draw.")]
ModelSeed = Annotated[
    int, typer.Option(min=0, max=_LARGEST_SEED, metavar="N", help="Seeds the building of REFERENCE, if it is a model.")
]
Json = Annotated[str | None, typer.Option(metavar="FILE", help="Write the report as JSON; - for stdout.")]
Html = Annotated[str | None, typer.Option(metavar="FILE", help="Write the report as one HTML file.")]
