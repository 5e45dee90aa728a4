"""A torch module or function as a `Source`. Its graph has a node for each tensor at the boundary of a call."""

from gradproof._sources.eager.model import EagerModel
from gradproof._sources.eager.quantised import is_quantised

__all__ = ["EagerModel", "is_quantised"]
