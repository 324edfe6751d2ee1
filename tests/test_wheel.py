import subprocess
import sys
from pathlib import Path

import pytest

from trt_graphs.plugin._toolchain import find_cmake, find_nvcc

ROOT = Path(__file__).parents[1]


@pytest.mark.downloads
def test_a_wheel_checks_every_graph_and_compiles_the_kernel_outside_the_checkout_without_pytorch(tmp_path):
    def run(*command):
        finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return finished.stdout

    run(sys.executable, "-m", "build", ROOT, "--outdir", "dist")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    (wheel,) = tmp_path.glob("dist/*.whl")
    installed = run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-compile", wheel)
    assert "torch" not in installed.splitlines()[-1]
    assert "beams_to_tree" in run("env/bin/trt-graphs", "check")

    (shipped,) = tmp_path.glob("env/lib/*/site-packages/trt_graphs/plugin/sources")
    assert sorted(path.name for path in shipped.iterdir()) == sorted(path.name for path in ROOT.glob("plugins/*"))
    if find_nvcc() and find_cmake():
        run("env/bin/trt-graphs", "plugin", "build", "-o", "libraries", "--arch", "90")
        assert (tmp_path / "libraries/libtrt_graphs_kernels.so").is_file()
