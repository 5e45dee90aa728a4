"""`torch.cond` and its relatives, run as the plain Python that they stand for.

Torch traces their branches into a graph of its own, in which no check would see a module or a custom backward.
"""

import functools
import os
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._pytree import tree_map

from gradproof._torch.dispatch import show_to_modes
from gradproof._torch.interception import Around, Interception, intercepts, patched

Body = Callable[..., Any]

_HOME = os.path.join(os.path.dirname(torch.__file__), "_higher_order_ops", "")


def _cond(predicate: Any, true_fn: Body, false_fn: Body, operands: Any) -> Any:
    return true_fn(*operands) if predicate else false_fn(*operands)


def _switch(index: Any, branches: list[Body], operands: Any) -> Any:
    return branches[int(index)](*operands)


def _while_loop(cond_fn: Body, body_fn: Body, carried: Any, constants: Any) -> Any:
    while cond_fn(*carried, *constants):
        carried = body_fn(*carried, *constants)
    return tuple(carried)


def _map(body_fn: Body, xs: Any, constants: Any) -> Any:
    return _stacked([body_fn(*row, *constants) for row in zip(*xs, strict=True)])


def _scan(combine_fn: Body, carried: Any, xs: Any, constants: Any) -> Any:
    rows = []
    for row in zip(*xs, strict=True):
        results = combine_fn(*carried, *row, *constants)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return (*carried, *_stacked(rows))


def _stacked(rows: list[Any]) -> Any:
    return tree_map(lambda *column: None if column[0] is None else torch.stack(column), *rows)


CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "switch": _switch,
    "while_loop": _while_loop,
    "map_impl": _map,
    "scan": _scan,
}
"""By the operator's name. Each takes the operator's positional arguments; its keywords are hints for the compiler."""


def as_plain_python(operator: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A listener for `HIGHER_ORDER_OPERATORS`. Other operators, such as flex attention, go on to the modes."""
    if operator.name() in CONTROL_FLOW:
        return CONTROL_FLOW[operator.name()](*args)
    show_to_modes(operator)
    return call(*args, **kwargs)


def raised_in_control_flow(error: BaseException) -> bool:
    """Whether an error came through one of these operators, whose own code fails under a check's modes."""
    return any(frame.f_code.co_filename.startswith(_HOME) for frame, _ in traceback.walk_tb(error.__traceback__))


def _install(around: Around) -> AbstractContextManager[None]:
    """A dispatch mode would not do: it meets the operator below autograd, which has traced the branches by then."""
    original = torch._ops.HigherOrderOperator.__call__

    def call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(operator, functools.partial(original, operator), args, kwargs)

    return patched(torch._ops.HigherOrderOperator, "__call__", call)


def _probe(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
    return intercepts(install, lambda: torch.ops.higher_order.cond(True, tuple, tuple, ()))


HIGHER_ORDER_OPERATORS: Interception[Around] = Interception(
    "the branches of torch.cond and torch.while_loop", _install, _probe
)
