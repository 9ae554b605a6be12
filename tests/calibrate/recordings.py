"""Synthetic recordings of small robots, and untrained models that are calibrated on them."""

from dataclasses import replace
from tempfile import mkdtemp

import numpy as np

from tests.models import tiny_checkpoint
from wmrt import Writer
from wmrt.calibrate import calibrated
from wmrt.data import open_dataset
from wmrt.data.inputs import vector_of

EPISODE_COUNT = 16
STEP_COUNT = 60


def make_curves(seed, dim, low=-1.0, high=1.0):
    """Return smooth random curves within `low` and `high`, (episodes, steps, dim)."""
    rng = np.random.default_rng(seed)
    frequencies = rng.uniform(0.02, 0.16, (2, EPISODE_COUNT, 1, dim))
    phases = rng.uniform(0, 7, frequencies.shape)
    waves = np.sin(frequencies * np.arange(STEP_COUNT)[:, None] + phases).mean(0)
    return low + (high - low) * (waves + 1) / 2


def simulate_servo(targets, gain=0.4):
    """Return the readings of first-order servos. Each is taken before that step's target applies."""
    readings = targets.copy()
    for step in range(1, targets.shape[1]):
        readings[:, step] = readings[:, step - 1] + gain * (targets[:, step - 1] - readings[:, step - 1])
    return readings


def integrate(velocities, scale=0.04):
    starts = np.random.default_rng(9).uniform(-0.5, 0.5, (len(velocities), 1, velocities.shape[2]))
    return starts + scale * (velocities.cumsum(1) - velocities)


def render(positions):
    """Return a spot at `positions`, (..., 2), on a background whose corners differ, (..., 16, 16, 3)."""
    y, x = np.mgrid[-1.3:1.3:16j, -1.3:1.3:16j]
    offsets = np.stack([x, y], -1) - np.asarray(positions)[..., None, None, :]
    spot = np.exp(-np.square(offsets).sum(-1, keepdims=True) / 0.3)
    background = np.stack([84 + 9 * x, 80 + 6 * y, 78 + 6 * x * y], -1)
    return (background + 60 * spot).astype(np.uint8)


def write_dataset(actions, visible=None, names=None, **sensors):
    """Return a dataset with a camera on `visible`. `names` has the dimension names of some columns."""
    columns = {"action": actions, **sensors}
    if visible is not None:
        columns["pixels"] = render(visible)
    path = f"{mkdtemp()}/recordings.h5"
    with Writer(path, fps=30) as writer:
        for episode in range(len(actions)):
            writer.add({name: values[episode] for name, values in columns.items()})
    dataset = open_dataset(path)
    dataset.get_dimension_names = {column: tuple(x.split()) for column, x in (names or {}).items()}.get
    return dataset


def calibrate(dataset, action_types=None, sensors=("state",)):
    """Return an untrained checkpoint that reads `sensors` and any camera of `dataset`."""
    vectors = tuple(vector_of(dataset, name, None) for name in sensors)
    checkpoint = tiny_checkpoint(
        actions=dataset.action_space(), cameras=tuple(dataset.cameras), vectors=vectors
    )
    training = {"recipe": {"data": {"action_types": action_types}}}
    return calibrated(replace(checkpoint, training=training), dataset)
