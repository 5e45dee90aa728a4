"""How an exported program and its nodes take their arguments, and what it checks."""

from typing import Any

import torch
from torch.utils import _pytree as pytree


def flat_export_inputs(program: torch.export.ExportedProgram, args: Any, kwargs: Any) -> list[Any]:
    """The leaves of a call in the order of the program's placeholders, whatever the order of the keywords."""
    spec = program.call_spec.in_spec
    exported_args, exported_kwargs = pytree.tree_unflatten([None] * spec.num_leaves, spec)
    if len(args) != len(exported_args) or kwargs.keys() != exported_kwargs.keys():
        raise TypeError(
            f"it was exported with {len(exported_args)} positional arguments and the keywords {list(exported_kwargs)}, "
            f"and got {len(args)} and {list(kwargs)}"
        )
    leaves: list[Any] = spec.flatten_up_to((tuple(args), {key: kwargs[key] for key in exported_kwargs}))
    return leaves


def asserts_dtype(target: Any) -> bool:
    """Whether a node of an exported graph only checks a tensor's dtype and device, as one before each cast does."""
    return target is torch.ops.aten._assert_tensor_metadata.default


def argument_defaults(target: Any) -> dict[str, Any]:
    """The defaults of an operator's arguments. An export leaves out those that have them."""
    arguments = target._schema.arguments if isinstance(target, torch._ops.OpOverload) else []
    return {each.name: each.default_value for each in arguments if each.has_default_value()}
