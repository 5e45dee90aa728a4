"""The process in which `gradproof op` sweeps. It writes down each case before the kernel gets it."""

import json
import signal
import sys
from pathlib import Path
from typing import Any

from gradproof._cli import imports, output
from gradproof._cli.op_supervisor import JournalEntry, SweepJob
from gradproof._conformance import OpSpec, for_command
from gradproof._overrides import OVERRIDES, announce
from gradproof._report import GradproofError, Report


def main(job: SweepJob, result: Path, journal: Path) -> None:
    """Do the job, and leave a report or an error in `result`."""
    with journal.open("w", encoding="utf-8") as file, output.working():

        def write_entry(case: dict[str, Any], description: str) -> None:
            print(json.dumps(JournalEntry(case, description)), file=file, flush=True)

        OVERRIDES.trying = write_entry
        try:
            data = _sweep(job).to_dict()
        except Exception as error:
            data = {"error": output.describe_error(error)}
    # The result appears whole or not at all, even if damaged memory kills this process now.
    partial = result.with_suffix(".part")
    partial.write_text(json.dumps(data), encoding="utf-8")
    partial.replace(result)


def _sweep(job: SweepJob) -> Report:
    announce(f"loading {job.kernel}")
    reference = _reference(job.reference)
    kernel = imports.attribute(job.kernel, "Name a kernel as file.py:function or package.module:function.")
    return for_command(reference, kernel, job.kernel, job.dtypes, job.devices, job.seed, job.shadow_device, job.crash)


def _reference(name: str) -> OpSpec:
    if ":" not in name:
        return OpSpec(name)
    found = imports.attribute(name, "Name a gp.OpSpec as file.py:name or package.module:name.")
    if not isinstance(found, OpSpec):
        raise GradproofError(
            f"{name} is a {type(found).__name__}. Wrap it with its inputs: spec = gp.OpSpec(reference, [args])."
        )
    return found


if __name__ == "__main__":
    job_json, result_path, journal_path = sys.argv[1:]
    try:
        main(SweepJob(**json.loads(job_json)), Path(result_path), Path(journal_path))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
