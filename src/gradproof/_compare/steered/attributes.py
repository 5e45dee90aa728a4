"""Finds the attribute of a node that differs from the setting of the reference's module."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gradproof._compare.steered.blame import Fault
from gradproof._compare.steered.sides import Sides
from gradproof._run.graph import Node

_LITERALS = {"eps": 1e-2, "negative_slope": 1.0}
"""Settings that may be a constant of the graph, each with the most that it can be."""

_FLOAT32_DIGITS = 1e-6
_HALF_DIGITS = 0.02
_EPS_NAMES = ("eps", "variance_epsilon", "epsilon")
_SAME_NAMES = (
    *("padding", "stride", "dilation", "groups", "kernel_size", "ceil_mode", "count_include_pad"),
    *("approximate", "negative_slope", "training"),
)


@dataclass(frozen=True)
class OtherAttribute:
    """A node's attribute `name` is `got`, where the reference's `setting` is `expected`."""

    node: str
    name: str
    got: Any
    setting: str
    expected: Any

    def describe(self) -> str:
        """The sentence."""
        theirs, ours = f"{self.name}={_shown(self.got)}", f"{self.setting}={_shown(self.expected)}"
        return f"{self.node} has {theirs}, and the reference {ours}."


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else f"{value!r:.60}"


def differences(sides: Sides, fault: Fault) -> list[OtherAttribute]:
    """Those among the nodes at fault."""
    run = sides.reference.run
    if run is None:
        return list(_between_nodes(fault))
    found = []
    for site in fault.sites:
        module = run.module(site.partition("#")[0])
        expected = dict(_expected(module.type, module.settings))
        found += [each for node in fault.nodes for each in _of_node(node, expected)]
        found += _of_literals(sides, fault, expected)
    return list(dict.fromkeys(found))


def _expected(kind: str, settings: Mapping[str, Any]) -> Iterator[tuple[str, tuple[str, Any, Any]]]:
    """By the names of `Node.settings`: the module's own setting, its value, and the value that a node must have."""
    pads_itself = settings.get("padding_mode", "zeros") != "zeros" or isinstance(settings.get("padding"), str)
    for name in _SAME_NAMES:
        if settings.get(name) is not None and not (name == "padding" and pads_itself):
            yield name, (name, settings[name], settings[name])
    for name in _EPS_NAMES:
        if isinstance(settings.get(name), float):
            yield "eps", (name, settings[name], settings[name])
    if kind == "GRU":
        yield "linear_before_reset", ("in effect linear_before_reset", 1, 1)
    if kind in ("Hardsigmoid", "Hardswish"):
        yield "slope", ("in effect slope", 1 / 6, 1 / 6)
    if isinstance(settings.get("mode"), str) and "align_corners" in settings:
        mode, corners = settings["mode"], bool(settings["align_corners"])
        yield "interpolation", ("mode", mode, next((each for each in ("linear", "cubic") if each in mode), "nearest"))
        if "nearest" not in mode:
            yield "coordinates", ("align_corners", corners, "align_corners" if corners else "half_pixel")


def _of_node(node: Node, expected: Mapping[str, tuple[str, Any, Any]]) -> Iterator[OtherAttribute]:
    for key, (setting, shown, value) in expected.items():
        theirs = node.settings.get(key)
        if theirs is not None and not _is_same(theirs.in_torch, value):
            yield OtherAttribute(node.name, theirs.name, _hashable(theirs.value), setting, shown)


def _of_literals(sides: Sides, fault: Fault, expected: Mapping[str, tuple[str, Any, Any]]) -> Iterator[OtherAttribute]:
    """An operator that is spelled out has its setting as a small constant. So has a quantiser its scale."""
    nodes = fault.judgement.segments.candidate.nodes
    for key in () if fault.judgement.is_quantised else _LITERALS.keys() & expected.keys():
        setting, value, _ = expected[key]
        small = [(node, each) for node in nodes for each in _numbers(sides, node) if 0 < each < _LITERALS[key]]
        has_it = any(math.isclose(each, value, rel_tol=_HALF_DIGITS) for _, each in small)
        if small and not has_it and not any(key in node.settings for node in nodes):
            node, got = min(small, key=lambda each: each[1])
            yield OtherAttribute(node.name, key, got, setting, value)


def _numbers(sides: Sides, node: Node) -> list[float]:
    stored = [sides.candidate.stored[name] for name in node.inputs if name in sides.candidate.stored]
    return [*node.numbers, *(float(each) for each in stored if each.numel() == 1 and each.is_floating_point())]


def _between_nodes(fault: Fault) -> Iterator[OtherAttribute]:
    """For two graphs, the attributes of the same operator."""
    for ours in fault.judgement.segments.reference.nodes:
        expected = {key: (each.name, _hashable(each.value), each.in_torch) for key, each in ours.settings.items()}
        for theirs in [node for node in fault.nodes if node.op == ours.op][-1:]:
            yield from _of_node(theirs, expected)


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _is_same(got: Any, expected: Any) -> bool:
    """A number stands for itself in every dim, and an empty list for the default."""
    if isinstance(got, tuple | list) or isinstance(expected, tuple | list):
        ours, theirs = (list(each) if isinstance(each, tuple | list) else [each] for each in (expected, got))
        if len(ours) != len(theirs) and 1 in (len(ours), len(theirs)):
            return all(_is_same(one, other) for one in theirs for other in ours)
        return not theirs or ours == theirs
    if isinstance(got, float) and isinstance(expected, int | float):
        return math.isclose(got, expected, rel_tol=_FLOAT32_DIGITS)
    return bool(got == expected or got == f"pytorch_{expected}")
