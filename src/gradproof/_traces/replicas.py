"""What one distributed trace shows without a reference: copies that differ, lost ties, and a batch fed twice."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gradproof._numerics.tolerances import drift as rules
from gradproof._report import Finding, Kind
from gradproof._report.coverage import Phase
from gradproof._report.words import amount
from gradproof._run.distance import Distance, distance
from gradproof._run.model import Run, Weight
from gradproof._run.rank_errors import copies_are_parallel
from gradproof._run.sites import setting_changes
from gradproof._run.values import Holder, Value
from gradproof._traces.store.ranks import ranks_text

_AT_START = "{name} differs by {size} between ranks that should hold the same values. "
_IN_GRADIENT = "The gradient of {name} differs by {size} between its replicas when the optimizer gets it. "
_IN_UPDATE = "The replicas of {name} get one gradient, but differ by {size} after the update. "


class _Apart(NamedTuple):
    """A weight, the tensor of it whose copies differ, and by how much."""

    weight: Weight
    value: Value
    error: float


class Audit:
    """Follows the steps of a trace in order."""

    def __init__(self) -> None:
        self._tied: set[tuple[str, str]] = set()
        self._first = True

    def findings(self, run: Run) -> list[Finding]:
        """What a step shows, in causal order."""
        self._tied.update(names for weight in run.weights for names in itertools.combinations(weight.names, 2))
        if self._first:  # sharding can turn one tied weight into two, which start out equal
            self._tied.update(_equal_matrices(run))
        found = [_same_batch(run), _other_settings(run) or self._replicas(run), self._lost_tie(run)]
        self._first = False
        return list(filter(None, found))

    def _replicas(self, run: Run) -> Finding | None:
        """The first moment of the step at which copies differ."""
        weights = _replicated_parameters(run)
        if apart := _differing([(weight, weight.value) for weight in weights]):
            why = (
                "Seed the ranks alike, or broadcast it." if self._first else "It changed outside the recorded updates."
            )
            return _finding(run, apart, "forward", _AT_START + why)
        if run.skipped:
            return None
        if apart := _differing([(weight, weight.applied) for weight in weights]):
            return _gradient_finding(run, apart)
        if apart := list(filter(None, map(_updated_apart, weights))):
            return _finding(run, apart, "update", _IN_UPDATE + "Compare the ranks' optimizers.")
        return None

    def _lost_tie(self, run: Run) -> Finding | None:
        trained = {name: w for w in run.weights for name in w.names if w.trainable and not w.buffer}
        ties = [(first, second) for first, second in sorted(self._tied) if first in trained and second in trained]
        lost = (_trained_apart(run, (first, second), trained[first], trained[second]) for first, second in ties)
        return next(filter(None, lost), None)


def fed_alike(run: Run) -> list[int]:
    """The data-parallel ranks that got the same inputs as another in every training call of a step."""
    if run.rank is None or run.rank.data_size == 1:
        return []
    inputs = [port.value for batch in run.micro_batches if batch.grad_enabled for port in batch.inputs.values()]
    fed: dict[int, tuple[str, ...]] = {}
    for holder in (holder for value in inputs for holder in _all_holders(value) if holder.value.count):
        fed |= {rank: (*fed.get(rank, ()), holder.value.digest) for rank in holder.ranks}
    by_digests: dict[tuple[str, ...], list[int]] = {}
    for rank, digests in fed.items():
        by_digests.setdefault(digests, []).append(rank)
    # The ranks that hold the shards of one replica are meant to share a batch.
    return sorted(next((ranks for ranks in by_digests.values() if len(ranks) > run.rank.model_size), []))


def is_unsynced(weight: Weight) -> bool:
    """Whether the optimizers get gradients for it that differ by more than rounding and a factor."""
    return weight.applied is not None and not weight.buffer and not copies_are_parallel(weight.applied)


def _all_holders(value: Value) -> list[Holder]:
    return [holder for version in value.copies or [value] for holder in version.holders]


def _same_batch(run: Run) -> Finding | None:
    ranks = fed_alike(run)
    if not ranks:
        return None
    message = (
        f"{ranks_text(ranks).capitalize()} are data-parallel, but get the same batch. Give each its own part of the "
        "data, with a DistributedSampler or a seed that depends on the rank."
    )
    return Finding(kind=Kind.SAME_BATCH, message=message, phase="input", step=run.step, evidence={"ranks": ranks})


def _other_settings(run: Run) -> Finding | None:
    """Optimizers whose settings differ between the ranks, as when only one steps its scheduler."""
    (usual_groups, usual_ranks), *others = sorted(run.groups_by_rank, key=lambda entry: -len(entry[1]))
    for groups, ranks in others:
        if len(groups) != len(usual_groups):
            continue
        pairs = zip(usual_groups, groups, strict=True)
        if changes := [change for usual, odd in pairs for change in setting_changes(usual.settings, odd.settings)]:
            key, usual_value, odd_value = changes[0]
            message = (
                f"The optimizer has {key}={odd_value!r:.40} on {ranks_text(ranks)}, and {key}={usual_value!r:.40} on "
                f"{ranks_text(usual_ranks)}."
            )
            evidence = {"ranks": ranks}
            return Finding(kind=Kind.REPLICAS_DIFFER, message=message, phase="update", step=run.step, evidence=evidence)
    return None


def _replicated_parameters(run: Run) -> list[Weight]:
    """Where a model was split by hand, tensors that differ from the start are its shards."""
    by_hand = run.rank is not None and run.rank.guessed and run.rank.model_size > 1
    return [weight for weight in run.weights if not weight.buffer and not (by_hand and weight.value.copies)]


def _spread(value: Value) -> Distance:
    """To the copy that is furthest away."""
    return max((distance(value, copy) for copy in value.copies), key=lambda each: each.error, default=Distance())


def _differing(tensors: list[tuple[Weight, Value | None]]) -> list[_Apart]:
    found = [_Apart(weight, value, _spread(value).relative) for weight, value in tensors if value is not None]
    return [each for each in found if each.error > max(rules.SAME_REPLICAS, each.value.eps)]


def _updated_apart(weight: Weight) -> _Apart | None:
    """Measured against the update, since a weight hardly moves in one."""
    if weight.after is None or not weight.after.copies:
        return None
    spread, update = _spread(weight.after), distance(weight.value, weight.after).error
    if not rules.replicas_updated_apart(spread.error, weight.after.eps, spread.size, update):
        return None
    return _Apart(weight, weight.after, spread.error / update)


def _gradient_finding(run: Run, apart: list[_Apart]) -> Finding:
    """One gradient that is not synchronised changes the norm by which each rank clips the rest, so it comes first."""
    if unsynced := [each for each in apart if is_unsynced(each.weight)]:
        why = "It is left out of the gradient sync, or an all-reduce is missing in the model."
        return _finding(run, unsynced, "backward", _IN_GRADIENT + why)
    why = "Each rank scales it by another factor, as when it clips by its own norm."
    return _finding(run, apart, "update", _IN_GRADIENT + why)


def _finding(run: Run, apart: list[_Apart], phase: Phase, template: str) -> Finding:
    weight, value, error = apart[0]
    ranks, owners = _odd_ranks(value), {each.weight.owners[0] for each in apart}
    message = template.format(name=" = ".join(weight.names), size=amount(error))
    return Finding(
        kind=Kind.REPLICAS_DIFFER,
        message=f"{message} It shows on {ranks_text(ranks)}.",
        site=weight.owners[0] if len(owners) == 1 else None,
        names=tuple(each.weight.name for each in apart),
        phase=phase,
        step=run.step,
        evidence={"ranks": ranks, "error": error},
    )


def _odd_ranks(value: Value) -> list[int]:
    """For each part of a tensor, the ranks outside the largest group that agrees; on a draw, outside the first."""
    groups_by_part: dict[tuple[int, ...], list[list[int]]] = {}
    for holder in _all_holders(value):
        groups_by_part.setdefault(tuple(holder.start), []).append(holder.ranks)
    odd = [ranks for groups in groups_by_part.values() for ranks in groups if ranks != max(groups, key=len)]
    return sorted({rank for ranks in odd for rank in ranks})


def _trained_apart(run: Run, names: tuple[str, str], first: Weight, second: Weight) -> Finding | None:
    if first is second or first.value.shape != second.value.shape:
        return None
    before, after = distance(first.value, second.value).relative, distance(first.final, second.final).relative
    if max(before, after) <= rules.SAME_REPLICAS:
        return None
    message = (
        f"{names[0]} and {names[1]} began as one tied weight, or with the same values, but are trained apart and now "
        f"differ by {amount(max(before, after))}. Tie them again after sharding, before the optimizer is made."
    )
    return Finding(
        kind=Kind.LOST_TIE,
        message=message,
        site=second.owners[0],
        names=names,
        phase="forward" if before > rules.SAME_REPLICAS else "update",
        step=run.step,
        evidence={"ranks": sorted({rank for holder in second.value.holders for rank in holder.ranks})},
    )


def _equal_matrices(run: Run) -> Iterator[tuple[str, str]]:
    """Those with the same values in modules of different classes. Copies of one layer are of one class."""
    by_shape: dict[tuple[int, ...], list[Weight]] = {}
    for weight in run.weights:
        if len(weight.value.shape) > 1 and weight.value.norm and not weight.buffer:
            by_shape.setdefault(tuple(weight.value.shape), []).append(weight)
    for first, second in (pair for alike in by_shape.values() for pair in itertools.combinations(alike, 2)):
        types = {run.module(weight.owners[0]).type for weight in (first, second)}
        if len(types) > 1 and all(types) and _are_equal(first.value, second.value):
            yield first.name, second.name


def _are_equal(a: Value, b: Value) -> bool:
    """The norms are known without reading the data, and rule out nearly all."""
    return abs(a.norm - b.norm) <= rules.SAME_REPLICAS * a.norm and distance(a, b).relative <= rules.SAME_REPLICAS
