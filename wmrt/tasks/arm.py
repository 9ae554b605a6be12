"""Arm: a desktop arm of three servos, which take absolute targets in degrees at 30 Hz."""

from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from wmrt.tasks.base import Demonstration, Simulator, Task

JOINTS = ("joints", "observation.state")
FPS = 30
LAG = 0.08  # seconds in which a servo closes 63% of the gap to its target
LIMITS = (80.0, 100.0, 90.0)  # degrees either way
TOLERANCE = 5.0  # degrees, for every joint
# The table is a unit square, with y downwards.
BASE, LINKS = (0.5, 0.72), (0.21, 0.16, 0.11)
COLOURS = ((230, 120, 40), (60, 110, 200), (235, 235, 230))
SIZE, CANVAS = 128, 256
WRIST_VIEW = 0.45  # the side of the square that the wrist camera sees


class Arm(Task):
    name = "arm"
    action_low = tuple(-each for each in LIMITS)
    action_high = LIMITS
    state_columns = pose_columns = (JOINTS,)
    physical_target = JOINTS
    cameras = ("front", "wrist")
    sensors = ("joints",)
    absolute_actions = True
    fps = FPS
    episode_steps = 12 * FPS
    small_episodes = demo_episodes = 100

    def build(self, render: str) -> Simulator:
        return _Simulator()

    def distances(self, poses: np.ndarray, goal: np.ndarray) -> dict[str, np.ndarray]:
        return {"joints": np.abs(poses - goal).max(axis=-1)}

    def reached(self, poses: np.ndarray, goal: np.ndarray) -> dict[str, np.ndarray]:
        return {"joints": self.distances(poses, goal)["joints"] < TOLERANCE}

    def rest(self, state: np.ndarray) -> np.ndarray:
        return state


@cache
def _table() -> Image.Image:
    """A top of uneven colour with things on it, so that the wrist camera can tell where it is."""
    rng = np.random.default_rng(0)
    grain = (rng.integers(-25, 26, (6, 6, 3)) + np.array([120, 105, 85])).astype(np.uint8)
    table = Image.fromarray(grain).resize((CANVAS, CANVAS), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(table)
    for centre in CANVAS * rng.random((24, 2)):
        radius, colour = rng.uniform(4, 9), tuple(rng.integers(30, 190, 3).tolist())
        draw.ellipse([*(centre - radius), *(centre + radius)], colour)
    return table


class _Simulator(Simulator):
    def __init__(self) -> None:
        self._joints = np.zeros(len(LINKS))

    def restore(self, state: np.ndarray) -> None:
        self._joints = np.array(state, float)

    def step(self, action: np.ndarray) -> np.ndarray:
        target = np.clip(action, Arm.action_low, Arm.action_high)
        self._joints = target + (self._joints - target) * np.exp(-1 / (FPS * LAG))
        return self._joints[None]

    def _links(self) -> tuple[np.ndarray, np.ndarray]:
        """The place of the base and of each link's end, on the canvas, and each link's direction."""
        angles = np.radians(self._joints.cumsum())
        directions = np.c_[np.sin(angles), -np.cos(angles)]
        return CANVAS * np.r_[[BASE], np.array(LINKS)[:, None] * directions].cumsum(0), directions

    def render(self) -> np.ndarray:
        canvas, (places, _) = _table().copy(), self._links()
        draw = ImageDraw.Draw(canvas)
        for start, end, colour, width in zip(places, places[1:], COLOURS, (16, 13, 10), strict=False):
            draw.line([*start, *end], colour, width)
            draw.ellipse([*(start - 0.6 * width), *(start + 0.6 * width)], (35, 35, 40))
        draw.ellipse([*(places[-1] - 6), *(places[-1] + 6)], (220, 40, 60))
        return np.asarray(canvas.reduce(CANVAS // SIZE))

    def render_camera(self, name: str) -> np.ndarray:
        """The wrist camera looks down from the tip, and turns with it."""
        places, directions = self._links()
        x, y = directions[-1] * WRIST_VIEW * CANVAS / SIZE
        axes = np.array([[-y, -x], [x, -y]])  # on the table, of a pixel to the right and a pixel down
        affine = np.c_[axes, places[-1] - axes.sum(1) * SIZE / 2].ravel().tolist()
        view = _table().transform(
            (SIZE, SIZE), Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR, fillcolor=(70, 70, 75)
        )
        return np.asarray(view)

    def sensors(self) -> dict[str, np.ndarray]:
        return dict.fromkeys(JOINTS, self._joints)

    def suspend(self) -> Any:
        return self._joints

    def resume(self, episode: Any) -> None:
        self._joints = episode

    def demonstrate(self, seed: int) -> Demonstration:
        """Reaches of least jerk between random poses, with pauses, as a person makes with a leader arm."""
        rng, reach = np.random.default_rng(seed), 0.9 * np.array(LIMITS)
        self._joints = start = rng.uniform(-reach, reach)
        while True:
            end = rng.uniform(-reach, reach)
            if rng.random() < 0.3:  # a small correction
                end = start + rng.uniform(0.05, 0.3) * (end - start)
            steps = round(FPS * (rng.uniform(0.4, 0.8) + np.abs(end - start).max() / rng.uniform(60, 90)))
            for time in np.minimum(np.arange(-rng.integers(0, FPS // 2), steps + 1).clip(0) / steps, 1):
                action = start + (end - start) * time**3 * (10 - 15 * time + 6 * time**2)
                yield {"joints": self._joints}, action.astype(np.float32)
                self.step(action)
            start = end
