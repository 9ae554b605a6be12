"""A LeRobot directory as a dataset of its intact episodes."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from wmrt.cores import cores
from wmrt.data import arrow
from wmrt.data.boundaries import set_episodes
from wmrt.data.columns import DEPTH, Column, has_image_size, image_shape
from wmrt.data.dataset import ACTION, Dataset, log_warnings
from wmrt.data.frame_cache import load_frames
from wmrt.data.lerobot.cameras import (
    Camera,
    TableCamera,
    VideoCamera,
    choose_default_cameras,
    find_unreadable_cameras,
)
from wmrt.data.lerobot.meta import INFO, Info, read_episodes, read_info
from wmrt.data.lerobot.names import concatenate_groups, parse_dimension_names
from wmrt.data.lerobot.rows import EpisodeRows, find_episode_rows, format_failures
from wmrt.data.lerobot.storage import FileStorage, Storage
from wmrt.data.prefetch import prefetch
from wmrt.errors import Error
from wmrt.images import resize

STATE = ("observation.state", "state")
PART_BYTES = 32 << 20  # of frames that one thread decodes at a time
MAX_RATE_ERROR = 0.1  # between `fps` and the timestamps, before it is reported

log = logging.getLogger(__name__)


def _open_storage(directory: Path, info: Info) -> Storage:
    if info.storage_format in (None, "lerobot"):
        return FileStorage(directory, has_shared_files=info.major_version == 3)
    if info.storage_format == "lance":
        from wmrt.data.lerobot.lance_storage import LanceStorage  # slow to import

        return LanceStorage(directory, info)
    raise Error(
        f"{directory / INFO} has storage_format {info.storage_format!r}; wmrt reads 'lerobot' and 'lance'."
    )


class LeRobotDataset(Dataset):
    format = "lerobot"

    def __init__(self, path: Path, inputs: Sequence[str] = ()) -> None:
        """Keep the episodes that have their rows, and frames of the cameras among `inputs`.

        With no `inputs`, the cameras are those of `choose_default_cameras`.
        """
        super().__init__(path)
        info = read_info(path)
        self.fps = info.fps
        self._inputs = tuple(inputs)
        self._storage = _open_storage(path, info)
        self._decoded: dict[tuple[str, int | None], np.ndarray] = {}
        self._joined_columns: dict[str, list[str]] = {}
        listed, self.warnings = read_episodes(path, info)
        self._intact, row_warnings = find_episode_rows(self._storage, listed, info.major_version == 3)
        self.warnings += row_warnings
        self._require_episodes(self._intact)
        self._describe_columns(info)
        self._cameras: dict[str, Camera] = {}
        for name in self._list_table_cameras(info):
            self._cameras[name] = TableCamera(name, self._storage, path, self._intact)
        for name in info.get_feature_names("video"):
            self._cameras[name] = VideoCamera(name, self._storage, info, listed, self._intact)
        self.columns |= {name: camera.column for name, camera in self._cameras.items()}
        self._join_columns(ACTION)
        self._join_columns(STATE)
        self.state = self.find(STATE)
        self._select_episodes()
        self._check_frame_rate(info.fps)

    def __reduce__(self) -> Any:
        return type(self), (self.path, self._inputs), {"task": self.task}

    def _require_episodes(self, episodes: list[EpisodeRows]) -> None:
        if not episodes:
            raise Error(
                " ".join(
                    [f"{self.path} holds no whole episode.", *self.warnings[:2], *self.warnings[2:][-1:]]
                )
            )

    def _describe_columns(self, info: Info) -> None:
        first = self._intact[0].parts[0]
        names = self._storage.read_column_names(first.path)
        encoded = [*info.get_feature_names("image"), *info.get_feature_names("video")]
        table = self._storage.read_table(
            first.path, [name for name in names if name not in encoded], first.rows
        )
        self.columns = {name: arrow.describe(table[name]) for name in table.column_names}
        self._camera_errors = find_unreadable_cameras(self.path, info, self.columns)
        for name, feature in info.features.items():
            column = self.columns.get(name)
            if name in self._camera_errors:
                self.columns[name] = Column((), "text")
            elif column and column.dtype != "text":
                self._dimension_names[name] = parse_dimension_names(feature.names, column.shape)
                is_image = feature.is_depth_map or "image" in name or "depth" in name
                if is_image and column.dtype != "uint8" and has_image_size(column.shape):
                    self.columns[name] = Column(column.shape, DEPTH)

    def _list_table_cameras(self, info: Info) -> list[str]:
        undeclared = [
            name
            for name, column in self.columns.items()
            if column.dtype == "uint8" and image_shape(column.shape)
        ]
        return [*undeclared, *info.get_feature_names("image")]

    def _join_columns(self, spellings: tuple[str, ...]) -> None:
        """Some sets keep `action` as `action.arm`, `action.gripper` and so on."""
        if self.find(spellings):
            return
        parts = []
        groups = {}
        for name, column in self.columns.items():
            prefix = next((f"{base}." for base in spellings if name.startswith(f"{base}.")), None)
            if prefix and column.dtype not in ("text", DEPTH) and name not in self._cameras:
                group = name.removeprefix(prefix)
                size = math.prod(column.shape)
                default_names = [group] if size == 1 else [f"{group}.{index}" for index in range(size)]
                groups[name if group in groups else group] = self._dimension_names.get(name) or default_names
                parts.append(name)
        if parts:
            dimension_names = concatenate_groups(groups)
            self._joined_columns[spellings[0]] = parts
            self._dimension_names[spellings[0]] = dimension_names
            self.columns[spellings[0]] = Column((len(dimension_names),), "float32")
            log.info("%r is these columns, joined: %s.", spellings[0], ", ".join(parts))

    def _get_failures(self, inputs: Sequence[str]) -> dict[int, str]:
        """Return, by episode index, why a camera that `inputs` need has no frames."""
        cameras = [camera for camera in self._cameras.values() if camera.column.dtype != DEPTH]
        if inputs:
            names = {self.find(name) for name in inputs}
            if None in names and len(cameras) == 1:  # a model of one camera may call it by another name
                names.add(cameras[0].name)
            cameras = [camera for camera in cameras if camera.name in names]
        else:
            cameras = choose_default_cameras(cameras, len(self._intact))
        return {index: reason for camera in cameras for index, reason in camera.failures.items()}

    def _select_episodes(self) -> None:
        self._failures = self._get_failures(self._inputs)
        by_reason = defaultdict(list)
        for index, reason in sorted(self._failures.items()):
            by_reason[reason].append(index)
        self.warnings += format_failures(by_reason)
        self._episodes = [rows for rows in self._intact if rows.episode.episode_index not in self._failures]
        self._require_episodes(self._episodes)
        lengths = np.array([rows.length for rows in self._episodes])
        set_episodes(self, lengths, lengths.cumsum() - lengths, int(lengths.sum()))
        for name, camera in self._cameras.items():
            if incomplete := sorted(camera.failures.keys() - self._failures.keys()):
                self._camera_errors[name] = (
                    f"It has no frames for {len(incomplete)} of {len(lengths)} episodes. "
                    f"{camera.failures[incomplete[0]]}"
                )

    def select_inputs(self, names: Sequence[str]) -> Dataset:
        if not names or self._get_failures(names).keys() == self._failures.keys():
            return self
        selected = LeRobotDataset(self.path, names)
        selected.sources = self.sources
        selected.task = self.task
        log.info("%s has %d episodes with the inputs %s.", self.path, len(selected.lengths), ", ".join(names))
        log_warnings([warning for warning in selected.warnings if warning not in self.warnings])
        return selected

    def _check_frame_rate(self, fps: float) -> None:
        times = [rows.timestamps for rows in self._episodes]
        intervals = np.concatenate(
            [np.empty(0), *(np.diff(values) for values in times if values is not None)]
        )
        interval = np.median(intervals) if len(intervals) else 1 / fps
        if abs(interval * fps - 1) > MAX_RATE_ERROR:
            self.warnings.append(
                f"The timestamps of {self.path} advance by {interval:.3g} a step, but fps={fps:g} means "
                f"{1 / fps:.3g} s. wmrt uses fps, so correct it in {INFO} if it is wrong."
            )

    def _find_interrupted_rows(self) -> np.ndarray:
        interrupted = [np.empty(0, np.int64)]
        for offset, rows in zip(self.offsets, self._episodes, strict=True):
            if rows.frame_indices is not None and rows.length > 2:
                steps = np.diff(rows.frame_indices)
                interrupted.append(offset + np.flatnonzero(steps > 1.5 * max(np.median(steps), 1)))
        return np.concatenate(interrupted)

    def _read_column(self, name: str) -> np.ndarray:
        if name in self._joined_columns:
            return np.concatenate([self.vectors(part) for part in self._joined_columns[name]], 1)
        arrays = []
        path = None
        for part in (part for rows in self._episodes for part in rows.parts):
            if part.path != path:
                path = part.path
                values = arrow.numbers(self._storage.read_table(path, [name])[name])
            arrays.append(values[part.rows])
        return np.concatenate(arrays)

    def _decode_frames(self, camera: str, size: int | None, rows: np.ndarray) -> np.ndarray:
        """Return the frames of some ascending rows of one episode."""
        episodes, steps = self.locate(rows)
        frames = self._cameras[camera].read_frames(self._episodes[episodes[0]], steps)
        return np.stack([resize(frame, size) if size else frame for frame in frames])

    def _split_by_episode(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, np.flatnonzero(np.diff(self.locate(rows)[0])) + 1)

    def _decode_all_frames(self, camera: str, size: int) -> Iterator[np.ndarray]:
        part_rows = max(1, PART_BYTES // (3 * size**2))
        parts = [
            rows[start : start + part_rows]
            for rows in self._split_by_episode(np.arange(self.rows))
            for start in range(0, len(rows), part_rows)
        ]
        return prefetch(partial(self._decode_frames, camera, size), parts, min(cores(), 8))

    def prepare(self, camera: str, size: int) -> bool:
        """Decode every frame once, into the frame cache."""
        camera = self._camera(camera)
        self.camera_shape(camera)
        if (camera, size) not in self._decoded:
            version = self._cameras[camera].get_version(self._episodes)
            key = sha256(repr((camera, version)).encode()).hexdigest()[:16]
            decode = partial(self._decode_all_frames, camera, size)
            self._decoded[camera, size] = load_frames(key, (self.rows, size, size, 3), decode, camera)
        return True

    def _fill_frames(self, camera: str, rows: np.ndarray, size: int | None, out: np.ndarray) -> None:
        if (camera, size) in self._decoded:
            self._decoded[camera, size].take(rows, 0, out, "clip")  # the default mode copies twice
        elif len(rows):
            distinct, inverse = np.unique(rows, return_inverse=True)
            parts = [self._decode_frames(camera, size, part) for part in self._split_by_episode(distinct)]
            out[:] = np.concatenate(parts)[inverse]

    def _read_frames(self, name: str, rows: np.ndarray, out: np.ndarray) -> None:
        self._fill_frames(name, rows, None, out)

    def close(self) -> None:
        self._decoded.clear()
