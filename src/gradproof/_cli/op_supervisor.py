"""Runs the sweep of `gradproof op` in a second process, so that this one can say which input crashed it.

Before each case, the worker adds a line to a *journal*. If it dies, the last line is the case that killed it.
"""

import json
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from gradproof._report import Finding, GradproofError, Kind, Report, ReportBuilder
from gradproof._report.report import from_dict
from gradproof._views.terminal import printable

_STDERR = 2
_TERMINATED = 128 + signal.SIGTERM
"""The exit code that a shell reports for that signal."""


@dataclass(frozen=True)
class SweepJob:
    """What the worker is to do. It gets this as JSON.

    Attributes:
        reference: An operator of the catalogue, or an `OpSpec` as `file.py:name`.
        kernel: As `file.py:function`.
        crash: The case that killed an earlier worker, and how that ended. The worker then only reports on it.
    """

    reference: str
    kernel: str
    dtypes: list[str] | None
    devices: list[str] | None
    seed: int
    shadow_device: str | None
    crash: tuple[dict[str, Any], str] | None = None


class JournalEntry(NamedTuple):
    """A case as plain data, and in words."""

    case: dict[str, Any]
    description: str


class _WorkerExit(NamedTuple):
    """What a worker left behind. `ending` is such as "segmentation fault" or "exit code 3"."""

    report: Report | None
    last_entry: JournalEntry | None
    ending: str


def run_supervised(job: SweepJob) -> Report:
    """The report of the sweep, or one about the case that crashed it."""
    # As an exception, the signal makes `subprocess.run` end the worker too.
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(_TERMINATED))
    try:
        worker = _run_worker(job)
        return _report_crash(job, worker) if worker.report is None else worker.report
    finally:
        signal.signal(signal.SIGTERM, previous)


def _report_crash(job: SweepJob, crashed: _WorkerExit) -> Report:
    """A second worker writes the full finding with its script. If that dies too, the journal's words must do."""
    entry = crashed.last_entry
    if entry is None:
        raise GradproofError(
            f"The process ended ({crashed.ending}) while it loaded {job.kernel}, before the first call."
        )
    report = _run_worker(replace(job, crash=(entry.case, crashed.ending))).report
    if report is not None:
        return report
    message = f"The process crashes ({crashed.ending})."
    finding = Finding(kind=Kind.CRASH, message=message, evidence={"input": entry.description})
    return ReportBuilder([finding]).finish(title="", claim="")


def _run_worker(job: SweepJob) -> _WorkerExit:
    with tempfile.TemporaryDirectory(prefix="gradproof-") as folder:
        result = Path(folder, "result.json")
        journal = Path(folder, "journal")
        exit_code = _start_and_wait(job, result, journal)
        ending = _describe_exit(exit_code)
        if not result.exists():
            return _WorkerExit(None, _last_entry(journal), ending)
        data = json.loads(result.read_text(encoding="utf-8"))
    if "error" in data:
        raise GradproofError(data["error"])
    report = from_dict(data)
    if exit_code:
        report.notes.append(
            f"The process crashed on its way out ({ending}), so the kernel may have damaged its memory."
        )
    return _WorkerExit(report, None, ending)


def _start_and_wait(job: SweepJob, result: Path, journal: Path) -> int:
    # -P keeps a file in the current folder from shadowing a module that the worker imports.
    worker = [sys.executable, "-P", "-m", "gradproof._cli.op_worker"]
    command = [*worker, json.dumps(asdict(job)), str(result), str(journal)]
    try:
        # What C code prints stays clear of the report.
        return subprocess.run(command, stdout=_STDERR, check=False).returncode
    except KeyboardInterrupt:
        if entry := _last_entry(journal):
            print(printable(f"Stopped while trying {entry.description}."), file=sys.stderr)
        raise


def _describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exit code {exit_code}"
    return (signal.strsignal(-exit_code) or f"signal {-exit_code}").lower()


def _last_entry(journal: Path) -> JournalEntry | None:
    if not journal.exists():
        return None
    *whole_lines, _unfinished = journal.read_text(encoding="utf-8").split("\n")
    return JournalEntry(*json.loads(whole_lines[-1])) if whole_lines else None
