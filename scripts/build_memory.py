"""Build a drafter of Vicuna-7B's size from disk, and report the peak memory. It needs 2.3 GB of disk space."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIMIT = 6e9

with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    writer = Path(__file__).with_name("random_checkpoint.py")
    subprocess.run([sys.executable, writer, folder, "--vocab-size=32000", "--hidden-size=4096"], check=True)
    weights = sum(file.stat().st_size for file in folder.glob("*.safetensors"))

    settings = [f"checkpoint={folder}", f"embedding={folder / 'embedding.safetensors'}", "dtype=float16"]
    command = [sys.executable, "-m", "trt_graphs", "build", "beam_search", "-o", str(folder / "engine")]
    start = time.monotonic()
    _, status, usage = os.wait4(
        os.posix_spawn(sys.executable, command + [f"--set={s}" for s in settings], os.environ), 0
    )

peak = usage.ru_maxrss * 1024
print(f"Peak memory {peak / 1e9:.2f} GB, {peak / weights:.1f} times the weights, in {time.monotonic() - start:.0f} s")
sys.exit(1 if status or peak >= LIMIT else 0)
