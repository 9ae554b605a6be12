"""Stretches of recordings as a bundle sees them."""

from math import prod

import numpy as np

from wmrt.data import Dataset
from wmrt.data.clips import finite_run
from wmrt.data.inputs import Inputs
from wmrt.errors import Error
from wmrt.evaluate.disturbances import UNCHANGED, Disturbance
from wmrt.model.graphs import ENCODER
from wmrt.runtime.planner import Planner

BEFORE = 2  # the actions before a stretch that must be known too
PART_BYTES = 16 << 20


class Recorded:
    def __init__(self, planner: Planner, dataset: Dataset) -> None:
        self.planner, self.spec, self.dataset = planner, planner.spec, dataset
        if self.spec.cameras and not dataset.cameras:
            raise Error(f"{dataset.path} holds no frames. Pass --data with recordings that do.")
        dataset.require_frameskip(self.spec.frameskip)
        self.inputs = Inputs(dataset, self.spec, memory=0)
        self.actions = self.spec.actions.normalise(dataset.sound_actions)
        # A transformer of the published size takes a twentieth of a second a frame on a CPU.
        arch = self.spec.architecture
        self.slow = arch.encoder == "vit" and arch.patches > 64 and not planner.on_gpu

    def starts(self, episodes: np.ndarray, span: int, count: int, seed: int = 0) -> np.ndarray:
        """Up to `count` rows that `span` sound steps follow."""
        rows = self.dataset.pictured(span, episodes)
        rows = rows[self.dataset.locate(rows)[1] >= BEFORE]
        sound = finite_run(self.actions, rows - BEFORE, span + BEFORE)
        rows = rows[sound & finite_run(self.inputs.vectors, rows, span + 1)]
        if len(rows) < 2:
            raise Error(
                f"The episodes to measure on in {self.dataset.path} need {span + BEFORE + 2} sound steps."
            )
        return np.sort(np.random.default_rng(seed).permutation(rows)[:count])

    def frames(self, rows: np.ndarray) -> np.ndarray:
        """(*rows.shape, cameras, S, S, 3)."""
        return self.inputs.read(rows)[0].reshape(
            *rows.shape, len(self.spec.cameras), *self.spec.frame_shape[-3:]
        )

    def latents(
        self, rows: np.ndarray, sensed: bool = True, disturbance: Disturbance = UNCHANGED
    ) -> np.ndarray:
        """Unless `sensed`, from the cameras alone."""
        parts, most = [], max(1, PART_BYTES // max(1, prod(self.spec.frame_shape)))
        for at in range(0, rows.size, most):
            frames, vectors = self.inputs.read(rows.ravel()[at : at + most])
            given = {
                "frames": frames if disturbance == UNCHANGED else disturbance.apply(frames),
                "vectors": vectors,
                "sensed": np.full((len(frames), 1), sensed, np.float32),
            }
            parts.append(self.planner.executor.run(ENCODER, *(given[x] for x in ENCODER.inputs(self.spec))))
        return np.concatenate(parts).reshape(*rows.shape, -1)

    def taken(self, rows: np.ndarray, first: int, steps: int) -> np.ndarray:
        """Normalised actions, (N, steps, dim), from `first` steps after each row."""
        return self.actions[rows[:, None] + np.arange(first, first + steps)]
