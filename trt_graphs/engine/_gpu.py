"""Executing an engine, through Polygraphy's `TrtRunner`. This is the only code that needs a GPU."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from .._dtypes import Array
from .._errors import EvaluationError
from .._log import shared_logger
from ._engine import Engine
from ._polygraphy import quiet, trt_loaders


@contextlib.contextmanager
def on_gpu(trt: Any, engine: Engine) -> Iterator[Callable[[Mapping[str, Array]], dict[str, Array]]]:
    """A function that executes `engine`. Tensors travel as bytes, since Polygraphy lacks NumPy's bfloat16."""
    loaders = trt_loaders(trt)
    from polygraphy.common import FormattedArray
    from polygraphy.exception import PolygraphyException

    logger = shared_logger(trt)
    types = {tensor.name: np.dtype(tensor.dtype) for tensor in engine.manifest.outputs}
    runner = loaders.TrtRunner(loaders.EngineFromBytes(engine.plan, runtime=trt.Runtime(logger)))

    def execute(feeds: Mapping[str, Array]) -> dict[str, Array]:
        raw = {name: FormattedArray(array.ravel().view(np.uint8), array.shape) for name, array in feeds.items()}
        results = runner.infer(raw, check_inputs=False, return_raw_buffers=True)
        # The runner reuses its buffers, so each result is copied.
        return {
            name: results[name].array.view(dtype).reshape(tuple(results[name].shape)).copy()
            for name, dtype in types.items()
        }

    logger.kept.last_error = None
    try:
        with quiet(), runner:
            yield execute
    except (PolygraphyException, OSError) as error:
        raise EvaluationError(f"the engine did not run on the GPU: {logger.kept.last_error or error}") from None
