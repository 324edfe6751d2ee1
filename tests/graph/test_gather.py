"""Reading and writing at indices that are tensors."""

import numpy as np
import pytest
from graph_helpers import FLOATS, compare, floats, integers, same

from trt_graphs import graph as ops

TYPES = [*FLOATS, "int32", "int64", "bool"]


def batch_take(x, index):
    return x[np.arange(len(x)).reshape(-1, *[1] * (index.ndim - 1)), index]


def put_along_axis(x, index, values, axis):
    x = x.copy()
    np.put_along_axis(x, index, values, axis)
    return x


def padded(x, index, axis, fill):
    """`x` with `fill` after the end of `axis`, and `index` pointing there wherever it is out of range."""
    border = np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), fill, x.dtype)
    return np.concatenate([x, border], axis), np.where((index >= 0) & (index < x.shape[axis]), index, -1)


@pytest.mark.parametrize("index_type", ["int32", "int64"])
@pytest.mark.parametrize("index_shape", [(), (6,), (2, 6), (0,)])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_take(axis, index_shape, index_type):
    index = integers(*index_shape, low=0, high=3, dtype=index_type)
    compare(lambda x, i: ops.take(x, i, axis), lambda x, i: np.take(x, i, axis), floats(3, 4, 5), index)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("shape", "index_shape", "axis"),
    [((3, 4), (3, 6), 1), ((3, 4), (2, 4), 0), ((3, 4, 5), (3, 2, 1), -2), ((1, 4), (3, 2), 1), ((0, 4), (0, 2), 1)],
)
def test_take_along_axis(shape, index_shape, axis, dtype):
    x, index = integers(*shape, low=-1, high=3, dtype=dtype), integers(*index_shape, low=0, high=3, seed=1)
    compare(lambda x, i: ops.take_along_axis(x, i, axis), lambda x, i: np.take_along_axis(x, i, axis), x, index)


def test_indices_broadcast_along_a_dynamic_axis_of_length_one():
    def gathers(xp, x, i):
        return xp.take_along_axis(x, i[:1], 1), xp.take_along_axis(x[:1], i, 1), x[i[:1], i], x[i[:1], i[1:]]

    index = integers(3, 2, low=0, high=3)
    compare(lambda x, i: gathers(ops, x, i), lambda x, i: gathers(np, x, i), floats(3, 4), index)


@pytest.mark.parametrize("batch", [0, 1, 2])
@pytest.mark.parametrize("index_shape", [(), (6,), (3, 6), (0,)])
@pytest.mark.parametrize("row_shape", [(), (5,), (5, 7)])
def test_batch_take(row_shape, index_shape, batch):
    compare(ops.batch_take, batch_take, floats(batch, 4, *row_shape), integers(batch, *index_shape, low=0, high=4))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("fill", [0, 1])
def test_fill_makes_any_index_safe(fill, dtype):
    x = integers(2, 4, 3, low=-1, high=3, dtype=dtype)
    index = np.array([[-1, 0, 3, 4, 2**31 - 1], [-(2**31), 2, -4, 1, 9]], np.int32)
    compare(lambda x, i: ops.take(x, i, 1, fill=fill), lambda x, i: np.take(*padded(x, i, 1, fill), 1), x, index)
    compare(lambda x, i: ops.batch_take(x, i, fill=fill), lambda x, i: batch_take(*padded(x, i, 1, fill)), x, index)
    compare(
        lambda x, i: ops.take_along_axis(x, i, 1, fill=fill),
        lambda x, i: np.take_along_axis(*padded(x, i, 1, fill), 1),
        x,
        index[..., None],
    )


def test_fill_from_an_axis_that_is_fixed_and_empty():
    def gathers(index):
        x = index.graph.full((index.shape[0], 0), 1.0)
        return (
            ops.take(x, index[0], 1, fill=7),
            ops.take_along_axis(x, index, 1, fill=7),
            ops.batch_take(x, index, fill=7),
        )

    compare(gathers, lambda i: [np.full(i.shape, 7, np.float32)] * 3, integers(2, 3, low=-1, high=2))


@pytest.mark.parametrize(
    "op",
    [
        lambda x, i, j: x[i],
        lambda x, i, j: x[:, i],
        lambda x, i, j: x[..., j],
        lambda x, i, j: x[i, j],
        lambda x, i, j: x[i, j, i],
        lambda x, i, j: x[i[0, 0], j[0]],
        lambda x, i, j: x[i, j.astype("int64")],
    ],
)
def test_tensors_as_subscripts(op):
    same(op, floats(3, 4, 5), integers(2, 1, low=0, high=3), integers(6, low=0, high=4))


@pytest.mark.parametrize("dtype", TYPES)
def test_put_along_axis(dtype):
    x, values = integers(2, 4, low=0, high=2, dtype=dtype), integers(2, 3, low=-1, high=3, dtype=dtype, seed=1)
    index = np.array([[3, 0, 1], [1, 2, 0]], np.int32)
    compare(lambda *xs: ops.put_along_axis(*xs, -1), lambda *xs: put_along_axis(*xs, -1), x, index, values)


@pytest.mark.parametrize(("shape", "index"), [((3, 4), [[2], [0]]), ((3, 0), [[1]]), ((3, 4), np.empty((0, 1)))])
def test_put_along_axis_broadcasts_a_number(shape, index):
    index = np.array(index, np.int64)
    compare(lambda x, i: ops.put_along_axis(x, i, 9, 0), lambda x, i: put_along_axis(x, i, 9, 0), floats(*shape), index)
