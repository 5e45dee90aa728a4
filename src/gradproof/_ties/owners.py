"""`find_ties` and `Ties`: which name owns each weight."""

from collections.abc import Iterable

from torch import nn

from gradproof._report import GradproofError, closest
from gradproof._run import arguments
from gradproof._ties import retie
from gradproof._ties.registry import WeightRegistry, names_of, sharing


def find_ties(model: nn.Module) -> "Ties":
    """Find the parameters and buffers that share a tensor or its memory. No values are read.

    Keep the result before a step that may untie them, such as `to_empty` or `load_state_dict(assign=True)`.

    Example:
        >>> import gradproof as gp
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
        >>> model[1].weight = model[0].weight
        >>> gp.find_ties(model)
        <Ties: 0.weight = 1.weight (tensor)>
    """
    return Ties(WeightRegistry(arguments.module(model, "find_ties")))


class Ties:
    """Which names of a model are one weight. It holds no tensor, so it keeps no model alive.

    Attributes:
        groups: The lists of names that are tied, each with its owner first.

    Example:
        >>> import gradproof as gp
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
        >>> model[1].weight = model[0].weight
        >>> ties = gp.find_ties(model)
        >>> ties.owner("1.weight")
        '0.weight'
        >>> _ = model.load_state_dict(model.state_dict(), assign=True)
        >>> model[1].weight is model[0].weight
        False
        >>> ties.restore(model)
        >>> model[1].weight is model[0].weight
        True
    """

    def __init__(self, registry: WeightRegistry) -> None:
        tied = registry.tied_groups
        self.groups = [list(names_of(group)) for group in tied]
        self._sharings = [sharing(group) for group in tied]
        self._layouts = [retie.layouts_of(group) for group in tied]
        self._owners: dict[str, str] = {}
        for group in registry.groups:
            for slot in group:
                self._owners[slot.wrapped_name] = self._owners[slot.name] = group[0].name

    def __repr__(self) -> str:
        shown = (f"{' = '.join(group)} ({how})" for group, how in zip(self.groups, self._sharings, strict=True))
        return f"<Ties: {'; '.join(shown) or 'none'}>"

    def owner(self, name: str) -> str:
        """The first name of the weight that `name` stands for. A weight that is not tied owns itself."""
        if name not in self._owners:
            raise GradproofError(f"The model has no parameter or buffer {name!r:.100}." + closest(name, self._owners))
        return self._owners[name]

    def restore(self, model: nn.Module, keep: str | Iterable[str] | None = None) -> None:
        """Tie these groups again in `model`. Build the optimizer afterwards, since parameters are replaced.

        Args:
            model: The model, or a copy of it.
            keep: For each group whose values have drifted apart, the name whose values stay.

        Raises:
            GradproofError: Values differ and `keep` does not choose. The model is then unchanged.
        """
        registry = WeightRegistry(arguments.module(model, "restore"))
        kept = () if keep is None else arguments.globs("keep", keep)
        for name in kept:
            if not any(name in group for group in self.groups):
                raise GradproofError(f"keep= names {name!r:.100}, which is in none of these ties: {self!r:.300}")
        retie.tie_again(registry, self._layouts, kept)
