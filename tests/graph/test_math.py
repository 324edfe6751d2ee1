"""Operators, elementwise functions, matrix products, reductions and scans."""

import operator

import numpy as np
import pytest
from graph_helpers import FLOATS, INTEGERS, compare, flags, floats, in_float64, integers, same

from trt_graphs import graph as ops

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
SPECIAL = [np.nan, -np.inf, -1.5, -0.0, 0.0, 2, np.inf]


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize("op", ARITHMETIC + COMPARISONS)
def test_operators_broadcast(op, dtype):
    same(op, integers(2, 1, 4, dtype=dtype), np.array([[-3], [2], [5]]).astype(dtype))


@pytest.mark.parametrize("op", ARITHMETIC + COMPARISONS)
@pytest.mark.parametrize("other", [3, np.int32(-2), np.array([[-4]], np.int32)])
def test_numbers_and_arrays_stand_on_either_side(op, other):
    same(lambda x: (op(x, other), op(other, x)), np.array([[1, -2, 7], [3, 9, -4]], np.int32))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", [operator.truediv, operator.pow])
def test_float_operators(op, dtype):
    x, y = integers(2, 3, low=1, high=4, dtype=dtype), floats(3, dtype=dtype)
    for expression in op, lambda a, b: op(a, 2), lambda a, b: op(1.5, b):
        compare(expression, in_float64(expression), x, y, exact=False)


@pytest.mark.parametrize("dtype", FLOATS)
def test_comparisons_of_special_values(dtype):
    x = np.array(SPECIAL, dtype)
    with np.errstate(invalid="ignore"):
        same(lambda a: [op(a[:, None], a) for op in COMPARISONS], x)
    compare(ops.isnan, np.isnan, x)


@pytest.mark.parametrize("op", [operator.and_, operator.or_, operator.xor, operator.eq, operator.ne])
def test_logic(op):
    same(lambda x: (op(x[:, None], x), op(x, True), op(False, x), ~x), np.array([False, True]))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_signs_and_bounds(dtype):
    x, y = integers(2, 3, dtype=dtype), integers(3, dtype=dtype, seed=1)
    same(lambda a: (-a, abs(a)), x)
    compare(ops.maximum, np.maximum, x, y)
    compare(ops.minimum, np.minimum, x, y)
    compare(lambda a: a.clip(-2, 3), in_float64(lambda a: a.clip(-2, 3)), x)


def test_int64_is_exact_beyond_float64():
    same(lambda x: (x + 1, x // 3, x % 7, x == 2**62, x.sum(), x.max()), np.array([2**62 + 1, -(2**61) - 3]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("op", "reference"),
    [
        (ops.exp, np.exp),
        (ops.log, np.log),
        (ops.sqrt, np.sqrt),
        (ops.floor, np.floor),
        (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
        (ops.silu, lambda x: x / (1 + np.exp(-x))),
        (ops.softmax, lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
        (lambda x: ops.softmax(x, 0), lambda x: np.exp(x) / np.exp(x).sum(0)),
        (ops.log_softmax, lambda x: x - np.log(np.exp(x).sum(-1, keepdims=True))),
        (lambda x: ops.log_softmax(x, 0), lambda x: x - np.log(np.exp(x).sum(0))),
    ],
)
def test_functions(op, reference, dtype):
    compare(op, in_float64(reference), abs(floats(3, 4, dtype=dtype)), exact=False)


def test_log_softmax_keeps_the_tail():
    logits = np.float32([0, -200, -np.inf])
    compare(ops.log_softmax, lambda x: x, logits)


def test_log_softmax_sums_more_than_float16_holds():
    compare(ops.log_softmax, in_float64(lambda x: x - np.log(x.size)), np.zeros(70_000, np.float16), exact=False)


@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS, "bool"])
def test_astype(source):
    same(lambda x: [x.astype(t) for t in (*FLOATS, *INTEGERS, "bool")], np.array([-2.75, 0, 0.5, 3]).astype(source))


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, "bool"])
def test_where(dtype):
    compare(ops.where, np.where, flags(2, 1, 4), integers(3, 1, dtype=dtype), integers(4, dtype=dtype, seed=1))


@pytest.mark.parametrize(("a", "b", "dtype"), [(1, 0, "int32"), (1, 0.5, "float32"), (False, True, "bool")])
def test_where_of_two_numbers(a, b, dtype):
    compare(lambda c: ops.where(c, a, b), lambda c: np.where(c, a, b).astype(dtype), flags(2, 3))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("left", "right"), [((2, 3), (3, 4)), ((5, 2, 3), (3, 4)), ((5, 1, 2, 3), (6, 3, 4))])
def test_matmul(left, right, dtype):
    a, b, product = integers(*left, dtype=dtype), integers(*right, dtype=dtype, seed=1), in_float64(np.matmul)
    compare(operator.matmul, product, a, b)
    compare(lambda x, y: ops.matmul(x, y.transpose(*range(y.ndim - 2), -1, -2), transpose_right=True), product, a, b)


def test_matmul_with_an_array():
    weights = integers(1, 3, dtype="float32")
    same(lambda x: (x @ weights, weights.T @ x), integers(2, 1, 1, dtype="float32", seed=1))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize("name", ["sum", "max", "min"])
def test_reductions(name, dtype):
    def reduced(x):
        return [getattr(x, name)(axis, keepdims=keep) for axis in (None, 0, -1, (0, 2), ()) for keep in (False, True)]

    compare(reduced, lambda x: [np.asarray(y).astype(dtype) for y in reduced(x)], integers(2, 3, 4, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_mean(axis, dtype):
    compare(lambda x: x.mean(axis), in_float64(lambda x: x.mean(axis)), floats(3, 4, dtype=dtype), exact=False)


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_reductions_of_flags(axis):
    x = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 0, 0]], bool)
    same(lambda a: (a.any(axis), a.all(axis, keepdims=True), a.max(axis), a.min(axis)), x)
    compare(lambda a: a.sum(axis), lambda a: a.sum(axis, np.int32), x)


def test_scalars():
    same(lambda x: (x * x - 1, x.sum(), x[None], x[...], x.reshape(1, 1).reshape(())), floats())


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, "bool"])
@pytest.mark.parametrize("axis", [0, -1])
def test_cumsum(axis, dtype):
    def scans(x):
        return [x.cumsum(axis, exclusive=e, reverse=r) for r in (False, True) for e in (False, True)]

    def reference(x):
        x = x.astype(np.int32)
        forward, backward = x.cumsum(axis), np.flip(np.flip(x, axis).cumsum(axis), axis)
        return [y.astype("int32" if dtype == "bool" else dtype) for y in (forward, forward - x, backward, backward - x)]

    compare(scans, reference, integers(3, 4, low=0, high=3, dtype=dtype))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_tensors(shape):
    same(lambda x: (x + 1, x < x, x.sum(0), x.sum(1), x.cumsum(1), x @ x.transpose()), floats(*shape))
    same(lambda x: (x // x, x % 2), integers(*shape))
    same(lambda x: (x.any(1), x.all(1)), flags(*shape))
    compare(lambda x: (x.max(1), x.min(1)), lambda x: (x.any(1), x.all(1)), flags(*shape))
    compare(lambda x: (ops.softmax(x), ops.log_softmax(x)), lambda x: (x, x), floats(*shape))
