"""What `tensor[...]` means."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ._dims import Dim, Size, derive
from ._gather import take, take_at
from ._math import maximum, minimum
from ._operands import is_tensor
from ._origin import graph_error
from ._shaping import reshape, strided_slice

if TYPE_CHECKING:
    from ._tensor import Tensor


def subscript(x: Tensor, key: Any) -> Tensor:
    items = _spell_out(x, key if isinstance(key, tuple) else (key,))
    if any(map(is_tensor, items)):
        return _gather(x, items)
    ranges: list[tuple[Size, Size, int]] = []
    shape: list[Size] = []
    for item in items:
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            ranges.append(_range(x, item, x.shape[len(ranges)]))
            shape.append(ranges[-1][1])
        else:
            ranges.append((_position(x, item, x.shape[len(ranges)]), 1, 1))
    if ranges != [(0, size, 1) for size in x.shape]:
        starts, sizes, steps = zip(*ranges, strict=True)
        x = strided_slice(x, starts, sizes, steps)
    return reshape(x, shape)


def _spell_out(x: Tensor, key: tuple[Any, ...]) -> list[Any]:
    """The subscript with its ellipsis, written or implied, replaced by whole slices."""
    ellipses = [i for i, item in enumerate(key) if item is Ellipsis]
    used = sum(item is not None and item is not Ellipsis for item in key)
    if used > x.ndim or len(ellipses) > 1:
        raise graph_error(f"too many indices for {x.ndim} axes.", x)
    at = ellipses[0] if ellipses else len(key)
    return [*key[:at], *[slice(None)] * (x.ndim - used), *key[at + 1 :]]


def _gather(x: Tensor, items: list[Any]) -> Tensor:
    axes = [i for i, item in enumerate(items) if is_tensor(item)]
    if any(items[axis].dtype == np.bool_ for axis in axes):
        raise graph_error("indexing with flags would make a shape depend on data. Use compact, or where.", x)
    if all(is_tensor(item) or (isinstance(item, slice) and item == slice(None)) for item in items):
        if len(axes) == 1:
            return take(x, items[axes[0]], axes[0])
        if axes == list(range(len(axes))):
            return take_at(x, items[: len(axes)])
    raise graph_error("index with one tensor, or with several on the leading axes, and ':' elsewhere.", x)


def _position(x: Tensor, item: Any, size: Size) -> Size:
    if isinstance(item, Dim):
        return item
    if isinstance(item, bool) or not isinstance(item, int | np.integer):
        raise graph_error(f"cannot index with {type(item).__name__}. Make it a Graph.constant.", x)
    if isinstance(size, int) and not -size <= item < size:
        raise graph_error(f"index {item} is out of range for an axis of length {size}.", x)
    return size + int(item) if item < 0 else int(item)


def _range(x: Tensor, item: slice, size: Size) -> tuple[Size, Size, int]:
    """A slice as its start, length and step, with the ends clamped as Python clamps them."""
    ends, step = (item.start, item.stop), 1 if item.step is None else item.step
    if not all(end is None or isinstance(end, Size | np.integer) for end in ends):
        raise graph_error("a slice takes integers and lengths: a tensor would make its shape depend on data.", x)
    if not isinstance(step, int | np.integer) or step == 0:
        raise graph_error("a slice's step must be an integer other than 0.", x)
    step = int(step)
    if isinstance(size, int) and not any(isinstance(end, Dim) for end in ends):
        picked = range(size)[item]
        return (picked.start if picked else 0), len(picked), step
    if step < 0:
        if ends != (None, None):
            raise graph_error("a dynamic axis can only be reversed whole. Slice it first.", x)
        return size - 1, (size + (-step - 1)) // -step, step
    start = 0 if item.start is None else _clamp(item.start, size)
    length = (size if item.stop is None else _clamp(item.stop, size)) - start
    if start != 0 and item.stop is not None:
        length = _larger(length, 0)
    return start, (length + (step - 1)) // step, step


def _clamp(end: Size, size: Size) -> Size:
    end = end if isinstance(end, Dim) else int(end)
    if end in (0, size):
        return end
    if not isinstance(end, Dim) and end < 0:
        return _larger(size + end, 0)
    if isinstance(end, Dim) or isinstance(size, Dim):
        return derive("min({},{})", minimum, end, size)
    return min(end, size)


def _larger(size: Size, floor: int) -> Size:
    return derive("max({},{})", maximum, size, floor) if isinstance(size, Dim) else max(size, floor)
