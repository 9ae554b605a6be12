"""When and on which thread replans run: within the control step, or in the background."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from math import ceil
from typing import NamedTuple
from weakref import WeakKeyDictionary

from wmrt.errors import first_line
from wmrt.runtime.control.replanner import NewPlan, Replanner, ReplanRequest, ReplanResult
from wmrt.runtime.control.robot import Robot, RobotStep
from wmrt.runtime.control.status import Status
from wmrt.runtime.planner import Plan

LATENCY_SAFETY_FACTOR = 1.5  # a background replan is given this multiple of the time that the last one took

log = logging.getLogger(__name__)


class Scheduler(ABC):
    """Keeps the action queues of robots filled. The robots may belong to several controllers of a planner."""

    def __init__(self, replanner: Replanner) -> None:
        self._replanner = replanner

    @property
    def is_idle(self) -> bool:
        """Whether no replan is running, so that the control thread can run a network without waiting."""
        return True

    @abstractmethod
    def update_plans(self, robot_steps: Sequence[RobotStep]) -> list[Plan]:
        """Run, start or collect the replans that are due, and return the plans that were queued."""


class ForegroundScheduler(Scheduler):
    """Runs the due replans as one batch, and waits for it."""

    def update_plans(self, robot_steps: Sequence[RobotStep]) -> list[Plan]:
        self._replanner.encode_steps(step for robot, step in robot_steps if robot.needs_observation())
        due = [(robot, robot.create_request(step)) for robot, step in robot_steps if robot.is_replan_due]
        if not due:
            return []
        results = self._replanner.replan([request for _, request in due])
        for (robot, request), result in zip(due, results, strict=True):
            robot.episode.apply_result(request, result)
        return [result.plan for result in results if isinstance(result, NewPlan)]


class LatencyTracker:
    """The number of steps that a background replan is given."""

    def __init__(self) -> None:
        self.budget_steps = 1

    def record_unfinished(self, elapsed_steps: int) -> None:
        self.budget_steps = max(self.budget_steps, ceil(LATENCY_SAFETY_FACTOR * (elapsed_steps + 1)))

    def record_finished(self) -> None:
        """Lower the budget, so that one slow replan has no lasting effect."""
        self.budget_steps = max(1, self.budget_steps - 1)


class _PendingReplan(NamedTuple):
    request: ReplanRequest
    future: Future[list[ReplanResult]]
    result_index: int
    is_shared: bool  # whether other robots wait for the same future
    start_step_index: int
    starts_from_rest: bool  # if so, the robot is holding, and the plan starts whenever it is ready


class BackgroundScheduler(Scheduler):
    """Computes each plan on a worker thread while the previous one is executed, and never waits."""

    def __init__(self, replanner: Replanner) -> None:
        super().__init__(replanner)
        self._worker = ThreadPoolExecutor(1, "wmrt-planner")
        self._pending: WeakKeyDictionary[Robot, _PendingReplan] = WeakKeyDictionary()
        self._latencies: WeakKeyDictionary[Robot, LatencyTracker] = WeakKeyDictionary()
        self._futures: list[Future[list[ReplanResult]]] = []

    @property
    def is_idle(self) -> bool:
        return all(future.done() for future in self._futures)

    def update_plans(self, robot_steps: Sequence[RobotStep]) -> list[Plan]:
        plans = []
        due = []
        for robot, step in robot_steps:
            latency = self._latencies.setdefault(robot, LatencyTracker())
            plan = self._collect_result(robot, latency)
            if plan is not None:
                plans.append(plan)
            is_due = plan is not None or robot.is_replan_due
            if is_due and step.inputs and robot.episode.pending_request is None:
                delay_steps = robot.episode.queue.commit(latency.budget_steps)
                due.append((robot, robot.create_request(step, delay_steps)))
        if due:
            self._submit_requests(due)
        return plans

    def wait_until_idle(self) -> None:
        """Block until every submitted replan has finished."""
        self._worker.submit(lambda: None).result()

    def _submit_requests(self, due: Sequence[tuple[Robot, ReplanRequest]]) -> None:
        future = self._worker.submit(self._replanner.replan, [request for _, request in due])
        self._futures = [future, *(earlier for earlier in self._futures if not earlier.done())]
        for index, (robot, request) in enumerate(due):
            starts_from_rest = not robot.episode.queue.has_plan
            robot.episode.await_result(request)
            self._pending[robot] = _PendingReplan(
                request, future, index, len(due) > 1, robot.step_index, starts_from_rest
            )

    def _collect_result(self, robot: Robot, latency: LatencyTracker) -> Plan | None:
        """Apply the robot's pending result if it is due, or hold if it is missing. Return any new plan."""
        pending = self._pending.get(robot)
        if pending is None:
            return None
        episode = robot.episode
        if pending.request is not episode.pending_request:
            self._cancel_replan(robot)
            return None
        is_needed = not (pending.starts_from_rest or episode.queue.steps_until_replan)
        if not pending.future.done():
            latency.record_unfinished(robot.step_index - pending.start_step_index)
            if is_needed:
                episode.hold(Status.LATE)
                self._cancel_replan(robot)
            return None
        if not (is_needed or pending.starts_from_rest):
            return None
        del self._pending[robot]
        if error := pending.future.exception():
            if episode.status != Status.FAILED:
                log.warning("A plan failed, so the robot holds still: %s", first_line(error))
            episode.hold_for_interval(Status.FAILED, first_line(error))
            return None
        result = pending.future.result()[pending.result_index]
        episode.apply_result(pending.request, result)
        latency.record_finished()
        return result.plan if isinstance(result, NewPlan) else None

    def _cancel_replan(self, robot: Robot) -> None:
        pending = self._pending.pop(robot)
        if not pending.is_shared:
            pending.future.cancel()
