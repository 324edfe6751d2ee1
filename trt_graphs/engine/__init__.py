"""Building, saving and executing engines."""

from ._build import build
from ._engine import Engine

__all__ = ["Engine", "build"]
