"""Reshaping, joining, slicing, and arithmetic on dynamic lengths."""

import numpy as np
import pytest
from graph_helpers import FLOATS, compare, floats, integers, same
from hypothesis import given
from hypothesis import strategies as st

from trt_graphs import Dim, Graph, evaluate
from trt_graphs import graph as ops

X = np.arange(24, dtype=np.int32).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.reshape(-1),
        lambda x: x.reshape(x.shape[0], -1),
        lambda x: x.reshape(-1, x.shape[2]),
        lambda x: x.reshape(-1, 8),
        lambda x: x.reshape((x.shape[1] * x.shape[0], 1, x.shape[2])),
        lambda x: x.reshape([x.shape[2] // 2, 2, -1]),
        lambda x: x.reshape(x.shape),
        lambda x: x.transpose(),
        lambda x: x.transpose(1, -1, 0),
        lambda x: x.transpose((2, 0, 1)),
        lambda x: x.transpose(0, 1, 2),
    ],
)
def test_methods(op):
    same(op, X)


@pytest.mark.parametrize("dtype", [*FLOATS, "int64", "bool"])
@pytest.mark.parametrize("shape", [(2, 3, 4), (0, 3, 4), (2, 0, 1)])
def test_functions(shape, dtype):
    def moved(xp, x):
        return [
            *(xp.expand_dims(x, axis) for axis in (0, 2, -1)),
            *(xp.concatenate([x, x[::-1], x], axis) for axis in (0, -1)),
            *(xp.stack([x, x[::-1]], axis) for axis in (0, 1, -1)),
            xp.concatenate([x]),
            xp.concatenate([x[:, :1], x[:, :0], x], 1),
            xp.swapaxes(x, 0, -1),
            xp.broadcast_to(x[:, None], (5, x.shape[0], x.shape[1], *x.shape[1:])),
        ]

    compare(lambda x: moved(ops, x), lambda x: moved(np, x), integers(*shape, low=0, high=3, dtype=dtype))


def test_a_dynamic_axis_of_length_one_broadcasts():
    compare(lambda x: ops.broadcast_to(x[:1], x.shape), lambda x: np.broadcast_to(x[:1], x.shape), X)
    same(lambda x: x[:1] + x, X)


@pytest.mark.parametrize("length", [0, 1, 5, 5000])
def test_ranges_and_filled_tensors(length):
    compare(
        lambda x: (x.graph.arange(x.shape[0]), ops.arange_along(x, 0), x.graph.full(x.shape, 2.5)),
        lambda x: (np.arange(length, dtype="int32"), np.arange(length, dtype="int32")[:, None], np.full_like(x, 2.5)),
        floats(length, 2),
    )


@pytest.mark.parametrize(
    "key",
    [
        *(np.s_[0], np.s_[-1], np.s_[1, -2, 3], np.s_[np.int64(1)], np.s_[..., 2], np.s_[0, ..., -1], ()),
        *(np.s_[None], np.s_[:, None, ..., None], np.s_[1:, :-1, ::2], np.s_[::-1, 0, ::-3], np.s_[:: np.int64(2)]),
        *(np.s_[5:], np.s_[:, 2:1], np.s_[-9:9], np.s_[:, np.int64(1) : np.int64(-1)]),
    ],
    ids=str,
)
def test_subscripts(key):
    same(lambda x: x[key], X)


ENDS = st.none() | st.integers(-7, 7)


@given(st.integers(0, 6), ENDS, ENDS, st.sampled_from([None, 1, 2, 3]))
def test_forward_slices_clamp_as_python_does(length, start, stop, step):
    same(lambda x: x[start:stop:step], floats(length, 2))


@given(st.integers(0, 6), ENDS, ENDS, st.integers(-3, -1))
def test_backward_slices(length, start, stop, step):
    x, graph = floats(length), Graph.create()
    graph.output("y", graph.input("x", x.dtype, x.shape)[start:stop:step])
    np.testing.assert_array_equal(evaluate(graph.network, {"x": x})["y"], x[start:stop:step])
    same(lambda x: x[::step], x)


@pytest.mark.parametrize("length", [0, 2, 7])
def test_a_length_as_a_slice_end(length):
    def slices(y, x):
        n = y.shape[0]
        return x[:n], x[n:], x[1:n], x[n // 2 : n : 2], x[n:3], x[-2:n], x[x.shape[0] - 1]

    same(slices, floats(length), floats(5, 3))


@pytest.mark.parametrize(
    "length",
    [
        lambda n, m: n + m,
        lambda n, m: 2 + n - 1,
        lambda n, m: 20 - n,
        lambda n, m: n - 0 + 0,
        lambda n, m: 3 * n * m,
        lambda n, m: n * np.int64(2) // np.int64(4),
        lambda n, m: n * 0,
        lambda n, m: n * m * 6 // (m * 4),
        lambda n, m: n * 4 // n,
        lambda n, m: n // m,
        lambda n, m: 50 // n,
        lambda n, m: n // (m * 2) + n // m * 2,
    ],
)
def test_arithmetic_on_lengths(length):
    compare(
        lambda x: (x.graph.arange(length(*x.shape)), x + length(*x.shape), length(*x.shape) * x),
        lambda x: (np.arange(n := int(length(*x.shape)), dtype=np.int32), x + n, n * x),
        integers(7, 3),
    )


def test_lengths_keep_their_names():
    x = Graph.create().input("x", "float32", ("batch", "length", 4))
    batch, length, _ = x.shape
    assert isinstance(batch, Dim)
    assert str(x.reshape(-1, 2).shape) == "(batch*length*2, 2)"
    assert x.reshape(-1).reshape(batch, -1, 4).shape == x.shape
    assert batch * length == length * batch != batch
    assert (x + x.sum(1, keepdims=True))[:, ::-1].shape == x.shape
