"""Speculative decoding. Each function adds layers to the network of its arguments."""

from ._ancestry import TreeMask, tree_mask
from ._layout import pack_rows, unpack_rows
from ._mask import pack_mask
from ._ngram import ngram_draft
from ._noise import gumbel_noise
from ._sampling import Sampling
from ._search import Beams, beam_search
from ._step import Step, redrafter_step
from ._tree import (
    FlatTree,
    Tree,
    ancestor_mask,
    beams_to_tree,
    flatten_tree,
    node_capacity,
    node_cells,
    node_index,
    prefix_match,
    tree_depths,
    tree_parents,
    tree_positions,
    tree_tokens,
    unpack_beams,
)
from ._upstream import UpstreamStep, process_logits, sample_weights, upstream_step
from ._validate import Acceptance, Validation, accept_longest, residual_weights, validate_drafts
from ._verify import Status, Stopping, Verification, verify_tree

__all__ = [
    "Acceptance",
    "Beams",
    "FlatTree",
    "Sampling",
    "Status",
    "Step",
    "Stopping",
    "Tree",
    "TreeMask",
    "UpstreamStep",
    "Validation",
    "Verification",
    "accept_longest",
    "ancestor_mask",
    "beam_search",
    "beams_to_tree",
    "flatten_tree",
    "gumbel_noise",
    "ngram_draft",
    "node_capacity",
    "node_cells",
    "node_index",
    "pack_mask",
    "pack_rows",
    "prefix_match",
    "process_logits",
    "redrafter_step",
    "residual_weights",
    "sample_weights",
    "tree_depths",
    "tree_mask",
    "tree_parents",
    "tree_positions",
    "tree_tokens",
    "unpack_beams",
    "unpack_rows",
    "upstream_step",
    "validate_drafts",
    "verify_tree",
]
