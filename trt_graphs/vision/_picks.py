"""Picking k of n ranks evenly, both ends included, in integer arithmetic.

Pick i is i·(n - 1)/(k - 1), rounded half to even: 3 of 6 are ranks 0, 2 and 5. The `torch` rule has the float32
rounding of `torch.linspace` as well. Float layers could not promise that, since it needs a fused multiply-add.
"""

import numpy as np

from ..graph import Tensor, arange_along, batch_take, maximum, minimum, where

_PRECISION = 24  # float32's, in bits
_POWERS = 2 ** np.arange(1, 22, dtype=np.int64)  # enough for 2²⁰ ranks


def is_picked(rank: Tensor, n: Tensor, k: Tensor, rule: str, budget: Tensor | None = None) -> Tensor:
    """bool [B, S]: whether `rank` is among `k` picks of `n`, both [B] with 0 <= k <= n.

    With a `budget` [B] of at most `k`, the picks are then picked from in the same way.
    """
    span, steps = (maximum(x - 1, 1).astype(np.int64)[:, None, None] for x in (n, k))
    wanted, count = rank.astype(np.int64)[..., None], k.astype(np.int64)[:, None, None]

    # Only the two picks on either side of a rank can land on it, so no scatter is needed.
    i = minimum(wanted * steps // span + np.arange(2), steps)
    pick = _divide(i * span, steps) if rule == "exact" else _linspace(i, span, steps, count)
    lands = (pick == wanted) & (i < count)
    if budget is not None:
        survives = is_picked(arange_along(rank, 1), k, budget, rule)
        lands &= batch_take(survives, i.astype(np.int32), fill=False)
    return lands.any(-1)


def _linspace(i: Tensor, span: Tensor, steps: Tensor, count: Tensor) -> Tensor:
    """round(torch.linspace(0, span, count))[i], in fixed point with `one` for 1."""
    one = 2 ** (_PRECISION - 1) // _power_below(span // steps)
    step = _divide(span * one, steps)
    x = where(i < count // 2, step * i, span * one - step * (steps - i))  # torch counts from the nearer end
    spacing = _power_below(x // 2 ** (_PRECISION - 1))
    return _divide(_divide(x, spacing) * spacing, one)


def _power_below(x: Tensor) -> Tensor:
    """The largest power of two that `x` reaches, and at least 1."""
    return where(x[..., None] >= _POWERS, x.graph.constant(_POWERS), 1).max(-1)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    """a / b, rounded half to even."""
    odd = a // b % 2
    return (2 * a + b - 1 + odd) // (2 * b)
