"""A Flax module, of nnx or a bound one of linen, as a `Source`."""

from gradproof._sources.flax_modules.model import FlaxModel

__all__ = ["FlaxModel"]
