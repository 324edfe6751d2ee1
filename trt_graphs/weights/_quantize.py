"""Weight-only quantisation: symmetric, and rounded to the nearest step."""

from __future__ import annotations

import dataclasses
import math
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from .._dtypes import Array, int4
from ._drafter import Drafter, Linear

Weights: TypeAlias = Literal["float", "int8", "int4"]
# `input_proj` never gets fewer bits. It is small, and it reads the model's raw hidden state, in which a few channels
# are hundreds of times the others, and multiply their weights' rounding errors by as much.
PROJECTION_WEIGHTS: Weights = "int8"
_LONGEST_BLOCK = 128
_ROWS_AT_ONCE = 1024


class Quantized(NamedTuple):
    """A matrix [out, in], as integers and a scale for each block of a row."""

    values: Array  # int8 or int4
    scales: Array  # [out, blocks], in the matrix's own float type

    def dequantize(self) -> Array:
        blocks = self.values.astype(np.float32).reshape(*self.scales.shape, -1)
        blocks *= self.scales.astype(np.float32)[..., None]
        return blocks.reshape(self.values.shape).astype(self.scales.dtype, copy=False)

    def halves(self) -> list[Quantized]:
        """The left and right half of the columns."""
        scales = [self.scales] * 2 if self.scales.shape[1] == 1 else np.hsplit(self.scales, 2)
        return list(map(Quantized, np.hsplit(self.values, 2), scales))


def quantize(weight: Array, kind: Weights, drafter: Drafter) -> Quantized:
    """int8 with a scale for each row, or int4 with one for each block: the forms that TensorRT fuses."""
    rows, columns = weight.shape
    block = math.gcd(drafter.hidden_size, drafter.exit_dim, _LONGEST_BLOCK)
    block = columns if kind == "int8" or block == 1 else block
    dtype, lowest = (np.dtype(np.int8), -128) if kind == "int8" else (int4, -8)
    values, scales = np.empty(weight.shape, dtype), np.empty((rows, columns // block), weight.dtype)
    for start in range(0, rows, _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        blocks = weight[part].astype(np.float32).reshape(-1, columns // block, block)
        # The floor is float16's smallest number, since a scale must not be 0.
        scales[part] = np.maximum(abs(blocks).max(2) / (-lowest - 0.5), 2.0**-24)
        steps = np.rint(blocks / scales[part].astype(np.float32)[..., None]).clip(lowest, -lowest - 1)
        values[part] = steps.reshape(-1, columns).astype(np.int8)
    return Quantized(values, scales)


def as_quantized(drafter: Drafter, kind: Weights) -> Drafter:
    """The float drafter that a quantised one equals. The embedding and `rnn_w` become one table, which stays float."""
    if kind == "float":
        return drafter

    def rounded(layer: Linear, kind: Weights = kind) -> Linear:
        return layer._replace(weight=quantize(layer.weight, kind, drafter).dequantize())

    return dataclasses.replace(
        drafter,
        head=rounded(drafter.head),
        blocks=tuple(map(rounded, drafter.blocks)),
        input_proj=drafter.input_proj and rounded(drafter.input_proj, PROJECTION_WEIGHTS),
        rnn_u=drafter.rnn_u and rounded(drafter.rnn_u),
    )
