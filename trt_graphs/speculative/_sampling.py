"""Choosing the target's own token at every node, with no copy of the logits."""

import math
import operator
from typing import NamedTuple

import numpy as np

from ..graph import Tensor, TopK, arange_along, exp, isnan, minimum, take, take_along_axis, top_k, top_values, where
from ..graph._operands import expect
from ..graph._origin import graph_error
from ..graph._selection import MAX_TOP_K
from ._noise import Noise

_HOTTEST = 1e30  # times any noise, it is still finite


class Sampling(NamedTuple):
    """How each request samples. `top_k` and `top_p` come together, with `max_top_k`."""

    temperature: Tensor  # float32 [B]; 0 is greedy
    seed: Tensor  # [B]
    position: Tensor  # [B]: the root's
    top_k: Tensor | None = None  # [B]; 0 is off
    top_p: Tensor | None = None  # float32 [B]; 1 is off
    max_top_k: int = 0

    def _check(self, like: Tensor) -> None:
        for name, kind in ("temperature", "float32"), ("seed", "int32"), ("position", "int32"):
            expect(name, getattr(self, name), kind, like.shape[:1])
        if len({self.top_k is None, self.top_p is None, self.max_top_k == 0}) > 1:
            raise graph_error("top_k, top_p and max_top_k must be given together.")
        if not 0 <= self.max_top_k <= MAX_TOP_K:
            raise graph_error(f"max_top_k is {self.max_top_k}, but must be between 0 and {MAX_TOP_K}.")
        if self.top_k is not None and self.top_p is not None:
            expect("top_k", self.top_k, "int32", like.shape[:1])
            expect("top_p", self.top_p, "float32", like.shape[:1])

    def _heat(self) -> Tensor:
        """[B, 1, 1]: the temperature, with whatever is not above 0 taken as greedy."""
        return where(self.temperature > 0, minimum(self.temperature, _HOTTEST), 0.0)[:, None, None]

    def _noise(self, depths: Tensor, vocab_size: int) -> Noise:
        """The noise for the tokens that are chosen at nodes of `depths` [B, n]."""
        stands_at = self.position.astype(np.int64)[:, None] + (depths + 1).astype(np.int64)
        return Noise(self.seed[:, None], stands_at, vocab_size)


class Choice(NamedTuple):
    token: Tensor  # [B, T]
    broken: Tensor  # bool [B, T]: the row has NaN, or no finite value
    overflowed: Tensor | None  # bool [B, T]: the top-p set did not fit


def choose_tokens(source: Tensor, rows: Tensor | None, depths: Tensor, sampling: Sampling | None) -> Choice:
    """The token that the target picks at each node. Its logits are `source` [B, T, V], or `source[rows]`."""
    logits = source if rows is None else source[rows]
    size = abs(logits)  # whose sum is NaN only if a logit is
    broken = isnan(size.sum(-1)) | (size.min(-1) == np.inf)
    if sampling is None:
        return Choice(logits.argmax(-1), broken, None)
    vocab_size = operator.index(logits.shape[2])
    noise, heat = sampling._noise(depths, vocab_size), sampling._heat()
    # Scaling the noise instead of the logits makes 0 greedy, and cannot overflow.
    token = (logits.astype(np.float32) + heat * noise.among()).argmax(-1)
    if sampling.top_k is None or sampling.top_p is None:
        return Choice(token, broken, None)

    best, ids = _best_by_blocks(source, rows, min(sampling.max_top_k, vocab_size))
    best, limit, mass = best.astype(np.float32), sampling.top_k[:, None, None], sampling.top_p[:, None, None]
    cuts_k, cuts_p, slot = limit > 0, mass < 1, arange_along(best, 2)

    def weights(values: Tensor) -> Tensor:
        return where(isnan(values), 0.0, exp((values - best[..., :1]) / where(heat > 0, heat, 1.0)))

    allowed = ~cuts_k | (slot < limit)
    weight = where(allowed, weights(best), 0.0)
    offered = weight.sum(2, keepdims=True)
    needed = mass * where(cuts_k, offered, weights(logits.astype(np.float32)).sum(2, keepdims=True))
    kept = (slot == 0) | (allowed & (~cuts_p | (weight.cumsum(2, exclusive=True) < needed)))
    scores = where(kept, best + heat * noise.at(ids), -np.inf)
    among_kept = where(kept & (scores == scores.max(2, keepdims=True)), ids, vocab_size - 1).min(2)
    overflowed = cuts_p & (heat > 0) & (offered < needed) & (best.shape[2] != vocab_size)
    return Choice(where((cuts_k | cuts_p)[..., 0], among_kept, token), broken, overflowed[..., 0])


def _best_by_blocks(logits: Tensor, rows: Tensor | None, k: int) -> TopK:
    """`top_k` of the last axis, in little memory: the best k lie in the k blocks with the highest maxima."""
    if rows is not None:  # gathering the rows first would store them
        return TopK(*(x[rows] for x in _best_by_blocks(logits, None, k)))
    vocab_size = operator.index(logits.shape[-1])
    width = math.isqrt(vocab_size // k)
    if width < 2:
        return top_k(logits, k)

    def values(picked: Tensor, ids: Tensor) -> Tensor:
        return where((ids < vocab_size) & ~isnan(picked), picked, -np.inf)

    ids = logits.graph.arange(-(-vocab_size // width) * width).reshape(-1, width)
    blocks = top_k(values(take(logits, minimum(ids, vocab_size - 1), -1), ids).max(-1), k).indices
    blocks = top_values(blocks, k, largest=False)  # in the vocabulary's order, so that the lowest id wins a tie
    ids = (blocks[..., None] * width + logits.graph.arange(width)).reshape(*logits.shape[:-1], -1)
    best, found = top_k(values(take_along_axis(logits, minimum(ids, vocab_size - 1), -1), ids), k)
    return TopK(best, take_along_axis(ids, found, -1))
