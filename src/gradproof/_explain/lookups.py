"""Which integer inputs feed which embeddings."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradproof import _torch
from gradproof._run import tree
from gradproof._run.sites import Sites


class Lookup(NamedTuple):
    """A call site that looks rows up in a table.

    Attributes:
        inputs: Those whose values are its indices, perhaps after arithmetic. Empty if only a comparison of them
            matters, as for positions that skip the padding.
        padding: The table's own padding index.
    """

    inputs: frozenset[str]
    padding: int | None


class Follower(TorchFunctionMode):
    """Follows some integer tensors through one forward."""

    def __init__(self, sites: Sites, inputs: Iterable[tuple[str, Tensor]]) -> None:
        super().__init__()
        self.lookups: dict[str, Lookup] = {}
        self._sites = sites
        self._sources = _torch.WeakIdKeyDictionary({tensor: frozenset([name]) for name, tensor in inputs})

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        given = [
            part for each in (*args, *kwargs.values()) for part in (each if isinstance(each, tuple | list) else [each])
        ]
        marked = [self._sources[part] for part in given if isinstance(part, Tensor) and part in self._sources]
        if not marked:
            return result
        if func in (nn.functional.embedding, nn.functional.embedding_bag):
            if given[0] in self._sources:
                self._found(self._sources[given[0]], kwargs.get("padding_idx"))
        elif func in (Tensor.__getitem__, Tensor.index_select, torch.index_select) and isinstance(
            args[0], nn.Parameter
        ):
            self._found(frozenset().union(*marked), None)
        written = args[0] if func is Tensor.__setitem__ else result
        for _, tensor in tree.tensors(written) if isinstance(written, Tensor | tuple | list) else ():
            if not tensor.is_floating_point():
                self._sources[tensor] = frozenset() if tensor.dtype == torch.bool else frozenset().union(*marked)
        return result

    def _found(self, inputs: frozenset[str], padding: int | None) -> None:
        if site := self._sites.stack[-1]:
            self.lookups[site] = Lookup(inputs, padding)
