"""Which node is at fault: the one at which the balance of `balance.py` breaks.

Along a direction, the change of a node's outputs weighted by the gradient that it got must equal the change of its
inputs weighted by the gradients that it returned. A node that merely passes on a wrong gradient keeps that balance,
and the imbalances of all nodes and edges add up to the gap of the whole. A few passes therefore judge them all.
"""

import math
from collections import defaultdict
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from gradproof._gradients.balance import Balance, Term, storing
from gradproof._gradients.step_search import DirectionalProbe
from gradproof._numerics import measures
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._numerics.tolerances.masks import MASK_LEVEL
from gradproof._run import memory, scratch
from gradproof._shadow.replay import Shift, Watch
from gradproof._shadow.tape import Buffer, Edge, Mark, Node, Ref

_TermMarks = tuple[Mark, Mark]


@dataclass(frozen=True, eq=False)
class Suspect:
    """A place that breaks the balance: a node, or with `edge` the way into one, where hooks run.

    Attributes:
        terms: What enters and leaves it. For a right gradient they sum to zero.
        imbalance: Their sum.
        relative_error: The imbalance as a share of the largest term.
    """

    node: Node
    edge: Edge | None
    terms: list[Term]
    imbalance: float
    relative_error: float

    @property
    def is_hook(self) -> bool:
        """Whether the gradient changes between two nodes, and not within one."""
        return self.edge is not None

    @property
    def inputs(self) -> list[Edge | None]:
        """The edges through which its error spreads."""
        return self.node.inputs if self.edge is None else [self.edge]


@dataclass(frozen=True)
class Blame:
    """Where a gap comes from.

    Attributes:
        suspects: In the order of the backward.
        inner_magnitude: The largest product of a value and its gradient on the way. If there is no suspect, rounding
            that value may have swallowed the step.
    """

    suspects: list[Suspect]
    inner_magnitude: float


@dataclass(eq=False)
class _Account:
    """The terms that must cancel at one node, or with `edge` on the way into one."""

    node: Node
    edge: Edge | None = None
    terms: list[Term] = field(default_factory=list)


@dataclass(frozen=True)
class _TermSlope:
    """One term along the probe's direction.

    Attributes:
        slope: The gradient times the central difference of the value, at the sharpest step.
        at_other_step: The same, at the step that confirmed the gap.
        change: The size that such a slope typically has.
        product: The norm of the gradient times the value, which is the scale of its rounding errors.
    """

    slope: float
    at_other_step: float
    change: float
    product: float


_UNMEASURED = _TermSlope(math.nan, math.nan, math.nan, math.nan)


def blame(balance: Balance, probe: DirectionalProbe) -> Blame:
    """Find the places that make the gap of a probe."""
    accounts = _open_accounts(balance)
    slopes = _term_slopes(balance, probe, {term.marks for account in accounts for term in account.terms})
    suspects = [suspect for account in accounts if (suspect := _audit(account, slopes, probe))]
    suspects = sorted(_without_cancelling_pairs(suspects), key=_position_in_backward)
    products = [slope.product for slope in slopes.values() if math.isfinite(slope.product)]
    return Blame(suspects, max(products, default=0.0))


def _audit(account: _Account, slopes: dict[_TermMarks, _TermSlope], probe: DirectionalProbe) -> Suspect | None:
    """The account as a suspect, if its terms fail to cancel in the same way at both steps."""
    signed = [(term.sign, slopes[term.marks]) for term in account.terms]
    imbalance = math.fsum(sign * term.slope for sign, term in signed)
    at_other_step = math.fsum(sign * term.at_other_step for sign, term in signed)
    change = max(term.change for _, term in signed)
    product = max(term.product for _, term in signed)
    if not tolerances.breaks_balance(imbalance, probe.threshold, change, product, probe.best.step):
        return None
    if not tolerances.gap_repeats(imbalance, at_other_step):
        return None
    relative_error = abs(imbalance) / change if change else 1.0
    return Suspect(account.node, account.edge, account.terms, imbalance, relative_error)


def _without_cancelling_pairs(suspects: list[Suspect]) -> list[Suspect]:
    return [
        suspect
        for suspect in suspects
        if not any(tolerances.cancel_out(suspect.imbalance, other.imbalance) for other in suspects)
    ]


def _position_in_backward(suspect: Suspect) -> float:
    return math.inf if suspect.node.leaf else suspect.node.backward.start


class _Ledger:
    """Books each gradient twice, with opposite signs: where it comes from, and where it goes.

    Attributes:
        by_node: Several nodes may share an account.
    """

    def __init__(self) -> None:
        self.by_node: dict[Node, _Account] = {}
        self.by_edge: dict[Edge, _Account] = {}

    def book_edge(self, edge: Edge, gradient: Mark, sign: int) -> None:
        """Book a gradient that enters an edge (1), or that leaves it for its node (-1)."""
        if edge.value is not None:
            self.by_edge.setdefault(edge, _Account(edge.node, edge)).terms.append(Term(edge.value, gradient, sign))

    def book_node(self, node: Node) -> None:
        """Add a node's terms to its balance: +1 for each gradient that it got, and -1 for each that it returned.

        Each gradient also counts, with the other sign, in the balance of the edge that it travels on.
        """
        account = self.by_node.setdefault(node, _Account(node))
        for number, gradient in node.grad_outputs.items():
            self.book_edge(Edge(node, number), gradient, -1)
            if number in node.outputs and not node.leaf:
                account.terms.append(Term(node.outputs[number], gradient, 1))
        for index, gradient in node.grad_inputs.items():
            self._book_returned(account, node.inputs[index], gradient)
        # A shared account is named after a custom node, as the likelier culprit.
        if node.custom and not account.node.custom:
            account.node = node

    def _book_returned(self, account: _Account, edge: Edge | None, gradient: Mark) -> None:
        if edge is None:
            return
        if edge.value is None:  # the tape lacks the value between the two nodes, so they answer together
            self._merge(account, edge.node)
            return
        self.book_edge(edge, gradient, 1)
        account.terms.append(Term(edge.value, gradient, -1))

    def _merge(self, account: _Account, node: Node) -> None:
        other = self.by_node.setdefault(node, account)
        if other is not account:
            account.terms += other.terms
            self.by_node.update({member: account for member, its in self.by_node.items() if its is other})


def _book_backward(balance: Balance) -> _Ledger:
    ledger = _Ledger()
    for output in balance.recording.outputs:
        if output.edge is not None:
            ledger.book_edge(output.edge, output.seed, 1)
    for node in reversed(balance.tape.nodes):
        ledger.book_node(node)
    for leaf in balance.recording.leaves:
        ledger.book_node(leaf.node)
    return ledger


def _open_accounts(balance: Balance) -> list[_Account]:
    """The accounts of all nodes and edges, but for those that are cut out, waived or lead to no checked leaf."""
    ledger = _book_backward(balance)
    cut_out = {ledger.by_node.get(node) for node in balance.cut_out}
    checked = {leaf.node for leaf in balance.recording.leaves}
    waived = {term.marks for term in balance.waived}
    of_nodes = [account for account in dict.fromkeys(ledger.by_node.values()) if account not in cut_out]
    of_edges = [account for account in ledger.by_edge.values() if not account.node.leaf or account.node in checked]
    return [account for account in of_nodes + of_edges if not _is_waived(account, waived)]


def _is_waived(account: _Account, waived: set[_TermMarks]) -> bool:
    return all(term.marks in waived for term in account.terms)


def _term_slopes(balance: Balance, probe: DirectionalProbe, terms: set[_TermMarks]) -> dict[_TermMarks, _TermSlope]:
    """Measure every term, with two forwards for each of two steps, and one backward."""
    known = balance.leaf_shifts(probe.direction) if probe.point.folds else {}
    values = {value for value, _ in terms if value.ref.buffer not in known}
    room = scratch.share_of_free(next(iter(probe.direction)).value.ref.buffer.device)
    meter = _SlopeMeter(known, room)
    for difference in probe.differences[:2]:
        step, ahead = difference.step, scratch.ShelvedDict[Mark](2 * room)
        balance.replay(probe.point, probe.direction, step, storing(ahead, values)).run(balance.tape.forward_end)
        watch: Watch = defaultdict(list, {mark: [partial(meter.difference, mark, step, ahead)] for mark in values})
        balance.replay(probe.point, probe.direction, -step, watch).run(balance.tape.forward_end)
    custom = [node for node in balance.tape.nodes if node.custom]
    watch = storing(probe.point.of_custom_nodes, [mark for node in custom for mark in node.gradients])
    for value, gradient in terms:
        watch[gradient].append(partial(meter.weigh, value, gradient))
    balance.replay(probe.point, {}, 0.0, watch).run()
    return meter.terms


class _SlopeMeter:
    """The listeners of those passes. They keep something of every activation, so they keep it in a narrow dtype.

    The slope of a weight needs no difference: it is that of the `known` shifts of its buffer.
    """

    def __init__(self, known: dict[Buffer, list[Shift]], room: int) -> None:
        self.terms: dict[_TermMarks, _TermSlope] = {}
        self._known = known
        self._shelf = scratch.Shelf(2 * room)
        self._slopes: defaultdict[Mark, list[scratch.Kept]] = defaultdict(list)
        self._sizes: dict[Mark, scratch.Kept] = {}

    def difference(self, value: Mark, step: float, ahead: MutableMapping[Mark, Tensor], behind: Tensor) -> None:
        """Take the central difference of a value, as the pass at `-step` reaches it."""
        behind = measures.dense(behind)
        narrow = torch.complex64 if behind.is_complex() else torch.float32
        slope = memory.empty(behind.shape, narrow, behind.device)
        for target, up, down in measures.pieces(slope, ahead.pop(value), behind):
            target.copy_(measures.finite((up - down).div_(2 * step)))
        self._slopes[value].append(self._shelf.put(slope))
        if value not in self._sizes:
            self._sizes[value] = self._shelf.put(_rounded_sizes(behind))

    def weigh(self, value: Mark, gradient_mark: Mark, gradient: Tensor) -> None:
        """Weigh the differences of a value by a gradient, as the backward reaches that."""
        gradient = measures.dense(gradient)
        if gradient.shape != value.ref.shape and not value.ref.buffer.whole:
            self.terms[value, gradient_mark] = _UNMEASURED
        elif value.ref.buffer in self._known:
            self.terms[value, gradient_mark] = self._of_weight(value.ref, gradient)
        else:
            self.terms[value, gradient_mark] = self._of_activation(value, gradient)

    def _of_activation(self, value: Mark, gradient: Tensor) -> _TermSlope:
        slope, at_other_step = (kept.tensor() for kept in self._slopes[value])
        if gradient.shape != slope.shape:
            return _UNMEASURED
        return _TermSlope(
            slope=measures.dot(gradient, slope),
            at_other_step=measures.dot(gradient, at_other_step),
            change=measures.norm(gradient) * measures.rms(slope),
            product=measures.product_norm(gradient, self._sizes[value].tensor()),
        )

    def _of_weight(self, ref: Ref, gradient: Tensor) -> _TermSlope:
        assert ref.buffer.initial is not None
        moved = memory.empty([ref.buffer.size], torch.float64, ref.buffer.device).zero_()
        for shift in self._known[ref.buffer]:
            shift.add_into(moved)
        slope = measures.dot(gradient, ref.view(moved))
        change = measures.norm(gradient) * measures.rms(ref.view(moved))
        return _TermSlope(slope, slope, change, measures.product_norm(gradient, ref.view(ref.buffer.initial)))


def _rounded_sizes(value: Tensor) -> Tensor:
    """The magnitude of each element that rounding may move. A mask is a constant, and is not rounded."""
    sizes = value.abs().bfloat16() if value.is_complex() else value.bfloat16().abs_()
    return sizes.masked_fill_(~(sizes < -MASK_LEVEL), 0)
