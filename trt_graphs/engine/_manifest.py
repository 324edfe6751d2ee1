"""`manifest.json`: what a plan is, for people and programs that cannot load it."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from .._errors import InputError
from .._files import read_json

FORMAT_VERSION = 1


class TensorInfo(BaseModel):
    name: str
    dtype: str
    shape: list[int]  # -1 for a dynamic axis
    axes: list[str | None]  # the names of the dynamic axes


class ShapeRange(BaseModel):
    min: list[int]
    opt: list[int]
    max: list[int]


class Cost(BaseModel):
    """What TensorRT's builder reports, or None where it reports nothing."""

    kernels: int | None
    activation_bytes: int | None
    weight_bytes: int | None
    host_syncs: int | None


class PluginLibrary(BaseModel):
    """A library to load before the plan, and the hash of the copy that the builder used."""

    name: str
    sha256: str


class Manifest(BaseModel):
    format_version: int
    graph: str
    params: dict[str, Any]
    backend: Literal["tensorrt", "rtx"]
    backend_version: str
    plan_sha256: str
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    profile: dict[str, ShapeRange]
    cost: Cost
    plugin_libraries: list[PluginLibrary] = []


def read_manifest(path: Path) -> Manifest:
    content = read_json(path)
    version = content.get("format_version")
    if isinstance(version, int) and version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, but this release reads {FORMAT_VERSION}. "
            "Upgrade trt-graphs, or rebuild the engine."
        )
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise InputError(f"{path} is damaged at '{field}': {fault['msg']}. Rebuild the engine.") from None
