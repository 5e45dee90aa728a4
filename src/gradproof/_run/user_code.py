"""The only door into the user's code. A walk of the stack for their lines stops at this file."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._report import GradproofError
from gradproof._run import frames


class SubjectError(GradproofError):
    """The user's code raised; `__cause__` holds their exception."""

    @property
    def brief(self) -> str:
        """The type of their exception, and the start of its text."""
        cause = self.__cause__
        return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]:.160}".removesuffix(": ")


def _blamed(what: str, error: BaseException) -> SubjectError:
    """The error as the user's own. Raises `NotInterceptedError` where a missing interception may have caused it."""
    if _torch.raised_in_control_flow(error):
        _torch.HIGHER_ORDER_OPERATORS.require()
    return SubjectError(f"{what} raised {frames.describe(error)}")


def forward(function: Callable[..., Any], args: Any, kwargs: Any, what: str = "The function") -> Any:
    """Call the user's function."""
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
) -> list[Tensor | None]:
    """The gradient of each leaf. Each `.grad` stays as it was.

    `accumulate` goes through `.backward()`, which reentrant checkpointing needs. It is not the default because it
    fires hooks that may step an optimizer.
    """
    pairs = [(output, seed) for output, seed in zip(outputs, cotangents, strict=True) if output.requires_grad]
    if not pairs or not leaves:
        return [None] * len(leaves)
    roots, grads = zip(*pairs, strict=True)
    kept = [(leaf, leaf.grad) for leaf in leaves if leaf.is_leaf]
    try:
        for leaf, _ in kept:
            leaf.grad = None
        found: Sequence[Tensor | None] = [None] * len(leaves)
        if accumulate:
            torch.autograd.backward(roots, grads, retain_graph=retain or create_graph, create_graph=create_graph)
        else:
            found = torch.autograd.grad(roots, leaves, grads, retain or create_graph, create_graph, allow_unused=True)
        # A backward that runs a backward of its own leaves that part in `.grad`.
        aside = [leaf.grad if leaf.is_leaf else None for leaf in leaves]
        return [a if b is None else b if a is None else a + b for a, b in zip(found, aside, strict=True)]
    except Exception as error:
        raise _blamed("The backward", error) from error
    finally:
        for leaf, grad in kept:
            leaf.grad = grad
