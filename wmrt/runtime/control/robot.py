"""One row of a controller: the state that outlives episodes, and the current episode."""

from typing import NamedTuple

import numpy as np

from wmrt.errors import Error
from wmrt.runtime.control.episode import Episode
from wmrt.runtime.control.history import EpisodeGoal, Step
from wmrt.runtime.control.limits import ActionLimits
from wmrt.runtime.control.monitor import Anomaly, InputMonitor
from wmrt.runtime.control.replanner import Replanner, ReplanRequest
from wmrt.runtime.control.safety import SafetyFilter, StopFlag, StopSnapshot
from wmrt.runtime.control.status import Status
from wmrt.runtime.planner import Planner


class RobotConfig(NamedTuple):
    planner: Planner
    limits: ActionLimits | None  # None with no action prior
    monitors_inputs: bool
    tracks_joints: bool  # whether measured joints limit the commands
    is_simulated: bool  # if so, nothing executes the commands of a stopped row

    @classmethod
    def create(cls, planner: Planner, watch: bool, is_simulated: bool) -> "RobotConfig":
        """An unwatched simulation is the published protocol, in which nothing corrects a plan's actions."""
        is_published = is_simulated and not watch
        spec = planner.spec
        return cls(
            planner,
            limits=ActionLimits(planner.bundle, ramps_from_zero=not is_published) if spec.motion else None,
            monitors_inputs=bool(watch and spec.motion and spec.familiar),
            tracks_joints=planner.prior is not None and not is_published,
            is_simulated=is_simulated,
        )


class RobotStep(NamedTuple):
    """A robot, and its checked observation of the present step."""

    robot: "Robot"
    step: Step


class Robot:
    """Passes observations through the input monitor, and planned actions through the safety filter."""

    def __init__(self, config: RobotConfig, stop_flag: StopFlag, row: int, episode: Episode) -> None:
        planner = config.planner
        self.config = config
        self.episode = episode
        self.safety_filter = SafetyFilter(config.limits, planner.prior is not None, stop_flag, row)
        self.step_index = 0
        self._stop_flag = stop_flag
        self._is_holding = True
        self._spec = planner.spec
        self._prior = planner.bundle.prior
        self._monitor = InputMonitor(self._spec, planner.bundle.weights) if config.monitors_inputs else None
        self._last_valid_step: Step | None = None
        self._previous_episode_step: Step | None = None  # until it is compared with the new episode's first

    @property
    def is_stopped(self) -> bool:
        return self.safety_filter.is_stopped

    @property
    def status(self) -> Status:
        return Status.STOPPED if self.is_stopped else self.episode.status

    @property
    def can_repeat(self) -> bool:
        """Whether `repeat_command` knows a command that adds no motion."""
        return self.is_stopped or bool(self.config.limits and self.config.limits.can_repeat)

    @property
    def is_replan_due(self) -> bool:
        return not (self.episode.queue.steps_until_replan or self.is_stopped)

    def needs_observation(self) -> bool:
        episode = self.episode
        return not self.is_stopped and episode.queue.needs_observation(episode.history.frame_count)

    def create_peer(self, row: int) -> "Robot":
        """Return a new robot that starts this one's episode, and is stopped if all rows are."""
        episode = self.episode.create_copy()
        peer = Robot(self.config, self._stop_flag, row, episode)
        peer.start_episode(episode, self.safety_filter.resumed_at)
        return peer

    def start_episode(self, episode: Episode, snapshot: StopSnapshot) -> None:
        """Replace the episode, and release the stop requests that were made before `snapshot`."""
        self.episode = episode
        self._previous_episode_step = self._last_valid_step
        if self.config.planner.prior is None:  # the swm solvers start each episode from the observation
            self.safety_filter.forget_commands()
        self._resume(snapshot)

    def set_goal(self, goal: EpisodeGoal, snapshot: StopSnapshot) -> None:
        """Replace the goal, and release the stop requests that were made before `snapshot`."""
        if self.is_stopped:
            self.episode.discard_plan()
        self.episode.set_goal(goal)
        self._resume(snapshot)

    def align_replan(self, step_count: int) -> None:
        """Replan now if the next replan would fall within a chunk of `step_count` steps."""
        if self.episode.queue.steps_until_replan % step_count:
            self.episode.discard_plan()

    def come_to_rest(self) -> None:
        """Forget the speeds, the plan and the history from before a pause of the loop."""
        self.safety_filter.assume_zero_speed()
        self.episode.history.clear()
        if self.episode.queue.has_plan:
            self.episode.discard_plan()

    def remember(self, step: Step, command: np.ndarray) -> None:
        self.safety_filter.record_command(command)
        self.episode.history.append(step, command)
        self.step_index += 1
        self._is_holding = False

    def observe(
        self, step: Step, executed: np.ndarray | None, replanner: Replanner, is_planner_idle: bool
    ) -> None:
        """Check the observation, and update the safety filter. An anomalous one is removed from `step`."""
        if not is_planner_idle:  # the loop was running until just now, so the robot has not been homed
            self._previous_episode_step = None
        episode = self.episode
        if executed is not None:
            episode.history.correct_last_command(self.safety_filter.correct_last_command(executed))
        if self.is_stopped:
            episode.discard_plan()
        if step.inputs is None:
            self._initialise_speeds()
            return
        anomaly = None
        if self._monitor:
            last_commands = self.safety_filter.last_commands
            last_command = None if last_commands is None else last_commands[1]
            anomaly = self._monitor.check_observation(
                step.inputs, last_command, self.step_index, self._is_holding
            )
        if self.safety_filter.last_commands is None:
            self._initialise_target(step, anomaly, replanner)
        if self.config.tracks_joints and self._detect_displacement(step, anomaly, replanner):
            episode.history.clear()
            episode.discard_plan()
        if anomaly:
            episode.hold_for_interval(Status.UNFAMILIAR, anomaly.format_cause())
            step.inputs = None
            return
        self._last_valid_step = step
        self._previous_episode_step = None
        if episode.status == Status.UNFAMILIAR and episode.pending_request is None:
            episode.discard_plan()

    def create_request(self, step: Step, delay_steps: int = 0) -> ReplanRequest:
        last_commands = self.safety_filter.last_commands
        return self.episode.create_request(step, last_commands, self._spec.actions.dim, delay_steps)

    def check_can_issue(self) -> None:
        """Raise an Error if the robot is stopped, and no command is known to hold it."""
        if self.is_stopped and not self.config.is_simulated:
            self.safety_filter.check_can_hold()

    def issue_commands(self, step: Step, step_count: int) -> np.ndarray:
        """Return the next commands, (step_count, action_dim). `step` is the first of those steps."""
        actions = self.episode.pop_actions(step_count)
        if self.config.is_simulated and self.is_stopped and not self.safety_filter.can_hold:
            space = self._spec.actions
            commands = np.tile(space.clip(np.array(space.mean, np.float32)), (step_count, 1))
        else:
            commands = self.safety_filter.filter_actions(actions, step_count)
        for index, command in enumerate(commands):
            self.episode.history.append(Step() if index else step, command)
        self.step_index += step_count
        self._is_holding = actions is None or self.is_stopped
        return commands

    def repeat_command(self, step_count: int) -> np.ndarray:
        """Return commands, (step_count, action_dim), that advance neither the robot nor its plan."""
        return np.tile(self.safety_filter.repeat_command(), (step_count, 1))

    def _resume(self, snapshot: StopSnapshot) -> None:
        if self._monitor:
            self._monitor.clear_stalls()
        self.safety_filter.resume(snapshot)

    def _initialise_speeds(self) -> None:
        """With no position dimension, the command that holds is known without any observation."""
        if self._prior and self.safety_filter.last_commands is None and not self._prior.absolute.any():
            self.safety_filter.correct_last_command(np.zeros(self._spec.actions.dim, np.float32))

    def _initialise_target(self, step: Step, anomaly: Anomaly | None, replanner: Replanner) -> None:
        """Before the first command, derive from the observation which command holds the robot still."""
        prior = self._prior
        if prior is None or (prior.needs_latent and self.is_stopped and not self.config.is_simulated):
            return  # an estimate from the latent is good enough to plan from, and not to stop at
        assert step.inputs is not None
        vectors = step.inputs.get("vectors")
        lacks_positions = any(prior.motion.sensed) and prior.measure_positions(vectors) is None
        if anomaly and (prior.needs_latent or lacks_positions):
            raise Error(
                f"The first observation's {anomaly.input_name!r} {anomaly.reason}, so where the robot stands "
                "is unknown. Check that input, or pass the robot's present target as `executed`."
            )
        if prior.needs_latent:
            replanner.encode_steps([step])
        target = prior.at_rest(vectors, step.latent)
        self.safety_filter.correct_last_command(prior.hold(target))

    def _detect_displacement(self, step: Step, anomaly: Anomaly | None, replanner: Replanner) -> bool:
        """Give the safety filter the joints' positions, and return whether it found any displaced."""
        prior = self._prior
        assert prior is not None and step.inputs is not None
        if self.safety_filter.last_commands is None:
            return False
        positions = prior.measure_positions(step.inputs.get("vectors"))
        is_displaced = positions is not None and self.safety_filter.update_positions(positions)
        # An estimate from the latent is too noisy to act on, except to find a robot that was reset.
        previous_step = self._previous_episode_step
        if prior.needs_latent and previous_step and not anomaly and not self.is_stopped:
            replanner.encode_steps([previous_step])
            replanner.encode_steps([step])
            estimates = [prior.estimate_positions(each.latent) for each in (previous_step, step)]
            is_displaced |= self.safety_filter.follow_displacement(*estimates)
        return is_displaced
