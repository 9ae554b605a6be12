"""Statistical evidence for the type of each action dimension, from a dataset alone.

Two hypotheses are tested on held-out rows. A position is a function of the scene. A velocity or a delta is
integrated by the scene: its sum over a window is the change of some function of the scene. A sensor that
follows an action supports neither, because it may measure a position or a velocity.
"""

from typing import NamedTuple

import numpy as np

from wmrt.data import Dataset
from wmrt.data.clips import finite_run
from wmrt.model.regression import ridge

WINDOW_COUNT = 256
MIN_WINDOW_COUNT = 32
INTERVAL_COUNT = 4  # between the frames of one window
INTERVAL_STEPS = (5, 4, 3, 2)  # in order of preference
FOLD_COUNT = 4
THUMBNAIL_SIZE = 8
KERNEL_RIDGE = 1e-2
MAX_SENSOR_WIDTH = 256

# Fractions of an action's variance that a hypothesis explains.
MIN_ACCEPTED_SCORE = 0.9
MIN_FOLLOWED_SCORE = 0.4  # enough for a position if a sensor also follows the action
MAX_REJECTED_SCORE = 0.4
MIN_FOLLOWER_CORRELATION = 0.7
CONTACT_FRACTION = 0.15  # of the windows, in which a wall or a joint limit may absorb the commands

STILL_FRACTION = 0.1
MAX_STILL_MOTION = 0.6  # relative to the median motion of the image
MIN_STILL_SPREAD = 0.5  # relative to the action's standard deviation


class Evidence(NamedTuple):
    """One flag for each action dimension."""

    is_position: np.ndarray  # beyond doubt
    is_relative: np.ndarray  # beyond doubt
    may_be_relative: np.ndarray  # enough to doubt a hint that it is a position


class _Windows(NamedTuple):
    rows: np.ndarray  # (N, INTERVAL_COUNT + 1), evenly spaced and in ascending order
    levels: np.ndarray  # (N, INTERVAL_COUNT, action_dim): the last action of each interval
    sums: np.ndarray  # (N, action_dim): the sum of the window's actions


def get_sensor_columns(dataset: Dataset) -> list[str]:
    """Return the floating-point vector columns, except for the actions and the timestamps."""
    return [
        name
        for name, (shape, dtype) in dataset.columns.items()
        if dtype.startswith("float")
        and len(shape) <= 2
        and 0 < np.prod(shape) <= MAX_SENSOR_WIDTH
        and name not in dataset.cameras
        and not any(word in name.lower() for word in ("action", "time", "reward"))
    ]


def compute_correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (A, B) correlations between the columns of (N, A) and (N, B). A constant column gives 0."""
    first = first - first.mean(0, dtype=np.float64)
    second = second - second.mean(0, dtype=np.float64)
    norms = np.outer(np.linalg.norm(first, axis=0), np.linalg.norm(second, axis=0))
    return first.T @ second / np.maximum(norms, 1e-30)


def gather_evidence(dataset: Dataset, use_cameras: bool) -> Evidence:
    """Test both hypotheses for each action dimension. Without `use_cameras`, no frame is decoded."""
    unsettled = np.zeros(dataset.actions.shape[1], bool)
    windows = _sample_windows(dataset)
    if windows is None:
        return Evidence(unsettled, unsettled, unsettled)
    is_followed, sensor_scores = _score_sensors(dataset, windows)
    is_integrated = sensor_scores.min(0) >= MIN_ACCEPTED_SCORE
    is_relative = is_integrated & ~is_followed
    if is_relative.all() or not (use_cameras and dataset.cameras):
        return Evidence(unsettled, is_relative, is_integrated)
    level_scores, integral_scores, is_held_still = _score_cameras(dataset, windows)
    is_relative |= integral_scores.min(0) >= MIN_ACCEPTED_SCORE
    is_relative &= level_scores[0] < MAX_REJECTED_SCORE
    is_position = level_scores.min(0) >= np.where(is_followed, MIN_FOLLOWED_SCORE, MIN_ACCEPTED_SCORE)
    is_position &= is_held_still & (np.maximum(integral_scores[0], sensor_scores[0]) < MAX_REJECTED_SCORE)
    is_seen_moving = integral_scores.min(0) > np.maximum(level_scores[0], MAX_REJECTED_SCORE)
    return Evidence(is_position, is_relative, is_integrated | is_seen_moving)


def _sample_windows(dataset: Dataset) -> _Windows | None:
    actions = dataset.sound_actions
    for steps in INTERVAL_STEPS:
        interval = -(-steps // dataset.stride) * dataset.stride
        span = INTERVAL_COUNT * interval
        starts = dataset.pictured(span)
        starts = starts[finite_run(actions, starts, span)]
        if len(starts) >= MIN_WINDOW_COUNT:
            starts = np.sort(np.random.default_rng(0).permutation(starts)[:WINDOW_COUNT])
            window_actions = actions[starts[:, None] + np.arange(span)].astype(float)
            rows = starts[:, None] + np.arange(0, span + 1, interval)
            return _Windows(rows, window_actions[:, interval - 1 :: interval], window_actions.sum(1))
    return None


def _score_sensors(dataset: Dataset, windows: _Windows) -> tuple[np.ndarray, np.ndarray]:
    """Return whether a sensor follows each action, and the scores of the sensors' changes as its integral."""
    action_dim = windows.sums.shape[1]
    columns = [dataset.vectors(name)[windows.rows] for name in get_sensor_columns(dataset)]
    readings = np.concatenate([np.empty((*windows.rows.shape, 0)), *columns], -1)
    readings = readings[..., np.isfinite(readings).mean((0, 1)) > 0.9]
    is_finite = np.isfinite(readings).all((1, 2))
    if not readings.size or is_finite.sum() < MIN_WINDOW_COUNT:
        return np.zeros(action_dim, bool), np.zeros((2, action_dim))
    readings = readings[is_finite]
    levels = windows.levels[is_finite].reshape(-1, action_dim)
    correlations = compute_correlations(levels, readings[:, 1:].reshape(len(levels), -1))
    changes = readings[:, -1] - readings[:, 0]
    changes /= np.maximum(np.sqrt(np.square(changes).mean(0)), 1e-30)
    scores = _cross_validate(changes @ changes.T, windows.sums[is_finite], CONTACT_FRACTION)
    return abs(correlations).max(1) >= MIN_FOLLOWER_CORRELATION, scores


def _score_cameras(dataset: Dataset, windows: _Windows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the scores of both hypotheses, and whether each action takes many values in a still scene."""
    count, length = windows.rows.shape
    kernel = np.zeros((count * length, count * length), np.float32)
    motion = np.zeros((count, INTERVAL_COUNT))
    for camera in dataset.cameras:
        frames = dataset.frames(windows.rows, THUMBNAIL_SIZE, camera=camera)
        pixels = frames.reshape(count * length, -1).astype(np.float32)
        pixels -= pixels.mean(0)
        norms = np.square(pixels).sum(1)
        squared_distances = (norms[:, None] + norms - 2 * pixels @ pixels.T).clip(0)
        scale = max(squared_distances.mean(), 1e-6)
        kernel += np.exp(-squared_distances / scale)
        motion += np.linalg.norm(np.diff(pixels.reshape(count, length, -1), axis=1), axis=-1) / scale**0.5
    blocks = kernel.reshape(count, length, count, length)

    levels = windows.levels.reshape(count * INTERVAL_COUNT, -1)
    level_kernel = blocks[:, 1:, :, 1:].reshape(len(levels), len(levels))
    level_scores = _cross_validate(level_kernel, levels - levels.mean(0))
    change_kernel = blocks[:, -1, :, -1] - blocks[:, -1, :, 0] - blocks[:, 0, :, -1] + blocks[:, 0, :, 0]
    integral_scores = _cross_validate(change_kernel, windows.sums, CONTACT_FRACTION)

    # A policy that reacts to the image also makes its velocity a function of the scene. But where that scene
    # is still, the velocity is always near zero.
    motion = motion.ravel()
    is_still = motion <= np.quantile(motion, STILL_FRACTION)
    has_pauses = motion[is_still].mean() <= MAX_STILL_MOTION * np.median(motion)
    is_held_still = has_pauses & (levels[is_still].std(0) >= MIN_STILL_SPREAD * levels.std(0))
    return level_scores, integral_scores, is_held_still


def _cross_validate(kernel: np.ndarray, targets: np.ndarray, outlier_fraction: float = 0.0) -> np.ndarray:
    """Return the held-out R² of kernel ridge regression, (2, action_dim).

    The first row is for each column of `targets`, and the second for the part of it that the other columns
    do not explain, so that no dimension takes its type from another that moved with it. The
    `outlier_fraction` of the rows with the largest errors is left out.
    """
    scaled = targets / np.maximum(np.sqrt(np.square(targets).mean(0)), 1e-30)
    unique = scaled.copy()
    for index in range(scaled.shape[1]):
        others = np.delete(scaled, index, 1)
        unique[:, index] -= others @ ridge(others, scaled[:, index], 1e-9)
    expected = np.concatenate([scaled, unique], 1)
    kernel = kernel / max(kernel.diagonal().mean(), 1e-30)
    errors = np.empty_like(expected)
    folds = np.arange(len(kernel)) * FOLD_COUNT // len(kernel)
    for fold in range(FOLD_COUNT):
        held_out = folds == fold
        gram = kernel[np.ix_(~held_out, ~held_out)] + KERNEL_RIDGE * np.eye(np.count_nonzero(~held_out))
        weights = np.linalg.solve(gram, expected[~held_out])
        errors[held_out] = kernel[np.ix_(held_out, ~held_out)] @ weights - expected[held_out]
    inliers = np.argsort(abs(errors), 0)[: round((1 - outlier_fraction) * len(errors))]
    errors = np.take_along_axis(errors, inliers, 0)
    variances = np.take_along_axis(expected, inliers, 0).var(0)
    scores = 1 - np.square(errors).mean(0) / np.maximum(variances, 1e-12)
    return np.where(variances > 1e-12, scores, 0).reshape(2, -1)
