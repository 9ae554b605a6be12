"""The closed loop. Robots, evaluation, the server and stable-worldmodel scripts all run this one."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from wmrt.errors import Error
from wmrt.runtime import inputs
from wmrt.runtime.control import arguments
from wmrt.runtime.control.batch import RobotBatch, Rows
from wmrt.runtime.control.config import ControlConfig, check_can_hold, check_verdict
from wmrt.runtime.control.episode import Episode
from wmrt.runtime.control.history import EpisodeGoal, Step
from wmrt.runtime.control.monitor import InputMonitor
from wmrt.runtime.control.rate import RateLimiter
from wmrt.runtime.control.replanner import Replanner
from wmrt.runtime.control.robot import RobotConfig, RobotStep
from wmrt.runtime.control.schedulers import BackgroundScheduler, ForegroundScheduler, Scheduler
from wmrt.runtime.inputs import Observation
from wmrt.runtime.planner import Counter, Plan, Planner


class SubmittedObservation(list[RobotStep]):
    """An observation that has passed the input monitor, with an entry for each row."""


class Controller:
    """Call `reset(goal)`, then `act(obs)` at every step, and execute the action that it returns.

    In a batch, each row is a robot of its own. One thread runs the loop; `stop` may be called from any.

    Args:
        planner: May be shared with other controllers.
        replan_every: Steps between plans. The default is the bundle's setting, or else whole plans.
        history: Observations that a plan reads. The default is the bundle's, or else the model's window.
        background: Run in real time: plan on a thread, and take at most `spec.fps` steps a second.
        watch: Refuse goals unlike the recordings, and hold at the goal and on such observations.
        allow_failed_verdict: Run in the background although the bundle failed its offline check.
        clock: Returns the time in seconds. The default is `time.monotonic`.
    """

    def __init__(
        self,
        planner: Planner,
        replan_every: int | None = None,
        history: int | None = None,
        *,
        background: bool = False,
        watch: bool = True,
        allow_failed_verdict: bool = False,
        clock: Callable[[], float] | None = None,
    ) -> None:
        config = ControlConfig(replan_every, history, watch)
        self.planner = planner
        self.spec = spec = planner.spec
        self.inputs = spec.inputs
        self.background = background
        self.schedule = config.create_schedule(planner)
        self.history = config.resolve_history(planner)
        if background:
            check_can_hold(planner.bundle, "background=True")
            if not allow_failed_verdict:
                check_verdict(planner.bundle, "allow_failed_verdict=True")
        if watch and spec.motion:
            check_can_hold(planner.bundle, "watch=True, the default,")
        self._robot_config = RobotConfig.create(planner, watch, is_simulated=False)
        self._simulator_config = RobotConfig.create(planner, watch, is_simulated=True)
        self._is_monitoring = self._robot_config.monitors_inputs
        self._goal_monitor = InputMonitor(spec, planner.bundle.weights) if self._is_monitoring else None
        self._replanner = Replanner(planner, self._is_monitoring)
        scheduler_class = BackgroundScheduler if background else ForegroundScheduler
        self.scheduler: Scheduler = scheduler_class(self._replanner)
        self._rate_limiter = RateLimiter(spec.fps if background else None, clock)
        self._batch = RobotBatch()
        self._plans: list[Plan] = []

    @property
    def chunk_length(self) -> int:
        """The number of steps that `predict_action_chunk` returns."""
        return self.spec.frameskip if self.background else self.schedule.compute_chunk_length(self.history)

    @property
    def status(self) -> Any:
        """A `Status`, or an array of its strings for a batch."""
        statuses = [robot.status for robot in self._batch.robots]
        return np.array([status.value for status in statuses]) if self._batch.shape else statuses[0]

    @property
    def cause(self) -> Any:
        """Which input is `unfamiliar`, or the error of a plan that `failed`, or None. A list for a batch."""
        causes = [None if robot.is_stopped else robot.episode.cause for robot in self._batch.robots]
        return causes if self._batch.shape else causes[0]

    @property
    def steps_left(self) -> Any:
        """How many more steps the goal should take: 0 once `arrived`, and NaN where that is not known."""
        counts = [np.nan if robot.is_stopped else robot.episode.steps_left for robot in self._batch.robots]
        return np.array(counts) if self._batch.shape else counts[0]

    @property
    def plan(self) -> Plan | None:
        """The latest plan, for the rows that made it."""
        if not self._plans:
            return None
        return arguments.stack_plans(self._plans) if self._batch.shape else self._plans[0]

    def prepare(self, envs: int = 1) -> None:
        """Build every graph that a loop of `envs` rows will use, so that no step has to."""
        self._replanner.prepare(self.schedule, self.history, envs)

    def reset(
        self,
        goal: Observation,
        seed: Counter = 0,
        scenario: Counter = 0,
        rows: Rows = None,
        *,
        simulated: bool = False,
    ) -> None:
        """Start an episode, and release an earlier `stop`. Commands continue from the last one.

        Args:
            goal: One goal, or one a row.
            seed: With `scenario`, the key of the solver's noise. Each is one integer, or one a row.
            rows: Indices or a mask of the rows to start while the others continue. The default is all.
            simulated: The episode has a new, simulated robot, so nothing carries over from the last. A row
                whose goal is refused is stopped, and the commands of a stopped row need not be true holds.

        Raises:
            Error: An argument is malformed, or the goal is unlike the recordings. Nothing has changed.
        """
        snapshot = self._batch.stop_flag.take_snapshot()
        goals, goal_shape = arguments.split_goals(self.planner, goal)
        if rows is None:
            indices = list(range(max(len(goals), np.size(seed), np.size(scenario))))
        else:
            indices = self._batch.select_rows(rows)
        noise_keys = inputs.noise_keys(len(indices), seed=seed, scenario=scenario)
        row_goals = arguments.broadcast_goals(goals, len(indices))
        episodes = [
            Episode(*pair, self.schedule, self.history) for pair in zip(row_goals, noise_keys, strict=True)
        ]
        is_refused = self._check_goals(goals, raises=not simulated)
        self._encode_goals(goals)
        config = self._simulator_config if simulated else self._robot_config
        if rows is None:
            is_batch = bool(goal_shape or np.ndim(seed) or np.ndim(scenario))
            self._batch.start_all(episodes, is_batch, config, snapshot)
            self._plans = []
            if self._rate_limiter.has_paused():
                self._batch.come_to_rest()
        else:
            self._batch.start_rows(indices, episodes, config, snapshot)
        if any(is_refused):
            self._batch.stop(np.array(indices)[np.broadcast_to(is_refused, len(indices))])

    def set_goal(self, goal: Observation, rows: Rows = None) -> None:
        """Plan for another goal from the next plan on, keep the history, and release an earlier `stop`.

        Raises:
            Error: The goal is malformed, or unlike the recordings. Nothing has changed.
        """
        snapshot = self._batch.stop_flag.take_snapshot()
        indices = self._batch.select_rows(rows)
        goals, _ = arguments.split_goals(self.planner, goal)
        self._check_goals(goals, raises=True)
        self._encode_goals(goals)
        for row, row_goal in zip(indices, arguments.broadcast_goals(goals, len(indices)), strict=True):
            self._batch.robots[row].set_goal(row_goal, snapshot)

    def stop(self, rows: Rows = None) -> None:
        """Hold `rows` still until a later call of `reset` or `set_goal`. The default is all rows.

        It takes no lock, so any thread or signal handler may call it, also while another call is running.
        Where no command is known to hold a stopped robot, `act` raises an Error.
        """
        self._batch.stop(rows)

    def remember(self, obs: Observation, action: ArrayLike, rows: Rows = None) -> None:
        """Add a step that something else chose to the history. With `obs` None, only its action is known."""
        steps = self._split_observation(obs, allows_nan=False)
        commands = arguments.split_actions(action, "action", self.spec.actions.dim, self._batch.shape)
        for row in self._batch.select_rows(rows):
            self._batch.robots[row].remember(steps[row], commands[row])

    def needs_observation(self) -> np.ndarray:
        """Return, for each row, whether the next `act` reads `obs`. If none does, `obs` may be None."""
        if self.background:
            return np.array([not robot.is_stopped for robot in self._batch.robots])
        return np.array([robot.needs_observation() for robot in self._batch.robots])

    def act(self, obs: Observation, executed: ArrayLike | None = None) -> np.ndarray:
        """Return the next command, ([N,] action_dim), as float32 in the data's units.

        Args:
            obs: The present observation, or None where `needs_observation` allows it.
            executed: What was really done with the last command, if a limit or a person changed it. Before
                the first command, it is the robot's present target.
        """
        return self._run_steps(self._observe(obs, executed, 1), 1)[..., 0, :]

    def predict_action_chunk(self, obs: Observation, executed: ArrayLike | None = None) -> np.ndarray:
        """Return the next commands, ([N,] chunk_length, action_dim), to execute before the next call.

        They are those that `act` gives when it sees only the first step's observation. The arguments are
        those of `act`. `obs` may also be the result of `submit_observation`.
        """
        robot_steps = obs if isinstance(obs, SubmittedObservation) else self.submit_observation(obs, executed)
        return self._run_steps(robot_steps, self.chunk_length)

    def submit_observation(self, obs: Observation, executed: ArrayLike | None = None) -> SubmittedObservation:
        """Check the observation of the next chunk, so that a shared scheduler can plan it in a batch."""
        return SubmittedObservation(self._observe(obs, executed, self.chunk_length))

    def _observe(self, obs: Observation, executed: ArrayLike | None, step_count: int) -> list[RobotStep]:
        steps = self._split_observation(obs, allows_nan=self._is_monitoring)
        corrections: np.ndarray | list[None] = [None] * len(steps)
        if executed is not None:
            corrections = arguments.split_actions(
                executed, "executed", self.spec.actions.dim, self._batch.shape
            )
        if self.background and self._rate_limiter.has_paused():  # a simulator may take any time for a step
            self._batch.come_to_rest()
        for robot in self._batch.robots:
            robot.align_replan(step_count)
        if obs is None and self.needs_observation().any():
            raise Error("This step needs an observation.")
        for robot, step, correction in zip(self._batch.robots, steps, corrections, strict=True):
            robot.observe(step, correction, self._replanner, self.scheduler.is_idle)
        return [RobotStep(*pair) for pair in zip(self._batch.robots, steps, strict=True)]

    def _run_steps(self, robot_steps: Sequence[RobotStep], step_count: int) -> np.ndarray:
        """Return the commands of the next `step_count` steps, ([N,] step_count, action_dim)."""
        is_due = self._admit_steps(step_count)
        if is_due:
            self._plans = self.scheduler.update_plans(robot_steps) or self._plans
        for robot, _ in robot_steps:  # so that no row records commands that the caller never gets
            robot.check_can_issue()
        if is_due:
            commands = [robot.issue_commands(step, step_count) for robot, step in robot_steps]
        else:
            commands = [robot.repeat_command(step_count) for robot, _ in robot_steps]
        return np.array(commands if self._batch.shape else commands[0], np.float32)

    def _admit_steps(self, step_count: int) -> bool:
        """Return whether `step_count` new steps are due, and if so count them against the rate."""
        if delay := self._rate_limiter.get_delay(step_count):
            if all(robot.can_repeat for robot in self._batch.robots):
                return False
            time.sleep(delay)
        self._rate_limiter.record_steps(step_count)
        return True

    def _check_goals(self, goals: Sequence[EpisodeGoal], raises: bool) -> list[bool]:
        """Return for each goal whether the monitor refuses it, or else raise the monitor's Error."""
        is_refused = [False] * len(goals)
        if self._goal_monitor is None:
            return is_refused
        for index, goal in enumerate(goals):
            try:
                self._goal_monitor.check_goal((goal.inputs or {}) if isinstance(goal, Step) else goal)
            except Error:
                if raises:
                    raise
                is_refused[index] = True
        return is_refused

    def _encode_goals(self, goals: Sequence[EpisodeGoal]) -> None:
        if not self.background:  # there the worker does it, so that the loop never waits for the planner
            self._replanner.encode_steps(goal for goal in goals if isinstance(goal, Step))

    def _split_observation(self, obs: Observation, allows_nan: bool) -> list[Step]:
        robots = self._batch.robots
        if obs is None:
            return [Step() for _ in robots]
        observed = inputs.observe(self.spec, obs, "obs", allows_nan=allows_nan)
        self._batch.match_shape(observed.leading)
        return arguments.split_steps(observed)
