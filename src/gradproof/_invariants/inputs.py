"""A model's arguments, with the axes of their rows and positions, and the ways to make others from them."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._run import tree


class Axes(NamedTuple):
    """Where a tensor has its rows and its positions. A square mask has positions on two axes."""

    batch: int | None = None
    sequence: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Inputs:
    """Arguments for one call. Their tensors are known by names such as "args[0]", and are never changed in place.

    Attributes:
        main: The tensor that holds the data, such as the token ids.
        mask: The one that marks real positions with 1, and `positions` the one that numbers them, if they are given.
        whole_lists: The positions and keywords of lists that have as many items as there are rows only by chance.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    axes: Mapping[str, Axes]
    main: str
    mask: str | None = None
    positions: str | None = None
    whole_lists: frozenset[int | str] = frozenset()

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All of them, in order."""
        return named_tensors(self.args, self.kwargs)

    @property
    def data(self) -> Tensor:
        """The main tensor."""
        return self.tensors[self.main]

    @property
    def rows(self) -> int:
        """The size of the batch."""
        return self.data.shape[self.axes[self.main].batch or 0]

    @property
    def length(self) -> int:
        """The number of positions, or 0 if there is no such axis."""
        sequence = self.axes[self.main].sequence
        return self.data.shape[sequence[0]] if sequence else 0

    def real_positions(self, row: int) -> list[int]:
        """Those of a row that are no padding."""
        if self.mask is None:
            return list(range(self.length))
        return self.take_rows([row]).tensors[self.mask].flatten().nonzero().flatten().tolist()

    @property
    def is_padded(self) -> bool:
        """Whether the mask hides any position."""
        return self.mask is not None and not bool(self.tensors[self.mask].all())

    def changed(self, change: Callable[[str, Tensor], Tensor]) -> "Inputs":
        """With `change(name, tensor)` in the place of each tensor."""
        names = iter(self.tensors)
        args, kwargs = tree.replace((self.args, self.kwargs), lambda tensor: change(next(names), tensor))
        return replace(self, args=args, kwargs=kwargs)

    def with_tensor(self, name: str, value: Tensor) -> "Inputs":
        """With other values in one tensor."""
        return self.changed(lambda each, tensor: value if each == name else tensor)

    def with_argument(self, place: int | str, table: Tensor, role: str) -> "Inputs":
        """With an argument of shape (rows, length) at a position or a keyword, as the "mask" or the "positions"."""
        name = keyword_name(place) if isinstance(place, str) else f"args[{place}]"
        args = tuple(table if index == place else value for index, value in enumerate(self.args))
        kwargs = self.kwargs | {place: table} if isinstance(place, str) else self.kwargs
        roles: dict[str, Any] = {role: name}
        return replace(self, args=args, kwargs=kwargs, axes={**self.axes, name: Axes(0, (1,))}, **roles)

    def with_table(self, name: str, table: Tensor) -> "Inputs":
        """With values of shape (rows, length) in the mask or the positions, laid out as that is."""
        axes, old = self.axes[name], self.tensors[name]
        is_transposed = axes.batch is not None and axes.batch > axes.sequence[0]
        value = (table.T if is_transposed else table).to(old).contiguous()
        if old.ndim != 2 and axes.batch is None:
            return self.with_tensor(name, value[0].reshape([*old.shape[:-1], -1]))
        spread = replace(self, axes={**self.axes, name: axes if axes.batch is not None else Axes(0, (1,))})
        return spread.with_tensor(name, value if old.ndim == 2 else value.reshape(old.shape))

    def without(self, role: str) -> "Inputs":
        """Without the "mask" or the "positions". One that was passed by position becomes None."""
        name = getattr(self, role)
        args = tuple(None if f"args[{index}]" == name else value for index, value in enumerate(self.args))
        kwargs = {key: value for key, value in self.kwargs.items() if keyword_name(key) != name}
        roles: dict[str, Any] = {role: None}
        return replace(self, args=args, kwargs=kwargs, **roles)

    def take_rows(self, rows: Sequence[int]) -> "Inputs":
        """These rows, in this order. A list with a number or a text for each row, such as lengths, goes along."""
        per_row = self._lists_by_row

        def of_list(place: int | str, value: Any) -> Any:
            return [value[row] for row in rows] if place in per_row else value

        taken = self.changed(lambda name, tensor: select(tensor, self.axes[name].batch, rows))
        args = tuple(of_list(index, value) for index, value in enumerate(taken.args))
        return replace(taken, args=args, kwargs={key: of_list(key, value) for key, value in taken.kwargs.items()})

    @property
    def _lists_by_row(self) -> list[int | str]:
        arguments: list[tuple[int | str, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        lists = {place: value for place, value in arguments if isinstance(value, list) and not tree.tensors(value)}
        return [place for place, value in lists.items() if len(value) == self.rows and place not in self.whole_lists]

    @property
    def companions(self) -> list[int | str]:
        """The tensors and lists that are taken to have rows only because of their size."""
        known = self.main, self.mask, self.positions
        tensors = [name for name in self.tensors if name not in known and self.axes[name].batch is not None]
        return [*tensors, *self._lists_by_row]

    def with_whole(self, companions: Collection[int | str]) -> "Inputs":
        """With some of the `companions` the same for all rows."""
        axes = {name: each._replace(batch=None) if name in companions else each for name, each in self.axes.items()}
        return replace(self, axes=axes, whole_lists=frozenset(self._lists_by_row).intersection(companions))

    def take_positions(self, positions: Sequence[int]) -> "Inputs":
        """These positions of all rows, in this order."""

        def take(name: str, tensor: Tensor) -> Tensor:
            for axis in self.axes[name].sequence:
                tensor = select(tensor, axis, positions)
            return tensor

        return self.changed(take)

    def first_rows(self, most: int) -> "Inputs":
        """No more rows than this."""
        return self.take_rows(range(min(most, self.rows)))

    def real_row(self, row: int | None = None) -> "Inputs":
        """One row without its padding. By default the longest."""
        if row is None:
            row = max(range(self.rows), key=lambda each: len(self.real_positions(each)))
        return self.take_rows([row]).take_positions(self.real_positions(row))

    def real_rows(self, count: int) -> "Inputs":
        """So many rows without padding: the longest, and that with other data."""
        several = self.real_row().take_rows([0] * count)
        for row in range(1, count):
            several = several.with_other_data(rows=range(row, count), like=self)
        return several

    def with_other_data(
        self, rows: Sequence[int] | None = None, positions: Sequence[int] | None = None, like: "Inputs | None" = None
    ) -> "Inputs":
        """With other values in some rows and positions of the main tensor. Integers are among those of `like`."""
        axes = self.axes[self.main]
        chosen = torch.ones_like(self.data, dtype=torch.bool)
        for axis, places in ((axes.batch, rows), (next(iter(axes.sequence), None), positions)):
            if axis is not None and places is not None:
                chosen &= _marking(self.data, axis, places)
        other = _other_values(self.data, (like or self).data)
        return self.with_tensor(self.main, torch.where(chosen, other, self.data))

    def with_value(self, value: float, positions: Sequence[int]) -> "Inputs":
        """With one value at some positions of the main tensor."""
        chosen = _marking(self.data, self.axes[self.main].sequence[0], positions)
        return self.with_tensor(self.main, self.data.masked_fill(chosen, value))


def keyword_name(keyword: str) -> str:
    """The name of a tensor that is passed by keyword."""
    return f"kwargs[{keyword!r}]"


def named_tensors(args: Any, kwargs: Any) -> dict[str, Tensor]:
    """The tensors among some arguments."""
    return dict(tree.argument_tensors(args, kwargs))


def select(tensor: Tensor, axis: int | None, places: Sequence[int]) -> Tensor:
    """Some places along an axis, if there is one."""
    if axis is None:
        return tensor
    return tensor.index_select(axis, torch.tensor(list(places), dtype=torch.long, device=tensor.device))


def stacked(rows: Sequence[Inputs]) -> Inputs:
    """One batch of rows of equal length. What has no rows is taken from the first."""
    batch = rows[0].take_rows([0] * len(rows))
    all_tensors = [row.tensors for row in rows]

    def joined(name: str, tensor: Tensor) -> Tensor:
        axis = batch.axes[name].batch
        return tensor if axis is None else torch.cat([tensors[name] for tensors in all_tensors], axis)

    return batch.changed(joined)


def _marking(like: Tensor, axis: int, places: Sequence[int]) -> Tensor:
    marks = torch.zeros(like.shape[axis], dtype=torch.bool, device=like.device)
    marks[list(places)] = True
    return marks.reshape([-1 if dim == axis else 1 for dim in range(like.ndim)])


def _other_values(data: Tensor, pool: Tensor) -> Tensor:
    """Each element differs. It stays within the range of the given values, outside which a model may not be defined."""
    if data.dtype == torch.bool:
        return ~data
    if data.is_complex():
        return (data + 1) * 0.7j
    if data.is_floating_point():
        finite = pool[pool.isfinite()].float()
        low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 0.0)
        span = high - low or 1.0
        turns = torch.arange(data.numel(), device=data.device).reshape(data.shape) * math.e % 1 * 0.5 + 0.25
        return (low + (data.float() - low + span * turns) % span).to(data.dtype)
    known = pool.unique()
    if len(known) == 1:
        return torch.where(data > 0, data - 1, data + 1)
    following: Tensor = known[(torch.searchsorted(known, data.contiguous()) + 1) % len(known)]
    return following
