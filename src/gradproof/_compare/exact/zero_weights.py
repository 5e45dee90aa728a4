"""Which zero weights hide a part of the two models, and the random values that both get for a second comparison."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._compare.alignment import Layout
from gradproof._compare.exact.models import RecordedModel, TapedWeight
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.exact.weights import CheckedWeights
from gradproof._report import ReportBuilder
from gradproof._report.coverage import Item, Part
from gradproof._run import zero_weights
from gradproof._shadow.tape import Buffer, Op, Ref

_SUMS = ("add", "add_", "sub", "sub_", "rsub", "cat", "stack")
_SUMS_WITH_PRODUCT = ("addmm", "baddbmm", "addbmm", "addmv", "addcmul")


class Replacement(NamedTuple):
    """Other values for zero tensors.

    Attributes:
        names: The candidate's names for them.
        weights: For the parameters of both models.
        arguments: For arguments, by their place among the tensors of the inputs.
    """

    names: list[str]
    weights: dict[Tensor, Tensor]
    arguments: dict[int, Tensor]


def replacement(shadows: Shadows, trained_arguments: frozenset[int], builder: ReportBuilder) -> Replacement | None:
    """None if nothing is hidden. Of the arguments, only those count that the user passed as requiring a gradient."""
    model = shadows.models.candidate
    places = {
        id(tensor): place for place, (_, tensor) in enumerate(model.subject.arguments) if place in trained_arguments
    }
    eligible = [
        each
        for each in shadows.weights.pairs
        if _is_parameter(each) or _is_gate(shadows, each) or id(each.candidate.tensor) in places
    ]
    zeros = [
        each for each in eligible if each.layout is not None and _is_zero(each.reference) and _is_zero(each.candidate)
    ]
    factors = _factors(model, [each.candidate for each in zeros])
    _miss_unpaired(shadows, builder)
    found, generator = Replacement([], {}, {}), torch.Generator().manual_seed(model.subject.seed)
    for each in zeros:
        if each.candidate not in factors:
            continue
        values = _random_values(shadows, each, generator)
        found.names.append(each.candidate.name)
        if id(each.candidate.tensor) in places:
            found.arguments[places[id(each.candidate.tensor)]] = values
        else:
            found.weights[each.candidate.tensor] = values
            found.weights[each.reference.tensor] = each.as_reference(values)
    return found if found.names else None


def _is_parameter(each: CheckedWeights) -> bool:
    return isinstance(each.candidate.tensor, nn.Parameter) or isinstance(each.reference.tensor, nn.Parameter)


def _is_gate(shadows: Shadows, each: CheckedWeights) -> bool:
    """A buffer that a schedule may yet turn up. Larger ones are masks and caches, whose zeros mean something."""
    model, weight = shadows.models.reference, each.reference
    if weight in model.arguments or weight.ref is None or weight.ref.buffer.written or len(weight.ref.shape) > 1:
        return False
    return not weight.name.endswith("running_mean") and _is_zero(weight) and bool(_factors(model, [weight]))


def _is_zero(weight: TapedWeight) -> bool:
    return zero_weights.is_zero(weight.value.tensor())


def _random_values(shadows: Shadows, each: CheckedWeights, generator: torch.Generator) -> Tensor:
    """In the candidate's layout, and such that both dtypes hold them."""
    values = zero_weights.random_like(each.candidate.value.tensor(), generator)
    if values.is_floating_point() and values.squeeze().ndim <= 1:
        values = values.abs()  # a gate that is clamped or rectified stays shut at a negative value
    home = each.pair.home
    may_be_transposed = home is not None and not shadows.alignment.same_class(home)
    if (
        may_be_transposed
        and values.ndim > 1
        and values.shape[-1] == values.shape[-2]
        and each.layout is not Layout.RESHAPED
    ):
        values = values.triu() + values.triu(1).mT  # zeros do not tell how another class stores a square matrix
    return values.to(each.coarser_dtype) if each.is_float else values


def _factors(model: RecordedModel, zeros: list[TapedWeight]) -> set[TapedWeight]:
    """Those that the forward does more with than add them. A zero bias hides nothing, and most models have one."""
    holding: dict[Buffer, list[TapedWeight]] = {}
    for weight in zeros:
        if weight.ref is not None:
            holding.setdefault(weight.ref.buffer, []).append(weight)
    found: set[TapedWeight] = set()
    for op in model.tape.ops(range(model.tape.forward_end)) if holding else ():
        for ref in op.reads:
            if ref.buffer not in holding:
                continue
            if _torch.schema(op.func).name in _torch.COPIES:
                holding.update({copy.buffer: holding[ref.buffer] for copy in op.results})
            elif not _only_adds(op, ref):
                found.update(holding[ref.buffer])
    # What a kernel outside torch does with a weight cannot be seen.
    is_opaque = any(node.opaque for node in model.tape.nodes) or model.tape.hidden_writes
    return set(zeros) if is_opaque else found


def _only_adds(op: Op, ref: Ref) -> bool:
    schema = _torch.schema(op.func)
    if schema.name in _SUMS or schema.ignores_values:
        return True
    return ref is (op.args[0] if schema.name in _SUMS_WITH_PRODUCT else schema.argument("bias", op.args, op.kwargs))


def _miss_unpaired(shadows: Shadows, builder: ReportBuilder) -> None:
    """Zeros that were fused or split cannot get the same random values, since they do not tell in which order."""
    for site in shadows.weights.sites.values():
        zeros = site.spare.map(lambda weights: [each for each in weights if not each.buffer and _is_zero(each)])
        if all(zeros) and (hiding := _factors(shadows.models.candidate, zeros.candidate)):
            builder.coverage.miss(
                [Item(Part.WEIGHT, each.name, "forward") for each in zeros.candidate if each in hiding],
                "It is zero, which hides what lies before it, and the reference stores it in another shape. Give both "
                "models the same random values there.",
            )
