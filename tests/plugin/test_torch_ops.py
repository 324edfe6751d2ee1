"""The PyTorch op. Tests that take `device` run on the CPU, and with the real kernel where PyTorch has a GPU."""

import subprocess
import sys

import pytest
import torch
from numpy.testing import assert_array_equal

from trt_graphs import InputError, reference
from trt_graphs.plugin import torch_ops
from trt_graphs.plugin._compile import compile_libraries
from trt_graphs.plugin._libraries import KERNELS, Kernels
from trt_graphs.plugin.torch_ops import convert_spec_decoding_mask_to_packed_mask as convert
from trt_graphs.plugin.torch_ops import pack_mask

both_layouts = pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])


def ints(*shape, device="cpu"):
    return torch.full(shape, 77, dtype=torch.int32, device=device)


def flags(*shape, device="cpu"):
    return torch.ones(shape, dtype=torch.bool, device=device)


def tensors(arrays, device="cpu"):
    return [torch.from_numpy(array).to(device) for array in arrays]


@pytest.fixture
def cuda(once, nvcc, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    sm = "{}{}".format(*torch.cuda.get_device_capability())
    folder = once("gpu_kernels", lambda folder: compile_libraries(folder, None, [sm]))
    monkeypatch.setenv("TRT_GRAPHS_PLUGIN_DIR", str(folder))
    return "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@both_layouts
@pytest.mark.parametrize(
    ("batch", "nodes", "max_nodes"), [*((35, n, None) for n in (1, 31, 32, 33, 64, 65)), (9, 5, 65), (0, 5, None)]
)
def test_it_matches_the_reference(requests, device, batch, nodes, max_nodes, packed):
    arrays = requests(batch, nodes)
    words = torch.ops.trt_graphs.pack_mask(*tensors(arrays, device), max_nodes, packed)
    assert_array_equal(words.cpu().numpy(), reference.pack_mask(*arrays, max_nodes, packed=packed), strict=True)


@both_layouts
def test_the_kernels_binding_takes_strided_inputs(requests, emulated, monkeypatch, packed):
    """The code for CUDA tensors, given host memory and the emulated kernel."""
    library = emulated(KERNELS, "-shared", "-fPIC", sanitize=False)
    monkeypatch.setattr(torch_ops, "_kernels", lambda: Kernels(library))
    mask, lengths = tensors(requests(6, 33))
    mask, lengths, output = mask[::2].mT, lengths[::2], ints(90, 3)
    torch_ops._pack_with_kernel(mask, lengths, packed, output, stream=0)
    expected = reference.pack_mask(mask.numpy(), lengths.numpy(), 65, packed=packed)
    assert_array_equal(output, expected.reshape(-1, 3)[:90])


def test_opcheck(requests, device):
    mask, lengths = tensors(requests(3, 33), device)
    ops = torch.ops.trt_graphs
    for op, arguments in (
        (ops.pack_mask, (mask, lengths)),
        (ops.pack_mask, (mask.mT, lengths, 65, True)),
        (ops._pack_mask_into, (mask, lengths, 32, ints(40, 2, device=device))),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_it_compiles_once_for_every_size(requests, device):
    def both(mask, lengths, output):
        convert(lengths, mask, 64, output)
        return pack_mask(mask, lengths)

    compiled = torch.compile(both, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, batch, nodes in ("default", 4, 33), ("fail_on_recompile", 9, 65):
        arrays, output = requests(batch, nodes), ints(batch * nodes, 3, device=device)
        with torch.compiler.set_stance(stance):
            assert_array_equal(compiled(*tensors(arrays, device), output).cpu(), reference.pack_mask(*arrays))
        assert_array_equal(output.cpu(), reference.pack_mask(*arrays, 65, packed=True))


@pytest.mark.parametrize("rows", [0, 4, 5, 6, 9])
def test_upstreams_order_fills_any_number_of_rows(device, rows):
    output = ints(rows, 2, device=device)
    convert(torch.tensor([2, 3], dtype=torch.int32, device=device), flags(2, 3, 3, device=device).tril(), 32, output)
    assert output.tolist() == [[word, 0] for word in [1, 3, 1, 3, 7, 0, 0, 0, 0][:rows]]


@pytest.mark.gpu
@pytest.mark.parametrize("given", ["current", "stream", "address"])
def test_a_cuda_graph_captures_it_from_the_right_stream(requests, cuda, given):
    arrays, output, graph = requests(35, 65), ints(35 * 65, 3, device=cuda), torch.cuda.CUDAGraph()
    mask, lengths = tensors(arrays, cuda)
    convert(lengths, mask, 64, output)
    with torch.cuda.graph(graph):
        capturing = torch.cuda.current_stream()
        stream = {"current": None, "stream": capturing, "address": capturing.cuda_stream}[given]
        with torch.cuda.stream(torch.cuda.default_stream() if stream is not None else capturing):
            convert(lengths, mask, 64, output, stream)
    output.fill_(77)
    graph.replay()
    assert_array_equal(output.cpu(), reference.pack_mask(*arrays, packed=True))


INPUT_FAULTS = [
    ("mask", flags(3, 3)),
    ("mask", ints(2, 3, 3)),
    ("mask", flags(2, 3, 4)),
    ("mask", flags(4097, 1, 1)),
    ("mask", flags(2, 1025, 1025)),
    ("lengths", ints(2, 1)),
    ("lengths", ints(2).long()),
    ("lengths", ints(3)),
    ("lengths", ints(2, device="meta")),
]


@pytest.mark.parametrize(("name", "value"), [*INPUT_FAULTS, ("max_nodes", 2), ("max_nodes", 1025)])
def test_the_op_names_a_wrong_argument(name, value):
    with pytest.raises(InputError, match=f"^'{name}'"):
        pack_mask(**{"mask": flags(2, 3, 3), "lengths": ints(2), name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *INPUT_FAULTS,
        ("mask", [[[True]]]),
        ("max_draft_tokens", 1),
        ("max_draft_tokens", 1024),
        ("output", ints(6)),
        ("output", ints(6, 2)),
        ("output", ints(6, 1).long()),
        ("output", ints(6, 2)[:, :1]),
        ("output", ints(6, 1, device="meta")),
        ("stream", 0),
    ],
)
def test_upstreams_order_names_a_wrong_argument_and_writes_nothing(name, value):
    output = ints(6, 1)
    with pytest.raises(InputError, match=f"^'{name}'"):
        convert(**{"lengths": ints(2), "mask": flags(2, 3, 3), "max_draft_tokens": 2, "output": output, name: value})
    assert output.equal(ints(6, 1))


def test_nothing_else_imports_pytorch():
    code = "import sys, trt_graphs.cli, trt_graphs.plugin; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
