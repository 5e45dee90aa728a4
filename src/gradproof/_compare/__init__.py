"""The comparison of two runs, which `compare` and `diff` share. docs/method.md explains the method.

    Run, Run -> matching -> Alignment -> search -> Mismatch -> diagnosis -> Discrepancy -> Finding

`exact` replays both runs in the float64 shadow, and `drift` is for runs that cannot be replayed. Either says which
site makes which tensor differ, and `diagnosis.py` then says why. `steered` is for a candidate that is a graph of
operators, or quantised, where there are no two calls to pair.
"""

from gradproof._compare.api import compare

__all__ = ["compare"]
