"""Evaluates a jaxpr one primitive at a time, so that each value can be read, replaced or kept in float64."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradproof._run import frames
from gradproof._run.graph import Does, Node, Setting

_TRAITS = {
    Does.MOVES: "reshape transpose squeeze expand_dims broadcast_in_dim convert_element_type copy slice split",
    Does.CHOOSES: "top_k argmax argmin sort",
    Does.DRAWS: "random_bits",
}
_DOES = {op: does for does, ops in _TRAITS.items() for op in ops.split()}

_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr"}
"""Primitives that only call a jaxpr, and the parameter that holds it."""

_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_DTYPE_PARAMETERS = ("new_dtype", "preferred_element_type", "dtype")
_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in ("jax", "jaxlib", "flax"))
_LIBRARY_FUNCTION_SIZE = 30
"""A jitted function of at most this many steps is taken for one of JAX's own, such as `silu` or `var`."""


class Named(NamedTuple):
    """A value with its name in the graph. A literal has none."""

    name: str | None
    value: Any


Visit = Callable[[str, Any], Any]
"""Gets each value with its name, and returns the one to go on with."""


class Interpreter:
    """One evaluation. Values get the same names in each.

    Args:
        widen: Compute in float64, whatever dtypes the code asks for.
        keep_derivatives: Call a function with a custom derivative as it is, so that this derivative counts.

    Attributes:
        nodes: The primitives that it has run.
        constants: The arrays that the code holds beside its weights.
        eps: That of the coarsest arithmetic that could not be widened.
    """

    def __init__(self, jax: Any, visit: Visit, widen: bool, keep_derivatives: bool = False) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, Any] = {}
        self.eps = 0.0
        self._jax = jax
        self._visit = visit
        self._widen = widen
        self._keep_derivatives = keep_derivatives

    def evaluate(self, closed: Any, arguments: Sequence[Named], source: str | None = None) -> list[Named]:
        """Run a jaxpr, closed or not. `source` is the line of a call whose inside is of no interest."""
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known |= dict(zip(jaxpr.constvars, map(self._constant, getattr(closed, "consts", ())), strict=True))

        def read(atom: Any) -> Named:
            return (
                Named(None, self._jax.numpy.asarray(atom.val, atom.aval.dtype)) if hasattr(atom, "val") else known[atom]
            )

        for equation in jaxpr.eqns:
            results = self._step(equation, [read(atom) for atom in equation.invars], source or _line(equation))
            known |= dict(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any) -> Named:
        name = f"constant {len(self.constants)}"
        self.constants[name] = value
        return Named(name, value)

    def _step(self, equation: Any, operands: list[Named], source: str | None) -> list[Named]:
        kind, parameters = equation.primitive.name, equation.params
        if kind in _CALLS:
            body = parameters[_CALLS[kind]]
            return self.evaluate(body, operands, source if len(body.eqns) <= _LIBRARY_FUNCTION_SIZE else None)
        if kind == "scan" and "num_carry" in parameters and parameters["length"]:
            return self._scan(equation, operands)
        return self._record(equation, kind, operands, self._apply(equation, [each.value for each in operands]), source)

    def _scan(self, equation: Any, operands: list[Named]) -> list[Named]:
        """Unrolled, since a stack of layers is often scanned over."""
        parameters, numpy = equation.params, self._jax.numpy
        fixed, carried = parameters["num_consts"], parameters["num_carry"]
        constants, carry, stacked = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]
        order = range(parameters["length"])[:: -1 if parameters["reverse"] else 1]
        rows = {}
        for index in order:
            slices = [self._record(None, "slice", [each], [each.value[index]], None)[0] for each in stacked]
            results = self.evaluate(parameters["jaxpr"], [*constants, *carry, *slices])
            carry, rows[index] = results[:carried], results[carried:]
        columns = zip(*(rows[index] for index in sorted(rows)), strict=True)
        stacks = [
            self._record(None, "stack", list(each), [numpy.stack([row.value for row in each])], None)
            for each in columns
        ]
        return [*carry, *(each[0] for each in stacks)]

    def _apply(self, equation: Any, values: list[Any]) -> list[Any]:
        if not self._widen:
            return _bind(equation, values, equation.params)
        if equation.primitive.name in _CUSTOM_DERIVATIVES and not self._keep_derivatives:
            inner = Interpreter(self._jax, lambda _, value: value, widen=True)
            results = inner.evaluate(equation.params["call_jaxpr"], [Named(None, each) for each in values])
            self.eps = max(self.eps, inner.eps)
            return [each.value for each in results]
        if any(self._jax.extend.core.jaxprs_in_params(equation.params)) and "scatter" not in equation.primitive.name:
            return self._apply_as_traced(equation, values)
        parameters = {
            key: np.dtype(np.float64) if key in _DTYPE_PARAMETERS and self._is_float(value) else value
            for key, value in equation.params.items()
        }
        return _bind(equation, [self._widened(each) for each in values], parameters)

    def _apply_as_traced(self, equation: Any, values: list[Any]) -> list[Any]:
        """A loop or a custom derivative holds code for the dtypes that it was traced with."""
        dtypes = [atom.aval.dtype for atom in equation.invars]
        self.eps = max([self.eps, *(float(self._jax.numpy.finfo(each).eps) for each in dtypes if self._is_float(each))])
        cast = [
            each.astype(dtype) if self._is_float(dtype) else each for each, dtype in zip(values, dtypes, strict=True)
        ]
        return [self._widened(each) for each in _bind(equation, cast, equation.params)]

    def _is_float(self, dtype: Any) -> bool:
        return dtype is not None and bool(self._jax.numpy.issubdtype(dtype, self._jax.numpy.floating))

    def _widened(self, value: Any) -> Any:
        return value.astype(np.float64) if self._is_float(value.dtype) and value.dtype != np.float64 else value

    def _record(
        self, equation: Any, kind: str, operands: list[Named], results: list[Any], source: str | None
    ) -> list[Named]:
        op = equation.params["call_jaxpr"].jaxpr.debug_info.func_name if kind in _CUSTOM_DERIVATIVES else kind
        name = f"{op}_{len(self.nodes)}"
        outputs = [f"{name}[{place}]" if place else name for place in range(len(results))]
        literals = [
            each.value for each in operands if each.name is None and not isinstance(each.value, self._jax.core.Tracer)
        ]
        self.nodes.append(
            Node(
                name=name,
                op=op,
                inputs=tuple(each.name for each in operands if each.name is not None),
                outputs=tuple(outputs or [name]),
                source=source,
                does=_DOES.get(kind, Does.MOVES if equation is None else Does.NOTHING),
                settings={} if equation is None else dict(_settings(equation.params)),
                numbers=tuple(float(each) for each in literals if not each.ndim and self._is_float(each.dtype)),
            )
        )
        return [Named(output, self._visit(output, each)) for output, each in zip(outputs, results, strict=True)]


def _bind(equation: Any, values: list[Any], parameters: dict[str, Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*values, **primitive.get_bind_params(parameters))
    return list(result) if primitive.multiple_results else [result]


def _settings(parameters: dict[str, Any]) -> Iterator[tuple[str, Setting]]:
    """Those of a convolution, by torch's names."""
    if "rhs_dilation" not in parameters or max(parameters["lhs_dilation"], default=1) > 1:
        return
    padding = tuple((int(before), int(after)) for before, after in parameters["padding"])
    is_even = all(before == after for before, after in padding)
    yield "padding", Setting("padding", padding, tuple(before for before, _ in padding) if is_even else padding)
    for ours, theirs in (("stride", "window_strides"), ("dilation", "rhs_dilation"), ("groups", "feature_group_count")):
        yield ours, Setting(theirs, parameters[theirs], parameters[theirs])


def _line(equation: Any) -> str | None:
    traceback = equation.source_info.traceback
    for frame in traceback.frames if traceback is not None else ():
        if frames.is_users(frame.file_name) and not any(each in frame.file_name for each in _LIBRARIES):
            return str(frames.Line(frame.file_name, frame.line_num))
        if frame.file_name == __file__.replace("jaxprs.py", "model.py"):
            break
    return None
