"""Showing a generation as it happens: its text, or its trees."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ..speculative import Status

if TYPE_CHECKING:
    from ..decoding import StepRecord


class Stream:
    """Prints the first unfinished request's text as it grows. The others wait their turn."""

    def __init__(self, decode: Callable[..., str], prompts: Sequence[Sequence[int]], headings: Sequence[str]) -> None:
        self._decode, self._prompts, self._headings = decode, prompts, headings
        self._tokens: list[list[int]] = [[] for _ in prompts]
        self._finished: set[int] = set()
        self._turn, self._shown = 0, 0

    def add(self, record: StepRecord) -> None:
        self._tokens[record.request] += record.new_tokens
        if record.status & (Status.STOPPED | Status.BUDGET_SPENT):
            self._finished.add(record.request)
        while (turn := self._turn) < len(self._prompts):
            text = self._headings[turn] + self._decode(self._tokens[turn], after=self._prompts[turn])
            if turn not in self._finished:
                text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # a character whose last bytes are still to come
                print(text[self._shown :], end="", flush=True)
                self._shown = max(self._shown, len(text))
                return
            print(text[self._shown :], end="\n\n" if turn + 1 < len(self._prompts) else "\n")
            self._turn, self._shown = turn + 1, 0


def draw_tree(record: StepRecord, decode: Callable[[list[int]], str], *, colour: bool) -> str:
    """The tree, a branch on each line, with the accepted path in brackets."""

    def lines(node: int) -> Iterator[str]:
        label = repr(decode([record.tokens[node]]))
        label = f"[{label}]" if node in record.path else label
        shown = f"\033[1;32m{label}\033[0m" if colour and node in record.path else label
        children = [child for child, parent in enumerate(record.parents) if parent == node]
        if not children:
            yield shown
        for i, child in enumerate(children):
            last = i == len(children) - 1
            fork = ("─" if last else "┬") if i == 0 else "└" if last else "├"
            for j, line in enumerate(lines(child)):
                joint = f" {fork}─ " if j == 0 else "    " if last else " │  "
                yield (shown if i == j == 0 else " " * len(label)) + joint + line

    heading = f"prompt {record.request + 1}: {len(record.new_tokens)} new, {decode(record.new_tokens)!r}"
    return "\n".join([heading, *(f"  {line}" for line in lines(0))])
