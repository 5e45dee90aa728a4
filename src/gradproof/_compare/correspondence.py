"""The rules for what corresponds that hold for live models and for traces alike.

What is left over is paired by each caller: live calls by their weights' values, stored ones by what a sketch keeps.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol, TypeVar

from gradproof._compare.names import NameMap


class _Named(Protocol):
    @property
    def path(self) -> str: ...


C = TypeVar("C", bound=_Named)
P = TypeVar("P")


def plain(path: str) -> str:
    """A path without the `module.` of a wrapper that the user wrote."""
    return ".".join(part for part in path.split(".") if part != "module")


def calls_by_name(
    reference: Iterable[C], candidate: Iterable[C], names: NameMap, targets: Callable[[str], Iterable[str]]
) -> Iterator[tuple[list[C], list[C], bool]]:
    """Each module's calls with those of its first target, if as many, and whether a rule led there."""
    groups: tuple[dict[str, list[C]], dict[str, list[C]]] = {}, {}
    for group, calls in zip(groups, (reference, candidate), strict=True):
        for call in calls:
            group.setdefault(call.path, []).append(call)
    unwrapped = {plain(path): calls for path, calls in groups[1].items()}
    for path, mine in groups[0].items():
        target = next((target for target in targets(path) if plain(target) in unwrapped), None)
        if target is None:
            continue
        rules = [rule for rule, mapped in names.targets(path) if plain(mapped) == plain(target)]
        for rule in rules:
            names.used(rule)
        theirs = groups[1].get(target) or unwrapped[plain(target)]
        if len(mine) == len(theirs):
            yield mine, theirs, bool(rules)


def tensors(
    reference: Mapping[str, P],
    candidate: Mapping[str, P],
    form: Callable[[P], object],
    distance: Callable[[P, P], float],
) -> list[tuple[str, P, P]]:
    """Tensors of one name and form, and then those that only share a form, the nearest first.

    Each comes as the candidate's name, the reference's tensor and the candidate's, in the candidate's order.
    """
    found = {
        name: name for name, port in candidate.items() if name in reference and form(reference[name]) == form(port)
    }
    options = [
        (name, key)
        for name, theirs in candidate.items()
        for key, ours in reference.items()
        if name not in found and key not in found and form(ours) == form(theirs)
    ]
    if len(options) > 1:
        options.sort(key=lambda option: distance(reference[option[1]], candidate[option[0]]))
    for name, key in options:
        if name not in found and key not in found.values():
            found[name] = key
    return [(name, reference[found[name]], port) for name, port in candidate.items() if name in found]
