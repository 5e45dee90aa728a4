"""The gradient check. `stages.py` lists its steps, and docs/method.md describes the method."""

from gradproof._gradients.api import check_gradients, examine

__all__ = ["check_gradients", "examine"]
