"""The flow of values in a deep look: which function's result went into which, up to the loss.

The autograd graph cannot show this, since it ends wherever the gradient does. The tape can, but it runs the user's code
in ways of its own, and a watched run must keep its bits. So this listens to torch's functions, and keeps no tensor.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._run import frames
from gradproof._run.capture import grad_mode
from gradproof._run.frames import Line
from gradproof._run.model import GradMode
from gradproof._shadow.operands import flatten
from gradproof._watch.registry import Registry, Site, Weight

_MOST_OPS = 200_000
_MOST_ESCAPES = 32

_READ_ONLY_THE_FIRST = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})
_TO_PYTHON = frozenset({"item", "tolist", "numpy", "__float__", "__array__"})
_FROM_PYTHON = frozenset({"tensor", "as_tensor", "new_tensor"})
_RESHAPES = frozenset(
    [
        "view",
        "view_as",
        "reshape",
        "reshape_as",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
        "transpose",
        "permute",
        "movedim",
        "t",
        "T",
        "mT",
        "contiguous",
        "clone",
        "to",
        "type",
        "type_as",
        "float",
        "double",
        "half",
        "bfloat16",
        "cpu",
        "cuda",
        "getitem",
        "narrow",
    ]
)


@dataclass(eq=False, slots=True)
class Op:
    """One tensor, and the function that made it. A weight or an input has the name "".

    Attributes:
        name: Without underscores at its ends, so that `add_` and `__add__` are "add".
        operands: The tensors that it read, in order.
        tracked: Autograd follows it.
        grad: Whether gradients were on when it ran.
        in_model: It ran within the call of a module with weights.
        number: A Python number among its arguments, for a result of one element.
        node: The name of its autograd node, outside a model.
    """

    name: str
    shape: tuple[int, ...]
    is_float: bool
    tracked: bool
    operands: list["Op"] = field(default_factory=list)
    weight: Weight | None = None
    grad: GradMode = "grad"
    site: Site | None = None
    line: Line | None = None
    in_model: bool = False
    number: float | None = None
    node: str | None = None

    def ancestors(self, floats_only: bool = False) -> list["Op"]:
        """Itself and all that it was computed from, nearest first."""
        found = {self: None}
        todo = [self]
        for op in todo:
            for operand in op.operands:
                if operand not in found and (operand.is_float or not floats_only):
                    found[operand] = None
                    todo.append(operand)
        return todo

    def before_reshapes(self) -> "Op":
        """The op that computed these values, which those since have only moved or cast."""
        op = self
        while op.name in _RESHAPES and op.operands:
            op = op.operands[0]
        return op


OpListener = Callable[[Op, list[Tensor], Tensor], None]
"""Gets each new op while its operands and its result are at hand."""


class Flow:
    """Records ops while `mode` is in place.

    Attributes:
        open_sites: The modules that are running, the outermost first.
        model_outputs: What the outermost calls returned.
        went_to_python: The ops whose values were read as Python numbers or arrays.
        in_model: A module with weights is running.
        complete: No compiled code ran that the flow has missed.
        paused: The watcher's own arithmetic is running.
    """

    def __init__(self, registry: Registry, listener: OpListener, on_error: Callable[[Exception], None]) -> None:
        self.mode = _torch.FunctionMode(self._on_function)
        self.open_sites: list[Site] = []
        self.model_outputs: set[Op] = set()
        self.went_to_python: deque[Op] = deque(maxlen=_MOST_ESCAPES)
        self.in_model = False
        self.complete = True
        self.paused = False
        self._registry = registry
        self._listener = listener
        self._on_error = on_error
        # By `id`, which a later tensor may get again. A weak dictionary would double the cost of a deep look.
        self._ops: dict[int, tuple[weakref.ref[Tensor], Op]] = {}
        self._count = 0

    def close(self) -> None:
        """Stop for good."""
        self.paused, self._count = True, _MOST_OPS
        self.mode.take_away()
        self._ops.clear()

    @property
    def is_full(self) -> bool:
        """Whether it records no more."""
        return self._count >= _MOST_OPS

    def op_of(self, tensor: Tensor) -> Op:
        """What made a tensor, as far as the flow knows."""
        if isinstance(tensor, nn.Parameter):  # never kept, since its `requires_grad` may change
            (weight,) = self._registry.find([tensor]) if _torch.uses_dtensors() else [self._registry.known(tensor)]
            return Op("", _shape(tensor), measures.is_float(tensor.dtype), tensor.requires_grad, weight=weight)
        known = self._ops.get(id(tensor))
        op = known[1] if known and known[0]() is tensor else self._remember(tensor, self._newcomer(tensor))
        # The result of a custom Function is made with gradients off, and gets its node afterwards.
        op.tracked = op.tracked or tensor.grad_fn is not None
        return op

    def _remember(self, tensor: Tensor, op: Op) -> Op:
        self._ops[id(tensor)] = weakref.ref(tensor), op
        return op

    def _newcomer(self, tensor: Tensor) -> Op:
        """An input, or values that have come back from NumPy, where the flow cannot follow them."""
        op = Op("", _shape(tensor), measures.is_float(tensor.dtype), tensor.requires_grad)
        if op.is_float and (left := self._last_to_leave(op.shape)):
            op.name, op.operands, op.line, op.site = "numpy", left, left[0].line, left[0].site
        return op

    def _last_to_leave(self, shape: tuple[int, ...]) -> list[Op]:
        return [op for op in self.went_to_python if shape and op.shape == shape and op.is_float][-1:]

    def bind(self, tensor: Tensor, op: Op) -> None:
        """Take a tensor for the result of an op that computed the same."""
        self._remember(tensor, op)
        self._listener(op, [], tensor)

    def add_call(self, name: str, inputs: Iterable[Tensor], results: Iterable[Tensor]) -> None:
        """Record something that was not seen from the inside as one op."""
        inputs = list(inputs)
        for result in results:
            self._add(name, inputs, result)

    def _on_function(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if self.paused or self.is_full:
            return
        try:
            with _torch.no_function_modes():
                self._record(name, args, kwargs, result)
        except Exception as error:  # the user's call has succeeded, and must return
            self._on_error(error)

    def _record(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        results = flatten(list(result) if isinstance(result, tuple) else result)
        if name == "__setitem__":
            results = [args[0]]
        if name in _TO_PYTHON and args and isinstance(args[0], Tensor):
            self.went_to_python.append(self.op_of(args[0]))
        if not results or name in ("grad", "requires_grad_") or _is_private(name):
            return
        inputs = _read_tensors(name, args, kwargs)
        for each in results:
            is_unchanged = inputs and each is inputs[0] and not _writes(name)  # such as `x.float()` of a float32
            if not is_unchanged and not isinstance(each, nn.Parameter):
                self._add(name, inputs, each, _number(args, each))

    def _add(self, name: str, inputs: list[Tensor], result: Tensor, number: float | None = None) -> None:
        op = Op(
            name=name.strip("_"),
            shape=_shape(result),
            is_float=measures.is_float(result.dtype),
            tracked=result.requires_grad,
            operands=list(map(self.op_of, inputs)),
            grad=grad_mode(),
            site=self.open_sites[-1] if self.open_sites else None,
            line=frames.own_line(),
            in_model=self.in_model,
            number=number,
            node=None if self.in_model or result.grad_fn is None else _torch.node_name(result.grad_fn),
        )
        if name in _FROM_PYTHON and not inputs:
            op.operands = self._last_to_leave(op.shape)
        self._count += 1
        self._remember(result, op)
        if _writes(name) and (base := _torch.view_base(result)) is not None and not isinstance(base, nn.Parameter):
            self._remember(base, Op("setitem", _shape(base), op.is_float, base.requires_grad, [self.op_of(base), op]))
        self._listener(op, inputs, result)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)


def _is_private(name: str) -> bool:
    """Such as the getter of a view's base, which returns a tensor that is already there."""
    return name.startswith("_") and name[1:] in ("base", "grad")


def _writes(name: str) -> bool:
    """Whether a function changes its first argument."""
    return name.startswith(("__i", "__setitem")) if name.endswith("__") else name.endswith("_")


def _read_tensors(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """Those whose values matter to the result."""
    if name.endswith("_like") or (name.startswith("new_") and name not in _FROM_PYTHON):
        return []
    tensors = flatten(args[1:] if name == "new_tensor" else args) + flatten(kwargs)
    return tensors[:1] if name in _READ_ONLY_THE_FIRST else tensors


def _number(args: Any, result: Tensor) -> float | None:
    if result.is_nested or math.prod(_shape(result)) != 1:
        return None
    return next((float(arg) for arg in args if isinstance(arg, float)), None)
