"""Taking a graph to other tool chains."""

from ._onnx import to_onnx

__all__ = ["to_onnx"]
