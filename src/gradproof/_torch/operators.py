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

_STOCK_NAMESPACES = ("aten", "prim", "prims", "profiler")


@dataclass(frozen=True)
class Schema:
    """What an operator declares about itself.

    Attributes:
        stock: It is one of torch's own.
        view: It returns a view of its first argument, or changes that one's shape in place, and computes nothing.
        arguments: The names of its arguments, in order.
        written: The names of those that it changes in place.
        outs: The names of those among `written` that are `out=` arguments.
        tags: The names of its `torch.Tag`s, such as "pointwise".
    """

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
    written = list(filter(_is_written, arguments))
    stock = func.namespace in _STOCK_NAMESPACES
    return Schema(
        name=func.overloadpacket.__name__ if stock else func._schema.name,
        stock=stock,
        view=stock and (func.is_view or torch.Tag.inplace_view in func.tags),
        arguments=tuple(argument.name for argument in arguments),
        written=tuple(argument.name for argument in written),
        outs=tuple(argument.name for argument in written if argument.is_out),
        tags=frozenset(tag.name for tag in func.tags),
    )


def _is_written(argument: Any) -> bool:
    """Whether a schema has it as `Tensor(a!)`."""
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def overloads(func: Any) -> Any:
    """All overloads of an operator, as one function that picks among them."""
    return func.overloadpacket
