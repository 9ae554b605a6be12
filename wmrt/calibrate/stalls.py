"""How long the recordings' inputs stayed unchanged, which sets the input monitor's limits."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from wmrt.calibrate.latents import Encoding
from wmrt.runtime.control.appearance import make_thumbnails
from wmrt.runtime.control.stalls import ROBOT_ROW, FrameTracker, StallCounter

MAX_FRAMES = 2048
MAX_WINDOWS = 256
WINDOW_LENGTH = 512  # observations. A longer episode is cut into several windows
MIN_SENSOR_TRAVEL = 0.25  # standard deviations of a sensor, before a camera counts as frozen
TRAVEL_HEADROOM = 3  # over the largest recorded travel
MIN_STALL_STEPS = 20
STALL_HEADROOM = 2  # over the longest recorded stall
# An input is not expected to show an action dimension if it had been unchanged for `STALE_BLOCKS` in more
# than this fraction of the steps in which that dimension was commanded.
MAX_STALE_FRACTION = 0.25
STALE_BLOCKS = 2


class StallLimits(NamedTuple):
    frozen: tuple[float, ...]  # see `Familiar`
    stall_steps: tuple[tuple[int, ...], ...]


class _FrameHistory(NamedTuple):
    """The results of a `FrameTracker` in each window. Frames are decoded only for the first few windows."""

    is_decoded: np.ndarray  # (windows, length)
    is_repeated: np.ndarray  # (windows, length, cameras)
    is_still: np.ndarray  # (windows, length)
    max_travel: np.ndarray  # (cameras,)


def fit_stall_limits(
    encoding: Encoding, episodes: np.ndarray, arrays: Mapping[str, np.ndarray]
) -> StallLimits:
    """Return the limits for `episodes`. `encoding.spec` has the motion that `arrays` were fitted with."""
    spec = encoding.spec
    rows = _sample_windows(encoding, episodes)
    history = _track_frames(encoding, rows)
    frozen = np.maximum(MIN_SENSOR_TRAVEL, TRAVEL_HEADROOM * history.max_travel) if spec.vectors else ()
    stall_steps = _fit_stall_steps(encoding, arrays, rows, history)
    return StallLimits(tuple(map(float, frozen)), tuple(map(tuple, stall_steps.tolist())))


def _sample_windows(encoding: Encoding, episodes: np.ndarray) -> np.ndarray:
    """Return the rows of consecutive observations, (windows, length), padded with −1."""
    rng = np.random.default_rng(0)
    windows: list[np.ndarray] = []
    for episode in rng.permutation(episodes)[:MAX_WINDOWS]:
        rows = encoding.dataset.pictured(0, np.array([episode]))
        windows += np.array_split(rows, -(-len(rows) // WINDOW_LENGTH))
    length = max(map(len, windows))
    padded = np.array([np.pad(rows, (0, length - len(rows)), constant_values=-1) for rows in windows])
    return rng.permutation(padded)[:MAX_WINDOWS]


def _track_frames(encoding: Encoding, rows: np.ndarray) -> _FrameHistory:
    spec = encoding.spec
    camera_count = len(spec.cameras)
    is_valid = rows >= 0
    is_decoded = is_valid & (is_valid.cumsum().reshape(rows.shape) <= MAX_FRAMES) & bool(camera_count)
    is_repeated = np.zeros((*rows.shape, camera_count), bool)
    # Where no frame is decoded, the sensors alone tell whether the robot is still.
    is_still = np.full(rows.shape, bool(spec.vectors))
    max_travel = np.zeros(camera_count)
    for window in np.flatnonzero(is_decoded.any(1)):
        tracker = FrameTracker(spec)
        indices = np.flatnonzero(is_decoded[window])
        for batch in np.array_split(indices, len(indices) // 64 + 1):
            frames, readings = encoding.inputs.read(rows[window, batch])
            frames = frames.reshape(len(batch), camera_count, *spec.frame_shape[-3:])
            thumbnails = make_thumbnails(frames)
            for offset, index in enumerate(batch):
                tracker.update(frames[offset], thumbnails[offset], readings[offset], rows[window, index])
                is_repeated[window, index] = tracker.is_repeated
                is_still[window, index] = tracker.is_still
                max_travel = np.maximum(max_travel, tracker.sensor_travel)
    return _FrameHistory(is_decoded, is_repeated, is_still, max_travel)


def _fit_stall_steps(
    encoding: Encoding, arrays: Mapping[str, np.ndarray], rows: np.ndarray, history: _FrameHistory
) -> np.ndarray:
    """Return the limit of each entry of `StallCounter.steps`, or 0 for an entry that is not checked."""
    spec = encoding.spec
    stride = encoding.dataset.stride
    counter = StallCounter(spec, arrays, (len(rows),))
    is_valid = (rows >= 0)[..., None]
    readings = np.where(is_valid, encoding.inputs.vectors[rows], np.nan)
    commands = np.where(is_valid, encoding.dataset.sound_actions[rows - 1], np.nan)
    min_demand = np.where(counter.is_sensed, 1, 0.1)  # a sum reaches 1 within ten such steps

    longest = np.zeros(counter.steps.shape[1:], int)
    commanded_count = np.zeros_like(longest)
    stale_count = np.zeros_like(longest)
    ages = np.zeros_like(counter.steps)
    for index in range(rows.shape[1]):
        is_repeated = history.is_repeated[:, index]
        command = commands[:, index] if index else None
        counter.update(is_repeated, history.is_still[:, index], readings[:, index], command, stride)
        longest = np.maximum(longest, counter.steps.max(0))
        ages = (ages + stride) * counter.is_unchanged
        is_commanded = np.repeat((abs(counter.demand) > min_demand)[:, None], len(longest), 1)
        is_commanded[:, : len(spec.cameras)] &= history.is_decoded[:, index, None, None]
        commanded_count += is_commanded.sum(0)
        stale_count += (is_commanded & (ages >= STALE_BLOCKS * spec.frameskip)).sum(0)

    is_checked = stale_count < MAX_STALE_FRACTION * commanded_count
    is_checked[0] |= len(spec.inputs) == 1
    is_checked[ROBOT_ROW] = True
    return is_checked * np.maximum(STALL_HEADROOM * longest, max(MIN_STALL_STEPS, 4 * spec.frameskip))
