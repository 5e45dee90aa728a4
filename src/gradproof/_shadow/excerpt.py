"""Some entries of a tape, to be replayed without the others."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradproof._shadow import schedule
from gradproof._shadow.tape import Entry, Load, Place, Ref


@dataclass
class Excerpt:
    """The entries in order, with a load wherever they need what the others would have computed.

    Attributes:
        forward_end: So many of them are of the forward.
        sources: For each of those loads, what gives its values when the replay gets there.
    """

    entries: list[Entry] = field(default_factory=list)
    forward_end: int = 0
    sources: dict[Load, Callable[[], Tensor]] = field(default_factory=dict)

    def add_input(self, ref: Ref, source: Callable[[], Tensor]) -> None:
        """Have the next entry find some values in a tensor."""
        load = Load(ref, torch.empty(0), Place(("",), None), None)
        self.entries.append(load)
        self.sources[load] = source

    def steps(self, *, backward: bool) -> list[schedule.Step]:
        """For a replay of its forward, or of all of it."""
        return schedule.of_entries(self.entries if backward else self.entries[: self.forward_end])
