"""Access to the tables and videos of a LeRobot dataset, for each `storage_format`."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, contextmanager
from io import BufferedIOBase
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wmrt.data.lerobot.meta import Episode
from wmrt.errors import Error, first_line
from wmrt.files import existing_file


@contextmanager
def translate_read_errors(path: Path) -> Generator[None]:
    """Raise a library's failure to read the table at `path` as an Error that names it."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, KeyError, pa.ArrowException) as error:
        raise Error(f"{path} is truncated, damaged or lacks a column: {first_line(error)}") from error


class Storage(ABC):
    """Tables and videos are identified by path. Each method raises an Error that names an unreadable one."""

    @abstractmethod
    def list_tables(self, episodes: Sequence[Episode]) -> list[Path]:
        """Return every table that may hold rows of `episodes`."""

    @abstractmethod
    def read_column_names(self, path: Path) -> list[str]: ...

    @abstractmethod
    def read_table(self, path: Path, columns: Sequence[str], rows: np.ndarray | None = None) -> pa.Table:
        """Return `columns` at the indices `rows`, or at every row."""

    @abstractmethod
    def open_video(self, path: Path) -> AbstractContextManager[BufferedIOBase]: ...

    @abstractmethod
    def get_version(self, path: Path) -> object:
        """Return a value whose `repr` identifies the table or the video, and changes with its contents."""


class FileStorage(Storage):
    """The default format: parquet and video files."""

    def __init__(self, directory: Path, has_shared_files: bool) -> None:
        self._directory = directory
        self._has_shared_files = has_shared_files

    def list_tables(self, episodes: Sequence[Episode]) -> list[Path]:
        paths = {episode.data_path for episode in episodes}
        if self._has_shared_files:  # LeRobot reads all of these, whichever the metadata names
            paths.update(self._directory.glob("data/*/[!.]*.parquet"))
        return sorted(paths)

    @contextmanager
    def _open_table(self, path: Path) -> Generator[pq.ParquetFile]:
        with translate_read_errors(path), pq.ParquetFile(existing_file(path, "table of rows")) as file:
            yield file

    def read_column_names(self, path: Path) -> list[str]:
        with self._open_table(path) as file:
            return file.schema_arrow.names

    def read_table(self, path: Path, columns: Sequence[str], rows: np.ndarray | None = None) -> pa.Table:
        with self._open_table(path) as file:
            if rows is None:
                return file.read(columns, use_threads=False).select(columns)
            sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
            starts = np.cumsum([0, *sizes])
            first, last = np.searchsorted(starts, [rows.min(), rows.max()], side="right") - 1
            table = file.read_row_groups(range(first, last + 1), columns, use_threads=False)
            return table.select(columns).take(rows - starts[first])

    def open_video(self, path: Path) -> AbstractContextManager[BufferedIOBase]:
        return existing_file(path, "video").open("rb")

    def get_version(self, path: Path) -> object:
        status = existing_file(path, "file").stat()
        return str(path.resolve()), status.st_size, status.st_mtime_ns
