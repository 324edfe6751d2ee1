import importlib.metadata
import os
import shutil
from pathlib import Path

from .._backend import MODULES, backend_name, find_gpu, load_backend, why_no_gpu, why_unusable
from ._display import print_table

_BACKENDS = {
    "rtx": ("tensorrt-rtx", "build, check and run --runner cpu, with or without a GPU"),
    "tensorrt": ("tensorrt", "plans for data-centre GPUs such as the H100"),
}
_INCLUDE_FOLDERS = (
    "/usr/include/x86_64-linux-gnu",
    "/usr/include/aarch64-linux-gnu",
    "/usr/include",
    "/usr/local/include",
)


def doctor() -> None:
    """Show what this machine has, and what each part enables."""
    rows = []
    for backend, (package, enables) in _BACKENDS.items():
        reason = why_unusable(backend)
        rows.append((package, f"no: {reason}" if reason else load_backend(backend).__version__, enables))
    gpu = find_gpu()
    rows += [
        ("GPU", f"{gpu.name}, SM {gpu.sm}" if gpu else "no", "run --runner gpu, and check's gpu column"),
        ("polygraphy", _version("polygraphy"), "build and check"),
        ("PyTorch", _version("torch"), "checkpoints saved as .bin or .pt"),
        ("CUDA compiler", shutil.which("nvcc") or "no", "compiling CUDA kernels; no graph needs it"),
        ("TensorRT headers", _headers(), "compiling C++ against TensorRT; no graph needs them"),
    ]
    print_table(["part", "found", "enables"], rows)

    if all(map(why_unusable, MODULES)):
        print("\nNo backend works, so only run --runner reference does. Install tensorrt-rtx.")
        return
    trt = load_backend()
    reason = why_no_gpu(trt)
    ability = f"built and evaluated on the CPU, but not executed: {reason}" if reason else "built and executed"
    print(f"\n--backend auto takes {backend_name(trt)}. Engines can be {ability}.")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "no"


def _headers() -> str:
    root = os.environ.get("TENSORRT_ROOT")
    folders = ([Path(root, "include")] if root else []) + list(map(Path, _INCLUDE_FOLDERS))
    return next((str(folder) for folder in folders if (folder / "NvInfer.h").is_file()), "no")
