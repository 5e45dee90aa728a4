"""Makes a subject's arguments fit for many runs, without touching the user's tensors or their graph."""

from typing import Any

from torch import Tensor

from gradproof import _torch
from gradproof._run import far_views, tree


def named(args: Any, kwargs: Any, root: tuple[str, ...]) -> list[tuple[str, Any]]:
    """Everything within `args` and `kwargs`, by name."""
    prefix = f"{root[0]}." if root else ""
    return [*tree.walk(args, f"{prefix}args"), *tree.walk(kwargs, f"{prefix}kwargs")]


def writable(tensor: Tensor) -> Tensor:
    """Autograd refuses an in-place write to a leaf that requires a gradient, but allows one to its copy."""
    return tensor.clone() if tensor.requires_grad else tensor


def as_leaves(value: Any) -> Any:
    """Arguments that are results of earlier work become leaves, so that the user's graph is left alone."""
    leaves: dict[int, Tensor] = {}

    def as_leaf(tensor: Tensor) -> Tensor:
        if far_views.is_small_part(tensor):
            return leaves.setdefault(id(tensor), far_views.packed(tensor))
        if tensor.is_leaf and (_torch.view_base(tensor) is None or not tensor.requires_grad):
            return tensor
        return leaves.setdefault(id(tensor), tensor.detach().requires_grad_())

    return tree.replace(value, as_leaf)


def far_strides(given: Any, taken: Any) -> dict[Tensor, tuple[int, ...]]:
    """For each packed copy among the `taken` arguments, the strides of the `given` one if those are huge."""
    pairs = zip(tree.tensors(given), tree.tensors(taken), strict=True)
    return {
        packed: view.stride()
        for (_, view), (_, packed) in pairs
        if far_views.is_small_part(view) and far_views.is_far_flung(view)
    }
