"""The kernel's source, run on the CPU under AddressSanitizer and UndefinedBehaviorSanitizer."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trt_graphs import reference
from trt_graphs.plugin._libraries import MAX_BATCH, MAX_NODES

both_layouts = pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])


@pytest.fixture
def kernel(emulated):
    program = emulated("run_kernel", Path(__file__).with_name("run_kernel.cpp"))

    def run(mask, lengths, max_nodes, packed, rows):
        sizes = [*mask.shape[:2], max_nodes, int(packed), rows]
        given = np.int32(lengths).tobytes() + mask.tobytes()
        finished = subprocess.run([program, *map(str, sizes)], input=given, capture_output=True)
        assert finished.returncode == 0, finished.stderr.decode()
        return np.frombuffer(finished.stdout, np.int32).reshape(rows, -(-max_nodes // 32))

    return run


def expected(mask, lengths, max_nodes, packed, rows):
    words = reference.pack_mask(mask, lengths, max_nodes, packed=packed)
    return np.pad(words.reshape(-1, words.shape[-1]), [(0, rows), (0, 0)])[:rows]


@both_layouts
@pytest.mark.parametrize(
    ("batch", "nodes", "max_nodes"),
    [
        *((10, nodes, nodes) for nodes in (1, 31, 32, 33, 64, 65)),
        *((batch, 3, 3) for batch in (1, 32, 33, 34, 65, 100)),
        (34, 33, 33),
        (9, 5, 65),
        (1, 129, 160),
    ],
)
def test_it_matches_the_reference(kernel, requests, batch, nodes, max_nodes, packed):
    case = (*requests(batch, nodes), max_nodes, packed, batch * nodes)
    assert_array_equal(kernel(*case), expected(*case))


@pytest.mark.parametrize(("batch", "nodes"), [(MAX_BATCH, 1), (1, MAX_NODES)])
def test_the_limits(kernel, requests, batch, nodes):
    case = (*requests(batch, nodes), nodes, True, batch * nodes)
    assert_array_equal(kernel(*case), expected(*case))


@both_layouts
@pytest.mark.parametrize("rows", [0, 1, 10, 11, 12, 20, 21, 3000])
def test_it_writes_all_of_any_capacity_and_no_more(kernel, requests, packed, rows):
    case = (requests(4, 5)[0], [4, 0, 5, 2], 33, packed, rows)
    assert_array_equal(kernel(*case), expected(*case))


@pytest.mark.parametrize(("batch", "nodes"), [(0, 5), (3, 0), (0, 0)])
def test_an_empty_mask_clears_the_output(kernel, batch, nodes):
    assert kernel(np.zeros((batch, nodes, nodes), bool), [2] * batch, 5, True, 4).tolist() == [[0]] * 4


@pytest.mark.parametrize(
    ("nodes", "last"), [(31, [2**31 - 1]), (32, [-1]), (33, [-1, 1]), (64, [-1, -1]), (65, [-1, -1, 1])]
)
def test_a_full_word_is_minus_one(kernel, nodes, last):
    assert kernel(np.tri(nodes, dtype=bool)[None], [nodes], nodes, False, nodes)[-1].tolist() == last


def test_any_byte_but_zero_is_true(kernel):
    assert kernel(np.uint8([[[0, 9, 9], [0, 2, 0], [0, 0, 128]]]), [3], 3, False, 3).tolist() == [[1], [3], [5]]
