"""Collected episodes as a LeRobot v3.0 dataset, the way a robot's recordings come."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from av.video.frame import PictureType

from wmrt.data.lerobot.meta import DATA_TEMPLATES, INFO, VIDEO_TEMPLATES
from wmrt.data.lerobot.statistics import (
    compute_column_statistics,
    compute_histograms,
    compute_image_statistics,
)
from wmrt.tasks import Task

FILES_PER_CHUNK = 1000
MAX_FILE_MB = 100  # once the table or a video reaches this size, the next episode starts new files

_STATE = "observation.state"
_EPISODES_PATH = "meta/episodes/chunk-000/file-000.parquet"
_ENCODER_OPTIONS = {"crf": "18", "preset": "veryfast", "g": "30", "forced-idr": "1"}

Arrays = Mapping[str, np.ndarray]


def _prepare_path(directory: Path, name: str) -> Path:
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _build_table(columns: Arrays) -> pa.Table:
    arrays = {
        name: pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        if values.size > len(values)
        else values.ravel()  # LeRobot stores a feature of shape (1,) as a scalar
        for name, values in columns.items()
    }
    return pa.table(arrays)


class _VideoWriter:
    """One camera's MP4 file, to which episodes are appended."""

    def __init__(self, path: Path, fps: float, height: int, width: int) -> None:
        self._container = av.open(path, "w")
        self._stream = self._container.add_stream("h264", Fraction(fps).limit_denominator(), _ENCODER_OPTIONS)
        self._stream.codec_context.height = height
        self._stream.codec_context.width = width
        self.byte_count = 0

    def append(self, frames: np.ndarray) -> None:
        for index, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(array, "rgb24")
            if index == 0:
                frame.pict_type = PictureType.I  # no episode is predicted from another
            packets = self._stream.encode(frame)
            self.byte_count += sum(packet.size for packet in packets)
            self._container.mux(packets)

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())


class _FileGroup:
    """A table and a video for each camera, which hold the same episodes."""

    def __init__(self, directory: Path, index: int, fps: float) -> None:
        self._directory = directory
        self._fps = fps
        self._location = {"chunk_index": index // FILES_PER_CHUNK, "file_index": index % FILES_PER_CHUNK}
        self._files = ExitStack()
        self._table: pq.ParquetWriter | None = None
        self._videos: dict[str, _VideoWriter] = {}
        self._row_count = 0
        self._table_bytes = 0

    @property
    def is_full(self) -> bool:
        sizes = [self._table_bytes, *(video.byte_count for video in self._videos.values())]
        return max(sizes) >= MAX_FILE_MB * 2**20

    def append(self, columns: Arrays, videos: Arrays) -> dict[str, Any]:
        """Write an episode, and return the fields of its metadata that locate it."""
        table = _build_table(columns)
        if self._table is None:
            path = _prepare_path(self._directory, DATA_TEMPLATES[3].format(**self._location))
            self._table = pq.ParquetWriter(path, table.schema)
            self._files.enter_context(self._table)
            for name, frames in videos.items():
                path = _prepare_path(
                    self._directory, VIDEO_TEMPLATES[3].format(video_key=name, **self._location)
                )
                writer = _VideoWriter(path, self._fps, *frames.shape[1:3])
                self._videos[name] = self._files.enter_context(closing(writer))
        self._table.write_table(table)
        fields: dict[str, Any] = {f"data/{key}": value for key, value in self._location.items()}
        for name, frames in videos.items():
            self._videos[name].append(frames)
            fields |= {f"videos/{name}/{key}": value for key, value in self._location.items()}
            fields[f"videos/{name}/from_timestamp"] = self._row_count / self._fps
            fields[f"videos/{name}/to_timestamp"] = (self._row_count + len(table)) / self._fps
        self._row_count += len(table)
        self._table_bytes += table.nbytes
        return fields

    def close(self) -> None:
        self._files.close()


def _build_columns(task: Task, episode: Arrays, episode_index: int, first_row: int) -> dict[str, np.ndarray]:
    steps = np.arange(len(episode["action"]) - 1)
    return {
        _STATE: np.concatenate([episode[name][:-1] for name in task.sensors], 1, dtype=np.float32),
        "action": episode["action"][:-1],
        "timestamp": (steps / _get_json_fps(task)).astype(np.float32),
        "frame_index": steps,
        "episode_index": np.full_like(steps, episode_index),
        "index": first_row + steps,
        "task_index": np.zeros_like(steps),
    }


def _describe_features(task: Task, columns: Arrays, videos: Arrays) -> dict[str, dict[str, Any]]:
    features: dict[str, dict[str, Any]] = {
        name: {"dtype": values.dtype.name, "shape": values.shape[1:] or (1,), "names": None}
        for name, values in columns.items()
    }
    has_positions = set(task.action_types) == {"position"} if task.action_types else task.absolute_actions
    if has_positions and columns[_STATE].shape == columns["action"].shape:
        joint_names = [f"joint_{index + 1}.pos" for index in range(columns["action"].shape[1])]
        features["action"]["names"] = joint_names
        features[_STATE]["names"] = joint_names
    for name, frames in videos.items():
        height, width, channels = frames.shape[1:]
        encoding = {"codec": "h264", "pix_fmt": "yuv420p", "fps": _get_json_fps(task)}
        encoding |= {"height": height, "width": width, "channels": channels}
        features[name] = {
            "dtype": "video",
            "shape": frames.shape[1:],
            "names": ["height", "width", "channels"],
            "info": {f"video.{key}": value for key, value in encoding.items()}
            | {"is_depth_map": False, "has_audio": False},
        }
    return features


def _get_json_fps(task: Task) -> float:
    """LeRobot's `fps` is an integer."""
    assert task.fps is not None
    return int(task.fps) if task.fps == int(task.fps) else task.fps


def _write_tasks(directory: Path, task: Task) -> None:
    """LeRobot reads this table with pandas, and expects the task's text as its index."""
    columns = [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ]
    metadata = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})}
    table = pa.table({"task_index": [0], "task": [task.name]}, metadata=metadata)
    pq.write_table(table, _prepare_path(directory, "meta/tasks.parquet"))


def write(folder: Path, task: Task, episodes: Iterable[Arrays]) -> None:
    """Write `episodes` as a LeRobot v3.0 dataset.

    Args:
        folder: The dataset's directory.
        task: A task with `fps` and `sensors`. The sensors, joined, become `observation.state`.
        episodes: At least one episode. The last row of each has no action, and is dropped.
    """
    fps = _get_json_fps(task)
    records = []
    all_columns = defaultdict(list)
    all_histograms: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((3, 256), np.int64))
    row_count = 0
    groups: list[_FileGroup] = []
    with ExitStack() as open_files:
        for episode_index, episode in enumerate(episodes):
            if not groups or groups[-1].is_full:
                open_files.close()
                groups.append(open_files.enter_context(closing(_FileGroup(folder, len(groups), fps))))
            columns = _build_columns(task, episode, episode_index, row_count)
            videos = {f"observation.images.{name}": episode[name][:-1] for name in task.cameras}
            length = len(columns["action"])
            record = {"episode_index": episode_index, "tasks": [task.name], "length": length}
            record |= {"dataset_from_index": row_count, "dataset_to_index": row_count + length}
            record |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
            record |= groups[-1].append(columns, videos)
            statistics = {}
            for name, values in columns.items():
                statistics[name] = compute_column_statistics(values)
                all_columns[name].append(values)
            for name, frames in videos.items():
                histograms = compute_histograms(frames)
                statistics[name] = compute_image_statistics(histograms, length)
                all_histograms[name] += histograms
            for name, feature_statistics in statistics.items():
                record |= {f"stats/{name}/{key}": value for key, value in feature_statistics.items()}
            records.append(record)
            row_count += length
    pq.write_table(pa.Table.from_pylist(records), _prepare_path(folder, _EPISODES_PATH))
    _write_tasks(folder, task)
    statistics = {
        name: compute_column_statistics(np.concatenate(parts)) for name, parts in all_columns.items()
    }
    statistics |= {
        name: compute_image_statistics(counts, row_count) for name, counts in all_histograms.items()
    }
    (folder / "meta/stats.json").write_text(json.dumps(statistics, indent=2))
    info = {
        "codebase_version": "v3.0",
        "robot_type": task.name,
        "fps": fps,
        "total_episodes": len(records),
        "total_frames": row_count,
        "total_tasks": 1,
        "splits": {"train": f"0:{len(records)}"},
        "chunks_size": FILES_PER_CHUNK,
        "data_files_size_in_mb": MAX_FILE_MB,
        "video_files_size_in_mb": MAX_FILE_MB,
        "data_path": DATA_TEMPLATES[3],
        "video_path": VIDEO_TEMPLATES[3],
        "features": _describe_features(task, columns, videos),
    }
    (folder / INFO).write_text(json.dumps(info, indent=2))
