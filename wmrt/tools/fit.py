"""From recordings to a checked bundle, with every planning head."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from wmrt.calibrate.action_types import resolve_action_types
from wmrt.data import Dataset, Source, open_dataset
from wmrt.data.clips import finite_run
from wmrt.data.split import unused
from wmrt.errors import Error
from wmrt.evaluate.crew import Progress
from wmrt.evaluate.offline import evaluate_offline, get_verdict
from wmrt.evaluate.offline.recorded import BEFORE
from wmrt.evaluate.report import EPISODES, PAGE, RESULTS, SCENARIOS, Report
from wmrt.export import export
from wmrt.export.inheritance import load_predecessors
from wmrt.files import PathLike, expand, owned
from wmrt.interop.files import find_weights
from wmrt.interop.reading import read_model
from wmrt.model.checkpoint import Checkpoint
from wmrt.runtime.bundle import store_verdict
from wmrt.runtime.planner import Planner
from wmrt.spec import ProposalSize
from wmrt.tasks import get_task, simulated
from wmrt.train import fit_proposal
from wmrt.train.data import state_column as find_state_column
from wmrt.train.loop import CHECKPOINT, RECORD
from wmrt.train.parallel import pick_device
from wmrt.train.presets import FINE_TUNING, preset_recipe
from wmrt.train.recipe import Settings, flatten, read_settings
from wmrt.train.run import RECIPE, RecipeOptions, Run, open_run

WORLD_MODEL, BUNDLE = "world-model", "model.wmrt"
HEAD_STEPS = 5000  # or the world model's, if it took fewer
PAPER_FRAMES = 500_000  # with fewer, the published model has too little to learn from

Stage = Callable[[str], AbstractContextManager[Progress | None]]  # shows the progress of a named stage


def hide_progress(name: str) -> AbstractContextManager[None]:
    return nullcontext()


def check_output_directory(directory: Path, resume: bool, command: str) -> None:
    """Refuse a `directory` with results that `command` would replace."""
    has_started = (directory / WORLD_MODEL).is_dir()
    if not (resume and has_started):
        for name in (WORLD_MODEL, CHECKPOINT, BUNDLE, PAGE, RESULTS, EPISODES, SCENARIOS):
            if (directory / name).exists():
                hint = f", or continue that {command} with --resume" if has_started else ""
                raise Error(f"{directory / name} exists. Name another --out directory{hint}.")


def fit(
    data: Source,
    out: PathLike,
    *,
    inputs: Sequence[str] | None = None,
    state_column: str | None = None,
    action_types: str | Sequence[str] | None = None,
    init: PathLike | None = None,
    method: str | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    threads: int | None = None,
    progress: Stage = hide_progress,
) -> Report:
    """Leave `ckpt.pt`, `model.wmrt` and the offline report in `out`. The arguments are `wmrt fit`'s options.

    Returns:
        The offline report. Both files store its verdict.
    """
    start_time = perf_counter()
    directory = expand(out)
    check_output_directory(directory, resume, "fit")
    options = RecipeOptions(None, preset, steps, seed, inputs, state_column, action_types, init)
    with owned(directory / PAGE), ExitStack() as stack:
        dataset = data if isinstance(data, Dataset) else stack.enter_context(open_dataset(data))
        bundle_path = make_bundle(
            dataset, directory, method, flatten(settings or {}) | options.to_settings(), threads, progress
        )
        with progress("Checking") as advance:
            report = evaluate_offline(Planner.load(bundle_path, threads=threads), dataset, progress=advance)
        verdict = get_verdict(report)
        store_verdict(bundle_path, verdict)
        checkpoint = Checkpoint.load(directory / CHECKPOINT)
        deployment = {**checkpoint.deployment, "verdict": verdict.model_dump(mode="json")}
        replace(checkpoint, deployment=deployment).save(directory / CHECKPOINT)
        report.save(directory)
    return add_output_files(report, directory, start_time)


def add_output_files(report: Report, directory: Path, start_time: float) -> Report:
    files = {"checkpoint": directory / CHECKPOINT, "bundle": directory / BUNDLE, "report": directory / PAGE}
    return replace(report, results=report.results | files | {"seconds": perf_counter() - start_time})


def make_bundle(
    dataset: Dataset,
    directory: Path,
    method: str | None,
    settings: Settings,
    threads: int | None = None,
    progress: Stage = hide_progress,
) -> Path:
    """Train what `directory` lacks of a world model and its heads, export them, and return the bundle's path.

    A run that has started keeps its own recipe and data, which `method` and `settings` may only repeat.
    """
    if threads:
        torch.set_num_threads(threads)
    checkpoint_path = directory / CHECKPOINT
    recipe_path = directory / WORLD_MODEL / RECORD / RECIPE
    is_resumed = recipe_path.exists()
    saved_settings = read_settings(recipe_path) if is_resumed else {}
    init = saved_settings.get("init") or settings.get("init")
    initial = read_model(init) if init and not checkpoint_path.exists() else None
    initial = initial if isinstance(initial, Checkpoint) else None
    if is_resumed:
        method = method or saved_settings["method"]
    else:
        method, default_settings = _choose_defaults(dataset, method, settings, initial)
        settings = default_settings | settings

    with open_run(method, dataset, settings, directory / WORLD_MODEL, is_resumed) as run:
        if checkpoint_path.exists():
            _check_unchanged(run)
        else:
            _check_data(run)
            _train_model(run, initial, progress).save(checkpoint_path)
    inherited_paths = _find_bundles(init, initial) if init and initial else []
    export(checkpoint_path, directory / BUNDLE, data=dataset, inherit_from=inherited_paths)
    return directory / BUNDLE


def _choose_defaults(
    dataset: Dataset, method: str | None, settings: Settings, initial: Checkpoint | None
) -> tuple[str, Settings]:
    """Choose the method by whether there is a state, and default settings by the hardware and the data."""
    task = simulated(dataset.task)
    initial_recipe = (initial.training or {}).get("recipe", {}) if initial else {}
    column_name = settings.get("psg.column") or initial_recipe.get("psg", {}).get("column")
    column = find_state_column(dataset, column_name, task)
    if not method and initial and initial.spec.method != "phylatent":
        method = initial.spec.method
    method = method or ("phylatent" if column else "lewm")
    defaults: Settings = {}
    if not settings.get("init"):
        is_large = pick_device(None).type == "cuda" and dataset.rows >= PAPER_FRAMES * dataset.stride
        defaults["preset"] = "paper" if is_large else "compact"
        if task and (sensors := get_task(task).sensors):
            defaults["data.inputs"] = [*dataset.cameras, *sensors]
        if column and not (task or is_large):
            width = math.prod(dataset.columns[column].shape)
            defaults["model.latent_dim"] = min(max(8, 4 * math.ceil((width + 4) / 4)), 64)
    if steps := settings.get("steps"):
        preset = (defaults | settings).get("preset", "compact")
        defaults["refit.steps"] = min(steps, preset_recipe(method, preset).refit.steps)
    return method, defaults


def _check_unchanged(run: Run) -> None:
    """Refuse a longer schedule, or other `run` settings, for a fit whose training has finished."""
    assert run.saved_recipe is not None
    saved = run.saved_recipe.settings()
    for key, value in run.recipe.settings().items():
        if value != saved[key]:
            raise Error(
                f"This fit has finished with {key} = {saved[key]!r}, and cannot resume with {value!r}. "
                f"To train it further, fit into another --out with --init {run.output_directory.parent}."
            )


def _check_data(run: Run) -> None:
    """Before any training, refuse data on which a later stage would fail."""
    dataset, recipe = run.dataset, run.recipe
    resolve_action_types(dataset, recipe.data.action_types, recipe.data.targets, recipe.task).require_known()
    spec = run.training_data.spec
    is_held_out = unused(spec.split, dataset)
    if not is_held_out.any():
        raise Error(
            f"The offline check needs an episode that training does not use, and {dataset.path} leaves none "
            f"of its {len(is_held_out)}. Record more episodes."
        )
    step_count = BEFORE + ProposalSize().horizon * spec.frameskip
    values = np.c_[dataset.sound_actions, run.training_data.training.inputs.vectors]
    for name, is_selected in (("training", ~is_held_out), ("held-out", is_held_out)):
        episodes = np.flatnonzero(is_selected)
        starts = dataset.pictured(step_count - BEFORE, episodes)
        starts = starts[dataset.locate(starts)[1] >= BEFORE] - BEFORE
        if (window_count := finite_run(values, starts, step_count).sum()) < 2:
            raise Error(
                f"A fit needs 2 windows of {step_count + 1} consecutive finite steps in its {name} episodes; "
                f"{dataset.path} has {window_count}. Record longer episodes, or shorten the plans with a "
                f"frameskip under {spec.frameskip}: --set data.frameskip=N."
            )


def _train_model(run: Run, initial: Checkpoint | None, progress: Stage) -> Checkpoint:
    """Train the world model and then its heads, which start from those of `initial`."""
    recipe = run.recipe
    with progress(f"Training {recipe.method}") as advance:
        result = run.execute(advance)
    with progress("Fitting the planning heads") as advance:
        checkpoint, _ = fit_proposal(
            Checkpoint.load(result.checkpoint),
            run.dataset,
            state_column=recipe.psg.column,
            with_value=True,
            start=initial,
            steps=min(result.steps, round(HEAD_STEPS * (FINE_TUNING if recipe.init else 1))),
            seed=recipe.seed,
            progress=advance,
        )
    return replace(checkpoint, deployment={"replan_every": checkpoint.spec.frameskip})


def _find_bundles(source: PathLike, checkpoint: Checkpoint) -> list[Path]:
    """Return the bundles beside `checkpoint`, which was read from `source`, that are for the same robot."""
    paths = sorted(find_weights(source).parent.iterdir(), key=lambda path: (path.name != BUNDLE, path))
    bundles = load_predecessors(path for path in paths if path.suffix.lower() in (".wmrt", ".trt"))
    action_mean = checkpoint.spec.actions.mean
    return [path for path, bundle in bundles.items() if bundle.manifest.spec.actions.mean == action_mean]
