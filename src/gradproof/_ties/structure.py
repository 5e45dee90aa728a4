"""A model's ties against the expected ones: which are lost, which are only half there, and which nobody wanted."""

import re
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from gradproof._report import Finding, Item, Kind, Part, ReportBuilder
from gradproof._report.words import listing
from gradproof._run import extents
from gradproof._ties import values
from gradproof._ties.expectation import ExpectedTies
from gradproof._ties.registry import Sharing, Slot, WeightRegistry, distinct_tensors, names_of, sharing


class _BrokenTie(NamedTuple):
    """A finding, and the slots whose state it explains. Those get no second finding."""

    finding: Finding
    explains: list[Slot]


def judge(registry: WeightRegistry, expected: ExpectedTies, builder: ReportBuilder) -> None:
    """Half ties are wrong whatever is expected."""
    slots = registry.slots.values()
    broken = _broken_expected_ties(registry, expected)
    broken += _other_half_ties(registry, _explained_by(broken), builder)
    findings = [tie.finding for tie in broken] + _unwanted_ties(registry, expected, _explained_by(broken))
    builder.findings += _merged(findings)
    # Identity has no resolution. What a finding names counts as failed.
    builder.coverage.verify([Item(Part.WEIGHT if slot.is_parameter else Part.BUFFER, slot.name) for slot in slots], 0.0)
    builder.coverage.verify([Item(Part.TIE, group[0].name) for group in registry.tied_groups], 0.0)
    builder.coverage.verify([Item(Part.TIE, names[0]) for names in expected.required if names], 0.0)


def _explained_by(broken: list[_BrokenTie]) -> set[Slot]:
    return {slot for tie in broken for slot in tie.explains}


def _broken_expected_ties(registry: WeightRegistry, expected: ExpectedTies) -> list[_BrokenTie]:
    names = [name for group in expected.required for name in group]
    groups = extents.joined(names, expected.required)  # pairs that have a name in common are one tie
    return [broken for group in groups if (broken := _broken_tie(registry, group))]


def _broken_tie(registry: WeightRegistry, names: list[str]) -> _BrokenTie | None:
    """What has become of names that should be one weight, unless they still are."""
    sources = {name: registry.sources(name) for name in names}
    loose = _first_loose_name(sources)
    if loose is None:
        return None
    owner = names[0]
    slots = [slot for name in names for slot in sources[name]]
    if all(map(registry.find, names)):
        return _broken_plain_tie(registry, names, loose, slots)
    # A parametrization or an adapter still holds the old weight, whose tie would otherwise look unwanted.
    explains = [other for slot in slots for other in registry.group(slot)]
    wrapped = next((name for name in (loose, owner) if not registry.find(name)), None)
    if wrapped is None:
        cause = _describe_copy(sources[owner][0].tensor, sources[loose][0].tensor)
    else:
        cause = _describe_wrapped(wrapped, sources[wrapped])
    return _BrokenTie(_lost_tie(names, loose, cause), explains)


def _broken_plain_tie(registry: WeightRegistry, names: list[str], loose: str, slots: list[Slot]) -> _BrokenTie | None:
    """Each of the `names` has a slot of its own in `slots`, and that of `loose` holds another tensor than the first."""
    owner = slots[0]
    if any(registry.group(slot) is not registry.group(owner) for slot in slots):
        cause = _describe_copy(owner.tensor, slots[names.index(loose)].tensor)
        return _BrokenTie(_lost_tie(names, loose, cause), explains=[])
    if len(distinct_tensors(slot for slot in slots if slot.is_parameter)) < 2:
        return None  # a buffer on the same memory follows it, and has no gradient to lose
    return _BrokenTie(_half_tie(slots, tuple(names)), explains=slots)


def _first_loose_name(sources: dict[str, list[Slot]]) -> str | None:
    """The first name that does not come from the same tensor objects as the first of all."""
    tensors = {name: {id(slot.tensor) for slot in slots} for name, slots in sources.items()}
    owner, *others = tensors
    return next((name for name in others if not tensors[name] or tensors[name] != tensors[owner]), None)


def _other_half_ties(registry: WeightRegistry, explained: set[Slot], builder: ReportBuilder) -> list[_BrokenTie]:
    found = []
    for group in registry.tied_groups:
        parameters = [slot for slot in group if slot.is_parameter]
        if len(distinct_tensors(parameters)) < 2 or explained.issuperset(parameters):
            continue
        names = names_of(parameters)
        if any(slot.tensor.requires_grad for slot in parameters):
            found.append(_BrokenTie(_half_tie(parameters, names), explains=group))
        else:
            builder.note(f"{listing(names)} are two Parameters on one memory, which matters once they train.")
    return found


def _unwanted_ties(registry: WeightRegistry, expected: ExpectedTies, explained: set[Slot]) -> list[Finding]:
    expected_group = _expected_group_numbers(registry, expected)
    findings = []
    for group in registry.tied_groups:
        if explained.isdisjoint(group):
            # Layers often share a constant table on purpose.
            judged = [slot for slot in group if expected.covers_buffers or slot.is_learned]
            if finding := _unwanted_in_group(judged, expected.scopes, expected_group):
                findings.append(finding)
    return findings


def _expected_group_numbers(registry: WeightRegistry, expected: ExpectedTies) -> dict[Slot, int]:
    """A number for each slot. Two slots may be tied only if theirs are equal."""
    links = [
        [slot for name in names for slot in registry.sources(name)] for names in expected.required + expected.allowed
    ]
    groups = extents.joined(registry.slots.values(), links)
    return {slot: number for number, group in enumerate(groups) for slot in group}


def _unwanted_in_group(tied: list[Slot], scopes: list[str], expected_group: dict[Slot, int]) -> Finding | None:
    """A tie across two scopes is not judged, since neither model could have declared it."""
    for scope in scopes:
        inside = [slot for slot in tied if slot.name.startswith(scope)]
        for slot in inside:
            if expected_group[slot] != expected_group[inside[0]]:
                return _unwanted_tie(inside, slot)
    return None


def _merged(findings: list[Finding]) -> list[Finding]:
    """The weights of one repeated or copied module are one finding."""
    alike: dict[tuple[str, ...], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.kind, *_module_pattern(finding.names)), []).append(finding)
    return [
        replace(same[0], names=tuple(name for finding in same for name in finding.names)) for same in alike.values()
    ]


def _module_pattern(names: tuple[str, ...]) -> list[str]:
    """The names without the ending that they share and without numbers: `enc.0.mlp.bias` and `dec.1.mlp.bias` give
    `enc.` and `dec.`."""
    paths = [name.split(".") for name in names]
    while all(len(path) > 1 for path in paths) and len({path[-1] for path in paths}) == 1:
        paths = [path[:-1] for path in paths]
    return [re.sub(r"\d+", "", ".".join(path)) for path in paths]


def _lost_tie(names: list[str], loose: str, cause: str) -> Finding:
    message = f"{loose} should be tied to {names[0]}, but {cause}"
    site = loose.rpartition(".")[0]
    return Finding(kind=Kind.LOST_TIE, message=message, site=site, names=tuple(names), phase="forward")


def _describe_wrapped(name: str, sources: list[Slot]) -> str:
    state = f"is computed from {listing(names_of(sources))}" if sources else "is no longer a parameter"
    return f"{name} {state}. Leave a tied weight out of parametrizations, adapters and quantization."


def _describe_copy(owner: Tensor, copy: Tensor) -> str:
    if mismatch := _drift(owner, copy):
        state = f"they {mismatch.describe()}"
    elif owner.is_meta != copy.is_meta:
        state = "one has no values"
    else:
        state = "training will pull them apart"
    return f"it is a tensor of its own, and {state}. Tie them again after whatever copied, moved or loaded them."


def _drift(owner: Tensor, copy: Tensor) -> values.ValueMismatch | None:
    """How a copy has moved away from its owner. It may have been tied as the transpose."""
    if nn.parameter.is_lazy(owner) or nn.parameter.is_lazy(copy):
        return None
    mismatch = values.mismatch(owner, copy)
    if mismatch and copy.ndim == 2 and not values.mismatch(owner, copy.T):
        return None
    return mismatch


def _half_tie(slots: list[Slot], names: tuple[str, ...]) -> Finding:
    owner = slots[0]
    other = next(slot for slot in slots if slot.tensor is not owner.tensor)
    if sharing(slots) is Sharing.MEMORY:
        way_out = (
            f"Assign the Parameter itself, as in {other.name} = {owner.name}; load_state_dict(assign=True) and .data "
            "undo that."
        )
    else:
        way_out = "Keep one Parameter, and take the view of it in the forward."
    message = (
        f"{owner.name} and {other.name} are two Parameters on the same memory, so each gets only its own part of "
        f"the gradient, and an optimizer steps that memory twice. {way_out}"
    )
    return Finding(kind=Kind.HALF_TIE, message=message, site=other.site, names=names, phase="update")


def _unwanted_tie(tied: list[Slot], unwanted: Slot) -> Finding:
    owner = tied[0]
    cause = " They are one module, as after [layer] * n." if unwanted.module is owner.module else ""
    message = (
        f"{unwanted.name} is tied to {owner.name}, which is not expected.{cause} Give each its own, or add the tie to "
        "expected=."
    )
    return Finding(kind=Kind.UNWANTED_TIE, message=message, site=unwanted.site, names=names_of(tied), phase="forward")
