"""A model's named inputs in a dataset: choosing them, and reading them as the networks take them."""

from collections.abc import Sequence

import numpy as np

from wmrt.cores import cores
from wmrt.data.dataset import ACTION, PIXELS, Dataset, Spellings
from wmrt.data.joined import JoinedDataset
from wmrt.data.prefetch import prefetch
from wmrt.data.statistics import finite_rows, moments
from wmrt.errors import Error
from wmrt.spec import MAX_INPUTS, Spec, Vector

READERS = min(cores(), 8)  # threads that read frames
MEMORY_BYTES = 1 << 30  # frames that fit in this, at the model's size, are decoded once and kept


def choose_inputs(dataset: Dataset, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The cameras and the sensor vectors among `names`.

    With none: `pixels`, or else every camera, and a LeRobot set's state.
    """
    if not names:
        sensors = [dataset.state] if dataset.state else []
        if dataset.excluded_cameras and not dataset.cameras:
            name, reason = next(iter(dataset.excluded_cameras.items()))
            raise Error(
                f"{dataset.path} has no usable camera: {name!r} is left out. {reason} "
                "To train without a camera, name the sensors with --input."
            )
        if dataset.cameras or not sensors:
            dataset.camera_shape()
        return [PIXELS] if dataset.find(PIXELS) else dataset.cameras[: MAX_INPUTS - len(sensors)], sensors
    columns = [dataset.require(name) for name in names]
    if len(set(columns)) < len(columns) or len(columns) > MAX_INPUTS or dataset.find(ACTION) in columns:
        raise Error(
            f"Name up to {MAX_INPUTS} inputs, each once, and not the actions; got {', '.join(names)}."
        )
    cameras = [name for name, column in zip(names, columns, strict=True) if dataset.holds_images(column)]
    return cameras, [name for name in names if name not in cameras]


def align_dataset(dataset: Dataset, spec: Spec) -> Dataset:
    """Return `dataset` as a model reads it.

    Args:
        dataset: Any dataset.
        spec: The model's spec.

    Returns:
        The episodes that are intact in the model's inputs, with the dimensions of the actions and sensors in
        the model's order. This is `dataset` itself where nothing changes.

    Raises:
        Error: The dataset and the model give the dimensions of a column different names.
    """
    dataset = dataset.select_inputs(spec.inputs)
    order = {}
    for spellings, expected in [(ACTION, spec.action_names), *spec.sensor_names.items()]:
        column = dataset.find(spellings)
        if column and expected and dataset.get_dimension_names(column) not in (None, expected):
            order[column] = expected
    if not order:
        return dataset
    aligned = JoinedDataset([dataset], order)
    for column in order:
        aligned.column(column)
    return aligned


def vector_of(dataset: Dataset, column: Spellings, episodes: np.ndarray) -> Vector:
    """A column's statistics over `episodes`."""
    name = column if isinstance(column, str) else dataset.require(column)
    what = f"values in column {name!r} of {dataset.path}"
    mean, std = moments(finite_rows(dataset.sound_vectors(column)[dataset.starts(0, episodes)], what))
    return Vector(name=name, mean=mean.tolist(), std=std.tolist())


def normalised(dataset: Dataset, vector: Vector) -> np.ndarray:
    """(rows, vector.dim), with NaN for what is missing or wild."""
    values = dataset.sound_vectors(vector.name)
    if values.shape[1] != vector.dim:
        raise Error(
            f"{vector.name!r} has {values.shape[1]} values in {dataset.path}, and {vector.dim} in the model."
        )
    return vector.normalise(values)


def camera_columns(dataset: Dataset, cameras: Sequence[str]) -> list[str]:
    """Each camera's column. A model of one camera reads a dataset of one, whatever they call it."""
    if len(cameras) == len(dataset.cameras) == 1 and dataset.find(cameras[0]) not in dataset.excluded_cameras:
        return dataset.cameras
    return [dataset.require(camera) for camera in cameras]


class Inputs:
    """A spec's inputs at any rows. Frames are kept if they fit in `memory` bytes."""

    def __init__(self, dataset: Dataset, spec: Spec, memory: int = MEMORY_BYTES, few: bool = False) -> None:
        """With `few`, a dataset of videos does not first decode them all."""
        self.dataset, self.frame_shape, self._size = dataset, spec.frame_shape, spec.architecture.image_size
        self._cameras = camera_columns(dataset, spec.cameras)
        readings = [normalised(dataset, vector) for vector in spec.vectors]
        self.vectors = np.concatenate([np.empty((dataset.rows, 0), np.float32), *readings], axis=1)
        self.kept: np.ndarray | None = None
        self.read(dataset.offsets[:1])  # refuse unusable frames at once
        quick = [not few and dataset.prepare(camera, self._size) for camera in self._cameras]
        self.quick = all(quick)  # whether frames come about as quickly as from memory
        rows = np.arange(dataset.rows) if dataset.stride == 1 else dataset.pictured()
        if not (few or self.quick) and len(rows) * np.prod(self.frame_shape) <= memory:
            kept = np.empty((len(rows), *self.frame_shape), np.uint8)
            parts = [slice(start, start + 1024) for start in range(0, len(rows), 1024)]
            list(prefetch(lambda part: self.read(rows[part], kept[part]), parts, READERS))
            self.kept, self.quick = kept, True

    def read(self, rows: np.ndarray, out: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The frames, written into `out` if it is given, and the normalised vectors."""
        out = np.empty((*rows.shape, *self.frame_shape), np.uint8) if out is None else out
        if self.kept is not None:
            self.kept.take(self.dataset.frame_numbers(rows), 0, out, "clip")  # the default mode copies twice
        elif len(self._cameras) == 1:
            self.dataset.frames(rows, self._size, out, self._cameras[0])
        else:
            for index, camera in enumerate(self._cameras):
                out[..., index, :, :, :] = self.dataset.frames(rows, self._size, camera=camera)
        return out, self.vectors[rows]
