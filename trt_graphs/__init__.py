"""Fixed-shape TensorRT graphs for the logic around a model, built and checked without a GPU.

The public names are those in `__all__`, here and in each subpackage. Importing the package does not
import TensorRT.
"""

from typing import TYPE_CHECKING, Any

from ._errors import BuildError, EvaluationError, GraphError, InputError, TrtGraphsError
from .catalog import Recipe, load_recipe
from .cpu import Evaluator, evaluate
from .engine import Engine, build
from .graph import Dim, Graph, Tensor
from .speculative import (
    Sampling,
    Stopping,
    beam_search,
    beams_to_tree,
    ngram_draft,
    pack_mask,
    redrafter_step,
    tree_mask,
    validate_drafts,
    verify_tree,
)
from .vision import (
    evs_count,
    evs_prune,
    hunyuan_positions,
    merge_embeddings,
    mrope_positions,
    prune_prompt,
    sparse_keep,
)
from .weights import Drafter, load_drafter, load_embedding, random_drafter, save_drafter

if TYPE_CHECKING:
    from .cpu._runner import CpuRunner

__all__ = [
    "BuildError",
    "CpuRunner",
    "Dim",
    "Drafter",
    "Engine",
    "EvaluationError",
    "Evaluator",
    "Graph",
    "GraphError",
    "InputError",
    "Recipe",
    "Sampling",
    "Stopping",
    "Tensor",
    "TrtGraphsError",
    "beam_search",
    "beams_to_tree",
    "build",
    "evaluate",
    "evs_count",
    "evs_prune",
    "hunyuan_positions",
    "load_drafter",
    "load_embedding",
    "load_recipe",
    "merge_embeddings",
    "mrope_positions",
    "ngram_draft",
    "pack_mask",
    "prune_prompt",
    "random_drafter",
    "redrafter_step",
    "save_drafter",
    "sparse_keep",
    "tree_mask",
    "validate_drafts",
    "verify_tree",
]


def __getattr__(name: str) -> Any:
    # Importing Polygraphy's runners binds part of it to a backend, so that waits until one is asked for.
    if name == "CpuRunner":
        from .cpu._runner import CpuRunner

        return CpuRunner
    raise AttributeError(f"module 'trt_graphs' has no attribute '{name}'")
