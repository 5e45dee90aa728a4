"""Why a site is wrong, as a `Discrepancy`. The first rule that applies wins."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradproof._compare.discrepancy import Cause, Describable, Discrepancy, FixedWords, TensorName
from gradproof._compare.exact.faults import worst_element
from gradproof._compare.steered import attributes, blame, weights
from gradproof._compare.steered.blame import Fault
from gradproof._compare.steered.search import State
from gradproof._compare.steered.sides import Sides
from gradproof._compare.steered.weight_faults import ChangedWeight, Guesser, Slip
from gradproof._numerics import measures, patterns
from gradproof._numerics.patterns import Relation
from gradproof._numerics.quantisation import Rounding
from gradproof._numerics.tolerances import shipped as rules
from gradproof._report import Kind
from gradproof._report.words import amount, listing, percent
from gradproof._run import zero_weights
from gradproof._run.graph import Does, Node


@dataclass(frozen=True)
class Effect:
    """What is seen of a fault: `tensor` is off by `error`, or is a multiple of the right one."""

    tensor: TensorName
    error: float
    factor: patterns.Pattern | None = None

    def __str__(self) -> str:
        return f"{self.tensor} {f'is off by {amount(self.error)}' if self.factor is None else self.factor.describe()}"


@dataclass(frozen=True)
class Shipped(Cause):
    """A cause in a model that messages call `noun`."""

    noun: str
    effect: Effect


@dataclass(frozen=True)
class OtherFormula(Shipped):
    """The general cause."""

    kind = Kind.DIFFERENT_CODE
    honest: float
    dtype: torch.dtype

    def describe(self) -> str:
        cost = f"{measures.dtype_name(self.dtype)} explains {amount(self.honest)}"
        rounding = "in exact arithmetic" if self.dtype == torch.float64 else f"where {cost}"
        return f"This site is computed differently in {self.noun}: on the same inputs {self.effect}, {rounding}."


@dataclass(frozen=True)
class Inaccurate(Shipped):
    """The formula is right in float64, and the real run is not."""

    kind = Kind.LOST_PRECISION
    honest: float
    dtype: torch.dtype

    def describe(self) -> str:
        return (
            f"The formula is the same, but in {self.noun} {self.effect}, where {measures.dtype_name(self.dtype)} "
            f"explains {amount(self.honest)}. Use a more stable form, or a wider dtype here."
        )


@dataclass(frozen=True)
class StrayCast(Shipped):
    """A node rounds below the precision that the model declares."""

    kind = Kind.LOST_PRECISION
    node: str
    dtype: torch.dtype

    def describe(self) -> str:
        return (
            f"In {self.noun}, {self.node} rounds to {measures.dtype_name(self.dtype)} where the reference does not, so "
            f"{self.effect}."
        )


@dataclass(frozen=True)
class AddedStep(Shipped):
    """The right value is there, and is then changed."""

    kind = Kind.DIFFERENT_CODE
    ops: tuple[str, ...]

    def describe(self) -> str:
        return (
            f"The right value is computed here, but {self.noun} then applies {listing(self.ops)}, and the reference "
            f"does not. That changes it by {amount(self.effect.error)}."
        )

    def signature(self) -> Hashable:
        return self.ops


@dataclass(frozen=True)
class LostTrail(Shipped):
    """No value of the candidate answers to the site's result, or to those after it."""

    kind = Kind.DIFFERENT_CODE
    shows_at: str

    def describe(self) -> str:
        return (
            f"Up to this site the two agree. Its result is nowhere in {self.noun}, and at {self.shows_at or 'the root'} "
            f"{self.effect}."
        )


@dataclass(frozen=True)
class TrainMode(Shipped):
    """The candidate draws random numbers, or uses the batch's statistics."""

    kind = Kind.DIFFERENT_CODE
    node: str
    advice: str

    def describe(self) -> str:
        return f"In {self.noun}, {self.node} is still in train mode, and the values are {amount(self.effect.error)} off. {self.advice}"


@dataclass(frozen=True)
class NonFinite(Shipped):
    """NaN or infinity, where the reference has numbers."""

    kind = Kind.NON_FINITE_VALUE
    count: int
    node: str | None
    infinite_constant: str | None
    is_quantised: bool

    def describe(self) -> str:
        words = f"In {self.noun}, {self.effect.tensor} has {self.count:,} NaN or infinite values, and in the reference none."
        if self.node is not None:
            words += f" The first NaN comes from {self.node}."
        if self.is_quantised:
            return f"{words} Look for a scale of 0, which a row of zeros gets, such as that of the padding token."
        if self.infinite_constant is None:
            return f"{words} Compute this site in a wider dtype if it overflows."
        return f"{words} The constant {self.infinite_constant} is infinite: for a mask, use the dtype's lowest number."


@dataclass(frozen=True)
class WrongFold(Shipped):
    """Two layers were made one, and that is not what they compute together."""

    kind = Kind.DIFFERENT_WEIGHTS
    sites: tuple[str, ...]

    def describe(self) -> str:
        return (
            f"{' and '.join(self.sites)} are folded into one layer in {self.noun}, but that is not what the two compute "
            f"together: {self.effect}. For a BatchNorm, with s = gamma / sqrt(running_var + eps), the fold's weight is "
            "s * weight and its bias s * (bias - running_mean) + beta."
        )


@dataclass(frozen=True)
class OtherWeights(Shipped):
    """With the candidate's tensors, the reference gives the candidate's result."""

    kind = Kind.DIFFERENT_WEIGHTS
    weights: tuple[ChangedWeight, ...]

    def describe(self) -> str:
        first = self.weights[0]
        name = first.name if first.stored == first.name else f"{first.stored}, which stands for {first.name},"
        return f"In {self.noun}, {name} {first.pattern.describe()}, so {self.effect}. Convert the weights again."

    def signature(self) -> Hashable:
        return re.sub(r"\d+", "", self.weights[0].name), self.weights[0].pattern.relation


@dataclass(frozen=True)
class BadQuantisation(Shipped):
    """A quantised layer loses much more than its format must."""

    kind = Kind.WRONG_QUANTISATION
    form: str
    honest: float
    how: str | None

    def describe(self) -> str:
        return (
            f"This layer loses more than its format must: {self.effect}, where {self.form} costs {amount(self.honest)} "
            "on these weights and inputs."
        )

    def signature(self) -> Hashable:
        return self.how


@dataclass(frozen=True)
class OtherOutputs(Cause):
    """The outputs cannot be paired. Each side's are listed with their shapes."""

    kind = Kind.WRONG_SHAPE
    noun: str
    ours: str
    theirs: str

    def describe(self) -> str:
        return (
            f"The reference returns {self.ours}, and {self.noun} {self.theirs}. If only a part of the model was "
            "converted, pass that part as the reference."
        )


@dataclass(frozen=True)
class BadRange:
    """The range of an activation's quantiser does not suit its values."""

    rounding: Rounding

    @property
    def how(self) -> str:
        """The word for `evidence["how"]`."""
        return "clipped" if rules.is_clipping(self.rounding) else "too coarse"

    def describe(self) -> str:
        """The sentence."""
        advice = "Calibrate again, with this checkpoint and with inputs like these."
        if rules.is_clipping(self.rounding):
            return f"{percent(self.rounding.clipped)} of its activations are clipped. {advice}"
        return f"The range of its activations is {self.rounding.headroom:.0f} times wider than these need. {advice}"


@dataclass(frozen=True)
class MissingWeights:
    """The candidate has nothing for some of the site's weights."""

    names: list[str]

    def describe(self) -> str:
        """The sentence."""
        return f"Nothing there has the values of {listing(self.names)}."


class Advice(FixedWords):
    """What to try."""

    GELU = "GELU has an exact form and a tanh approximation, and torch's default is not JAX's: check approximate=."
    TRAINING = "The reference is in train mode here: call .eval() on it."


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

    node = next(filter(trains, case.fault.nodes), None)
    if node is None or _reference_trains(case):
        return None
    return case.blame(TrainMode(case.noun, case.effect, node.name, case.sides.sources.candidate.advice_for_training))


def _reference_trains(case: Case) -> bool:
    """Only a norm with running statistics cares, since a reference that draws is not compared at all."""
    run = case.sides.reference.run
    modules = (
        [] if run is None else [run.module(each.partition("#")[0]) for each in case.fault.folded or (case.fault.site,)]
    )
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
    how: BadRange | Slip | None = _bad_range(judgement.roundings)
    if how is None and judgement.quantised and case.thorough:
        how = Guesser(case.sides, case.state, case.fault).slip(judgement.quantised[0].name)
    word = None if how is None else how.how
    form = format_of(case.sides, case.fault.point, case.state)
    cause = BadQuantisation(case.noun, case.effect, form, judgement.honest, word)
    names = tuple(each.name for each in judgement.quantised)
    return case.blame(cause, *filter(None, [how]), names=names, how=word, format=form)


def _bad_range(roundings: list[Rounding]) -> BadRange | None:
    """A result that saturates may only follow from wrong weights, so a quantiser that saw its values comes first."""
    clipping = [each for each in roundings if rules.is_clipping(each)]
    too_wide = [each for each in roundings if (each.headroom or 1.0) > rules.MOST_HEADROOM]
    return next(map(BadRange, sorted(clipping, key=lambda each: -each.clipped) + too_wide), None)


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
    found = guesser.changed_weights() or _transposed(case, guesser)
    names = tuple(each.name for each in found)
    return case.blame(OtherWeights(case.noun, case.effect, tuple(found)), names=names) if found else None


def _transposed(case: Case, guesser: Guesser) -> list[ChangedWeight]:
    """Such a weight has a counterpart with all the right values, so only its effect gives it away."""
    ours, theirs = case.fault.judgement.segments
    stored = weights.floats(case.sides.candidate, theirs)
    for name, weight in weights.floats(case.sides.reference, ours).items():
        match = weights.equal(weight, stored) if weight.ndim > 1 else None
        if match is not None and guesser.is_transposed(name):
            return [ChangedWeight(name, match.value, patterns.Pattern(Relation.TRANSPOSED))]
    return []


def _stray_cast(case: Case) -> Discrepancy | None:
    values, declared = case.sides.candidate.values, case.fault.judgement.dtype
    for node in case.fault.nodes:
        dtype = values[node.outputs[0]].dtype if node.outputs[0] in values else declared
        if measures.is_coarser(dtype, declared) and case.effect.error <= rules.output_limit(measures.eps(dtype), ()):
            return case.blame(StrayCast(case.noun, case.effect, node.name, dtype), candidate=node.name)
    return None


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
    lacking = weights.without_counterpart(case.sides, case.fault.judgement.segments).reference
    # An exporter drops a bias of zeros and a gain of ones.
    plain = {name for name, each in lacking.items() if zero_weights.is_zero(each) or zero_weights.is_ones(each)}
    names = [
        name for name in case.fault.node.inputs if name in lacking and name not in plain and lacking[name].numel() > 1
    ]
    if names and not case.fault.judgement.is_quantised:
        hints.append(MissingWeights(names))
    return case.blame(_general_cause(case), *hints)


_RULES: list[Callable[[Case], Discrepancy | None]] = [
    _non_finite,
    _train_mode,
    _other_attribute,
    _bad_quantisation,
    _wrong_fold,
    _stray_cast,
    _other_weights,
    _added_step,
]
