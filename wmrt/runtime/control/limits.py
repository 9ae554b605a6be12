"""A bundle's limits on motion, as arrays in the data's units. They have no state."""

import numpy as np

from wmrt.runtime.bundle import Bundle

# A speed that was constant in the recordings has a step limit near 0, and could neither start nor stop.
MAX_RAMP_STEPS = 1000
# Formats 1 to 3 store no tracking error. There a target may be a block's motion or one standard deviation
# from its joint, as under load, and the joint counts as displaced once it has moved away from that target by
# both this many step limits and this many standard deviations.
DISPLACEMENT_STEPS = 2.0
DISPLACEMENT_STD = 0.2
MIN_TRACKING_ERROR_STD = 1e-3  # covers the rounding of a reading that is converted to the action's units


class ActionLimits:
    """The bundle must have an action prior. Each array has shape (action_dim,).

    Attributes:
        can_hold: Whether the action types are known.
        can_repeat: Whether it is also known which dimensions are deltas.
        is_position: Whether a dimension holds by repeating its last command. The others hold at 0.
        is_delta: Whether each command adds a displacement, so that repeating it adds motion.
        max_change: The largest change of a command in one step.
        max_tracking_error: The largest distance of a position command from its measured joint.
        min_displacement: The motion away from its target beyond which something else has moved a joint.
    """

    def __init__(self, bundle: Bundle, ramps_from_zero: bool = True) -> None:
        """With `ramps_from_zero`, a speed whose bounds exclude 0 passes through the values between."""
        prior = bundle.prior
        assert prior is not None
        motion = prior.motion
        self._space = space = prior.spec.actions
        self._low = space.clip(np.full(space.dim, -np.inf, np.float32))
        self._high = space.clip(np.full(space.dim, np.inf, np.float32))
        self._is_discrete = np.array([bool(values) for values in space.allowed])
        self._has_discrete = bool(self._is_discrete.any())
        self.is_position = prior.absolute
        types = np.array(motion.types or ["relative"] * space.dim)
        self.can_hold = motion.can_hold
        self.is_delta = types == "delta"
        self.can_repeat = bool((self.is_position | (types != "relative")).all())

        lowest_speed = np.minimum(self._low, 0) if ramps_from_zero else self._low
        highest_speed = np.maximum(self._high, 0) if ramps_from_zero else self._high
        self._start_low = np.where(self.is_position, -np.inf, lowest_speed)
        self._start_high = np.where(self.is_position, np.inf, highest_speed)

        recorded_change = np.array(bundle.manifest.own_change or motion.max_change)
        magnitude = np.maximum(abs(self._low), abs(self._high))
        is_constant_speed = ~self.is_position & (MAX_RAMP_STEPS * recorded_change < magnitude)
        self.max_change = np.where(is_constant_speed, magnitude, prior.max_change)

        std = np.array(space.std)
        is_tracked = self.is_position & ~self._is_discrete & (types != "unknown")
        if motion.max_tracking_error:
            least_error = np.maximum(recorded_change, MIN_TRACKING_ERROR_STD * std)
            tracking_error = np.maximum(motion.max_tracking_error, least_error)
            min_displacement = tracking_error + self.max_change
        else:
            tracking_error = np.maximum(prior.spec.frameskip * recorded_change, std)
            min_displacement = np.maximum(DISPLACEMENT_STEPS * recorded_change, DISPLACEMENT_STD * std)
            if any(motion.sensed):  # the estimate of a position that the sensors omit may be arbitrarily poor
                is_tracked &= motion.sensed
        self.max_tracking_error = np.where(is_tracked, tracking_error, np.inf)
        self.min_displacement = np.where(is_tracked, min_displacement, np.inf)

    def limit_action(self, action: np.ndarray, last_command: np.ndarray) -> np.ndarray:
        """Return the command nearest to `action` that is within one step of `last_command`.

        It is also within the bounds, or else no further outside them than `last_command`.
        """
        start = last_command.clip(self._start_low, self._start_high).astype(np.float32)
        command = action.clip(start - self.max_change, start + self.max_change).astype(np.float32)
        command = command.clip(np.minimum(self._low, start), np.maximum(self._high, start))
        if not self._has_discrete:
            return command
        command = self._space.snap(command)
        is_out_of_reach = self._is_discrete & (abs(command - start) > self.max_change)
        return np.where(is_out_of_reach, self._space.snap(start), command)

    def compute_hold_command(self, last_command: np.ndarray) -> np.ndarray:
        """Return the same positions as `last_command`, and its other values one step nearer to 0."""
        start = last_command.clip(self._start_low, self._start_high)
        slower = (start - start.clip(-self.max_change, self.max_change)).astype(np.float32)
        if self._has_discrete:
            snapped = self._space.snap(slower.copy())
            is_reachable = (abs(snapped) < abs(start)) & (abs(snapped - start) <= self.max_change)
            slower = np.where(is_reachable & (slower != 0), snapped, slower)
        return np.where(self.is_position, last_command, slower)

    def compute_stop_command(self, last_command: np.ndarray) -> np.ndarray:
        """Return the same positions as `last_command`, and 0 in every other dimension."""
        return np.where(self.is_position, last_command, np.float32(0))
