"""The cache of decoded frames: one raw RGB file for each camera and size, evicted by last use."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from wmrt.errors import Error
from wmrt.files import cache_dir, cached_file

LIMIT_VARIABLE = "WMRT_FRAME_CACHE_GB"
DEFAULT_LIMIT_GB = 20.0
ABANDONED_SECONDS = 24 * 3600  # a temporary file that is this old belongs to a killed process

_KIND = "frames"

log = logging.getLogger(__name__)

# This process's memory maps, by `id`. It never evicts their files.
_memory_maps: WeakValueDictionary[int, np.memmap] = WeakValueDictionary()


def load_frames(
    key: str, shape: tuple[int, ...], decode: Callable[[], Iterable[np.ndarray]], camera: str
) -> np.ndarray:
    """Return a camera's frames as a read-only memory map, which stays valid if its file is evicted.

    Args:
        key: A hash of everything that determines the frames, other than their size.
        shape: (row_count, size, size, 3).
        decode: Yields the frames in consecutive uint8 batches. It is called on a cache miss.
        camera: The camera's name, for the log.

    Returns:
        A uint8 array of `shape`.
    """
    limit_bytes = _get_limit_bytes()

    def write_frames(path: Path) -> None:
        _evict_files(limit_bytes - math.prod(shape))
        log.info("Decoding %s at %d px, once, into %s.", camera, shape[1], cache_dir(_KIND))
        with path.open("wb") as file:
            for frames in decode():
                file.write(frames.data)

    path = cached_file(_KIND, f"{key}-{shape[1]}px.rgb", write_frames)
    with suppress(OSError):  # a shared cache may be read-only
        os.utime(path)
    frames = np.memmap(path, np.uint8, "r", shape=shape)
    _memory_maps[id(frames)] = frames
    return np.asarray(frames)


def _get_limit_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise Error(f"{LIMIT_VARIABLE} must be a number of gigabytes that is at least 0; got {text!r}.")


def _evict_files(max_bytes: float) -> None:
    """Delete the least recently used files until the cache holds at most `max_bytes`."""
    entries = []
    for path in cache_dir(_KIND).glob("*.rgb"):
        with suppress(OSError):  # another process may evict it meanwhile
            status = path.stat()
            if not path.name.startswith("."):
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif time.time() - status.st_mtime > ABANDONED_SECONDS:
                path.unlink()
    mapped_paths = {frames.filename for frames in _memory_maps.values()}
    total_bytes = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total_bytes <= max_bytes:
            break
        if path.resolve() not in mapped_paths:
            with suppress(OSError):  # Windows refuses to delete a file that another process has mapped
                path.unlink(missing_ok=True)
                total_bytes -= size
                path.with_name(f"{path.name}.digest").unlink()
