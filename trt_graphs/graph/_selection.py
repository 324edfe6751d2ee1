"""Choosing elements: argmax, top-k and compaction.

Among equals the lowest index wins, and NaN counts as minus infinity. TensorRT's TopK promises neither,
and no result here depends on the order in which it returns ties.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._dtypes import is_float
from ._dims import MAX_RANK, Dim, Size
from ._gather import put_along_axis, take_along_axis
from ._math import isnan, maximum, minimum, where
from ._operands import expect, normalize_axis, require
from ._origin import graph_error
from ._shaping import arange_along, broadcast_to, swapaxes

if TYPE_CHECKING:
    from ._tensor import Tensor

MAX_TOP_K = 3840  # TensorRT's limit
_LONGEST_COUNTED_AXIS = 64


class TopK(NamedTuple):
    """The largest `values`, in descending order, and their int32 `indices`."""

    values: Tensor
    indices: Tensor


class Compacted(NamedTuple):
    """The kept `values`, moved to the front and padded, and their `count`."""

    values: Tensor
    count: Tensor  # type: ignore[assignment]


def first_true(flags: Tensor, axis: int = -1) -> Tensor:
    """Index of the first true flag along `axis`, or the axis length if there is none."""
    require(flags, "bool", "the flags")
    size = flags.shape[normalize_axis(axis, flags)]
    first = where(flags, arange_along(flags, axis), size).min(axis)
    # The minimum of nothing is the largest integer.
    return minimum(first, size) if isinstance(size, Dim) or size == 0 else first


def _comparable(x: Tensor) -> Tensor:
    require(x, "numeric", "the values to rank")
    return where(isnan(x), -np.inf, x) if is_float(x.dtype) else x


def argmax(x: Tensor, axis: int) -> Tensor:
    # Two reductions fuse with the layers before them, where TopK would store its input.
    x = _comparable(x)
    if x.shape[normalize_axis(axis, x)] == 0:
        raise graph_error("an empty axis has no largest element.", x)
    return first_true(x == x.max(axis, keepdims=True), axis)


def top_k(x: Tensor, k: int, axis: int = -1) -> TopK:
    """The `k` largest along `axis`, as a stable sort would give them. `k` is at most 3,840.

    For [1, 7, 7, 9] and k = 3, the values are [9, 7, 7] and the indices [3, 1, 2].
    """
    x = _comparable(x)
    size = _require_k(x, k, axis)
    if x.ndim == 1:  # TensorRT's TopK needs two axes
        return TopK(*(result[0] for result in top_k(x[None], k)))
    short = isinstance(size, int) and size <= _LONGEST_COUNTED_AXIS and x.ndim < MAX_RANK
    best = (_top_k_by_counting if short else _top_k_by_layers)(swapaxes(x, axis, -1), k)
    return TopK(*(swapaxes(result, axis, -1) for result in best))


def top_values(x: Tensor, k: int, *, largest: bool = True) -> Tensor:
    """The `k` largest values of the last axis, or the smallest, the most extreme first.

    It is one TopK layer, since ties cannot change values. Where NaN ranks is up to TensorRT.
    """
    require(x, "numeric", "the values to rank")
    _require_k(x, k, -1)
    if x.ndim == 1:
        return top_values(x[None], k, largest=largest)[0]
    return _top_k_layer("MAX" if largest else "MIN", x, k).values


def _require_k(x: Tensor, k: int, axis: int) -> Size:
    size = x.shape[normalize_axis(axis, x)]
    limit = min(size, MAX_TOP_K) if isinstance(size, int) else MAX_TOP_K
    if not isinstance(k, int | np.integer) or not 1 <= k <= limit:
        raise graph_error(f"k is {k}, but must be an integer between 1 and {limit}.", x)
    return size


def _top_k_by_counting(x: Tensor, k: int) -> TopK:
    """An element's rank is the number of others that beat it. Quadratic, but it fuses."""
    index = x.graph.arange(x.shape[-1])
    own, other = x[..., :, None], x[..., None, :]
    rank = ((other > own) | ((other == own) & (index < index[:, None]))).sum(-1)
    indices = where(rank[..., None, :] == x.graph.arange(k)[:, None], index, 0).sum(-1)
    return TopK(take_along_axis(x, indices, -1), indices)


def _top_k_by_layers(x: Tensor, k: int) -> TopK:
    """TopK's values are right whatever it does with ties. Its indices need two repairs."""
    size = x.shape[-1]
    values, found = _top_k_layer("MAX", x, k)
    slot = arange_along(values, -1)

    # Of the elements that tie with the last value, those with the lowest indices get in.
    cut = values[..., -1:]
    tied = top_values(where(x == cut, arange_along(x, -1), size), k, largest=False)
    above = (values > cut).sum(-1, keepdims=True)
    indices = where(slot < above, found, take_along_axis(tied, maximum(slot - above, 0), -1))

    # Each run of equal values is then sorted by index.
    run = (values != take_along_axis(values, maximum(slot - 1, 0), -1)).cumsum(-1)
    key_type = np.int32 if isinstance(size, int) and int(k) * size < 2**31 else np.int64
    offset = run.astype(key_type) * size
    ordered = top_values(offset + indices.astype(key_type), k, largest=False)
    return TopK(values, (ordered - offset).astype(np.int32))


def _top_k_layer(operation: str, x: Tensor, k: int) -> TopK:
    graph = x.graph
    layer = graph.network.add_topk(x.trt, getattr(graph._trt.TopKOperation, operation), k, 1 << (x.ndim - 1))
    return TopK(*(graph._emit(layer, (*x.shape[:-1], k), x, output=i) for i in range(2)))


def true_indices(keep: Tensor) -> Compacted:
    """Where the last axis is true: NonZero with a fixed shape, ascending and padded with -1.

    For [0, 1, 0, 1], the values are [1, 3, -1, -1] and the count is 2.
    """
    require(keep, "bool", "the flags")
    index = arange_along(keep, -1)
    kept_before = keep.cumsum(-1, exclusive=True)
    count = keep.sum(-1, keepdims=True)
    # Dropped elements queue up behind the kept ones, so the scatter never repeats an index.
    destination = where(keep, kept_before, count + index - kept_before)
    source = where(keep, index, -1)
    return Compacted(put_along_axis(broadcast_to(index, keep.shape), destination, source, -1), count[..., 0])


def compact(x: Tensor, keep: Tensor, *, fill: float = 0) -> Compacted:
    """`x[keep]` with a fixed shape: along the last axis of `keep`, kept elements move to the front.

    `keep` has the leading axes of `x`. For x [B, S, H] and keep [B, S], the values are [B, S, H],
    padded with `fill`, and the count is [B].
    """
    require(x, "any", "the operand")
    require(keep, "bool", "the flags")
    expect("keep", keep, "bool", x.shape[: keep.ndim])
    index, count = true_indices(keep)
    index = index.reshape(*keep.shape, *(1,) * (x.ndim - keep.ndim))
    return Compacted(take_along_axis(x, index, keep.ndim - 1, fill=fill), count)
