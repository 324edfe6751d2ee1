"""Compiling a graph into an engine."""

import hashlib
from collections.abc import Mapping
from typing import Any

from .._backend import backend_name
from .._errors import BuildError, InputError
from .._feeds import TensorSpec, input_specs
from .._log import log_of
from ..graph import Graph
from ..graph._plugin import libraries_of
from ._engine import Engine
from ._manifest import FORMAT_VERSION, Manifest, ShapeRange, TensorInfo
from ._polygraphy import quiet, trt_loaders
from ._progress import OnProgress, monitor
from ._report import find_fault, read_cost


def build(
    graph: Graph,
    ranges: Mapping[str, tuple[int, int]] | None = None,
    *,
    name: str = "custom",
    params: Mapping[str, Any] | None = None,
    on_progress: OnProgress | None = None,
) -> Engine:
    """Compile a graph from `Graph.create`. `ranges` gives each dynamic axis its smallest and largest length.

    The engine is tuned for the largest. A `BuildError` is raised even where TensorRT would carry on: if the
    network is invalid at either end of a range, pins a dynamic axis, or would sync with the host.
    `name` and `params` go into the manifest. `on_progress` gets a phase's name, steps done and steps in all.
    """
    network, trt, ranges = graph.network, graph._trt, ranges or {}
    if (log := log_of(network)) is None:
        raise InputError("build reads TensorRT's log, so it needs a graph from Graph.create.")
    inputs = input_specs(network)
    profile = {spec.name: _shape_range(spec, ranges) for spec in inputs}
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise BuildError(f"input '{tensor.name}' is used as a size, so it would have to live on the host.")

    loaders = trt_loaders(trt)
    from polygraphy.exception import PolygraphyException

    shapes = loaders.Profile()
    for tensor_name, bounds in profile.items():
        shapes.add(tensor_name, bounds.min, bounds.opt, bounds.max)
    with log.record() as messages, quiet(), monitor(trt, on_progress) as progress:
        config = loaders.CreateConfig(
            profiles=[shapes], profiling_verbosity=trt.ProfilingVerbosity.DETAILED, progress_monitor=progress
        )
        try:
            plan = loaders.engine_bytes_from_network((network.builder, network), config)
        except PolygraphyException as error:
            reason = next((message.text for message in messages if message.is_error), error)
            raise BuildError(f"TensorRT could not build {name}: {reason}") from None
    if fault := find_fault(messages, ranges):
        raise BuildError(f"{name} was not built: {fault}")

    manifest = Manifest.model_validate(
        {
            "format_version": FORMAT_VERSION,
            "graph": name,
            "params": params or {},
            "backend": backend_name(trt),
            "backend_version": trt.__version__,
            "plan_sha256": hashlib.sha256(plan).hexdigest(),
            "inputs": list(map(_tensor_info, inputs)),
            "outputs": list(map(_tensor_info, graph._output_specs())),
            "profile": profile,
            "cost": read_cost(messages),
            "plugin_libraries": [{"name": path.name, "sha256": sha256} for path, sha256 in libraries_of(network)],
        }
    )
    return Engine(plan, manifest)


def _shape_range(spec: TensorSpec, ranges: Mapping[str, tuple[int, int]]) -> ShapeRange:
    bounds = []
    for axis, size in enumerate(spec.shape):
        if size == -1:
            raise InputError(f"axis {axis} of input '{spec.name}' is dynamic. Name it with set_dimension_name.")
        if isinstance(size, str) and size not in ranges:
            raise InputError(f"the dynamic axis '{size}' needs a range, such as {{'{size}': (1, 8)}}.")
        low, high = ranges[size] if isinstance(size, str) else (size, size)
        if not 0 <= low <= high:
            raise InputError(f"the range of '{size}' is {(low, high)}, but must rise from 0 or more.")
        bounds.append((low, high))
    largest = [high for _, high in bounds]
    return ShapeRange(min=[low for low, _ in bounds], opt=largest, max=largest)


def _tensor_info(spec: TensorSpec) -> TensorInfo:
    return TensorInfo(
        name=spec.name,
        dtype=spec.dtype.name,
        shape=[-1 if isinstance(size, str) else size for size in spec.shape],
        axes=[size if isinstance(size, str) else None for size in spec.shape],
    )
