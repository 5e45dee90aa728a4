"""Pairs the calls and weights of two runs: by `names=`, by name, and then by weights, shapes and order."""

from collections.abc import Sequence

from gradproof._compare.alignment import Alignment, CallPair
from gradproof._compare.matching.calls import CallMatcher
from gradproof._compare.matching.weights import OwnWeights, align_weights, by_owner, pair_up
from gradproof._compare.names import NameMap
from gradproof._compare.roles import Both
from gradproof._run.model import Call, MicroBatch, Run

__all__ = ["align_micro_batches", "align_models", "align_weights", "pair_up"]


def align_models(runs: Both[Run], names: NameMap, own_weights: OwnWeights) -> Alignment:
    """Two runs of one call each. `own_weights` tells which weights a site's own code reads."""
    root = CallPair.of(runs.map(lambda run: run.micro_batches[0].calls[0]))
    CallMatcher(runs, names).fill(root)
    return align_weights(runs, [root], names, own_weights)


def align_micro_batches(runs: Both[Run], batches: Sequence[Both[MicroBatch]], names: NameMap) -> Alignment:
    """Two recorded steps, whose micro-batches are lined up. A weight belongs to the site of its module."""
    matcher, tops = CallMatcher(runs, names), []
    for both in batches:
        top = CallPair.of(both.map(lambda batch: Call("", batch.inputs, children=batch.calls)))
        top.outside = True
        matcher.fill(top)
        _take_inputs_of_first_call(top)
        tops.append(top)
    return align_weights(runs, tops, names, by_owner(runs, tops))


def _take_inputs_of_first_call(top: CallPair) -> None:
    """A micro-batch's inputs are those of its first call, which is another one if parts are called in another order."""
    if not top.children or not top.children[0].inputs:
        return
    first = top.children[0]
    if first.candidate is top.candidate.children[0] and first.reference in top.reference.children[1:]:
        top.inputs, top.reference.inputs = first.inputs, first.reference.inputs
