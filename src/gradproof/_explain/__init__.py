"""Integrated gradients, refined until they are complete."""

from gradproof._explain.api import explain
from gradproof._explain.result import Explanation

__all__ = ["Explanation", "explain"]
