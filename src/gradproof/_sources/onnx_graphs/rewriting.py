"""Copies of an ONNX graph in which the values inside can be read, or replaced."""

from collections.abc import Iterable, Mapping
from typing import Any

from gradproof._sources.source import require


def _onnx() -> Any:
    return require("onnx", "onnx", "An ONNX model")


def exposed(proto: Any, names: Iterable[str]) -> bytes:
    """The model with some values as further outputs."""
    outputs = proto.graph.output
    count, present = len(outputs), {each.name for each in outputs}
    outputs.extend(_onnx().ValueInfoProto(name=name) for name in names if name not in present)
    try:
        serialised: bytes = proto.SerializeToString()
    finally:
        del outputs[count:]  # which is cheaper than a copy of the weights
    return serialised


def switch_of(name: str) -> str:
    """The input that says whether a value of a `steerable` graph is replaced."""
    return f"{name} (replaced)"


def feed_of(name: str) -> str:
    """The input with what replaces it."""
    return f"{name} (fed)"


def steerable(proto: Any, types: Mapping[str, int]) -> Any:
    """The model with a switch behind each of some values, which have these ONNX types.

    Their readers get `Where(switch, feed, value)`. One session then serves every choice of values to replace.
    """
    onnx = _onnx()
    model = onnx.ModelProto()
    model.CopyFrom(proto)
    graph, used = model.graph, {name: f"{name} (used)" for name in types}

    def add_switch(name: str) -> None:
        graph.input.append(onnx.helper.make_tensor_value_info(switch_of(name), onnx.TensorProto.BOOL, []))
        graph.input.append(onnx.helper.make_tensor_value_info(feed_of(name), types[name], None))
        graph.node.append(onnx.helper.make_node("Where", [switch_of(name), feed_of(name), name], [used[name]]))

    del graph.node[:]
    computed = {name for node in proto.graph.node for name in node.output}
    for name in types.keys() - computed:
        add_switch(name)
    for node in proto.graph.node:
        graph.node.append(node)
        graph.node[-1].input[:] = [used.get(name, name) for name in node.input]
        for name in types.keys() & node.output:
            add_switch(name)
    return model
