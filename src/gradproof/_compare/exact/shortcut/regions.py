"""The call sites whose code differs between two tapes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gradproof._compare.alignment import CallPair
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.roles import Role
from gradproof._shadow.operands import substitute
from gradproof._shadow.tape import Op, Ref


def differing(shadows: Shadows) -> list[CallPair]:
    """The outermost pairs whose own forward or backward has other operators in the two models."""
    code = [_own_code(shadows, role) for role in Role]

    def outermost(pair: CallPair) -> Iterator[CallPair]:
        if code[0][pair] != code[1][pair]:
            yield pair
        else:
            for child in pair.children:
                yield from outermost(child)

    return list(outermost(shadows.root))


def spelling(op: Op) -> tuple[Any, ...]:
    """An operator with all its arguments, and only the shape and dtype of each tensor."""
    return op.func, substitute((op.args, op.kwargs), Ref, lambda ref: (ref.shape, ref.dtype))


def _own_code(shadows: Shadows, role: Role) -> defaultdict[CallPair, list[tuple[Any, ...]]]:
    owners = {call.site: pair for pair in shadows.root.walk() for call in pair.own[role]}
    code = defaultdict(list)
    for op in shadows.models[role].tape.ops():
        code[owners.get(op.place.site, shadows.root)].append(spelling(op))
    return code
