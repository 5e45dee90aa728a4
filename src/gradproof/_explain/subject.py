"""The model as `explain` runs it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from gradproof import _torch
from gradproof._report import GradproofError, ReportBuilder
from gradproof._run import subject
from gradproof._run.guard import Guard


class Function(nn.Module):
    """A plain function as a model. Its modules are those of its object, or those that it captures."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        owner = getattr(function, "__self__", None)
        held = dict(owner.named_children()) if isinstance(owner, nn.Module) else {}
        for name, part in subject.captured(function) if not held else ():
            if isinstance(part, nn.Module):
                held.setdefault(re.sub(r"\W+", "_", name), part)
        _torch.own_modules(self).update(held)  # `add_module` refuses a name such as "forward"
        vars(self).update(training=False, _function=function)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_function"](*args, **kwargs)


@contextmanager
def undisturbed(model: nn.Module, builder: ReportBuilder) -> Iterator[None]:
    """Eval mode and plain modules, without a copy of the weights."""
    with Guard(0, weights=False) as guard, _torch.eager_if_compiled():
        guard.keep(model)
        for part in model.modules():
            if any(tensor.is_meta or nn.parameter.is_lazy(tensor) for tensor in part.parameters(recurse=False)):
                raise GradproofError("The model has weights without values. Load them, or run a lazy module once.")
            if getattr(part, "max_norm", None) is not None:  # such an embedding rescales its rows in the forward
                for tensor in part.parameters(recurse=False):
                    guard.keep_tensor(tensor)
        if any(part.training for part in model.modules()):
            builder.note("The model is in train mode, and was explained in eval mode.")
        for part in model.modules():
            part.training = False
        guard.reseed()
        with _torch.no_cudnn_rnn(model):
            yield
