"""Multipliers of the learning rate and the decay by name, made safe for weights that have several names."""

import numbers
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradproof._report import Finding, GradproofError, Kind, ReportBuilder
from gradproof._run import arguments
from gradproof._ties import structure
from gradproof._ties.expectation import ExpectedTies
from gradproof._ties.registry import Slot, WeightRegistry, distinct_tensors, names_of

Rules = Mapping[str, Mapping[str, float]]

_EXAMPLE = "{'*.bias': {'decay_mult': 0}}"
_LARGEST_AMOUNT = 1e300
"""Keeps out infinity, and integers that no float can hold."""


class Multipliers(NamedTuple):
    """What the rules give one weight. The fields are the keys that a rule may have."""

    lr_mult: float = 1.0
    decay_mult: float = 1.0


@dataclass(frozen=True)
class AppliedRules:
    """The result of the rules for a model.

    Attributes:
        parameters: The parameters that get each combination of multipliers, each once.
        conflicts: Where two names of one weight get different values.
        notes: About rules that have no effect.
    """

    parameters: dict[Multipliers, list[Tensor]]
    conflicts: list[Finding]
    notes: list[str]


class _ExplicitValue(NamedTuple):
    """The value of a multiplier that one name of a weight gets from the rule `glob`."""

    slot: Slot
    glob: str
    value: float


def param_groups(model: nn.Module, rules: Rules, *, lr: float, weight_decay: float = 0.0) -> list[dict[str, Any]]:
    """Groups for any torch optimizer, with each weight exactly once.

    Filtering `named_parameters()` by name misses all but the first name of a tied weight. Here every name counts:
    its first matching rule wins, a sharer that sets no multiplier inherits it, and the default is 1.

    Args:
        model: The module. Frozen parameters are included, so that they train once they are unfrozen.
        rules: From globs of names to `{"lr_mult": ..., "decay_mult": ...}`, in order.
        lr: The learning rate that `lr_mult` scales.
        weight_decay: The decay that `decay_mult` scales.

    Raises:
        GradproofError: Two names of one weight get different values, or two Parameters share memory.

    Warns:
        UserWarning: A rule has no effect.

    Example:
        The rule names only the head, and reaches the embedding that is tied to it.

        >>> import gradproof as gp
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
        >>> model[1].weight = model[0].weight
        >>> groups = gp.param_groups(model, {"1.weight": {"lr_mult": 0.5}}, lr=0.1)
        >>> [(group["lr"], len(group["params"])) for group in groups]
        [(0.05, 1), (0.1, 1)]
    """
    registry = WeightRegistry(arguments.module(model, "param_groups"))
    _validate_setting("lr", lr)
    _validate_setting("weight_decay", weight_decay)
    half_ties = ReportBuilder()
    structure.judge(registry, ExpectedTies(), half_ties)
    applied = apply_rules(registry, rules)
    if findings := half_ties.findings + applied.conflicts:
        raise GradproofError(findings[0].message)
    notes = list(applied.notes)
    if not weight_decay and any("decay_mult" in rule for rule in rules.values()):
        notes.append("The rules set decay_mult, but every group gets weight_decay=0. Pass it to param_groups.")
    for note in notes:
        warnings.warn(note, UserWarning, stacklevel=2)
    return [
        {"params": tensors, "lr": lr * multipliers.lr_mult, "weight_decay": weight_decay * multipliers.decay_mult}
        for multipliers, tensors in applied.parameters.items()
    ]


def apply_rules(registry: WeightRegistry, rules: Rules) -> AppliedRules:
    """Give each name the first rule that matches it, and each weight what the rules of all its names say."""
    _validate_rules(rules)
    matching = {slot: _matching_globs(slot, rules) for slot in registry.parameters}
    winning = {slot: globs[0] for slot, globs in matching.items() if globs}
    by_tensor: dict[int, Multipliers] = {}
    conflicts: list[Finding] = []
    for group in registry.groups:
        multipliers, group_conflicts = _multipliers_of(group, winning, rules)
        conflicts += group_conflicts
        by_tensor.update((id(slot.tensor), multipliers) for slot in group)
    parameters: dict[Multipliers, list[Tensor]] = {}
    for tensor in distinct_tensors(matching):
        parameters.setdefault(by_tensor[id(tensor)], []).append(tensor)
    matched = set[str]().union(*matching.values())
    return AppliedRules(parameters, conflicts, _idle_rules(rules, matched, set(winning.values())))


def _matching_globs(slot: Slot, rules: Rules) -> list[str]:
    """A name with brackets in it does not match itself as a glob, so equality counts too."""
    names = (slot.name, slot.wrapped_name)
    return [glob for glob in rules if any(glob == name or fnmatchcase(name, glob) for name in names)]


def _multipliers_of(group: list[Slot], winning: dict[Slot, str], rules: Rules) -> tuple[Multipliers, list[Finding]]:
    """Those of one weight, and a finding for each on which its names disagree. `winning` has each name's rule."""
    ruled = {slot: winning[slot] for slot in group if slot in winning}
    chosen = {}
    conflicts = []
    for key in Multipliers._fields:
        explicit = _explicit_values(key, ruled, rules)
        if not explicit:
            continue
        first = explicit[0]
        chosen[key] = first.value
        if others := [other for other in explicit if other.value != first.value]:
            conflicts.append(_conflict(key, first, others[0], group))
    return Multipliers(**chosen), conflicts


def _explicit_values(key: str, ruled: dict[Slot, str], rules: Rules) -> list[_ExplicitValue]:
    return [_ExplicitValue(slot, glob, float(rules[glob][key])) for slot, glob in ruled.items() if key in rules[glob]]


def _idle_rules(rules: Rules, matched: set[str], applied: set[str]) -> list[str]:
    """A note for each glob that is not `applied` to any name. `matched` has those that fit one at all."""
    notes = []
    for glob in rules:
        if glob not in matched:
            notes.append(f"The rule {glob!r} matches no parameter.")
        elif glob not in applied and glob != "*":  # a catch-all with nothing left to catch is no mistake
            notes.append(f"The rule {glob!r} never applies, since earlier rules take all its parameters.")
    return notes


def _conflict(key: str, first: _ExplicitValue, other: _ExplicitValue, group: list[Slot]) -> Finding:
    message = (
        f"{first.slot.name} and {other.slot.name} are one weight, but the rule {first.glob!r} gives it "
        f"{key}={first.value:g} and the rule {other.glob!r} gives it {key}={other.value:g}. Make them agree, or leave "
        f"{key} out of one so that it inherits."
    )
    return Finding(
        kind=Kind.RULE_CONFLICT,
        message=message,
        site=other.slot.site,
        names=names_of(group),
        phase="update",
        evidence={"key": key, "rules": [first.glob, other.glob], "values": [first.value, other.value]},
    )


def _validate_setting(name: str, value: object) -> None:
    """torch's optimizers also take a learning rate that is a tensor."""
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not _is_amount(number):
        raise GradproofError(f"{name} must be a number from 0, not {value!r:.40}.")


def _validate_rules(rules: object) -> None:
    if not isinstance(rules, Mapping):
        raise GradproofError(f"The rules must be a dict such as {_EXAMPLE}, not {type(rules).__name__}.")
    for glob, rule in rules.items():
        if not isinstance(glob, str) or not isinstance(rule, Mapping):
            raise GradproofError(f"The rule {glob!r:.60}: {rule!r:.60} must have the form {_EXAMPLE}.")
        for key, value in rule.items():
            if key not in Multipliers._fields:
                raise GradproofError(
                    f"The rule {glob!r:.60} has the key {key!r:.40}. The keys are lr_mult and decay_mult."
                )
            if not _is_amount(value):
                raise GradproofError(f"The rule {glob!r:.60} has {key}={value!r:.40}. Give a number from 0.")


def _is_amount(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    return not value < 0 and value < _LARGEST_AMOUNT
