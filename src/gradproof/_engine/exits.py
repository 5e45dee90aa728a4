"""The methods through which a tensor's values reach Python, NumPy or C without passing the dispatcher."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from gradproof._engine import private

_METHODS = {"numpy": "numpy", "tolist": "tolist", "data_ptr": "data_ptr", "__dlpack__": "DLPack export"}


@contextmanager
def watched(listener: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Pass each tensor through `listener(how, tensor)` on its way out."""

    def wrap(name: str, how: str) -> Callable[..., Any]:
        original = getattr(Tensor, name)
        return lambda tensor, *args, **kwargs: original(listener(how, tensor), *args, **kwargs)

    with ExitStack() as stack:
        for name, how in _METHODS.items():
            stack.enter_context(private.patched(Tensor, name, wrap(name, how)))
        yield
