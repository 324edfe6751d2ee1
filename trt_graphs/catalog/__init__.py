"""One entry for each graph: its parameters, tensors, reference and sample inputs."""

from ._load import load_recipe
from ._recipe import Recipe

__all__ = ["Recipe", "load_recipe"]
