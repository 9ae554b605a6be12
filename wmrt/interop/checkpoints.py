"""Any checkpoint as wmrt's own: an imported model gets its action statistics, frameskip and bounds here."""

import logging
import math
from dataclasses import replace

import numpy as np

from wmrt.data import Dataset, Source, open_dataset, pictures
from wmrt.data.clips import action_blocks, finite_run
from wmrt.data.dataset import PIXELS
from wmrt.data.statistics import finite_rows, moments
from wmrt.errors import Error
from wmrt.files import PathLike
from wmrt.interop.config import UNSPECIFIED_HEADS, HeadCounts
from wmrt.interop.published import Published
from wmrt.interop.reading import Imported, read_model
from wmrt.interop.training_set import has_learnt, predicts
from wmrt.model.checkpoint import Checkpoint
from wmrt.model.lewm import LeWM
from wmrt.spec import ActionSpace, Spec
from wmrt.tasks import get_task, simulated

# How far a dataset's statistics lie from the published ones, in standard deviations.
_SAME_DATA = 0.002  # within the table's rounding
_OTHER_DATA = 0.1

log = logging.getLogger(__name__)


def load_checkpoint(
    source: PathLike,
    task: str | None = None,
    data: Source | None = None,
    new_data: bool = False,
    head_counts: HeadCounts = UNSPECIFIED_HEADS,
) -> Checkpoint:
    """The model at `source` (a file, a folder or a Hugging Face id) with all that planning needs.

    Action statistics are the checkpoint's own, or else the published model's with the same hash, or else
    those of `data`, which must then be the training set. They are never guessed. `new_data` may be unlike
    the training set, so a published model is not held to it.
    """
    task = get_task(task).name if task else None
    found = read_model(source, head_counts)
    if isinstance(found, Checkpoint):
        if task is None or task == found.spec.task:
            return found
        _same_task(source, found.spec.task, task)
        settled = {"task": task, "actions": _bounded(found.spec.actions, task)}
        return replace(found, spec=found.spec.model_copy(update=settled))

    dataset = None if data is None else open_dataset(data)
    if found.published:
        task = _same_task(found.path, found.published.task, task)
        actions = _published_actions(found.published, None if new_data else dataset)
        log.info("%s is a known %s model. Its config and action statistics are built in.", found.path, task)
    elif dataset is not None:
        task = _same_task("The dataset", simulated(dataset.task), task)
        actions = _bounded(_upstreams(dataset), task) if task else _upstreams(dataset)
        log.info("Action statistics come from --data.")
    else:
        raise Error(
            f"{found.path} holds no action statistics and is not a published model. "
            "Pass --data with the set that it was trained on."
        )
    spec = Spec(
        architecture=found.model.arch,
        frameskip=_frameskip(found, actions.dim),
        actions=actions,
        task=task,
        render=dataset.render if dataset is not None and not found.published else None,
    )
    if dataset is not None and not found.published:
        check_predictions(found.model, spec, dataset, "Pass --data with the set that it was trained on.")
        if dataset.cameras:
            learnt = pictures.fingerprint(dataset, dataset.cameras[0], get_task(task) if task else None, None)
            spec = spec.model_copy(update={"pictures": {PIXELS: learnt}})
    return Checkpoint(spec, found.model)


def _upstreams(dataset: Dataset) -> ActionSpace:
    """Sound bounds, and the scale that SWM trains with, which counts every finite action, wild or not."""
    mean, std = moments(finite_rows(dataset.actions[dataset.starts(1)], f"actions in {dataset.path}"))
    return dataset.action_space().model_copy(
        update={"mean": tuple(mean.tolist()), "std": tuple(std.tolist())}
    )


def check_predictions(model: LeWM, spec: Spec, dataset: Dataset, hint: str) -> None:
    """Raise an error that ends with `hint` if a trained `model` cannot predict transitions of `dataset`.

    That happens if the action statistics or the head counts are wrong, or if the images are unlike its own.
    """
    if not has_learnt(model, spec.block_dim):
        return
    block_count = math.lcm(dataset.stride, spec.frameskip) // spec.frameskip
    span = block_count * spec.frameskip
    actions = spec.actions.normalise(dataset.sound_actions)
    starts = dataset.pictured(span)
    starts = starts[finite_run(actions, starts, span)]
    if not dataset.cameras or len(starts) < 2:
        raise Error(f"{dataset.path} has no frames on which to check the model. {hint}")
    sample_count = np.clip(2**15 // spec.architecture.patches, 128, 1024)
    starts = np.random.default_rng(0).permutation(starts)[:sample_count]
    pairs = dataset.frames(starts[:, None] + (0, span), spec.architecture.image_size)
    if not predicts(model, pairs, action_blocks(actions, starts, block_count, spec.frameskip)):
        raise Error(f"The model cannot predict what the actions in {dataset.path} do. {hint}")


def _same_task(what: object, recorded: str | None, asked: str | None) -> str | None:
    if recorded and asked and recorded != asked:
        raise Error(f"{what} is for the task {recorded}, not {asked}. Leave --task out.")
    return recorded or asked


def _bounded(actions: ActionSpace | Published, name: str) -> ActionSpace:
    """The same statistics, within a task's bounds."""
    task, dim = get_task(name), len(actions.mean)
    if dim != len(task.action_low):
        raise Error(f"The actions have {dim} dimensions, and {name}'s have {len(task.action_low)}.")
    values = actions.values if isinstance(actions, ActionSpace) else ()
    return ActionSpace(
        mean=actions.mean, std=actions.std, low=task.action_low, high=task.action_high, values=values
    )


def _published_actions(published: Published, dataset: Dataset | None) -> ActionSpace:
    table = _bounded(published, published.task)
    if dataset is None:
        return table
    fitted = _upstreams(dataset)
    gap = np.inf
    if fitted.dim == table.dim:
        gap = np.abs(np.subtract([fitted.mean, fitted.std], [table.mean, table.std]) / table.std).max()
    if gap > _OTHER_DATA:
        raise Error(
            f"--data is not the training set of the published {published.task} model: its actions have "
            f"{_describe(fitted)}, and that set's have {_describe(table)}. Leave --data out."
        )
    return _bounded(fitted, published.task) if gap < _SAME_DATA else table


def _describe(actions: ActionSpace) -> str:
    return f"mean {np.round(actions.mean, 3).tolist()} and std {np.round(actions.std, 3).tolist()}"


def _frameskip(found: Imported, action_dim: int) -> int:
    frameskip = found.frameskip or found.block_dim // action_dim
    if frameskip * action_dim != found.block_dim:
        raise Error(
            f"{found.path} reads {found.block_dim} action values a step, which is not "
            f"{found.frameskip or 'a whole number of'} actions of {action_dim} dimensions. "
            "Pass --data with the set that it was trained on."
        )
    return frameskip
