"""What fitting any planning head on a frozen world model takes: its data, its latents and an optimiser."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wmrt.calibrate import calibrated
from wmrt.calibrate.latents import Encoding
from wmrt.data import Dataset, Source, open_dataset, pictures
from wmrt.data.collect import cached_dataset, reopen
from wmrt.data.inputs import align_dataset
from wmrt.data.split import by_content, is_within, new_split, unused
from wmrt.errors import Error
from wmrt.files import PathLike, expand, owned
from wmrt.interop.checkpoints import check_predictions, load_checkpoint
from wmrt.interop.config import HeadCounts
from wmrt.model.checkpoint import Checkpoint
from wmrt.spec import Spec, Split
from wmrt.tasks.base import STANDARD
from wmrt.train.allocator import keeping_memory
from wmrt.train.checks import refuse_overwrite, task_of
from wmrt.train.loop import CHECKPOINT, Progress, Result
from wmrt.train.parallel import pick_device
from wmrt.train.presets import GENTLE
from wmrt.train.recipe import Data, Optimiser
from wmrt.train.step import learning_rate

STEPS = 2000
FRAMES = 200_000  # at most this many are encoded
BATCH = 256
COLLECTED_EPISODES = 250
COLLECTED_BLOCKS = 5  # a frame costs far more than a prediction, so most latents are predicted
_SCHEDULE = Optimiser(learning_rate=3e-3, weight_decay=0.05, warmup=0.05)

log = logging.getLogger(__name__)


class Frozen:
    """A world model, and the latents of some of its training episodes. `checkpoint` gains each new head."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dataset: Dataset,
        shares: int,
        steps: int = STEPS,
        frames: int = FRAMES,
        seed: int = 0,
        device: str | None = None,
        progress: Progress | None = None,
        calibrate: bool = True,
    ) -> None:
        """The heads that will be fitted take `shares` times `steps` steps in all."""
        if min(steps, frames) < 1 or seed < 0:
            raise Error(
                f"steps and frames must be positive, and seed not negative; got {steps}, {frames}, {seed}."
            )
        spec = checkpoint.spec
        task_of(dataset, spec.task)
        if (dim := dataset.actions.shape[1]) != spec.actions.dim:
            raise Error(
                f"The actions in {dataset.path} have {dim} dimensions, and the model's have "
                f"{spec.actions.dim}."
            )
        split = _split(spec, dataset)
        pictures.require_like(spec, dataset)
        summary = {k: x for k, x in (checkpoint.training or {}).items() if k != "optimiser"}
        spec = spec.model_copy(update={"split": split})
        self.checkpoint = replace(checkpoint, spec=spec, training=summary or None)
        self.dataset, self.steps, self.seed, self._progress = dataset, steps, seed, progress
        self.encoding = Encoding(self.checkpoint, dataset, place := pick_device(device))
        if calibrate and not spec.motion:
            self.checkpoint = calibrated(self.checkpoint, dataset, place)

        self.held_out = unused(split, dataset)
        episodes = np.random.default_rng(seed).permutation(np.flatnonzero(~self.held_out))
        count = np.searchsorted(dataset.lengths[episodes].cumsum(), frames * dataset.stride) + 1
        self.episodes = np.sort(episodes[:count])
        self.rows = self.encoding.get_latent_rows(0, self.episodes)
        frame_count = len(dataset.pictured(0, self.episodes))
        log.info(f"Encoding {frame_count:,} frames of {len(self.episodes):,} episodes.")
        self._done, self._total = 0, len(self.rows) + shares * steps
        with keeping_memory():
            self.latents = torch.from_numpy(self.encoding.latents(self.rows, advance=self._advance))

    def _advance(self, done: int) -> None:
        self._done += done
        if self._progress:
            self._progress(self._done, self._total)

    @keeping_memory()
    def fit(
        self, head: nn.Module, loss: Callable[[int], Tensor], gently: bool = False, times: int = 1
    ) -> float:
        """Minimise `loss` of a batch of the given size, for `times` the steps. Returns its last value."""
        optimiser = torch.optim.AdamW(head.parameters(), weight_decay=_SCHEDULE.weight_decay, fused=True)
        steps, share = times * self.steps, GENTLE if gently else 1
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = share * learning_rate(_SCHEDULE, step, steps)
            optimiser.zero_grad()
            loss(BATCH).backward()
            optimiser.step()
            self._advance(1)
        head.eval().requires_grad_(False)
        if not np.isfinite(last := loss(4096).item()):
            raise Error("The head diverged: the model's latents are not finite, or are far too large.")
        return last

    def add(self, name: str, described: Any, head: nn.Module) -> None:
        spec, heads = self.checkpoint.spec.model_copy(update={name: described}), dict[str, Any]({name: head})
        self.checkpoint = replace(self.checkpoint, spec=spec, **heads)


def _split(spec: Spec, dataset: Dataset) -> Split:
    """The world model's own split. An imported model has none, so one is made for the head."""
    if spec.split is None:
        return new_split(dataset, Data().held_out, Data().split_seed)
    if spec.split.dataset != dataset.fingerprint and not is_within(spec.split, dataset):
        raise Error(
            f"{dataset.path} is not the data that this model was trained on. Pass that, so that the same "
            "episodes stay held out from both the model and its heads."
        )
    return by_content(spec.split, dataset)


def _collect_episodes(spec: Spec, episodes: int | None, progress: Progress | None) -> Dataset:
    """Collect episodes of an imported model's task, with a frame every `COLLECTED_BLOCKS` blocks."""
    if spec.method or not spec.task:
        raise Error("Pass --data with the set that this model was trained on.")
    path = cached_dataset(
        spec.task,
        size=spec.architecture.image_size,
        render=spec.render or STANDARD,
        episodes=episodes or COLLECTED_EPISODES,
        stride=COLLECTED_BLOCKS * spec.frameskip,
        progress=progress,
    )
    return open_dataset(path)


def train_head(
    fit: Callable[..., tuple[Checkpoint, float]],
    source: PathLike,
    *,
    data: Source | None = None,
    episodes: int | None = None,
    task: str | None = None,
    encoder_heads: int | None = None,
    predictor_heads: int | None = None,
    out: PathLike = ".",
    steps: int = STEPS,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """`fit` on the model at `source`, wmrt's or imported. Both are left in `out` as `ckpt.pt`.

    `data` is the model's training set, whose location a checkpoint of wmrt's stores. An imported model with
    known action statistics takes any episodes that it can predict. With no `data`, `episodes` are collected.
    """
    began, out = time.monotonic(), expand(out)
    refuse_overwrite(out)
    dataset = None if data is None else open_dataset(data)
    checkpoint = load_checkpoint(source, task, dataset, True, HeadCounts(encoder_heads, predictor_heads))
    spec, stored_sources = checkpoint.spec, (checkpoint.training or {}).get("data")
    if episodes is not None and (dataset or stored_sources):
        raise Error("--episodes is for an imported model with no --data. This model's data is already set.")
    with owned(out / CHECKPOINT):
        refuse_overwrite(out)
        if dataset is None:
            dataset = (
                reopen(stored_sources) if stored_sources else _collect_episodes(spec, episodes, progress)
            )
        dataset = align_dataset(dataset, spec)
        if not (spec.method or spec.pictures or spec.split):  # no fingerprint shows what it was trained on
            check_predictions(checkpoint.model, spec, dataset, "Pass --data with episodes like its own.")
        if not spec.method:
            checkpoint = replace(checkpoint, training={"data": dataset.sources})
        checkpoint, loss = fit(checkpoint, dataset, steps=steps, progress=progress, **options)
        checkpoint.save(out / CHECKPOINT)
    return Result(out / CHECKPOINT, steps, time.monotonic() - began, {"train/loss": loss})
