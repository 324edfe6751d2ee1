"""The stage functions against the unit tests of NVIDIA/TensorRT-LLM and apple/ml-recurrent-drafter.

Upstream fills padding with its neighbours' nodes, so only live slots are compared.
"""

import numpy as np
import pytest
from helpers import as_feed, run
from numpy.testing import assert_allclose, assert_array_equal

from trt_graphs import load_drafter, reference
from trt_graphs import speculative as ops
from trt_graphs.graph import batch_take


@pytest.fixture
def case(redrafter_vectors):
    def find(name):
        (found,) = (case for case in redrafter_vectors["cases"] if case["name"] == name)
        return [{key: as_feed(value) for key, value in found[side].items()} for side in ("inputs", "expected")]

    return find


def assert_live_equal(actual, expected, lengths, axes=1):
    for got, wanted, length in zip(actual, expected, lengths, strict=True):
        live = (slice(length),) * axes
        assert_allclose(got[live], wanted[live], atol=1e-4, rtol=0)


def tree_of(beams, position):
    tree = ops.beams_to_tree(beams, position)
    return tree._asdict() | ops.flatten_tree(tree)._asdict()


def assert_upstreams_tree(tree, expected):
    total = expected["total_gen_len"]
    assert_array_equal(tree["lengths"], expected["total_lengths"])
    assert (tree["total_length"], tree["max_length"]) == (total, expected["max_len"])
    assert_array_equal(tree["flat_tokens"][:total], expected["flat_tokens"])
    assert_array_equal(tree["flat_positions"][:total], expected["packed_position_ids"])
    assert_live_equal(tree["depths"], expected["position_offsets"], tree["lengths"])


def test_prefix_match(case):
    given, expected = case("prefix_match")
    assert_array_equal(run(ops.prefix_match, **given), expected["prefix_match_indices"])


def test_node_index(case):
    given, expected = case("draft_token_indices")
    assert_array_equal(run(ops.node_index, owners=given["prefix_match_indices"]), expected["draft_token_indices"])


def test_tokens_and_cells(case):
    given, expected = case("token_array")
    assert_upstreams_tree(run(tree_of, beams=given["beams"], position=given["position_ids_base"]), expected)
    cells = run(lambda owners: ops.node_cells(ops.node_index(owners)), owners=given["prefix_match_indices"])
    assert_live_equal(cells, expected["active_token_indices"], expected["total_lengths"])


def test_mask(case):
    given, expected = case("mask")
    index = given["draft_token_indices"]
    mask = run(ops.ancestor_mask, node_index=index, cells=given["active_token_indices"])
    assert_live_equal(mask, expected["mask"], index.max((1, 2)) + 1, axes=2)


def test_whole_tree(case):
    given, expected = case("beams2tree")
    tree = run(tree_of, beams=given["beams"], position=given["position_ids_base"])
    assert_upstreams_tree(tree, expected)
    assert_array_equal(tree["node_index"], expected["draft_token_indices"])
    assert_live_equal(tree["mask"], expected["mask"], tree["lengths"], axes=2)
    assert tree["packed_mask"][0, :7, 0].tolist() == [1, 3, 7, 15, 19, 51, 71]


def test_packed_positions(case):
    given, expected = case("packed_position_ids")
    flat = run(
        lambda position_offsets, total_lengths, position_ids_base: ops.pack_rows(
            ops.tree_positions(position_offsets, total_lengths, position_ids_base), total_lengths
        ),
        **given,
    )
    assert_array_equal(flat[:16], expected["packed_position_ids"])


def test_greedy_validation(case):
    given, expected = case("validate_greedy")
    result = run(
        ops.validate_drafts,
        logits=given["logits"],
        hidden=given["logits"],
        beams=given["draft_tokens"],
        node_index=given["draft_indices"],
        draft_log_probs=given["draft_log_probs"],
        uniforms=given["rand"],
    )
    assert_array_equal(result["num_accepted"], expected["num_accepted"])
    assert_array_equal(result["beam_index"], expected["beam_index"])
    at = (range(2), expected["beam_index"], expected["num_accepted"])
    residual = np.exp(expected["base_log_probs"][at]) - np.exp(given["draft_log_probs"][at])
    assert_allclose(result["next_weights"], np.maximum(residual, 0), atol=1e-6)


def test_residual_weights(case):
    given, expected = case("prepare_input")
    at = (range(2), given["beam_index"], given["num_accepted"])
    rejected = given["num_accepted"] < given["draft_log_probs"].shape[2]
    weights = run(
        ops.residual_weights, log_p=given["base_log_probs"][at], log_q=given["draft_log_probs"][at], rejected=rejected
    )
    assert_allclose(weights, expected["probs"], atol=1e-4)


@pytest.mark.parametrize("name", ["batch_index_select_rank2", "batch_index_select_rank3"])
def test_batch_take(case, name):
    given, expected = case(name)
    assert_array_equal(run(batch_take, **given), expected["out"])


@pytest.mark.parametrize("lengths", ["3", "3_4", "4_3", "3_5_1"])
def test_unpack_rows(case, lengths):
    given, expected = case(f"unpack_gen_data_{lengths}")
    capacity = expected["out"].shape[1]
    rows = run(lambda x, num_gen_tokens: ops.unpack_rows(x, num_gen_tokens, capacity), **given)
    assert_live_equal(rows, expected["out"], given["num_gen_tokens"])


def test_apples_packing(case):
    given, expected = case("apple_pack_beams")
    tree = run(ops.beams_to_tree, beams=given["beams"], position=[0, 0])
    assert_array_equal(run(ops.prefix_match, beams=given["beams"]), given["prefix_tree"])
    assert_array_equal(tree["node_index"], expected["unpacker"])
    assert_live_equal(tree["tokens"], expected["packed_beams"], tree["lengths"])
    cells = run(ops.node_cells, node_index=tree["node_index"])
    assert_live_equal(cells, expected["packed_token_indices"], tree["lengths"])
    assert_array_equal(run(ops.unpack_beams, values=tree["tokens"], node_index=tree["node_index"]), given["beams"])


@pytest.mark.parametrize("name", ["apple_pack_0", "apple_pack_1"])
def test_apples_mask_without_its_prompt_columns(case, name):
    given, expected = case(name)
    tree = run(ops.beams_to_tree, beams=given["beams"], position=[0, 0])
    assert_live_equal(tree["mask"], expected["causal_mask"][:, :, 3:], tree["lengths"], axes=2)
    assert_live_equal(tree["depths"], expected["position_offsets"], tree["lengths"])


@pytest.mark.parametrize("name", ["apple_full_causal_mask_0", "apple_full_causal_mask_1"])
def test_apples_full_mask_without_its_prompt(case, name):
    given, expected = case(name)
    mask = run(ops.ancestor_mask, node_index=given["unpacker"], cells=given["packed_token_indices"])
    assert_live_equal(mask, expected["causal_mask"][:, 3:, 3:], given["unpacker"].max((1, 2)) + 1, axes=2)


def test_apples_greedy_choice(case):
    given, expected = case("apple_greedy_choose")
    result = run(lambda beams, target_argmax: ops.accept_longest(beams[..., 1:] == target_argmax[..., :-1]), **given)
    assert {name: array.tolist() for name, array in result.items()} == {k: v.tolist() for k, v in expected.items()}


def test_tiny_drafter_gives_apples_beams(vectors):
    folder = vectors / "tiny-drafter"
    drafter, saved = load_drafter(folder, folder / "embedding.safetensors"), np.load(folder / "expected.npz")
    numbers = sorted({name.partition(".")[0] for name in saved.files})
    assert len(numbers) >= 2
    for i in numbers:
        given = {"hidden": saved[f"{i}.hidden"], "token": saved[f"{i}.token"].astype(np.int32)}
        sizes = dict(zip(("num_beams", "beam_length"), saved[f"{i}.beams"].shape[1:], strict=True))
        ours = run(lambda hidden, token, sizes=sizes: ops.beam_search(hidden, token, drafter, **sizes), **given)
        for found in ours, reference.beam_search(**given, drafter=drafter, **sizes):
            assert_array_equal(found["beams"], saved[f"{i}.beams"])
            assert_allclose(found["scores"], saved[f"{i}.scores"], atol=1e-4)


@pytest.mark.parametrize("types", ["0", "1", "00000", "11111", "01111", "00001", "00011"])
def test_process_logits(case, types):
    given, expected = case(f"process_logits_{types}")
    result = run(
        ops.process_logits,
        **{name: given[name] for name in ("logits", "hidden", "request_types")},
        lengths=given["generation_lengths"].astype(np.int32),
        beams=given["draft_tokens"].astype(np.int32).reshape(-1, 3, 4),
        node_index=given["draft_indices"].astype(np.int32).reshape(-1, 3, 4),
        draft_log_probs=given["draft_log_probs"].reshape(-1, 3, 3, 4),
        uniforms=given["rand"].reshape(-1, 3, 3),
    )
    for ours, theirs in {"next_weights": "probs", "next_hidden": "drafter_input"}.items():
        assert_allclose(result[ours], expected[theirs], atol=1e-4)
    for name in "num_accepted", "beam_index":
        assert_array_equal(result[name], expected[name])
