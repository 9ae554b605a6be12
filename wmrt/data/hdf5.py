"""HDF5 datasets: the published layout, stable-worldmodel's and wmrt's own."""

import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from wmrt.data.boundaries import set_episodes, set_episodes_from_index
from wmrt.data.chunks import ChunkReader
from wmrt.data.columns import Column, decode_into, encoded_column
from wmrt.data.dataset import ACTION, EPISODE, Dataset
from wmrt.data.transaction import recover, unfinished
from wmrt.errors import Error, first_line
from wmrt.files import BusyError, existing_file, owned
from wmrt.images import convert_to_rgb

VERSION, STRIDED_VERSION = 1, 2  # a file with a frame at every step is still written as the first
INDEX = ("ep_len", "ep_offset")


def strided_name(camera: str, stride: int) -> str:
    """Frames of only some steps go by another name, so that no other program takes them for a row each."""
    return camera if stride == 1 else f"{camera}_every_{stride}"


def _text(value: object) -> str | None:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value) if value else None


def _bytes(value: object) -> bytes:
    return (
        value.tobytes()
        if isinstance(value, np.ndarray | np.void)
        else value
        if isinstance(value, bytes)
        else b""
    )


def _open(path: Path) -> h5py.File:
    """HDF5 refuses a file that this process has open with other flags, unless another driver reads it."""
    open_file = partial(h5py.File, path, "r", locking=False, rdcc_nbytes=64 << 20)
    try:
        return open_file()
    except OSError:
        with suppress(OSError):
            return open_file(driver="stdio")
        raise


class Hdf5Dataset(Dataset):
    format = "hdf5"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.columns = {}
        self._lock = threading.Lock()
        self._cameras: dict[str, tuple[h5py.Dataset, ChunkReader | None]] = {}
        try:
            if unfinished(existing_file(path, "dataset")):
                with suppress(BusyError), owned(path):  # a writer that is alive finishes by itself
                    recover(path)
            self._file = _open(path)
            self.stride = int(self._file.attrs.get("stride", 1))
            self._stored: dict[str, str] = {}  # each column's name in the file
            self._file.visititems(self._note)
            self._read_index()
        except (OSError, RuntimeError, KeyError, ValueError) as error:
            raise Error(f"{path} is truncated, damaged or not an HDF5 file: {first_line(error)}") from error

    def _note(self, name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset) and item.shape and name not in INDEX:
            self._stored[name := name.removesuffix(strided_name("", self.stride))] = item.name
            if item.dtype.kind in "biuf":
                self.columns[name] = Column(item.shape[1:], item.dtype.name)
            elif item.ndim == 1 and len(item):
                self.columns[name] = encoded_column(_bytes(self._array(name)[0]))
            else:
                self.columns[name] = Column(item.shape[1:], "text")

    def _read_index(self) -> None:
        attributes = self._file.attrs
        if attributes.get("wmrt_version", VERSION) not in (VERSION, STRIDED_VERSION):
            raise Error(
                f"{self.path} has dataset format {attributes['wmrt_version']}, "
                f"and this wmrt reads up to {STRIDED_VERSION}. Upgrade wmrt."
            )
        self.task, self.render = _text(attributes.get("task")), _text(attributes.get("render"))
        self.fps = float(attributes["fps"]) if "wmrt_version" in attributes and "fps" in attributes else None
        if "ep_len" in self._file:
            lengths = self._array("ep_len")[:]
            offsets = self._array("ep_offset")[:] if "ep_offset" in self._file else lengths.cumsum() - lengths
            whole = (self.find(ACTION), *(self.cameras[:1] if self.stride == 1 else ()))
            sizes = [len(self._file[name]) for name in whole if name]
            set_episodes(self, lengths, offsets, min(sizes, default=np.iinfo(np.int64).max))
        elif self.find(EPISODE):
            set_episodes_from_index(self)
        else:
            raise Error(
                f"{self.path} does not say where its episodes end: it needs `ep_len` and `ep_offset`, "
                "or an `episode_idx` column. wmrt.data.Writer writes such a file from NumPy arrays."
            )

    def _array(self, name: str) -> h5py.Dataset:
        array = self._file[self._stored.get(name, name)]
        layout = array.id.get_create_plist()
        if not all(h5py.h5z.filter_avail(layout.get_filter(i)[0]) for i in range(layout.get_nfilters())):
            import hdf5plugin  # noqa: F401  (importing it registers Blosc and other filters)
        return array

    def _read_column(self, name: str) -> np.ndarray:
        return self._array(name)[:]

    def _read_frames(self, name: str, rows: np.ndarray, out: np.ndarray) -> None:
        with self._lock:
            if name not in self._cameras:
                array = self._array(name)
                self._cameras[name] = array, ChunkReader.open(array) if array.shape[3:] == (3,) else None
            array, chunks = self._cameras[name]
        rows = self.frame_numbers(rows)
        if chunks:
            for row, frame in zip(rows.tolist(), out, strict=True):
                chunks.read(row, frame)
        elif array.ndim == 1:
            decode_into(out, rows, (_bytes(array[row]) for row in rows))
        else:
            for index in np.argsort(rows):  # in file order, so that each chunk is decoded once
                out[index] = convert_to_rgb(array[rows[index]])

    def close(self) -> None:
        self._cameras.clear()
        self._file.close()
