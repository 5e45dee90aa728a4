"""The comparison of two models. docs/method.md describes how its parts fit together."""

from gradproof._compare.api import compare

__all__ = ["compare"]
