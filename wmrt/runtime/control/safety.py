"""The safety filter, which is the last step before every command, and its stop flag."""

from collections.abc import Iterable, Mapping

import numpy as np

from wmrt.errors import Error
from wmrt.runtime.control.limits import ActionLimits

type StopSnapshot = Mapping[int | None, object]

BLOCKED_TRAVEL = 0.1  # a joint that has covered less than this fraction of its tracking error is blocked


class StopFlag:
    """The stop requests of a controller's rows.

    Each request is a new object, stored by one dictionary assignment, and nothing ever clears it. So `set`
    takes no lock, and a request that arrives after a snapshot stays in force whatever runs next.
    """

    def __init__(self) -> None:
        self._requests: dict[int | None, object] = {}  # by row; None stands for all rows

    def set(self, rows: Iterable[int | None]) -> None:
        for row in rows:
            self._requests[row] = object()

    def take_snapshot(self) -> StopSnapshot:
        return self._requests.copy()

    def is_set_since(self, snapshot: StopSnapshot, row: int) -> bool:
        requests = self._requests
        return requests.get(None) is not snapshot.get(None) or requests.get(row) is not snapshot.get(row)


class SafetyFilter:
    """Turns one robot's planned actions into commands. It outlives episodes.

    Its rules, from the highest priority:
    1. A position stays within the recorded tracking error of its measured joint.
    2. After a stop, positions repeat and all other values are 0.
    3. A command is within one step limit of the last, and within the bounds.

    Commands and positions have shape (action_dim,), in the data's units.
    """

    def __init__(
        self, limits: ActionLimits | None, enforces_limits: bool, stop_flag: StopFlag, row: int
    ) -> None:
        """`limits` is None with no action prior. Without `enforces_limits`, plans pass unchanged."""
        self._limits = limits
        self._enforced_limits = limits if enforces_limits else None
        self._stop_flag = stop_flag
        self._row = row
        self.resumed_at = stop_flag.take_snapshot()
        self._last_commands: np.ndarray | None = None
        self._has_repeated = False
        self._positions: np.ndarray | None = None  # NaN where no sensor measures a dimension
        self._is_blocked: np.ndarray | bool = False
        self._measurement_age = 0  # in steps

    @property
    def is_stopped(self) -> bool:
        return self._stop_flag.is_set_since(self.resumed_at, self._row)

    @property
    def can_hold(self) -> bool:
        return bool(self._limits and self._limits.can_hold and self._last_commands is not None)

    @property
    def last_commands(self) -> np.ndarray | None:
        """The last two commands, (2, action_dim), or None while the robot's target is unknown."""
        return self._last_commands

    def resume(self, snapshot: StopSnapshot) -> None:
        """Release the stop requests that were made before `snapshot`, and no later one."""
        self.resumed_at = snapshot

    def forget_commands(self) -> None:
        self._last_commands = None

    def record_command(self, command: np.ndarray) -> None:
        """Record one step's command, from this filter or from another source."""
        previous = command if self._last_commands is None else self._last_commands[1]
        self._last_commands = np.array([previous, command], np.float32)
        self._has_repeated = False
        self._measurement_age += 1

    def correct_last_command(self, executed: np.ndarray) -> np.ndarray:
        """Replace the last command with `executed`, keeping its rate of change, and return it."""
        if self._last_commands is None:
            self._last_commands = np.array([executed, executed], np.float32)
            return executed
        previous, last = self._last_commands
        if self._has_repeated and self._limits:  # a repeated delta is 0, and is not the step's command
            executed = np.where(self._limits.is_delta, last, executed)
        if not np.array_equal(executed, last):
            self._last_commands = np.array([previous + executed - last, executed], np.float32)
        return executed

    def assume_zero_speed(self) -> None:
        """Continue from rest, so that a speed from before a pause is not commanded again."""
        if self._limits and self._last_commands is not None:
            self._last_commands = self._limits.compute_stop_command(self._last_commands[[1, 1]])

    def update_positions(self, positions: np.ndarray) -> bool:
        """Record the measured joints, and return whether any has been displaced."""
        previous = positions if self._positions is None else self._positions
        is_displaced = self.follow_displacement(previous, positions)
        limits, last_command = self._get_state()
        error = abs(positions - last_command)
        has_stalled = (error > limits.max_change) & (abs(positions - previous) < BLOCKED_TRAVEL * error)
        self._is_blocked = has_stalled | (error > limits.max_tracking_error)
        self._positions = positions
        self._measurement_age = 0
        return is_displaced

    def follow_displacement(self, previous: np.ndarray, positions: np.ndarray) -> bool:
        """Move the target of each joint that was displaced since `previous` to where it is now.

        A joint is displaced if it has moved away from its target, as when it is homed or pushed. A joint that
        only fails to reach its target, such as a gripper on an object, is not.

        Returns:
            Whether any target was moved.
        """
        limits = self._enforced_limits
        if limits is None or self._last_commands is None:
            return False
        error = abs(positions - self._last_commands[1])
        growth = error - abs(previous - self._last_commands[1])
        is_out_of_reach = error > limits.max_tracking_error + limits.max_change
        is_displaced = (growth > limits.min_displacement) | (is_out_of_reach & (growth > limits.max_change))
        if not is_displaced.any():
            return False
        self._last_commands = np.where(is_displaced, positions, self._last_commands).astype(np.float32)
        return True

    def check_can_hold(self) -> None:
        """Raise an Error unless a command is known that holds the robot still."""
        if not (self._limits and self._limits.can_hold):
            raise Error(
                "No command is known to hold this robot still, so send it none: the bundle has no action "
                "prior or no action types. Run `wmrt export CKPT --data DATASET --action-types TYPES`."
            )
        if self._last_commands is None:
            raise Error(
                "No command is known to hold this robot still, so send it none: its present target is "
                "unknown. Pass that target as `executed`, or an observation whose sensors measure it."
            )

    def filter_actions(self, actions: np.ndarray | None, step_count: int) -> np.ndarray:
        """Return the commands, (step_count, action_dim), for planned `actions`, or to hold if they are None.

        Raises:
            Error: The robot is stopped, and no command is known to hold it.
        """
        commands = None
        if not self.is_stopped:
            commands = self._compute_commands(actions, step_count)
        if commands is None or self.is_stopped:  # the flag is read last, so a stop discards the whole chunk
            commands = np.tile(self._compute_stop_command(), (step_count, 1))
        for command in commands:
            self.record_command(command)
        return commands

    def repeat_command(self) -> np.ndarray:
        """Return a command that adds no motion to the last one, for a call before the next step is due."""
        if self.is_stopped:
            return self.filter_actions(None, 1)[0]
        limits, last_command = self._get_state()
        command = self._limit_tracking_error(last_command, last_command, self._measurement_age)
        self.correct_last_command(command)
        self._has_repeated = True
        return np.where(limits.is_delta, np.float32(0), command)

    def _compute_commands(self, actions: np.ndarray | None, step_count: int) -> np.ndarray:
        if self._enforced_limits is None:
            return np.tile(self._compute_stop_command(), (step_count, 1)) if actions is None else actions
        limits, last_command = self._get_state()
        commands = np.empty((step_count, len(last_command)), np.float32)
        for index in range(step_count):
            if actions is None:
                command = limits.compute_hold_command(last_command)
            else:
                command = limits.limit_action(actions[index], last_command)
            commands[index] = self._limit_tracking_error(command, last_command, self._measurement_age + index)
            last_command = commands[index]
        return commands

    def _compute_stop_command(self) -> np.ndarray:
        self.check_can_hold()
        limits, last_command = self._get_state()
        command = limits.compute_stop_command(last_command)
        return self._limit_tracking_error(command, last_command, self._measurement_age)

    def _limit_tracking_error(self, command: np.ndarray, last_command: np.ndarray, age: int) -> np.ndarray:
        """Clip `command` to the joints as they were measured `age` steps ago.

        Since then a joint is assumed to have followed its commands, unless it was blocked.
        """
        limits = self._enforced_limits
        if limits is None or self._positions is None:
            return command
        low = self._positions - limits.max_tracking_error
        high = self._positions + limits.max_tracking_error
        if age:
            low = np.where(self._is_blocked, np.minimum(low, last_command), np.nan)
            high = np.where(self._is_blocked, np.maximum(high, last_command), np.nan)
        return np.fmin(np.fmax(command, low), high).astype(np.float32)  # a NaN bound has no effect

    def _get_state(self) -> tuple[ActionLimits, np.ndarray]:
        assert self._limits is not None and self._last_commands is not None
        return self._limits, self._last_commands[1]
