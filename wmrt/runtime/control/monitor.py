"""The input monitor: whether observations and goals are like those that a model was trained on."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from wmrt.errors import Error
from wmrt.runtime.control.appearance import (
    TRANSFORM_CAUSES,
    AppearanceModel,
    compute_descriptors,
    make_thumbnails,
    select_transforms,
)
from wmrt.runtime.control.stalls import JOINT_ROW, ROBOT_ROW, FrameTracker, StallCounter
from wmrt.runtime.goals import SENSORS, StateGoal
from wmrt.spec import Spec, Vector

SENSOR_MARGIN = 2.0  # standard deviations beyond the recorded range

# For bundles before format 4, which store no such thresholds.
DEFAULT_TRANSFORM_MARGIN = 30.0
DEFAULT_STALL_BLOCKS = 20
DEFAULT_READOUT_RANGE = 8.0  # standard deviations either side of the mean

_NO_READINGS = np.empty(0, np.float32)


class Anomaly(NamedTuple):
    """An input that is unlike the recordings."""

    input_name: str
    reason: str  # a predicate that follows the input's name, such as "is not finite"
    likely_cause: str | None = None  # only where the monitor has identified a transform of the image

    def format_cause(self) -> str:
        """Return the value of `Controller.cause`: the input's name, followed by any likely cause."""
        if self.likely_cause is None:
            return self.input_name
        return f"{self.input_name}: {self.likely_cause}"


class InputMonitor:
    """Checks the inputs of one robot. It keeps its state across episodes.

    Args:
        spec: The model's spec, with `motion` and `familiar`.
        arrays: The bundle's weights, which hold the calibrated arrays.
    """

    def __init__(self, spec: Spec, arrays: Mapping[str, np.ndarray]) -> None:
        assert spec.familiar is not None
        thresholds = spec.familiar
        self._spec = spec
        self._appearance = AppearanceModel(arrays) if spec.cameras else None
        self._max_scores = np.square(thresholds.novelty)
        margins = np.array(thresholds.transform_margins or self._get_default_transform_margins())
        self._transform_margins = np.where(margins > 0, margins, np.inf)
        self._sensor_range = np.array([thresholds.low, thresholds.high])
        self._sensor_dimensions = [(vector, index) for vector in spec.vectors for index in range(vector.dim)]
        self._max_sensor_travel = np.array(thresholds.frozen or [np.inf] * len(spec.cameras))
        self._frame_tracker = FrameTracker(spec)
        self._stall_counter = StallCounter(spec, arrays)
        stall_steps = np.array(thresholds.stall_steps or self._get_default_stall_steps())
        self._max_stall_steps = np.where(stall_steps > 0, stall_steps, np.inf)
        self._step_index: int | None = None

    def check_observation(
        self,
        inputs: Mapping[str, np.ndarray],
        last_command: np.ndarray | None,
        step_index: int,
        is_holding: bool = False,
    ) -> Anomaly | None:
        """Return an input that is unlike the recordings or does not respond to commands, if there is one.

        Args:
            inputs: The encoder's arrays for one observation, with no leading axis.
            last_command: (action_dim,), in the data's units, or None before the first command.
            step_index: The control step, which does not restart with an episode. Steps may be skipped.
            is_holding: Whether `last_command` was a hold, which is meant to have no effect.
        """
        # Of the steps that were skipped, only the last block's commands are like `last_command`.
        elapsed_steps = 0 if self._step_index is None else step_index - self._step_index
        commanded_steps = 0 if is_holding else min(max(elapsed_steps, 0), self._spec.frameskip)
        self._step_index = step_index

        readings = inputs.get("vectors", _NO_READINGS)
        frames, thumbnails = self._get_images(inputs)
        anomaly = self._check_images(thumbnails) or self._check_readings(readings)
        if anomaly:  # an invalid input is no sign of motion or of its absence
            return anomaly

        tracker = self._frame_tracker
        if self._spec.cameras:
            tracker.update(frames, thumbnails, readings, step_index)
        is_still = tracker.is_still or not self._spec.cameras
        self._stall_counter.update(tracker.is_repeated, is_still, readings, last_command, commanded_steps)
        is_frozen = tracker.sensor_travel > self._max_sensor_travel
        if is_frozen.any():
            return Anomaly(self._spec.cameras[is_frozen.argmax()], "has not changed while the robot moved")
        return self._check_stalls()

    def check_goal(self, goal: Mapping[str, np.ndarray] | StateGoal) -> None:
        """Raise an Error if `goal`, one row's encoder arrays or state, is unlike the recordings."""
        if not isinstance(goal, StateGoal):
            anomaly = self._check_images(self._get_images(goal)[1])
            if not anomaly and np.all(goal.get("sensed", True)):
                anomaly = self._check_readings(goal.get("vectors", _NO_READINGS))
        elif goal.source == SENSORS:
            anomaly = self._check_readings(
                np.where(np.isnan(goal.values), self._sensor_range[0], goal.values)
            )
        else:
            anomaly = self._check_readout(goal.values)
        if anomaly:
            cause = f" The likely cause is that {anomaly.likely_cause}." if anomaly.likely_cause else ""
            raise Error(f"goal[{anomaly.input_name!r}] {anomaly.reason}.{cause}")

    def clear_stalls(self) -> None:
        """Let a robot that was blocked try again. An input that has frozen stays reported."""
        self._stall_counter.clear_live_stalls()

    def _get_default_transform_margins(self) -> np.ndarray:
        """Return margins for only those transforms that move the recordings' mean far from itself."""
        if self._appearance is None:
            return np.empty(0)
        separations = self._appearance.compute_scores(self._appearance.mean)[:, 1:]
        return select_transforms(separations > DEFAULT_TRANSFORM_MARGIN) * DEFAULT_TRANSFORM_MARGIN

    def _get_default_stall_steps(self) -> np.ndarray:
        """Return limits for only those rows of the stall counter that any command must affect."""
        spec = self._spec
        counter = self._stall_counter
        is_checked = np.zeros(counter.steps.shape, bool)
        is_checked[ROBOT_ROW] = True
        is_checked[0] = len(spec.inputs) == 1
        for dim in np.flatnonzero(counter.is_sensed):
            vector, _ = self._sensor_dimensions[counter.sensor_indices[dim]]
            is_checked[spec.inputs.index(vector.name), dim] = True
        return is_checked * DEFAULT_STALL_BLOCKS * spec.frameskip

    def _get_images(self, inputs: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the frames, (cameras, H, W, 3), and their thumbnails."""
        if not self._spec.cameras:
            return _NO_READINGS, _NO_READINGS
        frames = inputs["frames"].reshape(-1, *inputs["frames"].shape[-3:])
        return frames, make_thumbnails(frames)

    def _check_images(self, thumbnails: np.ndarray) -> Anomaly | None:
        if self._appearance is None:
            return None
        scores = self._appearance.compute_scores(compute_descriptors(thumbnails))
        # A transform is the likely cause if undoing it makes the image familiar, and far more so than it is.
        max_scores = self._max_scores[:, None]
        is_cause = scores[:, 1:] <= np.minimum(scores[:, :1] - self._transform_margins, max_scores)
        is_anomalous = is_cause | (scores[:, :1] > max_scores)
        if not is_anomalous.any():
            return None
        camera = is_anomalous.any(1).argmax()
        name = self._spec.cameras[camera]
        if not is_cause[camera].any():
            return Anomaly(name, "is unlike the recordings, as a black frame or another camera's would be")
        cause = np.where(is_cause[camera], scores[camera, 1:], np.inf).argmin()
        return Anomaly(name, "is unlike the recordings", TRANSFORM_CAUSES[cause])

    def _check_readings(self, readings: np.ndarray) -> Anomaly | None:
        low, high = self._sensor_range
        is_valid = (readings >= low - SENSOR_MARGIN) & (readings <= high + SENSOR_MARGIN)
        if is_valid.all():
            return None
        index = is_valid.argmin()
        vector, dim = self._sensor_dimensions[index]
        return self._report_range(vector, dim, readings[index], low[index], high[index])

    def _check_readout(self, values: np.ndarray) -> Anomaly | None:
        readout = self._spec.readout
        assert readout is not None
        for index, value in enumerate(values):
            low = readout.low[index] if readout.low else -DEFAULT_READOUT_RANGE
            high = readout.high[index] if readout.high else DEFAULT_READOUT_RANGE
            if value < low - SENSOR_MARGIN or value > high + SENSOR_MARGIN:
                return self._report_range(readout, index, value, low, high)
        return None

    def _report_range(self, vector: Vector, index: int, value: float, low: float, high: float) -> Anomaly:
        """Return the anomaly of a normalised `value` of dimension `index` that is outside its range."""
        names = self._spec.sensor_names.get(vector.name)
        dimension = f"dimension {index} ({names[index]})" if names else f"dimension {index}"
        if not np.isfinite(value):
            return Anomaly(vector.name, f"is not finite in {dimension}")
        value, low, high = np.array([value, low, high]) * vector.std[index] + vector.mean[index]
        return Anomaly(
            vector.name,
            f"is {value:.4g} in {dimension}, far outside the recordings' {low:.4g} to {high:.4g}, "
            "as a value in other units would be",
        )

    def _check_stalls(self) -> Anomaly | None:
        counter = self._stall_counter
        is_stalled = counter.steps > self._max_stall_steps
        if not is_stalled.any():
            return None
        row, dim = np.argwhere(is_stalled)[0]
        inputs = self._spec.inputs
        reason = f"has not responded to the commands of {counter.steps[row, dim]} steps"
        if row < len(inputs):
            return Anomaly(inputs[row], reason)
        if is_stalled[JOINT_ROW, dim]:
            vector, index = self._sensor_dimensions[counter.sensor_indices[dim]]
            return Anomaly(vector.name, f"{reason} in dimension {index}")
        return Anomaly(inputs[-1], f"{reason}, and neither has any other input")
