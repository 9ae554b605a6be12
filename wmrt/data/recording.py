"""An HDF5 dataset that grows by whole episodes."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
from h5py import h5s

from wmrt import signals
from wmrt.data.hdf5 import INDEX, STRIDED_VERSION, VERSION
from wmrt.data.transaction import Transaction, recover
from wmrt.errors import Error, first_line

FILLED_IN = (*INDEX, "ep_idx", "step_idx")
_DURABLE_SECONDS = 1  # episodes that come faster are not from a robot, and share one wait for the disk


class Column:
    """A growing array. h5py's own indexing takes longer than writing a small episode does."""

    def __init__(self, array: h5py.Dataset) -> None:
        self.array, self.dtype, (self.rows, *row) = array, array.dtype, array.shape
        self.row = tuple(row)

    def extend(self, start: int, values: np.ndarray) -> None:
        self.rows = start + len(values)
        self.array.id.set_extent((self.rows, *self.row))
        space = self.array.id.get_space()
        space.select_hyperslab((start, *(0 for _ in self.row)), values.shape)
        self.array.id.write(h5s.create_simple(values.shape), space, np.ascontiguousarray(values, self.dtype))


def _blosc() -> dict[str, Any]:
    """h5py's options for frames. Importing the plugin also registers its filters."""
    from hdf5plugin import Blosc

    return dict(Blosc("lz4", 5, Blosc.NOSHUFFLE))


class Recording:
    """Appends to the file at `path`, which the caller owns. An empty file becomes a dataset."""

    def __init__(
        self,
        path: Path,
        task: str | None,
        render: str | None,
        compress: bool = True,
        fps: float | None = None,
        stride: int = 1,
    ) -> None:
        recover(path)
        self._compress, self._synced = compress, time.monotonic()
        self._transaction = Transaction(path)
        try:
            self._file = h5py.File(self._transaction, "r+" if path.stat().st_size else "w")
        except OSError as error:
            self._transaction.close()
            raise Error(f"{path} is truncated, damaged or not an HDF5 file: {first_line(error)}") from error
        try:
            strided = {"wmrt_version": STRIDED_VERSION, "stride": stride} if stride > 1 else {}
            self._open(path, {"wmrt_version": VERSION, "task": task, "render": render, "fps": fps} | strided)
        except BaseException:
            self.close()
            raise

    def _open(self, path: Path, attributes: Mapping[str, object]) -> None:
        file, given = self._file, {key: value for key, value in attributes.items() if value}
        if not len(file):
            file.attrs.update(given)
            file.update({name: np.empty(0, np.int32 if name == "ep_len" else np.int64) for name in INDEX})
        for key, value in given.items():
            if file.attrs.get(key) != value:
                cure = "Write a new file, and give both to --data."
                raise Error(
                    f"Cannot append to {path}: its {key} is {file.attrs.get(key)}, not {value}. {cure}"
                )
        for name in (each for each in INDEX if file[each].maxshape[0] is not None):
            self._create(name, file.pop(name)[:])
        if any(each.id.get_create_plist().get_nfilters() for each in file.values()):
            _blosc()
        self._columns = {name: Column(file[name]) for name in file}
        self.episodes = self._columns["ep_len"].rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with signals.deferred():
            self._transaction.abandon()
            with suppress(OSError, RuntimeError):
                self._file.close()
            self._transaction.close()

    def add(self, episode: Mapping[str, np.ndarray]) -> None:
        """An `Error` refuses the episode. After any other exception the recording must be closed."""
        columns, length = self._columns, len(episode["action"])
        start = columns["action"].rows if self.episodes else 0
        rows = {**episode, "ep_idx": np.full(length, self.episodes), "step_idx": np.arange(length)}
        wider = self._check(rows) if self.episodes else {name: each.dtype for name, each in rows.items()}
        with signals.deferred():
            for name, dtype in wider.items():
                earlier = self._file.pop(name)[:] if name in columns else rows[name][:0]
                columns[name] = self._create(name, earlier.astype(dtype))
            for name, values in rows.items():
                columns[name].extend(start if len(values) == length else columns[name].rows, values)
            for name, value in zip(INDEX, (length, start), strict=True):
                columns[name].extend(self.episodes, np.array([value]))
            self._file.flush()
            durable = time.monotonic() - self._synced > _DURABLE_SECONDS
            self._transaction.commit(durable)
            self.episodes += 1
            if durable:
                self._synced = time.monotonic()

    def _check(self, rows: Mapping[str, np.ndarray]) -> dict[str, np.dtype]:
        """The columns that need a wider type to hold these values as they are."""
        where, wider = f"Episode {self.episodes}", {}
        if odd := rows.keys() ^ (self._columns.keys() - set(INDEX)):
            raise Error(f"{where} and the first differ in their columns: {', '.join(sorted(odd))}.")
        for name, values in rows.items():
            stored = self._columns[name]
            if values.shape[1:] != stored.row:
                raise Error(f"{where}: a row of {name!r} is {values.shape[1:]}, and was {stored.row} before.")
            if not _holds(stored.dtype, values):
                wider[name] = np.result_type(stored.dtype, values.dtype)
                if _is_images(stored.dtype, stored.row):
                    raise Error(f"{where}: {name!r} is {values.dtype}, and held uint8 images before.")
                if not (_holds(wider[name], values) and _holds(wider[name], stored.array[:])):
                    raise Error(
                        f"{where}: no one type holds {name!r} exactly, as {values.dtype} and {stored.dtype}."
                    )
        return wider

    def _create(self, name: str, values: np.ndarray) -> Column:
        row = values.shape[1:]
        images = self._compress and _is_images(values.dtype, row)
        compression = _blosc() if images else {}
        chunk = max(1, (1 << 15 if images else 1 << 12) // (values.itemsize * int(np.prod(row))))
        options = {"maxshape": (None, *row), "chunks": (chunk, *row), **compression}
        return Column(self._file.create_dataset(name, data=values, **options))


def _is_images(dtype: np.dtype, row: tuple[int, ...]) -> bool:
    return dtype == np.uint8 and len(row) > 1


def _holds(dtype: np.dtype, values: np.ndarray) -> bool:
    if values.dtype == dtype:
        return True
    with np.errstate(all="ignore"):
        stored = values.astype(dtype)
        back = stored.astype(values.dtype)
    return np.array_equal(stored, values, equal_nan=True) and np.array_equal(back, values, equal_nan=True)
