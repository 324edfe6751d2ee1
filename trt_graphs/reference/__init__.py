"""What each graph must compute: plain NumPy loops that share no logic with the graphs."""

from ._search import beam_search
from ._tree import beams_to_tree, pack_mask
from ._validate import validate_drafts
from ._vision_evs import evs_prune
from ._vision_positions import hunyuan_positions, mrope_positions
from ._vision_sparse import merge_embeddings, prune_prompt, sparse_keep

__all__ = [
    "beam_search",
    "beams_to_tree",
    "evs_prune",
    "hunyuan_positions",
    "merge_embeddings",
    "mrope_positions",
    "pack_mask",
    "prune_prompt",
    "sparse_keep",
    "validate_drafts",
]
