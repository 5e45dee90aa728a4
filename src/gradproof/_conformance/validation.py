"""Checks the arguments of `OpSpec` and `check_op`. Each function returns one of them in a standard form."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradproof._conformance.calling import unsupported_sort
from gradproof._conformance.cases import OpArguments
from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import arguments

REAL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
COMPLEX_DTYPES = (torch.complex64, torch.complex128)

RESERVED_NAMES = ("dtype", "device", "layout", "special", "phase")
"""What `known_failures` knows about every case, beside its sizes and options."""


def string_keyed(value: Any, what: str) -> dict[str, Any]:
    """A dict with strings for keys; empty for None."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise GradproofError(f"{what}= must be a dict with strings for keys, not {value!r:.80}.")
    return dict(value)


def known_failures(rules: dict[str, Any]) -> dict[str, Any]:
    """For each reason, a dict or a function."""
    if not all(callable(rule) or isinstance(rule, Mapping) for rule in rules.values()):
        raise GradproofError(
            "known_failures= maps each reason to a dict such as {'dtype': torch.float16}, or to a function."
        )
    return rules


def sizes(given: dict[str, Any]) -> dict[str, int]:
    """The usual value of each size."""
    for name, size in given.items():
        if type(size) is not int or size < 1:
            raise GradproofError(f"sizes[{name!r}] must be the usual size, a whole number from 1, not {size!r}.")
    return given


def options(given: dict[str, Any]) -> dict[str, list[Any]]:
    """A list of values for each option."""
    for name, values in given.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise GradproofError(f"options[{name!r}] must be a list of values to try, not {values!r}.")
    return {name: list(values) for name, values in given.items()}


def generator(function: Callable[..., Any], sizes: dict[str, Any], options: dict[str, Any]) -> Callable[..., Any]:
    """A spec's function, which takes each size and option under a name of its own."""
    for name in (*sizes, *options):
        if name in RESERVED_NAMES or (name in sizes and name in options):
            raise GradproofError(
                f"The name {name!r} is taken. Give each size and option its own, and none of "
                f"{', '.join(RESERVED_NAMES)}."
            )
    try:
        inspect.signature(function).bind(None, **sizes, **options)
    except TypeError as error:
        raise GradproofError(f"The function must take make, and then each size and option by name: {error}.") from error
    return function


def special_values(values: Any) -> tuple[float, ...]:
    """Floats; none for None."""
    if values is None:
        return ()
    if not isinstance(values, list | tuple) or not all(isinstance(value, int | float) for value in values):
        raise GradproofError(f"special_values= must be a list of numbers, not {values!r:.80}.")
    return tuple(map(float, values))


def samples(given: Any) -> list[OpArguments]:
    """At least one call, each with a tensor."""
    if isinstance(given, Tensor | str | Mapping) or not isinstance(given, Iterable):
        raise GradproofError(f"samples= must be a list of calls, such as [(x, weight)], not a {type(given).__name__}.")
    calls = [call(sample, f"samples[{number}]") for number, sample in enumerate(given)]
    if not calls:
        raise GradproofError("samples= is empty, so nothing would be checked. Give at least one call.")
    for number, sample in enumerate(calls):
        arguments.inputs(sample.args, sample.kwargs)
        if not sample.tensors:
            raise GradproofError(
                f"samples[{number}] holds no tensor. Each sample is one call: write samples=[(x, weight)]."
            )
    return calls


def call(value: Any, what: str) -> OpArguments:
    """A call, from a tensor, a tuple of arguments, a dict of keywords, or `(args, kwargs)`."""
    result = _as_call(value, what)
    for name, tensor in result.named_tensors:
        if sort := unsupported_sort(tensor):
            raise GradproofError(
                f"{what} has {sort} as {name}, which check_op cannot vary. Pass its parts as plain tensors, such as "
                "values and offsets, and put them together inside the kernel."
            )
    return result


def _as_call(value: Any, what: str) -> OpArguments:
    if isinstance(value, Tensor):
        return OpArguments((value,), {})
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return OpArguments((), dict(value))
    if not isinstance(value, tuple | list):
        raise GradproofError(f"{what} must be a tuple of arguments or (args, kwargs), not {type(value).__name__}.")
    if len(value) == 2 and isinstance(value[0], tuple | list) and isinstance(value[1], Mapping):
        return OpArguments(tuple(value[0]), dict(value[1]))
    return OpArguments(tuple(value), {})


def dtypes(given: Any) -> tuple[torch.dtype, ...]:
    """Distinct floating-point dtypes, from dtypes or their names; none for None."""
    by_name = {measures.dtype_name(dtype): dtype for dtype in (*REAL_DTYPES, *COMPLEX_DTYPES)}
    names = [str(item).removeprefix("torch.") for item in _one_or_more(given, "dtypes")]
    for name in names:
        if name not in by_name:
            raise GradproofError(f"dtypes= takes {', '.join(by_name)}, not {name!r}.")
    return tuple(dict.fromkeys(by_name[name] for name in names))


def devices(given: Any) -> tuple[str, ...]:
    """The names of distinct devices; none for None."""
    return tuple(dict.fromkeys(str(arguments.device(item, "the device")) for item in _one_or_more(given, "devices")))


def _one_or_more(value: Any, what: str) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    items = list(value)
    if not items:
        raise GradproofError(f"{what}= is empty, so nothing would be checked. Leave it out to try the usual ones.")
    return items
