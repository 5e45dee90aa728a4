"""What one distributed trace shows without a reference: copies that differ, lost ties, and a batch fed twice."""

import itertools
from collections.abc import Iterator
from typing import Any

from gradproof._report import Finding, Kind
from gradproof._report.words import amount
from gradproof._run.distance import Meter
from gradproof._run.model import Step, Value, Weight
from gradproof._traces.store.ranks import ranks_text

_ROUNDING = 1e-5

_MOMENTS: list[tuple[str, Any, str]] = [
    ("value", "forward", "{name} differs by {size} between ranks that should hold the same values. {start}"),
    (
        "applied",
        "backward",
        "The gradient of {name} differs by {size} between its replicas when the optimizer gets it. {sync}",
    ),
    (
        "after",
        "update",
        "The replicas of {name} get one gradient, but differ by {size} after the update. Compare the "
        "ranks' optimizers.",
    ),
]


class Audit:
    """Follows the steps of a trace in order."""

    def __init__(self) -> None:
        self._twins: set[tuple[str, str]] = set()
        self._first = True

    def findings(self, step: Step) -> Iterator[Finding | None]:
        """What a step shows, in causal order."""
        meter = Meter()
        if same := fed_alike(step):
            message = (
                f"{ranks_text(same).capitalize()} are data-parallel, but get the same batch. Give each its own part "
                "of the data, with a DistributedSampler or a seed that depends on the rank."
            )
            yield Finding(
                kind=Kind.SAME_BATCH, message=message, phase="input", step=step.number, evidence={"ranks": same}
            )
        yield _settings(step) or self._replicas(step, meter)
        yield self._ties(step, meter)
        self._first = False

    def _replicas(self, step: Step, meter: Meter) -> Finding | None:
        by_hand = step.rank is not None and step.rank.guessed and step.rank.model_size > 1
        weights = [w for w in step.weights if not w.buffer and not (by_hand and w.value.copies)]  # those are shards
        for field, phase, text in _MOMENTS if not step.skipped else _MOMENTS[:1]:
            apart = {w: size for w in weights if (size := _spread(w, field, meter)) > _ROUNDING}
            unsynced = {w: size for w, size in apart.items() if field == "applied" and is_unsynced(w, meter)}
            if apart := unsynced or apart:  # one such gradient changes the norm by which each rank clips the rest
                weight = next(iter(apart))
                value: Value = getattr(weight, field)
                start = (
                    "Seed the ranks alike, or broadcast it."
                    if self._first
                    else "It changed outside the recorded updates."
                )
                sync = "It is left out of the gradient sync, or an all-reduce is missing in the model."
                if field == "applied" and not unsynced:
                    phase, sync = "update", "Each rank scales it by another factor, as when it clips by its own norm."
                ranks = _odd_ones(value)
                message = text.format(name=" = ".join(weight.names), size=amount(apart[weight]), start=start, sync=sync)
                return Finding(
                    kind=Kind.REPLICAS_DIFFER,
                    message=f"{message} It shows on {ranks_text(ranks)}.",
                    site=weight.owners[0] if len({w.owners[0] for w in apart}) == 1 else None,
                    names=tuple(w.name for w in apart),
                    phase=phase,
                    step=step.number,
                    evidence={"ranks": ranks, "error": apart[weight]},
                )
        return None

    def _ties(self, step: Step, meter: Meter) -> Finding | None:
        """Sharding can turn one tied weight into two, which start out equal."""
        weights = {name: weight for weight in step.weights for name in weight.names if not weight.buffer}
        self._twins.update(pair for weight in step.weights for pair in itertools.combinations(weight.names, 2))
        self._twins.update(_equal_pairs(step, meter) if self._first else ())
        for names in sorted(self._twins):
            a, b = (weights.get(name) for name in names)
            if a is None or b is None or a is b or a.value.shape != b.value.shape or not (a.trainable and b.trainable):
                continue
            before, after = (
                meter.gap(a.value, b.value).relative,
                meter.gap(a.after or a.value, b.after or b.value).relative,
            )
            if max(before, after) > _ROUNDING:
                message = (
                    f"{names[0]} and {names[1]} began as one tied weight, or with the same values, but are trained "
                    f"apart and now differ by {amount(max(before, after))}. Tie them again after sharding, "
                    "before the optimizer is made."
                )
                phase: Any = "forward" if before > _ROUNDING else "update"
                ranks = sorted({rank for holder in b.value.holders for rank in holder.ranks})
                return Finding(
                    kind=Kind.LOST_TIE,
                    message=message,
                    site=b.owners[0],
                    names=names,
                    phase=phase,
                    step=step.number,
                    evidence={"ranks": ranks},
                )
        return None


def _settings(step: Step) -> Finding | None:
    """Optimizers whose settings differ between the ranks, as when only one steps its scheduler."""
    usual, *others = sorted(step.settings, key=lambda entry: -len(entry[1]))
    for groups, ranks in others:
        for ours, theirs in zip(usual[0], groups, strict=True) if len(groups) == len(usual[0]) else ():
            if keys := [key for key, value in theirs.settings.items() if ours.settings.get(key, value) != value]:
                key = keys[0]
                message = (
                    f"The optimizer has {key}={theirs.settings[key]!r:.40} on {ranks_text(ranks)}, and "
                    f"{key}={ours.settings[key]!r:.40} on {ranks_text(usual[1])}."
                )
                return Finding(
                    kind=Kind.REPLICAS_DIFFER,
                    message=message,
                    phase="update",
                    step=step.number,
                    evidence={"ranks": ranks},
                )
    return None


def fed_alike(step: Step) -> list[int]:
    """The data-parallel ranks that got the same inputs as another in every training call of a step."""
    fed: dict[int, list[str]] = {}
    for batch in step.micro_batches if step.rank is not None and step.rank.data_size > 1 else ():
        for port in batch.batch.values() if batch.training else ():
            for holder in (holder for version in port.value.copies or [port.value] for holder in version.holders):
                for rank in holder.ranks if holder.value.count else ():
                    fed.setdefault(rank, []).append(holder.value.digest)
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank, digests in fed.items():
        groups.setdefault(tuple(digests), []).append(rank)
    share = step.rank.model_size if step.rank else 1
    return sorted(next((ranks for ranks in groups.values() if len(ranks) > share), []))


def is_unsynced(weight: Weight, meter: Meter) -> bool:
    """Whether the optimizers get gradients for it that differ by more than rounding and a factor."""
    return weight.applied is not None and not weight.buffer and not meter.aligned(weight.applied)


def _spread(weight: Weight, field: str, meter: Meter) -> float:
    """How far the copies differ: for an update as a share of that update, since a weight hardly moves in one."""
    value: Value | None = getattr(weight, field)
    if value is None or not value.copies:
        return 0.0
    gap = max((meter.gap(value, copy) for copy in value.copies), key=lambda gap: gap.error)
    if field == "after" and gap.relative > 4 * value.eps and (moved := meter.gap(weight.value, value).error):
        return gap.error / moved if gap.error > 0.01 * moved else 0.0
    return gap.relative if field != "after" and gap.relative > max(_ROUNDING, value.eps) else 0.0


def _odd_ones(value: Value) -> list[int]:
    """For each part, the ranks outside the largest group that agrees; on a draw, outside the first."""
    parts: dict[tuple[int, ...], list[list[int]]] = {}
    for holder in (holder for version in value.copies for holder in version.holders):
        parts.setdefault(tuple(holder.start), []).append(holder.ranks)
    return sorted(
        {rank for groups in parts.values() for ranks in groups if ranks != max(groups, key=len) for rank in ranks}
    )


def _equal_pairs(step: Step, meter: Meter) -> Iterator[tuple[str, str]]:
    """Matrices with the same values in modules of different classes. Copies of one layer are of one class."""
    shapes: dict[tuple[int, ...], list[Weight]] = {}
    for weight in step.weights:
        if len(weight.value.shape) > 1 and weight.value.norm and not weight.buffer:
            shapes.setdefault(tuple(weight.value.shape), []).append(weight)
    for alike in shapes.values():
        for a, b in itertools.combinations(alike, 2):
            types = {step.module(weight.owners[0]).type for weight in (a, b)}
            close = abs(a.value.norm - b.value.norm) <= _ROUNDING * a.value.norm
            if close and len(types) > 1 and all(types) and meter.gap(a.value, b.value).relative <= _ROUNDING:
                yield a.name, b.name
