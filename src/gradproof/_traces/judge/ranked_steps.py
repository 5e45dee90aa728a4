"""Reads one step of two runs, and joins the ranks of each so that it fits the other."""

import itertools
import math
from collections.abc import Iterator

from gradproof._compare.roles import CANDIDATE, REFERENCE, Both, Role, for_both
from gradproof._numerics.tolerances.drift import is_about_one
from gradproof._run.model import Call, MicroBatch, Run
from gradproof._run.values import Value
from gradproof._traces.store.joining import Joiner
from gradproof._traces.store.ranks import Ranked
from gradproof._traces.store.sources import Source


def read(sources: Both[Source], numbers: Both[int]) -> Both[Run]:
    """Each side as a single process would have it. It is joined by itself first, and then again beside the other."""
    ranked = {role: source for role, source in zip(Role, sources, strict=True) if isinstance(source, Ranked)}
    parts = {role: source.parts(numbers[role]) for role, source in ranked.items()}
    runs = {role: Joiner(parts[role]).step() if role in parts else sources[role].read(numbers[role]) for role in Role}
    averaged = _loss_is_averaged(for_both(runs.__getitem__))
    for role in parts:
        if not averaged[role]:
            runs[role] = Joiner(parts[role], None, averaged=False).step()
    for role in reversed(parts):
        runs[role] = Joiner(parts[role], runs[role.other], averaged[role]).step()
    return Both(runs[REFERENCE], runs[CANDIDATE])


def _loss_is_averaged(runs: Both[Run]) -> Both[bool]:
    """For each run, whether a rank's loss is a mean over its own rows, or else its share of the whole loss.

    Either can be right. The first gradient of the backward tells which it is, and the weights' gradients whether the
    ranks then combined theirs to match.
    """
    usual = Both(True, True)
    ranks = runs.map(lambda run: run.rank.data_size if run.rank else 1)
    training = runs.map(lambda run: [batch for batch in run.micro_batches if batch.grad_enabled])
    if max(ranks) == 1 or not all(training):
        return usual
    gradients = next(_gradients_from_the_end(training.map(lambda batches: batches[0])), None)
    if gradients is None:
        return usual
    norms = for_both(lambda role: gradients[role].norm / runs[role].scale * math.sqrt(len(training[role])))
    for averaged in itertools.product((True, False), repeat=2):
        reference, candidate = (norms[role] * (1 if averaged[role] else ranks[role]) for role in Role)
        if is_about_one(candidate / reference):
            return Both(*averaged)
    return usual  # any other ratio is a fault


def _gradients_from_the_end(batches: Both[MicroBatch]) -> Iterator[Both[Value]]:
    """Of the outputs that both runs have, in the order of the backward. A scalar's says nothing of the rows."""
    ours = {call.site: call for call in batches.reference.walk()}
    for call in _backwards(batches.candidate.calls):
        for name, port in call.outputs.items():
            other = ours[call.site].outputs.get(name) if call.site in ours else None
            if other is not None and other.gets_gradient and port.gets_gradient and port.value.shape:
                assert other.gradient is not None and port.gradient is not None
                yield Both(other.gradient, port.gradient)


def _backwards(calls: list[Call]) -> Iterator[Call]:
    for call in reversed(calls):
        yield call
        yield from _backwards(call.children)
