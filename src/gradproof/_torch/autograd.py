"""The autograd graph and its engine: nodes, their hooks, and each run of a backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradproof._torch.functions import function_of
from gradproof._torch.interception import Around, Interception, patched, probe_tensor, skipped_by_compiler


def node_number(node: Any) -> int:
    """The number of an autograd node; nodes count up as a thread makes them."""
    return int(node._sequence_nr())


def last_node_number() -> int:
    """The number of the autograd node that this thread made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_node() -> Node | None:
    """The autograd node whose backward is running."""
    node: Node | None = torch._C._current_autograd_node()
    return node


def node_name(node: Node) -> str:
    """Such as "MulBackward0", without a C++ namespace."""
    return node.name().replace("torch::autograd::", "")


def is_custom(node: Node) -> bool:
    """Whether the node's backward was written outside torch's own formulas, in Python or in C++."""
    return function_of(node) is not None or "CppNode" in node.name()


def leaf_of(node: Node | None) -> Tensor | None:
    """The leaf into whose `.grad` a node accumulates, if it is such a node."""
    return getattr(node, "variable", None) if node is not None and function_of(node) is None else None


def cast_result(node: Any) -> torch.dtype | None:
    """The dtype that a node's forward cast to, if that was a cast. A release that does not tell gives None."""
    if not node.name().startswith("ToCopyBackward") or not hasattr(node, "_input_metadata"):
        return None
    dtype: torch.dtype = node._input_metadata[0].dtype
    return dtype


def counted_labels(node: Any) -> Tensor | None:
    """For the node of a cross entropy, the total weight of the labels that it does not ignore."""
    if not node.name().startswith("NllLoss") or not hasattr(node, "_raw_saved_total_weight"):
        return None
    if getattr(node._raw_saved_total_weight, "unpack_hook", True):  # to unpack it would run a checkpoint's forward
        return None
    total: Tensor = node._saved_total_weight
    return total


def has_hooks(tensor: Tensor) -> bool:
    """Whether a hook may change the gradient on its way to the tensor."""
    return bool(tensor._backward_hooks)


def has_post_accumulate_hook(tensor: Tensor) -> bool:
    """Whether something is to run once a backward has filled its `.grad`."""
    return bool(tensor._post_accumulate_grad_hooks)


@contextmanager
def unnoticed(weights: Sequence[Tensor]) -> Iterator[None]:
    """Meanwhile no hook that follows an accumulation, and may step an optimizer, hears of a backward.

    Afterwards the weights have their old versions, which the user's graphs have saved. So restore their values too.
    """
    tables = [table for weight in weights if (table := weight._post_accumulate_grad_hooks)]
    hooks = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        versioned = tuple(weight for weight in weights if not weight.is_inference())
        with torch.autograd.grad_mode._unsafe_preserve_version_counter(versioned):
            yield
    finally:
        for table, saved in zip(tables, hooks, strict=True):
            table.update(saved)


def hook_first(tensor: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """Register a hook ahead of those that a tensor has, and return its handle. None if it has no hooks."""
    hooks = tensor._backward_hooks
    if not hooks:
        return None
    others = dict(hooks)
    hooks.clear()
    handle = tensor.register_hook(hook)
    hooks.update(others)
    return handle


class NodeHooks(NamedTuple):
    """What to call before and after the backward of one node, as `register_prehook` and `register_hook` do."""

    node: Node
    before: Callable[..., Any]
    after: Callable[..., Any]


@contextmanager
def _install_hooks(hooks: NodeHooks) -> Iterator[None]:
    with hooks.node.register_prehook(hooks.before), hooks.node.register_hook(hooks.after):
        yield


def _probe_hooks(install: Callable[[NodeHooks], AbstractContextManager[Any]]) -> bool:
    """Both hooks must fire, and we must be able to tell which node runs and when it was made."""
    leaf, seen = probe_tensor(), []
    output = -leaf
    node = output.grad_fn
    assert node is not None
    numbered = node_number(node) == last_node_number()

    def hook(*gradients: Any) -> None:
        seen.append(running_node())

    with install(NodeHooks(node, hook, hook)):
        torch.autograd.grad(output, leaf)
    return numbered and seen == [node, node]


NODE_HOOKS: Interception[NodeHooks] = Interception("the nodes of a backward", _install_hooks, _probe_hooks)


class BackwardKind(NamedTuple):
    """How a backward was asked for. `accumulates` is true for `backward` and false for `autograd.grad`."""

    accumulates: bool
    creates_graph: bool


def _install_backwards(around: Around) -> AbstractContextManager[None]:
    """No hook marks where a backward begins. The patch is below `backward` and `grad`, so it sees their aliases."""
    original = vars(torch.autograd)["_engine_run_backward"]

    @skipped_by_compiler
    def run(*args: Any, **kwargs: Any) -> Any:
        return around(BackwardKind(bool(kwargs.get("accumulate_grad")), bool(args[3])), original, args, kwargs)

    return patched(torch.autograd, "_engine_run_backward", run)


def _probe_backwards(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
    leaf, kinds = probe_tensor(), []

    def around(kind: BackwardKind, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        kinds.append(kind)
        return (leaf,)  # in place of the gradients: a recording that is under way must not hear of this backward

    with install(around):
        (-leaf).backward()
        torch.autograd.grad(-leaf, leaf, create_graph=True)
    return kinds == [BackwardKind(True, False), BackwardKind(False, True)]


BACKWARDS: Interception[Around] = Interception("calls of backward()", _install_backwards, _probe_backwards)
