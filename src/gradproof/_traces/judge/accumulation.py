"""Joins the micro-batches of two runs that split one batch differently, so that each side has a single one.

Each tensor is joined in the same way on both sides, or left out on both. Where the micro-batches are padded to other
lengths, only the real positions are kept, as one dim of tokens.
"""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gradproof._compare.roles import Both, Role, for_both
from gradproof._numerics import measures
from gradproof._run.distance import distance
from gradproof._run.model import Call, MicroBatch, Port, common_keys, merged_call
from gradproof._run.values import Statistics, Value
from gradproof._traces.judge import padding

T = TypeVar("T")

Split = Both[list[T]]
"""Something of each micro-batch of each run."""

Shapes = list[list[int]]
Unpad = Callable[[Tensor, Tensor], Tensor]
"""Takes a tensor and its micro-batch's real positions, and gives a row for each of those."""


class Pieces(NamedTuple):
    """The dim along which a tensor was joined, and how long each micro-batch's part is."""

    dim: int
    sizes: Split[int]


class Joiner:
    """Joins one step.

    Attributes:
        real: For each micro-batch, booleans of shape [rows, length]. None if all have the same length.
        pieces: Of each of the candidate's joined ports.
    """

    def __init__(self, real: Split[Tensor] | None) -> None:
        self.real = real
        self.pieces: dict[Port, Pieces] = {}

    def joined(self, batches: Split[MicroBatch], with_calls: bool) -> Both[MicroBatch]:
        """One micro-batch for each run."""
        inputs = self._inputs(batches)
        calls = self._calls(batches.map(lambda side: [batch.calls if with_calls else [] for batch in side]))
        return for_both(lambda role: MicroBatch(inputs[role], calls=calls[role]))

    def _inputs(self, batches: Split[MicroBatch]) -> Both[dict[str, Port]]:
        """Data that cannot be joined alike are other data. They are kept, so that their shapes show it."""
        inputs = _inputs_by_name(batches)
        joined = {name: self._port(ports) for name, ports in inputs.items()}
        if self.real is None and not self.pieces:
            joined = {name: ports.map(_end_to_end) for name, ports in inputs.items()}
        return for_both(lambda role: {name: both[role] for name, both in joined.items() if both is not None})

    def _calls(self, calls: Split[list[Call]]) -> Both[list[Call]]:
        """The calls that every micro-batch of a run has. Where the runs' sites differ, each is joined by itself."""
        by_site = calls.map(lambda side: [{call.site: call for call in each} for each in side])
        shared = {site: self._call(both) for site, both in _by_name(by_site).items()}

        def of_side(role: Role) -> list[Call]:
            return [
                shared[site][role] if site in shared else self._alone(role, [each[site] for each in by_site[role]])
                for site in common_keys(by_site[role])
            ]

        return for_both(of_side)

    def _alone(self, role: Role, calls: list[Call]) -> Call:
        return self._one_side(role)._call(Both(calls, calls))[role]

    def _one_side(self, role: Role) -> "Joiner":
        """For what only one run has, which is joined as if both had it."""
        return Joiner(self.real and Both(self.real[role], self.real[role]))

    def _call(self, calls: Split[Call]) -> Both[Call]:
        inputs = self._ports(calls.map(lambda side: [call.inputs for call in side]))
        outputs = self._ports(calls.map(lambda side: [self._outputs_that_count(call) for call in side]))
        children = self._calls(calls.map(lambda side: [call.children for call in side]))
        return for_both(lambda role: merged_call(calls[role], inputs[role], outputs[role], children[role]))

    def _outputs_that_count(self, call: Call) -> Mapping[str, Port]:
        """A result that the loss does not use may depend on the padding, as a recurrent layer's last state does."""
        if self.real is None or not call.got_gradient:
            return call.outputs
        return {
            name: port for name, port in call.outputs.items() if port.gradient or not port.requires_grad or port.mixed
        }

    def _ports(self, ports: Split[Mapping[str, Port]]) -> Both[dict[str, Port]]:
        shared = {name: self._port(each) for name, each in _by_name(ports).items()}

        def of_side(role: Role) -> dict[str, Port]:
            own = _by_name(Both(ports[role], ports[role]))
            joined = {name: shared[name] if name in shared else self._one_side(role)._port(own[name]) for name in own}
            return {name: both[role] for name, both in joined.items() if both and both[role].value.has_data}

        return for_both(of_side)

    def _port(self, ports: Split[Port]) -> Both[Port] | None:
        values = ports.map(lambda side: [port.value for port in side])
        if any(len({value.dtype for value in side}) > 1 for side in values):
            return None
        if (unpad := self._way_to_unpad(values)) is not None:
            ports = self._unpadded(ports, unpad)
            dim: int | None = 0
        else:
            dim = _dim_of_rows(values.map(lambda side: [value.shape for value in side]), exact=self.real is not None)
        if dim is None:
            return _shared(ports)
        joined = ports.map(lambda side: _joined_port(side, dim))
        self.pieces[joined.candidate] = Pieces(dim, ports.map(lambda side: [port.value.shape[dim] for port in side]))
        return joined

    def _way_to_unpad(self, values: Split[Value]) -> Unpad | None:
        """A dim counts the positions only if it follows their number through every micro-batch."""
        if self.real is None or not all(value.whole for value in _all(values)):
            return None
        shapes, masks = [value.shape for value in _all(values)], _all(self.real)
        rows, lengths = _dims_with(shapes, [len(m) for m in masks]), _dims_with(shapes, [m.shape[1] for m in masks])
        if rows and len(lengths) == 1 and rows[0] != lengths[0] and _agree_outside(shapes, rows[0], lengths[0]):
            return functools.partial(_tokens, dims=(rows[0], lengths[0]))
        if 0 in _dims_with(shapes, [mask.numel() for mask in masks]) and _agree_outside(shapes, 0):
            return lambda tensor, real: tensor[real.flatten()]
        return None

    def _unpadded(self, ports: Split[Port], unpad: Unpad) -> Split[Port]:
        masks = self.real
        assert masks is not None

        def value(padded: Value, real: Tensor) -> Value:
            shape = list(unpad(torch.empty((), dtype=torch.bool).expand(padded.shape), real).shape)
            return Value(padded.dtype, shape, lambda: unpad(padded.tensor(), real))

        def port(padded: Port, real: Tensor) -> Port:
            gradient = padded.gradient and value(padded.gradient, real)
            return Port(value(padded.value, real), padded.requires_grad, gradient, padded.mixed)

        return for_both(lambda role: list(map(port, ports[role], masks[role])))


def _all(split: Split[T]) -> list[T]:
    return split.reference + split.candidate


def _by_name(named: Both[Sequence[Mapping[str, T]]]) -> dict[str, Split[T]]:
    """What every micro-batch of both runs has."""
    return {
        name: Both([each[name] for each in named.reference], [each[name] for each in named.candidate])
        for name in common_keys([*named.reference, *named.candidate])
    }


def _dims_with(shapes: Shapes, sizes: list[int]) -> list[int]:
    """The dims that have just these sizes."""
    return [dim for dim in range(min(map(len, shapes))) if [shape[dim] for shape in shapes] == sizes]


def _agree_outside(shapes: Shapes, *dims: int) -> bool:
    return len({tuple(None if dim in dims else size for dim, size in enumerate(shape)) for shape in shapes}) == 1


def _adds_up(shapes: Split[list[int]], dim: int) -> bool:
    return len({sum(shape[dim] for shape in side) for side in shapes}) == 1


def _dim_of_rows(shapes: Split[list[int]], exact: bool) -> int | None:
    """The dim that the batch is split along. Unless `exact`, the runs may have other rows, as experts do."""
    every = _all(shapes)
    dims = [dim for dim in range(min(map(len, every))) if _agree_outside(every, dim)]
    if found := [dim for dim in dims if _adds_up(shapes, dim)]:
        return found[0]
    return 0 if dims[:1] == [0] and not exact and not _agree_outside(every) else None


def _tokens(tensor: Tensor, real: Tensor, dims: tuple[int, int]) -> Tensor:
    return tensor.movedim(dims, (0, 1))[real]


def _shared(ports: Split[Port]) -> Both[Port] | None:
    """A tensor that no batch goes into, such as a table of positions, is the same in every micro-batch."""
    values = ports.map(lambda side: [port.value for port in side])
    same = all(len({value.digest for value in side}) == 1 for side in values)
    if not (same and values.reference[0].shape and _agree_outside([value.shape for value in _all(values)])):
        return None
    return ports.map(lambda side: Port(side[0].value, side[0].requires_grad, mixed=True))


def _end_to_end(ports: list[Port]) -> Port:
    """Along dim 0 if they fit, and else the first."""
    values = [port.value for port in ports]
    fit = all(
        value.shape and (value.dtype, value.shape[1:]) == (values[0].dtype, values[0].shape[1:]) for value in values
    )
    return _joined_port(ports, 0) if fit else ports[0]


def _joined_port(ports: list[Port], dim: int) -> Port:
    gradients = [port.gradient for port in ports if port.gradient is not None]
    gradient = _concatenated(gradients, dim) if len(gradients) == len(ports) else None
    mixed = any(port.mixed for port in ports) or 0 < len(gradients) < len(ports)
    return Port(_concatenated([port.value for port in ports], dim), ports[0].requires_grad, gradient, mixed)


def _concatenated(values: list[Value], dim: int) -> Value:
    """Of sketches only the norm is left."""
    first = values[0]
    if len(values) == 1:
        return first
    shape = [*first.shape[:dim], sum(value.shape[dim] for value in values), *first.shape[dim + 1 :]]
    norm, non_finite = measures.total(value.norm for value in values), sum(value.non_finite for value in values)
    if not all(value.whole for value in values):
        return Value.norm_only(first.dtype, shape, norm, non_finite)
    digest = hashlib.sha256("".join(value.digest for value in values).encode()).hexdigest()
    known = Statistics(digest, norm, non_finite)
    return Value(first.dtype, shape, lambda: torch.cat([value.read() for value in values], dim), known)


def _inputs_by_name(batches: Split[MicroBatch]) -> dict[str, Split[Port]]:
    return _by_name(batches.map(lambda side: [batch.inputs for batch in side]))


def real_positions(batches: Split[MicroBatch]) -> Split[Tensor] | None:
    """For micro-batches of other lengths: from a mask among the inputs, or else from the first input that varies."""
    inputs = _inputs_by_name(batches)
    for ports in inputs.values():
        values = ports.map(lambda side: [port.value for port in side])
        if (dims := _rows_and_length(values.map(lambda side: [value.shape for value in side]))) is not None:
            sizes = [[value.shape[dim] for dim in dims] for value in _all(values)]
            masks = (_as_masks(name, each, sizes) for name, each in inputs.items())
            return next(filter(None, masks), None) or _overlap(values, dims)
    return None


def _rows_and_length(shapes: Split[list[int]]) -> tuple[int, int] | None:
    every = _all(shapes)
    dims = range(min(map(len, every)))
    for rows in (dim for dim in dims if _adds_up(shapes, dim) and not _agree_outside(every, dim)):
        if lengths := [dim for dim in dims if _agree_outside(every, rows, dim)]:
            return rows, lengths[0]
    return None


def _as_masks(name: str, ports: Split[Port], sizes: Shapes) -> Split[Tensor] | None:
    read = ports.map(lambda side: [padding.real_positions(name, port.value) for port in side])
    masks = read.map(lambda side: [mask for mask in side if mask is not None])
    return masks if [list(mask.shape) for mask in _all(masks)] == sizes else None


def _overlap(values: Split[Value], dims: tuple[int, int]) -> Split[Tensor] | None:
    """Without a mask, each row keeps as many positions as both runs give it. What that cuts off must be all alike."""
    if not all(value.whole for value in _all(values)):
        return None
    tables = values.map(lambda side: [value.tensor().movedim(dims, (0, 1)) for value in side])
    lengths = tables.map(lambda side: torch.tensor([table.shape[1] for table in side for _ in table]))
    common = torch.minimum(*lengths)

    def on_the_right(side: list[Tensor]) -> list[Tensor]:
        kept = common.split([len(table) for table in side])
        return [torch.arange(table.shape[1]) < each[:, None] for table, each in zip(side, kept, strict=True)]

    right = tables.map(on_the_right)
    left = right.map(lambda side: [mask.flip(1) for mask in side])
    fitting = [masks for masks in (right, left) if _cuts_only_padding(tables, masks)]
    return min(fitting, key=lambda masks: _distance_of_tokens(tables, masks), default=None)


def _cuts_only_padding(tables: Split[Tensor], masks: Split[Tensor]) -> bool:
    cut = torch.cat([table[~real].flatten().double() for table, real in zip(_all(tables), _all(masks), strict=True)])
    return bool((cut == cut[:1]).all())


def _distance_of_tokens(tables: Split[Tensor], masks: Split[Tensor]) -> float:
    tokens = for_both(lambda role: torch.cat([t[real] for t, real in zip(tables[role], masks[role], strict=True)]))
    return distance(*tokens.map(Value.of)).relative
