"""Drafter weights, and the files that they come in."""

from ._checkpoint import load_drafter, save_drafter
from ._drafter import Drafter, Linear, random_drafter
from ._embedding import load_embedding

__all__ = ["Drafter", "Linear", "load_drafter", "load_embedding", "random_drafter", "save_drafter"]
