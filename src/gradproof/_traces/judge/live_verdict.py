"""From the errors that a live reference measured in a trace, to the first cause."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from gradproof._compare import compare, settings
from gradproof._compare.alignment import CallPair, WeightPair
from gradproof._compare.diagnosis import diagnose
from gradproof._compare.discrepancy import Cause, Discrepancy, TensorName
from gradproof._compare.drift import culprits, items, weights
from gradproof._compare.drift.items import Reason
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.exact import own_code
from gradproof._compare.exact.faults import Excess
from gradproof._compare.exact.precision import LocalError
from gradproof._compare.mismatch import Mismatch, Symptom
from gradproof._compare.site_table import SiteError
from gradproof._numerics.tolerances.drift import may_be_rerouting
from gradproof._report import Finding, GradproofError, Kind, ReportBuilder
from gradproof._report.coverage import Item, Part
from gradproof._run import sites
from gradproof._run.distance import distance
from gradproof._run.values import Value
from gradproof._shadow.tape import Mark
from gradproof._traces.judge import padding
from gradproof._traces.judge.live_inputs import Arguments


@dataclass(frozen=True)
class InexactOutput(Cause):
    """A stored tensor is further from the exact one than rounding explains."""

    kind = Kind.DIFFERENT_CODE
    symptom: Symptom

    def describe(self) -> str:
        return f"On the same inputs and weights, {self.symptom}."


class InexactGradient(InexactOutput):
    """The same for a gradient."""

    kind = Kind.DIFFERENT_GRADIENT


@dataclass(frozen=True)
class NoGradient(Cause):
    """The backward reaches a weight only in the reference."""

    kind = Kind.DIFFERENT_GRADIENT
    name: str

    def describe(self) -> str:
        return f"{self.name} gets no gradient."


class Verdict:
    """The local errors of one micro-batch at some `pairs`. Random draws repeat only on the `same_device`.

    `real` is false at the positions that are padding, if there are any.
    """

    def __init__(
        self,
        step: StepComparison,
        pairs: list[CallPair],
        errors: list[LocalError],
        same_device: bool,
        real: Tensor | None,
    ) -> None:
        self._step, self._errors, self._same_device, self._real = step, errors, same_device, real
        self._pairs = {pair.reference: pair for pair in pairs}
        self._site_names = {call.site: pair.site for call, pair in self._pairs.items()}
        self._weight_names = {each.reference.name: each.name for each in step.weights}
        self._faults = [each for each in errors if each.too_large and self._excuse(each) is None]

    def report_on(self, builder: ReportBuilder) -> None:
        """What agreed and how finely, and what could not be judged."""
        for each in self._errors:
            if not each.too_large or self._is_at_padding(each):
                self._account_for(each)
            if each.too_large and (excuse := self._excuse(each)) is not None:
                builder.note(excuse)
                self._step.coverage.skip(self._items(each), excuse)

    def _account_for(self, error: LocalError) -> None:
        """A gradient that is zero shows nothing, and nor does an output that is empty or all NaN."""
        step, name, outputs = self._step, error.tensor, self._pair_of(error).candidate.outputs
        if name.gradient and not any(port.gets_gradient for port in outputs.values()):
            step.coverage.skip(self._items(error), Reason.ZERO_GRADIENT)
        elif outputs and all(port.value.count <= port.value.non_finite for port in outputs.values()):
            step.coverage.expect(
                self._items(error) if items.is_outermost(self._pair_of(error)) else [], Reason.NOTHING_FINITE
            )
        else:
            step.agreed(self._items(error), min(error.error, error.limit), error.limit)

    def _items(self, error: LocalError) -> list[Item]:
        pair, name = self._pair_of(error), self._as_candidate_names_it(error.tensor)
        found = [items.of_site(pair, "backward" if name.gradient else "forward")]
        if name.gradient and name.name in self._weight_names.values():
            found.append(Item(Part.WEIGHT, name.name, "backward"))
        elif not name.gradient and name.child is None and items.is_outermost(pair):
            own = [each.name for each in pair.outputs if each.reference is pair.reference.outputs.get(name.name)]
            found += [items.of_output(pair.site, each) for each in own]
        return found

    def _is_at_padding(self, error: LocalError) -> bool:
        """Whether a tensor is wrong only at padded positions, and no gradient comes back to those."""
        if self._real is None or error.values is None or error.tensor.gradient:
            return False
        pair, (exact, stored) = self._pair_of(error), error.values
        mask = padding.spread(self._real, list(exact.shape))
        if mask is None or any(padding.is_read(port, self._real) for port in pair.candidate.outputs.values()):
            return False
        ours, theirs = (Value.of(each.cpu().masked_fill(~mask, 0)) for each in (exact, stored))
        return ours.non_finite == theirs.non_finite and distance(ours, theirs).relative <= error.limit

    def site_errors(self) -> list[SiteError]:
        """For the table of sites."""
        forward = [each for each in self._errors if not each.tensor.gradient]
        return [SiteError(self._pair_of(each).site, each.error, each.honest) for each in forward]

    def forward_fault(self) -> Discrepancy | None:
        """The first in the order of execution."""
        first = min((each for each in self._faults if not each.tensor.gradient), key=_position, default=None)
        if first is None:
            return None
        mismatch = self._mismatch(first)
        return diagnose(mismatch, InexactOutput(mismatch.symptom))

    def backward_fault(self) -> Discrepancy | None:
        """The first in the order of the backward. A site around a faulty one only inherits its fault."""
        around = {outer for each in self._faults for outer in each.pair.ancestors()}
        innermost = [each for each in self._faults if each.pair not in around]
        if not innermost:
            return self._lost_gradient()
        mismatch = self._mismatch(max(innermost, key=lambda each: own_code.end(each.pair)))
        elsewhere = culprits.overwritten(mismatch) or culprits.left_graph(self._step, mismatch.pair)
        return elsewhere or diagnose(mismatch, InexactGradient(mismatch.symptom))

    def _pair_of(self, error: LocalError) -> CallPair:
        """The errors were measured on the reference paired with itself."""
        return self._pairs[error.pair.reference]

    def _excuse(self, error: LocalError) -> str | None:
        pair = self._pair_of(error)
        draws = pair.candidate.rng_digest and not any(child.candidate.rng_digest for child in pair.children)
        if draws and not self._same_device:
            return "The trace comes from another kind of device, so sites that draw random numbers were not judged."
        if self._is_at_padding(error):
            return padding.LIVE_NOTE
        if pair.uneven and may_be_rerouting(error.error, error.honest, error.tensor.gradient):
            return f"Rounding changes which experts run in {pair.site}, so it was judged only roughly."
        return None

    def _mismatch(self, error: LocalError) -> Mismatch:
        step, pair = self._step, self._pair_of(error)
        assert error.values is not None
        values, tensor = error.values.map(Value.of), self._as_candidate_names_it(error.tensor)
        apart = distance(*values)
        return Mismatch(
            alignment=step.alignment,
            pair=pair,
            tensor=tensor,
            effect=apart if apart.is_factor() else Excess(error.error, error.honest, step.precision(pair)),
            error=error.error,
            rounding=error.limit,
            values=values,
            precision=step.precision(pair),
            names=tuple(each.name for each in step.weights_of(pair) if each.name == tensor.name),
            changed_weights=self._changed_weights(pair),
            spare_weights=step.alignment.site_weights[pair].spare,
            evidence={"error": error.error, "honest": error.honest, **error.evidence},
        )

    def _as_candidate_names_it(self, tensor: TensorName) -> TensorName:
        child = None if tensor.child is None else self._site_names[tensor.child]
        return replace(tensor, name=self._weight_names.get(tensor.name, tensor.name), child=child)

    def _changed_weights(self, pair: CallPair) -> list[WeightPair]:
        """After step 0 the reference has taken the trace's."""
        step = self._step
        if step.number > 0:
            return []
        return [each for each in step.weights_of(pair) if not weights.is_cast(step, each)] + step.suspects_of(pair)

    def _lost_gradient(self) -> Discrepancy | None:
        step = self._step
        lost = [each for each in step.weights if each.reference.gets_gradient and not each.candidate.gets_gradient]
        if not lost or not step.runs.candidate.has_gradients:
            return None
        found = Discrepancy(NoGradient(lost[-1].name), "backward", lost[-1].home, tuple(each.name for each in lost))
        return culprits.frozen(step) or culprits.left_graph(step, step.tops[0]) or found


def _position(error: LocalError) -> int:
    assert isinstance(error.key, Mark)
    return error.key.position


@dataclass(frozen=True)
class FoundByCompare(Cause):
    """What `compare` said of the reference and its copy with other settings."""

    kind = Kind.DIFFERENT_CODE
    finding: Finding

    def describe(self) -> str:
        return self.finding.message


class SettingsTrial:
    """A setting such as `eps` may matter less than rounding.

    A copy of the reference with that setting shows whether it does. Settings seldom change, so this is tried once.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._tried = model, False

    def fault(self, step: StepComparison, pairs: list[CallPair], inputs: Arguments) -> Discrepancy | None:
        """The first of the `pairs` whose settings in the trace change its formula."""
        changes = {pair.reference.path: changed for pair in pairs if (changed := _traced_settings(step, pair))}
        if not changes or self._tried:
            return None
        self._tried = True
        try:
            report = compare(self._model, sites.with_settings(self._model, changes), *inputs, backward=False)
        except (GradproofError, TypeError, RuntimeError):
            return None  # the reference's code does not run with those settings
        by_site = {pair.reference.site: pair for pair in pairs}
        for finding in report.findings:
            if finding.site is not None and finding.site in by_site:
                evidence = {key: value for key, value in finding.evidence.items() if key != "sites"}
                return Discrepancy(FoundByCompare(finding), "forward", by_site[finding.site], evidence=evidence)
        return None


def _traced_settings(step: StepComparison, pair: CallPair) -> dict[str, object]:
    if not step.alignment.same_class(pair):
        return {}
    changes = settings.changed_settings(step.alignment, pair)
    return {change.key: change.candidate for change in changes if change.key not in settings.IDLE}
