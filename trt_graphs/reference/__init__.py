"""What each graph must compute: plain NumPy loops that share no logic with the graphs."""

from ._search import beam_search
from ._tree import beams_to_tree, pack_mask
from ._validate import validate_drafts

__all__ = ["beam_search", "beams_to_tree", "pack_mask", "validate_drafts"]
