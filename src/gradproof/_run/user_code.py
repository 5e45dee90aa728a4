"""The only door into the user's code, where their exceptions become `SubjectError`s.

A walk of the stack for their lines stops at this file, so it never takes the line that called the check for one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradproof import _torch
from gradproof._report import GradproofError
from gradproof._run import frames

_BRIEF_CHARACTERS = 160


class SubjectError(GradproofError):
    """The user's code raised; `__cause__` holds their exception."""

    @property
    def brief(self) -> str:
        """The type of their exception, and the start of its text."""
        cause = self.__cause__
        first_line = str(cause).strip().partition("\n")[0]
        if len(first_line) > _BRIEF_CHARACTERS:
            first_line = first_line[:_BRIEF_CHARACTERS] + "..."
        return f"{type(cause).__name__}: {first_line}".removesuffix(": ")


def _blamed(what: str, error: BaseException) -> SubjectError:
    """The error as the user's own. Raises `NotInterceptedError` where a missing interception may have caused it."""
    if _torch.raised_in_control_flow(error):
        _torch.HIGHER_ORDER_OPERATORS.require()
    return SubjectError(f"{what} raised {frames.describe(error)}")


def forward(function: Callable[..., Any], args: Any, kwargs: Any, what: str = "The function") -> Any:
    """Call the user's function. An error calls it `what`."""
    try:
        return function(*args, **kwargs)
    except GradproofError:
        raise
    except (Exception, SystemExit) as error:
        raise _blamed(what, error) from error


def backward(
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    leaves: Sequence[Tensor],
    *,
    create_graph: bool = False,
    retain: bool = False,
    accumulate: bool = False,
    onto: Sequence[Tensor | None] | None = None,
) -> list[Tensor | None]:
    """The gradient of each leaf. Each `.grad` stays as it was.

    `accumulate` goes through `.backward()`, which reentrant checkpointing needs. It is not the default because it
    fires hooks that may step an optimizer. `onto` is what each `.grad` holds beforehand, and is part of the result.
    """
    pairs = [(output, cotangent) for output, cotangent in zip(outputs, cotangents, strict=True) if output.requires_grad]
    if not pairs or not leaves:
        return [None] * len(leaves)
    roots, grads = zip(*pairs, strict=True)
    retain = retain or create_graph
    with _in_backward(), _grads_replaced(leaves, onto or [None] * len(leaves)):
        if accumulate:
            torch.autograd.backward(roots, grads, retain_graph=retain, create_graph=create_graph)
            return [_accumulated(leaf) for leaf in leaves]
        returned: list[Tensor | None] = list(
            torch.autograd.grad(roots, leaves, grads, retain, create_graph, allow_unused=True)
        )
        # A backward that runs a backward of its own leaves that part in `.grad`.
        for index, leaf in enumerate(leaves):  # one at a time, so that memory never holds all parts and all sums
            returned[index] = _sum(returned[index], _accumulated(leaf))
        return returned


def backward_to(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor], edges: Sequence[GradientEdge], leaves: Sequence[Tensor]
) -> None:
    """Run only the nodes that lead to some edges, and keep the graph. The `.grad` of each leaf stays as it was."""
    pairs = [(output, cotangent) for output, cotangent in zip(outputs, cotangents, strict=True) if output.requires_grad]
    roots, grads = zip(*pairs, strict=True)
    with _in_backward(), _grads_replaced(leaves, [None] * len(leaves)):
        torch.autograd.grad(roots, edges, grads, retain_graph=True, allow_unused=True)


@contextmanager
def _in_backward() -> Iterator[None]:
    try:
        yield
    except GradproofError:
        raise
    except Exception as error:
        raise _blamed("The backward", error) from error


@contextmanager
def _grads_replaced(leaves: Sequence[Tensor], grads: Sequence[Tensor | None]) -> Iterator[None]:
    """Put something else in each `.grad` for a while."""
    saved = [(leaf, leaf.grad) for leaf in leaves if leaf.is_leaf]
    try:
        for leaf, grad in zip(leaves, grads, strict=True):
            if leaf.is_leaf:
                leaf.grad = grad
        yield
    finally:
        for leaf, grad in saved:
            leaf.grad = grad


def _accumulated(leaf: Tensor) -> Tensor | None:
    """Torch warns at the `.grad` of a computed tensor, which may be a leaf to us."""
    return leaf.grad if leaf.is_leaf else None


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The sum of two gradients, where None stands for no gradient."""
    if first is None:
        return second
    if second is None:
        return first
    return first + second
