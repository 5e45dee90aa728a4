"""Constants in the place of random draws: dropout keeps all, and noise is zero.

Runs on inputs of other shapes cannot share their draws, and eval mode would also switch off what is to be tested.
"""

from collections.abc import Callable
from typing import Any

import torch

from gradproof._torch import Schema

_UNIFORM = 0.625
"""Above the usual rates of dropping and below those of keeping, whichever way round the code compares."""

_CONSTANTS = {
    "bernoulli_": 1.0,
    "exponential_": 1.0,
    "rand": _UNIFORM,
    "rand_like": _UNIFORM,
    "randn": 0.0,
    "randn_like": 0.0,
}
_OTHERS = ("uniform_", "normal_", "bernoulli", "native_dropout")


def can_fix(schema: Schema) -> bool:
    """Whether `fixed` knows a random operator."""
    return schema.name in _CONSTANTS or schema.name in _OTHERS or "dropout_p" in schema.arguments


def fixed(schema: Schema, run: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    """The operator's result without chance. `run(args, kwargs)` makes the real call."""

    def argument(name: str, default: Any) -> Any:
        value = schema.argument(name, args, kwargs)
        return default if value is None else value

    if "dropout_p" in schema.arguments or schema.name == "native_dropout":
        return run(*_with_zero_rate(schema, args, kwargs))
    result = run(args, kwargs)
    if schema.name == "uniform_":
        low, high = argument("from", 0.0), argument("to", 1.0)
        return result.fill_(low + _UNIFORM * (high - low))
    if schema.name == "normal_":
        return result.fill_(argument("mean", 0.0))
    if schema.name == "bernoulli":  # the likelier outcome
        return result.copy_(torch.as_tensor(argument("p", args[0]) >= 0.5))
    return result.fill_(_CONSTANTS[schema.name])


def _with_zero_rate(schema: Schema, args: Any, kwargs: Any) -> tuple[Any, Any]:
    name = "dropout_p" if "dropout_p" in schema.arguments else "p"
    if name in kwargs:
        return args, kwargs | {name: 0.0}
    position = schema.arguments.index(name)
    return (*args[:position], 0.0, *args[position + 1 :]), kwargs
