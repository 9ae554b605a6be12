"""Starting or resuming a run: from a user's options to a resolved recipe, its data and a folder."""

import json
import logging
import math
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from wmrt.calibrate import calibrated
from wmrt.data import Dataset, Source, open_dataset, pictures
from wmrt.data.collect import cached_dataset, reopen
from wmrt.data.inputs import align_dataset
from wmrt.errors import Error
from wmrt.files import PathLike, atomic, expand, owned
from wmrt.interop.checkpoints import load_checkpoint
from wmrt.model.checkpoint import Checkpoint
from wmrt.train.checks import refuse_overwrite, task_of
from wmrt.train.data import TrainingData
from wmrt.train.init import recipe_for
from wmrt.train.loop import CHECKPOINT, RECORD, Loop, Progress, Result
from wmrt.train.memory import cpu_seconds_a_step, within_memory
from wmrt.train.parallel import barrier, joined, pick_device, rank
from wmrt.train.presets import preset_recipe
from wmrt.train.recipe import Recipe, Settings, flatten, read_settings
from wmrt.train.refit import refitted

log = logging.getLogger(__name__)

DEFAULT_TASK = "tworoom"
_NAMES = ("method", "preset", "task")  # the settings that choose the preset
RECIPE, DATA = "recipe.toml", "data.json"  # in the run's record


class Earlier(NamedTuple):
    """What a run that is to be resumed has left. It may have died before its first checkpoint."""

    settings: Mapping[str, Any]
    sources: str | list[str] | None
    fingerprint: str | None
    checkpoint: Checkpoint | None = None


def train(
    method: str,
    *,
    data: Source | None = None,
    task: str | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    inputs: Sequence[str] | None = None,
    state_column: str | None = None,
    action_types: str | Sequence[str] | None = None,
    init: PathLike | None = None,
    out: PathLike = ".",
    resume: bool = False,
    device: str | None = None,
    progress: Progress | None = None,
) -> Result:
    """Train `lewm`, `tdv` or `phylatent`, and leave `ckpt.pt` in the directory `out`.

    The recipe is the preset, changed by the TOML file `config`, then by `settings` (nested or dotted keys),
    then by the named arguments. With no `data`, a small set is collected for the task. With `init`, the run
    starts from that model.
    """
    file_settings = read_settings(config) if config else {}
    unknown = {key: value for key, value in file_settings.items() if key not in Recipe().settings()}
    Recipe().changed(unknown, str(config))
    options = RecipeOptions(task, preset, steps, seed, inputs, state_column, action_types, init)
    given = file_settings | flatten(settings or {}) | options.to_settings()
    source = str(config) if config and not settings else "the settings"
    with open_run(method, data, given, expand(out), resume, device, source) as run:
        if state_column and not run.recipe.psg.weight:
            raise Error("--state-column needs PhyLatent's PSG term, which is off. Add --set psg.weight=0.2.")
        return run.execute(progress)


class RecipeOptions(NamedTuple):
    """The recipe keys that commands have options for. None leaves a key as it is."""

    task: str | None = None
    preset: str | None = None
    steps: int | None = None
    seed: int | None = None
    inputs: Sequence[str] | None = None
    state_column: str | None = None
    action_types: str | Sequence[str] | None = None
    init: PathLike | None = None

    def to_settings(self) -> Settings:
        init = self.init
        settings: Settings = {
            "task": self.task,
            "preset": self.preset,
            "steps": self.steps,
            "seed": self.seed,
            "data.inputs": ([self.inputs] if isinstance(self.inputs, str) else self.inputs) or None,
            "psg.column": self.state_column,
            "data.action_types": self.action_types,
            "init": init and str(expand(init).absolute() if expand(init).exists() else init),
        }
        return {key: value for key, value in settings.items() if value is not None}


@dataclass
class Run:
    """A resolved recipe and its data. Nothing is trained or written until `execute`."""

    dataset: Dataset
    recipe: Recipe
    output_directory: Path
    device: torch.device
    saved_recipe: Recipe | None  # of the run that is resumed
    resumed: Checkpoint | None  # and its checkpoint, if it saved one
    initial: Checkpoint | None  # the model of `recipe.init`, unless `resumed` supersedes it

    @cached_property
    def training_data(self) -> TrainingData:
        specs = (each.spec if each else None for each in (self.resumed, self.initial))
        return TrainingData(self.dataset, self.recipe, self.device, *specs)

    def execute(self, progress: Progress | None) -> Result:
        dataset, recipe, training_data = self.dataset, self.recipe, self.training_data
        if recipe.steps is None:
            steps = math.ceil(recipe.epochs * len(training_data.training) / recipe.batch_size)
            recipe = recipe.changed({"steps": steps})
        with within_memory(recipe, training_data.sizes, self.device), ExitStack() as stack:
            loop = Loop(recipe, training_data, self.device, self.output_directory, dataset.sources)
            if self.resumed:
                loop.restore(self.resumed)
            elif self.initial:
                loop.start_from(self.initial)
            barrier()  # every process has read the directory before the first writes to it
            if rank() == 0:
                stack.enter_context(owned(self.output_directory / CHECKPOINT))
                if not self.resumed:
                    refuse_overwrite(self.output_directory)  # another run may have ended meanwhile
                _record(self.output_directory / RECORD, recipe, dataset)
                _announce(recipe, training_data, dataset, self.device)
            result = loop.run(progress)
            start_time = time.monotonic()
            if rank() == 0 and not result.collapsed:
                _finish(result.checkpoint, dataset, recipe, self.device, progress)
            return replace(result, seconds=result.seconds + time.monotonic() - start_time)


@contextmanager
def open_run(
    method: str,
    data: Source | None,
    settings: Settings,
    output_directory: Path,
    resume: bool,
    device: str | None = None,
    settings_source: str = "the settings",
) -> Generator[Run]:
    """Resolve `settings` against a preset or, with `resume`, against the run in `output_directory`."""
    method = method.strip().lower()
    settings = settings | {key: str(settings[key]).strip().lower() for key in _NAMES if key in settings}
    if (recipe_method := settings.setdefault("method", method)) != method:
        raise Error(f"The recipe is for {recipe_method}, not {method}. Run `wmrt train {recipe_method}`.")
    if "epochs" in settings:
        settings.setdefault("steps", None)
    torch_device = pick_device(device)
    gpus = [torch_device] if torch_device.type == "cuda" else []
    with joined(torch_device), torch.random.fork_rng(gpus), ExitStack() as stack:
        saved_recipe = resumed = initial = None
        if earlier := _earlier(output_directory, resume):
            saved_recipe = Recipe().changed(earlier.settings, "the run's recipe")
            resumed = earlier.checkpoint
            dataset, recipe = _continued(earlier, saved_recipe, data, settings, settings_source)
            if recipe.init and not resumed:
                initial = load_checkpoint(recipe.init, recipe.task, dataset, new_data=True)
        else:
            dataset, recipe, initial = _fresh(data, settings, settings_source)
        sources = data if isinstance(data, list | tuple) else [data]
        if not any(isinstance(each, Dataset) for each in sources):
            stack.enter_context(dataset)
        model = resumed or initial
        dataset = align_dataset(dataset, model.spec) if model else dataset.select_inputs(recipe.data.inputs)
        if earlier:
            _check_same_data(earlier, dataset)
        yield Run(dataset, recipe, output_directory, torch_device, saved_recipe, resumed, initial)


def _finish(
    path: Path, dataset: Dataset, recipe: Recipe, device: torch.device, progress: Progress | None
) -> None:
    """The stages that follow the loop, unless they have been done."""
    checkpoint = Checkpoint.load(path)
    if not (state := checkpoint.training or {}).get("finished"):
        if recipe.refit.steps:
            checkpoint = refitted(checkpoint, dataset, recipe, device.type, progress)
        replace(calibrated(checkpoint, dataset, device), training=state | {"finished": True}).save(path)


def _record(folder: Path, recipe: Recipe, dataset: Dataset) -> None:
    """An earlier recipe goes first and the new one comes last, so it never stands beside other data."""
    (folder / RECIPE).unlink(missing_ok=True)
    with atomic(folder / DATA) as temporary:
        temporary.write_text(json.dumps({"sources": dataset.sources, "fingerprint": dataset.fingerprint}))
    recipe.save(folder / RECIPE)


def _earlier(out: Path, resume: bool) -> Earlier | None:
    path, record = out / CHECKPOINT, out / RECORD
    if not resume:
        refuse_overwrite(out, ", or continue it with --resume")
        return None
    if not path.exists() and (record / RECIPE).exists():
        log.info("The run in %s saved no checkpoint, so it starts again.", out)
        data = json.loads((record / DATA).read_bytes()) if (record / DATA).exists() else {}
        return Earlier(read_settings(record / RECIPE), data.get("sources"), data.get("fingerprint"))
    checkpoint = Checkpoint.load(path)
    state, split = checkpoint.training or {}, checkpoint.spec.split
    if "optimiser" not in state or split is None:
        raise Error(f"{path} holds no optimiser state. Resume the world model's own run, not its proposal's.")
    return Earlier(state["recipe"], state["data"], split.dataset, checkpoint)


def _collected(task: str) -> Dataset:
    """The task's small dataset. Under `torchrun`, the first process collects while the others wait."""
    if rank():
        barrier()
    dataset = open_dataset(cached_dataset(task))
    if not rank():
        barrier()
    return dataset


def _fresh(data: Source | None, given: Settings, source: str) -> tuple[Dataset, Recipe, Checkpoint | None]:
    dataset = None if data is None else open_dataset(data)
    task = task_of(dataset, given.get("task")) if dataset else given.get("task", DEFAULT_TASK)
    preset = given.get("preset", "paper" if dataset else "small")
    recipe = preset_recipe(given["method"], preset, task)
    start = None
    if given.get("init"):
        if dataset is None:
            raise Error("--init needs --data: the recordings to go on training with.")
        start = load_checkpoint(given["init"], task, dataset, new_data=True)
        task = task or start.spec.task
        recipe = recipe_for(start, given, task)
    recipe = recipe.changed(given | {"task": task}, source)
    return dataset or _collected(task or DEFAULT_TASK), recipe, start


def _continued(
    earlier: Earlier, saved: Recipe, data: Source | None, given: Settings, source: str
) -> tuple[Dataset, Recipe]:
    """The saved recipe and data. Options may repeat them, lengthen the run, or change its `run` section."""
    recipe = saved.changed({key: value for key, value in given.items() if value is not None}, source)
    before = saved.settings()
    for key, value in recipe.settings().items():
        if value != before[key] and key != "steps" and not key.startswith("run."):
            raise Error(f"This run has {key} = {before[key]!r}, and cannot resume with {value!r}.")
    checkpoint = earlier.checkpoint
    if (recipe.steps or 0) < (step := (checkpoint.training or {})["step"] if checkpoint else 0):
        raise Error(f"This run is already at step {step}, past the {recipe.steps} steps asked for.")
    if recipe.steps != saved.steps:
        log.info("The schedule now spans %d steps, not %d.", recipe.steps, saved.steps)
    if data is None and not earlier.sources:
        raise Error("This run died before it recorded where its data is. Pass --data too.")
    dataset = reopen(earlier.sources or []) if data is None else open_dataset(data)
    return dataset, recipe


def _check_same_data(earlier: Earlier, dataset: Dataset) -> None:
    if earlier.fingerprint not in (None, dataset.fingerprint):
        raise Error(f"{dataset.path} holds other episodes than this run began with ({earlier.sources}).")
    if earlier.checkpoint:
        pictures.require_like(earlier.checkpoint.spec, dataset)


def _announce(recipe: Recipe, training_data: TrainingData, dataset: Dataset, device: torch.device) -> None:
    held_out = len(training_data.spec.split.held_out) if training_data.spec.split else 0
    log.info(
        f"Training {recipe.method} ({recipe.preset} preset) on {device}: "
        f"{recipe.steps:,} steps over {len(training_data.training):,} clips, "
        f"with {held_out:,} episodes held out."
    )
    shapes, size = (
        {dataset.camera_shape(camera) for camera in training_data.spec.cameras},
        recipe.model.image_size,
    )
    notes = [f"The {w} × {h} frames are enlarged to {size} px." for h, w, _ in shapes if max(h, w) < size]
    if recipe.preset == "paper" and device.type == "cpu":
        hours = (recipe.steps or 0) * cpu_seconds_a_step(recipe, training_data.sizes) / 3600
        needed = f"{hours:,.0f} hours" if hours >= 2 else f"{math.ceil(60 * hours)} minutes"
        notes.append(
            f"The paper preset is for a GPU, and takes about {needed} here. --preset small suits a CPU."
        )
    if notes:
        log.log(logging.WARNING if recipe.preset == "paper" else logging.INFO, " ".join(notes))
