"""Both models in float64, from equal weights."""

import functools
from collections import defaultdict
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gradproof._compare.alignment import Alignment, CallPair
from gradproof._compare.exact import own_code
from gradproof._compare.exact.gradient_flow import GraphIndex
from gradproof._compare.exact.models import RecordedModel
from gradproof._compare.exact.weights import Edit, SharedWeights
from gradproof._compare.roles import Both, Role
from gradproof._numerics import measures
from gradproof._run import scratch
from gradproof._shadow.excerpt import Excerpt
from gradproof._shadow.replay import Replay, Watch, overwrite
from gradproof._shadow.tape import Buffer, Mark, Node, Op, Ref, Tape

ShadowValues = MutableMapping[Mark, Tensor]
"""What a shadow computed at some marks of its tape."""


@dataclass(frozen=True, eq=False, repr=False)
class Shadows:
    """Two recorded models that are ready to be replayed.

    Attributes:
        declared: The precision of a candidate that is only stored, for which the reference's tape stands in.
        excerpts: If set, a replay runs only these parts of the tapes.
    """

    models: Both[RecordedModel]
    alignment: Alignment
    weights: SharedWeights
    declared: torch.dtype = torch.float64
    excerpts: Both[Excerpt] | None = None

    @property
    def root(self) -> CallPair:
        """The two models' outermost calls."""
        return self.alignment.tops[0]

    @functools.cached_property
    def precision(self) -> torch.dtype:
        """The coarser of the two models' declared precisions."""
        return measures.coarsest([self.declared, *(model.precision for model in self.models)])

    @functools.cached_property
    def graphs(self) -> Both[GraphIndex]:
        """Their autograd graphs."""
        return self.models.map(GraphIndex)

    @functools.cached_property
    def folds(self) -> bool:
        """Whether the weights' gradients are too many to keep, so that large ones are compared by their folds."""
        return scratch.is_large(leaf.tensor for leaf in self.models.reference.recording.leaves)

    @functools.cached_property
    def is_large(self) -> bool:
        """Whether a pass is slow enough to be worth avoiding."""
        model = self.models.reference
        ports = (port.value for call in model.root.walk() for port in call.outputs.values())
        values = [*(each.value for each in model.tensors if each.ref is not None), *ports]
        return sum(value.count * value.dtype.itemsize for value in values) > scratch.ROOM

    def own_ops(self, pair: CallPair, role: Role) -> list[Op]:
        """The operators of a pair's own forward."""
        return self.models[role].tape.ops(own_code.positions(pair, role))

    def own_nodes(self, pair: CallPair, role: Role) -> list[Node]:
        """The autograd nodes of a pair's own code."""
        return self.graphs[role].nodes_of(pair.own[role])

    def replay(self, role: Role, watch: Watch, backward: bool, edits: list[Edit] | None = None) -> None:
        """One pass of one model's shadow, by default from the weights that both models share."""
        tape = self.models[role].tape
        replay = _EditedReplay(tape, watch, self.weights.edits[role] if edits is None else edits, self.precision)
        if self.excerpts is None:
            replay.run(None if backward else tape.forward_end)
        else:
            replay.run_excerpt(self.excerpts[role], backward=backward)


class _EditedReplay(Replay):
    """A replay from edited weights. It keeps casts below the working precision, which are part of the function."""

    def __init__(self, tape: Tape, watch: Watch, edits: Iterable[Edit], precision: torch.dtype) -> None:
        super().__init__(tape, watch=watch)
        self._precision = precision
        self._edits: dict[Buffer, list[Edit]] = {}
        for edit in edits:
            self._edits.setdefault(edit.ref.buffer, []).append(edit)

    def compute(self, op: Op, tensors: list[Tensor]) -> list[Tensor]:
        results = super().compute(op, tensors)
        for number, (ref, result) in enumerate(zip(op.outs, results, strict=False)):
            if ref is not None and measures.is_coarser(ref.dtype, self._precision):
                results[number] = result.float().to(ref.dtype).double()
        return results

    def start(self, buffer: Buffer) -> Tensor:
        data = super().start(buffer)
        for ref, change in self._edits.get(buffer, ()):
            view = ref.view(data)
            if isinstance(change, Tensor):
                overwrite(view, change)
            elif ref.overlaps():
                overwrite(view, view.to(change))
            else:
                for (part,) in measures.pieces(view):
                    part.copy_(part.to(change))
        return data


def new_watch() -> Watch:
    """Listeners for a pass, none so far."""
    return defaultdict(list)


def keep(
    marks: Iterable[Mark], watch: Watch, found: scratch.ShelvedDict[Mark] | None = None
) -> scratch.ShelvedDict[Mark]:
    """Add listeners to `watch` that will fill the result, or `found`, with the tensors at some marks."""
    values = scratch.ShelvedDict[Mark]() if found is None else found
    by_ref: dict[Ref, scratch.Kept] = {}  # one site's output is often the next one's input

    def take(mark: Mark, value: Tensor) -> None:
        if mark.ref not in by_ref or mark.ref.buffer.written:
            by_ref[mark.ref] = values.shelf.put(measures.dense(value), copy=mark.ref.buffer.written)
        values.kept[mark] = by_ref[mark.ref]

    for mark in dict.fromkeys(marks):
        watch[mark].append(functools.partial(take, mark))
    return values


def watch_routing(tape: Tape, rerouted: set[Mark], watch: Watch) -> None:
    """Add listeners that keep in `rerouted` where a shadow would route or branch otherwise than the real run did."""

    def look(mark: Mark, value: Tensor) -> None:
        if mark.native is not None and not torch.equal(value, mark.native):
            rerouted.add(mark)
        else:
            rerouted.discard(mark)

    for mark in tape.steering:
        watch[mark].append(functools.partial(look, mark))
