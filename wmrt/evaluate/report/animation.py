"""Animations of episodes, each beside its goal."""

import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from wmrt.evaluate.data import EvaluationData
from wmrt.evaluate.simulation import Simulation
from wmrt.images import resize

SIDE, BAR, GAP = 192, 18, 6
STEP_MS, PAUSE_MS = 80, 900
INK, PAPER, SUCCESS, FAILURE = (40, 40, 40), (255, 255, 255), (20, 130, 60), (190, 40, 40)


class Episode(NamedTuple):
    """An episode to show: enough to run it again."""

    state: np.ndarray
    goal_state: np.ndarray
    goal: np.ndarray  # pose
    actions: np.ndarray


def episodes_of(
    eval_data: EvaluationData, rows: np.ndarray, goals: np.ndarray, actions: Iterable[ArrayLike]
) -> list[Episode]:
    parts = zip(eval_data.states(rows), eval_data.states(goals), eval_data.poses(goals), actions, strict=True)
    return [
        Episode(state, goal_state, goal, np.asarray(taken, np.float32))
        for state, goal_state, goal, taken in parts
    ]


def animate(simulation: Simulation, shown: Sequence[Episode]) -> bytes:
    """A GIF with a column for each episode, until it succeeds, above its goal."""
    cheap = simulation.render == simulation.task.renders[-1]
    stride = 1 if cheap else 5  # a costly frame takes a fifth of a second
    films = [_film(simulation, episode, stride) for episode in shown]
    pages = []
    for index in range(max(map(len, films))):
        page = Image.new("RGB", (len(films) * (SIDE + GAP) - GAP, 2 * (SIDE + BAR)), PAPER)
        for column, film in enumerate(films):
            page.paste(film[min(index, len(film) - 1)], (column * (SIDE + GAP), 0))
        pages.append(page)
    return gif(pages, STEP_MS * stride)


def gif(pages: Sequence[Image.Image], page_ms: int) -> bytes:
    palette = pages[-1].quantize(255, Image.Quantize.FASTOCTREE)
    first, *rest = (page.quantize(palette=palette, dither=Image.Dither.NONE) for page in pages)
    durations = [page_ms] * len(rest) + [PAUSE_MS]
    stream = io.BytesIO()
    first.save(stream, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return stream.getvalue()


def _film(simulation: Simulation, episode: Episode, stride: int) -> list[Image.Image]:
    simulator = simulation.simulator
    simulator.restore(episode.goal_state)
    backdrop = Image.new("RGB", (SIDE, 2 * (SIDE + BAR)), PAPER)
    _draw(backdrop, SIDE + BAR, simulator.render(), "goal", INK)

    def shot(text: str, colour: tuple[int, int, int]) -> Image.Image:
        return _draw(backdrop.copy(), 0, simulator.render(), text, colour)

    simulator.restore(episode.state)
    film = [shot("start", INK)]
    for step, action in enumerate(episode.actions, 1):
        main_metric = next(iter(simulation.task.reached(simulator.step(action), episode.goal).values()))
        if main_metric.any():
            return [*film, shot(f"reached at step {step}", SUCCESS)]
        if step % stride == 0:
            film.append(shot(f"step {step}", INK))
    return [*film, shot(f"not reached in {len(episode.actions)} steps", FAILURE)]


def _draw(page: Image.Image, top: int, frame: np.ndarray, text: str, colour: tuple[int, ...]) -> Image.Image:
    page.paste(Image.fromarray(resize(frame, SIDE)), (0, top + BAR))
    ImageDraw.Draw(page).text((2, top + 2), text, colour, font_size=12)
    return page
