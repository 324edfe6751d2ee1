"""Speculative decoding. Each function adds layers to the network of its arguments."""

from ._layout import pack_rows, unpack_rows
from ._mask import pack_mask
from ._search import Beams, beam_search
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
from ._validate import Acceptance, Validation, accept_longest, residual_weights, validate_drafts

__all__ = [
    "Acceptance",
    "Beams",
    "FlatTree",
    "Tree",
    "Validation",
    "accept_longest",
    "ancestor_mask",
    "beam_search",
    "beams_to_tree",
    "flatten_tree",
    "node_capacity",
    "node_cells",
    "node_index",
    "pack_mask",
    "pack_rows",
    "prefix_match",
    "residual_weights",
    "tree_depths",
    "tree_parents",
    "tree_positions",
    "tree_tokens",
    "unpack_beams",
    "unpack_rows",
    "validate_drafts",
]
