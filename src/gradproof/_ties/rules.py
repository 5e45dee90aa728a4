"""Multipliers of the learning rate and the decay by name, made safe for weights that have several names."""

import numbers
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from gradproof._report import Finding, GradproofError, Kind, ReportBuilder
from gradproof._run import arguments
from gradproof._ties import expectation
from gradproof._ties.registry import Registry, Slot, names, objects

Rules = Mapping[str, Mapping[str, float]]

KEYS = ("lr_mult", "decay_mult")
_EXAMPLE = "{'*.bias': {'decay_mult': 0}}"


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
    """
    registry = Registry(arguments.module(model, "param_groups"))
    for name, value in (("lr", lr), ("weight_decay", weight_decay)):
        if not _is_amount(value.item() if isinstance(value, Tensor) and value.numel() == 1 else value):
            raise GradproofError(f"{name} must be a number from 0, not {value!r:.40}.")
    builder = ReportBuilder()
    expectation.judge(registry, expectation.Expectation(), builder)
    resolved = resolve(registry, rules)
    for finding in builder.findings + resolved.conflicts:
        raise GradproofError(finding.message)
    if not weight_decay and any("decay_mult" in rule for rule in rules.values()):
        resolved.notes.append("The rules set decay_mult, but every group gets weight_decay=0. Pass it to param_groups.")
    for note in resolved.notes:
        warnings.warn(note, UserWarning, stacklevel=2)
    groups: dict[tuple[float, ...], list[Tensor]] = {}
    for tensor, multipliers in resolved.weights:
        groups.setdefault(multipliers, []).append(tensor)
    return [{"params": tensors, "lr": lr * a, "weight_decay": weight_decay * b} for (a, b), tensors in groups.items()]


@dataclass
class Resolved:
    """Each parameter with its multipliers, and what is wrong or idle among the rules."""

    weights: list[tuple[Tensor, tuple[float, ...]]] = field(default_factory=list)
    conflicts: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def resolve(registry: Registry, rules: Any) -> Resolved:
    """Apply the rules to every name."""
    _validate(rules)
    result = Resolved()
    parameters = [slot for slot in registry.slots.values() if slot.is_parameter]
    matches = {
        slot: [g for g in rules if any(g == n or fnmatchcase(n, g) for n in (slot.name, slot.raw))]
        for slot in parameters
    }
    chosen: dict[int, tuple[float, ...]] = {}
    for group in registry.groups:
        ruled = [(slot, matches[slot][0]) for slot in group if matches.get(slot)]
        multipliers = []
        for key in KEYS:
            explicit = [(slot, glob, float(rules[glob][key])) for slot, glob in ruled if key in rules[glob]]
            other = next((each for each in explicit if each[2] != explicit[0][2]), None)
            result.conflicts += [] if other is None else [_conflict(key, explicit[0], other, group)]
            multipliers.append(explicit[0][2] if explicit else 1.0)
        chosen |= {id(slot.tensor): tuple(multipliers) for slot in group}
    result.weights = [(tensor, chosen[id(tensor)]) for tensor in objects(parameters)]
    matching, winning = (
        {glob for found in matches.values() for glob in found},
        {found[0] for found in matches.values() if found},
    )
    for glob in [glob for glob in rules if glob not in winning and not (glob == "*" and matching)]:
        why = (
            "never applies, since earlier rules take all its parameters" if glob in matching else "matches no parameter"
        )
        result.notes.append(f"The rule {glob!r} {why}.")
    return result


def _conflict(key: str, first: tuple[Slot, str, float], other: tuple[Slot, str, float], group: list[Slot]) -> Finding:
    message = (
        f"{first[0].name} and {other[0].name} are one weight, but the rule {first[1]!r} gives it "
        f"{key}={first[2]:g} and "
        f"the rule {other[1]!r} gives it {key}={other[2]:g}. Make them agree, or leave {key} out of one "
        "so that it inherits."
    )
    evidence = {"key": key, "rules": [first[1], other[1]], "values": [first[2], other[2]]}
    return Finding(
        kind=Kind.RULE_CONFLICT,
        message=message,
        site=other[0].site,
        names=names(group),
        phase="update",
        evidence=evidence,
    )


def _validate(rules: Any) -> None:
    if not isinstance(rules, Mapping):
        raise GradproofError(f"The rules must be a dict such as {_EXAMPLE}, not {type(rules).__name__}.")
    for glob, rule in rules.items():
        if not isinstance(glob, str) or not isinstance(rule, Mapping):
            raise GradproofError(f"The rule {glob!r:.60}: {rule!r:.60} must have the form {_EXAMPLE}.")
        for key, value in rule.items():
            if key not in KEYS:
                raise GradproofError(
                    f"The rule {glob!r:.60} has the key {key!r:.40}. The keys are lr_mult and decay_mult."
                )
            if not _is_amount(value):
                raise GradproofError(f"The rule {glob!r:.60} has {key}={value!r:.40}. Give a number from 0.")


def _is_amount(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= value < 1e300  # type: ignore[operator]
