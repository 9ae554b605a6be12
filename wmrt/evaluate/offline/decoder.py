"""Pictures of latents, to see what a model imagines. The decoder is never part of a bundle."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw
from torch import nn

from wmrt.data import Source, open_dataset
from wmrt.data.inputs import align_dataset
from wmrt.data.split import unused
from wmrt.errors import Error
from wmrt.evaluate.offline.recorded import Recorded
from wmrt.evaluate.report.animation import BAR, GAP, INK, PAPER, gif
from wmrt.images import resize
from wmrt.runtime import inputs
from wmrt.runtime.planner import Planner

SIDE, HIDDEN, SHOWN_SIDE = 48, 256, 144
FRAMES, SLOW_FRAMES, STEPS, BATCH = 6000, 600, 1500, 64
BLOCK_MS = 350


class Decoder:
    """A small network from a frozen model's latents to what each camera shows."""

    def __init__(self, recorded: Recorded, episodes: np.ndarray) -> None:
        self.planner, self._cameras = recorded.planner, len(recorded.spec.cameras)
        if not self._cameras:
            raise Error("This model reads no camera, so it has nothing to draw.")
        rows = recorded.starts(episodes, 0, SLOW_FRAMES if recorded.slow else FRAMES)
        latents = torch.from_numpy(recorded.latents(rows))
        parts = [resize(recorded.frames(some), SIDE) for some in np.array_split(rows, len(rows) // 64 + 1)]
        pixels = torch.from_numpy(np.concatenate(parts)).flatten(1)
        self._centre, self._scale = latents.mean(0), latents.std() + 1e-9
        self._mean, self._spread = pixels[:1024].float().mean(0), pixels[:1024].float().std(0).mean() + 1
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            widths = (latents.shape[1], HIDDEN, HIDDEN, HIDDEN // 2)
            layers = [x for pair in pairwise(widths) for x in (nn.Linear(*pair), nn.GELU())]
            self._network = nn.Sequential(*layers, nn.Linear(widths[-1], pixels.shape[1]))
            optimiser = torch.optim.AdamW(self._network.parameters(), fused=True)
            for step in range(STEPS):
                optimiser.param_groups[0]["lr"] = 1e-2 * min((step + 1) / 50, 1 - step / STEPS)
                drawn = torch.randint(len(rows), (BATCH,))
                wanted = (pixels[drawn] - self._mean) / self._spread
                optimiser.zero_grad()
                nn.functional.mse_loss(self._draw(latents[drawn]), wanted).backward()
                optimiser.step()

    @classmethod
    def fit(cls, planner: Planner, data: Source) -> Self:
        """On the episodes of `data` that the model has met, or on all if it has met none."""
        dataset = align_dataset(open_dataset(data), planner.spec)
        met = ~unused(planner.spec.split, dataset)
        return cls(Recorded(planner, dataset), np.flatnonzero(met if met.any() else ~met))

    def _draw(self, latents: torch.Tensor) -> torch.Tensor:
        return self._network((latents - self._centre) / self._scale)

    @torch.no_grad()
    def __call__(self, latents: ArrayLike) -> np.ndarray:
        """Latents, (..., latent_dim), to uint8 pictures, (..., cameras, 48, 48, 3)."""
        checked = inputs.finite(latents, "latents", len(self._centre), range(3))
        pixels = self._draw(torch.tensor(checked).float()) * self._spread + self._mean
        return pixels.clamp(0, 255).round().byte().numpy().reshape(*checked.shape[:-1], -1, SIDE, SIDE, 3)

    def imagine(self, obs: Any, actions: ArrayLike) -> np.ndarray:
        """The present, and each block of one plan's `actions`: (1 + blocks, cameras, 48, 48, 3)."""
        path = self.planner.path(obs, np.asarray(actions)[None])[0]
        return self(np.concatenate([self.planner.encode(obs)[None], path]))


def film(rows: dict[str, Sequence[np.ndarray]], frameskip: int) -> bytes:
    """A GIF with a row for each label, of sequences that are each (frames, cameras, H, W, 3)."""
    strips = {
        label: np.concatenate([resize(each, SHOWN_SIDE) for each in sequences], 1)
        for label, sequences in rows.items()
    }
    frames, columns = next(iter(strips.values())).shape[:2]
    pages = []
    for frame in range(frames):
        page = Image.new("RGB", (columns * (SHOWN_SIDE + GAP) - GAP, len(rows) * (SHOWN_SIDE + BAR)), PAPER)
        for row, (label, strip) in enumerate(strips.items()):
            top = row * (SHOWN_SIDE + BAR)
            ImageDraw.Draw(page).text((2, top + 2), f"{label}, step {frame * frameskip}", INK, font_size=12)
            for column, picture in enumerate(strip[frame]):
                page.paste(Image.fromarray(picture), (column * (SHOWN_SIDE + GAP), top + BAR))
        pages.append(page)
    return gif(pages, BLOCK_MS)
