"""The process in which `gradproof op` sweeps. It writes down each case before the kernel gets it."""

import json
import sys
from pathlib import Path
from typing import Any

from gradproof._cli import imports, output
from gradproof._conformance import OpSpec, for_command
from gradproof._overrides import OVERRIDES, announce
from gradproof._report import GradproofError


def main(job: dict[str, Any], result: Path, journal: Path) -> None:
    """Do the job, and leave a report or an error in `result`."""
    with journal.open("w", encoding="utf-8") as file, output.working():
        OVERRIDES.trying = lambda case, words: print(json.dumps({"case": case, "words": words}), file=file, flush=True)
        try:
            announce(f"loading {job['kernel']}")
            reference = _reference(job["name"])
            kernel = imports.attribute(job["kernel"], "Name a kernel as file.py:function or package.module:function.")
            data = for_command(
                reference,
                kernel,
                job["kernel"],
                job["dtypes"],
                job["devices"],
                job["seed"],
                job["shadow_device"],
                job["crash"],
            ).to_dict()
        except Exception as error:
            data = {"error": output.words_for(error)}
    partial = result.with_suffix(".part")
    partial.write_text(json.dumps(data), encoding="utf-8")
    partial.replace(result)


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
    try:
        main(json.loads(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]))
    except KeyboardInterrupt:
        sys.exit(130)
