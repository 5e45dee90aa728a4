"""Find silent numerical bugs in PyTorch code, and where they are.

The names load on first use, so that `gradproof --help` and pytest start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradproof._check import check
    from gradproof._compare import compare
    from gradproof._gradients import check_gradients
    from gradproof._report import Finding, GradproofError, Report
    from gradproof._traces import diff, open_trace, record

__all__ = ["Finding", "GradproofError", "Report", "check", "check_gradients", "compare", "diff", "open_trace", "record"]

_HOMES = {
    "Finding": "_report",
    "GradproofError": "_report",
    "Report": "_report",
    "check": "_check",
    "check_gradients": "_gradients",
    "compare": "_compare",
    "diff": "_traces",
    "open_trace": "_traces",
    "record": "_traces",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradproof' has no attribute {name!r}")
    return getattr(import_module(f"gradproof.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
