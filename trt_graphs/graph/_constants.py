"""Keeping constants' memory alive, and readable, for as long as their network."""

import weakref
from typing import Any

from .._dtypes import TRT_NAMES, Array

# TensorRT neither copies nor holds the memory behind `Weights`, and cannot hand bfloat16 back.
# The network is the key because it may outlive the Graph that wrapped it.
_ARRAYS: weakref.WeakKeyDictionary[Any, dict[Any, Array]] = weakref.WeakKeyDictionary()


def add_constant(trt: Any, network: Any, array: Array) -> Any:
    """A constant layer that reads the contiguous `array` in place."""
    data_type = getattr(trt.DataType, TRT_NAMES[array.dtype])
    weights = trt.Weights(data_type, array.ctypes.data, array.size) if array.size else trt.Weights(data_type)
    layer = network.add_constant(array.shape, weights)
    if layer is not None:
        _ARRAYS.setdefault(network, {})[layer.get_output(0)] = array
    return layer


def kept_array(network: Any, tensor: Any) -> Array | None:
    """The array behind the constant `tensor`, if this library added it."""
    return _ARRAYS.get(network, {}).get(tensor)
