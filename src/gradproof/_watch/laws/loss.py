"""The loss applies its softmax or sigmoid once, pairs each prediction with its own target, and has no dead term."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._numerics.tolerances import training as rules
from gradproof._report import Kind
from gradproof._run.frames import Line
from gradproof._watch.events import Backward
from gradproof._watch.findings import Problem
from gradproof._watch.flow import Flow, Op
from gradproof._watch.law import Law, Streaks
from gradproof._watch.registry import Site

_TAKE_CLASS_LOGITS = ("cross_entropy", "log_softmax", "softmax", "logsumexp")
_TAKE_BINARY_LOGITS = ("binary_cross_entropy_with_logits", "sigmoid", "log_sigmoid", "logsigmoid")
_SQUASHES = ("softmax", "sigmoid")
_SUMS = ("add", "radd", "iadd", "sub", "rsub", "isub")
_PRODUCTS = ("mul", "rmul", "imul", "div", "truediv", "itruediv")
_PAIRWISE = (*_SUMS, *_PRODUCTS, "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "minimum", "maximum")
_LINEAR = (
    *_SUMS,
    *_PRODUCTS,
    "neg",
    "sum",
    "mean",
    "stack",
    "cat",
    "to",
    "float",
    "clone",
    "squeeze",
    "getitem",
    "view",
    "reshape",
)
_LAYERS = ("linear", "matmul", "bmm", "einsum", "embedding", "cat")


class LossIsWellFormed(Law):
    """It reads the flow of deep looks, two of which must agree."""

    title = "the loss is well formed"
    untested = "It was not tested, since the loss was computed in compiled code or without any module."

    def start(self) -> None:
        self._seen = Streaks(self.clock, needed=2)
        self._on_probabilities: set[Op] = set()
        self._numbers: dict[Line | None, float] = {}

    def on_op(self, op: Op, inputs: list[Tensor], result: Tensor) -> None:
        """A softmax that is written by hand shows only in its values."""
        is_at_loss = op.name == "cross_entropy" or (op.name in _TAKE_CLASS_LOGITS and not op.in_model)
        if is_at_loss and op.tracked and inputs and _are_probabilities(inputs[0]):
            self._on_probabilities.add(op)

    def end_step(self) -> None:
        self._on_probabilities.clear()

    def before_backward(self, backward: Backward) -> None:
        if backward.flow is None or backward.root is None or not backward.root.name:
            return
        self.tested = True
        ops = _after_last_layers(backward.root)
        problems = [*filter(None, map(self._double_activation, ops)), *filter(None, map(_broadcast, ops))]
        for problem in [*problems, *self._constant_terms(backward.flow, backward.root)]:
            problem.step = self._seen.count((problem.kind, problem.line), broken=True)
            if problem.step is not None:
                self.tell(problem)

    def _double_activation(self, op: Op) -> Problem | None:
        if not op.tracked or not op.operands:
            return None
        first = op.operands[0].before_reshapes()
        if op.name == "nll_loss" and first.name in _SQUASHES:
            what, advice = f"nll_loss expects logarithms, and gets the output of a {first.name}", "Use log_softmax."
        elif op in self._on_probabilities or (
            op.name in (*_TAKE_CLASS_LOGITS, *_TAKE_BINARY_LOGITS) and first.name in _SQUASHES
        ):
            squash = first.name if first.name in _SQUASHES else "softmax"
            what = f"{op.name} expects logits, and gets the output of a {squash}"
            advice = f"That flattens the loss and its gradients. Remove the first {squash}."
        else:
            return None
        place = f" at {first.line}" if first.line not in (None, op.line) else ""
        sites = [] if first.site is None else [first.site]
        return _warning(Kind.DOUBLE_ACTIVATION, f"{what}{place}. {advice}", op.line, sites=sites)

    def _constant_terms(self, flow: Flow, root: Op) -> Iterator[Problem]:
        """Numbers that are added to the loss, depend on trained weights, and have no gradient."""
        for op in _sums_of(root):
            if op.number and flow.went_to_python and self._numbers.setdefault(op.line, op.number) != op.number:
                yield _constant_term(op, "It is a Python number, as .item() gives it.", [])
            for term in (each for each in op.operands if not each.tracked and math.prod(each.shape) == 1):
                yield from self._judge_term(flow, op, term)

    def _judge_term(self, flow: Flow, op: Op, term: Op) -> Iterator[Problem]:
        sources = term.ancestors()
        literal = next((each.number for each in sources if each.name in ("tensor", "as_tensor") and each.number), None)
        if literal and flow.went_to_python and self._numbers.setdefault(op.line, literal) != literal:
            yield _constant_term(op, "It was rebuilt from a Python number.", [])
        if not any(
            each.weight is not None and each.tracked and each.weight.stepped | (not self.clock.step) for each in sources
        ):
            return
        cut = next(each for each in sources if not each.tracked and any(operand.tracked for operand in each.operands))
        others = {source for each in op.operands if each is not term for source in each.ancestors()}
        # `x - x.detach()` and its like are meant to change the value and keep the gradient.
        if term not in others and not (
            cut.name == "detach" and cut.operands[0] in others and math.prod(cut.shape) == 1
        ):
            how = "no_grad" if cut.grad != "grad" else f"{cut.name}()"
            how += ", which lacks create_graph=True" if cut.name == "autograd.grad" else ""
            yield _constant_term(
                op, f"Its gradient stops at {how}, at {cut.line}.", [] if cut.site is None else [cut.site]
            )


def _constant_term(op: Op, cause: str, sites: list[Site]) -> Problem:
    message = (
        f"A term of the loss has no gradient, so it changes the number that is logged and not the training. {cause} "
        "Compute it from the model's tensors with differentiable operators."
    )
    return _warning(Kind.CONSTANT_TERM, message, op.line, sites=sites)


def _warning(kind: Kind, message: str, line: Line | None, **more: Any) -> Problem:
    return Problem(kind=kind, message=message, line=line, phase="forward", certain=False, **more)


def _are_probabilities(tensor: Tensor) -> bool:
    if not _torch.is_dense(tensor) or not tensor.is_floating_point() or tensor.ndim < 2 or not tensor.numel():
        return False
    with _torch.invisible():
        rows = tensor[:64]
        if float(rows.min()) < 0:
            return False
        errors = ((rows.float().sum(dim) - 1).abs().max() for dim in {1, rows.ndim - 1} if rows.shape[dim] > 1)
        return any(float(error) <= rules.sums_to_one(measures.eps(tensor.dtype)) for error in errors)


def _after_last_layers(root: Op) -> list[Op]:
    """The ops from which the loss is reached without passing a layer. They make up the loss and its targets."""
    found, todo = {root}, [root]
    for op in todo:
        if op.name not in _LAYERS and not any(len(each.shape) > 0 and each.weight for each in op.operands):
            todo += [each for each in dict.fromkeys(op.operands) if each not in found]
            found.update(op.operands)
    return todo


def _sums_of(root: Op) -> Iterator[Op]:
    """The additions whose results go into the loss with only a factor in between."""
    found, todo = {root}, [root]
    for op in todo:
        tracked = [each for each in op.operands if each.tracked]
        if op.name in _LINEAR and not (op.name in _PRODUCTS and len(tracked) > 1) and len(op.shape) <= 1:
            if op.name in (*_SUMS, "stack"):
                yield op
            todo += [each for each in tracked if each not in found]
            found.update(tracked)


def _broadcast(op: Op) -> Problem | None:
    """Shapes such as (N, 1) and (N,) hold the same N values, and give N times N."""
    if op.name not in _PAIRWISE or len(op.operands) < 2 or not op.is_float:
        return None
    first, second = op.operands[:2]
    sizes = [[size for size in each.shape if size > 1] for each in (first, second)]
    if len(first.shape) == len(second.shape) or sizes[0] != sizes[1] or not sizes[0]:
        return None
    result = tuple(torch.broadcast_shapes(first.shape, second.shape))
    is_pairing = first.before_reshapes() is second.before_reshapes() or (
        op.name in _SUMS and first.tracked and second.tracked
    )
    if math.prod(result) == math.prod(first.shape) or is_pairing:
        return None
    message = (
        f"Shapes {list(first.shape)} and {list(second.shape)} meet in {op.name}() and broadcast to {list(result)}, so "
        "each sample is paired with every other. Give both one shape, with squeeze(-1) or view_as()."
    )
    return _warning(Kind.BROADCAST_LOSS, message, op.line)
