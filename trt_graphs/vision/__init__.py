"""The steps between a vision encoder and a decoder. Each function adds layers to the network of its arguments."""

from ._evs import PrunedVideo, evs_count, evs_prune, evs_scores, video_coordinates
from ._hunyuan import ExpandedPrompt, hunyuan_positions
from ._merge import MergedEmbeddings, merge_embeddings
from ._mrope import RotaryPositions, mrope_positions
from ._prompt import prune_prompt
from ._sparse import PrunedPrompt, sparse_keep

__all__ = [
    "ExpandedPrompt",
    "MergedEmbeddings",
    "PrunedPrompt",
    "PrunedVideo",
    "RotaryPositions",
    "evs_count",
    "evs_prune",
    "evs_scores",
    "hunyuan_positions",
    "merge_embeddings",
    "mrope_positions",
    "prune_prompt",
    "sparse_keep",
    "video_coordinates",
]
