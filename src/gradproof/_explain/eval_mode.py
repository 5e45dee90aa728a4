"""The model as `explain` runs it: a module in eval mode, which is left as it was found."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from gradproof import _torch
from gradproof._report import GradproofError, ReportBuilder
from gradproof._run import reachable
from gradproof._run.guard import Guard


class FunctionAsModule(nn.Module):
    """A plain function as a model. Its modules are those of its object, or those that it captures."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        _torch.own_modules(self).update(_modules_of(function))  # `add_module` refuses a name such as "forward"
        vars(self).update(training=False, _function=function)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_function"](*args, **kwargs)


def _modules_of(function: Callable[..., Any]) -> dict[str, nn.Module]:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, nn.Module) and (children := dict(owner.named_children())):
        return children
    captured: dict[str, nn.Module] = {}
    for name, part in reachable.captured(function):
        if isinstance(part, nn.Module):
            captured.setdefault(re.sub(r"\W+", "_", name), part)
    return captured


@contextmanager
def eval_mode(model: nn.Module, builder: ReportBuilder) -> Iterator[None]:
    """Eval mode and eager modules, without a copy of the weights. The guard gives each module its own mode back."""
    with Guard(0, weights=False) as guard, _torch.eager_if_compiled():
        guard.keep(model)
        for module in model.modules():
            _guard_weights(module, guard)
        if any(module.training for module in model.modules()):
            builder.note("The model is in train mode, and was explained in eval mode.")
        for module in model.modules():
            module.training = False  # an override of `eval()` may do more, which the guard could not undo
        guard.reseed()
        with _torch.no_cudnn_rnn(model):  # cuDNN has no backward for an RNN in eval mode
            yield


def _guard_weights(module: nn.Module, guard: Guard) -> None:
    """Refuse weights that cannot run, and keep a copy of those that a forward changes."""
    for weight in module.parameters(recurse=False):
        if weight.is_meta or nn.parameter.is_lazy(weight):
            raise GradproofError("The model has weights without values. Load them, or run a lazy module once.")
        if getattr(module, "max_norm", None) is not None:  # such an embedding rescales its rows in the forward
            guard.keep_tensor(weight)
