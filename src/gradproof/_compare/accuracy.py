"""Is the candidate as accurate? The error that each site adds in the real run, against what it must cost.

The reference's shadow is run with the real values of another run put in at every boundary. What it computes just
before is the exact result for those very inputs.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradproof._compare import backward
from gradproof._compare.flows import Flow
from gradproof._compare.pairs import Link, Pair
from gradproof._compare.shadows import Setting, gap
from gradproof._numerics import measures
from gradproof._shadow.replay import Watch, overwrite, store_copy
from gradproof._shadow.tape import Mark

MARGIN = 3.5
_FEW = 64


@dataclass(eq=False)
class Loss:
    """The error of one tensor that a pair's own code makes."""

    pair: Pair
    name: str
    error: float
    count: int
    backward: bool = False
    key: Any = None
    honest: float = 0.0
    limit: float = math.inf
    evidence: dict[str, Any] = field(default_factory=dict)

    @property
    def what(self) -> str:
        """Words for the tensor, such as "its output"."""
        return (
            f"the gradient of {self.name}"
            if self.backward
            else self.name
            if " of " in self.name
            else f"its {self.name}"
        )


def floor(precision: torch.dtype, count: int = _FEW) -> float:
    """The least error that counts as honest: about one rounding, and more for a few elements, which vary by chance."""
    eps = measures.eps(precision)
    return max(eps * (0.25 if count >= _FEW else 1.0), 6e-6 if eps > 1e-10 else 1e-10)


def measure(
    setting: Setting,
    root: Pair,
    usable: Iterable[Link],
    flows: dict[Pair, Flow],
    judged: set[Pair],
    honest: dict[Any, Loss] | None = None,
    thorough: bool = False,
) -> dict[Any, Loss]:
    """The errors of the run on the candidate's side of `root`, keyed by the reference's tensors.

    The gradients of the `judged` pairs are measured too. With `honest`, errors above it get their worst element.
    `thorough` also measures integers and each incoming gradient, for when no comparison of formulas covers them.
    """
    watch: Watch = defaultdict(list)
    found: dict[Any, Loss] = {}
    forced = set(usable)

    def note(key: Any, loss: Loss, got: Tensor, exact: Tensor) -> None:
        found[loss.backward, key], loss.key = loss, key
        if honest is not None:
            other = honest.get((loss.backward, key))
            precision = setting.precision
            rounding = 0.25 * measures.eps(precision)
            loss.honest = max(rounding, other.error) if other else (16 if loss.backward else 4) * rounding
            loss.limit = MARGIN * max(
                loss.honest, floor(precision, loss.count) * (4 if loss.backward and rounding < 1e-6 else 1)
            )
            if loss.error > loss.limit and measures.is_float(got.dtype):
                loss.evidence = measures.worst_element(got.to(exact.device), exact)

    def visit(owner: Pair | None, name: str, link: Link, exact: Tensor) -> None:
        native = link.candidate.mark.native
        assert native is not None
        if owner is not None and (thorough or measures.is_float(native.dtype)):
            note(link.reference.mark, Loss(owner, name, gap(native, exact), native.numel()), native, exact)
        overwrite(exact, native)

    for pair in root.walk():
        for link in forced.intersection(pair.inputs):
            watch[link.reference.mark].append(partial(visit, pair.parent, f"{link.name} of {pair.site}", link))
        for link in forced.intersection(pair.outputs):
            watch[link.reference.mark].append(partial(visit, pair, link.name, link))

    values: dict[Mark, Tensor] = {}

    def arrive(pair: Pair, name: str, mark: Mark, native: Tensor, exact: Tensor) -> None:
        if thorough and pair.parent in judged and pair.parent is not None:
            around = [arrival.candidate.native for arrival in flows[pair.parent].arrivals if arrival.candidate]
            least = (
                1e-3
                * max((measures.norm(g) for g in around if g is not None and g.numel() > 1), default=0.0)
                / native.numel() ** 0.5
            )
            loss = Loss(pair.parent, f"the {name} of {pair.site}", gap(native, exact, least), native.numel(), True)
            note((pair.reference, mark), loss, native, exact)
        overwrite(exact, native)

    for pair in [pair for pair in root.walk() if pair in judged]:
        for link, ours, theirs in flows[pair].arrivals:
            if theirs is not None and theirs.native is not None and not ours.ref.buffer.whole:
                watch[ours].append(partial(arrive, pair, link.name, ours, measures.dense(theirs.native)))
        for mark in {mark for departure in flows[pair].departures for mark in departure.reference}:
            watch[mark].insert(0, partial(store_copy, values, mark))
    finer = [] if honest is None else setting.weights.finer()
    setting.run("reference", watch, backward=bool(judged), edits=finer)

    for pair in judged:
        departures = flows[pair].departures if flows[pair].reached else []
        natives = {m: measures.wide(m.native) for d in departures for m in d.candidate if m.native is not None}
        least = 1e-3 * max((measures.rms(native) for native in natives.values()), default=0.0)
        for departure in departures:
            if all(mark in natives for mark in departure.candidate):
                parts = backward.added(departure.candidate, natives), backward.added(departure.reference, values)
                if (both := backward.sums(departure, *parts)) is not None:
                    note(departure.key, Loss(pair, departure.name, gap(*both, least), both[0].numel(), True), *both)
    return found
