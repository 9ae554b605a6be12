"""A two-axis stage, recorded under each kind of action, and untrained models calibrated on it."""

from dataclasses import replace
from functools import cache
from itertools import count
from tempfile import mkdtemp

import numpy as np

from tests.models import tiny_checkpoint
from wmrt import Writer
from wmrt.calibrate import calibrated
from wmrt.data import open_dataset
from wmrt.data.inputs import vector_of
from wmrt.data.split import new_split
from wmrt.export import bundle_of

FPS = 20
ACTION_TYPES = {"targets": "position", "steps": "delta", "mixed": "delta,delta,position"}


def observe(place):
    """A third axis never moves within an episode."""
    y, x = np.mgrid[-60:60:16j, -60:60:16j]
    glow = np.exp(-((x - place[0]) ** 2 + (y - place[1]) ** 2) / 900)
    return {
        "pixels": (60 + glow[..., None] * [190, 120, 20]).astype(np.uint8),
        "place": np.array(place, float),
    }


@cache
def recordings(kind):
    """`targets` with a lag, `steps`, or `mixed`: two steps and a button that stays as it was set."""
    rng, path = np.random.default_rng(0), f"{mkdtemp()}/{kind}.h5"
    with Writer(path, fps=FPS) as writer:
        for _ in range(30):
            waves = np.sin(np.arange(81)[:, None] * rng.uniform(0.03, 0.1, 2) + rng.uniform(0, 7, 2))
            targets = np.c_[rng.uniform(10, 45, 2) * waves, np.full(81, rng.uniform(100, 140))]
            places = [targets[0]]
            for target in targets[:-1]:
                places.append(places[-1] + 0.5 * (target - places[-1]))
            actions = targets[:-1] if kind == "targets" else np.diff(places, axis=0)
            if kind == "mixed":
                actions[:, 2] = np.where(np.arange(80) < rng.integers(80), -1, 1)
            seen = [observe(place) for place in places]
            writer.add({name: [each[name] for each in seen] for name in seen[0]} | {"action": actions})
    return open_dataset(path)


@cache
def checkpoint(kind, sensed=True):
    data = recordings(kind)
    vectors = (vector_of(data, "place", None),) if sensed else ()
    model = tiny_checkpoint(actions=data.action_space(), vectors=vectors, proposal=True)
    spec = model.spec.model_copy(update={"split": new_split(data, 0.2, 0)})
    return calibrated(replace(model, spec=spec), data, action_types=ACTION_TYPES[kind])


@cache
def bundle(kind, sensed=True):
    return bundle_of(checkpoint(kind, sensed)).with_control(replan_every=5)


def create_ticking_clock():
    """Return a clock that advances by one control step at each reading, so that every step is due."""
    ticks = count()
    return lambda: next(ticks) / FPS


def largest_jump(kind):
    return np.nanmax(abs(np.diff(recordings(kind).actions, axis=0)), 0)
