"""The list of commands in `gradproof --help`, grouped by the job that the user has come with."""

from typing import Any

from typer.core import TyperGroup

JOBS = {
    "Start here": {
        "demo": "See the checks find planted bugs in small models.",
    },
    "Check one model or kernel": {
        "check": "Are its outputs finite and its gradients right?",
        "invariants": "Do batching, padding or a cache change its answer?",
        "ties": "Are its tied weights still tied?",
        "op": "Does a kernel match its reference on all kinds of input?",
    },
    "Compare two models": {
        "compare": "At which module does a port, a cast or an export differ?",
    },
    "Debug a training run": {
        "watch": "Run a script, and say what is silently wrong with its loop.",
        "record": "Run a script, and save its steps as a trace.",
        "diff": "At which step and module do two traces begin to differ?",
        "show": "What does a trace hold, and where does NaN first appear?",
    },
    "Explain a prediction": {
        "explain": "Which tokens or inputs does it come from?",
    },
}
"""Each line fits a terminal of 80 columns. A command's own `--help` says more."""


class CommandsByJob(TyperGroup):
    """Typer groups commands only in its rich help, which is slower to import and reads brackets as markup."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job, summaries in JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries.items()])
