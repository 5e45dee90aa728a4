"""Tied weights: which names share one tensor, and whether optimizer, checkpoint and rules agree with that."""

from gradproof._ties.api import audit, check_ties
from gradproof._ties.owners import Ties, find_ties
from gradproof._ties.rules import param_groups

__all__ = ["Ties", "audit", "check_ties", "find_ties", "param_groups"]
