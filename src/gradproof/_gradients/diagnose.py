"""Turns the places that break the balance into findings: which tensors, which element, and why."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._gradients import bisection, nodes, second_opinion, stale_values
from gradproof._gradients.balance import Balance
from gradproof._gradients.bisection import WrongElement
from gradproof._gradients.localize import Suspect
from gradproof._gradients.point import Variable
from gradproof._gradients.second_opinion import WrongInputGradient
from gradproof._gradients.verdict import FormulaVerdict
from gradproof._numerics import measures, patterns
from gradproof._numerics.patterns import Pattern, Region, Relation, Shapes
from gradproof._report import Finding, Kind
from gradproof._report.words import percent
from gradproof._run.frames import Line
from gradproof._shadow.evidence import node_evidence
from gradproof._shadow.recording import upstream
from gradproof._shadow.tape import Edge, Node, Tape

_AS_GOOD_AS_ZERO = 1e-6
"""One number beside another is worded as zero below this ratio."""

_SOLVER_TOLERANCE = 1e-3
"""Below this relative error, the message says that an iterative forward may have stopped early."""

_FAR_WORSE = 3
"""One fault has about the same size at each of its calls. A call whose error is this many times larger is shown."""

_FACTOR_DECIMALS = ((1.0095, 2), (1.0005, 4), (1.0, 6))
"""From which size on two factors are told apart by how many decimals. A message shows as many."""

_ADVICE = (
    " Check it against the derivative of the forward. If it is deliberate, as in a straight-through estimator, pass "
    "the site or the source shown here to allow=."
)


class _Culprit(Enum):
    """What kind of code a group of suspects stands for."""

    HOOK = auto()
    WRONG_BACKWARD = auto()
    """A custom backward that the second opinion finds wrong too."""
    STALE_VALUES = auto()
    """Torch's own backward, which is right when the second opinion applies it afresh."""
    OTHER_NODE = auto()


@dataclass(frozen=True)
class _WrongFactor:
    """A constant factor in a gradient, rounded so that the calls of one faulty backward compare equal."""

    size: float
    too_large: bool
    negative: bool
    region: Region | None


@dataclass(frozen=True)
class _SuspectKey:
    """Suspects with the same key make one finding. One piece of code may be wrong by two factors, and make two."""

    culprit: _Culprit
    name: str | None = None
    line: Line | None = None
    factor: _WrongFactor | None = None


@dataclass(frozen=True)
class _GradientSymptom:
    """How a fault shows in the variables' gradients. `cause` finishes the sentence "The gradient ..."."""

    variables: list[Variable]
    evidence: dict[str, Any]
    cause: str


def findings(balance: Balance, verdict: FormulaVerdict, suspects: list[Suspect], shapes: Shapes) -> list[Finding]:
    """One finding for each faulty piece of code, however many times it runs, or one with no place if there is none.

    `shapes` are those of the arguments, whose sizes may explain a stray factor.
    """
    diagnosis = _GapDiagnosis(balance, verdict, suspects, shapes)
    if not suspects:
        return [diagnosis.unlocated_finding()]
    groups: dict[_SuspectKey, list[Suspect]] = {}
    for suspect in suspects:
        groups.setdefault(diagnosis.key(suspect), []).append(suspect)
    return [diagnosis.finding(key.culprit, diagnosis.worst_in_front(group)) for key, group in groups.items()]


class _GapDiagnosis:
    """A failed verdict, with the second opinion on the whole gradient and on each suspected custom backward."""

    def __init__(self, balance: Balance, verdict: FormulaVerdict, suspects: list[Suspect], shapes: Shapes) -> None:
        self._balance = balance
        self._tape = balance.tape
        self._verdict = verdict
        self._point = verdict.probe.point
        self._shapes = shapes
        self._opinion = second_opinion.on_all(balance, self._point)
        self._disputed = set(self._opinion.disputed)
        custom = [each.node for each in suspects if each.node.custom and each.node.forward and not each.is_hook]
        self._wrong_inputs = second_opinion.wrong_input_gradients(balance, self._point, custom)

    def key(self, suspect: Suspect) -> _SuspectKey:
        """Which finding a suspect belongs to."""
        node = suspect.node
        if suspect.is_hook:
            return _SuspectKey(_Culprit.HOOK, line=_hook_line(self._tape, suspect))
        line = node.defined_at or node.place.line
        if node in self._wrong_inputs:
            first = self._wrong_inputs[node][0]
            factor = _wrong_factor(patterns.find(first.got, first.expected, ()))
            return _SuspectKey(_Culprit.WRONG_BACKWARD, node.name, line, factor)
        if not node.custom and self._disputed.intersection(self._variables_behind(node.inputs)):
            return _SuspectKey(_Culprit.STALE_VALUES)
        return _SuspectKey(_Culprit.OTHER_NODE, node.name, line)

    def worst_in_front(self, group: list[Suspect]) -> list[Suspect]:
        """The first suspect of a group stands for all, so it must not hide one that is far worse."""
        worst = max(group, key=self._error_at)
        if self._error_at(worst) <= _FAR_WORSE * self._error_at(group[0]):
            return group
        return [worst, *(suspect for suspect in group if suspect is not worst)]

    def _error_at(self, suspect: Suspect) -> float:
        """By the second opinion, since the error along one random direction varies too much by chance."""
        errors = [
            measures.distance(wrong.got, wrong.expected) / (measures.norm(wrong.expected) or measures.norm(wrong.got))
            for wrong in self._wrong_inputs_of(suspect)
        ]
        return max(errors, default=0.0)

    def unlocated_finding(self) -> Finding:
        """The finding for a gap that no node answers for."""
        symptom = self._symptom(self._balance.variables, None)
        return Finding(
            kind=Kind.WRONG_GRADIENT,
            message=f"The gradient {symptom.cause}{self._only_at_point_words()}.",
            names=self._leaf_names(symptom.variables),
            phase="backward",
            evidence=symptom.evidence | {"cause": symptom.cause},
        )

    def finding(self, culprit: _Culprit, group: list[Suspect]) -> Finding:
        """The finding for suspects with the same key. The first of them stands for all."""
        first = group[0]
        symptom = self._symptom(self._variables_behind(self._spoiled_edges(group)), first)
        names = self._leaf_names(symptom.variables)
        if culprit is _Culprit.STALE_VALUES:
            message, line = stale_values.explain(self._tape, first.node)
        else:
            message = f"{self._opening_words(first, names)} {symptom.cause}{self._only_at_point_words()}."
            message += self._closing_words(group)
            line = self._line(first)
        about_nodes = {} if first.node.leaf else node_evidence([suspect.node for suspect in group])
        return Finding(
            kind=Kind.WRONG_GRADIENT,
            message=message,
            site=_site(self._tape, first.node),
            names=names,
            phase="backward",
            source=nodes.as_source(line),
            evidence=symptom.evidence | about_nodes | {"cause": symptom.cause},
        )

    def _wrong_inputs_of(self, suspect: Suspect | None) -> list[WrongInputGradient]:
        if suspect is None or suspect.is_hook:
            return []
        return self._wrong_inputs.get(suspect.node, [])

    def _spoiled_edges(self, group: list[Suspect]) -> list[Edge | None]:
        """The edges that may carry the error. For the first suspect, the second opinion narrows them down."""
        first, *others = group
        edges: list[Edge | None] = [wrong.edge for wrong in self._wrong_inputs_of(first)]
        return (edges or first.inputs) + [edge for suspect in others for edge in suspect.inputs]

    def _variables_behind(self, edges: list[Edge | None]) -> list[Variable]:
        reached = upstream(edges)
        return [variable for variable in self._balance.variables if variable.node in reached]

    def _symptom(self, candidates: list[Variable], suspect: Suspect | None) -> _GradientSymptom:
        """Which of the candidates have a wrong gradient, and how."""
        shapes = [*self._shapes, *_input_shapes(suspect)]
        disputed = [variable for variable in candidates if variable in self._disputed]
        if disputed:
            return self._symptom_by_second_opinion(disputed, suspect, shapes)
        return self._symptom_by_bisection(candidates or self._balance.variables, shapes)

    def _symptom_by_second_opinion(
        self, disputed: list[Variable], suspect: Suspect | None, shapes: Shapes
    ) -> _GradientSymptom:
        wrong_inputs = self._wrong_inputs_of(suspect)
        shown = self._plainest(disputed, wrong_inputs)
        expected = self._opinion.whole(shown)
        got = self._point.gradient(shown)
        if got is None:
            got = torch.zeros_like(expected)
        evidence = {"tensor": shown.name, **measures.worst_element(got, expected)}

        if suspect is None or not wrong_inputs:
            return _GradientSymptom(
                disputed, evidence, patterns.find(got, expected, shapes, _indices(suspect)).describe()
            )
        # The pattern is clearest right at the node, before later ones mix the elements.
        at_node = wrong_inputs[0]
        pattern = patterns.find(at_node.got, at_node.expected, shapes, _indices(suspect))
        cause = pattern.describe()
        if at_node.got.is_complex() and _lacks_conjugates(self._tape, suspect.node, pattern):
            cause += "; a complex backward needs conjugates, and this one takes none"
        return _GradientSymptom(disputed, evidence, cause)

    def _symptom_by_bisection(self, candidates: list[Variable], shapes: Shapes) -> _GradientSymptom:
        probe = self._verdict.probe
        gaps = bisection.gaps_by_variable(self._balance, probe, candidates)
        worst = max(gaps, key=lambda variable: abs(gaps[variable]))
        wrong = [variable for variable, gap in gaps.items() if variable is worst or abs(gap) > probe.threshold]
        element = bisection.wrong_element(self._balance, probe, worst, gaps[worst])
        return _GradientSymptom(wrong, {"tensor": worst.name, **element.evidence()}, _describe_element(element, shapes))

    def _plainest(self, disputed: list[Variable], wrong_inputs: list[WrongInputGradient]) -> Variable:
        """The variable that shows the fault most plainly: the node's own input, or the leaf that is furthest off."""
        input_nodes = {wrong.edge.node for wrong in wrong_inputs}
        for variable in disputed:
            if variable.node in input_nodes:
                return variable
        errors = {variable: self._opinion.relative_error(variable) for variable in disputed}
        worst = max(disputed, key=lambda variable: (variable.node.leaf, errors[variable]))
        # To fetch a folded gradient takes two more passes, so one that is at hand will do if it is nearly as plain.
        at_hand = [each for each in disputed if each.node.leaf and not self._opinion.expected[each].is_folded]
        as_plain = [each for each in at_hand if errors[each] >= errors[worst] / _FAR_WORSE]
        return max(as_plain, key=errors.__getitem__, default=worst)

    def _leaf_names(self, wrong: list[Variable]) -> tuple[str, ...]:
        """The leaves with a wrong gradient. A node that was cut out hands one on to the leaves behind it."""
        reached = {variable.node for variable in wrong}
        reached |= upstream(edge for variable in wrong for edge in variable.node.inputs)
        return tuple(leaf.name for leaf in self._balance.recording.leaves if leaf.node in reached)

    def _line(self, suspect: Suspect) -> Line | None:
        if suspect.is_hook:
            return _hook_line(self._tape, suspect)
        wrong_inputs = self._wrong_inputs_of(suspect)
        return nodes.gradient_line(self._tape, suspect.node, wrong_inputs[0].edge if wrong_inputs else None)

    def _opening_words(self, suspect: Suspect, names: tuple[str, ...]) -> str:
        """The message up to its cause."""
        node = suspect.node
        if suspect.is_hook:
            receiver = names[0] if node.leaf and names else node.name
            return f"A hook changes the gradient on its way into {receiver}, so that it"
        if not node.custom:
            return f"The gradient through torch's own {node.name}"
        wrong_inputs = self._wrong_inputs_of(suspect)
        input_count = sum(edge is not None for edge in node.inputs)
        if wrong_inputs and input_count > 1:
            return f"The gradient that {node.name} returns for its input {node.inputs.index(wrong_inputs[0].edge)}"
        return f"The gradient that {node.name} returns"

    def _only_at_point_words(self) -> str:
        if self._verdict.only_at_point:
            return "; it is correct at inputs close to these, so look at how exact zeros and equal values are handled"
        return ""

    def _closing_words(self, group: list[Suspect]) -> str:
        if len(group) > 1:
            return f" It runs {len(group)} times, and the element shown has the effect of them all."
        error = group[0].relative_error
        if error < _SOLVER_TOLERANCE and nodes.iterates(self._tape, group[0].node):
            return f" The error is about {error:.0e}, which may be the tolerance of the forward's solver."
        return _ADVICE if group[0].node.custom and not group[0].is_hook else ""


def _wrong_factor(pattern: Pattern) -> _WrongFactor | None:
    """The factor by which a gradient is too large or too small, if that is its pattern."""
    only_the_sign = round(pattern.factor, 4) == -1
    if pattern.relation is not Relation.SCALED or only_the_sign:
        return None
    magnitude = abs(pattern.factor)
    size = max(magnitude, 1 / magnitude)
    decimals = next(decimals for least, decimals in _FACTOR_DECIMALS if size >= least)
    return _WrongFactor(round(size, decimals), magnitude > 1, pattern.factor < 0, pattern.region)


def _lacks_conjugates(tape: Tape, node: Node, pattern: Pattern) -> bool:
    """Whether a complex backward takes no conjugate, and no simpler pattern explains its error."""
    if pattern.relation not in (Relation.UNRELATED, Relation.SCALED_BY_SLICE):
        return False
    ops = tape.ops(node.backward)
    return not any("conj" in str(op.func) or any(ref.conj for ref in op.reads) for op in ops)


def _describe_element(element: WrongElement, shapes: Shapes) -> str:
    """Finish the sentence "The gradient ..." from one element alone."""
    if abs(element.got) <= _AS_GOOD_AS_ZERO * abs(element.expected):
        return "is zero in places where the result does change with the input"
    if abs(element.expected) <= _AS_GOOD_AS_ZERO * abs(element.got):
        return "is not zero in places where the result does not change with the input"
    ratio = complex(element.got / element.expected)
    if ratio.real and abs(ratio.imag) < _AS_GOOD_AS_ZERO:
        # One element is always off by some factor, so that is worth naming only if a size explains it.
        pattern = patterns.scaled(ratio.real, shapes)
        if pattern.has_explaining_size:
            return pattern.describe()
    return f"is off by {percent(abs(ratio - 1))} in the element shown"


def _site(tape: Tape, node: Node) -> str | None:
    """The call site of a node. A hook on a leaf counts as being where the leaf is first used."""
    if not node.leaf:
        return node.place.site
    return next((user.place.site for user in tape.nodes if Edge(node, 0) in user.inputs), None)


def _hook_line(tape: Tape, suspect: Suspect) -> Line | None:
    arrived = [term.gradient for term in suspect.terms if term.sign < 0]
    return nodes.hook_line(tape, suspect.node, arrived)


def _input_shapes(suspect: Suspect | None) -> Shapes:
    if suspect is None:
        return []
    values = [edge.value for edge in suspect.inputs if edge is not None and edge.value is not None]
    return [("its input", value.ref.shape) for value in values]


def _indices(suspect: Suspect | None) -> list[Tensor]:
    """The integer arguments of a custom forward, which may address the wrong rows."""
    if suspect is None or suspect.node.recall is None:
        return []
    tensors = [arg for arg in suspect.node.recall.args if isinstance(arg, Tensor)]
    return [tensor for tensor in tensors if tensor.dtype in (torch.int32, torch.int64) and _torch.is_dense(tensor)]
