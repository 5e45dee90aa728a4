"""Turns faults into findings: what is at fault in each site, on which line, and which sites share one cause."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from gradproof import _torch
from gradproof._compare import backward, forward, weights
from gradproof._compare.accuracy import Loss
from gradproof._compare.flows import Graph
from gradproof._compare.pairs import ROLES, Pair, Role
from gradproof._compare.shadows import Setting, is_below
from gradproof._numerics import measures, patterns
from gradproof._report import Finding, Kind
from gradproof._report.words import amount, listing
from gradproof._run import frames, sites
from gradproof._run.frames import Line
from gradproof._shadow.tape import Load, Op, Ref

Keyed = tuple[Any, Finding]
"""A finding, and what the findings of the same cause at other sites share."""

_MANY = 6


def merged(found: Iterable[Keyed]) -> list[Finding]:
    """One finding for each cause, at its first site, with the others listed."""
    found = list(found)
    kinds = {key for key, _ in found if key[0] == Kind.DIFFERENT_WEIGHTS}
    groups: dict[Any, list[Finding]] = {}
    for key, finding in found:
        wholesale = (
            key in kinds and sum(other[1] == key[1] for other in kinds) > _MANY
        )  # a checkpoint that did not load
        groups.setdefault(key[:2] if wholesale else key, []).append(finding)
    return [
        replace(
            group[0],
            names=tuple(dict.fromkeys(name for finding in group for name in finding.names)),
            evidence=group[0].evidence | {"sites": list(dict.fromkeys(finding.site for finding in group))},
        )
        for group in groups.values()
    ]


def of_weights(setting: Setting, pair: Pair) -> Keyed | None:
    """A finding about a pair's own weights, if they differ."""
    couples = [couple for couple in setting.weights.of[pair].couples if couple.differs]
    if not couples:
        return None
    first = couples[0]
    others = ((weight.name, weight.value) for weight in setting.weights.reference if weight is not first.reference)
    label, words = weights.describe(first.reference.value, first.candidate.value, others)
    evidence: dict[str, Any] = {"cause": label}
    if first.reference.ref.shape == first.candidate.ref.shape and measures.is_float(first.reference.ref.dtype):
        values = first.candidate.value.to(first.reference.value.device), first.reference.value
        evidence |= {"tensor": first.candidate.name, **measures.worst_element(*values)}
    names = tuple(couple.candidate.name for couple in couples)
    finding = _finding(pair, Kind.DIFFERENT_WEIGHTS, f"{names[0]} {words}.", "forward", None, evidence, names)
    return (Kind.DIFFERENT_WEIGHTS, label, re.sub(r"\d+", "", names[0])), finding


def of_forward(setting: Setting, fault: forward.Fault, expected: Any) -> Keyed:
    """A finding about a pair's forward."""
    pair = fault.pair
    about_weights = of_weights(setting, pair)
    if about_weights is not None:
        return about_weights
    ops = {role: setting.sides[role].tape.ops(pair.own(role)) for role in ROLES}
    tensor = fault.link.name if fault.at is pair else f"{fault.link.name} of {fault.at.site}"
    what = f"its {tensor}" if fault.at is pair else f"what it passes to {fault.at.site}"
    effect = f"differs by {amount(fault.gap)}"
    if fault.got is not None and fault.got.is_floating_point():
        ratio = measures.dot(fault.got, expected) / (measures.norm(expected) ** 2 or 1.0)
        if ratio and measures.distance(fault.got, ratio * expected) < 1e-6 * measures.distance(fault.got, expected):
            effect = patterns.scaled(ratio, [("it", tuple(expected.shape))]).describe()
    evidence = {"tensor": tensor, "gap": fault.gap, **fault.evidence}

    casts = {role: [op for op in ops[role] if _lowered(op, setting)] for role in ROLES}
    lowered: list[Role] = [role for role in ROLES if casts[role]]
    if len(lowered) == 1:
        op = casts[lowered[0]][0]
        dtype = measures.dtype_name(next(ref.dtype for ref in op.results if is_below(ref.dtype, setting.precision)))
        who = "This site rounds" if lowered[0] == "candidate" else "The reference rounds"
        other = "the reference" if lowered[0] == "candidate" else "this site"
        message = f"{who} to {dtype} where {other} does not, so {what} {effect}."
        line = op.place.line if lowered[0] == "candidate" else _parting_line(pair, ops)
        return (Kind.LOST_PRECISION, _code(pair), line), _finding(
            pair, Kind.LOST_PRECISION, message, "forward", line, evidence
        )

    clues, line = _clues(setting, pair), _parting_line(pair, ops)
    message = f"This site's own code is at fault: on the same inputs and in exact arithmetic, {what} {effect}."
    if modes := _modes(setting, pair):
        message = (
            f"The candidate is in {modes[1]} mode here and the reference in {modes[0]} mode, and {what} {effect}. "
            "Call .train() or .eval() on both, and compare again."
        )
    message += "".join(f" The {clue}." for clue in clues)
    own_line = line if _definition(pair.candidate.module) else None  # torch's modules have only their caller's line
    key = Kind.DIFFERENT_CODE, _code(pair), own_line, tuple(settings(pair)), modes
    return key, _finding(pair, Kind.DIFFERENT_CODE, message, "forward", line, evidence)


def of_backward(setting: Setting, graphs: dict[Role, Graph], fault: backward.Fault) -> Keyed:
    """A finding about a pair's backward."""
    pair, tape = fault.pair, setting.sides["candidate"].tape
    nodes = [node for inner in pair.walk() for node in backward.own_nodes(graphs, inner, "candidate") if node.custom]
    nodes = [node for node in backward.own_nodes(graphs, pair, "candidate") if node.custom] or nodes
    evidence: dict[str, Any] = {"node": nodes[-1].name} if nodes else {}
    if fault.overwrite is not None:
        message = "Its backward writes into its incoming gradient, which other parts of the graph may still need."
        kind, line = Kind.BACKWARD_OVERWRITES, fault.overwrite.place.line
        return (kind, line), _finding(pair, kind, message, "backward", line, evidence)
    assert fault.got is not None and fault.expected is not None
    evidence |= {"tensor": f"the gradient of {fault.name}", "gap": fault.gap}
    evidence |= measures.worst_element(fault.got, fault.expected)
    cuts = {
        role: [c for c in setting.sides[role].tape.cuts if c.reads and c.place.site in _own_sites(pair, role)]
        for role in ROLES
    }
    cause = (
        patterns.find(fault.got, fault.expected, [("it", tuple(fault.got.shape))]).describe().partition("; for a")[0]
    )
    cause = "is not zero, and the reference's is" if not measures.norm(fault.expected) else cause
    kind, message = Kind.DIFFERENT_GRADIENT, f"The forward agrees, but the gradient of {fault.name} {cause}."
    line = nodes[-1].defined_at if nodes else _definition(pair.candidate.module)
    if len(cuts["candidate"]) > len(cuts["reference"]):
        cut = cuts["candidate"][-1]
        kind, line = Kind.CUT_GRADIENT, cut.place.line
        how = cut.how if cut.how in ("detach", ".data", "no_grad") else cut.documented or "this line"
        message = (
            f"The forward agrees, but {how} cuts a gradient that the reference keeps: that of {fault.name} {cause}."
        )
    elif len(cuts["candidate"]) < len(cuts["reference"]):
        cut = cuts["reference"][-1]
        message += f" Only the reference has {cut.documented or cut.how}, at {cut.place.line or 'this site'}."
    elif not nodes:
        hooked = (op.place.line for op in tape.ops(range(tape.forward_end, len(tape.entries))) if _in_hook(op, pair))
        line = next(hooked, line)
    finding = _finding(pair, kind, message, "backward", line, evidence, tuple(fault.weights))
    return (kind, _code(pair), line, cause if "times too" in cause else None), finding


def of_loss(setting: Setting, loss: Loss, opaque: bool) -> Keyed:
    """A finding about a site that is less accurate than the reference in the same precision."""
    pair = loss.pair
    about_weights = of_weights(setting, pair)
    if about_weights is not None:
        return about_weights
    dtype = measures.dtype_name(setting.precision)
    what = loss.what
    size = (
        f"{what} is off by {amount(loss.error)}, {loss.error / loss.honest:.0f} times what {dtype} costs the reference"
    )
    ops = {role: setting.sides[role].tape.ops(pair.own(role)) for role in ROLES}
    kind, line = Kind.LOST_PRECISION, _parting_line(pair, ops)
    message = f"The formula is the same, but this site loses precision: {size}. Compute it in a wider dtype."
    if opaque:
        kind = Kind.DIFFERENT_GRADIENT if loss.backward else Kind.DIFFERENT_CODE
        message = (
            f"On the same inputs {size}. Part of it runs outside torch, so formula and rounding cannot be told apart."
        )
    evidence = {"tensor": what, "error": loss.error, "honest": loss.honest, **loss.evidence}
    phase = "backward" if loss.backward else "forward"
    return (kind, _code(pair), line, phase), _finding(pair, kind, message, phase, line, evidence)


def _finding(
    pair: Pair,
    kind: Kind,
    message: str,
    phase: Any,
    line: Line | None,
    evidence: dict[str, Any],
    names: tuple[str, ...] = (),
) -> Finding:
    evidence = evidence | {"reference_site": pair.reference.site}
    source = str(line) if line else None
    return Finding(
        kind=kind, message=message, site=pair.site, names=names, phase=phase, source=source, evidence=evidence
    )


def _code(pair: Pair) -> tuple[str, str]:
    return pair.reference.type, pair.candidate.type


def _own_sites(pair: Pair, role: Role) -> set[str]:
    inner = {call.site for child in pair.children for call in child.call(role).walk()}
    return {call.site for call in pair.call(role).walk()} - inner


def _in_hook(op: Op, pair: Pair) -> bool:
    return op.node is not None and op.place.line != op.node.place.line and pair.site in op.place.stack


def _lowered(op: Op, setting: Setting) -> bool:
    return any(is_below(ref.dtype, setting.precision) for ref in op.results)


def _definition(module: nn.Module | None) -> Line | None:
    return None if module is None else frames.definition(_torch.unwrapped(module).forward)


def _gist(op: Op) -> tuple[Any, ...]:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(plain, value))
        return value.shape if isinstance(value, Ref) else value if isinstance(value, int | float | str) else None

    return op.func, plain(op.args), plain([op.kwargs[key] for key in sorted(op.kwargs)])


def _parting_line(pair: Pair, ops: dict[Role, list[Op]]) -> Line | None:
    """The candidate's first line that runs an operator which the reference does not run at that point."""
    ours, theirs = ([op for op in ops[role] if _torch.schema(op.func).name not in _torch.COPIES] for role in ROLES)
    for index, op in enumerate(theirs):
        if index >= len(ours) or _gist(op) != _gist(ours[index]):
            return op.place.line
    return _definition(pair.candidate.module) or next((op.place.line for op in theirs), None)


def settings(pair: Pair) -> list[str]:
    """Plain attributes in which the two modules differ."""
    return list(_differing(pair).values())


def _differing(pair: Pair) -> dict[str, str]:
    if pair.reference.module is None or pair.candidate.module is None:
        return {}
    both = sites.settings(pair.reference.module), sites.settings(pair.candidate.module)
    return sites.differing(*both, pair.reference.type == pair.candidate.type)


def _modes(setting: Setting, pair: Pair) -> tuple[str, ...]:
    """Train and eval, where that is all that tells the modules apart, or only the one in train mode draws numbers."""
    modules = [module for role in ROLES if (module := pair.call(role).module) is not None]
    training = [_torch.unwrapped(module).training for module in modules]
    if len(set(training)) < 2:
        return ()
    entries = [[setting.sides[role].tape.entries[position] for position in pair.own(role)] for role in ROLES]
    draws = [any(isinstance(entry, Load) and entry.random for entry in side) for side in entries]
    explains = draws == training or "training" in _differing(pair)
    return tuple("train" if flag else "eval" for flag in training) if explains else ()


def _clues(setting: Setting, pair: Pair) -> list[str]:
    clues = [f"candidate has {words}" for key, words in _differing(pair).items() if key != "training"][:3]
    if pair.reference.type != pair.candidate.type:
        clues.append(f"candidate's class is {pair.candidate.type}, and the reference's {pair.reference.type}")
    holdings = setting.weights.of[pair]
    for role in ROLES:
        names = [weight.name for weight in holdings.spare[role] if isinstance(weight.tensor, nn.Parameter)]
        if names and holdings.regrouped and role == "candidate":
            clues.append(f"values of {listing(names)} are right, so look at their order and at the code")
        elif names and not holdings.regrouped:
            clues.append(f"{role}'s {listing(names)} {'has' if len(names) == 1 else 'have'} no counterpart")
    return clues
