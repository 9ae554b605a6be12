"""Which frame of a video belongs to each row of an episode."""

from collections.abc import Sequence

import numpy as np

from wmrt.data.lerobot.meta import VideoSegment
from wmrt.data.lerobot.video import find_nearest

TOLERANCE_STEPS = 0.25  # between a row's timestamp and its frame's time


def find_frame_ranges(
    times: np.ndarray, segments: Sequence[VideoSegment], lengths: Sequence[int], fps: float
) -> list[tuple[int, int, int]]:
    """Divide a video's frames among the episodes that share it.

    Args:
        times: The time of each frame, in seconds.
        segments: Each episode's part of the video, as the metadata gives it.
        lengths: Each episode's row count.
        fps: The dataset's frame rate.

    Returns:
        For each episode, three frame indices: its first, the end that the metadata declares, and the first
        of the next episode. The last two are exclusive.
    """
    half_step = 0.5 / fps
    start_times = np.array([segment.start_seconds for segment in segments])
    end_times = np.array([segment.end_seconds or np.inf for segment in segments], float)
    is_consistent = abs(end_times.max() - times[-1] - 1 / fps) < half_step
    if sum(lengths) == len(times) and not is_consistent:  # wall-clock times, or none
        order = np.argsort(start_times, kind="stable")
        ends = np.empty(len(segments), int)
        ends[order] = np.cumsum(np.array(lengths)[order])
        return [(end - length, end, end) for end, length in zip(ends.tolist(), lengths, strict=True)]
    starts = np.searchsorted(times, start_times - half_step)
    boundaries = np.append(np.unique(starts), len(times))
    limits = boundaries[np.searchsorted(boundaries[:-1], starts, side="right")]
    ends = np.minimum(np.searchsorted(times, end_times - half_step), limits)
    return list(zip(starts.tolist(), ends.tolist(), limits.tolist(), strict=True))


def pair_frames(
    times: np.ndarray, frame_range: tuple[int, int, int], row_times: np.ndarray, fps: float
) -> np.ndarray | None:
    """Return the index of each row's frame, or None if a row has no frame.

    Frames and rows that are equal in number pair in order. Otherwise they pair by time. If the first row's
    time is outside the episode's frames, the timestamps have another origin, and are shifted to those.

    Args:
        times: The time of each frame of the video, in seconds.
        frame_range: The episode's entry from `find_frame_ranges`.
        row_times: Each row's time in the video: `from_timestamp + timestamp`.
        fps: The dataset's frame rate.
    """
    start, end, limit = frame_range
    if len(row_times) in (end - start, limit - start):
        return np.arange(start, start + len(row_times))
    available = times[start:limit]
    if not len(available):
        return None
    queries = row_times
    if row_times[0] > available[-1] or row_times[0] < available[0] - TOLERANCE_STEPS / fps:
        queries = row_times - row_times[0] + available[0]
    indices = find_nearest(available, queries)
    is_paired = (abs(available[indices] - queries) <= TOLERANCE_STEPS / fps).all()
    return start + indices if is_paired and (np.diff(indices) >= 0).all() else None
