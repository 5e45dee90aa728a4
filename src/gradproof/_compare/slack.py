"""How closely a pair's own code can agree in the shadow. Pure formulas agree to the last digits; constants that were
rounded before the tape saw them do not, and opaque code cannot be followed at all."""

import math
import struct
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradproof._compare.pairs import ROLES, Pair, Role
from gradproof._compare.shadows import Setting
from gradproof._numerics import measures
from gradproof._shadow.tape import Load, Mark, Op, Tape

EXACT = 1e-10
"""The relative difference above which two formulas differ."""

CONSTANTS = 2e-6


def tolerance(setting: Setting, pair: Pair, strayed: set[Mark], spans: dict[Role, list[int]] | None = None) -> float:
    """The largest relative difference that is no fault of the code at `spans`, by default the pair's own forward.

    Infinite when only the real values can judge it.
    """
    allowed, literals, numbers = [EXACT], [], []
    for role in ROLES:
        tape = setting.sides[role].tape
        own = set(pair.own(role) if spans is None else spans[role])
        if is_opaque(tape, own) or strays(tape, own, strayed):
            return math.inf
        literals.append([mark.native for mark in tape.literals if mark.position in own and mark.native is not None])
        entries = (tape.entries[position] for position in own)
        numbers.append({n for entry in entries if isinstance(entry, Op) for n in _floats((entry.args, entry.kwargs))})
    for mine, theirs in (literals, literals[::-1]):
        allowed += [_rounding(t) for t in mine if not any(_same(t, other) for other in theirs)]
    allowed += [CONSTANTS for number in numbers[0] ^ numbers[1] if _is_shortened(number)]
    holdings = setting.weights.of[pair]
    if not holdings.regrouped:
        allowed += [_rounding(weight.value) for role in ROLES for weight in holdings.spare[role]]
    return max(allowed)


def of_weights(setting: Setting, pair: Pair, only_spare: bool) -> float:
    """What the rounding of weights may cost, if those within a pair were computed from the reference's."""
    holdings = [setting.weights.of[inner] for inner in pair.walk()]
    spare = [w for h in holdings if not h.regrouped for role in ROLES for w in h.spare[role]]
    changed = [couple.candidate for h in holdings for couple in h.couples if couple.differs]
    return max((_rounding(w.value) for w in spare + changed), default=0.0) if spare or not only_spare else 0.0


def strays(tape: Tape, positions: set[int], strayed: set[Mark]) -> bool:
    """Whether rounding made code at these positions route or branch otherwise than exact arithmetic would."""
    return any(mark.position in positions for mark in strayed.intersection(tape.steering))


def is_opaque(tape: Tape, positions: set[int]) -> bool:
    """Whether code at these positions computes with the model's values outside the dispatcher."""
    entries = (tape.entries[position] for position in positions)
    if any(isinstance(entry, Load) and not entry.random for entry in entries):
        return True
    exits = [mark for mark in tape.exits if mark.position in positions]
    sources = tape.sources([mark.ref.buffer for mark in exits], exits[-1].position) if exits else ()
    return any(buffer.key is not None for buffer in sources)


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.equal(measures.wide(a).cpu(), measures.wide(b).cpu())


def _rounding(constant: Tensor) -> float:
    """What the rounding of a constant may cost. Whole numbers, masks and epsilons are not rounded to any effect."""
    if not measures.is_float(constant.dtype):
        return 0.0
    values = measures.real(measures.wide(constant)).abs()
    if not ((values > 1e-3) & (values < 1e4) & (values != values.round())).any():
        return 0.0
    eps = measures.eps(constant.dtype)
    return 2 * eps if eps > 1e-6 else 100 * eps


def _floats(value: Any) -> Iterator[float]:
    if isinstance(value, float):
        yield value
    elif type(value) in (list, tuple, dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _floats(item)


def _is_shortened(number: float) -> bool:
    """Whether it looks like an irrational constant that was typed to a few digits, or rounded to float32."""
    if not 1e-3 < abs(number) < 1e4:
        return False
    digits = len(repr(abs(number)).replace(".", "").strip("0"))
    return 6 <= digits <= 12 or (digits > 12 and struct.unpack("f", struct.pack("f", number))[0] == number)
