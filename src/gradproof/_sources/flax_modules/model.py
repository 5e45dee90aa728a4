"""Runs a Flax module through its jaxpr. The module is only read, and float64 is on only within a call."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import tree, user_code
from gradproof._run.graph import Graph
from gradproof._sources.arrays import to_array, to_tensor
from gradproof._sources.flax_modules.jaxprs import Interpreter, Named, Visit
from gradproof._sources.source import Inputs, NoExactRunError, Source, Tensors, named_tensors, require

T = TypeVar("T")

_FLOAT64_EPS = float(np.finfo(np.float64).eps)


class _Traced(NamedTuple):
    """A jaxpr, its arguments, and the names of its results."""

    closed: Any
    arguments: list[Named]
    ports: list[str]


class FlaxModel(Source):
    """Its weights are named by their paths, such as `blocks.0.dense.kernel`."""

    noun = "the Flax module"
    advice_for_training = "Call .eval() on an nnx module, or give a linen one deterministic=True."
    has_exact = True
    has_backward = True
    has_own_layouts = True
    names_modules_by_weights = True

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._jax = require("jax", "flax", "A Flax module")
        require("jax.extend.core", "flax", "A Flax module")
        state, self._apply = _as_function(module)
        leaves, self._structure = self._jax.tree_util.tree_flatten_with_path(state)
        self._weights = [Named(self._path_name(path), value) for path, value in leaves]
        self._channels_last: bool | None = None

    def trace(self, inputs: Inputs, exact: bool = False) -> Graph:
        graph = Graph(inputs=list(named_tensors(inputs)))

        def keep(name: str, value: Any) -> Any:
            if self._has_numbers(value):
                graph.values[name] = to_tensor(value)
            return value

        with self._jax.enable_x64(exact):
            traced = self._traced(inputs, exact)
            interpreter, results = self._evaluate(traced, keep, exact)
        if exact and interpreter.eps > _FLOAT64_EPS:
            raise NoExactRunError
        stored = dict(self._weights) | interpreter.constants
        graph.stored = {str(name): to_tensor(each) for name, each in stored.items() if self._has_numbers(each)}
        graph.values = {name: each for name, each in graph.values.items() if name not in graph.stored}
        graph.nodes = interpreter.nodes
        named = zip(traced.ports, results, strict=True)
        graph.outputs = {port: each.name for port, each in named if each.name is not None and each.name in graph.values}
        return graph

    def steer(self, inputs: Inputs, fed: Tensors, wanted: Collection[str], exact: bool = False) -> dict[str, Tensor]:
        found = {}

        def visit(name: str, value: Any) -> Any:
            if name in wanted:
                found[name] = to_tensor(value)
            return self._jax.numpy.asarray(to_array(fed[name]), value.dtype) if name in fed else value

        with self._jax.enable_x64(exact):
            self._evaluate(self._traced(inputs, exact), visit, exact)
        return found

    def outputs(self, inputs: Inputs) -> dict[str, Tensor]:
        with self._jax.enable_x64(False):
            result = self._with_fitting_layout(inputs, False, lambda function, values: function(*values))
        return {port: to_tensor(each) for port, each in self._ports(result) if self._has_numbers(each)}

    def gradients(
        self, inputs: Inputs, cotangents: Tensors, wanted: Collection[str], exact: bool = False
    ) -> dict[str, Tensor]:
        """A zero is added to each wanted value, and the gradient is that of the zero."""
        numpy, zeros = self._jax.numpy, {}

        def note_shape(name: str, value: Any) -> Any:
            if name in wanted and numpy.issubdtype(value.dtype, numpy.floating):
                zeros[name] = numpy.zeros(value.shape, value.dtype)
            return value

        def weighted_sum(added: dict[str, Any]) -> Any:
            _, results = self._evaluate(
                traced, lambda name, each: each + added[name] if name in added else each, exact, True
            )
            outputs = {each.name: each.value for each in results}
            return sum((outputs[name] * to_array(each)).sum() for name, each in cotangents.items())

        with self._jax.enable_x64(exact):
            traced = self._traced(inputs, exact)
            interpreter, _ = self._evaluate(traced, note_shape, exact, True)
            self.backward_eps = interpreter.eps
            found = user_code.forward(self._jax.grad(weighted_sum), (zeros,), {}, "The Flax module's backward")
        return {name: to_tensor(each) for name, each in found.items()}

    def _evaluate(
        self, traced: _Traced, visit: Visit, exact: bool, keep_derivatives: bool = False
    ) -> tuple[Interpreter, list[Named]]:
        interpreter = Interpreter(self._jax, visit, exact, keep_derivatives)
        arguments = [Named(each.name, visit(str(each.name), each.value)) for each in traced.arguments]
        return interpreter, interpreter.evaluate(traced.closed, arguments)

    def _traced(self, inputs: Inputs, exact: bool) -> _Traced:
        def trace(function: Callable[..., Any], values: Sequence[Any]) -> _Traced:
            closed, shapes = self._jax.make_jaxpr(function, return_shape=True)(*values)
            names = [*(each.name for each in self._weights), *named_tensors(inputs)]
            return _Traced(closed, list(map(Named, names, values)), [port for port, _ in self._ports(shapes)])

        if exact:
            with suppress(user_code.SubjectError):
                return self._with_fitting_layout(inputs, True, trace)
        # Some code cannot be traced in float64, such as an RNN whose carry is float32. The interpreter widens that too.
        with self._jax.enable_x64(False):
            return self._with_fitting_layout(inputs, False, trace)

    def _with_fitting_layout(self, inputs: Inputs, exact: bool, use: Callable[..., T]) -> T:
        """Flax keeps the channels of an image last. So inputs that do not fit as they are get a second try that way."""
        try:
            result: T = user_code.forward(
                use, self._call(inputs, exact, bool(self._channels_last)), {}, "The Flax module"
            )
            return result
        except user_code.SubjectError as error:
            if self._channels_last is not None or not any(map(_has_channels, named_tensors(inputs).values())):
                raise
            try:
                result = user_code.forward(use, self._call(inputs, exact, True), {})
            except user_code.SubjectError:
                raise error from error.__cause__
        self._channels_last = True
        self.notes.append("The Flax module takes its inputs with the channels last, so they were moved there.")
        return result

    def _call(self, inputs: Inputs, exact: bool, channels_last: bool) -> tuple[Callable[..., Any], list[Any]]:
        """The module as a function of its weights and its tensor arguments, and their values."""
        tensors = list(named_tensors(inputs).values())
        moved = [each.movedim(1, -1) if channels_last and _has_channels(each) else each for each in tensors]
        values = [each.value for each in self._weights] + [self._jax.numpy.array(to_array(each)) for each in moved]
        count = len(self._weights)

        def function(*flat: Any) -> Any:
            by_id = {id(tensor): value for tensor, value in zip(tensors, flat[count:], strict=True)}
            args, kwargs = tree.replace(inputs, lambda tensor: by_id[id(tensor)])
            return self._apply(self._structure.unflatten(flat[:count]), args, kwargs)

        return function, [each.astype(np.float64) if exact and self._is_float(each) else each for each in values]

    def _ports(self, result: Any) -> list[tuple[str, Any]]:
        utilities = self._jax.tree_util
        return [(f"output{utilities.keystr(path)}", each) for path, each in utilities.tree_leaves_with_path(result)]

    def _path_name(self, path: Any) -> str:
        name: str = self._jax.tree_util.keystr(path, simple=True, separator=".")
        return name.removesuffix(".value").removeprefix("params.")

    def _is_float(self, value: Any) -> bool:
        return hasattr(value, "dtype") and bool(self._jax.numpy.issubdtype(value.dtype, self._jax.numpy.floating))

    def _has_numbers(self, value: Any) -> bool:
        """A random key has none, and unsigned integers are its raw bits."""
        numpy = self._jax.numpy
        kinds = (numpy.floating, numpy.signedinteger, numpy.int8, numpy.uint8, numpy.bool_)
        return hasattr(value, "dtype") and any(numpy.issubdtype(value.dtype, kind) for kind in kinds)


def _has_channels(tensor: Tensor) -> bool:
    return measures.is_float(tensor.dtype) and tensor.ndim > 2


def _as_function(module: Any) -> tuple[Any, Callable[[Any, Any, Any], Any]]:
    """A module's state, and a function that calls a fresh module with some state."""
    nnx = require("flax.nnx", "flax", "A Flax module")
    if isinstance(module, nnx.Module):
        definition, state = nnx.split(module)
        return state, lambda state, args, kwargs: nnx.merge(definition, state, copy=True)(*args, **kwargs)
    if module.scope is None:
        raise GradproofError(
            f"The linen module {type(module).__name__} has no weights of its own. Pass module.bind(variables)."
        )
    unbound, variables = module.unbind()
    keys = {name: each.as_jax_rng() for name, each in module.scope.rngs.items()}
    mutable = module.scope.mutable

    def apply(state: Any, args: Any, kwargs: Any) -> Any:
        result = unbound.apply(state, *args, rngs=keys, mutable=mutable, **kwargs)
        return result if mutable is False else result[0]

    return variables, apply
