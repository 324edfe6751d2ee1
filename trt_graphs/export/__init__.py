"""Taking a graph to other tool chains."""

from ._onnx import to_onnx
from ._triton import to_triton

__all__ = ["to_onnx", "to_triton"]
