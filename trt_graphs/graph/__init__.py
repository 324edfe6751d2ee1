"""Graph, Tensor and the ops: the only code that adds TensorRT layers."""

from ._dims import Dim
from ._gather import batch_take, put_along_axis, take, take_along_axis
from ._graph import Graph
from ._math import exp, floor, isnan, log, matmul, maximum, minimum, sigmoid, silu, sqrt, where
from ._reductions import log_softmax, softmax
from ._selection import Compacted, TopK, compact, first_true, top_k, top_k_mask, top_values, true_indices
from ._shaping import arange_along, broadcast_to, concatenate, expand_dims, stack, swapaxes
from ._tensor import Tensor

__all__ = [
    "Compacted",
    "Dim",
    "Graph",
    "Tensor",
    "TopK",
    "arange_along",
    "batch_take",
    "broadcast_to",
    "compact",
    "concatenate",
    "exp",
    "expand_dims",
    "first_true",
    "floor",
    "isnan",
    "log",
    "log_softmax",
    "matmul",
    "maximum",
    "minimum",
    "put_along_axis",
    "sigmoid",
    "silu",
    "softmax",
    "sqrt",
    "stack",
    "swapaxes",
    "take",
    "take_along_axis",
    "top_k",
    "top_k_mask",
    "top_values",
    "true_indices",
    "where",
]
