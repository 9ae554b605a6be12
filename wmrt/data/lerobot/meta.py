"""A LeRobot dataset's metadata: its features, and the files in which each episode is stored."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from wmrt.errors import Error, first_fault, first_line
from wmrt.files import existing_file

INFO = "meta/info.json"

# LeRobot's default path templates, by major version.
DATA_TEMPLATES = {
    2: "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    3: "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
}
VIDEO_TEMPLATES = {
    2: "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    3: "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}

_VERSION_PATTERN = re.compile(r"v?([23])(\.\d+)*")


class Feature(BaseModel):
    dtype: str
    shape: Any = None
    names: Any = None
    info: Any = None
    video_info: Any = None

    @property
    def is_depth_map(self) -> bool:
        sections = [section for section in (self.info, self.video_info) if isinstance(section, dict)]
        return any(section.get("is_depth_map") or section.get("video.is_depth_map") for section in sections)


class Info(BaseModel):
    codebase_version: str
    fps: float = Field(gt=0, allow_inf_nan=False)
    chunks_size: PositiveInt = 1000
    data_path: str | None = None
    video_path: str | None = None
    storage_format: str | None = None
    features: dict[str, Feature]

    @property
    def major_version(self) -> int:
        return int(self.codebase_version.removeprefix("v")[0])

    def get_feature_names(self, dtype: str) -> list[str]:
        return [name for name, feature in self.features.items() if feature.dtype == dtype]


class VideoSegment(NamedTuple):
    """An episode's part of a video file."""

    path: Path
    start_seconds: float = 0.0
    end_seconds: float | None = None


class Episode(NamedTuple):
    episode_index: int
    length: int
    data_path: Path  # as the metadata gives it, which may be stale
    videos: dict[str, VideoSegment]  # by camera; a camera is absent where the metadata has no location


def read_info(directory: Path) -> Info:
    path = existing_file(directory / INFO, "LeRobot description")
    try:
        info = Info.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        raise Error(f"{path} does not describe a LeRobot dataset: {first_fault(error)}.") from error
    except ValueError as error:
        raise Error(f"{path} is not JSON: {first_line(error)}") from error
    if not _VERSION_PATTERN.fullmatch(info.codebase_version):
        raise Error(f"{directory} is LeRobot {info.codebase_version}, and wmrt reads v2 and v3.")
    return info


def resolve_path(directory: Path, name: str) -> Path:
    """Return `name` under `directory`. Links are not followed, since the hub's cache is made of them."""
    relative = Path(os.path.normpath(name))
    if relative.anchor or relative.parts[:1] == ("..",):
        raise Error(f"{directory / INFO} names the path {name!r}, which leaves the dataset's folder.")
    return directory / relative


def _format_path(directory: Path, template: str, **fields: Any) -> Path:
    try:
        return resolve_path(directory, template.format(**fields))
    except (LookupError, ValueError, AttributeError, TypeError) as error:
        raise Error(
            f"{directory / INFO} has the path template {template!r}, which cannot be filled."
        ) from error


def format_video_path(directory: Path, info: Info, camera: str, **fields: int) -> Path:
    template = info.video_path or VIDEO_TEMPLATES[info.major_version]
    return _format_path(directory, template, video_key=camera, **fields)


def _parse_version_2(directory: Path, info: Info, record: dict[str, Any]) -> Episode:
    episode_index = int(record["episode_index"])
    fields = {"episode_index": episode_index, "episode_chunk": episode_index // info.chunks_size}
    videos = {
        camera: VideoSegment(format_video_path(directory, info, camera, **fields))
        for camera in info.get_feature_names("video")
    }
    data_path = _format_path(directory, info.data_path or DATA_TEMPLATES[2], **fields)
    return Episode(episode_index, int(record["length"]), data_path, videos)


def _parse_version_3(directory: Path, info: Info, record: dict[str, Any]) -> Episode:
    def get_fields(prefix: str) -> dict[str, int]:
        return {name: int(record.get(f"{prefix}/{name}") or 0) for name in ("chunk_index", "file_index")}

    videos = {}
    for camera in info.get_feature_names("video"):
        prefix = f"videos/{camera}"
        keys = [f"{prefix}/{name}" for name in ("chunk_index", "file_index", "from_timestamp")]
        if all(key in record for key in keys):  # they are null until a batch of videos is encoded
            path = format_video_path(directory, info, camera, **get_fields(prefix))
            start_seconds = float(record[f"{prefix}/from_timestamp"])
            videos[camera] = VideoSegment(path, start_seconds, record.get(f"{prefix}/to_timestamp"))
    data_path = _format_path(directory, info.data_path or DATA_TEMPLATES[3], **get_fields("data"))
    if "length" in record:
        length = record["length"]
    else:
        length = record["dataset_to_index"] - record["dataset_from_index"]
    return Episode(int(record["episode_index"]), int(length), data_path, videos)


def _read_version_2(directory: Path, info: Info, problems: list[str]) -> Iterator[Episode]:
    path = existing_file(directory / "meta/episodes.jsonl", "list of episodes")
    for line_number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if line.strip():
                yield _parse_version_2(directory, info, json.loads(line))
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            problems.append(f"Line {line_number} of {path} is damaged: {_describe_error(error)}")


def _read_version_3(directory: Path, info: Info, problems: list[str]) -> Iterator[Episode]:
    paths = sorted(directory.glob("meta/episodes/*/[!.]*.parquet"))
    if not paths:
        problems.append(f"No list of episodes in {directory / 'meta/episodes'}: it has no parquet file.")
    for path in paths:
        try:
            with pq.ParquetFile(existing_file(path, "list of episodes")) as file:
                columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                records = file.read(columns).to_pylist()
        except (OSError, pa.ArrowException) as error:
            problems.append(f"{path} is truncated or damaged: {first_line(error)}")
            continue
        for row, record in enumerate(records):
            # pandas writes NaN for a null.
            present = {key: value for key, value in record.items() if value is not None and value == value}
            try:
                yield _parse_version_3(directory, info, present)
            except (ValueError, KeyError, TypeError, OverflowError) as error:
                problems.append(f"Row {row} of {path} is damaged: {_describe_error(error)}")


def _describe_error(error: Exception) -> str:
    return f"the episode has no {error}." if isinstance(error, KeyError) else first_line(error)


def read_episodes(directory: Path, info: Info) -> tuple[list[Episode], list[str]]:
    """Return the listed episodes in index order, and a message for each part that cannot be read."""
    problems: list[str] = []
    read = _read_version_2 if info.major_version == 2 else _read_version_3
    # A retaken episode is listed again, and the last entry applies.
    episodes = {episode.episode_index: episode for episode in read(directory, info, problems)}
    if not episodes and not problems:
        problems.append(f"The list of episodes in {directory / 'meta'} is empty.")
    return [episodes[index] for index in sorted(episodes)], problems
