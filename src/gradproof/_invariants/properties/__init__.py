"""The nine properties. A fault in an earlier one may also break a later one, so that is the order of the findings."""

from gradproof._invariants.properties.accumulation import Accumulation
from gradproof._invariants.properties.base import Property
from gradproof._invariants.properties.batch import Batch
from gradproof._invariants.properties.cache import Cache
from gradproof._invariants.properties.causal import Causal
from gradproof._invariants.properties.checkpointing import Checkpointing
from gradproof._invariants.properties.packing import Packing
from gradproof._invariants.properties.padding import Padding
from gradproof._invariants.properties.reload import Reload
from gradproof._invariants.properties.repeat import Repeat

__all__ = ["PROPERTIES", "Property"]

PROPERTIES: tuple[type[Property], ...] = (
    Repeat,
    Batch,
    Causal,
    Padding,
    Packing,
    Cache,
    Accumulation,
    Checkpointing,
    Reload,
)
