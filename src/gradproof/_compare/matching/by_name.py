"""Pairs calls whose modules have the same name, or the name that `names=` gives."""

from collections.abc import Iterable

from gradproof._compare.alignment import CallPair
from gradproof._compare.names import NameMap, plain
from gradproof._compare.roles import Both, Role
from gradproof._run.model import Call, Run


def named_calls(runs: Both[Run], top: CallPair, names: NameMap) -> dict[Call, Call]:
    """The candidate's call for each of the reference's, at any depth, where its module is called equally often."""
    ours, theirs = top.calls.map(_by_path)
    unwrapped = {plain(path): calls for path, calls in theirs.items()}
    parents = {child: call for root in top.calls for call in root.walk() for child in call.children}
    found: dict[Call, Call] = {}
    renumbered: list[Call] = []
    for path, calls in ours.items():
        target = next((target for target in names.targets(path) if plain(target) in unwrapped), None)
        if target is None:
            continue
        others = theirs.get(target) or unwrapped[plain(target)]
        first = Both(calls[0], others[0])
        if not names.use(path, target) and _is_renumbered(runs, first, first.map(parents.__getitem__), top):
            renumbered += calls
        elif len(calls) == len(others):
            found.update(zip(calls, others, strict=True))
    _forget_within(renumbered, found)
    return found


def by_local_name(pair: CallPair, unmatched: Both[list[Call]]) -> list[Both[Call]]:
    """Children that have the same name within parents of different names. A number at its end makes a name weak."""
    if pair.reference.path == pair.candidate.path:
        return []
    theirs = {call.site.removeprefix(pair.candidate.path): call for call in unmatched.candidate}
    return [
        Both(call, theirs[name])
        for call in unmatched.reference
        if (name := call.site.removeprefix(pair.reference.path)) in theirs and not call.path[-1:].isdigit()
    ]


def _by_path(root: Call) -> dict[str, list[Call]]:
    found: dict[str, list[Call]] = {}
    for child in root.children:
        for call in child.walk():
            found.setdefault(call.path, []).append(call)
    return found


def _is_renumbered(runs: Both[Run], calls: Both[Call], parents: Both[Call], top: CallPair) -> bool:
    """A number in a `Sequential` means another layer once one has been added or taken out.

    In a list of layers of one class it still means the same. And a run that holds only some calls proves nothing.
    """
    if not calls.reference.path.rpartition(".")[2].isdigit() or not all(run.complete for run in runs):
        return False
    if top.outside and (top.reference in parents or top.candidate in parents):
        return False
    if len(parents.reference.children) == len(parents.candidate.children):
        return False
    rows = [_siblings(calls[role], parents[role]) for role in Role]
    types = {runs[role].module(call.path).type for role in Role for call in rows[role]}
    return len(rows[0]) != len(rows[1]) and len(types) > 1


def _siblings(call: Call, parent: Call) -> list[Call]:
    """The calls of the modules in the same container."""
    container = call.path.rpartition(".")[0]
    return [child for child in parent.children if child.path.rpartition(".")[0] == container]


def _forget_within(renumbered: Iterable[Call], found: dict[Call, Call]) -> None:
    """Within a layer whose number means another layer, equal names mean nothing."""
    for layer in renumbered:
        for call in layer.walk():
            if call in found and found[call].path == call.path:
                del found[call]
