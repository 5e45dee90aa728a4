"""Where a rank's tensors lie in those of the whole run, found without asking any other rank."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._run.model import Rank, Run
from gradproof._run.shards import Split
from gradproof._run.values import ShardPlace, Value
from gradproof._traces.store.folder import Seat

_MOST_CUTS = 4


def seat() -> Seat:
    """This process. Before a script has made its process group, torchrun's variables tell."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Seat(torch.distributed.get_rank(), torch.distributed.get_world_size())
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return Seat(int(rank), int(size)) if rank.isdecimal() and size.isdecimal() and int(rank) < int(size) else Seat()


class Placer:
    """Places the tensors of one step, and sets its `rank`.

    A DTensor knows its place. A plain tensor is guessed from its shape to be a part of the batch, or of a layer that
    is split. Where that is in doubt it gets several cuts, and the reader, who sees all ranks, chooses.
    """

    def __init__(self, seat: Seat, step: Run) -> None:
        self._seat, self._step = seat, step
        self._known = _torch.WeakIdKeyDictionary()
        self._guessed = _torch.WeakIdKeyDictionary()
        self._open: dict[tuple[int, ...], int] = {}
        self._rows = self._columns = 0
        self._length_first = False
        self._shard_sizes: set[tuple[int, int]] = set()

    def locate(self, roots: Sequence[nn.Module]) -> None:
        """Find this rank on the grid, from the model's wrappers and meshes."""
        if self._seat.size == 1 or self._step.rank is not None:
            return
        self._step.rank = _place_on_grid(self._seat, roots)
        self._length_first = any(getattr(m, "batch_first", True) is False for root in roots for m in root.modules())
        if (shards := self._step.rank.model_size) > 1:
            sharded = [p for root in roots for p in root.parameters() if _torch.sharding(p)]
            # The last dim of an activation may be a shard of any dim of a sharded weight.
            self._shard_sizes.update((-1, size // shards) for p in sharded for size in p.shape if not size % shards)

    def begin(self, batch: dict[str, Tensor]) -> None:
        """A micro-batch begins."""
        shape = next((tensor.shape for tensor in batch.values() if tensor.ndim), ())
        self._rows = shape[0] if shape else 0
        self._columns = shape[1] if len(shape) > 1 and self._length_first else 0

    def came_from(self, tensor: Tensor, source: Tensor) -> None:
        """A plain tensor has been taken out of a DTensor. Terms of a sum then have nobody to add them up."""
        sharding = _torch.sharding(source)
        if sharding is None or isinstance(source, nn.Parameter):
            return
        self._known[tensor] = (
            None if tensor.shape == source.shape else ShardPlace(list(sharding.shape), list(sharding.start))
        )
        dims = [dim for dim, size in enumerate(tensor.shape) if size != source.shape[dim]]
        self._shard_sizes.update((dim - tensor.ndim, tensor.shape[dim]) for dim in dims)
        if dims:
            self._open[tuple(tensor.shape)] = dims[-1] + 1
        else:  # the split layer has ended, as it does at a row-parallel one
            self._open.clear()

    def weight(self, tensor: Tensor) -> Split | None:
        """For a parameter, a buffer or a parameter's gradient."""
        sharding = _torch.sharding(tensor)
        return None if sharding is None or self._step.rank is None else Split(_place(sharding), [], self._step.rank)

    def activation(self, tensor: Tensor) -> Split | None:
        """For a tensor at the boundary of a call."""
        rank, sharding = self._step.rank, _torch.sharding(tensor)
        if rank is None:
            return None
        place = _place(sharding) if sharding else self._known.get(tensor)
        everywhere = sharding is not None and len(sharding.ranks) == self._seat.size
        by_model = [0] if sharding or tensor in self._known or rank.model_size == 1 else self._model_cuts(tensor)
        by_data = [0] if everywhere or rank.data_size == 1 else self._data_cuts(place.shape if place else tensor.shape)
        cuts = [[a, b] for a in by_model for b in by_data][:_MOST_CUTS]
        return Split(place, [] if cuts == [[0, 0]] else cuts, rank)

    def gradient(self, sharding: _torch.Sharding | None, of: Value) -> Split | None:
        """A gradient is split as its tensor is, unless it is a DTensor and knows better."""
        rank = self._step.rank
        return None if rank is None else Split(_place(sharding) if sharding else of.place, of.cuts, rank)

    def _model_cuts(self, tensor: Tensor) -> list[int]:
        """Between a layer's split and its end, a tensor shaped like one of the shards is taken for one."""
        if tensor not in self._guessed:
            shape = tuple(tensor.shape)
            likely = [dim + 1 for dim in range(len(shape)) if (dim - len(shape), shape[dim]) in self._shard_sizes]
            sure = self._open.get(shape)
            if sure:
                self._guessed[tensor] = [sure]
            else:
                self._guessed[tensor] = [*reversed(likely), 0] if self._open else [0]
        return list(self._guessed[tensor])

    def _data_cuts(self, shape: Sequence[int]) -> list[int]:
        if not shape or not self._rows:
            return [0]
        if len(shape) > 1 and shape[1] == self._columns:  # the model's inputs too may be [length, batch]
            return [1, 2]
        if shape[0] == self._rows > 1:
            return [1]
        cuts = []
        if len(shape) > 2 and shape[1] == self._rows > 1:  # as in [length, batch, width]
            cuts.append(2)
        if shape[0] % self._rows == 0:  # as in [batch * length, width]
            cuts.append(1)
        return [*cuts, 0]


def _place_on_grid(seat: Seat, roots: Sequence[nn.Module]) -> Rank:
    """One axis is a known group of ranks: the data-parallel wrapper's, or else the largest mesh of a DTensor."""
    data_parallel = next(filter(None, map(_torch.data_parallel_ranks, roots)), None)
    meshes = [found.ranks for root in roots for p in root.parameters() if (found := _torch.sharding(p))]
    group = sorted(data_parallel or max(meshes, key=len, default=range(seat.size)))
    stride = group[1] - group[0] if len(group) > 1 else 1
    within = group.index(seat.rank), len(group)
    # The other axis counts such groups, whose ranks lie either side by side or interleaved.
    across = seat.rank // (stride * len(group)) * stride + seat.rank % stride, seat.size // len(group)
    data, model = (across, within) if meshes and not data_parallel else (within, across)
    job = os.environ.get("TORCHELASTIC_RUN_ID", "")[:64]
    return Rank(*data, *model, job, guessed=not (data_parallel or meshes))


def _place(sharding: _torch.Sharding) -> ShardPlace:
    return ShardPlace(list(sharding.shape), list(sharding.start), sharding.term, sharding.divisor)
