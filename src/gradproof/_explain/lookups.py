"""Which integer inputs feed which embeddings.

Token ids have no gradient, so the attribution goes to the vectors that are looked up for them. Autograd does not
follow integers. So during one forward, each integer tensor is marked with the inputs from which it was computed.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradproof import _torch
from gradproof._run import tree
from gradproof._run.sites import Sites

_EMBEDDING_FUNCTIONS = (nn.functional.embedding, nn.functional.embedding_bag)
_INDEXING_FUNCTIONS = (Tensor.__getitem__, Tensor.index_select, torch.index_select)


class EmbeddingLookup(NamedTuple):
    """A call site that looks rows up in a table.

    Attributes:
        inputs: Those whose values are its indices, perhaps after arithmetic. Empty if only a comparison of them
            matters, as for positions that skip the padding.
        padding: The table's own padding index.
    """

    inputs: frozenset[str]
    padding: int | None


class LookupTracker(TorchFunctionMode):
    """Follows some integer inputs through one forward.

    Attributes:
        lookups: By call site, the lookups that they have reached so far.
    """

    def __init__(self, sites: Sites, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.lookups: dict[str, EmbeddingLookup] = {}
        self._sites = sites
        self._origins = _torch.WeakIdKeyDictionary({tensor: frozenset([name]) for name, tensor in inputs.items()})

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operands = _flattened((*args, *kwargs.values()))
        marks = [self._origins[part] for part in operands if isinstance(part, Tensor) and part in self._origins]
        if marks:
            origins: frozenset[str] = frozenset().union(*marks)
            self._note_if_lookup(func, operands[0], origins, kwargs.get("padding_idx"))
            self._mark(args[0] if func is Tensor.__setitem__ else result, origins)
        return result

    def _note_if_lookup(
        self, func: Callable[..., Any], first_operand: Any, origins: frozenset[str], padding: int | None
    ) -> None:
        site = self._sites.stack[-1]
        if not site:  # the output of the root is the prediction itself
            return
        if func in _EMBEDDING_FUNCTIONS:
            if first_operand in self._origins:  # the indices, and not a bag's offsets
                self.lookups[site] = EmbeddingLookup(self._origins[first_operand], padding)
        elif func in _INDEXING_FUNCTIONS and isinstance(first_operand, nn.Parameter):
            self.lookups[site] = EmbeddingLookup(origins, None)

    def _mark(self, written: Any, origins: frozenset[str]) -> None:
        if not isinstance(written, Tensor | tuple | list):
            return
        for _, tensor in tree.tensors(written):
            if tensor.dtype == torch.bool:  # a comparison depends on the ids, but no longer holds them
                self._origins[tensor] = frozenset()
            elif not tensor.is_floating_point():
                self._origins[tensor] = origins


def _flattened(arguments: Iterable[Any]) -> list[Any]:
    """With the items of a tuple or a list in its place, as `torch.cat` takes them."""
    operands: list[Any] = []
    for argument in arguments:
        if isinstance(argument, tuple | list):
            operands.extend(argument)
        else:
            operands.append(argument)
    return operands
