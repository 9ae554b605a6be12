"""Checking a controller's arguments, and splitting them into one value for each row."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from wmrt.errors import Error
from wmrt.runtime import inputs
from wmrt.runtime.control.batch import BatchShape
from wmrt.runtime.control.history import EpisodeGoal, Step
from wmrt.runtime.goals import state_goal
from wmrt.runtime.planner import Plan, Planner


def split_steps(observed: inputs.Observed) -> list[Step]:
    arrays = observed.shaped(int(np.prod(observed.leading)))
    return [Step(dict(zip(arrays, row, strict=True))) for row in zip(*arrays.values(), strict=True)]


def split_goals(planner: Planner, goal: inputs.Observation) -> tuple[Sequence[EpisodeGoal], BatchShape]:
    if state := state_goal(planner.spec, planner.bundle.weights, goal, range(2)):
        goals = [state._replace(values=values) for values in np.atleast_2d(state.values)]
        return goals, state.values.shape[:-1]
    observed = inputs.observe(planner.spec, goal, "goal", goal=True)
    return split_steps(observed), observed.leading


def broadcast_goals(goals: Sequence[EpisodeGoal], row_count: int) -> Sequence[EpisodeGoal]:
    if len(goals) not in (1, row_count):
        raise Error(f"There are {len(goals)} goals for {row_count} rows.")
    return goals if len(goals) == row_count else [goals[0]] * row_count


def split_actions(actions: ArrayLike, name: str, action_dim: int, batch_shape: BatchShape) -> np.ndarray:
    """Return `actions` with shape (rows, action_dim). `name` is the argument's, for error messages."""
    array = inputs.finite(actions, name, action_dim, [len(batch_shape)])
    if array.shape[:-1] != batch_shape:
        raise Error(f"{name} has {len(array)} rows, and there are {batch_shape[0]}.")
    return array.astype(np.float32).reshape(-1, action_dim)


def stack_plans(plans: Sequence[Plan]) -> Plan:
    """Return one batched plan of those `plans` that have the shape of the last."""
    matching = [plan for plan in plans if plan.elites.shape == plans[-1].elites.shape]
    elites = np.stack([plan.elites for plan in matching])
    return Plan(elites[:, 0], np.array([plan.cost for plan in matching]), matching[0].solver, elites)
