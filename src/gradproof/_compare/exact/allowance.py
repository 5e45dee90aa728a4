"""How closely a pair's own code can agree in the shadow.

Pure formulas agree to the last digits. Constants that were rounded before the tape saw them do not, and opaque code
cannot be followed at all.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._compare.alignment import CallPair
from gradproof._compare.exact import own_code
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.roles import Both, Role, for_both
from gradproof._numerics import measures
from gradproof._numerics.tolerances import EXACT, SEVEN_DIGIT_CONSTANT
from gradproof._numerics.tolerances.comparison import (
    BACKWARD_GROWTH,
    FLOAT32_KERNEL_CONSTANT,
    constant_rounding,
    is_shortened,
)
from gradproof._run.model import Weight
from gradproof._shadow.tape import Load, Mark, Tape

_WITH_FLOAT32_CONSTANTS = ("hardsigmoid", "hardswish")
"""How the names of the operators begin that hold 1/6 in float32, in their forward or backward, on some device."""


def of_forward(shadows: Shadows, pair: CallPair, rerouted: set[Mark]) -> float:
    """The largest error that is no fault of a pair's own forward. Infinite if only the real values can judge it."""
    return _of_code(shadows, pair, rerouted, for_both(lambda role: set(own_code.positions(pair, role))))


def of_backward(shadows: Shadows, pair: CallPair, rerouted: set[Mark]) -> float:
    """The same for its gradients."""
    positions = for_both(lambda role: {at for node in shadows.own_nodes(pair, role) for at in node.backward})
    return max(BACKWARD_GROWTH * of_forward(shadows, pair, rerouted), _of_code(shadows, pair, rerouted, positions))


def of_derived_weights(shadows: Shadows, pair: CallPair, needs_spare: bool) -> float:
    """What rounding may cost if the weights within a pair were computed from the reference's, as in a fold.

    With `needs_spare` that is believed only if one model has weights that the other lacks.
    """
    sites = [shadows.weights.sites[inner] for inner in pair.walk()]
    spare = [weight for site in sites for weight in site.unexplained]
    if needs_spare and not spare:
        return 0.0
    return _of_weights([*spare, *(each.candidate for site in sites for each in site.changed)])


def of_fold(shadows: Shadows, pairs: Iterable[CallPair]) -> float:
    """What rounding may cost where the weights of some sites were computed from one another's."""
    sites = [shadows.weights.sites[pair] for pair in pairs]
    changed = [weight for site in sites for each in site.changed for weight in each.weights]
    return _of_weights([*changed, *(weight for site in sites for weight in site.unexplained)])


def is_rerouted(shadows: Shadows, pair: CallPair, rerouted: set[Mark]) -> bool:
    """Whether rounding made a pair's own forward route or branch otherwise than exact arithmetic would."""
    return any(_reroutes(shadows.models[role].tape, set(own_code.positions(pair, role)), rerouted) for role in Role)


def _of_code(shadows: Shadows, pair: CallPair, rerouted: set[Mark], positions: Both[set[int]]) -> float:
    code = for_both(lambda role: (shadows.models[role].tape, positions[role]))
    if any(_is_opaque(*side) or _reroutes(*side, rerouted) for side in code):
        return math.inf
    tensors = code.map(lambda side: _constant_tensors(*side))
    numbers = code.map(lambda side: _constant_numbers(*side))
    allowed = [EXACT, _of_weights(shadows.weights.sites[pair].unexplained)]
    for role in Role:  # a constant that both sides have is rounded alike
        allowed += [constant_rounding(each) for each in tensors[role] if not _is_among(each, tensors[role.other])]
    if any(map(is_shortened, numbers.reference ^ numbers.candidate)):
        allowed.append(SEVEN_DIGIT_CONSTANT)
    kernels = code.map(lambda side: _kernels_with_float32_constants(*side))
    if kernels.reference != kernels.candidate:
        allowed.append(FLOAT32_KERNEL_CONSTANT)
    return max(allowed)


def _of_weights(weights: Iterable[Weight]) -> float:
    return max((constant_rounding(weight.value.tensor()) for weight in weights), default=0.0)


def _reroutes(tape: Tape, positions: set[int], rerouted: set[Mark]) -> bool:
    return any(mark.position in positions for mark in rerouted.intersection(tape.steering))


def _is_opaque(tape: Tape, positions: set[int]) -> bool:
    """Whether the code at these positions computes with the model's values outside the dispatcher."""
    entries = (tape.entries[position] for position in positions)
    if any(isinstance(entry, Load) and not entry.random for entry in entries):
        return True
    exits = [mark for mark in tape.exits if mark.position in positions]
    if not exits:
        return False
    sources = tape.sources([mark.ref.buffer for mark in exits], exits[-1].position)
    return any(buffer.key is not None for buffer in sources)


def _constant_tensors(tape: Tape, positions: set[int]) -> list[Tensor]:
    """Those made from Python values, and sparse ones, which are not shared between the shadows as weights are."""
    literals = [mark.native for mark in tape.literals if mark.position in positions]
    sparse = {ref.buffer: ref.buffer.initial for op in tape.ops(positions) for ref in op.reads if ref.buffer.whole}
    stored = [
        each.coalesce().values() if each.is_sparse else each.values() for each in sparse.values() if _has_values(each)
    ]
    return [each for each in literals if each is not None] + stored


def _has_values(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def _kernels_with_float32_constants(tape: Tape, positions: set[int]) -> set[str]:
    names = {_torch.schema(op.func).name.removesuffix("_") for op in tape.ops(positions)}
    return {name for name in names if name.startswith(_WITH_FLOAT32_CONSTANTS)}


def _constant_numbers(tape: Tape, positions: set[int]) -> set[float]:
    return {number for op in tape.ops(positions) for number in _floats([op.args, list(op.kwargs.values())])}


def _floats(value: Any) -> Iterator[float]:
    if isinstance(value, float):
        yield value
    elif type(value) in (list, tuple):
        for item in value:
            yield from _floats(item)


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    values = measures.wide(tensor).cpu()
    return any(other.shape == tensor.shape and torch.equal(measures.wide(other).cpu(), values) for other in others)
