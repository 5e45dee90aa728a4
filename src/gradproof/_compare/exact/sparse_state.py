"""Sparse buffers and arguments, such as a graph's edges. They have no ports, so their real values are compared."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare.alignment import CallPair
from gradproof._compare.changed_weights import OtherWeights
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.exact import writes
from gradproof._compare.exact.faults import OtherFormula
from gradproof._compare.exact.forward import ForwardResult
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.exact.writes import Judged, Write
from gradproof._compare.roles import CANDIDATE, Both
from gradproof._numerics import measures
from gradproof._numerics.tolerances.comparison import error_limit
from gradproof._run.distance import Distance

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class SparseState(NamedTuple):
    """Copies of a model's sparse tensors before and after a forward, by name."""

    before: dict[str, Tensor]
    after: dict[str, Tensor]


def copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The sparse ones, all in one layout."""
    sparse = {name: tensor for name, tensor in tensors.items() if tensor.layout in _LAYOUTS}
    return {name: tensor.detach().cpu().to_sparse_coo().clone().coalesce() for name, tensor in sparse.items()}


def with_other_values(shadows: Shadows, states: Both[SparseState], found: Discrepancy) -> Discrepancy:
    """A site's code is not at fault if it reads a sparse tensor that differs."""
    if found.pair is None or not isinstance(found.cause, OtherFormula):
        return found
    read = [ref.buffer.initial for op in shadows.own_ops(found.pair, CANDIDATE) for ref in op.reads if ref.buffer.whole]
    read_values = copies({str(place): each for place, each in enumerate(read) if each is not None}).values()
    for names in _paired(states):
        ours, theirs = states.reference.before[names.reference], states.candidate.before[names.candidate]
        error = _error(theirs, ours)
        if error > _rounding(ours, theirs) and any(not _error(each, theirs) for each in read_values):
            cause, evidence = OtherWeights(names.candidate, Distance(error, 1.0)), {"tensor": names.candidate}
            return replace(found, cause=cause, names=(names.candidate,), hints=(), evidence=evidence | {"error": error})
    return found


def judge_writes(shadows: Shadows, states: Both[SparseState], forward: ForwardResult) -> Iterator[Judged]:
    """Those that either forward changes, to the precision of the real runs."""
    eps = measures.eps(shadows.precision)
    for names in _paired(states):
        ends = [(state.before[name], state.after.get(name)) for state, name in zip(states, names, strict=True)]
        if any(_error(after, before) for before, after in ends):
            (_, ours), (_, theirs) = ends
            write = Write(writes.item_of(shadows, names.candidate), Both(None, None), None)
            # Nothing corrects a real run, so an earlier fault may have reached it.
            site = forward.faults[0].pair if forward.faults else _owner(shadows, names.candidate)
            yield Judged(write, site, _error(theirs, ours), error_limit(eps, eps, 1, gradient=False))


def _paired(states: Both[SparseState]) -> Iterator[Both[str]]:
    """By name, and the rest in order if their shapes fit."""
    ours, theirs = states.map(lambda state: state.before)
    yield from (Both(name, name) for name in theirs if name in ours)
    rest = [name for name in ours if name not in theirs], [name for name in theirs if name not in ours]
    yield from (Both(a, b) for a, b in zip(*rest, strict=False) if ours[a].shape == theirs[b].shape)


def _owner(shadows: Shadows, name: str) -> CallPair:
    around = [pair for pair in shadows.root.descendants() if name.startswith(f"{pair.candidate.path}.")]
    return max(around, key=lambda pair: len(pair.candidate.path), default=shadows.root)


def _rounding(*tensors: Tensor) -> float:
    return max((measures.eps(each.dtype) for each in tensors if measures.is_float(each.dtype)), default=0.0)


def _error(got: Tensor | None, expected: Tensor | None) -> float:
    """The relative error, found without the dense form, which may not fit into memory."""
    if got is None or expected is None or (got.shape, got.sparse_dim()) != (expected.shape, expected.sparse_dim()):
        return 0.0 if got is expected else math.inf
    dtype = torch.promote_types(torch.promote_types(got.dtype, expected.dtype), torch.float64)
    distance = measures.norm((got.to(dtype) - expected.to(dtype)).coalesce().values())
    return distance and distance / (measures.norm(expected.values().to(dtype)) or distance)
