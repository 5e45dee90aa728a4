"""The error that each site adds by itself in a real run.

The reference's shadow is replayed with the real values of another run put in at every boundary. What it has computed
just before is then the exact result for the very inputs that the site really had.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.discrepancy import TensorName
from gradproof._compare.exact.gradient_flow import Flow, GradOutput
from gradproof._compare.exact.shadows import Shadows, new_watch
from gradproof._compare.exact.weights import Edit
from gradproof._compare.roles import REFERENCE, Both
from gradproof._numerics import measures
from gradproof._numerics.masks import relative_error
from gradproof._numerics.tolerances import CANCELLED_SHARE
from gradproof._run.scratch import Kept, ShelvedDict
from gradproof._shadow.calls import mark_of
from gradproof._shadow.replay import overwrite, store_copy
from gradproof._shadow.tape import Mark


class RealRun(NamedTuple):
    """A real run, paired with the reference's tape.

    Attributes:
        root: Its calls on the candidate's side.
        usable: The tensors to put in.
        flow: The pairs whose gradients are put in and measured too.
        opaque: The pairs that only this run can judge, so that their integers are measured too.
    """

    root: CallPair
    usable: set[TensorPair]
    flow: Flow
    opaque: frozenset[CallPair] = frozenset()


@dataclass(frozen=True)
class Measurement:
    """One tensor that a pair's own code made. `key` names it by the reference alone.

    The `values` are the exact one and the real one. They are valid only during the call of the listener.
    """

    pair: CallPair
    tensor: TensorName
    key: Hashable
    error: float
    values: Both[Tensor]


def measure(
    shadows: Shadows, run: RealRun, edits: list[Edit], thorough: bool, listener: Callable[[Measurement], None]
) -> None:
    """Replay the reference from `edits`, and tell the listener of each tensor.

    `thorough` also measures integers and each incoming gradient, for when no comparison of formulas covers them.
    """
    _Pass(run, thorough, listener).replay(shadows, edits)


class _Pass:
    def __init__(self, run: RealRun, thorough: bool, listener: Callable[[Measurement], None]) -> None:
        self._run, self._thorough, self._listener = run, thorough, listener
        self._watch = new_watch()
        self._exact_parts = ShelvedDict[Mark]()

    def replay(self, shadows: Shadows, edits: list[Edit]) -> None:
        for pair in self._run.root.walk():
            self._watch_forward(pair)
        for pair in self._run.flow:
            self._watch_backward(pair)
        shadows.replay(REFERENCE, self._watch, backward=bool(self._run.flow), edits=edits)
        for pair, site in self._run.flow.items():
            if site.reached:
                self._measure_outgoing(pair)

    def _watch_forward(self, pair: CallPair) -> None:
        """A pair's inputs were made by its parent's code."""
        made = [(pair.parent, TensorName(tensor.name, child=pair.site), tensor) for tensor in pair.inputs]
        for maker, name, tensor in made + [(pair, TensorName(tensor.name), tensor) for tensor in pair.outputs]:
            if tensor in self._run.usable:
                self._watch[mark_of(tensor.reference)].append(partial(self._put_in_value, maker, name, tensor))

    def _put_in_value(self, maker: CallPair | None, name: TensorName, tensor: TensorPair, exact: Tensor) -> None:
        real = tensor.candidate.value.tensor()
        if maker is not None and (self._thorough or measures.is_float(real.dtype) or maker in self._run.opaque):
            key = mark_of(tensor.reference)
            self._listener(Measurement(maker, name, key, relative_error(real, exact), Both(exact, real)))
        overwrite(exact, real)

    def _watch_backward(self, pair: CallPair) -> None:
        site = self._run.flow[pair]
        for incoming in site.outputs:
            real = None if incoming.candidate is None else incoming.candidate.kept
            if real is not None and not incoming.reference.ref.buffer.whole:
                listener = partial(self._put_in_gradient, pair, incoming, real)
                self._watch[incoming.reference].append(listener)
        for mark in {mark for each in site.inputs for mark in each.reference}:
            # First, since the same mark may be where the next site's incoming gradient is put in.
            self._watch[mark].insert(0, partial(store_copy, self._exact_parts, mark))

    def _put_in_gradient(self, pair: CallPair, incoming: GradOutput, kept: Kept, exact: Tensor) -> None:
        real = measures.dense(kept.tensor()).reshape(exact.shape)  # one side's may be that of a view's base
        if self._thorough and pair.parent is not None and pair.parent in self._run.flow:
            around = [_real_gradient(each) for each in self._run.flow[pair.parent].outputs]
            largest = max((measures.norm(g) for g in around if g is not None and g.numel() > 1), default=0.0)
            error = relative_error(real, exact, CANCELLED_SHARE * largest / real.numel() ** 0.5)
            name = TensorName(incoming.tensor.name, child=pair.site, gradient=True)
            self._listener(
                Measurement(pair.parent, name, (pair.reference, incoming.reference), error, Both(exact, real))
            )
        overwrite(exact, real)

    def _measure_outgoing(self, pair: CallPair) -> None:
        outgoing = self._run.flow[pair].inputs
        marks = [mark for each in outgoing for mark in each.candidate]
        real = {mark: measures.wide(mark.kept.tensor()) for mark in marks if mark.kept is not None}
        least_rms = CANCELLED_SHARE * max(map(measures.rms, real.values()), default=0.0)
        for each in outgoing:
            sums = each.sums(self._exact_parts, real) if real.keys() >= set(each.candidate) else None
            if sums is not None:
                error = relative_error(sums.candidate, sums.reference, least_rms)
                self._listener(Measurement(pair, TensorName(each.name, gradient=True), each.key, error, sums))


def _real_gradient(incoming: GradOutput) -> Tensor | None:
    return None if incoming.candidate is None else incoming.candidate.native
