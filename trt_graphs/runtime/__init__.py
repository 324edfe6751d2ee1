"""Calling a built engine from Python, on a GPU or, for tests, on the CPU."""

from ._load import load
from ._session import Replay, Session

__all__ = ["Replay", "Session", "load"]
