"""A model's ties against the ones that it should have."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from gradproof._report import Finding, GradproofError, Kind, ReportBuilder
from gradproof._report.words import listing
from gradproof._run import extents
from gradproof._sources import hf_facts
from gradproof._ties import values
from gradproof._ties.owners import Ties, find_ties
from gradproof._ties.registry import Registry, Slot, how, names, objects

_FORMS = "expected= takes a Ties, a model, or lists of names such as [['embed.weight', 'head.weight']]"


@dataclass
class Expectation:
    """Groups of names that must be tied, and more that may be.

    Attributes:
        scopes: The prefixes of names within which any other tie is unwanted.
        buffers: It speaks of buffers too.
    """

    required: list[list[str]] = field(default_factory=list)
    allowed: list[list[str]] = field(default_factory=list)
    scopes: list[str] = field(default_factory=list)
    buffers: bool = False


def read(expected: Any, registry: Registry, builder: ReportBuilder) -> Expectation:
    """What the user gave, or else what the Hugging Face models inside the model declare."""
    if expected is None:
        return _declared(registry)
    if isinstance(expected, nn.Module | Ties):
        groups = (find_ties(expected) if isinstance(expected, nn.Module) else expected).groups
        prefix = _prefix([name for group in groups for name in group], registry)
        groups = [[prefix + name for name in group] for group in groups]
        gone = [name for group in groups for name in group if registry.behind(name) is None]
        if gone:
            whole = len(gone) == sum(map(len, groups))
            (builder.doubt if whole else builder.note)(
                f"The model has no {listing(gone)}, so those ties were not checked."
            )
        return Expectation([[name for name in group if name not in gone] for group in groups], [], [""], buffers=True)
    if isinstance(expected, str | Mapping) or not isinstance(expected, Iterable):
        raise GradproofError(f"{_FORMS}, not {expected!r:.60}.")
    given = list(expected)
    given = [given] if given and all(isinstance(name, str) for name in given) else given
    return Expectation([each for group in given for each in _expanded(group, registry)], [], [""])


def judge(registry: Registry, expectation: Expectation, builder: ReportBuilder) -> None:
    """Ties that are lost, that are only half there, and that nobody wanted."""
    required = extents.joined([name for group in expectation.required for name in group], expectation.required)
    explained: set[Slot] = set()
    found = [finding for group in required if (finding := _lost(registry, group, explained))]
    for group in registry.groups:
        parameters = [slot for slot in group if slot.is_parameter]
        if len(objects(parameters)) > 1 and not explained.issuperset(parameters):
            if any(slot.tensor.requires_grad for slot in parameters):
                found.append(_half(parameters, names(parameters)))
                explained.update(group)
            else:
                builder.note(
                    f"{listing(names(parameters))} are two Parameters on one memory, which matters once they train."
                )
    found += _unwanted(registry, expectation, explained)
    builder.findings += _merged(found)


def _declared(registry: Registry) -> Expectation:
    result = Expectation()
    for path, module in registry.modules.items():
        prefix = f"{path}." if path else ""
        if hf_facts.is_pretrained(module) and not prefix.startswith(tuple(result.scopes)):
            declared = hf_facts.declared_ties(module)
            for target, pairs in ((result.required, declared.required), (result.allowed, declared.allowed)):
                named = [[prefix + name for name in pair] for pair in pairs]
                # A head that was taken off, or replaced by one without weights, has no tie to keep.
                target += [pair for pair in named if all(_holds_weights(registry, name) for name in pair)]
            result.scopes.append(prefix)
    return result


def _holds_weights(registry: Registry, name: str) -> bool:
    path, _, key = name.rpartition(".")
    return bool(registry.behind(name)) or getattr(registry.modules.get(path), key, None) is not None


def _prefix(wanted: list[str], registry: Registry) -> str:
    """Where the names lie, in a model that has been wrapped since."""
    if not wanted or any(registry.behind(name) for name in wanted):
        return ""
    prefixes = (f"{path}." for path in registry.modules if path)
    return next((prefix for prefix in prefixes if all(_holds_weights(registry, prefix + name) for name in wanted)), "")


def _expanded(group: Any, registry: Registry) -> list[list[str]]:
    """One list of the user's. Names of modules stand for all their weights."""
    given = list(group) if isinstance(group, Iterable) and not isinstance(group, str) else []
    if len(given) < 2 or not all(isinstance(name, str) for name in given):
        raise GradproofError(f"{_FORMS}, each with two names or more, not {group!r:.60}.")
    if all(name and name in registry.modules for name in given):
        inner = [[name[len(path) :] for name in registry.slots if name.startswith(f"{path}.")] for path in given]
        common = [rest for rest in inner[0] if all(rest in others for others in inner)]
        if not common:
            raise GradproofError(f"expected= names the modules {listing(given)}, which have no weight of one name.")
        return [[path + rest for path in given] for rest in common]
    for name in given:
        path = name.rpartition(".")[0]
        replaced = path and path in registry.modules and not any(slot.site == path for slot in registry.slots.values())
        if not (_holds_weights(registry, name) or replaced):
            raise registry.unknown(name, "expected=")
    return [given]


def _lost(registry: Registry, group: list[str], explained: set[Slot]) -> Finding | None:
    sources = {name: registry.behind(name) or [] for name in group}
    tensors = {name: {id(slot.tensor) for slot in slots} for name, slots in sources.items()}
    loose = next((name for name in group[1:] if tensors[name] != tensors[group[0]] or not tensors[name]), None)
    if loose is None:
        return None
    slots = [slot for each in sources.values() for slot in each]
    plain = all(registry.find(name) for name in group)
    if plain and all(registry.group(slot) is registry.group(slots[0]) for slot in slots):
        if len(objects([slot for slot in slots if slot.is_parameter])) < 2:
            return None  # a buffer on the same memory follows it, and has no gradient to lose
        explained.update(slots)
        return _half(slots, tuple(group))
    explained.update(other for slot in slots if not plain for other in registry.group(slot))
    message = f"{loose} should be tied to {group[0]}, but "
    odd = next((name for name in (loose, group[0]) if not registry.find(name)), None)
    if odd is not None:
        what = f"is computed from {listing(names(sources[odd]))}" if sources[odd] else "is no longer a parameter"
        message += f"{odd} {what}. Leave a tied weight out of parametrizations, adapters and quantization."
    else:
        a, b = sources[group[0]][0].tensor, sources[loose][0].tensor
        words = None if nn.parameter.is_lazy(a) or nn.parameter.is_lazy(b) else values.difference(a, b)
        if words and b.ndim == 2 and not values.difference(a, b.T):
            words = None
        state = (
            f"they {words}"
            if words
            else "one has no values"
            if a.is_meta != b.is_meta
            else "training will pull them apart"
        )
        message += (
            f"it is a tensor of its own, and {state}. Tie them again after whatever copied, moved or loaded them."
        )
    return Finding(
        kind=Kind.LOST_TIE, message=message, site=loose.rpartition(".")[0], names=tuple(group), phase="forward"
    )


def _half(slots: list[Slot], shown: tuple[str, ...]) -> Finding:
    other = next(slot for slot in slots if slot.tensor is not slots[0].tensor)
    way_out = (
        f"Assign the Parameter itself, as in {other.name} = {slots[0].name}; load_state_dict(assign=True) "
        "and .data undo that."
        if how(slots) == "memory"
        else "Keep one Parameter, and take the view of it in the forward."
    )
    message = (
        f"{slots[0].name} and {other.name} are two Parameters on the same memory, so each gets only its own part of "
        f"the gradient, and an optimizer steps that memory twice. {way_out}"
    )
    return Finding(kind=Kind.HALF_TIE, message=message, site=other.site, names=shown, phase="update")


def _unwanted(registry: Registry, expectation: Expectation, explained: set[Slot]) -> list[Finding]:
    links = [
        [slot for name in group for slot in registry.behind(name) or ()]
        for group in expectation.required + expectation.allowed
    ]
    wanted = {
        slot: index for index, group in enumerate(extents.joined(registry.slots.values(), links)) for slot in group
    }
    found = []
    for group in [group for group in registry.groups if len(group) > 1 and explained.isdisjoint(group)]:
        # Layers often share a constant table on purpose; running statistics are another matter.
        judged = [
            s for s in group if s.is_parameter or expectation.buffers or getattr(s.module, "track_running_stats", False)
        ]
        for scope in expectation.scopes:
            inside = [slot for slot in judged if slot.name.startswith(scope)]
            other = next((slot for slot in inside if wanted[slot] != wanted[inside[0]]), None)
            if other is not None:
                cause = " They are one module, as after [layer] * n." if other.module is inside[0].module else ""
                message = (
                    f"{other.name} is tied to {inside[0].name}, which is not expected.{cause} Give each its own, or "
                    "add the tie to expected=."
                )
                found.append(
                    Finding(
                        kind=Kind.UNWANTED_TIE, message=message, site=other.site, names=names(inside), phase="forward"
                    )
                )
                break
    return found


def _merged(findings: list[Finding]) -> list[Finding]:
    """The weights of one repeated or copied module are one finding."""
    groups: dict[Any, list[Finding]] = {}
    for finding in findings:
        parts = [name.split(".") for name in finding.names]
        while all(len(each) > 1 for each in parts) and len({each[-1] for each in parts}) == 1:
            parts = [each[:-1] for each in parts]
        groups.setdefault((finding.kind, *(re.sub(r"\d+", "", ".".join(each)) for each in parts)), []).append(finding)
    return [
        replace(same[0], names=tuple(name for finding in same for name in finding.names)) for same in groups.values()
    ]
