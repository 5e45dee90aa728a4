"""Operators that are held to their references by gradproof's own sweep."""

from gradproof.ops._bag import embedding_bag
from gradproof.ops._module import EmbeddingBag

__all__ = ["EmbeddingBag", "embedding_bag"]
