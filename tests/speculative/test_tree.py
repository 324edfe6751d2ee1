import numpy as np
import pytest
from helpers import assert_same, evaluate_both_ways, run
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from trt_graphs import BuildError, Graph, GraphError, beams_to_tree, build, load_recipe, pack_mask, reference
from trt_graphs.speculative import pack_rows, unpack_beams, unpack_rows

LAYOUTS = st.sampled_from(["padded", "packed"])


def test_a_worked_example():
    tree = run(beams_to_tree, beams=[[[91, 92, 93, 95], [91, 92, 94, 96], [91, 92, 93, 97]]], position=[3])
    assert {name: array[0].tolist() for name, array in tree.items() if "mask" not in name} == {
        "tokens": [91, 92, 93, 95, 94, 96, 97, 0, 0, 0],
        "depths": [0, 1, 2, 3, 2, 3, 3, 0, 0, 0],
        "positions": [3, 4, 5, 6, 5, 6, 6, 0, 0, 0],
        "parents": [-1, 0, 1, 2, 1, 4, 2, -1, -1, -1],
        "lengths": 7,
        "node_index": [[0, 1, 2, 3], [0, 1, 4, 5], [0, 1, 2, 6]],
    }


@pytest.mark.parametrize(
    ("beams", "parents"),
    [
        pytest.param([[5, 6], [5, 7]], [-1, 0, 0], id="one draft"),
        pytest.param([[5, 6, 7]], [-1, 0, 1], id="one beam"),
        pytest.param([[5, 6, 7], [5, 6, 7]], [-1, 0, 1], id="identical beams"),
        pytest.param([[5, -1, -1], [5, -1, -1]], [-1], id="a bare root"),
        pytest.param([[5, -1, 7], [5, 6, 7]], [-1, 0, 1], id="tokens after the end"),
        pytest.param([[5, 1, 7], [5, 2, 7]], [-1, 0, 1, 0, 3], id="beams that meet again"),
        pytest.param([[5, 5, 5], [5, 5, 5]], [-1, 0, 1], id="one token at every depth"),
    ],
)
def test_degenerate_trees(beams, parents):
    tree = run(beams_to_tree, beams=[beams], position=[0])
    assert tree["parents"][0, : tree["lengths"][0]].tolist() == parents


@given(st.data(), st.integers(1, 4), st.integers(1, 9), st.integers(2, 6), LAYOUTS)
def test_any_beams_give_the_references_tree(data, batch, num_beams, beam_length, layout):
    tokens = st.sampled_from([0, 1, 1, 2, 2, -1, -(2**31), 2**31 - 1])
    feeds = {
        "beams": data.draw(arrays(np.int32, (batch, num_beams, beam_length), elements=tokens, fill=st.nothing())),
        "position": data.draw(arrays(np.int32, batch, elements=st.integers(0, 2**30))),
    }
    network = load_recipe("beams_to_tree", num_beams=num_beams, beam_length=beam_length, layout=layout).define().network
    assert_same(evaluate_both_ways(network, feeds), reference.beams_to_tree(**feeds, packed=layout == "packed"))


@pytest.mark.parametrize("nodes", [31, 32, 33, 64, 65])
def test_a_chain_fills_words_to_their_edge(nodes):
    words = run(beams_to_tree, beams=np.arange(nodes, dtype=np.int32)[None, None], position=[0])["packed_mask"]
    last_row = {31: [2**31 - 1], 32: [-1], 33: [-1, 1], 64: [-1, -1], 65: [-1, -1, 1]}[nodes]
    assert words[0, -1].tolist() == last_row
    assert np.array_equal(words, run(pack_mask, mask=np.tri(nodes, dtype=bool)[None], lengths=[nodes]))


def test_every_live_row_sees_the_root_and_the_root_sees_nothing_else():
    masks = np.stack([np.zeros((3, 3), bool), np.ones((3, 3), bool)])
    assert run(pack_mask, mask=masks, lengths=[3, 2])[..., 0].tolist() == [[1, 1, 1], [1, 3, 0]]


@given(st.data(), st.integers(1, 4), st.integers(1, 70), st.integers(0, 40), LAYOUTS)
def test_any_mask_and_lengths_give_the_references_words(data, batch, nodes, spare, layout):
    lengths = st.integers(-1, nodes + 1) | st.sampled_from([-(2**31), 2**31 - 1])
    feeds = {
        "mask": np.random.default_rng(nodes).random((batch, nodes, nodes)) < 0.5,
        "lengths": data.draw(arrays(np.int32, batch, elements=lengths)),
    }
    network = load_recipe("pack_mask", max_nodes=nodes + spare, layout=layout).define().network
    expected = reference.pack_mask(**feeds, max_nodes=nodes + spare, packed=layout == "packed")
    assert_same(evaluate_both_ways(network, feeds), {"packed_mask": expected})


@given(st.lists(st.integers(-1, 5), min_size=1, max_size=4))
def test_unpacking_undoes_packing(lengths):
    padded = 1 + np.arange(len(lengths) * 8, dtype=np.float32).reshape(-1, 4, 2)
    live = np.arange(4) < np.array(lengths)[:, None]
    packed = run(pack_rows, padded=padded, lengths=lengths)
    assert np.array_equal(packed[: live.sum()], padded[live])
    assert not packed[live.sum() :].any()
    unpacked = run(lambda packed, lengths: unpack_rows(packed, lengths, 4), packed=packed, lengths=lengths)
    assert np.array_equal(unpacked, padded * live[..., None])


def test_a_dynamic_mask_cannot_outgrow_its_words():
    graph = Graph.create()
    mask, lengths = graph.input("mask", "bool", (1, "nodes", "nodes")), graph.input("lengths", "int32", (1,))
    graph.output("words", pack_mask(mask, lengths, 32))
    with pytest.raises(BuildError, match="more nodes than max_nodes, 32"):
        build(graph, {"nodes": (1, 33)})


def test_ended_cells_unpack_to_zero():
    cells = run(unpack_beams, values=[[[1.0], [2.0], [np.nan]]], node_index=[[[0, 1], [0, -1]]])
    assert cells[0, ..., 0].tolist() == [[1, 2], [1, 0]]


def test_a_wrong_argument_is_named():
    graph = Graph.create()
    beams, position = graph.input("beams", "int32", ("batch", 2, 3)), graph.input("position", "int32", ("batch", 1))
    with pytest.raises(GraphError, match=r"'position' has shape \(batch, 1\), but \(batch\)"):
        beams_to_tree(beams, position)
    with pytest.raises(GraphError, match="'beams' must be int32, not int64"):
        beams_to_tree(beams.astype("int64"), position[:, 0])
