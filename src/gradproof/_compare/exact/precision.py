"""Is the candidate as accurate? Each site's real error, beside the reference's in the same precision."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradproof import _torch
from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.discrepancy import TensorName
from gradproof._compare.exact import gradient_flow, local_error
from gradproof._compare.exact.draws import Draws
from gradproof._compare.exact.forward import ForwardResult
from gradproof._compare.exact.gradient_flow import Flow, GraphIndex
from gradproof._compare.exact.honest import Precision, record_honest
from gradproof._compare.exact.local_error import Measurement, RealRun
from gradproof._compare.exact.models import RecordedModel
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.roles import CANDIDATE, Both, Role
from gradproof._numerics import measures
from gradproof._numerics.masks import error_without_worst_rows
from gradproof._numerics.tolerances.comparison import FAR_OFF, error_limit, honest_error, rows_that_may_flip
from gradproof._report import ReportBuilder
from gradproof._run.model import Call
from gradproof._shadow.calls import mark_of

_CHOICES = ("topk", "argmax", "argmin", "sort", "argsort", "kthvalue", "searchsorted", "bucketize", "max", "min")


@dataclass(frozen=True, eq=False)
class LocalError:
    """The error of one tensor that a pair's own code made in the real run.

    Attributes:
        key: Names the tensor by the reference alone.
        honest: The reference's error there, in the same precision.
        values: The exact tensor and the real one, if the error is beyond its `limit`.
        steady: The error without the few rows in which a near tie may have tipped, if the site makes choices.
    """

    pair: CallPair
    tensor: TensorName
    key: Hashable
    error: float
    honest: float
    limit: float
    values: Both[Tensor] | None
    steady: float

    @property
    def evidence(self) -> dict[str, Any]:
        """The worst element."""
        if self.values is None or not measures.is_float(self.values.candidate.dtype):
            return {}
        return measures.worst_element(self.values.candidate, self.values.reference)

    @property
    def too_large(self) -> bool:
        """Whether it is beyond its limit."""
        return self.steady > self.limit


def of_candidate(
    shadows: Shadows, usable: set[TensorPair], flow: Flow, opaque: set[CallPair], draws: Draws, builder: ReportBuilder
) -> list[LocalError]:
    """The errors of a live candidate. Torch's own backwards are trusted, so only other gradients are measured."""
    candidate = shadows.models.candidate
    judged = {
        pair: site
        for pair, site in flow.items()
        if pair in opaque or any(node.custom or node.opaque for node in shadows.own_nodes(pair, CANDIDATE))
    }
    dtypes = {id(each.reference.tensor): each.coarser_dtype for each in shadows.weights.pairs if each.is_float}
    precision = Precision(candidate.main_dtype, candidate.autocast, dtypes)
    return measure(
        shadows, RealRun(shadows.root, usable, judged, frozenset(opaque)), precision, draws, builder, thorough=False
    )


def measure(
    shadows: Shadows, run: RealRun, precision: Precision, draws: Draws, builder: ReportBuilder, thorough: bool
) -> list[LocalError]:
    """The errors of a real run in some precision. For `thorough`, see `local_error.measure`."""
    honest = record_honest(shadows.models.reference, precision, draws, gradients=bool(run.flow))
    if honest is None:
        builder.note("The reference does not run in the candidate's precision, so honest rounding was estimated.")
    honest_errors = {} if honest is None else _honest_errors(shadows, run, honest, thorough)
    eps = measures.eps(shadows.precision)
    found: dict[Hashable, LocalError] = {}

    def judge(each: Measurement) -> None:
        exact, real = each.values
        yardstick = honest_error(eps, honest_errors.get(_key(each)), each.tensor.gradient)
        limit = error_limit(eps, yardstick, real.numel(), each.tensor.gradient)
        steady = each.error
        if each.error > min(limit, FAR_OFF) and not thorough and makes_choices(shadows, each.pair):
            steady = error_without_worst_rows(real, exact, rows_that_may_flip)
        values = Both(exact.clone(), real.to(exact.device)) if each.error > limit else None
        found[_key(each)] = LocalError(each.pair, each.tensor, each.key, each.error, yardstick, limit, values, steady)

    local_error.measure(shadows, run, shadows.weights.finer(), thorough, judge)
    return list(found.values())


def makes_choices(shadows: Shadows, pair: CallPair) -> bool:
    """Whether a pair's own code picks among values, so that its result jumps where rounding tips a near tie."""
    ops = [op for role in Role for op in shadows.own_ops(pair, role) if _torch.schema(op.func).name in _CHOICES]
    indices = {ref.buffer for op in ops for ref in op.results if not measures.is_float(ref.dtype)}
    # The maximum that a softmax subtracts comes with indices too, which nothing uses.
    used = [ref for role in Role for op in shadows.own_ops(pair, role) for ref in op.reads] if indices else []
    passed = [port for inner in (pair, *pair.children) for call in inner.calls for port in call.ports]
    return any(ref.buffer in indices for ref in [*used, *(mark_of(port).ref for port in passed)])


def at_fault(errors: list[LocalError], result: ForwardResult, faulty: set[CallPair]) -> list[LocalError]:
    """The worst error of each site that is beyond its limit, unless another fault explains it."""
    spoiled = {
        mark_of(tensor.reference) for tensor in [*result.inherited, *(each.seen.tensor for each in result.faults)]
    }
    beyond = [each for each in errors if each.too_large and not _is_excused(each, result)]
    worst: dict[CallPair, LocalError] = {}
    for each in sorted(beyond, key=lambda each: (not each.tensor.gradient, each.error / each.honest)):
        if each.pair not in faulty and each.key not in spoiled:
            worst[each.pair] = each
    # A site's gradient passes through its children's backwards, which are not corrected in between.
    around = {outer for pair in [*faulty, *worst] for outer in pair.ancestors()}
    return [each for pair, each in worst.items() if not (each.tensor.gradient and pair in around)]


def _is_excused(each: LocalError, result: ForwardResult) -> bool:
    """A rounded constant that was allowed for in the formula shows here once more."""
    allowed = result.excused.get(each.pair, 0.0)
    return math.isfinite(allowed) and each.error <= 2 * allowed


def _key(each: Measurement) -> Hashable:
    return each.tensor.gradient, each.key


def _honest_errors(shadows: Shadows, run: RealRun, honest: RecordedModel, thorough: bool) -> dict[Hashable, float]:
    """The same measurement, with the reference's own real run in the place of the candidate's."""
    root = _paired_with(shadows.root, {call.site: call for call in honest.root.walk()}, honest.root, None)
    marks = {mark_of(tensor.reference) for tensor in run.usable}
    usable = {tensor for pair in root.walk() for tensor in pair.tensors if mark_of(tensor.reference) in marks}
    judged = {pair.reference: [each.with_itself() for each in shadows.weights.sites[pair].pairs] for pair in run.flow}
    weights = {pair: judged[pair.reference] for pair in root.walk() if pair.reference in judged}
    flow = gradient_flow.flow(root, Both(shadows.graphs.reference, GraphIndex(honest)), usable, weights)
    found: dict[Hashable, float] = {}

    def note(each: Measurement) -> None:
        found[_key(each)] = each.error

    own_run = RealRun(root, usable, {pair: site for pair, site in flow.items() if pair in weights})
    local_error.measure(shadows, own_run, [], thorough, note)
    return found


def _paired_with(pair: CallPair, calls: dict[str, Call], call: Call, parent: CallPair | None) -> CallPair:
    """The same tree of the reference's calls, paired with the `calls` of another run of the reference itself."""
    result = CallPair.of(Both(pair.reference, call), parent)
    children = [child for child in pair.children if child.reference.site in calls]
    result.children = [_paired_with(child, calls, calls[child.reference.site], result) for child in children]
    return result
