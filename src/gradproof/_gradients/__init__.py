"""The gradient check. docs/method.md describes how its parts fit together."""

from gradproof._gradients.api import check_gradients, examine

__all__ = ["check_gradients", "examine"]
