"""Sweeps of a kernel against its reference. Start at `run.py`, which has the stages in order.

    what to try    plan, validation, catalogue; cases, which come from generated or sampled inputs; layouts; sweep
    one case       runner, which takes the reference's results through kernel_calls, comparison and limits
    a failure      failures; shrink and condition_search, which both ask the reproducer; first_calls
    its words      findings, messages, script
    the rest       jacobian, grid, accounting, verdict

docs/method.md explains the method.
"""

from gradproof._conformance.api import OpSpec, check_op, for_command

__all__ = ["OpSpec", "check_op", "for_command"]
