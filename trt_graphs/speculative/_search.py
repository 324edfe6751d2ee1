"""ReDrafter's beam search, unrolled into layers.

It finds the same beams as a search over dense log-probabilities, with less work: the top-k comes before
the softmax, the first round runs on one row since all beams start alike, and only each row's best
`num_beams` candidates compete, as no other can be among the best `num_beams` overall.
"""

from typing import NamedTuple

import numpy as np

from .._dtypes import Array, epsilon
from ..graph import (
    Graph,
    Tensor,
    arange_along,
    batch_take,
    broadcast_to,
    concatenate,
    log_softmax,
    matmul,
    put_along_axis,
    silu,
    stack,
    take_along_axis,
    top_k,
    top_values,
    where,
)
from ..graph._operands import expect
from ..graph._origin import graph_error
from ..weights import Drafter, Linear

MASKED_LOG_PROB = -50000.0  # upstream's stand-in for minus infinity


class Beams(NamedTuple):
    """The drafts of a beam search, best first."""

    beams: Tensor  # [B, nb, bl], the root included
    scores: Tensor  # float32 [B, nb]: each beam's log-probability
    draft_log_probs: Tensor | None  # [B, nb, bl - 1, V], if asked for


class _Round(NamedTuple):
    logits: Tensor  # [B, rows, V]
    scores: Tensor  # [B, nb]
    parent: Tensor  # [B, nb]: the row that each surviving beam extends
    token: Tensor  # [B, nb]


def beam_search(
    hidden: Tensor,
    token: Tensor,
    drafter: Drafter,
    *,
    num_beams: int,
    beam_length: int,
    draft_top_k: int = 50,
    log_probs: bool = False,
) -> Beams:
    """Draft `num_beams` continuations of `token` [B], given the model's `hidden` state [B, H] before it.

    The drafter runs in the type of `hidden`, and scores are summed in float32. Each row keeps exactly
    `draft_top_k` candidates, clamped to between `num_beams` and the vocabulary's size. A token outside
    the vocabulary reads the nearest embedding. The drafter's arrays are used in place, so leave them
    unchanged while the network lives.
    """
    expect("hidden", hidden, "float", ["batch", drafter.hidden_size])
    batch, vocab_size = hidden.shape[0], drafter.vocab_size
    expect("token", token, "int32", [batch])
    if not 1 <= num_beams <= vocab_size:
        raise graph_error(f"num_beams is {num_beams}, but must be between 1 and vocab_size, {vocab_size}.")
    if beam_length < 2:
        raise graph_error(f"beam_length is {beam_length}, but it counts the root and must be at least 2.")
    k = min(max(draft_top_k, num_beams), vocab_size)
    head = _Head(hidden.graph, drafter.astype(hidden.dtype))

    state = head.advance(None, token.clip(0, vocab_size - 1)[:, None])  # [B, rows, H]
    rounds = [_choose(head.logits(hidden, state), hidden.graph.constant([[0.0]]), num_beams, k)]
    for _ in range(beam_length - 2):
        last = rounds[-1]
        state = head.advance(batch_take(state, last.parent), last.token)
        rounds.append(_choose(head.logits(hidden, state), last.scores, num_beams, k))

    # Follow the final beams back through their parents, so that no round reorders the history.
    drafts, rows = [rounds[-1].token], [rounds[-1].parent]
    for each in reversed(rounds[:-1]):
        drafts.insert(0, batch_take(each.token, rows[0]))
        rows.insert(0, batch_take(each.parent, rows[0]))
    beams = stack([broadcast_to(token[:, None], (batch, num_beams)), *drafts], 2)
    return Beams(beams, rounds[-1].scores, _dense_log_probs(rounds, rows, k) if log_probs else None)


def _choose(logits: Tensor, scores: Tensor, num_beams: int, k: int) -> _Round:
    """The best `num_beams` extensions of the rows, whose `scores` so far are [B, rows].

    Winners are chosen by value alone, and only then looked up in the vocabulary. The n-th of a row's
    equal values stands for the n-th lowest token with that logit, whatever TopK does with ties.
    """
    batch, _, vocab_size = logits.shape
    best = top_values(logits, k)
    totals = scores[..., None] + log_softmax(best.astype(np.float32))[..., :num_beams]
    scores, winner = top_k(totals.reshape(batch, -1), num_beams)
    parent, rank = winner // num_beams, winner[..., None] % num_beams

    rivals = batch_take(best[..., :num_beams], parent)  # [B, nb, nb]
    logit = take_along_axis(rivals, rank, 2)
    has_logit = batch_take(logits, parent) == logit
    tied = top_values(where(has_logit, arange_along(logits, 2), vocab_size - 1), num_beams, largest=False)
    nth = ((rivals == logit) & (arange_along(rivals, 2) < rank)).sum(2, keepdims=True)
    return _Round(logits, scores, parent, take_along_axis(tied, nth, 2)[..., 0])


def _dense_log_probs(rounds: list[_Round], rows: list[Tensor], k: int) -> Tensor:
    """[B, nb, bl - 1, V]: the distribution that each draft came from, given the row it used in each round."""
    vocab_size, dtype = rounds[0].logits.shape[2], rounds[0].logits.dtype
    offers = [(top_k(each.logits, k), row) for each, row in zip(rounds, rows, strict=True)]
    tokens = stack([batch_take(offer.indices, row) for offer, row in offers], 2)
    values = log_softmax(stack([batch_take(offer.values, row) for offer, row in offers], 2).astype(np.float32))
    # Round the mask away from zero, so that it is at most -50000 in every type.
    spacing = 2.0 ** np.floor(np.log2(-MASKED_LOG_PROB)) * epsilon(dtype)
    masked = values.graph.full((*values.shape[:3], vocab_size), MASKED_LOG_PROB // spacing * spacing, dtype)
    return put_along_axis(masked, tokens, values.astype(dtype), 3)


class _Head:
    """A drafter as layers. Each weight becomes one constant, which every round shares."""

    def __init__(self, graph: Graph, drafter: Drafter) -> None:
        self._graph = graph
        self._drafter = drafter
        self._constants: dict[int, Tensor] = {}

    def advance(self, state: Tensor | None, token: Tensor) -> Tensor:
        """The state after `token`. None stands for the zero state."""
        drafter = self._drafter
        embedded = self._constant(drafter.embedding)[token]
        if drafter.rnn_w is None or drafter.rnn_u is None:
            return embedded if state is None else state + embedded
        total = self._linear(drafter.rnn_w, embedded)
        if state is not None:
            total = total + self._linear(drafter.rnn_u, state)
        elif drafter.rnn_u.bias is not None:
            total = total + self._constant(drafter.rnn_u.bias)
        return silu(total)

    def logits(self, hidden: Tensor, state: Tensor) -> Tensor:
        x = concatenate([broadcast_to(hidden[:, None], state.shape), state], -1)
        if self._drafter.input_proj is not None:
            x = self._linear(self._drafter.input_proj, x)
        for block in self._drafter.blocks:
            x = x + silu(self._linear(block, x))
        return self._linear(self._drafter.head, x)

    def _linear(self, layer: Linear, x: Tensor) -> Tensor:
        rows = matmul(x.reshape(-1, x.shape[-1]), self._constant(layer.weight), transpose_right=True)
        if layer.bias is not None:
            rows = rows + self._constant(layer.bias)
        return rows.reshape(*x.shape[:-1], -1)

    def _constant(self, array: Array) -> Tensor:
        if id(array) not in self._constants:
            self._constants[id(array)] = self._graph.constant(array, copy=False)
        return self._constants[id(array)]
