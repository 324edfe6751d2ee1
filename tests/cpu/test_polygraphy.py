"""The evaluator as a Polygraphy runner, from Python and from `polygraphy run`."""

import os
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import pytest
from polygraphy.comparator import Comparator, RunResults

from trt_graphs import CpuRunner, Graph
from trt_graphs import graph as ops

TIES = np.float32([[1, 7, 7, 0]])


def both_orders(network):
    runners = [CpuRunner(network), CpuRunner(network, reverse_ties=True)]
    return Comparator.run(runners, data_loader=[{"x0": TIES}])


def test_the_comparator_finds_a_dependence_on_ties(raw):
    raw.finish(raw.network.add_topk(raw.input(TIES), raw.trt.TopKOperation.MAX, 1, 2))
    results = both_orders(raw.network)
    assert {name: runs[0]["y1"].item() for name, runs in results} == {
        "trt-graphs-cpu": 1,
        "trt-graphs-cpu-reversed-ties": 2,
    }
    assert not Comparator.compare_accuracy(results)


def test_the_comparator_passes_our_top_k():
    graph = Graph.create()
    graph.output("y", ops.top_k(graph.input("x0", "float32", ("batch", "length")), 2).indices)
    assert Comparator.compare_accuracy(both_orders(graph.network))


@pytest.mark.parametrize("give", [lambda n: n, lambda n: (n.builder, n), lambda n: lambda: (n.builder, n)])
def test_bfloat16_travels_as_float32(give):
    graph = Graph.create()
    graph.output("y", graph.input("x", "bfloat16", ("batch",)) + 1)
    with CpuRunner(give(graph.network)) as runner:
        outputs = runner.infer({"x": np.float32([1, 256])})
    np.testing.assert_array_equal(outputs["y"], np.float32([2, 256]), strict=True)


@pytest.mark.parametrize(("options", "index"), [([], 1), (["--trt-graphs-reverse-ties"], 2)])
def test_polygraphy_run(tmp_path, options, index):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        best (float[1, 4] x) => (float[1, 1] value, int64[1, 1] index)
        <float[1, 4] bias = {1, 7, 7, 0}, int64[1] k = {1}> {
            sum = Add(x, bias)
            value, index = TopK(sum, k)
        }""")
    onnx.save(model, tmp_path / "model.onnx")
    command = [Path(sysconfig.get_path("scripts")) / "polygraphy", "run", "model.onnx", "--trt-graphs-cpu", *options]
    finished = subprocess.run(
        [*command, "--val-range", "[2,2]", "--save-outputs", "outputs.json"],
        cwd=tmp_path,
        env=os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    ((_, (outputs,)),) = RunResults.load(str(tmp_path / "outputs.json"))
    assert (outputs["value"].item(), outputs["index"].item()) == (9, index)
