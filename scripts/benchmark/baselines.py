"""ReDrafter's graphs as TensorRT-LLM formulates them, step by step, written with our ops. They exist to be measured.

Everything is dense over the vocabulary and in the model's float type, and a search reorders its history in every round.
"""

from typing import Any

import numpy as np

from trt_graphs import Drafter, GraphError, Tensor
from trt_graphs import graph as ops
from trt_graphs import speculative as stages
from trt_graphs.graph._selection import _top_k_layer
from trt_graphs.weights import Linear

MASKED = -50000.0


def argmax(x: Tensor) -> Tensor:
    return _top_k_layer("MAX", x, 1).indices[..., 0]


def verify(
    logits: Tensor,
    beams: Tensor,
    node_index: Tensor,
    draft_log_probs: Tensor,
    uniforms: Tensor,
    uniform: Tensor,
    inverse_temperature: Tensor | None = None,
) -> dict[str, Tensor]:
    """Validate the drafts, and draw the next token from the residual."""
    if inverse_temperature is None:
        dense = ops.where(logits < logits.max(-1, keepdims=True), logits.graph.constant(MASKED, logits.dtype), 0.0)
    else:
        dense = logits * inverse_temperature[:, None, None]
    by_cell = ops.batch_take(ops.log_softmax(dense), node_index)  # [B, nb, bl, V]
    log_p, last = by_cell[:, :, :-1], by_cell[:, :, -1]
    drafted = [ops.take_along_axis(x, beams[..., 1:, None], 3)[..., 0] for x in (log_p, draft_log_probs)]
    runs = ops.first_true(~(uniforms < ops.exp(drafted[0] - drafted[1])))
    accepted, beam = runs.max(1), argmax(runs)

    depth = ops.minimum(accepted, beams.shape[2] - 2)
    p, q = (ops.exp(ops.batch_take(ops.batch_take(x, beam), depth)) for x in (log_p, draft_log_probs))
    weights = ops.where((accepted == depth)[:, None], ops.maximum(p - q, 0.0), ops.exp(ops.batch_take(last, beam)))
    running = (weights / weights.sum(1, keepdims=True)).cumsum(1)
    token = argmax((running >= uniform[:, None]).astype(logits.dtype))
    return {"num_accepted": accepted, "beam_index": beam, "token": token}


def beam_search(hidden: Tensor, token: Tensor, drafter: Drafter, num_beams: int, beam_length: int) -> dict[str, Tensor]:
    graph, (batch, size), vocab = hidden.graph, hidden.shape, drafter.vocab_size
    constants: dict[int, Tensor] = {}

    def constant(array: Any) -> Tensor:
        if id(array) not in constants:
            constants[id(array)] = graph.constant(array, copy=False)
        return constants[id(array)]

    def linear(layer: Linear | None, x: Tensor) -> Tensor:
        assert layer is not None
        product = ops.matmul(x, constant(layer.weight), transpose_right=True)
        return product if layer.bias is None else product + constant(layer.bias)

    context = ops.broadcast_to(hidden[:, None], (batch, num_beams, size))
    beams = ops.broadcast_to(token[:, None, None], (batch, num_beams, 1))
    scores = graph.constant(np.where(np.arange(num_beams) > 0, MASKED, 0), hidden.dtype)
    state, history = graph.full((batch, num_beams, size), 0.0, hidden.dtype), None
    for _ in range(beam_length - 1):
        state = ops.silu(
            linear(drafter.rnn_w, constant(drafter.embedding)[beams[..., -1]]) + linear(drafter.rnn_u, state)
        )
        x = ops.concatenate([context, state], 2)
        for block in drafter.blocks:
            x = x + ops.silu(linear(block, x))
        logits = linear(drafter.head, x)
        logits = logits - logits.max(-1, keepdims=True)
        log_probs = ops.log_softmax(
            ops.where(logits < ops.top_values(logits, min(50, vocab))[..., -1:], MASKED, logits)
        )
        scores, best = _top_k_layer("MAX", (scores[..., None] + log_probs).reshape(batch, -1), num_beams)
        parent, rows = best // vocab, log_probs[:, :, None]
        beams = ops.concatenate([ops.batch_take(beams, parent), (best % vocab)[..., None]], 2)
        history = ops.batch_take(rows if history is None else ops.concatenate([history, rows], 2), parent)
        state = ops.batch_take(state, parent)
    assert history is not None
    return {"beams": beams, "scores": scores, "draft_log_probs": history}


def tree(beams: Tensor) -> dict[str, Tensor]:
    """The first of upstream's outputs whose shape depends on values: enough to tell whether the tree can build."""
    graph, owners = beams.graph, stages.prefix_match(beams)
    layer = graph.network.add_non_zero((owners == ops.arange_along(owners, 1)).reshape(-1).trt)
    if layer is None:
        raise GraphError("this backend has no NonZero layer")
    return {"flat_tokens": beams.reshape(-1)[graph.wrap(layer.get_output(0))[0]]}
