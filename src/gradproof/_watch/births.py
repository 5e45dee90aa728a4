"""Where NaN or infinity was born: found by running the step's forwards again, or by hooks on the loss's own nodes."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._report import Phase
from gradproof._run.frames import Line
from gradproof._watch import samples
from gradproof._watch.deep_look import follow
from gradproof._watch.events import Forward, tensors_in
from gradproof._watch.findings import Findings
from gradproof._watch.flow import Flow, Op
from gradproof._watch.graph import Graph
from gradproof._watch.law import Hook
from gradproof._watch.registry import Registry, Site, Weight
from gradproof._watch.rerun import CannotRerunError

_FILLS = ("", "masked_fill", "full", "full_like", "new_full", "fill", "where", "triu", "tensor", "setitem")
"""An infinity from one of these is a mask, and meant."""

UNKNOWN = "?"
IN_THE_LOSS = "loss"
"""These stand for an operator that was not found: anywhere, or after all models were searched."""


@dataclass
class Birth:
    """The operator that first made NaN or infinity from finite values. `weight` is one that already held some."""

    phase: Phase
    operator: str
    line: Line | None
    site: Site | None = None
    weight: Weight | None = None
    from_mask: bool = False

    def describe(self, findings: Findings) -> str:
        """Where it is, and what to try."""
        if self.weight is not None:
            return self._describe_weight(findings.words(self.weight.model, self.weight.name))
        place = "the loss" if self.site is None else findings.words(self.site.model, self.site.path)
        if self.phase == "input":
            return f"The input of {place} holds NaN or infinity. Check the data and its preprocessing."
        if self.operator == UNKNOWN:
            return "NaN or infinity appears in code that could not be run again to find the place. Try detect_anomaly."
        if not self.operator:
            return f"A buffer or a constant of {place} holds NaN or infinity. Check how it was computed."
        return self._describe_operator(place if self.operator == IN_THE_LOSS else f"{self.operator}, in {place}")

    def _describe_weight(self, name: str) -> str:
        if self.phase == "update":
            return (
                f"The optimizer turns finite gradients into NaN or infinity in {name}. In float16, Adam's eps and its "
                "squared gradients round to zero: keep the weights in float32."
            )
        return (
            f"{name} holds NaN or infinity, from its initialisation or from a step in which no values were read. "
            "Watch with every=1 to see where it first appears."
        )

    def _describe_operator(self, place: str) -> str:
        if self.from_mask:
            return f"NaN first appears in {place}, from a mask's infinity. Look for a row that is all masked."
        if self.phase == "backward":
            return (
                f"NaN or infinity first appears in the backward of {place}, from finite values. sqrt, norm, log, acos "
                "and division have no finite derivative at the edge of their range: add a small eps, or clamp."
            )
        return (
            f"NaN or infinity first appears in {place}. Look for a log or a division at zero, a root of a negative "
            "number, an overflow, or targets that hold NaN."
        )


def is_finite(tensor: Tensor | None) -> bool:
    """Whether this rank's part of a tensor has no NaN and no infinity."""
    with _torch.invisible():
        values = samples.plain(tensor)
        return values is None or not values.is_floating_point() or measures.all_finite(values)


class NodeWatch:
    """Hooks on some nodes of a backward, which note the first that turns finite gradients into others."""

    def __init__(self, nodes: list[Node], shielded: Callable[[Hook], Hook], largest: float = math.inf) -> None:
        self.culprit: tuple[str, int] | None = None
        self._largest = largest
        self._hooks = ExitStack()
        for node in nodes:
            check = functools.partial(self._check, (_torch.node_name(node), _torch.node_number(node)))
            self._hooks.enter_context(node.register_hook(shielded(check)))

    def _check(self, node: tuple[str, int], sent: Any, received: Any) -> None:
        small = [each for each in sent if each is not None and not each.is_nested and each.numel() <= self._largest]
        if self.culprit is None and not all(map(is_finite, small)) and all(map(is_finite, received)):
            self.culprit = node

    def close(self) -> None:
        """Take the hooks off."""
        self._hooks.close()


class _Search:
    """One rerun of a forward and its backward."""

    def __init__(self, registry: Registry, forward: Forward, with_backward: bool) -> None:
        self.birth: Birth | None = None
        self._forward = forward
        self._with_backward = with_backward
        self._flow = Flow(registry, self._on_op, self._reraise)
        self._holds: dict[Op, str] = {}
        self._last_nodes: list[tuple[int, Op]] = []
        self._flow.mode.put_in_place()
        try:
            follow(self._flow, registry, forward, self._on_result)
        finally:
            self._flow.close()

    @staticmethod
    def _reraise(error: Exception) -> None:
        raise error

    def _on_op(self, op: Op, inputs: list[Tensor], result: Tensor) -> None:
        self._last_nodes.append((_torch.last_node_number(), op))
        if op.name.startswith(("empty", "new_empty")) or is_finite(result):
            return
        self._holds[op] = _what_it_holds(result)
        for operand, tensor in zip(op.operands, inputs, strict=False):
            if not operand.name and tensor is not result and not is_finite(tensor):
                self._holds[operand] = _what_it_holds(tensor)

    def _on_result(self, result: Any) -> None:
        self._flow.paused = True
        outputs = [each for each in tensors_in(result) if _torch.is_dense(each)]
        for op in map(self._flow.op_of, outputs):
            self.birth = self.birth or (self._trace_back(op) if op in self._holds else None)
        if self.birth is None and self._with_backward:
            self._search_backward([each for each in outputs if each.grad_fn is not None])

    def _trace_back(self, op: Op) -> Birth | None:
        first_nan = self._origin(op, "nan") if self._holds[op] == "nan" else None
        origin = self._origin(first_nan or op, "inf")
        is_mask = self._holds[origin] == "inf" and origin.name in _FILLS and origin.weight is None
        if is_mask and first_nan is not None:
            return Birth("forward", first_nan.name, first_nan.line, first_nan.site, from_mask=True)
        if not origin.name:
            is_input = origin.weight is None and not all(map(is_finite, self._forward.inputs))
            return Birth("input" if is_input else "forward", "", self._forward.line, self._forward.site, origin.weight)
        return None if is_mask else Birth("forward", origin.name, origin.line, origin.site)

    def _origin(self, op: Op, what: str) -> Op:
        while earlier := [each for each in op.operands if self._holds.get(each) == what]:
            op = earlier[0]
        return op

    def _search_backward(self, outputs: list[Tensor]) -> None:
        graph = Graph.behind(outputs)
        leaves = [leaf.tensor for leaf in graph.leaves()]
        if not leaves:
            return
        watch = NodeWatch([node for node, inputs in graph.inputs.items() if inputs], shielded=lambda hook: hook)
        torch.autograd.grad(outputs, leaves, [torch.rand_like(each) for each in outputs], allow_unused=True)
        watch.close()
        if watch.culprit is not None:
            name, number = watch.culprit
            op = next((op for last, op in self._last_nodes if last >= number), self._last_nodes[-1][1])
            self.birth = Birth("backward", name, op.line, op.site)


def _what_it_holds(tensor: Tensor) -> str:
    return "nan" if bool(tensor.isnan().any()) else "inf"


def in_forwards(registry: Registry, forwards: list[Forward], with_backward: bool) -> tuple[Birth | None, bool]:
    """The first birth in some calls of models, and whether all of them could be searched."""
    searched = 0
    for forward in forwards:
        with suppress(CannotRerunError):
            if (birth := _Search(registry, forward, with_backward).birth) is not None:
                return birth, True
            searched += 1
    return None, 0 < searched == len(forwards)
