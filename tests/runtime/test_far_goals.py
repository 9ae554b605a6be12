import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import wmrt
from tests.models import ACTIONS, images, tiny_bundle, tiny_checkpoint
from wmrt.costs import Goal, StepsToGoal

SMALL = wmrt.CEM(samples=16, iterations=2, elites=4)


def planner(value, solver=SMALL, cost=None):
    return wmrt.Planner(tiny_bundle(value=value), solver, "cpu", 1, cost=cost)


@torch.no_grad()
def test_a_far_goal_costs_the_lag_behind_a_steady_approach():
    checkpoint, (obs, goal) = tiny_checkpoint(value=9), images(2)
    actions = np.random.default_rng(0).uniform(-1, 1, (8, 15, 2))
    start, end = checkpoint.model.encode(torch.tensor(np.stack([obs, goal])))
    path = checkpoint.model.path(
        start.expand(8, 1, -1), torch.tensor(ACTIONS.normalise(actions)).reshape(8, 3, 10)
    )
    gained = (checkpoint.value(start, end) - checkpoint.value(path, end)).numpy()
    lags = np.maximum([0.4, 0.8, 1.2] - gained, 0)
    assert_allclose(planner(9).costs(obs, goal, actions), 8 * lags.mean(1), 1e-3)


def test_a_goal_within_reach_is_planned_for_as_with_no_value_head():
    obs, goal = images(2, 3)
    assert planner(2).cost == StepsToGoal()
    assert_array_equal(planner(2).plan(obs, goal).actions, planner(2, cost=Goal()).plan(obs, goal).actions)


@pytest.mark.parametrize("solver", [SMALL, wmrt.Adam(samples=4, iterations=3)], ids=str)
def test_near_and_far_goals_in_one_batch_each_get_their_own_cost(solver):
    obs, goal = images(2, 12)
    usual = np.median(planner(0).executor.value(*map(planner(0).encode, (obs, goal))))
    own = planner(float(6 - usual), solver)
    plan = own.plan(obs, goal)
    assert_allclose(plan.cost, own.costs(obs, goal, plan.actions[:, None])[:, 0], 1e-3)
    near = np.isclose(plan.cost, own.with_cost(Goal()).costs(obs, goal, plan.actions[:, None])[:, 0], 1e-3)
    assert near.sum() == 6


@pytest.mark.parametrize(
    ("value", "cost", "horizons"),
    [(-3, None, [5, 4, 3, 2, 1, 5]), (9, None, [5] * 6), (9, Goal(), [5, 4, 3, 2, 1, 5])],
)
def test_a_deadline_is_put_off_while_the_goal_is_out_of_reach(value, cost, horizons):
    (obs, goal), controller, found = images(2), wmrt.Controller(planner(value, cost=cost), 5), []
    controller.reset(goal)
    for _ in range(30):
        controller.act(obs)
        found.append(controller.plan.solver.horizon)
    assert found[::5] == horizons


def test_steps_left_counts_down_between_plans_and_is_nan_where_it_is_not_known():
    (obs, goal), controller = images(2), wmrt.Controller(own := planner(12), 5)
    controller.reset(goal)
    assert np.isnan(controller.steps_left)
    left = [(controller.act(obs), controller.steps_left)[1] for _ in range(5)]
    value = float(own.executor.value(own.encode(obs), own.encode(goal)))
    blocks = (left[0] + 1) / 5
    assert (1 - 0.97**blocks) / 0.03 == pytest.approx(value, 1e-4)
    assert_allclose(np.diff(left), -1, 1e-4)
    controller.set_goal(obs)
    assert np.isnan(controller.steps_left)
    (plain := wmrt.Controller(planner(None))).reset(goal)
    plain.act(obs)
    assert np.isnan(plain.steps_left)


def test_the_cost_needs_the_head():
    with pytest.raises(wmrt.Error, match="wmrt train value"):
        planner(None, cost="StepsToGoal()")
