"""What the nodes of an ONNX graph say: their module, their attributes in torch's terms, and how they quantise."""

import ast
import graphlib
import heapq
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradproof._numerics import quantisation
from gradproof._numerics.quantisation import Rounding
from gradproof._run import frames
from gradproof._run.graph import Does, Node, Setting

SHAPE_READERS = frozenset({"Shape", "Size"})
"""These read no element, so their result does not depend on the values of their input."""

_TRAITS = {
    Does.MOVES: "Identity Reshape Transpose Squeeze Unsqueeze Flatten Cast CastLike Expand Slice Split Concat",
    Does.CHOOSES: "TopK ArgMax ArgMin Hardmax NonMaxSuppression",
    Does.DRAWS: "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial",
    Does.EXPONENTIATES: "Softmax LogSoftmax QLinearSoftmax",
}
_DOES = {op: does for does, ops in _TRAITS.items() for op in ops.split()}

_OUTPUT_SCALES = {
    "QLinearConv": 6,
    "QLinearMatMul": 6,
    "QLinearAdd": 6,
    "QLinearMul": 6,
    "QGemm": 7,
    "QLinearConcat": 0,
}
"""For operators that return codes, which input is their scale. The other QLinear operators have it as the fourth."""

_DYNAMIC = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_INT8_ACCURACY = 4
"""At this `accuracy_level`, MatMulNBits quantises its input too."""


def _pads(pads: list[int]) -> Any:
    """ONNX lists all beginnings and then all ends. Uneven ones equal no setting of torch's."""
    half = len(pads) // 2
    return tuple(pads[:half]) if pads[:half] == pads[half:] else tuple(zip(pads[:half], pads[half:], strict=True))


_IN_TORCH: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "epsilon": ("eps", float),
    "pads": ("padding", _pads),
    "strides": ("stride", tuple),
    "dilations": ("dilation", tuple),
    "kernel_shape": ("kernel_size", tuple),
    "group": ("groups", int),
    "ceil_mode": ("ceil_mode", bool),
    "count_include_pad": ("count_include_pad", bool),
    "approximate": ("approximate", str),
    "training_mode": ("training", bool),
    "coordinate_transformation_mode": ("coordinates", str),
    "LeakyRelu.alpha": ("negative_slope", float),
    "HardSigmoid.alpha": ("slope", float),
    "Softmax.axis": ("dim", int),
    "LogSoftmax.axis": ("dim", int),
    "Resize.mode": ("interpolation", str),
}
"""By the name of an attribute, torch's name and value for it. Any other keeps its own."""


def attributes(proto: Any, onnx: Any, opset: int) -> dict[str, Any]:
    """A node's plain attributes, with the defaults of its operator filled in."""
    given = list(proto.attribute)
    if not proto.domain and onnx.defs.has(proto.op_type, opset):
        declared = onnx.defs.get_schema(proto.op_type, opset).attributes.values()
        given = [each.default_value for each in declared if each.default_value.name] + given
    kinds = onnx.AttributeProto
    plain = (kinds.FLOAT, kinds.INT, kinds.STRING, kinds.INTS, kinds.FLOATS)
    values = {each.name: onnx.helper.get_attribute_value(each) for each in given if each.type in plain}
    return {name: each.decode(errors="replace") if isinstance(each, bytes) else each for name, each in values.items()}


def node_of(proto: Any, place: int, given: Mapping[str, Any]) -> Node:
    """The node, still without what depends on its values."""
    metadata = {entry.key: entry.value for entry in getattr(proto, "metadata_props", ())}
    read = () if proto.op_type in SHAPE_READERS else dict.fromkeys(filter(None, _read_by(proto)))
    return Node(
        name=proto.name or f"{proto.op_type} (node {place})",
        op=proto.op_type,
        inputs=tuple(read),
        outputs=tuple(filter(None, proto.output)),
        site=_site(proto.name, metadata),
        source=frames.last_users_line(metadata.get("pkg.torch.onnx.stack_trace", "")),
        does=_DOES.get(proto.op_type, Does.NOTHING),
        settings=dict(_settings(proto.op_type, given)),
    )


def in_order(protos: Sequence[Any]) -> list[Any]:
    """Each node after those that it reads, and else as in the file. A converter may append its casts at the end."""
    producers = {name: place for place, proto in enumerate(protos) for name in filter(None, proto.output)}
    sorter = graphlib.TopologicalSorter(
        {
            place: {producers[name] for name in _read_by(proto) if name in producers}
            for place, proto in enumerate(protos)
        }
    )
    sorter.prepare()
    ready, found = list(sorter.get_ready()), []
    heapq.heapify(ready)
    while ready:
        place = heapq.heappop(ready)
        found.append(protos[place])
        sorter.done(place)
        for each in sorter.get_ready():
            heapq.heappush(ready, each)
    return found


def _read_by(proto: Any) -> Iterator[str]:
    """The body of an If or a Loop reads values from outside without listing them."""
    yield from proto.input
    for attribute in proto.attribute:
        for graph in [attribute.g, *attribute.graphs]:
            yield from (name for inner in graph.node for name in _read_by(inner))


def _settings(op: str, given: Mapping[str, Any]) -> Iterator[tuple[str, Setting]]:
    for name, value in given.items():
        key, convert = _IN_TORCH.get(f"{op}.{name}") or _IN_TORCH.get(name) or (name, lambda each: each)
        yield key, Setting(name, value, convert(value))


def _site(name: str, metadata: Mapping[str, str]) -> str | None:
    """The dynamo exporter lists a node's modules in its metadata, and the TorchScript exporter in its name."""
    with suppress(KeyError, ValueError, SyntaxError, IndexError, TypeError):
        return str(ast.literal_eval(metadata["pkg.torch.onnx.name_scopes"])[-2])
    if not name.startswith("/"):
        return None
    parts: list[str] = []
    for part in name.split("/")[1:-1]:
        if parts and part.startswith(parts[-1] + "."):  # the children of a Sequential repeat its name
            parts.pop()
        parts.append(part)
    return re.sub(r"\.+", ".", ".".join(parts))


def draws(proto: Any, tensors: Mapping[str, Tensor]) -> bool:
    """Whether it is a Dropout in training mode, with a ratio above 0."""
    switches = [tensors.get(name) for name in proto.input[1:3]]
    return proto.op_type == "Dropout" and len(switches) == 2 and all(each is None or each.any() for each in switches)


def grid_of(proto: Any, given: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor] | None:
    """The scale and the zero point of a node that returns codes, in a shape that broadcasts against those."""
    if proto.op_type == "QuantizeLinear":
        place = 1
    elif proto.op_type.startswith("QLinear") or proto.op_type == "QGemm":
        place = _OUTPUT_SCALES.get(proto.op_type, 3)
    else:
        return None
    scale, zero = (tensors.get(name) for name in [*proto.input[place : place + 2], "", ""][:2])
    codes = tensors.get(proto.output[0] if place != 1 else proto.input[0])
    if scale is None or codes is None or scale.ndim > 1:
        return None
    shape = [-1 if dim == given.get("axis", 1) % codes.ndim else 1 for dim in range(codes.ndim)]
    return scale.float().reshape(shape), (torch.zeros_like(scale) if zero is None else zero).float().reshape(shape)


def rounding_of(proto: Any, given: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Rounding | None:
    """The rounding that a node does, if it quantises. `tensors` has its inputs and outputs."""
    values, codes = tensors.get(proto.input[0] if proto.input else ""), tensors.get(proto.output[0])
    if values is None or not values.numel():
        return None
    if proto.op_type in _DYNAMIC or given.get("accuracy_level") == _INT8_ACCURACY:
        return quantisation.dynamic(values)
    grid = grid_of(proto, given, tensors)
    if grid is None:
        return None
    if codes is None or codes.is_floating_point():  # the runtime cannot hand out float8
        return quantisation.to_float8(values, torch.float8_e4m3fn)
    limits = torch.iinfo(codes.dtype if codes.itemsize == 1 else torch.int16 if codes.min() < 0 else torch.uint16)
    if proto.op_type == "QuantizeLinear":
        return quantisation.to_grid(values.float(), *grid, (limits.min, limits.max))
    return quantisation.of_codes(codes, float(grid[1].max()), float(grid[0].max()), (limits.min, limits.max))
