"""Training clips. A batch is a pure function of the seed and the step, so a resumed run gets the same."""

import logging
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from wmrt.data.inputs import Inputs
from wmrt.errors import Error
from wmrt.spec import ActionSpace

log = logging.getLogger(__name__)


def action_blocks(actions: np.ndarray, starts: np.ndarray, blocks: int, frameskip: int) -> np.ndarray:
    """The actions that follow each start, joined in time order: (len(starts), blocks, frameskip * dim)."""
    return actions[starts[:, None] + np.arange(blocks * frameskip)].reshape(len(starts), blocks, -1)


def finite_run(values: np.ndarray, starts: np.ndarray, rows: int) -> np.ndarray:
    """Whether the `rows` rows of `values` from each start are all finite."""
    faults = np.r_[0, (~np.isfinite(values).all(axis=1)).cumsum()]
    return faults[starts + rows] == faults[starts]


class Batch(NamedTuple):
    """Everything but the frames is normalised."""

    frames: np.ndarray  # uint8 (B, T, *frame_shape)
    vectors: np.ndarray  # (B, T, vector_dim)
    actions: np.ndarray  # (B, T - 1, frameskip * action_dim)
    states: np.ndarray  # (B, T, state_dim); state_dim is 0 with no state column


class Clips:
    """Every clip of `length` frames, `frameskip` rows apart, that lies inside one of `episodes`."""

    def __init__(
        self,
        inputs: Inputs,
        episodes: np.ndarray,
        actions: ActionSpace,
        *,
        length: int,
        frameskip: int,
        states: np.ndarray | None = None,
    ) -> None:
        dataset, span = inputs.dataset, (length - 1) * frameskip
        self.inputs, self.length, self.frameskip = inputs, length, frameskip
        dataset.require_frameskip(frameskip)
        self._actions = actions.normalise(dataset.sound_actions)
        self._states = np.empty((dataset.rows, 0), np.float32) if states is None else states
        starts = dataset.pictured(span, episodes)
        sound = finite_run(self._actions, starts, span) & finite_run(self._states, starts, span + 1)
        sound &= finite_run(inputs.vectors, starts, span + 1)
        self.starts, self._longest = starts[sound], dataset.lengths[episodes].max(initial=0)
        if not sound.all():
            episode, step = dataset.locate(starts[~sound][0])
            log.warning(
                f"Leaving out {(~sound).sum():,} clips whose actions, sensors or states are NaN or wild; "
                f"the first starts at step {step} of episode {episode}."
            )
        self._order = lru_cache(2)(
            lambda seed, epoch: np.random.default_rng([seed, epoch]).permutation(len(self))
        )

    def __len__(self) -> int:
        return len(self.starts)

    def require(self) -> None:
        """Refuse a dataset that gives no clip."""
        if not len(self):
            dataset, rows = self.inputs.dataset, (self.length - 1) * self.frameskip + 1
            raise Error(
                f"No training episode of {dataset.path} has the {rows} steps without NaN that a clip needs "
                f"(the longest of them has {self._longest}). Use longer episodes or a smaller frameskip."
            )

    def draw(self, seed: int, step: int, size: int) -> np.ndarray:
        """The first rows of one step's clips. Each epoch visits every clip once, in a fresh order."""
        epochs, places = np.divmod(np.arange(step * size, (step + 1) * size), len(self))
        picks = [self._order(seed, epoch)[places[epochs == epoch]] for epoch in np.unique(epochs).tolist()]
        return self.starts[np.concatenate(picks)]

    def read(self, starts: np.ndarray, out: np.ndarray | None = None) -> Batch:
        """The clips that begin at `starts`, with their frames written into `out` if given."""
        rows = starts[:, None] + self.frameskip * np.arange(self.length)
        actions = action_blocks(self._actions, starts, self.length - 1, self.frameskip)
        return Batch(*self.inputs.read(rows, out), actions, self._states[rows])
