"""The account of one comparison: how finely each output, write, site and gradient was verified, or why it was not."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.exact import plain_outputs
from gradproof._compare.exact.formulas import FormulaResult
from gradproof._compare.exact.models import TapedWeight
from gradproof._compare.exact.precision import LocalError
from gradproof._compare.exact.shadows import Shadows
from gradproof._numerics import measures
from gradproof._numerics.tolerances import EXACT
from gradproof._numerics.tolerances.comparison import (
    BACKWARD_GROWTH,
    EXACT_GRADIENT,
    error_limit,
    honest_error,
    whole_gradient_limit,
)
from gradproof._report.coverage import BLIND, Coverage, Item, Part, Phase

ALLOWED = "allow= accepts its difference."
BEHIND_ALLOWED = "A difference that allow= accepts reaches it, and hides any other."
UNMATCHED = "It has no counterpart in the reference, so it is judged as a part of its parent."
ONLY_ZEROS = "It is zero in both models on these inputs, which tells nothing."
NO_EFFECT = "It differs, but not in a way that changes any output or gradient."
OTHER_CONVENTION = "It means something else in each model, as in a fold, and is judged by what comes of it."
NO_GRADIENT = "No gradient other than zero passes it on these inputs."
FROZEN = "It is frozen in one of the models."
BYPASSED = "Its output is changed in place before a difference, which may explain its gradient. Do that out of place."
UNEXPLAINED = "It differs, though no site could be shown to be at fault. Compare fewer sites with include=."


@dataclass(frozen=True)
class Account:
    """Enters what one search found out.

    Attributes:
        errors: Those of the real run, which is all that judges code outside torch.
        found: Every difference, allowed or not. The report marks those that became findings.
        no_backward: Why there was no backward to compare, if there was none.
        idle: Gets the pairs that differ without effect.
    """

    shadows: Shadows
    result: FormulaResult
    errors: list[LocalError]
    found: list[Discrepancy]
    is_allowed: Callable[[CallPair | None], bool]
    no_backward: str | None
    coverage: Coverage
    idle: list[CallPair] = field(default_factory=list)

    def enter_all(self) -> None:
        """First the results, then the sites and the gradients."""
        for tensor in self.shadows.root.outputs:
            self._output(tensor)
        self._plain_outputs()
        self._writes()
        pairs = {pair.candidate: pair for pair in self.shadows.root.walk()}
        for call in self.shadows.root.candidate.walk():
            if call in pairs:
                self._forward(pairs[call])
            else:
                self.coverage.skip([Item(Part.SITE, call.site, "forward")], UNMATCHED)
        trained = [each for each in self.shadows.models.candidate.tensors if each.trainable and self._is_ours(each)]
        if self.no_backward is None:
            self._backward(trained)
        else:
            enter = self.coverage.skip if torch.is_grad_enabled() else self.coverage.exclude
            items = [self._gradient_item(each) for each in trained] or [Item(Part.RUN, "", "backward")]
            enter(items, self.no_backward)

    def _is_ours(self, weight: TapedWeight) -> bool:
        """An included part knows the weights of the whole model."""
        return weight.ref is not None or not self.shadows.root.site

    def _unsettled(self, item: Item, pair: CallPair | None = None) -> None:
        """For what differs. Unless the user allowed that, a finding marks it, or stood in the way."""
        if pair is not None and self.is_allowed(pair):
            self.coverage.exclude([item], ALLOWED)
        elif not self.found:
            self.coverage.miss([item], UNEXPLAINED)
        elif all(self.is_allowed(each.pair) for each in self.found):
            self.coverage.exclude([item], BEHIND_ALLOWED)
        else:
            self.coverage.expect([item])

    def _without_effect(self, item: Item, pair: CallPair) -> None:
        self.coverage.skip([item], NO_EFFECT)
        self.idle.append(pair)

    def _is_faulty(self, pair: CallPair, phase: Phase) -> bool:
        return (pair, phase) in self._faulty

    @functools.cached_property
    def _faulty(self) -> set[tuple[CallPair | None, Phase]]:
        return {(each.pair, each.phase) for each in self.found}

    def _real_limit(self, pair: CallPair, gradient: bool) -> float:
        """The error that the real run may add within a pair."""
        within, eps = set(pair.walk()), measures.eps(self.shadows.precision)
        limits = [each.limit for each in self.errors if each.pair in within and each.tensor.gradient == gradient]
        return max(limits, default=error_limit(eps, honest_error(eps, None, gradient), 1, gradient))

    # The forward

    def _forward_resolution(self, pair: CallPair) -> float:
        allowed = self.result.forward.excused.get(pair, EXACT)
        return allowed if allowed < math.inf else self._real_limit(pair, gradient=False)

    def _output(self, tensor: TensorPair) -> None:
        item, forward = plain_outputs.item(self.shadows, tensor.name), self.result.forward
        has_fault = any(not self.is_allowed(fault.pair) for fault in forward.faults)
        if has_fault or (
            forward.errors[tensor] > EXACT
            and (tensor in forward.inherited or self._is_faulty(self.shadows.root, "forward"))
        ):
            self._unsettled(item)
        elif tensor in self.result.zeros:
            self.coverage.skip([item], ONLY_ZEROS)
        else:
            limits = [forward.errors[tensor], *map(self._forward_resolution, forward.excused)]
            self.coverage.verify([item], max(EXACT, *limits))

    def _plain_outputs(self) -> None:
        for each in self.result.plain:
            item = plain_outputs.item(self.shadows, each.name)
            if each.differs:
                self._unsettled(item)
            elif each.limit and not each.values.reference.any():
                self.coverage.skip([item], ONLY_ZEROS)
            else:
                self.coverage.verify([item], each.limit)

    def _writes(self) -> None:
        for write, site, error, limit in self.result.writes:
            if error <= limit:
                self.coverage.verify([write.item], limit)
            else:
                self._unsettled(write.item, site)

    def _forward(self, pair: CallPair) -> None:
        item, forward = Item(Part.SITE, pair.site, "forward"), self.result.forward
        error = max((forward.errors[tensor] for tensor in pair.outputs), default=0.0)
        if self._is_faulty(pair, "forward") or (error > EXACT and not forward.inherited.isdisjoint(pair.outputs)):
            self._unsettled(item, pair)
        elif pair in forward.excused:
            self.coverage.verify([item], self._forward_resolution(pair))
        elif error > EXACT and self._has_other_convention(pair):
            self.coverage.skip([item], OTHER_CONVENTION)
        elif error > EXACT:
            self._without_effect(item, pair)
        elif pair.outputs and self.result.zeros.issuperset(pair.outputs):
            self.coverage.skip([item], ONLY_ZEROS)
        elif pair.outputs:
            self.coverage.verify([item], EXACT)
        else:  # a root that returns no dense tensor
            self.coverage.verify([item], max([EXACT, *(each.limit for each in self.result.plain)]))

    def _has_other_convention(self, pair: CallPair) -> bool:
        return any(outer in self.result.forward.conventions for outer in pair.lineage())

    # The backward

    def _gradient_item(self, weight: TapedWeight) -> Item:
        is_argument = weight in self.shadows.models.candidate.arguments
        return Item(Part.ARGUMENT if is_argument else Part.WEIGHT, weight.name, "backward")

    def _backward(self, trained: list[TapedWeight]) -> None:
        readers = self._readers()
        self._backward_of_sites(readers)
        self._backward_of_weights(trained, readers)

    def _readers(self) -> dict[str, list[CallPair]]:
        """The sites that read each of the candidate's weights, by its name."""
        readers: dict[str, list[CallPair]] = {}
        for pair, site in self.shadows.weights.sites.items():
            for weight in [*(each.candidate for each in site.pairs), *site.spare.candidate]:
                readers.setdefault(weight.name, []).append(pair)
        return readers

    def _backward_of_sites(self, readers: dict[str, list[CallPair]]) -> None:
        gradients = self.result.gradients
        # A site such as an embedding has no gradient but that of its weights.
        agreeing = [
            pair for name, error in gradients.totals.items() if error <= EXACT for pair in readers.get(name, ())
        ]
        reached = {outer for pair in [*agreeing, *gradients.sites] for outer in pair.lineage()}
        for pair in self.shadows.root.walk():
            item = Item(Part.SITE, pair.site, "backward")
            if pair in reached or self._is_faulty(pair, "backward"):
                self._gradient(item, gradients.sites.get(pair, 0.0), [pair])
            else:
                self.coverage.skip([item], OTHER_CONVENTION if self._has_other_convention(pair) else NO_GRADIENT)

    def _backward_of_weights(self, trained: list[TapedWeight], readers: dict[str, list[CallPair]]) -> None:
        gradients = self.result.gradients
        pairs = {each.candidate: each for each in self.shadows.weights.pairs}
        for weight in trained:
            item, sites = self._gradient_item(weight), readers.get(weight.name, [self.shadows.root])
            if weight.name in gradients.totals:
                self._gradient(item, gradients.totals[weight.name], sites)
            elif weight in pairs and pairs[weight].layout is None:
                self._with_other_values(item, sites)
            elif weight in pairs and not pairs[weight].reference.trainable:
                self.coverage.skip([item], FROZEN)
            else:
                self.coverage.skip([item], UNMATCHED if weight not in pairs and weight.gets_gradient else NO_GRADIENT)

    def _with_other_values(self, item: Item, sites: list[CallPair]) -> None:
        if faulty := [pair for pair in sites if self._is_faulty(pair, "forward")]:
            self._unsettled(item, faulty[0])
        else:
            self.coverage.skip([item], OTHER_CONVENTION)

    def _gradient(self, item: Item, error: float, sites: list[CallPair]) -> None:
        """A gradient that the own code of some `sites` makes."""
        gradients = self.result.gradients
        faulty = [pair for pair in sites if self._is_faulty(pair, "backward") or self._is_faulty(pair, "forward")]
        limit = max(gradients.limits.get(pair, 0.0) for pair in sites)
        if error <= EXACT_GRADIENT and not (faulty and item.part is Part.SITE):
            self.coverage.verify([item], EXACT if error <= EXACT else EXACT_GRADIENT)
        elif faulty:
            self._unsettled(item, faulty[0])
        elif any(pair in gradients.bypassed for pair in sites):
            self.coverage.miss([item], BYPASSED)
        elif error <= limit < BLIND:
            self.coverage.verify([item], limit)
        else:
            self._gradient_without_limit(item, error, sites, hidden=limit >= BLIND)

    def _gradient_without_limit(self, item: Item, error: float, sites: list[CallPair], hidden: bool) -> None:
        """The shadow could not judge it. It is `hidden` by another difference, or by code outside torch."""
        is_opaque = self._has_opaque_code
        real_limit = max(self._real_limit(pair, gradient=True) for pair in sites) if is_opaque else 0.0
        measured = any(each.tensor.gradient and each.pair in sites and not each.too_large for each in self.errors)
        if is_opaque and (measured or error <= BACKWARD_GROWTH * real_limit):
            self.coverage.verify([item], real_limit if measured else max(real_limit, error))
        elif item.part is not Part.SITE and error <= (limit := whole_gradient_limit(custom_backward=True)):
            self.coverage.verify([item], limit)
        elif self._is_beside_a_convention(sites) and not self.found:
            self.coverage.skip([item], OTHER_CONVENTION)
        elif item.part is Part.SITE and not hidden and not self.found:
            self._without_effect(item, sites[0])
        else:
            self._unsettled(item)

    @functools.cached_property
    def _has_opaque_code(self) -> bool:
        if math.inf in self.result.forward.excused.values():
            return True
        return any(node.opaque for model in self.shadows.models for node in model.tape.nodes)

    def _is_beside_a_convention(self, sites: list[CallPair]) -> bool:
        """Whether some site lies in or around a convention, or is outside the flow of gradients that mean the same."""
        around = {outer for pair in self.result.forward.conventions for outer in pair.lineage()}
        return any(pair in around or pair not in self.result.flow or self._has_other_convention(pair) for pair in sites)
