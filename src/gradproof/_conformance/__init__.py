"""Sweeps of an operator against its reference. docs/method.md describes how the parts fit together."""

from gradproof._conformance.api import OpSpec, check_op, for_command

__all__ = ["OpSpec", "check_op", "for_command"]
