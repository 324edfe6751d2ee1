import functools
import itertools
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from .._backend import backend_name, load_backend
from .._errors import InputError
from .._files import write_arrays
from ..catalog import Recipe
from ..catalog._load import GRAPHS, find_target
from ..check import _check as checking
from ..check._check import CPU, GPU, REVERSED, Failure, Outcome
from ._display import count_text, print_table, value_text, with_progress
from ._options import BackendOption, SetOption, parse_settings


def check(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TARGET]...", help="Graphs, at small sizes, or recipe files. Default: every graph."),
    ] = None,
    settings: SetOption = None,
    backend: BackendOption = "auto",
    seed: Annotated[int, typer.Option(min=0, help="Chooses the sample inputs.")] = 0,
    save_dir: Annotated[Path, typer.Option(metavar="DIR", help="For the inputs of a mismatch.")] = Path("mismatches"),
) -> None:
    """Build engines and compare them with the NumPy references."""
    names = targets or list(GRAPHS)
    recipes = _recipes(names, parse_settings(settings))
    trt = load_backend(backend)
    outcomes = [
        with_progress(name, functools.partial(checking.check, recipe, backend, seed))
        for name, recipe in zip(names, recipes, strict=True)
    ]

    print_table(["target", "engine", CPU, REVERSED, GPU], map(_row, names, outcomes))
    print(f"\nBackend: {backend_name(trt)} {trt.__version__}. Compared with the NumPy reference at three sizes.")
    if any(outcome.near_ties for outcome in outcomes):
        print("Near-ties: some beams differ from the reference's, only where rounding decides between them.")
    if any(outcome.has_plugin for outcome in outcomes):
        print("A network with a plugin layer cannot be evaluated on the CPU, so only its engine is compared.")
    if reason := outcomes[0].why_no_gpu:
        print(f"No engine was executed: {reason}. 'cpu' evaluates the TensorRT network in NumPy.")
    sys.stdout.flush()

    for name, recipe, outcome in zip(names, recipes, outcomes, strict=True):
        if outcome.failure is not None:
            _report(name, recipe, outcome.failure, save_dir)
    if any(outcome.failure for outcome in outcomes):
        raise typer.Exit(1)


def _recipes(names: list[str], overrides: dict[str, str]) -> list[Recipe]:
    """Each override goes to the targets that have that parameter. One that none has goes to all, and is refused."""
    targets = [find_target(name) for name in names]
    known = {key for target in targets for key in target.graph.model_fields}
    recipes = []
    for target in targets:
        own = {key: value for key, value in overrides.items() if key in target.graph.model_fields or key not in known}
        recipes.append(target.recipe(own, small=True))
        checking.require_checkable(recipes[-1])
    return recipes


def _row(name: str, outcome: Outcome) -> list[str]:
    def cell(runner: str) -> str:
        if outcome.failure is not None and outcome.failure.runner == runner:
            return "FAILED"
        if runner not in outcome.agreed:
            return "not run"
        if outcome.failure is not None:
            return "stopped"
        return "ok, near-ties" if runner in outcome.near_ties else "ok"

    engine = "FAILED" if outcome.cost is None else f"built, {count_text(outcome.cost.kernels)} kernels"
    return [name, engine, *map(cell, (CPU, REVERSED, GPU))]


def _report(name: str, recipe: Recipe, failure: Failure, folder: Path) -> None:
    runner = f"runner '{failure.runner}' " if failure.runner else ""
    print(f"\nerror: {name}: {runner}{failure.problem}", file=sys.stderr)
    if failure.feeds is None:
        return
    path = next(p for i in itertools.count(1) if not (p := folder / f"{recipe.name}-{i}.npz").exists())
    try:
        write_arrays(path, failure.feeds)
    except InputError as error:
        print(f"The inputs were not saved: {error}", file=sys.stderr)
        return
    command = ["trt-graphs", "run", recipe.name, "--inputs", str(path), "-o", "out.npz"]
    command += ["--runner", "gpu" if failure.runner == GPU else "cpu"]
    for key, value in recipe._params().items():
        command += ["--set", f"{key}={value_text(value)}"]
    print(f"The inputs are in {path}. To replay them:\n  {shlex.join(command)}", file=sys.stderr)
