"""Find silent numerical bugs in PyTorch code, and where they are.

The names load on first use, so that `gradproof --help` and pytest start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradproof import ops
    from gradproof._check import check
    from gradproof._compare import compare
    from gradproof._conformance import OpSpec, check_op
    from gradproof._explain import Explanation, explain
    from gradproof._gradients import check_gradients
    from gradproof._invariants import check_invariants
    from gradproof._report import Finding, GradproofError, Report
    from gradproof._sources.frameworks import from_jax, from_numpy, from_tensorflow
    from gradproof._ties import Ties, check_ties, find_ties, param_groups
    from gradproof._traces import diff, open_trace, record
    from gradproof._watch import watch

__all__ = [
    "Explanation",
    "Finding",
    "GradproofError",
    "OpSpec",
    "Report",
    "Ties",
    "check",
    "check_gradients",
    "check_invariants",
    "check_op",
    "check_ties",
    "compare",
    "diff",
    "explain",
    "find_ties",
    "from_jax",
    "from_numpy",
    "from_tensorflow",
    "open_trace",
    "ops",
    "param_groups",
    "record",
    "watch",
]

_HOMES = {
    "Explanation": "_explain",
    "Finding": "_report",
    "GradproofError": "_report",
    "OpSpec": "_conformance",
    "Report": "_report",
    "Ties": "_ties",
    "check": "_check",
    "check_gradients": "_gradients",
    "check_invariants": "_invariants",
    "check_op": "_conformance",
    "check_ties": "_ties",
    "compare": "_compare",
    "diff": "_traces",
    "explain": "_explain",
    "find_ties": "_ties",
    "from_jax": "_sources.frameworks",
    "from_numpy": "_sources.frameworks",
    "from_tensorflow": "_sources.frameworks",
    "open_trace": "_traces",
    "param_groups": "_ties",
    "record": "_traces",
    "watch": "_watch",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("gradproof.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'gradproof' has no attribute {name!r}")
    return getattr(import_module(f"gradproof.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
