"""Changes of light and of the camera's position that must not move a latent.

Each frame gets its own. One that a whole clip shared would be easy to predict, and the latent would keep it.
"""

from typing import Annotated

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from wmrt.spec import Record


class Augment(Record):
    shift: Annotated[int, Field(ge=0, le=64)] = 0  # pixels, either way along each axis
    light: Annotated[float, Field(ge=0, lt=1)] = 0.0  # the share by which a frame is dimmer or brighter
    colour: Annotated[float, Field(ge=0, lt=1)] = 0.0  # likewise, for each channel

    @property
    def on(self) -> bool:
        return bool(self.shift or self.light or self.colour)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The shifts, (*shape, 2), and the gains, (*shape, 3), of frames with these leading axes."""
        gains = 1 + rng.uniform(-1, 1, (*shape, 4)) * (self.light, self.colour, self.colour, self.colour)
        shifts = rng.integers(-self.shift, self.shift + 1, (*shape, 2))
        return shifts, (gains[..., :1] * gains[..., 1:]).astype(np.float32)


def shifted(frames: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Frames, (..., H, W, 3), each moved down and right by its shift. The edge fills what comes into view."""
    reach, shape = int(abs(shifts).max()), frames.shape[-3:]
    padded = np.pad(frames.reshape(-1, *shape), ((0, 0), (reach, reach), (reach, reach), (0, 0)), "edge")
    views, (rows, columns) = sliding_window_view(padded, shape, (1, 2, 3)), reach - shifts.reshape(-1, 2).T
    return views[np.arange(len(padded)), rows, columns, 0].reshape(frames.shape)


def changed(frames: np.ndarray, shifts: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """uint8 frames, shifted and in another light."""
    return (shifted(frames, shifts) * gains[..., None, None, :]).clip(0, 255).round().astype(np.uint8)
