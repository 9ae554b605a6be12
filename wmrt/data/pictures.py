"""A fingerprint of the pictures that a model learnt from. No frame can be made from it.

It has two parts. The typical colour of each sixteenth of the picture can be compared with any frames. Where
the data is from a simulator, a few probes can be compared far more finely: each is a state, and random
projections of its frame, which tell how far off a new drawing of that state is.
"""

from collections.abc import Callable

import numpy as np

from wmrt.data.dataset import Dataset
from wmrt.data.inputs import camera_columns
from wmrt.errors import Error
from wmrt.images import resize
from wmrt.spec import Pictures, Probe, Spec
from wmrt.tasks import Task

SIDE, CELLS = 32, 4
FRAMES, PROBES, PROJECTIONS = 64, 5, 24
# Of 255. JPEG, resizing and a stale physics step stay well under these.
PROBE_TOLERANCE, LEAST_COLOUR_TOLERANCE = 4.0, 8.0


def spread_rows(dataset: Dataset, count: int, episodes: np.ndarray | None = None) -> np.ndarray:
    rows = dataset.pictured(0, episodes)
    return np.sort(np.random.default_rng(0).choice(rows, min(count, len(rows)), replace=False))


def _colours(frames: np.ndarray) -> np.ndarray:
    cells = resize(frames, SIDE).reshape(-1, CELLS, SIDE // CELLS, CELLS, SIDE // CELLS, 3)
    return cells.mean((2, 4)).reshape(len(cells), -1)


def _project(frames: np.ndarray) -> np.ndarray:
    """The root mean square of a difference of projections is about that of the difference of the frames."""
    size = SIDE * SIDE * 3
    bits = np.random.Philox(key=0).random_raw(PROJECTIONS * size) >> 63  # a stream that NumPy never changes
    return resize(frames, SIDE).reshape(-1, size) @ (2.0 * bits - 1).reshape(size, PROJECTIONS) / size**0.5


def fingerprint(dataset: Dataset, camera: str, task: Task | None, episodes: np.ndarray | None) -> Pictures:
    rows = spread_rows(dataset, FRAMES, episodes)
    frames = dataset.frames(rows, SIDE, camera=camera)
    colours = _colours(frames)
    typical, probes = np.median(colours, axis=0), []
    if task and all(map(dataset.find, task.state_columns)):
        states = np.concatenate(
            [dataset.column(x)[rows].reshape(len(rows), -1) for x in task.state_columns], 1
        )
        sound = np.flatnonzero(np.isfinite(states).all(1))
        for index in sound[:: max(1, len(sound) // PROBES)][:PROBES]:
            probes.append(
                Probe(state=states[index].tolist(), projections=_project(frames[index])[0].round(1).tolist())
            )
    spread = float(np.median(abs(colours - typical).mean(1)))
    size = min(dataset.camera_shape(camera)[0], 2048)
    return Pictures(
        size=size, colours=typical.round(1).tolist(), spread=round(spread, 2), probes=tuple(probes)
    )


def colour_mismatch(pictures: Pictures, frames: np.ndarray) -> float | None:
    """How far the typical colours of `frames` are from the fingerprint's, if that is too far."""
    error = float(abs(np.median(_colours(frames), axis=0) - pictures.colours).mean())
    return error if error > max(LEAST_COLOUR_TOLERANCE, 2 * pictures.spread) else None


def probe_mismatch(pictures: Pictures, draw: Callable[[np.ndarray], np.ndarray]) -> float | None:
    """How far the frames that `draw` makes of the probes' states are from the originals, if too far."""
    drawn = _project(draw(np.array([probe.state for probe in pictures.probes])))
    gaps = drawn - [probe.projections for probe in pictures.probes]
    error = float(np.median(np.sqrt(np.square(gaps).mean(1))))
    return error if error > PROBE_TOLERANCE else None


def require_like(spec: Spec, dataset: Dataset) -> None:
    """Refuse data for further training whose pictures are unlike those that the model has learnt from."""
    for camera, column in zip(spec.cameras, camera_columns(dataset, spec.cameras), strict=True):
        frames = dataset.frames(spread_rows(dataset, FRAMES), SIDE, camera=column)
        if error := camera in spec.pictures and colour_mismatch(spec.pictures[camera], frames):
            raise Error(
                f"The model learnt from other pictures than {dataset.path} holds (they differ by {error:.1f} "
                "of 255). Pass the data that it was trained on."
            )
