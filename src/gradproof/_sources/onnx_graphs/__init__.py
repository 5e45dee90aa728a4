"""An ONNX file or an onnxruntime session as a `Source`."""

from gradproof._sources.onnx_graphs.feeds import made_up_inputs
from gradproof._sources.onnx_graphs.model import OnnxModel

__all__ = ["OnnxModel", "made_up_inputs"]
