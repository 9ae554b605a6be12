"""Which sensor measures each position target, and the linear map from its readings to that target."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wmrt.calibrate.evidence import compute_correlations
from wmrt.calibrate.names import get_joint_key, get_named_types
from wmrt.data import Dataset
from wmrt.data.clips import finite_run
from wmrt.spec import Spec

MAX_ROWS = 8192
MIN_TRACKING_CORRELATION = 0.7  # between a command and a sensor that is taken to be of the same type
MAX_IDLE_ERROR = 0.1  # between a command and its sensor if neither moves, relative to the command
MIN_NAMED_CORRELATION = 0.5  # to fit a map between a target and the sensor of its name
MIN_UNNAMED_CORRELATION = 0.95  # to match a target with a sensor by statistics
MIN_RIVAL_CORRELATION = 0.9  # another action that correlates this well could also drive the sensor
MAX_RESIDUAL_RATIO = 0.8  # of a sensor's servo model with its own target, relative to a rival
SERVO_HISTORY_STEPS = 8
MAX_MAP_ERROR_RATIO = 3.0  # a simpler map is preferred unless its error is this many times the fitted one's


class SensorMatch(NamedTuple):
    """For each action dimension, in the data's units: target = gain * reading[index] + offset."""

    indices: np.ndarray  # into the model's joined sensors, or −1 for no sensor
    gains: np.ndarray
    offsets: np.ndarray
    max_errors: np.ndarray  # the largest recorded distance between the two sides, or 0 for no sensor


def is_tracking(commands: np.ndarray, readings: np.ndarray) -> bool:
    """Return whether a sensor's `readings`, (N,), follow the `commands`, (N,). Either may have NaN."""
    is_finite = np.isfinite(commands) & np.isfinite(readings)
    if not is_finite.any():
        return False
    commands = commands[is_finite]
    readings = readings[is_finite]
    if _compute_rms(commands - readings) <= MAX_IDLE_ERROR * _compute_rms(commands):
        return True
    return bool(compute_correlations(commands[:, None], readings[:, None])[0, 0] >= MIN_TRACKING_CORRELATION)


def match_sensors(spec: Spec, dataset: Dataset, episodes: np.ndarray, is_target: np.ndarray) -> SensorMatch:
    """Match each dimension where `is_target` with its own sensor among the inputs of `spec`.

    A match is made by name, or else by statistics that are beyond doubt.
    """
    action_dim = spec.actions.dim
    match = SensorMatch(np.full(action_dim, -1), *np.zeros((3, action_dim)))
    if not (spec.vectors and is_target.any()):
        return match
    actions = dataset.sound_actions
    readings = np.concatenate([dataset.sound_vectors(vector.name) for vector in spec.vectors], 1)
    rows = _sample_windows(dataset, episodes, actions, readings, 2)
    if not len(rows):
        return match
    # A servo lags while it moves, so each target is compared with the sensors on its slower half of the rows.
    speeds = abs(actions[rows + 1] - actions[rows])
    slow_rows = [rows[speed <= np.median(speed)] for speed in speeds.T]
    correlations = np.concatenate(
        [
            abs(compute_correlations(actions[slow, dim, None], readings[slow]))
            for dim, slow in enumerate(slow_rows)
        ]
    )

    typical_size = np.median([_compute_rms(commands) for commands in actions[rows].T])
    for dim, index in _match_names(spec).items():
        is_close = _compute_rms(actions[rows, dim] - readings[rows, index]) <= MAX_IDLE_ERROR * typical_size
        if is_target[dim] and (is_close or correlations[dim, index] >= MIN_NAMED_CORRELATION):
            match.indices[dim] = index

    servo_rows = _sample_windows(dataset, episodes, actions, readings, SERVO_HISTORY_STEPS)
    for dim in np.flatnonzero(is_target & (match.indices < 0)).tolist():
        candidates = np.argsort(-correlations[dim], kind="stable")
        for index in candidates[correlations[dim, candidates] >= MIN_UNNAMED_CORRELATION]:
            if index in match.indices:
                continue
            if _is_driven_by(dim, actions, readings[:, index], correlations[:, index], servo_rows):
                match.indices[dim] = index
                break

    all_rows = dataset.starts(1, episodes)
    for dim in np.flatnonzero(match.indices >= 0):
        sensor = readings[:, match.indices[dim]].astype(float)
        gain, offset = _fit_map(sensor[slow_rows[dim]], actions[slow_rows[dim], dim].astype(float))
        match.gains[dim] = gain
        match.offsets[dim] = offset
        match.max_errors[dim] = np.nanmax(abs(actions[all_rows, dim] - gain * sensor[all_rows] - offset))
    return match


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype=float).mean()))


def _sample_windows(
    dataset: Dataset, episodes: np.ndarray, actions: np.ndarray, readings: np.ndarray, steps: int
) -> np.ndarray:
    """Return the first rows of some windows of `steps` finite actions, with finite readings around them."""
    starts = dataset.starts(steps, episodes)
    starts = starts[finite_run(actions, starts, steps) & finite_run(readings, starts, steps + 1)]
    return np.random.default_rng(0).permutation(starts)[:MAX_ROWS]


def _match_names(spec: Spec) -> dict[int, int]:
    """Return the sensor index of each action dimension whose name exactly one position sensor has."""
    sensor_keys: list[tuple[str, ...] | None] = []
    for vector in spec.vectors:
        names: Sequence[str] = spec.sensor_names.get(vector.name) or [vector.name] * vector.dim
        for name in names:
            types = get_named_types(name) or get_named_types(vector.name)
            sensor_keys.append(get_joint_key(name) if types <= {"position"} else None)
    action_keys = [get_joint_key(name) for name in spec.action_names]
    return {
        dim: sensor_keys.index(key)
        for dim, key in enumerate(action_keys)
        if action_keys.count(key) == sensor_keys.count(key) == 1
    }


def _is_driven_by(
    dim: int, actions: np.ndarray, sensor: np.ndarray, correlations: np.ndarray, rows: np.ndarray
) -> bool:
    """Return whether action `dim` predicts the next reading of `sensor` better than any other action does.

    Correlation cannot tell two joints apart that moved together: it prefers the faster servo for both.
    """
    rivals = [int(rival) for rival in np.flatnonzero(correlations >= MIN_NAMED_CORRELATION) if rival != dim]
    if not rivals:
        return True
    if len(rows) < 10 * SERVO_HISTORY_STEPS:
        return bool(correlations[rivals].max() < MIN_RIVAL_CORRELATION)
    windows = rows[:, None] + np.arange(SERVO_HISTORY_STEPS)
    expected = sensor[rows + SERVO_HISTORY_STEPS].astype(float)

    def compute_residual(action_index: int) -> float:
        features = np.c_[actions[windows, action_index], sensor[windows[:, -2:]], np.ones(len(rows))]
        errors = features @ np.linalg.lstsq(features, expected)[0] - expected
        return float(errors.var() + 1e-10 * expected.var())  # the floor is above float32's rounding

    residual = compute_residual(dim)
    for rival in rivals:
        max_ratio = (
            MAX_RESIDUAL_RATIO if correlations[rival] >= MIN_RIVAL_CORRELATION else 1 / MAX_RESIDUAL_RATIO
        )
        if residual > max_ratio * compute_residual(rival):
            return False
    return True


def _fit_map(readings: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Return the gain and offset from `readings` to `targets`.

    Lag, friction and gravity bias a fitted line, so the identity is kept unless the data clearly refutes it.
    """
    candidates = [(1.0, 0.0), (1.0, float((targets - readings).mean()))]
    if readings.var() > 0:
        gain = float(np.cov(readings, targets, ddof=0)[0, 1] / readings.var())
        if abs(compute_correlations(readings[:, None], targets[:, None])[0, 0]) >= MIN_NAMED_CORRELATION:
            candidates.append((gain, float(targets.mean() - gain * readings.mean())))
    errors = [_compute_rms(targets - gain * readings - offset) for gain, offset in candidates]
    return next(
        candidate
        for candidate, error in zip(candidates, errors, strict=True)
        if error <= MAX_MAP_ERROR_RATIO * min(errors)
    )
