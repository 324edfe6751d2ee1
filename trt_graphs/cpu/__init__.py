"""Evaluating a TensorRT network on the CPU."""

from ._evaluator import Evaluator, evaluate

__all__ = ["Evaluator", "evaluate"]
