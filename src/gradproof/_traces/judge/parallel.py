"""What a diff adds for distributed runs: the ranks that show a difference, and its usual causes in parallel code."""

from dataclasses import replace

from gradproof._compare.alignment import CallPair, WeightPair
from gradproof._compare.discrepancy import Describable, Discrepancy
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.roles import CANDIDATE, REFERENCE, Role, only_side
from gradproof._numerics.tolerances import drift as rules
from gradproof._report import Kind, ReportBuilder
from gradproof._run.distance import Distance
from gradproof._run.model import Weight
from gradproof._run.rank_errors import RanksAtFault, ranks_at_fault
from gradproof._traces import replicas
from gradproof._traces.judge import parallel_causes as causes
from gradproof._traces.judge.parallel_causes import RankAdvice
from gradproof._traces.judge.update_causes import OtherClipping, OtherOptimizerSettings

_CANDIDATE_FIRST = (CANDIDATE, REFERENCE)

_SAME_FACTOR = 1.001
"""Clipping by one shared norm scales every rank's shard by factors this close."""


def with_ranks(step: StepComparison, found: Discrepancy | None, builder: ReportBuilder) -> Discrepancy | None:
    """The same discrepancy with its ranks, or a likelier one. For runs of one process it is left as it is."""
    if not any(run.rank for run in step.runs):
        return found
    if found is None or found.phase == "update":
        found = _unsynced(step) or found
    if found is None or _lacks_other_ranks(step, found, builder):
        return None
    weight = next((each for each in step.weights if found.names[:1] == (each.name,)), None)
    if weight is not None and found.phase == "update":
        found = found.with_ranks(_ranks_of_update(step, weight, found))
    found = _unreduced(step, found) or _wrong_reduction(step, found, weight) or _with_advice(step, found, weight)
    return _told_by_rank(step, found)


def _lacks_other_ranks(step: StepComparison, found: Discrepancy, builder: ReportBuilder) -> bool:
    role = only_side(step.runs.map(lambda run: len(run.ranks_seen) == 1))
    if role is None or found.kind != Kind.DIFFERENT_BATCH:
        return False
    builder.doubt(
        f"The {role} has only rank {step.runs[role].ranks_seen[0]}, and so a part of the batch. Record on every rank, "
        "and copy every node's folders."
    )
    return True


def _told_by_rank(step: StepComparison, found: Discrepancy) -> Discrepancy:
    """Put the ranks into the message and the evidence. Where none stands out, it is all of them."""
    at_fault = found.ranks or RanksAtFault([], in_candidate=step.runs.candidate.rank is not None)
    role = CANDIDATE if at_fault.in_candidate else REFERENCE
    grid = step.runs[role].rank
    assert grid is not None
    everyone = list(range(grid.data_size * grid.model_size))
    ranks = at_fault.ranks or everyone
    flags = {"replicas_differ": at_fault.replicas_differ, "unreduced": at_fault.unreduced}
    found = found.with_evidence(ranks=ranks, run=str(role), **{key: True for key, flag in flags.items() if flag})
    return found.with_hint(causes.ShowsOn(None if ranks == everyone else ranks, role))


def _in_run(ranks: RanksAtFault | None, role: Role) -> RanksAtFault:
    return replace(ranks or RanksAtFault([], False), in_candidate=role is CANDIDATE)


def _unsynced(step: StepComparison) -> Discrepancy | None:
    """Replicas agree to the last bits, so this shows even where half precision hides it from the other run."""
    if step.overflowed:
        return None
    for role in _CANDIDATE_FIRST:
        if apart := [each for each in step.weights if replicas.is_unsynced(each.weights[role])]:
            first, names = apart[0], tuple(each.name for each in apart)
            ranks = _in_run(ranks_at_fault(first.reference.applied, first.candidate.applied), role)
            found = Discrepancy(causes.LeftOutOfSync(names), "backward", first.home, names)
            return found.with_ranks(replace(ranks, replicas_differ=True))
    return None


def _ranks_of_update(step: StepComparison, weight: WeightPair, found: Discrepancy) -> RanksAtFault | None:
    reference, candidate = weight.weights
    if isinstance(found.cause, OtherClipping):
        return ranks_at_fault(reference.applied, candidate.applied, weight.applied_scales)
    for role in _CANDIDATE_FIRST:
        run = step.runs[role]
        if len(run.groups_by_rank) > 1 and isinstance(found.cause, OtherOptimizerSettings):
            ranks = next(ranks for groups, ranks in run.groups_by_rank if groups == run.groups)
            return RanksAtFault(ranks, in_candidate=role is CANDIDATE)
    return ranks_at_fault(reference.after, candidate.after)


def _unreduced(step: StepComparison, found: Discrepancy) -> Discrepancy | None:
    """A site may return terms of a sum, but then the code after it must add them up."""
    if found.kind not in (Kind.DIFFERENT_CODE, Kind.DIFFERENT_GRADIENT) or found.names or found.pair is None:
        return None
    # Only a tensor whose copies differ can have inherited terms that nobody added.
    if found.ranks is None or not (found.ranks.replicas_differ or found.ranks.unreduced):
        return None
    forward = found.phase == "forward"
    with_terms = _children_with_terms(found.pair, forward)
    if not with_terms:
        return None
    culprit = with_terms[0]
    while inner := _children_with_terms(culprit, forward):
        culprit = inner[-1]
    cause = (causes.UnreducedOutput if forward else causes.UnreducedGradient)(found.pair.site)
    everyone = RanksAtFault([], found.ranks.in_candidate)
    return Discrepancy(
        cause, found.phase, culprit, ranks=everyone, evidence={"error": found.error, "cause": "all-reduce"}
    )


def _children_with_terms(pair: CallPair, forward: bool) -> list[CallPair]:
    """Those whose outputs, or else the gradients that they send back, are terms of a sum. In the order of that pass."""

    def has_terms(child: CallPair) -> bool:
        if forward:
            return any(value.unreduced for tensor in child.outputs for value in tensor.values)
        return any(port.gradient and port.gradient.unreduced for tensor in child.inputs for port in tensor.ports)

    return list(filter(has_terms, pair.children if forward else reversed(pair.children)))


def _wrong_reduction(step: StepComparison, found: Discrepancy, weight: WeightPair | None) -> Discrepancy | None:
    """Gradients that are off by the number of data-parallel ranks."""
    clipping = isinstance(found.cause, OtherClipping)
    if weight is None or not (clipping or found.kind == Kind.DIFFERENT_GRADIENT):
        return None
    measure = step.applied_gradients if clipping else step.weight_gradients
    distance = measure(weight)
    cause = _reduction_that_explains(step, weight, distance)
    if cause is None or (clipping and not cause.summed):  # clipping may shrink a gradient by any factor
        return None
    alike = [each for each in step.weights if rules.is_same_factor(measure(each).ratio, distance.ratio)]
    if len({each.candidate.owners[0] for each in alike}) > 1:
        found = replace(found.without_site(), names=tuple(each.name for each in alike))
    found = replace(found, cause=cause, phase="backward", hints=(), ranks=_in_run(found.ranks, cause.role))
    return found.with_evidence(cause="reduction")


def _reduction_that_explains(
    step: StepComparison, weight: WeightPair, distance: Distance
) -> causes.WrongReduction | None:
    if not distance.ratio or not distance.is_scaling(rules.NEARLY_SCALING):
        return None
    for role in _CANDIDATE_FIRST:
        grid = step.runs[role].rank
        if grid is None or grid.data_size == 1:
            continue
        ratio = distance.ratio if role is CANDIDATE else 1 / distance.ratio
        summed = ratio > 1
        if rules.is_same_factor(ratio, grid.data_size if summed else 1 / grid.data_size):
            return causes.WrongReduction(weight.name, distance, role, grid.data_size, summed)
    return None


def _with_advice(step: StepComparison, found: Discrepancy, weight: WeightPair | None) -> Discrepancy:
    replicas_differ = found.ranks is not None and found.ranks.replicas_differ
    if replicas_differ and weight is not None and found.kind == Kind.DIFFERENT_GRADIENT:
        return replace(found, cause=causes.LeftOutOfSync(found.names), hints=()).with_evidence(cause="sync")
    if found.kind == Kind.DIFFERENT_BATCH:
        return found.with_hint(_batch_advice(step, replicas_differ))
    advice = _advice_on_weight(found, weight, replicas_differ) or _advice_on_site(step, found, replicas_differ)
    return found if advice is None else found.with_hint(advice)


def _batch_advice(step: StepComparison, replicas_differ: bool) -> Describable:
    if ranks := next(filter(None, map(replicas.fed_alike, step.runs)), None):
        return causes.FedAlike(ranks)
    return RankAdvice.SHARDS_SHARE_A_BATCH if replicas_differ else RankAdvice.RANK_ORDER


def _advice_on_weight(found: Discrepancy, weight: WeightPair | None, replicas_differ: bool) -> RankAdvice | None:
    if weight is None:
        return None
    if replicas_differ and found.kind == Kind.DIFFERENT_WEIGHTS:
        return RankAdvice.BROADCAST
    if isinstance(found.cause, OtherClipping) and any(map(_is_clipped_apart, weight.weights)):
        return RankAdvice.CLIPPED_APART
    return None


def _advice_on_site(step: StepComparison, found: Discrepancy, replicas_differ: bool) -> RankAdvice | None:
    if (found.ranks is not None and found.ranks.unreduced) or (replicas_differ and found.phase != "update"):
        return RankAdvice.ALL_REDUCE
    if found.phase == "backward" and any(run.partly_joined for run in step.runs):
        return RankAdvice.PARTLY_SEEN
    return None


def _is_clipped_apart(weight: Weight) -> bool:
    """Whether the ranks scaled their parts of a gradient by different factors."""
    if weight.gradient is None or weight.applied is None:
        return False
    before = {rank: holder.value.norm for holder in weight.gradient.holders for rank in holder.ranks}
    after = [holder for version in weight.applied.copies or [weight.applied] for holder in version.holders]
    factors = [holder.value.norm / before[rank] for holder in after for rank in holder.ranks if before.get(rank)]
    return bool(factors) and max(factors) > _SAME_FACTOR * min(factors)
