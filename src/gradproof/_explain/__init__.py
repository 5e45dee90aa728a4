"""Integrated gradients, refined until they are complete.

The attribution of an element is its distance from a baseline, times the mean gradient of the target on the straight
path from that baseline to the input. Exact attributions are *complete*: they add up to the change of the target.

`api` puts the steps together. `runner` calls the model, `batching` finds how it takes rows, `path` evaluates points on
the path, `quadrature` chooses those points, and `reasons` says why a row is not complete.
"""

from gradproof._explain.api import explain
from gradproof._explain.result import Explanation

__all__ = ["Explanation", "explain"]
