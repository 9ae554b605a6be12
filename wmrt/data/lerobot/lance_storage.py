"""LeRobot's `storage_format: "lance"`: rows in `frames.lance`, and video files as blobs in `videos.lance`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from io import BufferedIOBase
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

from wmrt.data.lerobot.meta import Episode, Info, format_video_path
from wmrt.data.lerobot.storage import Storage, translate_read_errors
from wmrt.errors import Error


class LanceStorage(Storage):
    """A video is identified by the path that it would have as a file."""

    def __init__(self, directory: Path, info: Info) -> None:
        self._directory = directory
        self._info = info
        self._frames_path = directory / "frames.lance"
        self._videos_path = directory / "videos.lance"
        with translate_read_errors(self._frames_path):
            self._frames = lance.dataset(self._frames_path)
        # Lance reserves the dot for nested fields, so LeRobot stores `a.b` as `a_b`.
        features = {name.replace(".", "_"): name for name in info.features}
        self._stored_names = {features.get(name, name): name for name in self._frames.schema.names}

    def list_tables(self, episodes: Sequence[Episode]) -> list[Path]:
        return [self._frames_path]

    def read_column_names(self, path: Path) -> list[str]:
        return list(self._stored_names)

    def read_table(self, path: Path, columns: Sequence[str], rows: np.ndarray | None = None) -> pa.Table:
        with translate_read_errors(path):
            stored = [self._stored_names[name] for name in columns]
            table = self._frames.to_table(stored) if rows is None else self._frames.take(rows, stored)
            return table.rename_columns(columns)

    @cached_property
    def _videos(self) -> lance.LanceDataset:
        return lance.dataset(self._videos_path)

    @cached_property
    def _video_rows(self) -> dict[Path, int]:
        rows = {}
        records = self._videos.to_table(["video_key", "chunk_index", "file_index"]).to_pylist()
        for row, fields in enumerate(records):
            camera = fields.pop("video_key")
            rows[format_video_path(self._directory, self._info, camera, **fields)] = row
        return rows

    def open_video(self, path: Path) -> AbstractContextManager[BufferedIOBase]:
        with translate_read_errors(self._videos_path):
            row = self._video_rows.get(path)
            blob = None if row is None else self._videos.take_blobs("video_bytes", indices=[row])[0]
        if blob is None:
            raise Error(f"{self._videos_path} has no row for {path.relative_to(self._directory)}.")
        return blob

    def get_version(self, path: Path) -> object:
        table = self._frames if path == self._frames_path else self._videos
        # Data files have random names and are never modified.
        files = [file.path for fragment in table.get_fragments() for file in fragment.data_files()]
        return str(path.resolve()), table.version, files
