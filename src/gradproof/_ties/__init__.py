"""Tied weights: which names share one tensor, and whether optimizer, checkpoint and rules agree with that.

A *tie* is one weight under several names. A *half tie* is two Parameter objects on one memory: the values stay equal,
but each gets only its own part of the gradient. `registry` finds both, and each audit has a file beside it.
"""

from gradproof._ties.api import audit, check_ties
from gradproof._ties.owners import Ties, find_ties
from gradproof._ties.rules import param_groups

__all__ = ["Ties", "audit", "check_ties", "find_ties", "param_groups"]
