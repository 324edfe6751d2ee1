"""What `export triton` writes, as Triton's own schema reads it."""

import json
import subprocess
from pathlib import Path

import pytest

from trt_graphs import Engine, Graph, InputError, build
from trt_graphs.export import to_triton

PARSE = """
import sys
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig
print(json_format.MessageToJson(text_format.Parse(sys.stdin.read(), ModelConfig()), preserving_proto_field_name=True))
"""
HOSTILE = 'x" }\nbackend: "other" # \\ é'


@pytest.fixture
def config(triton_environment):
    def parsed(folder):
        text = Path(folder, "config.pbtxt").read_bytes()
        return json.loads(subprocess.check_output([triton_environment / "bin/python", "-c", PARSE], input=text))

    return parsed


@pytest.fixture(scope="module")
def engine():
    graph = Graph.create()
    graph.output("y", graph.input(HOSTILE, "bfloat16", ("batch", "length")).sum(1))
    return build(graph, {"batch": (1, 4), "length": (1, 9)}, name="../up")


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_tensorrt_plan_goes_to_that_backend_and_no_tensor_name_breaks_out(engine, config, tmp_path):
    # Only the manifest decides the configuration, so this one stands for a build on a data-centre GPU.
    relabelled = Engine(engine.plan, engine.manifest.model_copy(update={"backend": "tensorrt"}))
    folder = to_triton(relabelled, tmp_path, name="sum", device="cuda")
    assert config(folder) == {
        "name": "sum",
        "backend": "tensorrt",
        "max_batch_size": 4,
        "input": [{"name": HOSTILE, "data_type": "TYPE_BF16", "dims": ["-1"]}],
        "output": [{"name": "y", "data_type": "TYPE_BF16", "dims": ["1"], "reshape": {}}],
        "dynamic_batching": {"max_queue_delay_microseconds": "100"},
        "instance_group": [{"kind": "KIND_GPU"}],
    }
    assert sorted(files(folder)) == ["1/manifest.json", "1/model.plan", "config.pbtxt"]


def test_a_packed_graph_is_not_batched(cli, config):
    status, out, _ = cli("export triton pack_mask --set layout=packed --runner cpu -o repo")
    assert (status, "off: 'packed_mask' is not batch-first" in out) == (0, True)
    read = config("repo/pack_mask")
    assert (read["backend"], read["input"][0]["dims"]) == ("python", ["-1"] * 3)
    assert not read.keys() & {"max_batch_size", "dynamic_batching"}


def test_a_built_engine_is_served_as_it_is_and_a_refusal_leaves_it(cli):
    assert cli("build pack_mask -o built").status == cli("export triton built -o repo").status == 0
    before = files(".")
    assert before["repo/pack_mask/1/model.plan"] == before["built/model.plan"]
    for arguments in "built --set max_nodes=3", "built --runner tpu", "pack_mask --name ../out", "built --name ''":
        assert cli(f"export triton {arguments} -o repo").status == 2
    assert cli("export triton built -o built/model.plan").status == 2
    assert files(".") == before


@pytest.mark.parametrize("name", [None, "..", "/tmp/x", "a/b", 'a"b', "a\n", ""])
def test_no_model_name_leaves_the_repository(engine, tmp_path, name):
    with pytest.raises(InputError, match="cannot name a Triton model"):
        to_triton(engine, tmp_path / "repo", name=name)
    assert list(tmp_path.iterdir()) == []
