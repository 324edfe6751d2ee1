import shutil
import subprocess
from pathlib import Path

import pytest

from trt_graphs import load_recipe
from trt_graphs.plugin._toolchain import find_cmake, find_headers, find_nvcc

EXAMPLE = Path(__file__).parents[2] / "examples/cpp"


@pytest.fixture
def headers():
    if not (find_nvcc() and shutil.which("g++")):
        pytest.skip("the CUDA toolkit and g++ are needed to compile the example")
    return find_headers() or pytest.skip("TensorRT's C++ headers are absent; TENSORRT_ROOT names their folder")


def test_it_compiles_without_a_warning(headers, tmp_path):
    command = [find_nvcc(), "-std=c++17", "-Xcompiler=-Wall,-Wextra,-Werror", "-isystem", headers.folder]
    command += ["-c", EXAMPLE / "replay_tree.cpp", "-o", tmp_path / "example.o"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.gpu
def test_each_replay_gives_its_own_tree(headers, tmp_path):
    cmake = find_cmake() or pytest.skip("CMake is needed to link the example")
    if subprocess.run([cmake, "-S", EXAMPLE, "-B", tmp_path, f"-DTENSORRT_INCLUDE={headers.folder}"]).returncode:
        pytest.skip("TensorRT's library was not found beside its headers")
    subprocess.run([cmake, "--build", tmp_path], check=True)
    load_recipe("beams_to_tree", num_beams=2, beam_length=3).build().save(tmp_path)
    printed = subprocess.check_output([tmp_path / "replay_tree", tmp_path / "model.plan"], text=True)
    assert printed == "parents: -1 0 1 1 -1\nparents: -1 0 1 0 3\n"
