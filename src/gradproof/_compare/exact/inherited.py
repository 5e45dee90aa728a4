"""Finds the tensors that are wrong only because a faulty site reaches them by a side door, such as a KV cache.

The search puts each faulty site's outputs right. But what that site wrote elsewhere stays wrong, and the sites that
read it must not be blamed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._shadow.calls import mark_of, span_of
from gradproof._shadow.tape import Buffer, Mark, Op, Tape


def find(
    tape: Tape, faulty_at: Mapping[int, CallPair], tensors: Iterable[TensorPair], is_right: Callable[[TensorPair], bool]
) -> set[TensorPair]:
    """Follow what each faulty site computes along the candidate's tape.

    Args:
        tape: The candidate's.
        faulty_at: The faulty site at each position that has one.
        tensors: All that are compared.
        is_right: Whether a tensor agrees, or has been made to. The trail ends there.
    """
    if not faulty_at:
        return set()
    marked: dict[Mark, list[TensorPair]] = defaultdict(list)
    for tensor in tensors:
        marked[mark_of(tensor.candidate)].append(tensor)
    origins: dict[Buffer, set[CallPair]] = {}
    found = set()
    for entry in tape.entries[: tape.forward_end]:
        if isinstance(entry, Op):
            _pass_on(entry, origins, faulty_at.get(entry.position))
        elif isinstance(entry, Mark):
            found.update(_arrive(entry, marked.get(entry, []), origins, is_right))
    return found


def _pass_on(op: Op, origins: dict[Buffer, set[CallPair]], faulty: CallPair | None) -> None:
    sources = {pair for ref in op.reads for pair in origins.get(ref.buffer, ())}
    if faulty is not None:
        sources.add(faulty)
    origins.update({ref.buffer: sources for ref in op.results})


def _arrive(
    mark: Mark, tensors: list[TensorPair], origins: dict[Buffer, set[CallPair]], is_right: Callable[[TensorPair], bool]
) -> list[TensorPair]:
    """The tensors at a mark that come from a faulty site which has already returned."""
    found = []
    for tensor in tensors:
        if any(mark.position not in span_of(pair.candidate) for pair in origins.get(mark.ref.buffer, ())):
            found.append(tensor)
        if is_right(tensor):
            origins.pop(mark.ref.buffer, None)
    return found
