"""An ONNX file or an onnxruntime session as a `Source`."""

from gradproof._sources.onnx_graphs.model import OnnxModel

__all__ = ["OnnxModel"]
