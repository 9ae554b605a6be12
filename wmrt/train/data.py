"""From a dataset to each step's inputs: the split, the statistics, the clips and the terms' noise."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from wmrt.calibrate.action_types import get_declared_types
from wmrt.data import Dataset, pictures
from wmrt.data.augment import shifted
from wmrt.data.clips import Clips
from wmrt.data.inputs import READERS, Inputs, choose_inputs, normalised, vector_of
from wmrt.data.prefetch import prefetch
from wmrt.data.split import by_content, new_split, unused
from wmrt.data.statistics import finite_rows, moments
from wmrt.errors import Error
from wmrt.spec import Spec
from wmrt.tasks import get_task
from wmrt.train.init import spec_for
from wmrt.train.objective import Objective, Tensors, seed_for
from wmrt.train.parallel import own, processes
from wmrt.train.recipe import Recipe
from wmrt.train.term import Sizes


def state_column(dataset: Dataset, named: str | None, task: str | None) -> str | None:
    """The column that latents are grounded in and read out as: the one named, or else the usual."""
    if named:
        return dataset.require(named)
    return dataset.find(get_task(task).physical_target) if task else dataset.state


def _states(dataset: Dataset, recipe: Recipe, episodes: np.ndarray) -> np.ndarray | None:
    if not recipe.psg.weight:
        return None
    if not (column := state_column(dataset, recipe.psg.column, recipe.task)):
        raise Error(
            "PhyLatent grounds its latents in a physical state. Name the column with --state-column "
            f"({dataset.path} has: {', '.join(dataset.columns)}), or do without it: --set psg.weight=0."
        )
    if recipe.psg.features and recipe.task and column == state_column(dataset, None, recipe.task):
        features = get_task(recipe.task).features(dataset.sound_vectors(column))
        what = f"values in column {column!r} of {dataset.path}"
        mean, std = moments(finite_rows(features[dataset.starts(0, episodes)], what))
        return ((features - mean) / std).astype(np.float32)
    return normalised(dataset, vector_of(dataset, column, episodes))


def _spec(dataset: Dataset, recipe: Recipe) -> Spec:
    split = new_split(dataset, recipe.data.held_out, recipe.data.split_seed)
    training, task = np.flatnonzero(~unused(split, dataset)), get_task(recipe.task) if recipe.task else None
    cameras, sensors = choose_inputs(dataset, recipe.data.inputs)
    get_declared_types(dataset.actions.shape[1], recipe.data.action_types, recipe.data.targets)  # validates
    if not cameras and recipe.tdv.weight:
        raise Error("TDV reads the change between two frames, so it needs a camera among the inputs.")
    return Spec(
        architecture=recipe.model,
        cameras=tuple(cameras),
        vectors=tuple(vector_of(dataset, name, training) for name in sensors),
        frameskip=recipe.data.frameskip,
        actions=dataset.action_space(training, (task.action_low, task.action_high) if task else None),
        task=recipe.task,
        render=dataset.render,
        method=recipe.method,
        fps=dataset.fps,
        split=split,
        pictures={name: pictures.fingerprint(dataset, name, task, training) for name in cameras},
    )


class TrainingData:
    """The training and validation clips of one run. Every statistic comes from the training episodes."""

    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe,
        device: torch.device,
        spec: Spec | None = None,
        start: Spec | None = None,
    ) -> None:
        """A resumed run passes its `spec`, and so keeps its split. Fine-tuning passes its `start`."""
        if recipe.batch_size % processes():
            raise Error(
                f"batch_size, {recipe.batch_size}, must be a multiple of the {processes()} processes."
            )
        self._batch_size, self._augment, self._pin = recipe.batch_size, recipe.augment, device.type == "cuda"
        self.spec = spec or _spec(dataset, recipe)
        if start and not spec:
            self.spec = spec_for(start, self.spec, dataset, recipe)
        assert self.spec.split is not None
        uncalibrated = {"motion": None, "familiar": None}  # more training outdates them
        self.spec = self.spec.model_copy(
            update={"split": by_content(self.spec.split, dataset)} | uncalibrated
        )
        kept = unused(self.spec.split, dataset)
        training, held_out = np.flatnonzero(~kept), np.flatnonzero(kept)
        states = _states(dataset, recipe, training)
        spec, state_dim = self.spec, 0 if states is None else states.shape[1]
        self.sizes = Sizes(recipe.model, spec.block_dim, state_dim, len(spec.cameras), spec.vector_dim)
        inputs, length = Inputs(dataset, spec), recipe.model.window + 1
        self.training, self.validation = (
            Clips(inputs, part, spec.actions, length=length, frameskip=self.spec.frameskip, states=states)
            for part in (training, held_out)
        )
        self.training.require()
        # On the CPU the cores are busy with the step, and a thread helps only where it waits for the disk.
        self._workers = READERS if self._pin else int(not inputs.quick)

    def inputs(
        self, clips: Clips, objective: Objective, seed: int, steps: Iterable[int]
    ) -> Iterator[Tensors]:
        """This process's inputs for each of `steps`, read ahead, in pinned memory if bound for a GPU."""

        def load(step: int) -> Tensors:
            starts = own(clips.draw(seed, step, self._batch_size))
            shape = (len(starts), clips.length, *clips.inputs.frame_shape)
            frames = torch.empty(shape, dtype=torch.uint8, pin_memory=self._pin)
            batch = clips.read(starts, frames.numpy())
            rest = {name: torch.from_numpy(getattr(batch, name)) for name in ("vectors", "actions", "states")}
            if self._augment.on and self.spec.cameras:
                rng, leading = np.random.default_rng(seed_for(seed, "augment", step)), frames.shape[1:-3]
                shifts, gains = map(own, self._augment.draw(rng, (self._batch_size, *leading)))
                rest["shifted"] = torch.from_numpy(shifted(frames.numpy(), shifts))
                rest["gains"] = torch.from_numpy(gains)
            rest |= objective.draw(step, self._batch_size)
            return {"frames": frames} | {name: x.pin_memory() if self._pin else x for name, x in rest.items()}

        return prefetch(load, steps, self._workers)
