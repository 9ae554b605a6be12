"""Changes to what a camera shows that a model should bear."""

import zlib
from typing import NamedTuple

import numpy as np

from wmrt.data.augment import changed


class Disturbance(NamedTuple):
    kind: str  # light, colour, noise, occlusion, shift, or factor
    amount: float = 0.0
    factor: str = ""  # one of a task's `factors`, whose value `seed` draws
    seed: int = 0

    def __str__(self) -> str:
        return {
            "none": "unchanged",
            "light": f"light {self.amount:+.0%}",
            "colour": f"red {self.amount:+.0%}, blue {-self.amount:+.0%}",
            "noise": f"noise of {self.amount:g} in 255",
            "occlusion": f"{self.amount:.0%} hidden",
            "shift": f"camera {self.amount:.0%} off",
            "factor": self.factor,
        }[self.kind]

    def apply(self, frames: np.ndarray) -> np.ndarray:
        """On uint8 (..., S, S, 3). Noise is a function of the frames, and `seed` places a patch."""
        side, leading = frames.shape[-2], frames.shape[:-3]
        if self.kind == "noise":
            noise = np.random.default_rng(zlib.crc32(frames.tobytes())).normal(0, self.amount, frames.shape)
            return (frames + noise).clip(0, 255).round().astype(np.uint8)
        if self.kind == "occlusion":
            frames, patch = frames.copy(), round(side * self.amount**0.5)
            top, left = np.random.default_rng(self.seed).integers(0, side - patch + 1, 2)
            frames[..., top : top + patch, left : left + patch, :] = 128
            return frames
        gains = 1 + self.amount * np.array(
            {"light": (1, 1, 1), "colour": (1, 0, -1)}.get(self.kind, (0, 0, 0))
        )
        shift = max(1, round(self.amount * side)) if self.kind == "shift" else 0
        return changed(frames, np.full((*leading, 2), shift), np.broadcast_to(gains, (*leading, 3)))


UNCHANGED, DIMMER, SHIFTED = Disturbance("none"), Disturbance("light", -0.2), Disturbance("shift", 0.03)
USUAL = (
    *(DIMMER, Disturbance("light", -0.5), Disturbance("light", 0.2)),
    *(Disturbance("colour", amount) for amount in (0.05, 0.2)),
    *(Disturbance("noise", amount) for amount in (4, 16)),
    *(Disturbance("occlusion", amount) for amount in (0.02, 0.1)),
    *(SHIFTED, Disturbance("shift", 0.1)),
)
