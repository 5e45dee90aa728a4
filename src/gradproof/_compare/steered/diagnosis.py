"""Why a site is wrong, as a `Discrepancy`. The first rule that applies wins."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gradproof._compare.discrepancy import Cause, Describable, Discrepancy, TensorName
from gradproof._compare.exact.faults import worst_element
from gradproof._compare.steered import attributes, blame, weights
from gradproof._compare.steered.blame import Fault
from gradproof._compare.steered.causes import (
    AddedStep,
    Advice,
    BadQuantisation,
    BadRange,
    Effect,
    Inaccurate,
    LostTrail,
    MissingWeights,
    NonFinite,
    OtherFormula,
    OtherWeights,
    SkippedStep,
    StrayCast,
    TrainMode,
    WrongFold,
)
from gradproof._compare.steered.sides import Sides
from gradproof._compare.steered.state import State
from gradproof._compare.steered.weight_faults import ChangedWeight, Guesser, Slip
from gradproof._numerics import measures, patterns
from gradproof._numerics.patterns import Relation
from gradproof._numerics.tolerances import shipped as rules
from gradproof._run import zero_weights
from gradproof._run.graph import Does, Node


@dataclass(frozen=True)
class Case:
    """What a rule looks at. Without `thorough` it may not run the reference again."""

    sides: Sides
    state: State
    fault: Fault
    effect: Effect
    thorough: bool
    formulas_agree: bool

    @property
    def noun(self) -> str:
        """What messages call the candidate."""
        return self.sides.sources.candidate.noun

    def blame(self, cause: Cause, *hints: Describable, names: tuple[str, ...] = (), **evidence: Any) -> Discrepancy:
        """The discrepancy, so far without its place."""
        return Discrepancy(cause, "forward", names=names, hints=hints, error=self.effect.error, evidence=evidence)


def diagnose(sides: Sides, state: State, fault: Fault, thorough: bool, formulas_agree: bool) -> Discrepancy:
    """The cause of a fault, with its evidence. `formulas_agree` if an exact search has found nothing."""
    case = Case(sides, state, fault, _effect(sides, fault), thorough, formulas_agree)
    found = next(filter(None, (rule(case) for rule in _RULES)), None) or _other_formula(case)
    evidence = {
        "tensor": case.effect.tensor.label,
        "error": min(fault.judgement.error, 1e30),
        "honest": fault.judgement.honest,
    }
    if not fault.is_lost:
        evidence |= worst_element(fault.values.candidate, fault.values.reference)
    return replace(found, evidence=evidence | dict(found.evidence))


def _effect(sides: Sides, fault: Fault) -> Effect:
    node, (expected, got) = sides.node(fault.point), fault.values
    is_own = node.site == fault.site or fault.is_lost
    tensor = TensorName(node.port or "output", node.child) if is_own else TensorName("output")
    is_float = expected.is_floating_point() and measures.all_finite(got) and measures.all_finite(expected)
    pattern = patterns.find(got, expected, ()) if is_float else None
    is_factor = pattern is not None and pattern.relation is Relation.SCALED and pattern.region is None
    return Effect(tensor, fault.judgement.error, pattern if is_factor else None)


def _non_finite(case: Case) -> Discrepancy | None:
    expected, got = case.fault.values
    count = int((~got.isfinite() & expected.isfinite()).sum())
    if not count:
        return None
    segment, stored = case.fault.judgement.segments.candidate, case.sides.candidate.stored
    born = blame.first_nan(case.sides, segment)
    before = segment if born is None else case.sides.candidate.segment(born.outputs[0], segment.starts)
    infinite = (name for name in before.stored if stored[name].itemsize > 1 and bool(stored[name].isinf().any()))
    node = None if born is None or born.port else born.name  # a torch module has no nodes that its user knows
    cause = NonFinite(case.noun, case.effect, count, node, next(infinite, None), case.fault.judgement.is_quantised)
    return case.blame(cause) if node is None else case.blame(cause, candidate=node)


def _train_mode(case: Case) -> Discrepancy | None:
    def trains(node: Node) -> bool:
        setting = node.settings.get("training")
        return Does.DRAWS in node.does or (setting is not None and setting.in_torch and "norm" in node.op.lower())

    node = next(filter(trains, case.fault.judgement.segments.candidate.nodes), None)
    if node is None or _reference_trains(case):
        return None
    return case.blame(TrainMode(case.noun, case.effect, node.name, case.sides.sources.candidate.advice_for_training))


def _reference_trains(case: Case) -> bool:
    """Only a norm with running statistics cares, since a reference that draws is not compared at all."""
    run = case.sides.reference.run
    modules = [] if run is None else [run.module(each.partition("#")[0]) for each in case.fault.sites]
    return any(each.settings.get("training") and each.settings.get("track_running_stats") for each in modules)


def _other_attribute(case: Case) -> Discrepancy | None:
    if _reference_trains(case):
        return case.blame(_general_cause(case), Advice.TRAINING)
    found = [] if case.fault.is_added or case.formulas_agree else attributes.differences(case.sides, case.fault)
    if not found:
        return None
    first = found[0]
    attribute = {"name": first.name, "got": first.got, "expected": first.expected}
    if case.sides.candidate.run is None and not case.sides.sources.candidate.names_modules_by_weights:
        return case.blame(_general_cause(case), *found[:2], candidate=first.node, attribute=attribute)
    return case.blame(_general_cause(case), *(replace(each, node="It") for each in found[:2]), attribute=attribute)


def _bad_quantisation(case: Case) -> Discrepancy | None:
    judgement = case.fault.judgement
    if not judgement.is_quantised or case.fault.is_lost:
        return None
    how = _how(case)
    word, form = None if how is None else how.how, format_of(case.sides, case.fault.point, case.state)
    cause = BadQuantisation(case.noun, case.effect, form, judgement.honest, word)
    names = tuple(each.name for each in judgement.quantised if isinstance(how, Slip) and how is not Slip.BIAS)
    may_overflow = judgement.roundings and any(
        each.form.bits == 8 and not each.form.float8 for each in judgement.quantised
    )
    hints = [how] if how is not None else [Advice.SATURATION] if may_overflow else []
    return case.blame(cause, *hints, names=names, how=word, format=form)


def _how(case: Case) -> BadRange | Slip | None:
    """A range is to blame if it explains the error. A result may also saturate because the weights are wrong."""
    judgement, guesser = case.fault.judgement, Guesser(case.sides, case.state, case.fault)
    clipping = sorted(filter(rules.is_clipping, judgement.roundings), key=lambda each: -each.clipped)
    for each in clipping:
        if guesser.is_saturated() or rules.may_explain(each.clip_error, judgement.error):
            return BadRange(each)
    for each in judgement.roundings:
        if (each.headroom or 1.0) > rules.MOST_HEADROOM and rules.may_explain(each.error, judgement.error):
            return BadRange(each)
    return guesser.slip(judgement.quantised[0].name) if judgement.quantised and case.thorough else None


def format_of(sides: Sides, point: str, state: State) -> str:
    """Such as "int8 with a scale for each channel, and quantised activations"."""
    judgement = state.judgements[point]
    forms = dict.fromkeys(each.form.describe(sides.reference.stored[each.name]) for each in judgement.quantised)
    return " and ".join([*forms, *(["quantised activations"] if judgement.roundings else [])])


def _wrong_fold(case: Case) -> Discrepancy | None:
    return case.blame(WrongFold(case.noun, case.effect, case.fault.folded)) if case.fault.folded else None


def _other_weights(case: Case) -> Discrepancy | None:
    if not case.thorough or case.fault.is_lost or case.fault.is_added:
        return None
    guesser = Guesser(case.sides, case.state, case.fault)
    found = guesser.changed_weights() or _misplaced(case, guesser)
    names = tuple(each.name for each in found)
    return case.blame(OtherWeights(case.noun, case.effect, tuple(found)), names=names) if found else None


def _misplaced(case: Case, guesser: Guesser) -> list[ChangedWeight]:
    """Such a weight has a counterpart with all the right values, so only its effect gives it away."""
    ours, theirs = case.fault.judgement.segments
    stored = weights.floats(case.sides.candidate, theirs)
    for name, weight in weights.floats(case.sides.reference, ours).items():
        match = weights.equal(weight, stored) if weight.ndim > 1 else None
        if match is not None and (how := guesser.misplacement(name)) is not None:
            return [ChangedWeight(name, match.value, how)]
    return []


def _stray_cast(case: Case) -> Discrepancy | None:
    values, declared = case.sides.candidate.values, case.fault.judgement.dtype
    for node in case.fault.nodes:
        dtype = values[node.outputs[0]].dtype if node.outputs[0] in values else declared
        if measures.is_coarser(dtype, declared) and case.effect.error <= rules.output_limit(measures.eps(dtype), ()):
            return case.blame(StrayCast(case.noun, case.effect, node.name, dtype), candidate=node.name)
    return None


def _skipped_step(case: Case) -> Discrepancy | None:
    if case.fault.judgement.segments.candidate.nodes or case.sides.only_moves(case.fault.point):
        return None
    value = case.state.matches[case.fault.point].value
    before = case.sides.candidate.producers.get(value)
    nearest = value if before is None else before.name if before.port is None else before.site
    return case.blame(SkippedStep(case.noun, case.effect), candidate=nearest)


def _added_step(case: Case) -> Discrepancy | None:
    if not case.fault.is_added:
        return None
    nodes = [node for node in case.fault.nodes if node.does is not Does.MOVES] or case.fault.nodes
    return case.blame(AddedStep(case.noun, case.effect, tuple(dict.fromkeys(node.op for node in nodes))))


def _general_cause(case: Case) -> Cause:
    judgement = case.fault.judgement
    if case.fault.is_lost:
        return LostTrail(case.noun, case.effect, case.sides.site(case.fault.point))
    kind = Inaccurate if case.formulas_agree else OtherFormula
    return kind(case.noun, case.effect, judgement.honest, judgement.dtype)


def _other_formula(case: Case) -> Discrepancy:
    hints: list[Describable] = []
    if "gelu" in case.fault.node.op.lower() and not case.formulas_agree:
        hints.append(Advice.GELU)
    if names := _missing_weights(case):
        hints.append(MissingWeights(names))
    return case.blame(_general_cause(case), *hints)


def _missing_weights(case: Case) -> list[str]:
    """Those for which the candidate has no room. An exporter drops a bias of zeros, and may join or reorder others."""
    ours, theirs = weights.without_counterpart(case.sides, case.fault.judgement.segments)
    room = max(sum(each.numel() for each in theirs.values() if each.numel() > 1), 1)
    lacking = {name: each for name, each in ours.items() if name in case.fault.node.inputs and each.numel() > room}
    return [name for name, each in lacking.items() if not (zero_weights.is_zero(each) or zero_weights.is_ones(each))]


_RULES: list[Callable[[Case], Discrepancy | None]] = [
    _non_finite,
    _train_mode,
    _skipped_step,
    _other_attribute,
    _bad_quantisation,
    _wrong_fold,
    _stray_cast,
    _other_weights,
    _added_step,
]
