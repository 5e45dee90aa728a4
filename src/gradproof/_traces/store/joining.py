"""One step of a distributed run, as the step of a single process that it stands for."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gradproof._numerics import measures
from gradproof._run import distance
from gradproof._run.model import NO_DATA, Call, Described, MicroBatch, Port, Rank, Step, Value, Weight
from gradproof._traces.store import assembly
from gradproof._traces.store.assembly import Held, Reading

UNJOINED = "Some tensors could not be joined, so faults there show only in the code around them."

_UNRELATED = 0.1


class Part(NamedTuple):
    """One rank's record of a step."""

    number: int
    rank: Rank
    step: Step


class Joiner:
    """Joins the ranks' tensors.

    Args:
        other: The step that it will be compared with. That settles which dim a plain tensor is split along, and of
            copies that differ the one furthest from it is taken.
        averaged: Each data-parallel rank's loss is a mean over its own rows, so its activations' gradients are too
            large by the number of those ranks.
    """

    def __init__(self, parts: Sequence[Part], other: Step | None = None, averaged: bool = True) -> None:
        self._by_hand = _is_split_by_hand(parts)
        if self._by_hand:
            parts = [p._replace(rank=Rank(model=p.rank.data, model_size=p.rank.data_size, guessed=True)) for p in parts]
        self._parts, self._other = parts, other or Step(0)
        self._groups = len({part.rank.data for part in parts})
        self._factor = self._groups if averaged else 1
        self._meter = distance.Meter()
        self._made: dict[object, Value | None] = {}
        self._notes = [note for part in parts for note in part.step.notes]

    def step(self) -> Step:
        """The joined step."""
        steps = [part.step for part in self._parts]
        theirs = {name: weight for weight in self._other.weights for name in weight.names}
        tables = [{weight.name: weight for weight in step.weights} for step in steps]
        shared = [name for name in tables[0] if all(name in table for table in tables)]
        if len(shared) < len({name for table in tables for name in table}):
            self._notes.append("Weights that not every rank holds were left out.")
        if self._by_hand:
            self._notes.append(
                "The ranks have one batch and other weights, so they were taken for a model split by hand. "
                "Its shards can be joined only from a full trace."
            )
        weights = [self._weight([table[name] for table in tables], theirs.get(name)) for name in shared]
        batches = list(self._micro_batches())

        by_groups: dict[str, tuple[list[Described], list[int]]] = {}
        for part in self._parts:
            by_groups.setdefault(repr(part.step.groups), (part.step.groups, []))[1].append(part.number)
        # Of optimizers that differ in their settings alone, one that also differs from the other run's is judged.
        alike = [groups for groups, _ in by_groups.values() if len(groups) == len(steps[0].groups)]
        groups = max(alike, key=lambda each: bool(self._other.groups) and each != self._other.groups)

        def verify() -> None:
            for step in steps:
                step.verify()

        return replace(
            steps[0],
            micro_batches=batches,
            weights=[weight for weight in weights if weight is not None],
            groups=groups,
            settings=list(by_groups.values()),
            rank=self._parts[0].rank,
            seen=[part.number for part in self._parts],
            notes=list(dict.fromkeys(self._notes)),
            blind_spots=[reason for step in steps for reason in step.blind_spots],
            verify=verify,
        )

    def _micro_batches(self) -> Iterator[MicroBatch]:
        found = {}
        for training in (True, False):
            rows = [
                [m for m in part.step.micro_batches if m.training == training and not m.failed] for part in self._parts
            ]
            theirs = [m for m in self._other.micro_batches if m.training == training and not m.failed]
            if len({len(row) for row in rows}) > 1:
                self._notes.append("The ranks call the model a different number of times, so some calls were left out.")
                if not training:
                    continue
            for index, batches in enumerate(zip(*rows, strict=False)):
                other = theirs[index] if len(theirs) == len(rows[0]) else MicroBatch()
                batch = self._ports([m.batch for m in batches], other.batch, is_batch=True)
                calls = self._calls([m.calls for m in batches], {call.site: call for call in other.walk()})
                found[batches[0]] = replace(batches[0], batch=batch, calls=calls)
        return (found[batch] for batch in self._parts[0].step.micro_batches if batch in found)

    def _calls(self, rows: list[list[Call]], theirs: dict[str, Call]) -> list[Call]:
        named, found = [{call.site: call for call in row} for row in rows], []
        if any(each.keys() != named[0].keys() for each in named):
            self._notes.append("Call sites that not every rank reached were left out.")
        for site in [site for site in named[0] if all(site in each for each in named)]:
            calls, other = [each[site] for each in named], theirs.get(site) or Call(site)
            joined = replace(
                calls[0],
                inputs=self._ports([call.inputs for call in calls], other.inputs),
                outputs=self._ports([call.outputs for call in calls], other.outputs),
                children=self._calls([call.children for call in calls], theirs),
            )
            for flag in ("kinks", "jumps", "custom", "overwrites"):
                setattr(joined, flag, any(getattr(call, flag) for call in calls))
            found.append(joined)
        return found

    def _ports(self, rows: list[dict[str, Port]], theirs: dict[str, Port], is_batch: bool = False) -> dict[str, Port]:
        names = [name for name in rows[0] if all(name in row for row in rows)]
        found = {name: self._port([row[name] for row in rows], theirs.get(name), is_batch) for name in names}
        return {name: port for name, port in found.items() if port is not None}

    def _port(self, ports: list[Port], other: Port | None, is_batch: bool) -> Port | None:
        held, against = self._held([port.value for port in ports]), other.value if other else None
        reading = self._reading(held, against)
        if reading is None:
            if is_batch:
                shapes = ", ".join(dict.fromkeys(str(each.value.shape) for each in held))
                self._notes.append(f"{UNJOINED} The ranks' batches have the shapes {shapes:.100}: pad them alike.")
            return None
        floating, varies = held[0].value.is_float, not reading.cut[1] and assembly.varies(held, "data")
        # What has no rows and differs between batches is their mean or their sum, as a loss is. A count may be a sum
        # even where the ranks happen to agree.
        ways = [(False, 1)]
        if varies and floating and not is_batch:
            ways = [(True, self._groups), (True, 1)]
        elif not reading.shape and self._groups > 1:
            ways = [(False, 1)] * (not varies) + [(True, 1)] + [(True, self._groups)] * floating
        options = [(self._tensor(held, reading, against, *way), way) for way in ways]
        value, way = min(options, key=lambda option: self._distance(against, option[0]))
        if value is None:
            self._notes.append(f"{UNJOINED} The ranks' batches differ in size, or are not split as a sketch guesses.")
            parts = {tuple(start): each.value for each, start in zip(held, reading.starts, strict=True)}.values()
            norm, bad = measures.total(part.norm for part in parts), sum(part.bad for part in parts)
            return Port(Value(held[0].value.dtype, reading.shape, NO_DATA, norm, bad)) if is_batch else None
        if varies and not reading.shape and not floating and self._distance(against, value):
            return None  # each rank's own number, such as the longest length
        gradient, mixed = None, any(port.mixed for port in ports)
        if any(port.gradient for port in ports):
            given = self._held([port.gradient for port in ports])
            alike = (
                next((r for r in assembly.readings(given) if r[:2] == reading[:2]), None)
                if len(given) == len(held)
                else None
            )
            if alike is not None:
                factor = self._factor * (self._groups if way == (True, 1) else 1)
                gradient = self._tensor(given, alike, other.gradient if other else None, not reading.cut[1], factor)
            mixed |= gradient is None
        return Port(value, ports[0].tracked, gradient, mixed)

    def _weight(self, weights: list[Weight], other: Weight | None) -> Weight | None:
        first = weights[0]
        reading = self._reading(
            self._held([weight.value for weight in weights]), other.value if other else None, data=False
        )

        def join(field: str, how: Callable[..., Value | None] = self._copy) -> Value | None:
            held = self._held([getattr(weight, field) for weight in weights])
            alike = self._reading(held, value, data=False) if held else None
            return (
                None
                if alike is None or value is None or alike.shape != value.shape
                else how(held, alike, getattr(other, field, None))
            )

        held = self._held([weight.value for weight in weights])
        value = None if reading is None else self._copy(held, reading, other.value if other else None)
        if value is None:
            self._notes.append("Weights whose sketches could not be joined were left out.")
            return None
        gradient, applied, after = join("gradient"), join("applied"), join("after")
        if first.buffer:  # running statistics follow each rank's own batch
            value, after = (v and (v.copies or [v])[0] for v in (value, after))
        elif gradient is not None and gradient.copies and applied is not None and self._meter.aligned(applied):
            # The ranks' own gradients were put together after the backward.
            gradient = join("gradient", functools.partial(self._tensor, over_data=True, divisor=self._factor))
        assert value is not None
        return replace(
            first, value=value, after=after, gradient=gradient, applied=applied, stale=any(w.stale for w in weights)
        )

    def _held(self, values: Sequence[Value | None]) -> list[Held]:
        return [
            Held(part.number, part.rank, value, part.step.rank)
            for part, value in zip(self._parts, values, strict=True)
            if value
        ]

    def _reading(self, held: list[Held], other: Value | None, data: bool = True) -> Reading | None:
        """The likeliest reading, or the likeliest with the other run's shape."""
        first = None
        for reading in assembly.readings(held):
            if data or not reading.cut[1]:
                # Only the other run's shape can vouch for a split that no rank has guessed.
                guessed = list(reading.cut) in [[0, 0], *held[0].value.cuts] or reading.cut == (0, 1)
                first = first or (reading if guessed else None)
                if guessed if other is None else reading.shape == other.shape:
                    return reading
        return first

    def _tensor(
        self, held: list[Held], reading: Reading, other: Value | None, over_data: bool, divisor: float
    ) -> Value | None:
        """An activation or a gradient. Plain tensors that differ among the model's shards may be terms of a sum."""
        copy = self._copy(held, reading, other, over_data, divisor)
        if copy is None or not (copy.copies and copy.is_float and assembly.varies(held, "model")):
            return copy
        total = self._copy(held, reading, other, over_data, divisor, over_model=True)
        if other is not None and other.shape == copy.shape:
            return total if 2 * self._distance(other, total) < self._distance(other, copy) else copy
        return total if self._distance(copy.copies[0], copy.copies[1]) > _UNRELATED else copy

    def _copy(
        self,
        held: list[Held],
        reading: Reading,
        other: Value | None,
        over_data: bool = False,
        divisor: float = 1,
        over_model: bool = False,
    ) -> Value | None:
        """Of the versions that the ranks hold, the worst."""
        key = tuple(each.value for each in held), reading.cut, over_data and self._groups > 1, divisor, over_model
        if key not in self._made:
            self._made[key] = assembly.assembled(held, reading, over_model, over_data, divisor)
        value = self._made[key]
        return value and max(value.copies or [value], key=lambda v: (v.bad, len(v.copies) and self._distance(other, v)))

    def _distance(self, a: Value | None, b: Value | None) -> float:
        comparable = a is not None and b is not None and a.shape == b.shape and a.digest != NO_DATA
        return self._meter.gap(a, b).relative if comparable else 0.0


def _is_split_by_hand(parts: Sequence[Part]) -> bool:
    """Ranks without a wrapper that get the same inputs, and hold other matrices beside some that are the same."""
    if len(parts) < 2 or not parts[0].rank.guessed:
        return False
    steps = [part.step for part in parts]
    batches = {tuple(port.value.digest for m in step.micro_batches for port in m.batch.values()) for step in steps}
    matrices = [[weight.value.digest for weight in step.weights if len(weight.value.shape) > 1] for step in steps]
    return len(batches) == 1 and sum(len(set(digests)) > 1 for digests in zip(*matrices, strict=False)) > 1
