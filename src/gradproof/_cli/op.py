"""`gradproof op`. The sweep runs in a second process, so that this one can say which input crashed it."""

import json
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from gradproof._cli import options, output
from gradproof._report import Finding, GradproofError, Kind, Report, ReportBuilder
from gradproof._report.report import from_dict, write
from gradproof._views.terminal import printable

_NAME = "An operator of the catalogue, such as softmax, or a gp.OpSpec as file.py:name."


def command(
    name: Annotated[str, typer.Argument(metavar="NAME", help=_NAME)],
    kernel: Annotated[str, typer.Argument(metavar="KERNEL", help="file.py:function or package.module:function.")],
    dtype: Annotated[list[options.Dtype] | None, typer.Option(help="Try only this dtype. Repeat for several.")] = None,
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
        _require_spare(script, [json, html, *(part.rpartition(":")[0] for part in (name, kernel))])
        dtypes = [each.value for each in dtype] if dtype else None
        job = {"name": name, "kernel": kernel, "dtypes": dtypes, "devices": device or None, "seed": seed, "crash": None}
        job["shadow_device"] = shadow_device
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the worker ends too
        try:
            report = _supervised(job)
        finally:
            signal.signal(signal.SIGTERM, previous)
        report = replace(report, title=f"{kernel} against {name}")
        text = next((finding.evidence["script"] for finding in report.findings if "script" in finding.evidence), None)
        if text is not None and script is not None:
            write(text, Path(script))
            report.notes.append(f"{script} reproduces it.")
        elif text is not None:
            report.notes.append("--script FILE writes a program that reproduces it.")
        output.finish(report, json, html)


def _require_spare(script: str | None, others: list[str | None]) -> None:
    if script is None:
        return
    output.require_file(script, "script")
    if any(other and Path(other).expanduser().resolve() == Path(script).resolve() for other in others):
        raise GradproofError(f"--script would overwrite {script}, which this command also uses. Give another file.")


def _supervised(job: dict[str, Any]) -> Report:
    report, last, how = _attempt(job)
    if report is not None:
        return report
    if last is None:
        raise GradproofError(f"The process ended ({how}) while it loaded {job['kernel']}, before the first call.")
    report = _attempt(job | {"crash": (last["case"], how)})[0]
    finding = Finding(kind=Kind.CRASH, message=f"The process crashes ({how}).", evidence={"input": last["words"]})
    return ReportBuilder([finding]).finish("", "") if report is None else report


def _attempt(job: dict[str, Any]) -> tuple[Report | None, dict[str, Any] | None, str]:
    """Run one worker. Returns its report, the last case that it began, and how it ended."""
    with tempfile.TemporaryDirectory(prefix="gradproof-") as name:
        result, journal = Path(name, "result.json"), Path(name, "journal")
        call = [sys.executable, "-P", "-m", "gradproof._cli.op_worker", json.dumps(job), str(result), str(journal)]
        try:
            code = subprocess.run(
                call, stdout=2, check=False
            ).returncode  # what C code prints stays clear of the report
        except KeyboardInterrupt:
            if (last := _last(journal)) is not None:
                print(printable(f"Stopped while trying {last['words']}."), file=sys.stderr)
            raise
        how = (signal.strsignal(-code) or f"signal {-code}").lower() if code < 0 else f"exit code {code}"
        if not result.exists():
            return None, _last(journal), how
        data = json.loads(result.read_text(encoding="utf-8"))
    if "error" in data:
        raise GradproofError(data["error"])
    report = from_dict(data)
    if code:
        report.notes.append(f"The process crashed on its way out ({how}), so the kernel may have damaged its memory.")
    return report, None, how


def _last(journal: Path) -> dict[str, Any] | None:
    lines = journal.read_text(encoding="utf-8").split("\n")[:-1] if journal.exists() else []
    return dict(json.loads(lines[-1])) if lines else None
