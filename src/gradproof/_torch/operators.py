"""What torch's operators declare about themselves, and the private names of those that need special care."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

COPIES = ("_to_copy", "clone")
UNSAFE_VIEW = "_unsafe_view"
"""A reshape that autograd does not track as a view."""

GAMMA_SAMPLER = "_standard_gamma"
SAMPLERS = ("normal", "bernoulli", "binomial", "multinomial", "poisson", "_sample_dirichlet")
BOOLEAN_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_", "masked_scatter", "masked_scatter_")
ON_SYMMETRIC_MATRICES = ("cholesky", "linalg_cholesky_ex", "_linalg_eigh")
EMBEDDINGS = ("embedding", "_embedding_bag")


@dataclass(frozen=True)
class Schema:
    """What an operator declares about itself. A `stock` operator is one of torch's own."""

    name: str
    stock: bool
    view: bool = False
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    outs: tuple[str, ...] = ()
    tags: frozenset[str] = frozenset()

    @property
    def reads_scalar(self) -> bool:
        """Whether it hands a tensor's value to Python, as for `item()`, `float()` and `bool()`."""
        return self.name == "_local_scalar_dense"

    @property
    def ignores_values(self) -> bool:
        """Whether it takes only the shape, dtype and device from its tensors."""
        return self.stock and (self.name.endswith("_like") or self.name.startswith(("new_", "_new_zeros")))

    def argument(self, name: str, args: Any, kwargs: Any) -> Any:
        """The value passed for `name`, or None."""
        if name in kwargs or name not in self.arguments:
            return kwargs.get(name)
        position = self.arguments.index(name)
        return args[position] if position < len(args) else None


@functools.cache
def schema(func: Any) -> Schema:
    """Describe an operator. Higher-order operators have no schema, and count as foreign."""
    if not isinstance(func, torch._ops.OpOverload):
        return Schema(str(func), stock=False)
    arguments = func._schema.arguments
    written = [a for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    stock = func.namespace in ("aten", "prim", "prims", "profiler")
    return Schema(
        name=func.overloadpacket.__name__ if stock else func._schema.name,
        stock=stock,
        view=stock and (func.is_view or torch.Tag.inplace_view in func.tags),
        arguments=tuple(a.name for a in arguments),
        written=tuple(a.name for a in written),
        outs=tuple(a.name for a in written if a.is_out),
        tags=frozenset(tag.name for tag in func.tags),
    )


def overloads(func: Any) -> Any:
    """All overloads of an operator, as one function that picks among them."""
    return func.overloadpacket
