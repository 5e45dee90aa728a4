"""What every check does first: validates its arguments, and names what it was given.

Each function is named after the argument that it takes. It returns that in the one form that the rest of the code
expects, or raises a `GradproofError` that says what to pass instead.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._overrides import OVERRIDES
from gradproof._report import GradproofError
from gradproof._run import tree

Globs = str | Iterable[str]

_REASON_CHARACTERS = 200


def function(fn: Any, what: str = "The first argument") -> Callable[..., Any]:
    """Something to call. A subclass of `autograd.Function` stands for its `apply`."""
    if isinstance(fn, type) and issubclass(fn, torch.autograd.Function):
        return fn.apply
    if isinstance(fn, type) and issubclass(fn, nn.Module):
        raise GradproofError(f"{fn.__name__} is a class. Pass an instance of it, such as {fn.__name__}(...).")
    if not callable(fn):
        raise GradproofError(f"{what} must be a function or a module, not {type(fn).__name__}.")
    result: Callable[..., Any] = fn
    return result


def inputs(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments. A lone tensor is the only positional one."""
    if not isinstance(args, Tensor | tuple | list):
        hint = "Pass it as kwargs, with args=()." if isinstance(args, Mapping) else "Write (value,) for one argument."
        raise GradproofError(f"args must be a tuple or a tensor, not {type(args).__name__}. {hint}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise GradproofError(f"kwargs must be a dict, not {type(kwargs).__name__}. Put positional arguments in args.")
    arguments = (args,) if isinstance(args, Tensor) else tuple(args)
    keywords = dict(kwargs or {})
    for name, tensor in tree.tensors(arguments, "args") + tree.tensors(keywords, "kwargs"):
        if tensor.is_meta:
            raise GradproofError(f"{name} is on the meta device, so it has no values. Pass a real tensor.")
    return arguments, keywords


def globs(name: str, value: Any) -> tuple[str, ...]:
    """The patterns of `allow=` or `include=`."""
    found = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(glob, str) for glob in found):
        raise GradproofError(f"{name}= takes names of call sites, such as ['layers.*.quant'], not {value!r:.80}.")
    if name == "include" and not found:
        raise GradproofError("include= is empty, so nothing would be checked. Leave it out to check everything.")
    return found


def loss(value: Any) -> None:
    """Refuse a `loss=` that cannot be called."""
    if value is not None and not callable(value):
        raise GradproofError("loss= must be a function of the model's output, such as lambda out: out.loss.")


def optimizers(value: Any) -> list[torch.optim.Optimizer]:
    """One optimizer, several or none. Accelerate's wrapper stands for the one inside it."""
    if value is None:
        return []
    given = list(value) if isinstance(value, Iterable) else [value]
    if not all(hasattr(each, "param_groups") for each in given):
        raise GradproofError("optimizer= must be a torch optimizer, or a list of them.")
    distinct = {id(optimizer): optimizer for optimizer in map(_unwrapped_optimizer, given)}
    return list(distinct.values())


def _unwrapped_optimizer(optimizer: Any) -> Any:
    inner = getattr(optimizer, "optimizer", None)
    return inner if isinstance(inner, torch.optim.Optimizer) else optimizer


def module(value: Any, job: str) -> nn.Module:
    """A model that must be a module."""
    if not isinstance(value, nn.Module):
        what = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise GradproofError(f"{job} needs an instance of nn.Module, not {what}.")
    return value


def device(value: Any, what: str) -> torch.device:
    """A device that exists, and holds values."""
    try:
        found = torch.device(value)
        torch.zeros(1, dtype=torch.float32, device=found).item()
    except Exception as error:
        reason = str(error).partition("\n")[0][:_REASON_CHARACTERS]
        alternatives = "cpu" if str(value).startswith("cuda") else "cpu or cuda"
        raise GradproofError(f"Cannot compute on {what} {value}: {reason}. Try {alternatives}.") from error
    return found


def seed(value: Any) -> int:
    """The seed to use, which a front end may override."""
    if not isinstance(value, int) or not 0 <= value < 2**63:
        raise GradproofError(f"seed must be a whole number from 0 to 2**63 - 1, not {value!r}.")
    return value if OVERRIDES.seed is None else OVERRIDES.seed


def title(fn: Any) -> str:
    """A short name for a function or a model."""
    owner = getattr(fn, "__self__", None)
    if isinstance(owner, type):  # `MyFunction.apply` is known by its class
        return owner.__name__
    fn = _torch.unwrapped(fn) if isinstance(fn, nn.Module) else fn
    return str(getattr(fn, "__name__", None) or type(fn).__name__)
