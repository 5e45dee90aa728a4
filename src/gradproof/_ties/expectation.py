"""The ties that a model should have: from `expected=`, or from what Hugging Face models declare."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from gradproof._report import GradproofError, Item, Part, ReportBuilder
from gradproof._report.words import listing
from gradproof._sources import hf_facts
from gradproof._ties.owners import Ties, find_ties
from gradproof._ties.registry import WeightRegistry

_FORMS = "expected= takes a Ties, a model, or lists of names such as [['embed.weight', 'head.weight']]"
_WHOLE_MODEL = ""


@dataclass(frozen=True)
class ExpectedTies:
    """By default it expects nothing and forbids nothing.

    Attributes:
        required: Groups of names that must be tied.
        allowed: Groups that may be.
        scopes: The prefixes of names within which any other tie is unwanted.
        covers_buffers: A tie of buffers is unwanted there too.
    """

    required: list[list[str]] = field(default_factory=list)
    allowed: list[list[str]] = field(default_factory=list)
    scopes: list[str] = field(default_factory=list)
    covers_buffers: bool = False


def read(expected: Any, registry: WeightRegistry, builder: ReportBuilder) -> ExpectedTies:
    """Any form of `expected=`, in the names of this model."""
    if expected is None:
        return _declared(registry)
    if isinstance(expected, nn.Module):
        expected = find_ties(expected)
    if isinstance(expected, Ties):
        return _from_ties(expected, registry, builder)
    if isinstance(expected, str | Mapping) or not isinstance(expected, Iterable):
        raise GradproofError(f"{_FORMS}, not {expected!r:.60}.")
    return _from_lists(list(expected), registry)


def _declared(registry: WeightRegistry) -> ExpectedTies:
    """What the outermost Hugging Face models within the model say of themselves."""
    required: list[list[str]] = []
    allowed: list[list[str]] = []
    scopes: list[str] = []
    for path, module in registry.modules.items():
        prefix = f"{path}." if path else ""
        if hf_facts.is_pretrained(module) and not prefix.startswith(tuple(scopes)):
            declared = hf_facts.declared_ties(module)
            required += _still_there(_prefixed(prefix, declared.required), registry)
            allowed += _still_there(_prefixed(prefix, declared.allowed), registry)
            scopes.append(prefix)
    return ExpectedTies(required, allowed, scopes)


def _still_there(groups: list[list[str]], registry: WeightRegistry) -> list[list[str]]:
    """A head that was taken off, or replaced by one without weights, has no tie to keep."""
    return [group for group in groups if all(_holds_weights(registry, name) for name in group)]


def _from_ties(ties: Ties, registry: WeightRegistry, builder: ReportBuilder) -> ExpectedTies:
    names = [name for group in ties.groups for name in group]
    prefix = _wrapper_prefix(names, registry)
    gone = [prefix + name for name in names if not registry.has_place_for(prefix + name)]
    if gone:
        text = f"The model has no {listing(gone)}, so those ties were not checked."
        items = [Item(Part.TIE, name) for name in gone]
        if len(gone) == len(names):
            builder.doubt(text)
            builder.coverage.miss(items, text)
        else:
            builder.note(text)
            builder.coverage.skip(items, "The model has nothing of that name.")
    required = [list(filter(registry.has_place_for, group)) for group in _prefixed(prefix, ties.groups)]
    return ExpectedTies(required, scopes=[_WHOLE_MODEL], covers_buffers=True)


def _wrapper_prefix(names: list[str], registry: WeightRegistry) -> str:
    """Where the names lie, in a model that has been put into another since they were taken."""
    if not names or any(map(registry.sources, names)):
        return ""
    for path in registry.modules:
        if path and all(_holds_weights(registry, f"{path}.{name}") for name in names):
            return f"{path}."
    return ""


def _from_lists(groups: list[Any], registry: WeightRegistry) -> ExpectedTies:
    if groups and all(isinstance(name, str) for name in groups):  # a lone group, without the outer list
        groups = [groups]
    required: list[list[str]] = []
    for group in groups:
        names = _names_in(group)
        if all(name and name in registry.modules for name in names):
            required += _weights_of_modules(names, registry)
        else:
            _require_known(names, registry)
            required.append(names)
    return ExpectedTies(required, scopes=[_WHOLE_MODEL])


def _names_in(group: Any) -> list[str]:
    names = list(group) if isinstance(group, Iterable) and not isinstance(group, str) else []
    if len(names) < 2 or not all(isinstance(name, str) for name in names):
        raise GradproofError(f"{_FORMS}, each with two names or more, not {group!r:.60}.")
    return names


def _weights_of_modules(paths: list[str], registry: WeightRegistry) -> list[list[str]]:
    """A group for each weight that all these modules have under one name."""
    first, *others = ([slot.name.removeprefix(path) for slot in registry.slots_under(path)] for path in paths)
    common = [suffix for suffix in first if all(suffix in suffixes for suffixes in others)]
    if not common:
        raise GradproofError(f"expected= names the modules {listing(paths)}, which have no weight of one name.")
    return [[path + suffix for path in paths] for suffix in common]


def _require_known(names: list[str], registry: WeightRegistry) -> None:
    """Refuse a typo. A module with no weights of its own may have replaced the named one, and that is a lost tie."""
    sites_with_weights = {slot.site for slot in registry.slots.values()}
    for name in names:
        path = name.rpartition(".")[0]
        was_replaced = path and path in registry.modules and path not in sites_with_weights
        if not was_replaced and not _holds_weights(registry, name):
            raise registry.unknown(name, "expected=")


def _holds_weights(registry: WeightRegistry, name: str) -> bool:
    """Whether there is anything under this name, even if it is no longer a parameter."""
    path, _, key = name.rpartition(".")
    return bool(registry.sources(name)) or getattr(registry.modules.get(path), key, None) is not None


def _prefixed(prefix: str, groups: list[list[str]]) -> list[list[str]]:
    return [[prefix + name for name in group] for group in groups]
