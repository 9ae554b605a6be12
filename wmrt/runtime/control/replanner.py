"""Answering the replan requests of any number of episodes with as few network calls as possible."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from wmrt.model.graphs import ENCODER, VALUE, Network
from wmrt.runtime import inputs
from wmrt.runtime.control.arrival import ArrivalDetector, ArrivalEvidence, ArrivalState
from wmrt.runtime.control.history import EpisodeGoal, Step
from wmrt.runtime.control.limits import ActionLimits
from wmrt.runtime.control.schedule import Replan, Schedule
from wmrt.runtime.goals import StateGoal
from wmrt.runtime.planner import Plan, Planner
from wmrt.runtime.search import LATENTS, Problem

GOAL_BIAS_GAIN = 0.5  # the fraction of the cameras' present error that is assumed to be in the goal too
DEADLINE_MARGIN_BLOCKS = 1.5  # by how much a goal may seem out of reach before its deadline is postponed


class ReplanRequest(NamedTuple):
    observations: list[Step]  # one block apart, the present one last
    past_actions: np.ndarray  # between the observations, (steps, action_dim)
    committed_actions: np.ndarray  # whole blocks that will be executed before the plan starts
    last_commands: np.ndarray | None  # the two before the plan starts
    goal: EpisodeGoal
    replan: Replan
    warm_start: np.ndarray | None  # what will remain of the previous plan's elites
    noise_key: np.ndarray  # seed, scenario, plan index
    arrival: ArrivalState


class NewPlan(NamedTuple):
    plan: Plan
    arrival: ArrivalState
    remaining_steps: float | None  # to the goal from the start of the plan, if the bundle has a value head
    restarts_deadline: bool  # because the previous one was out of reach


class Arrived(NamedTuple):
    arrival: ArrivalState


type ReplanResult = NewPlan | Arrived


@dataclass
class _Job:
    """One request, and what has been computed for it so far."""

    request: ReplanRequest
    latents: np.ndarray  # (frames, latent_dim), as predicted for the start of the plan
    past_blocks: np.ndarray  # between them, normalised
    goal_latent: np.ndarray
    arrival: ArrivalState
    horizon: int
    remaining_steps: float | None = None
    restarts_deadline: bool = False


class Replanner:
    """It keeps nothing between calls, so one can serve many episodes, on any thread."""

    def __init__(self, planner: Planner, detects_arrival: bool) -> None:
        self._planner = planner
        self._spec = planner.spec
        self._planners_by_horizon = {
            horizon: planner.with_solver(replace(planner.solver, horizon=horizon))
            for horizon in range(1, planner.solver.horizon + 1)
        }
        thresholds = self._spec.familiar
        self._detector = ArrivalDetector(thresholds) if detects_arrival and thresholds else None
        self._limits = ActionLimits(planner.bundle) if self._detector and planner.prior else None

    def prepare(self, schedule: Schedule, history: int, row_count: int) -> None:
        """Build every graph that `row_count` episodes on `schedule` will use."""
        replans = set(schedule.replans(history, self._planner.cost.reads_value))
        # A long horizon's graph may serve the shorter ones.
        for frame_count, replan in sorted(replans, key=lambda pair: (-pair[1].horizon, pair[0])):
            planner = self._planners_by_horizon[replan.horizon]
            planner.prepare(row_count, frame_count, replan.continues, encodes=False)
        executor = self._planner.executor
        executor.prepare_call(ENCODER, row_count)
        if self._spec.value:
            executor.prepare_call(VALUE, row_count)
        if self._spec.cameras and self._spec.vectors:  # a camera-only goal needs each row encoded twice
            executor.prepare_call(ENCODER, 2 * row_count)

    def encode_steps(self, steps: Iterable[Step]) -> None:
        """Set the latent of each step that has an observation and no latent yet."""
        pending = [(step, step.inputs) for step in steps if step.latent is None and step.inputs]
        if not pending:
            return
        arrays = [np.stack([step_inputs[name] for _, step_inputs in pending]) for name in pending[0][1]]
        for (step, _), latent in zip(pending, self._planner.executor.run(ENCODER, *arrays), strict=True):
            step.latent = latent

    def replan(self, requests: Sequence[ReplanRequest]) -> list[ReplanResult]:
        """Return a result for each request. Those with equal shapes are planned as one batch."""
        camera_steps = [_get_camera_only_step(request) for request in requests]
        steps = [step for request in requests for step in (*request.observations, request.goal)]
        self.encode_steps(step for step in (*steps, *camera_steps) if isinstance(step, Step))
        jobs = [self._create_job(*pair) for pair in zip(requests, camera_steps, strict=True)]
        self._estimate_remaining_steps(jobs)

        results: dict[int, ReplanResult] = {}
        batches: dict[tuple, list[int]] = defaultdict(list)
        for index, job in enumerate(jobs):
            warm_start = job.request.warm_start
            if job.arrival.arrival_latent is None:
                warm_shape = None if warm_start is None else warm_start.shape
                batches[job.horizon, len(job.latents), warm_shape].append(index)
            else:
                results[index] = Arrived(job.arrival)
        for indices in batches.values():
            plan = self._solve_batch([jobs[index] for index in indices])
            for row, index in enumerate(indices):
                job = jobs[index]
                results[index] = NewPlan(
                    plan.row(row), job.arrival, job.remaining_steps, job.restarts_deadline
                )
        return [results[index] for index in range(len(jobs))]

    def _create_job(self, request: ReplanRequest, camera_step: Step) -> _Job:
        """Predict the state at the start of the plan, and decide whether the robot has arrived by then."""
        latents = np.array([step.latent for step in request.observations])
        goal_latent = self._compute_goal_latent(request, camera_step)
        past_blocks = self._normalise_blocks(request.past_actions)
        latents, past_blocks = self._predict_state(latents, past_blocks, request.committed_actions)
        arrival = ArrivalState(is_first_replan=False)
        last_commands = request.last_commands
        if self._detector and last_commands is not None:
            camera_distance = None
            if camera_step.latent is not None and isinstance(request.goal, Step):
                camera_distance = float(np.linalg.norm(camera_step.latent - request.goal.latent))
            evidence = ArrivalEvidence(
                latents[-1],
                goal_latent,
                camera_distance,
                is_at_deadline=not request.replan.continues,
                predict_held_latent=lambda: self._predict_held_latent(
                    latents, past_blocks, last_commands[-1]
                ),
            )
            arrival = self._detector.detect_arrival(request.arrival, evidence)
        return _Job(request, latents, past_blocks, goal_latent, arrival, request.replan.horizon)

    def _compute_goal_latent(self, request: ReplanRequest, camera_step: Step) -> np.ndarray:
        """Return the goal's latent. That of a camera-only goal is corrected by the cameras' present error.

        Near the goal the two errors are alike, unless the lighting or the cameras have changed.
        """
        present = request.observations[-1]
        assert present.latent is not None and present.inputs is not None
        if isinstance(request.goal, StateGoal):
            return self._planner.locate(request.goal, present.latent, present.inputs.get("vectors"))
        goal_latent = np.asarray(request.goal.latent)
        if camera_step.latent is None:
            return goal_latent
        return goal_latent + GOAL_BIAS_GAIN * (present.latent - camera_step.latent)

    def _normalise_blocks(self, actions: np.ndarray) -> np.ndarray:
        return self._spec.actions.normalise(actions).reshape(-1, self._spec.block_dim)

    def _predict_state(
        self, latents: np.ndarray, past_blocks: np.ndarray, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `latents` and `past_blocks` as they should be after `actions`, (steps, action_dim)."""
        network = Network("rollout", len(latents), 1)
        for block in self._normalise_blocks(actions):  # one at a time, so that no new graph is needed
            blocks = np.concatenate([past_blocks, block[None]])
            (next_latent,) = self._planner.executor.run(network, latents[None], blocks[None])
            latents = np.concatenate([latents[1:], next_latent])
            past_blocks = blocks[1:]
        return latents, past_blocks

    def _predict_held_latent(
        self, latents: np.ndarray, past_blocks: np.ndarray, command: np.ndarray
    ) -> np.ndarray:
        prior = self._planner.bundle.prior
        assert prior is not None
        commands = []
        for _ in range(self._spec.frameskip):
            command = self._limits.compute_hold_command(command) if self._limits else prior.hold(command)
            commands.append(command)
        return self._predict_state(latents, past_blocks, np.array(commands))[0][-1]

    def _estimate_remaining_steps(self, jobs: Sequence[_Job]) -> None:
        """Set each job's `remaining_steps`, and postpone the deadlines that are out of reach."""
        planner = self._planner
        if not (self._spec.value and jobs):
            return
        start_latents = np.stack([job.latents[-1] for job in jobs])
        values = planner.executor.value(start_latents, np.stack([job.goal_latent for job in jobs]))
        for job, block_count in zip(jobs, self._spec.value.blocks(values).tolist(), strict=True):
            job.remaining_steps = block_count * self._spec.frameskip
            if planner.cost.reads_value and block_count > job.horizon + DEADLINE_MARGIN_BLOCKS:
                job.restarts_deadline = True
                job.horizon = planner.solver.horizon

    def _solve_batch(self, jobs: Sequence[_Job]) -> Plan:
        horizon = jobs[0].horizon
        planner = self._planners_by_horizon[horizon]
        requests = [job.request for job in jobs]
        warm_starts = None
        if requests[0].warm_start is not None:
            warm_starts = np.array([request.warm_start for request in requests])
        problem = Problem(
            {LATENTS: np.stack([np.concatenate([job.latents, job.goal_latent[None]]) for job in jobs])},
            np.stack([job.past_blocks for job in jobs]),
            np.stack([request.noise_key for request in requests]),
            inputs.warm_blocks(self._spec, warm_starts, (len(jobs),), horizon, planner.solver.kept),
        )
        if planner.prior is None:
            return planner.solve(problem)
        return planner.solve(problem, np.array([request.last_commands for request in requests]))


def _get_camera_only_step(request: ReplanRequest) -> Step:
    """Return the present observation without its sensors if the goal has none, or else an empty step."""
    goal_inputs = request.goal.inputs if isinstance(request.goal, Step) else None
    present_inputs = request.observations[-1].inputs
    if goal_inputs is None or present_inputs is None or goal_inputs.get("sensed", True):
        return Step()
    return Step(present_inputs | {"sensed": np.zeros(1, np.float32)})
