"""Checking a recipe: build it, then compare every runner that this machine has with the reference."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._backend import why_no_gpu
from .._dtypes import Array, widen
from .._errors import BuildError, EvaluationError, InputError
from ..catalog import Recipe
from ..catalog._recipe import Verdict
from ..cpu import Evaluator
from ..engine._build import build
from ..engine._gpu import on_gpu
from ..engine._manifest import Cost
from ..engine._polygraphy import quiet
from ..engine._progress import OnProgress
from ..graph._plugin import libraries_of
from ..reference._audit import Mismatch
from ._compare import structure_mismatch, value_mismatch

REFERENCE, CPU, REVERSED, GPU = "reference", "cpu", "cpu, ties reversed", "gpu"
_MAX_ELEMENTS = 2**29


class Failure(NamedTuple):
    runner: str | None  # None if the build failed
    problem: str
    feeds: Mapping[str, Array] | None = None


@dataclass
class Outcome:
    cost: Cost | None = None  # None if the build failed
    why_no_gpu: str | None = None
    has_plugin: bool = False  # then only a GPU can run the network
    agreed: dict[str, int] = field(default_factory=dict)  # for each runner that ran, the cases that it passed
    near_ties: set[str] = field(default_factory=set)
    failure: Failure | None = None


def require_checkable(recipe: Recipe) -> None:
    """Refuse a recipe whose largest case would not fit in an ordinary machine's memory."""
    elements = sum(recipe._largest_volumes().values())
    if elements > _MAX_ELEMENTS:
        raise InputError(
            f"at its largest, {recipe.name} reads and writes {elements:,} elements, but check's limit is "
            f"{_MAX_ELEMENTS:,}. Check it with a smaller --set max_batch."
        )


def check(recipe: Recipe, backend: str = "auto", seed: int = 0, on_progress: OnProgress | None = None) -> Outcome:
    """Compare runners at the profile's smallest, a middle and the largest size, up to the first failure."""
    graph = recipe.define(backend)
    outcome = Outcome(why_no_gpu=why_no_gpu(graph._trt), has_plugin=bool(libraries_of(graph.network)))
    try:
        engine = build(graph, recipe.ranges(), name=recipe.name, on_progress=on_progress)
    except BuildError as error:
        outcome.failure = Failure(None, str(error))
        return outcome
    outcome.cost = engine.manifest.cost

    with contextlib.ExitStack() as stack:
        functions: dict[str, Any] = {}
        if not outcome.has_plugin:
            functions |= {CPU: Evaluator(graph.network), REVERSED: Evaluator(graph.network, reverse_ties=True)}
        if outcome.why_no_gpu is None:
            functions[GPU] = stack.enter_context(on_gpu(graph._trt, engine))
        del engine  # a plan is as large as its weights
        rng = np.random.default_rng(seed)
        cases = _cases(recipe.ranges())
        for done, sizes in enumerate(cases):
            label = ", ".join(f"{axis} {length}" for axis, length in sizes.items())
            if on_progress is not None:
                on_progress(f"Comparing at {label}", done, len(cases))
            if failure := _compare(recipe, functions, recipe._sample(rng, sizes), outcome):
                outcome.failure = failure._replace(problem=f"at {label}: {failure.problem}")
                break
    return outcome


def _cases(ranges: Mapping[str, tuple[int, int]]) -> list[dict[str, int]]:
    middle = {axis: (low + high) // 2 for axis, (low, high) in ranges.items()}
    smallest, largest = ({axis: ends[end] for axis, ends in ranges.items()} for end in (0, 1))
    return [smallest, middle, largest]


def _compare(recipe: Recipe, functions: Mapping[str, Any], feeds: dict[str, Array], outcome: Outcome) -> Failure | None:
    # Imported after the build, which binds Polygraphy to its backend.
    from polygraphy.comparator import Comparator, RunResults

    from ..cpu._runner import FunctionRunner

    portable_feeds = widen(feeds)
    results = RunResults()
    for name, function in {REFERENCE: recipe._reference, **functions}.items():
        try:
            with quiet():
                runner = FunctionRunner(name, recipe._inputs(), function)
                results.extend(Comparator.run([runner], data_loader=[portable_feeds]))
        except EvaluationError as error:
            return Failure(name, str(error), feeds)

    verdicts: dict[str, Verdict] = {}

    def judge(baseline: Any, result: Any) -> dict[str, bool]:
        expected, actual = dict(baseline.items()), dict(result.items())
        if mismatch := structure_mismatch(expected, actual):
            verdict = Verdict(mismatch)
        elif result.runner_name == REVERSED:
            verdict = Verdict(value_mismatch(expected, actual, exact=True))
        else:
            mismatch = value_mismatch(expected, actual)
            verdict = Verdict() if mismatch is None else recipe._review(feeds, actual, mismatch)
        verdicts[result.runner_name] = verdict
        return {"all outputs": verdict.mismatch is None}

    # Reversing ties must change nothing at all, so that runner is held to the plain evaluator.
    names = list(results.keys())
    pairs = [(names.index(CPU if name == REVERSED else REFERENCE), names.index(name)) for name in functions]
    with quiet():
        Comparator.compare_accuracy(results, comparisons=pairs, compare_func=judge)
    for name, verdict in verdicts.items():
        if verdict.mismatch is not None:
            return Failure(name, _describe(verdict.mismatch), feeds)
        outcome.agreed[name] = outcome.agreed.get(name, 0) + 1
        if verdict.near_ties:
            outcome.near_ties.add(name)
    return None


def _describe(mismatch: Mismatch) -> str:
    index = f"[{', '.join(map(str, mismatch.at))}]" if mismatch.at else ""
    return f"{mismatch.tensor}{index} is wrong: {mismatch.problem}."
