"""Comparing a recipe's runners with its reference. The `check` command is its only interface."""

__all__: list[str] = []
