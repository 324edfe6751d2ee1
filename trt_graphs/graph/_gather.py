"""Reading and writing elements at indices that are themselves tensors.

An index must lie between 0 and the axis length. Where an op takes `fill`, giving it makes any index
safe: those out of range, -1 among them, read `fill`. A dynamic axis must then have at least one element.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ._dims import Size, broadcast_shapes, derive, is_settled, may_agree, volume
from ._math import where
from ._operands import Operand, graph_of, normalize_axis, require, same_type
from ._origin import graph_error
from ._shaping import broadcast_to, stack

if TYPE_CHECKING:
    from ._tensor import Tensor


def _guarded(
    read: Callable[[Tensor, Tensor], Tensor], x: Tensor, index: Tensor, axis: int, trailing: int, fill: float
) -> Tensor:
    """`read(x, index)`, with `fill` where the index is out of range. `trailing` axes follow those of the index."""
    fill = bool(fill) if x.dtype == np.bool_ and fill in (0, 1) else fill
    if x.shape[axis] == 0:  # no index is safe until there is an element
        x = x.graph.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), fill, x.dtype)
    safe = index.clip(0, x.shape[axis] - 1)
    return where((safe == index).reshape(*index.shape, *(1,) * trailing), read(x, safe), fill)


def _common_length(left: Size, right: Size) -> Size:
    if left in (1, right):
        return right
    if right == 1 or is_settled(left):
        return left
    return right if is_settled(right) else derive("broadcast({},{})", lambda a, b: where(a == 1, b, a), left, right)


def _common_shape(tensors: Sequence[Tensor], shapes: Sequence[tuple[Size, ...]]) -> list[Size]:
    """The broadcast shape, with a length even where only the run can tell which operand has 1."""
    rank = len(broadcast_shapes(shapes, *tensors))
    aligned = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return [functools.reduce(_common_length, sizes) for sizes in zip(*aligned, strict=True)]


def take(x: Tensor, index: Tensor, axis: int = 0, *, fill: float | None = None) -> Tensor:
    """`np.take`: the axes of `index` replace `axis`."""
    axis = normalize_axis(axis, x)
    require(index, "integer", "an index")
    if fill is not None:
        return _guarded(functools.partial(take, axis=axis), x, index, axis, x.ndim - axis - 1, fill)
    graph = graph_of(x, index)
    layer = graph.network.add_gather(x.trt, index.trt, axis)
    return graph._emit(layer, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]), x, index)


def take_along_axis(x: Tensor, index: Tensor, axis: int, *, fill: float | None = None) -> Tensor:
    """`np.take_along_axis`: `index` has the rank of `x`, and the other axes broadcast."""
    axis = normalize_axis(axis, x)
    require(index, "integer", "an index")
    if index.ndim != x.ndim:
        raise graph_error(f"the index has {index.ndim} axes, but the operand has {x.ndim}.", x, index)
    if fill is not None:
        return _guarded(functools.partial(take_along_axis, axis=axis), x, index, axis, 0, fill)
    graph = graph_of(x, index)
    common = _common_shape([x, index], [(*t.shape[:axis], 1, *t.shape[axis + 1 :]) for t in (x, index)])
    x, index = (broadcast_to(t, (*common[:axis], t.shape[axis], *common[axis + 1 :])) for t in (x, index))
    layer = graph.network.add_gather_v2(x.trt, index.trt, graph._trt.GatherMode.ELEMENT)
    layer.axis = axis
    return graph._emit(layer, index.shape, x, index)


def take_at(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """`x[i, j, ...]` for index tensors that broadcast together: one N-dimensional gather."""
    graph = graph_of(x, *indices)
    for index in indices:
        require(index, "integer", "an index")
    shape = _common_shape(indices, [index.shape for index in indices])
    widest = np.result_type(*(index.dtype for index in indices))
    points = stack([broadcast_to(index.astype(widest), shape) for index in indices], -1)
    layer = graph.network.add_gather_v2(x.trt, points.trt, graph._trt.GatherMode.ND)
    return graph._emit(layer, (*shape, *x.shape[len(indices) :]), x, *indices)


def batch_take(x: Tensor, index: Tensor, *, fill: float | None = None) -> Tensor:
    """Each request reads its own rows: `out[b, ...] = x[b, index[b, ...]]`."""
    normalize_axis(1, x)
    require(index, "integer", "an index")
    if index.ndim == 0 or not may_agree(x.shape[0], index.shape[0]):
        raise graph_error("the index and the operand must have the same first axis.", x, index)
    if fill is not None:
        return _guarded(batch_take, x, index, 1, x.ndim - 2, fill)
    if x.ndim == 2:  # TensorRT's batched gather needs a third axis
        return take_along_axis(x, index.reshape(index.shape[0], volume(index.shape[1:])), 1).reshape(*index.shape)
    graph = graph_of(x, index)
    layer = graph.network.add_gather_v2(x.trt, index[..., None].trt, graph._trt.GatherMode.ND)
    layer.num_elementwise_dims = 1
    return graph._emit(layer, (*index.shape, *x.shape[2:]), x, index)


def put_along_axis(x: Tensor, index: Tensor, values: Operand, axis: int) -> Tensor:
    """A copy of `x` after `np.put_along_axis`: a scatter layer. No index may repeat along `axis`."""
    axis = normalize_axis(axis, x)
    require(index, "integer", "an index")
    graph = graph_of(x, index, values)
    if index.ndim != x.ndim:
        raise graph_error(f"the index has {index.ndim} axes, but the operand has {x.ndim}.", x, index)
    index = broadcast_to(index, (*x.shape[:axis], index.shape[axis], *x.shape[axis + 1 :]))
    updates = broadcast_to(same_type(graph, [x, values])[1], index.shape)
    layer = graph.network.add_scatter(x.trt, index.trt, updates.trt, graph._trt.ScatterMode.ELEMENT)
    layer.axis = axis
    return graph._emit(layer, x.shape, x, index, updates)
