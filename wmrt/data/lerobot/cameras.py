"""A LeRobot dataset's cameras: which episodes each has frames for, and how to read them."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wmrt.data import arrow
from wmrt.data.columns import DEPTH, Column, encoded_column
from wmrt.data.lerobot.meta import INFO, Episode, Info, resolve_path
from wmrt.data.lerobot.pairing import find_frame_ranges, pair_frames
from wmrt.data.lerobot.rows import EpisodeRows
from wmrt.data.lerobot.storage import Storage
from wmrt.data.lerobot.video import Video, probe_video, read_frames
from wmrt.errors import Error, first_line
from wmrt.files import existing_file
from wmrt.images import convert_to_rgb, decode


class Camera(ABC):
    def __init__(self, name: str, storage: Storage) -> None:
        self.name = name
        self.column = Column((), "uint8")
        self.failures: dict[int, str] = {}  # by episode index: why the episode has no frames
        self._storage = storage

    @abstractmethod
    def read_frames(self, rows: EpisodeRows, steps: np.ndarray) -> Iterator[np.ndarray]:
        """Yield an episode's RGB frames at the ascending `steps`."""

    @abstractmethod
    def get_version(self, episodes: Sequence[EpisodeRows]) -> object:
        """Return a value whose `repr` changes whenever the frames of `episodes` do."""


class VideoCamera(Camera):
    """Frames in video files."""

    def __init__(
        self,
        name: str,
        storage: Storage,
        info: Info,
        listed: Sequence[Episode],
        episodes: Sequence[EpisodeRows],
    ) -> None:
        """`listed` also has the episodes whose rows are lost, since their frames are still in the videos."""
        super().__init__(name, storage)
        self._fps = info.fps
        self._frames: dict[int, tuple[Video, np.ndarray]] = {}  # by episode index
        intact = {rows.episode.episode_index: rows for rows in episodes}
        by_path = defaultdict(list)
        for episode in listed:
            if name in episode.videos:
                by_path[episode.videos[name].path].append(episode)
            elif episode.episode_index in intact:
                self.failures[episode.episode_index] = f"meta/episodes gives no video location for {name!r}."
        for path, sharing in by_path.items():
            self._pair_video(path, sharing, intact)
        if self._frames:
            video, _ = self._frames[min(self._frames)]
            is_depth = video.bit_depth > 8 and (video.is_grey or info.features[name].is_depth_map)
            self.column = Column(video.shape[:2], DEPTH) if is_depth else Column(video.shape, "uint8")

    def _pair_video(self, path: Path, sharing: list[Episode], intact: dict[int, EpisodeRows]) -> None:
        indices = [episode.episode_index for episode in sharing]
        try:
            video = probe_video(self._storage, path)
        except Error as error:
            self.failures |= {index: str(error) for index in indices if index in intact}
            return
        segments = [episode.videos[self.name] for episode in sharing]
        ranges = find_frame_ranges(video.times, segments, [episode.length for episode in sharing], self._fps)
        for index, segment, frame_range in zip(indices, segments, ranges, strict=True):
            if index not in intact:
                continue
            timestamps = intact[index].timestamps
            if timestamps is None:
                timestamps = np.arange(intact[index].length) / self._fps
            frames = pair_frames(video.times, frame_range, segment.start_seconds + timestamps, self._fps)
            if frames is None:
                self.failures[index] = (
                    f"{path} has {frame_range[1] - frame_range[0]} frames for {len(timestamps)} rows, "
                    "and no frame at the timestamp of some."
                )
            else:
                self._frames[index] = (video, frames)

    def read_frames(self, rows: EpisodeRows, steps: np.ndarray) -> Iterator[np.ndarray]:
        video, frames = self._frames[rows.episode.episode_index]
        return read_frames(self._storage, video, frames[steps])

    def get_version(self, episodes: Sequence[EpisodeRows]) -> object:
        pairs = [self._frames[rows.episode.episode_index] for rows in episodes]
        versions = {path: self._storage.get_version(path) for path in {video.path for video, _ in pairs}}
        return [(versions[video.path], frames.tobytes()) for video, frames in pairs]


class TableCamera(Camera):
    """Frames in a column: encoded images, the paths of image files, or uint8 arrays."""

    def __init__(self, name: str, storage: Storage, directory: Path, episodes: Sequence[EpisodeRows]) -> None:
        super().__init__(name, storage)
        self._directory = directory
        for rows in episodes:  # the first episode that has a frame gives the shape
            try:
                self.column = self._describe_column(rows)
                break
            except Error as error:
                self.failures[rows.episode.episode_index] = str(error)

    def _describe_column(self, rows: EpisodeRows) -> Column:
        part = rows.parts[0]
        values = self._storage.read_table(part.path, [self.name], part.rows[:1])[self.name]
        column = arrow.describe(values)
        if column.dtype == "text":
            column = encoded_column(self._read_encoded(values[0].as_py()))
        if column.dtype == "text":
            raise Error(f"{part.path} has no image in a format such as JPEG or PNG in {self.name!r}.")
        return column

    def _read_encoded(self, value: Any) -> bytes:
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str) and value:
            return existing_file(resolve_path(self._directory, value), "frame").read_bytes()
        return value if isinstance(value, bytes) else b""

    def read_frames(self, rows: EpisodeRows, steps: np.ndarray) -> Iterator[np.ndarray]:
        start = 0
        for part in rows.parts:
            part_steps = steps[(steps >= start) & (steps < start + len(part.rows))] - start
            start += len(part.rows)
            if not len(part_steps):
                continue
            values = self._storage.read_table(part.path, [self.name], part.rows[part_steps])[self.name]
            if arrow.holds_lists(values):
                yield from map(convert_to_rgb, arrow.numbers(values))
                continue
            for row, value in zip(part.rows[part_steps], values.to_pylist(), strict=True):
                try:
                    yield decode(self._read_encoded(value))
                except (OSError, ValueError) as error:
                    raise Error(
                        f"Cannot decode {self.name!r} in row {row} of {part.path}: {first_line(error)}"
                    ) from error

    def get_version(self, episodes: Sequence[EpisodeRows]) -> object:
        parts = [part for rows in episodes for part in rows.parts]
        versions = {path: self._storage.get_version(path) for path in {part.path for part in parts}}
        return [(versions[part.path], part.rows.tobytes()) for part in parts]


def find_unreadable_cameras(directory: Path, info: Info, columns: dict[str, Column]) -> dict[str, str]:
    """Return the reason for each feature that appears to be a camera, and is not declared as one."""
    reasons = {}
    for name, feature in info.features.items():
        column = columns.get(name)
        is_numeric = column is not None and column.dtype != "text"
        has_image_shape = isinstance(feature.shape, list) and len(feature.shape) == 3
        if feature.dtype in ("video", "image") or is_numeric or (column and feature.dtype == "string"):
            continue
        if has_image_shape or "image" in name or feature.info or feature.video_info:
            reasons[name] = (
                f"Its dtype in {directory / INFO} is {feature.dtype!r}, and must be 'video' or 'image'."
            )
    return reasons


def choose_default_cameras(cameras: Sequence[Camera], episode_count: int) -> list[Camera]:
    """Return the cameras to use where none is named.

    They are added in order of completeness. One is left out if it would cost over half of the episodes.
    """
    chosen: list[Camera] = []
    lost: set[int] = set()
    for camera in sorted(cameras, key=lambda camera: len(camera.failures)):
        remaining_count = episode_count - len(lost | camera.failures.keys())
        if remaining_count and (not chosen or 2 * remaining_count >= episode_count - len(lost)):
            chosen.append(camera)
            lost.update(camera.failures)
    return chosen
