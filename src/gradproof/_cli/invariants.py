"""`gradproof invariants`."""

from dataclasses import replace
from typing import Annotated, Any

import typer

import gradproof
from gradproof._cli import options, output
from gradproof._overrides import announce
from gradproof._report import Finding

_FUNCTION_FORMS = "Name a function as file.py:function or package.module:function."


def _function_option(what: str) -> Any:
    return typer.Option(metavar="FILE:NAME", help=what)


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL)],
    expect: Annotated[
        list[str] | None, typer.Option(metavar="PROPERTY", help="Test these, such as causal,cache, and no others.")
    ] = None,
    batch_dim: Annotated[int, typer.Option(metavar="N", help="The dim of the input that has its rows.")] = 0,
    sequence_dim: Annotated[int, typer.Option(metavar="N", help="The dim that has its positions.")] = 1,
    mask: Annotated[str | None, typer.Option(metavar="KEYWORD", help="The keyword of the padding mask.")] = None,
    decode: Annotated[str | None, _function_option("Computes the output piece by piece.")] = None,
    accumulate: Annotated[str | None, _function_option("Runs forward and backward on micro-batches.")] = None,
    make_model: Annotated[str | None, _function_option("Builds the model anew, for reload.")] = None,
    dtype: Annotated[options.DtypeChoice | None, typer.Option(help="Cast the model and its inputs.")] = None,
    device: options.Device = None,
    train: options.Train = False,
    allow: options.Allow = None,
    seed: options.Seed = 0,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Check that a model's answer does not change with its padding, the other rows, the future, a cache or a reload."""
    with output.clear_errors():
        output.require_writable(json, html)
        with output.working():
            announce(f"loading {model}")
            from gradproof._cli import imports, models

            notes: list[str] = []
            loaded = models.load(model, models.LoadSettings(dtype, device, train, seed), notes=notes)
            named = {"decode": decode, "accumulate": accumulate, "make_model": make_model}
            functions: dict[str, Any] = {
                key: imports.attribute(name, _FUNCTION_FORMS) for key, name in named.items() if name is not None
            }
            if callable(build := functions.get("make_model")):
                functions["make_model"] = lambda: _model_alone(build())
            report = gradproof.check_invariants(
                loaded.model,
                loaded.args,
                loaded.kwargs,
                expect=[name.strip() for names in expect for name in names.split(",")] if expect else None,
                batch_dim=batch_dim,
                sequence_dim=sequence_dim,
                mask=mask,
                allow=allow or (),
                seed=seed,
                **functions,
            )
        report = replace(
            report,
            title=model,
            notes=notes + report.notes,
            findings=[_loading(each, model, loaded.model) for each in report.findings],
            warnings=[_loading(each, model, loaded.model) for each in report.warnings],
        )
        output.finish(report, json, html)


def _model_alone(built: Any) -> Any:
    """The function that names the model will do for `--make-model`, though it returns the inputs too."""
    return built[0] if isinstance(built, tuple) and built else built


def _loading(finding: Finding, name: str, model: Any) -> Finding:
    """The script for a Hugging Face model can load that itself."""
    from gradproof._invariants.script import NEEDS_MODEL
    from gradproof._sources import hf

    if not name.startswith("hf:") or "script" not in finding.evidence:
        return finding
    script = finding.evidence["script"].replace(NEEDS_MODEL, hf.loading_code(name.removeprefix("hf:"), model))
    return replace(finding, evidence=finding.evidence | {"script": script})
