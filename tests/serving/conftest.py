import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def triton_environment():
    """The environment with nvidia-pytriton, which needs an older NumPy than the tests' own."""
    folder = Path(os.environ.get("TRT_GRAPHS_TRITON_ENV") or Path(__file__).parents[2] / ".venv-triton")
    if not any(folder.glob("lib/*/site-packages/pytriton")):
        pytest.skip("Triton's environment is absent; scripts/test.sh makes it")
    return folder.resolve()
