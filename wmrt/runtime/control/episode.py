"""One robot's progress towards one goal. It runs no network, and issues no command."""

from math import nan

import numpy as np

from wmrt.runtime.control.action_queue import ActionQueue
from wmrt.runtime.control.arrival import ArrivalState
from wmrt.runtime.control.history import EpisodeGoal, History, Step
from wmrt.runtime.control.replanner import Arrived, ReplanRequest, ReplanResult
from wmrt.runtime.control.schedule import Schedule
from wmrt.runtime.control.status import Status


class Episode:
    """A state machine over `Status`. Only its own methods assign its attributes."""

    def __init__(self, goal: EpisodeGoal, noise_key: np.ndarray, schedule: Schedule, history: int) -> None:
        """`noise_key` holds the seed and the scenario. `history` is a number of observations."""
        self.goal = goal
        self.noise_key = noise_key
        self.queue = ActionQueue(schedule)
        self.history = History(history, schedule.frameskip)
        self.status = Status.MOVING
        self.cause: str | None = None
        self.pending_request: ReplanRequest | None = None  # in the background; a hold discards it
        self._arrival = ArrivalState()
        self._plan_count = 0
        self._remaining_steps = nan

    @property
    def steps_left(self) -> float:
        if self.status == Status.ARRIVED:
            return 0.0
        if self.status != Status.MOVING or np.isnan(self._remaining_steps):
            return nan
        return max(1.0, self._remaining_steps)

    def create_copy(self) -> "Episode":
        """Return an episode with the same goal and settings, at its start."""
        return Episode(self.goal, self.noise_key, self.queue.schedule, self.history.frame_count)

    def hold(self, status: Status, cause: str | None = None) -> None:
        """Discard the plan and any pending request. The next replan is due at once."""
        self.status = status
        self.cause = cause
        self.pending_request = None
        self.queue.clear()

    def hold_for_interval(self, status: Status, cause: str | None = None) -> None:
        """Hold, with the next replan due after the schedule's usual interval."""
        self.hold(status, cause)
        self.queue.clear(self.queue.schedule.at(0).steps)

    def discard_plan(self) -> None:
        """Replan at once, from rest. The status stays."""
        self.hold(self.status, self.cause)

    def set_goal(self, goal: EpisodeGoal) -> None:
        """A pending request is kept, so that a goal which changes at every step does not stall the robot."""
        if self.pending_request is None or self.status == Status.ARRIVED:
            self.hold(Status.MOVING)
        self.goal = goal
        self._clear_progress()

    def pop_actions(self, step_count: int) -> np.ndarray | None:
        """Advance by `step_count` steps, and return their planned actions, or None to hold."""
        self._remaining_steps -= step_count
        return self.queue.pop(step_count)

    def create_request(
        self, step: Step, last_commands: np.ndarray | None, action_dim: int, delay_steps: int = 0
    ) -> ReplanRequest:
        """Return the request for a plan that starts `delay_steps` steps after `step`."""
        observations, past_actions = self.history.get_blocks()
        committed_actions, warm_start = self.queue.split_at(delay_steps)
        if committed_actions is None:
            committed_actions = np.empty((0, action_dim), np.float32)
        if last_commands is not None:
            last_commands = np.concatenate([last_commands, committed_actions])[-2:]
        return ReplanRequest(
            observations=[*observations, step],
            past_actions=np.array(past_actions).reshape(-1, action_dim),
            committed_actions=committed_actions,
            last_commands=last_commands,
            goal=self.goal,
            replan=self.queue.get_replan(delay_steps),
            warm_start=warm_start,
            noise_key=np.array([*self.noise_key.tolist(), self._plan_count], np.uint64),
            arrival=self._arrival,
        )

    def await_result(self, request: ReplanRequest) -> None:
        self.pending_request = request

    def apply_result(self, request: ReplanRequest, result: ReplanResult) -> None:
        self._arrival = result.arrival
        if isinstance(result, Arrived):
            self._remaining_steps = nan
            self.hold_for_interval(Status.ARRIVED)
        else:
            self.status = Status.MOVING
            self.cause = None
            self.pending_request = None
            self._plan_count += 1
            self._remaining_steps = nan if result.remaining_steps is None else result.remaining_steps
            self.queue.load(result.plan.elites, result.restarts_deadline)
        if request.goal is not self.goal:  # its plan is still run, but its findings are about the old goal
            self._clear_progress()
            if isinstance(result, Arrived):
                self.hold(Status.MOVING)

    def _clear_progress(self) -> None:
        self._arrival = ArrivalState()
        self._remaining_steps = nan
