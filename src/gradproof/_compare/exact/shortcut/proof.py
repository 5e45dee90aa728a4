"""Shows that two models compute the same, with a shadow of only the sites whose code differs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from gradproof._compare.alignment import CallPair, Layout, TensorPair
from gradproof._compare.exact import gradient_flow, leaf_gradients
from gradproof._compare.exact.gradient_flow import Flow
from gradproof._compare.exact.models import RecordedModel
from gradproof._compare.exact.shadows import Shadows, keep, new_watch
from gradproof._compare.exact.shortcut import excerpts, regions
from gradproof._compare.exact.shortcut.lockstep import Lockstep, NotProvenError, Walk
from gradproof._compare.roles import CANDIDATE, REFERENCE, Both, Role, for_both
from gradproof._numerics import measures
from gradproof._numerics.folding import Summary
from gradproof._numerics.masks import relative_error
from gradproof._numerics.tolerances import EXACT
from gradproof._numerics.tolerances.comparison import EXACT_CANCELLED_SHARE
from gradproof._shadow.calls import TapedCall, mark_of
from gradproof._shadow.tape import Mark


class Proof(NamedTuple):
    """The two formulas are the same.

    Attributes:
        pairs: The sites whose code differs, with those inside them.
        shadows: Replay only those.
    """

    pairs: list[CallPair]
    shadows: Shadows


def prove(shadows: Shadows, results: list[TensorPair], flow: Flow) -> Proof | None:
    """None if the full search is needed. Each of the `results` must be equal, and so must each weight's gradient."""
    if not (_have_equal_weights(shadows) and all(map(_is_plain, shadows.models))):
        return None
    outermost = regions.differing(shadows)
    if shadows.root in outermost:
        return None
    pairs = [inner for pair in outermost for inner in pair.walk()]
    try:
        lockstep = Lockstep(for_both(lambda role: _walk(shadows, role, outermost)))
        for marks in [*(tensor.ports.map(mark_of) for tensor in results), *_gradients(shadows)]:
            lockstep.require_equal(marks)
        is_linear = not any(model.recording.user_backward for model in shadows.models)
        only = replace(shadows, excerpts=excerpts.cut(lockstep, _measured_marks(shadows, pairs, flow), is_linear))
    except NotProvenError:
        return None
    return Proof(pairs, only) if _claims_hold(only, lockstep) else None


def _have_equal_weights(shadows: Shadows) -> bool:
    """In the same dtypes and layouts, and all trained or frozen alike."""
    weights, precisions = shadows.weights, shadows.models.map(lambda model: model.precision)
    if any(weights.edits) or precisions.reference != precisions.candidate:
        return False
    if any(not each.buffer for site in weights.sites.values() for side in site.spare for each in side):
        return False
    return all(
        each.layout is Layout.SAME and each.reference.trainable == each.candidate.trainable for each in weights.pairs
    )


def _is_plain(model: RecordedModel) -> bool:
    """Whether the tape computes everything, and each operator only once and at its own site."""
    if not model.tape.computes_everything:
        return False
    return not any(isinstance(call, TapedCall) and call.recomputed for call in model.root.walk())


def _walk(shadows: Shadows, role: Role, outermost: list[CallPair]) -> Walk:
    return Walk(shadows.models[role].tape, {pair.calls[role].site for pair in outermost})


def _gradients(shadows: Shadows) -> Iterator[Both[Mark]]:
    """Those of all leaves. Each must be paired, and get one in both models or in neither."""
    unpaired = {leaf.gradient for model in shadows.models for leaf in model.recording.leaves} - {None}
    for each in shadows.weights.pairs:
        ours = leaf_gradients.mark_of_gradient(shadows, REFERENCE, each.reference)
        theirs = leaf_gradients.mark_of_gradient(shadows, CANDIDATE, each.candidate)
        if ours is not None and theirs is not None:
            unpaired -= {ours, theirs}
            yield Both(ours, theirs)
    if unpaired:
        raise NotProvenError


def _measured_marks(shadows: Shadows, pairs: list[CallPair], flow: Flow) -> set[Mark]:
    """Where the precision of the sites is measured afterwards. For torch's own backwards it is not."""
    judged = [pair for pair in pairs if any(node.custom for node in shadows.own_nodes(pair, CANDIDATE))]
    inner = {pair: flow[pair] for pair in judged if pair in flow}
    gradients = gradient_flow.all_reference_marks(inner)
    return {*gradients, *(mark_of(tensor.reference) for pair in pairs for tensor in pair.tensors)}


def _claims_hold(shadows: Shadows, lockstep: Lockstep) -> bool:
    """Replay both excerpts. A tensor of the forward may hold a mask, so only gradients are folded."""
    of_backward = {event.entry for event in lockstep.walks.reference.events if event.in_backward}
    gradients: dict[Mark, Summary] = {}

    def keep_gradient(mark: Mark, value: Tensor) -> None:
        summary = Summary.of(value, may_fold=True)
        gradients[mark] = summary if summary.is_folded else summary._replace(values=value.clone())

    watch = new_watch()
    values = keep((ours for ours, _ in lockstep.claims if ours not in of_backward), watch)
    for ours in of_backward.intersection(claim.reference for claim in lockstep.claims):
        assert isinstance(ours, Mark)
        watch[ours].append(partial(keep_gradient, ours))
    shadows.replay(REFERENCE, watch, backward=True)

    least_rms = EXACT_CANCELLED_SHARE * max((each.rms for each in gradients.values()), default=0.0)
    errors: list[float] = []

    def measure(ours: Mark, value: Tensor) -> None:
        if ours in gradients:
            errors.append(
                leaf_gradients.error_between(Both(gradients[ours], Summary.of(value, may_fold=True)), least_rms)
            )
        else:
            errors.append(relative_error(value, values[ours]))

    watch = new_watch()
    for ours, theirs in lockstep.claims:
        watch[theirs].append(partial(measure, ours))
    shadows.replay(CANDIDATE, watch, backward=True)
    if len(errors) < len(lockstep.claims):  # a claim that the replay never reached is not shown
        return False
    is_finite = all(measures.all_finite(each.values) for each in gradients.values())
    return is_finite and all(error <= EXACT for error in errors)
