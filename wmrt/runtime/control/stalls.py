"""Counting how long inputs stay unchanged: while the robot moves, and while it is commanded to move.

Calibration runs these classes over the recordings, and the input monitor runs them on the robot.
"""

from collections.abc import Mapping

import numpy as np

from wmrt.spec import Spec

PIXEL_TOLERANCE = 3.0  # of 255: the largest change of a thumbnail that counts as noise
SENSOR_TOLERANCE = 0.02  # likewise for a sensor, in standard deviations
MIN_POSITION_DEMAND = 0.05  # standard deviations from a target to its sensor, or to the earlier target
MIN_RELATIVE_DEMAND = 2.0  # the sum of the commands of any other type, in standard deviations

JOINT_ROW = -2
ROBOT_ROW = -1


class FrameTracker:
    """Compares each camera's frame with its earlier ones."""

    def __init__(self, spec: Spec) -> None:
        camera_count = len(spec.cameras)
        self._frameskip = spec.frameskip
        self._frames = [b""] * camera_count
        self._first_steps = [0] * camera_count  # at which each camera first gave its present frame
        self._first_readings = np.zeros((camera_count, spec.vector_dim), np.float32)
        self._reference_thumbnails: np.ndarray | None = None
        self.is_repeated = np.zeros(camera_count, bool)  # whether each frame equals the last, bit for bit
        self.is_still = False  # whether all differ only by noise from when the scene last changed
        self.sensor_travel = np.zeros(camera_count)  # the furthest that a sensor has moved during a repeat

    def update(
        self, frames: np.ndarray, thumbnails: np.ndarray, readings: np.ndarray, step_index: int
    ) -> None:
        """Take `frames`, (cameras, H, W, 3), their `thumbnails` and the normalised sensor `readings`."""
        for camera, frame in enumerate(frames):
            contents = frame.tobytes()
            self.is_repeated[camera] = contents == self._frames[camera]
            if not self.is_repeated[camera]:
                self._frames[camera] = contents
                self._first_steps[camera] = step_index
                self._first_readings[camera] = readings
                self.sensor_travel[camera] = 0
            elif step_index - self._first_steps[camera] >= self._frameskip:  # it may be slower than the loop
                travel = abs(readings - self._first_readings[camera])
                self.sensor_travel[camera] = np.fmax.reduce(travel, initial=self.sensor_travel[camera])
        reference = self._reference_thumbnails
        self.is_still = reference is not None and bool(abs(thumbnails - reference).max() <= PIXEL_TOLERANCE)
        if not self.is_still:
            self._reference_thumbnails = thumbnails


class StallCounter:
    """Counts the steps in which a command asked for motion and an input did not change.

    `steps` has a column for each action dimension, and these rows:
    - one for each input, in the order of `spec.inputs`, which counts while that input repeats bit for bit;
    - `JOINT_ROW`, which counts while the dimension's own sensor changes only by noise;
    - `ROBOT_ROW`, which counts while every input changes only by noise.

    Every array has the leading axes `batch_shape`, so that calibration can count in many episodes at once.
    """

    def __init__(
        self, spec: Spec, arrays: Mapping[str, np.ndarray], batch_shape: tuple[int, ...] = ()
    ) -> None:
        assert spec.motion is not None
        self._camera_count = len(spec.cameras)
        self._sensor_starts = np.cumsum([0, *(vector.dim for vector in spec.vectors)])[:-1]
        self._is_absolute = np.array(spec.motion.absolute)
        self.is_sensed = np.array(spec.motion.sensed)
        self.sensor_indices = arrays["prior.follows"].astype(int)
        std = np.array(spec.actions.std)
        self._gains = arrays["prior.scale"][0] * std
        self._offsets = arrays["prior.scale"][1] * std + spec.actions.mean
        self._min_demands = np.where(self._is_absolute, MIN_POSITION_DEMAND, MIN_RELATIVE_DEMAND) * std
        if spec.motion.max_tracking_error:  # the safety filter lets no target be further from its sensor
            reachable = np.clip(
                0.25 * np.array(spec.motion.max_tracking_error), 1e-3 * std, self._min_demands
            )
            self._min_demands = np.where(self.is_sensed, reachable, self._min_demands)

        shape = (*batch_shape, len(spec.inputs) + 2, spec.actions.dim)
        self._readings = np.full((*batch_shape, spec.vector_dim), np.nan, np.float32)
        self._robot_reference = self._readings.copy()
        self._joint_reference = np.full((*batch_shape, spec.actions.dim), np.nan, np.float32)
        self._command: np.ndarray | None = None
        self._total_demand = np.zeros(shape)
        self._is_identical = np.zeros(shape, bool)
        self._has_noise = np.zeros(shape, bool)
        self.is_unchanged = np.zeros(shape, bool)
        self.demand = np.zeros(
            (*batch_shape, spec.actions.dim)
        )  # of the last command; over 1 asks for motion
        self.steps = np.zeros(shape, int)

    def update(
        self,
        is_repeated: np.ndarray,
        is_still: np.ndarray | bool,
        readings: np.ndarray,
        command: np.ndarray | None,
        step_count: int,
    ) -> None:
        """Take one observation, and the `command` that was in force for the `step_count` steps before it.

        Args:
            is_repeated: (..., cameras), from a `FrameTracker`.
            is_still: (...), from the same. True for a model with no camera.
            readings: (..., vector_dim), the normalised sensors.
            command: (..., action_dim), in the data's units, or None if there has been none.
            step_count: 0 if the command was a hold.
        """
        self._compare_inputs(is_repeated, is_still, readings)
        self.steps *= self.is_unchanged
        self._total_demand[~self.is_unchanged] = 0
        self._has_noise |= ~self._is_identical
        self._has_noise &= self.steps > 0
        if command is None:
            return
        previous = command if self._command is None else self._command
        self._command = np.array(command)
        demand = np.where(self._is_absolute, command - previous, command * step_count)
        if readings.size:
            error = command - readings[..., self.sensor_indices] * self._gains - self._offsets
            demand = np.where(self.is_sensed, error, demand)
        self.demand = demand / self._min_demands
        # A tracking error is already a distance. Other demands add up from when the input last changed.
        self._total_demand[..., self.is_sensed] = 0
        self._total_demand += self.demand[..., None, :] * self.is_unchanged
        self.steps += step_count * (abs(self._total_demand) > 1)

    def clear_live_stalls(self) -> None:
        """Restart the counts of those inputs that show noise, and so have not frozen."""
        self.steps[self._has_noise] = 0

    def _compare_inputs(
        self, is_repeated: np.ndarray, is_still: np.ndarray | bool, readings: np.ndarray
    ) -> None:
        identical = self._is_identical
        unchanged = self.is_unchanged
        identical[..., : self._camera_count, :] = is_repeated[..., None]
        if readings.size:
            is_equal = readings == self._readings
            self._readings = readings.copy()
            is_sensor_repeated = np.logical_and.reduceat(is_equal, self._sensor_starts, -1)
            identical[..., self._camera_count : JOINT_ROW, :] = is_sensor_repeated[..., None]
            identical[..., JOINT_ROW, :] = is_equal[..., self.sensor_indices]

            joints = readings[..., self.sensor_indices]
            is_joint_still = abs(joints - self._joint_reference) <= SENSOR_TOLERANCE
            np.copyto(self._joint_reference, joints, where=~is_joint_still)
            unchanged[..., JOINT_ROW, :] = is_joint_still & self.is_sensed

            is_still = is_still & (abs(readings - self._robot_reference) <= SENSOR_TOLERANCE).all(-1)
            np.copyto(self._robot_reference, readings, where=~is_still[..., None])
        identical[..., ROBOT_ROW, :] = identical[..., :JOINT_ROW, :].all(-2)
        unchanged[..., :JOINT_ROW, :] = identical[..., :JOINT_ROW, :]
        unchanged[..., ROBOT_ROW, :] = np.asarray(is_still)[..., None]
