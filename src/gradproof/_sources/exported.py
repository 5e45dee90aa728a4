"""A `torch.export.ExportedProgram` as a `Source`."""

import operator
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._run import frames, tree
from gradproof._run.graph import Does, Graph, Node, Setting
from gradproof._run.guard import Guard
from gradproof._shadow.live import LiveShadow, WideCopies
from gradproof._sources.eager import quantised
from gradproof._sources.eager.origins import traits
from gradproof._sources.source import Axis, CannotRunError, Inputs, NoExactRunError, Source, Tensors, named_tensors

_REASON_CHARACTERS = 300


class ExportedModel(Source):
    """Its graph is interpreted node by node, with or without decompositions."""

    noun = "the exported program"
    has_exact = True

    def __init__(self, program: torch.export.ExportedProgram, guard: Guard) -> None:
        super().__init__()
        self._program = program
        self._guard = guard
        self._module: Any = program.module()
        guard.keep(self._module)

    def trace(self, inputs: Inputs, exact: bool = False) -> Graph:
        interpreter = _Interpreter(self._module, {}, exact)
        result = self._interpret(interpreter, inputs, exact)
        graph = interpreter.graph_of_values
        for port, tensor in tree.tensors(result, "output"):
            graph.outputs[port] = interpreter.names[tensor]
        return graph

    def steer(self, inputs: Inputs, fed: Tensors, wanted: Collection[str], exact: bool = False) -> dict[str, Tensor]:
        interpreter = _Interpreter(self._module, fed, exact)
        self._interpret(interpreter, inputs, exact)
        return {name: each for name, each in interpreter.graph_of_values.values.items() if name in wanted}

    def outputs(self, inputs: Inputs) -> dict[str, Tensor]:
        self._guard.reset()
        args, kwargs = self._own(inputs)
        try:
            with torch.no_grad():
                return dict(tree.tensors(self._module(*args, **kwargs), "output"))
        except Exception as error:
            raise _refusal(error) from error

    def dynamic_axes(self, inputs: Inputs) -> list[Axis]:
        """Sizes that are bound to others, such as `2 * n`, cannot be varied alone and are left out."""
        names = {id(tensor): name for name, tensor in named_tensors(inputs).items()}
        places: dict[Any, list[tuple[str, int]]] = {}
        for given, example in self._with_examples(inputs):
            for dim, size in enumerate(example.shape):
                if isinstance(size, torch.SymInt):
                    places.setdefault(size.node.expr, []).append((names[id(given)], dim))
        bound = {symbol for size in places if not size.is_Symbol for symbol in size.free_symbols}
        free = {size: dims for size, dims in places.items() if size.is_Symbol and size not in bound}
        return [self._axis(size, dims) for size, dims in free.items()]

    def _axis(self, symbol: Any, dims: list[tuple[str, int]]) -> Axis:
        declared = self._program.range_constraints[symbol]
        most = int(declared.upper) if declared.upper.is_Integer else None
        return Axis(f"dim {dims[0][1]} of {dims[0][0]}", tuple(dims), max(int(declared.lower), 1), most)

    def _with_examples(self, inputs: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor argument, with the fake tensor that the program was exported for."""
        placeholders = self._module.graph.find_nodes(op="placeholder")
        try:
            flat = self._flat(inputs)
        except Exception as error:
            raise _refusal(error) from error
        for given, node in zip(flat, placeholders, strict=False):
            if isinstance(given, Tensor) and isinstance(node.meta.get("val"), Tensor):
                yield given, node.meta["val"]

    def _flat(self, inputs: Inputs) -> list[Any]:
        return _torch.flat_export_inputs(self._program, *inputs)

    def _own(self, inputs: Inputs, shadow: LiveShadow | None = None) -> Inputs:
        """Copies, with floats in the dtypes that it was exported for."""
        dtypes = {id(given): example.dtype for given, example in self._with_examples(inputs)}

        def own(tensor: Tensor) -> Tensor:
            dtype = dtypes.get(id(tensor), tensor.dtype)
            cast = measures.cast(tensor, dtype) if tensor.is_floating_point() and dtype.is_floating_point else tensor
            return cast.detach().clone() if shadow is None else shadow.own_copy(cast)

        copies: Inputs = tree.snapshot(inputs, own)
        return copies

    def _interpret(self, interpreter: "_Interpreter", inputs: Inputs, exact: bool) -> Any:
        self._guard.reset()
        shadow = LiveShadow(WideCopies(), fix_draws=False) if exact else None
        flat = self._flat(self._own(inputs, shadow))
        try:
            with torch.no_grad(), nullcontext() if shadow is None else shadow.running([]):
                leaves = interpreter.run(*flat, enable_io_processing=False)
        except Exception as error:
            raise (NoExactRunError() if exact else _refusal(error)) from error
        if shadow is not None and shadow.eps > measures.eps(torch.float64):
            raise NoExactRunError
        return self._module.graph.process_outputs(leaves)


def _refusal(error: Exception) -> CannotRunError:
    reason = " ".join(str(error).split())[:_REASON_CHARACTERS].rstrip(". ") + "."
    return CannotRunError(
        f"The exported program cannot run on these inputs. torch says: {reason} Pass inputs like the export's, or "
        "export it with dynamic_shapes=.",
        reason,
    )


class _Interpreter(fx.Interpreter):
    """One run, which builds the graph and puts the `fed` values in the place of its own."""

    def __init__(self, module: fx.GraphModule, fed: Tensors, exact: bool) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.graph_of_values = Graph()
        self.names = _torch.WeakIdKeyDictionary()
        self._fed = fed
        self._exact = exact

    def run_node(self, n: fx.Node) -> Any:
        schema = _torch.schema(n.target)
        if self._exact and _torch.asserts_dtype(n.target):  # it would object to float64
            return None
        result = super().run_node(n)
        with _torch.invisible():
            if n.op == "call_function":
                self.graph_of_values.nodes.append(self._node(n, schema, result))
            return self._kept(n, result) if isinstance(result, Tensor) and n.op != "output" else result

    def _kept(self, n: fx.Node, tensor: Tensor) -> Tensor:
        name, graph = _name(n), self.graph_of_values
        if n.op == "get_attr":
            graph.stored |= dict(quantised.stored_parts(name, tensor))
        elif _torch.is_dense(tensor):
            graph.values[name] = tensor.clone()
            graph.inputs += [name] if n.op == "placeholder" else []
        if self._exact and n.op == "get_attr" and _torch.is_dense(tensor):
            tensor = tensor.to(measures.wide_dtype(tensor.dtype))  # a convolution checks dtypes before any mode sees it
        if name in self._fed:
            tensor = torch.empty_like(tensor).copy_(self._fed[name])
        self.names[tensor] = name
        return tensor

    def _node(self, n: fx.Node, schema: _torch.Schema, result: Any) -> Node:
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        stack = list(n.meta.get("nn_module_stack", {}).values())
        rounding = quantised.rounding_of(schema, args, kwargs, result) if not schema.written else None
        given = _torch.argument_defaults(n.target) | dict(zip(schema.arguments, args, strict=False)) | dict(kwargs)
        is_size = not tree.tensors(result)
        return Node(
            name=n.name,
            op=schema.name if n.target is not operator.getitem else "getitem",
            inputs=() if is_size or schema.ignores_values else tuple(self._read_by(n)),
            outputs=(n.name,),
            site=stack[-1][0] if stack else None,
            source=frames.last_users_line(n.meta.get("stack_trace") or ""),
            does=_does(n, schema, given, args, kwargs),
            settings={
                "training" if name == "train" else name: Setting(name, value, _as_setting(value))
                for name, value in given.items()
                if isinstance(value, bool | int | float | str | list) and not tree.tensors(value)
            },
            numbers=tuple(each for each in (*args, *kwargs.values()) if type(each) is float),
            roundings=() if rounding is None else (rounding,),
        )

    def _read_by(self, n: fx.Node) -> Iterator[str]:
        """A quantised weight is read as its parts."""
        for each in n.all_input_nodes:
            value = self.env[each]
            is_weight = each.op == "get_attr" and isinstance(value, Tensor)
            yield from dict(quantised.stored_parts(_name(each), value)) if is_weight else [_name(each)]


def _name(n: fx.Node) -> str:
    return str(n.target) if n.op == "get_attr" else n.name


def _as_setting(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _does(n: fx.Node, schema: _torch.Schema, given: dict[str, Any], args: Any, kwargs: Any) -> Does:
    """An export keeps a dropout that is switched off."""
    if n.target is operator.getitem:
        return Does.MOVES
    if "dropout" in schema.name:
        return Does.DRAWS if given.get("train") is not False and given.get("p") else Does.MOVES
    return traits(schema, args, kwargs)
