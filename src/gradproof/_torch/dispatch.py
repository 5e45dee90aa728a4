"""The dispatcher: the mode that sees each operator, and the ways to get out of its sight."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradproof._torch.autocast import no_autocast
from gradproof._torch.interception import Interception, probe_tensor
from gradproof._torch.operators import schema


class Mode(TorchDispatchMode):
    """Sees each operator below autograd, higher-order ones too."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it only ever runs with the compiler switched off


def show_to_modes(operator: Any) -> None:
    """Send a higher-order operator to our modes in torch 2.8, which asks for a rule for each class of mode."""
    if hasattr(TorchDispatchMode, "supports_higher_order_operators"):
        return

    def rule(mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        return mode.__torch_dispatch__(operator, (), args, kwargs)  # type: ignore[no-untyped-call]

    for kind in Mode.__subclasses__():
        operator.python_key_table.setdefault(kind, rule)


def unobserved() -> AbstractContextManager[Any]:
    """A context in which dispatch modes see nothing."""
    context: AbstractContextManager[Any] = torch._C._DisableTorchDispatch()
    return context


@contextmanager
def invisible() -> Iterator[None]:
    """Arithmetic that no mode, autocast or graph of the user's takes part in."""
    with unobserved(), torch._C.DisableTorchFunction(), no_autocast(), torch.no_grad():
        yield


def in_transform() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


class _Names(Mode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info = schema(func)
        self.seen.append("item" if info.reads_scalar else info.name)
        return func(*args, **(kwargs or {}))


def _probe(install: Callable[[Mode], AbstractContextManager[Any]]) -> bool:
    """A mode must see a forward, its backward, and the two operators by which values leave the graph."""
    leaf, gradient, mode = probe_tensor(), probe_tensor().detach(), _Names()
    with install(mode):
        torch.autograd.grad(-leaf, leaf, gradient)
        leaf.detach().item()
    return mode.seen.count("neg") == 2 and {"detach", "item"} <= set(mode.seen)


OPERATORS: Interception[Mode] = Interception("the operators that run", lambda mode: mode, _probe)
