"""Runs an ONNX model in onnxruntime: untouched for the verdict, and unoptimised with every value exposed."""

import functools
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run.graph import Does, Graph, Node
from gradproof._sources.onnx_graphs import files, nodes, rewriting
from gradproof._sources.onnx_graphs.feeds import Feeder, GraphInput
from gradproof._sources.source import Axis, CannotRunError, Inputs, Source, Tensors, require

_CPU = ["CPUExecutionProvider"]
_TF32_PROVIDERS = ("CUDAExecutionProvider", "TensorrtExecutionProvider")
_ONLY_FATAL = 4
_REASON_CHARACTERS = 300
_ON_WEIGHTS = frozenset({"DequantizeLinear", "Transpose", "Cast", "Identity"})
"""Where these read only constants, they make a second copy of a weight, which is not worth keeping."""

_TYPE_NUMBERS = {torch.float32: 1, torch.float16: 10, torch.float64: 11}


class OnnxModel(Source):
    """A file, or a session with the options that its user chose.

    Args:
        signature: The torch model that takes the same arguments.
    """

    noun = "the ONNX graph"

    def __init__(self, model: Any, signature: Any = None) -> None:
        self._runtime = require("onnxruntime", "onnx", "An ONNX model")
        self._onnx = require("onnx", "onnx", "An ONNX model")
        is_path = isinstance(model, str | os.PathLike)
        self._file = files.read(Path(model).expanduser() if is_path else _model_of(model))
        super().__init__()
        self._signature = signature
        self._stored = self._read_constants()
        graph = self._file.proto.graph
        declared = [GraphInput.of(each) for each in graph.input if each.name not in self._stored]
        self._feeder = Feeder(declared, self._file.label, signature)
        self.notes = self._feeder.notes
        self._session = self._open(self._file.for_runtime(), self._options()) if is_path else model
        self._nodes = list(self._read_nodes())  # only now, since the runtime has refused a graph with a circle
        self._exposed = self._unoptimised(rewriting.exposed(self._file.proto, self._worth_keeping()))
        self._last: Graph | None = None

    def trace(self, inputs: Inputs, exact: bool = False) -> Graph:
        feeds = self._feeder.feeds(inputs)
        values = feeds | self._run(self._exposed, feeds)
        tensors = self._stored | values
        graph = Graph(values=values, stored=self._stored, inputs=list(feeds))
        graph.outputs = {each.name: each.name for each in self._file.proto.graph.output if each.name in tensors}
        for node, proto, given in self._nodes:
            graph.nodes.append(_completed(node, proto, given, tensors))
            grid, codes = nodes.grid_of(proto, given, tensors), values.get(proto.output[0])
            if grid is not None and codes is not None and node.op != "QuantizeLinear":
                values[proto.output[0]] = (codes.float() - grid[1]) * grid[0]
        self._last = graph
        return graph

    def steer(self, inputs: Inputs, fed: Tensors, wanted: Collection[str], exact: bool = False) -> dict[str, Tensor]:
        session, dtypes = self._steerable
        feeds = self._feeder.feeds(inputs)
        for name, dtype in dtypes.items():
            feeds[rewriting.switch_of(name)] = torch.tensor(name in fed)
            feeds[rewriting.feed_of(name)] = measures.cast(fed.get(name, torch.zeros(())).cpu(), dtype)
        values = feeds | self._run(session, feeds)
        return {name: values[name] for name in wanted if name in values}

    def outputs(self, inputs: Inputs) -> dict[str, Tensor]:
        return self._run(self._session, self._feeder.feeds(inputs))

    def dynamic_axes(self, inputs: Inputs) -> list[Axis]:
        return self._feeder.axes(inputs)

    def runtime_eps(self) -> float:
        """On a GPU, onnxruntime multiplies float32 matrices in TF32, which has the digits of float16."""
        return measures.eps(torch.float16) if self._session.get_providers()[0] in _TF32_PROVIDERS else 0.0

    def optimised(self) -> Source | None:
        """The session's own options are needed to get its rewrites, and are put back afterwards."""
        options = self._session.get_session_options()
        before = options.optimized_model_filepath, options.log_severity_level
        with tempfile.TemporaryDirectory() as folder:
            try:
                options.optimized_model_filepath = os.path.join(folder, "optimised.onnx")
                options.log_severity_level = _ONLY_FATAL
                self._open(self._file.for_runtime(), options)
                return OnnxModel(options.optimized_model_filepath, self._signature)
            except GradproofError:  # it is too large to be saved, or has compiled nodes
                return None
            finally:
                options.optimized_model_filepath, options.log_severity_level = before

    # Reading

    def _read_constants(self) -> dict[str, Tensor]:
        graph = self._file.proto.graph
        found = {each.name: self._file.tensor(each) for each in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute and node.output:
                value = self._onnx.helper.get_attribute_value(node.attribute[0])
                is_tensor = isinstance(value, self._onnx.TensorProto)
                found[node.output[0]] = self._file.tensor(value) if is_tensor else files.from_array(np.array(value))
        return {name: each for name, each in found.items() if each is not None}

    def _read_nodes(self) -> Iterator[tuple[Node, Any, dict[str, Any]]]:
        imports = self._file.proto.opset_import
        opset = next((each.version for each in imports if each.domain in ("", "ai.onnx")), 1)
        for place, proto in enumerate(nodes.in_order(self._file.proto.graph.node)):
            if proto.op_type != "Constant" and any(proto.output):
                given = nodes.attributes(proto, self._onnx, opset)
                yield nodes.node_of(proto, place, given), proto, given

    def _worth_keeping(self) -> list[str]:
        weights = set(self._stored)
        kept: list[str] = []
        for node, proto, _ in self._nodes:
            if node.op in _ON_WEIGHTS and weights.issuperset(filter(None, proto.input)):
                weights.update(node.outputs)
            else:
                kept += node.outputs
        return kept

    # The sessions

    def _options(self) -> Any:
        options = self._runtime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL  # its errors reach the user as exceptions
        # Idle threads that spin would take the cores from torch, which runs in between.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return options

    def _unoptimised(self, model: bytes) -> Any:
        options = self._options()
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if folder := self._file.data_folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        return self._open(model, options)

    def _open(self, model: str | bytes, options: Any) -> Any:
        try:
            return self._runtime.InferenceSession(model, options, providers=_CPU)
        except Exception as error:  # its exceptions share no base class
            raise GradproofError(
                f"onnxruntime {self._runtime.__version__} cannot load {self._file.label}: {_reason(error)} Upgrade it, "
                "or export the model with another opset, dtype or exporter."
            ) from error

    @functools.cached_property
    def _steerable(self) -> tuple[Any, dict[str, torch.dtype]]:
        """A session with a switch behind each float value and matrix, and the dtype of each."""
        assert self._last is not None
        coded = {node.outputs[0] for node in self._last.nodes if node.op.startswith("Q")}
        tensors = self._last.values | {name: each for name, each in self._stored.items() if each.ndim > 1}
        dtypes = {
            name: each.dtype for name, each in tensors.items() if each.dtype in _TYPE_NUMBERS and name not in coded
        }
        model = rewriting.steerable(self._file.proto, {name: _TYPE_NUMBERS[dtype] for name, dtype in dtypes.items()})
        computed = [name for name in self._last.values if name in self._last.producers and name not in coded]
        return self._unoptimised(rewriting.exposed(model, computed)), dtypes

    def _run(self, session: Any, feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The outputs that NumPy can hold."""
        names = [each.name for each in session.get_outputs() if _is_readable(each.type)]
        try:
            arrays = session.run(names, {name: each.contiguous().numpy() for name, each in feeds.items()})
        except Exception as error:
            raise self._refusal(error) from error
        tensors = {name: files.from_array(array) for name, array in zip(names, arrays, strict=True)}
        return {name: each for name, each in tensors.items() if each is not None}

    def _refusal(self, error: Exception) -> CannotRunError:
        named = re.search(r"Name:'([^']*)'", str(error))
        node = next((node for node, _, _ in self._nodes if named and node.name == named[1]), None)
        reason = _reason(error)
        message = (
            f"{self._file.label} cannot run on these inputs. onnxruntime says: {reason} Pass inputs like the export's."
        )
        return CannotRunError(message, reason, node)


def _model_of(session: Any) -> Path | bytes:
    """A session has no public way back to its model."""
    path, data = getattr(session, "_model_path", None), getattr(session, "_model_bytes", None)
    if not (path or data):
        raise GradproofError("This session does not tell which model it runs. Pass the path of the .onnx file.")
    return Path(path) if path else bytes(data)  # type: ignore[arg-type]


def _is_readable(kind: str) -> bool:
    return re.fullmatch(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)", kind) is not None


def _reason(error: Exception) -> str:
    """Without the runtime's own prefix and the places in its C++ source."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    text = re.sub(r"^Load model from .*? failed: ?", "", text)
    text = re.sub(r"\S+\.(cc|h):\d+ [^(]*\([^)]*\)( const)?( \[with [^\]]*\])? ?", "", text)
    return text[:_REASON_CHARACTERS].rstrip(". ") + "."


def _completed(node: Node, proto: Any, given: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Node:
    """A node with what its values tell."""
    rounding = nodes.rounding_of(proto, given, tensors)
    if nodes.draws(proto, tensors):
        return replace(node, does=Does.DRAWS)
    return node if rounding is None else replace(node, roundings=(rounding,))
