"""A dataset's rows as a frozen model's latents."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
import torch

from wmrt.data import Dataset
from wmrt.data.clips import action_blocks, finite_run
from wmrt.data.inputs import Inputs
from wmrt.data.prefetch import prefetch
from wmrt.model.checkpoint import Checkpoint

# How many are encoded at a time.
PREDICTED_SEGMENTS = 256
GPU_PATCHES = 2**17
CPU_PATCHES = 2**15
CPU_VIT_PATCHES = 2**12


class Encoding:
    """A dataset may have a frame only every few blocks. The model then predicts the latents between them."""

    def __init__(
        self, checkpoint: Checkpoint, dataset: Dataset, device: torch.device, few: bool = False
    ) -> None:
        self.spec, self.model, self.dataset = checkpoint.spec, checkpoint.model, dataset
        self.inputs, self._device = Inputs(dataset, self.spec, memory=0, few=few), device
        self.actions = self.spec.actions.normalise(dataset.sound_actions)
        self.stride = min(dataset.stride, self.spec.frameskip)  # steps from one latent to the next
        if dataset.stride % self.spec.frameskip:
            dataset.require_frameskip(self.spec.frameskip)

    def get_latent_rows(self, span: int, episodes: np.ndarray) -> np.ndarray:
        """Return the rows of `episodes` that have a latent, and that `span` more rows follow."""
        rows = self.dataset.starts(span, episodes)
        return rows[self.dataset.locate(rows)[1] % self.stride == 0]

    def sound(self, starts: np.ndarray, span: int) -> np.ndarray:
        """Those of `starts` that `span` steps with no NaN follow."""
        return starts[
            finite_run(self.actions, starts, span) & finite_run(self.inputs.vectors, starts, span + 1)
        ]

    def longest(self, episodes: np.ndarray, most: int) -> int:
        """The longest span, up to `most`, of which `episodes` have about one sound stretch each, or 0."""
        enough = (
            x
            for x in range(most, 0, -1)
            if 2 * len(self.sound(self.dataset.pictured(x, episodes), x)) > len(episodes)
        )
        return next(enough, 0)

    def sample(self, episodes: np.ndarray, span: int) -> np.ndarray:
        """Some rows that `span` sound steps follow: as many as can be encoded in a few seconds."""
        arch, starts = self.spec.architecture, self.sound(self.dataset.pictured(span, episodes), span)
        slow = arch.encoder == "vit" and self._device.type == "cpu"
        count = np.clip(2**14 // arch.patches, 64, 1024) if slow else 2048
        return np.sort(np.random.default_rng(0).permutation(starts)[:count])

    @torch.no_grad()
    def latents(
        self, rows: np.ndarray, sensed: bool = True, advance: Callable[[int], None] = lambda done: None
    ) -> np.ndarray:
        """A missing reading of a sensor counts as its mean. Unless `sensed`, from the cameras alone."""
        if self.stride == self.dataset.stride:
            return self._encode_rows(rows, sensed, advance)
        offsets = self.dataset.locate(rows)[1] % self.dataset.stride
        starts, segment_indices = np.unique(rows - offsets, return_inverse=True)
        segments = self._predict_segments(starts, sensed, advance)
        advance(len(rows) - len(starts))
        return segments[segment_indices, offsets // self.stride]

    def _predict_segments(
        self, starts: np.ndarray, sensed: bool, advance: Callable[[int], None]
    ) -> np.ndarray:
        """Return the latent of each block from a frame at `starts` up to the next, (N, blocks, latent_dim).

        The recorded actions are rolled out, and the error at the next frame is spread over the path.
        """
        dataset, block_count = self.dataset, self.dataset.stride // self.stride
        episodes, steps = dataset.locate(starts)
        has_end = steps + dataset.stride < dataset.lengths[episodes]
        ends = starts[has_end] + dataset.stride
        first = self._encode_rows(starts, sensed, advance)
        other_rows = np.setdiff1d(ends, starts)
        rows = np.r_[starts, other_rows]
        latents = np.r_[first, self._encode_rows(other_rows, sensed)] if len(other_rows) else first
        order = rows.argsort()
        last = latents[order[np.searchsorted(rows, ends, sorter=order)]]

        actions = np.pad(np.nan_to_num(self.actions), ((0, dataset.stride), (0, 0)))
        blocks = torch.from_numpy(action_blocks(actions, starts, block_count, self.stride))
        batches = zip(
            torch.from_numpy(first[:, None]).split(PREDICTED_SEGMENTS),
            blocks.split(PREDICTED_SEGMENTS),
            strict=True,
        )
        paths = torch.cat([self.model.eval().path(*batch) for batch in batches]).numpy()
        weights = np.arange(1, block_count + 1, dtype=np.float32)[:, None] / block_count
        paths[has_end] += weights * (last - paths[has_end, -1])[:, None]
        return np.concatenate([first[:, None], paths[:, :-1]], 1)

    def _encode_rows(
        self, rows: np.ndarray, sensed: bool, advance: Callable[[int], None] = lambda done: None
    ) -> np.ndarray:
        cuda = self._device.type == "cuda"
        model = (deepcopy(self.model).to(self._device) if cuda else self.model).eval()
        arch = self.spec.architecture
        cpu_patches = CPU_VIT_PATCHES if arch.encoder == "vit" else CPU_PATCHES
        size = max(1, (GPU_PATCHES if cuda else cpu_patches) // arch.patches)
        parts, latents = [rows[start : start + size] for start in range(0, len(rows), size)], []
        for arrays in prefetch(self.inputs.read, parts, 4 if cuda else 0):
            frames, vectors = (torch.from_numpy(each).to(self._device) for each in arrays)
            latents.append(model.encode(frames, vectors.nan_to_num() if sensed else None).cpu())
            advance(len(frames))
        return torch.cat(latents).numpy()
