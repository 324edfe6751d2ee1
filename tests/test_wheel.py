import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.downloads
def test_a_wheel_checks_every_graph_outside_the_checkout_without_pytorch(tmp_path):
    def run(*command):
        finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return finished.stdout

    run(sys.executable, "-m", "build", Path(__file__).parents[1], "--outdir", "dist")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    (wheel,) = tmp_path.glob("dist/*.whl")
    installed = run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-compile", wheel)
    assert "torch" not in installed.splitlines()[-1]
    assert "beams_to_tree" in run("env/bin/trt-graphs", "check")
