"""`gradproof op`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gradproof._cli import options, output
from gradproof._cli.op_supervisor import SweepJob, run_supervised
from gradproof._report import GradproofError, Report
from gradproof._report.report import write

_NAME = "An operator of the catalogue, such as softmax, or a gp.OpSpec as file.py:name."


def command(
    name: Annotated[str, typer.Argument(metavar="NAME", help=_NAME)],
    kernel: Annotated[str, typer.Argument(metavar="KERNEL", help="file.py:function or package.module:function.")],
    dtype: Annotated[
        list[options.DtypeChoice] | None, typer.Option(help="Try only this dtype. Repeat for several.")
    ] = None,
    device: Annotated[list[str] | None, typer.Option(help="Try only this device. Repeat for several.")] = None,
    shadow_device: options.ShadowDevice = None,
    seed: options.Seed = 0,
    script: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a script that reproduces the first finding.")
    ] = None,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Hold a kernel to its reference over dtypes, layouts, sizes and options."""
    with output.clear_errors():
        output.require_writable(json, html)
        if script is not None:
            _require_unused(script, [json, html, _file_of(name), _file_of(kernel)])
        dtypes = [each.value for each in dtype] if dtype else None
        report = run_supervised(SweepJob(name, kernel, dtypes, device or None, seed, shadow_device))
        notes = report.notes + _write_script(report, script)
        output.finish(replace(report, title=f"{kernel} against {name}", notes=notes), json, html)


def _file_of(name: str) -> str:
    """The first half of `file.py:name`."""
    return name.rpartition(":")[0]


def _require_unused(script: str, used_paths: list[str | None]) -> None:
    output.require_file(script, "script")
    if any(path and Path(path).expanduser().resolve() == Path(script).resolve() for path in used_paths):
        raise GradproofError(f"--script would overwrite {script}, which this command also uses. Give another file.")


def _write_script(report: Report, path: str | None) -> list[str]:
    """Write the first script that reproduces a finding to `path`, if both exist. Returns the notes about that."""
    scripts = [finding.evidence["script"] for finding in report.findings if "script" in finding.evidence]
    if not scripts:
        return []
    if path is None:
        return ["--script FILE writes a program that reproduces it."]
    write(scripts[0], Path(path))
    return [f"{path} reproduces it."]
