"""A video's frame times, and its frames by index."""

import io
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from wmrt.data.lerobot.storage import Storage
from wmrt.errors import Error, first_line

SEEK_SECONDS = 1.0  # over a longer gap, seeking is quicker than decoding
SEEK_MARGIN_FRAMES = 4  # a key frame's time in the index may be ahead of the frames that are shown before it

_DEMUXERS = {".mkv": "matroska", ".webm": "matroska"}  # by suffix; any other file is read as MP4


class Video(NamedTuple):
    path: Path
    shape: tuple[int, int, int]
    bit_depth: int
    is_grey: bool
    times: np.ndarray  # of each intact frame, in seconds, ascending


@contextmanager
def _open_container(storage: Storage, path: Path) -> Generator[tuple[Any, int]]:
    """Yield the container and its size in bytes.

    FFmpeg gets the file's bytes and the format, so no file can make it open another, or an address.
    """
    try:
        with storage.open_video(path) as file:
            byte_count = file.seek(0, io.SEEK_END)
            file.seek(0)
            with av.open(file, "r", _DEMUXERS.get(path.suffix.lower(), "mp4")) as container:
                yield container, byte_count
    except (av.FFmpegError, IndexError, OSError) as error:
        raise Error(f"{path} is truncated, damaged or not a video: {first_line(error)}") from error


def probe_video(storage: Storage, path: Path) -> Video:
    """Return a video's format and frame times, without decoding it."""
    with _open_container(storage, path) as (container, byte_count):
        stream = container.streams.video[0]
        codec = stream.codec_context
        ticks = _get_indexed_ticks(stream, byte_count)
        if ticks is None:
            packets = (packet for packet in container.demux(stream) if packet.pts is not None)
            ticks = np.unique(
                [packet.pts for packet in packets if not (packet.is_discard or packet.is_corrupt)]
            )
        if codec is None or codec.format is None or not len(ticks):
            raise Error(f"{path} is truncated or damaged: it has no frame that can be decoded.")
        components = codec.format.components
        shape = (codec.height, codec.width, 3)
        return Video(path, shape, components[0].bits, len(components) == 1, ticks * float(stream.time_base))


def _get_indexed_ticks(stream: Any, byte_count: int) -> np.ndarray | None:
    """Return the presentation times from the header's index, or None if the packets must be read.

    The index has decoding times, which differ from those by a constant only at a constant frame rate.
    """
    entries = np.array(
        [(entry.timestamp, entry.pos + entry.size, entry.is_discard) for entry in stream.index_entries]
    )
    if len(entries) != stream.frames or len(entries) < 2:
        return None
    ticks, ends, is_discarded = entries.T
    intervals = np.diff(ticks)
    if ends.max() > byte_count or is_discarded.any() or np.ptp(intervals) >= 0.1 * intervals.min():
        return None
    return ticks - ticks[0] + (stream.start_time or 0)


def find_nearest(times: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index of the nearest of the ascending `times` to each query."""
    return np.searchsorted((times[1:] + times[:-1]) / 2, queries)


def read_frames(storage: Storage, video: Video, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the RGB frame at each of `indices`, which are ascending."""
    with _open_container(storage, video.path) as (container, _):
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1  # episodes are decoded side by side
        frame = None
        for index in indices.tolist():
            time = video.times[index]
            tolerance = np.diff(video.times[max(0, index - 1) : index + 2]).min(initial=1.0) / 2
            if frame is None or time > frame.time + SEEK_SECONDS:
                seek_time = video.times[max(0, index - SEEK_MARGIN_FRAMES)]
                container.seek(round(seek_time / stream.time_base), stream=stream)
                decoded = container.decode(stream)
                frame = None
            while frame is None or frame.time < time - tolerance:
                if (frame := next(decoded, None)) is None:
                    raise Error(f"{video.path} is truncated: it ends before the frame at {time:.3f} s.")
            if frame.time > time + tolerance:
                raise Error(f"{video.path} is damaged: the frame at {time:.3f} s cannot be decoded.")
            yield frame.to_ndarray(format="rgb24")
