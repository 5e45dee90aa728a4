"""Decides what the ranks' tensors are to one another: parts, copies, or terms of a sum. `assembly` then joins them."""

from collections.abc import Sequence
from dataclasses import replace

from gradproof._numerics import measures
from gradproof._run.distance import Meter
from gradproof._run.model import Port, Weight
from gradproof._run.rank_errors import copies_are_parallel
from gradproof._run.values import Value
from gradproof._traces.store import assembly
from gradproof._traces.store.assembly import NO_REDUCTION, Held, Part, Reading, Reduction

_UNRELATED = 0.1
"""Tensors of the model's shards that are further apart are no copies that have drifted. They are terms of a sum."""


class TensorJoiner:
    """Joins the tensors of one step. `other` is always the same tensor in the run that this will be compared with.

    Attributes:
        left_out: Notes on the activations that could not be joined.
    """

    def __init__(self, parts: Sequence[Part], averaged: bool) -> None:
        self.left_out: list[str] = []
        self._parts = parts
        self._data_ranks = len({part.rank.data for part in parts})
        self._gradient_divisor = self._data_ranks if averaged else 1
        self._meter = Meter()
        self._assembled: dict[object, Value | None] = {}

    def port(self, ports: list[Port], other: Port | None, is_batch: bool) -> Port | None:
        """An activation with its gradient. `is_batch` tells that it is an input of the whole model."""
        held, theirs = self._held([port.value for port in ports]), other.value if other else None
        reading = self._reading(held, theirs)
        if reading is None:
            if is_batch:
                shapes = ", ".join(dict.fromkeys(str(each.value.shape) for each in held))
                self._leave_out(f"The ranks' batches have the shapes {shapes:.100}: pad them alike.")
            return None
        options = {way: self._activation(held, reading, theirs, way) for way in self._ways(held, reading, is_batch)}
        reduction = min(options, key=lambda way: self._distance(theirs, options[way]))
        value = options[reduction]
        if value is None:
            self._leave_out("The ranks' batches differ in size, or are not split as a sketch guesses.")
            return Port(_norm_only(held, reading)) if is_batch else None
        if _is_count(held, reading) and self._distance(theirs, value):
            return None  # each rank's own number, such as the longest length
        return self._with_gradient(ports, value, reading, reduction, other)

    def weight(self, weights: list[Weight], other: Weight | None) -> Weight | None:
        """A parameter or a buffer, with its gradients. None if it cannot be joined."""
        held = self._held([weight.value for weight in weights])
        reading = self._reading(held, other.value if other else None, split_by_data=False)
        value = reading and self._worst_copy(held, reading, other.value if other else None)
        if value is None:
            return None
        joined = replace(weights[0], value=value, stale=any(weight.stale for weight in weights))
        joined.after = self._like(value, [weight.after for weight in weights], other.after if other else None)
        joined.applied = self._like(value, [weight.applied for weight in weights], other.applied if other else None)
        joined.gradient = self._weight_gradient(joined, weights, other.gradient if other else None)
        if joined.buffer:  # running statistics follow each rank's own batch, so the first rank's stand for all
            joined.value, joined.after = _first_copy(value), joined.after and _first_copy(joined.after)
        return joined

    def _ways(self, held: list[Held], reading: Reading, is_batch: bool) -> list[Reduction]:
        """How the data-parallel ranks' values may make up one, the likeliest first."""
        is_float, differs = held[0].value.is_float, _differs_between_batches(held, reading)
        total, mean = Reduction(over_data=True), Reduction(over_data=True, divisor=self._data_ranks)
        if differs and is_float and not is_batch:  # as a loss does
            return [mean, total]
        if reading.shape or self._data_ranks == 1:
            return [NO_REDUCTION]
        # A count may be a sum even where the ranks happen to agree.
        ways = [total] if differs else [NO_REDUCTION, total]
        return [*ways, mean] if is_float else ways

    def _with_gradient(
        self, ports: list[Port], value: Value, reading: Reading, reduction: Reduction, other: Port | None
    ) -> Port:
        joined = Port(value, ports[0].requires_grad, mixed=any(port.mixed for port in ports))
        held = self._held([port.gradient for port in ports])
        if not held:
            return joined
        alike = next((each for each in assembly.readings(held) if each.is_like(reading)), None)
        if alike is not None and len(held) == len(ports):
            # Where the value is a plain sum, every rank holds the whole of its gradient.
            divisor = self._gradient_divisor * (self._data_ranks if reduction == Reduction(over_data=True) else 1)
            way = Reduction(over_data=not reading.cut.data, divisor=divisor)
            joined.gradient = self._activation(held, alike, other.gradient if other else None, way)
        joined.mixed |= joined.gradient is None
        return joined

    def _weight_gradient(self, joined: Weight, weights: list[Weight], other: Value | None) -> Value | None:
        gradients = [weight.gradient for weight in weights]
        gradient = self._like(joined.value, gradients, other)
        if joined.buffer or gradient is None or not gradient.copies:
            return gradient
        if joined.applied is None or not copies_are_parallel(joined.applied):
            return gradient
        # The ranks' own gradients were put together only after the backward.
        held = self._held(gradients)
        reading = self._reading(held, joined.value, split_by_data=False)
        return reading and self._activation(held, reading, other, Reduction(True, self._gradient_divisor))

    def _like(self, weight: Value, values: list[Value | None], other: Value | None) -> Value | None:
        """A tensor of the shape of a joined weight."""
        held = self._held(values)
        reading = self._reading(held, weight, split_by_data=False) if held else None
        return self._worst_copy(held, reading, other) if reading and reading.shape == weight.shape else None

    def _leave_out(self, why: str) -> None:
        self.left_out.append(
            f"Some tensors could not be joined, so faults there show only in the code around them. {why}"
        )

    def _held(self, values: Sequence[Value | None]) -> list[Held]:
        pairs = zip(self._parts, values, strict=True)
        return [Held(part.number, part.rank, value, part.step.rank) for part, value in pairs if value is not None]

    def _reading(self, held: list[Held], other: Value | None, split_by_data: bool = True) -> Reading | None:
        """The likeliest with the other run's shape. Without that, only a split that the ranks have guessed will do."""
        guessed = None
        for reading in assembly.readings(held):
            if reading.cut.data and not split_by_data:
                continue
            if guessed is None and list(reading.cut) in [[0, 0], [0, 1], *held[0].value.cuts]:
                guessed = reading
            if other is None and guessed is not None:
                break
            if other is not None and reading.shape == other.shape:
                return reading
        return guessed

    def _activation(self, held: list[Held], reading: Reading, other: Value | None, way: Reduction) -> Value | None:
        """Plain tensors that differ among the model's shards are either faulty copies, or terms of a sum."""
        copy = self._worst_copy(held, reading, other, way)
        if copy is None or not (copy.copies and copy.is_float and assembly.varies(held, "model")):
            return copy
        total = self._worst_copy(held, reading, other, way._replace(over_model=True))
        if other is not None and other.shape == copy.shape:
            return total if 2 * self._distance(other, total) < self._distance(other, copy) else copy
        return total if self._distance(copy.copies[0], copy.copies[1]) > _UNRELATED else copy

    def _worst_copy(
        self, held: list[Held], reading: Reading, other: Value | None, way: Reduction = NO_REDUCTION
    ) -> Value | None:
        """Of the versions that the ranks hold, the one with the most NaN, or else the furthest from `other`."""
        if self._data_ranks == 1:
            way = way._replace(over_data=False)
        # One tensor is often the output of a call and the input of the next, and must stay one value.
        key = tuple(each.value for each in held), reading.cut, way
        if key not in self._assembled:
            self._assembled[key] = assembly.assembled(held, reading, way)
        value = self._assembled[key]
        if value is None or not value.copies:
            return value
        return max(value.copies, key=lambda copy: (copy.non_finite, self._distance(other, copy)))

    def _distance(self, a: Value | None, b: Value | None) -> float:
        comparable = a is not None and b is not None and a.shape == b.shape and a.has_data
        return self._meter.distance(a, b).relative if comparable else 0.0


def _differs_between_batches(held: list[Held], reading: Reading) -> bool:
    """Whether a tensor that has no rows of the batch differs between the data-parallel ranks."""
    return not reading.cut.data and assembly.varies(held, "data")


def _is_count(held: list[Held], reading: Reading) -> bool:
    return not reading.shape and not held[0].value.is_float and _differs_between_batches(held, reading)


def _norm_only(held: list[Held], reading: Reading) -> Value:
    parts = {tuple(start): each.value for each, start in zip(held, reading.starts, strict=True)}.values()
    norm, non_finite = measures.total(part.norm for part in parts), sum(part.non_finite for part in parts)
    return Value.norm_only(held[0].value.dtype, reading.shape, norm, non_finite)


def _first_copy(value: Value) -> Value:
    return value.copies[0] if value.copies else value
