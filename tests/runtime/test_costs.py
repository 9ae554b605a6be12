import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import wmrt
from tests.models import ACTIONS, READOUT, images, tiny_bundle, tiny_checkpoint
from wmrt.costs import (
    BUILT_IN,
    MARGIN,
    STIFFNESS,
    Cost,
    Effort,
    Function,
    Goal,
    KeepOut,
    Smooth,
    Target,
    parse,
)
from wmrt.kernels.costs import TWINS, Term
from wmrt.runtime.bundle import Bundle

CEM = wmrt.CEM(samples=32, iterations=3, elites=4, horizon=3)
LOW, HIGH = (20, None), (150, 70)
EVERY = (
    Goal("mean") + 0.5 * Effort() + Smooth() * 2 + Target("place", (90, None), "nearest")
) + 0.01 * KeepOut("place", LOW, HIGH)


def planner_with(cost, solver=CEM):
    return wmrt.Planner(tiny_bundle(readout=True), solver, "cpu", 1, cost=cost)


def last_distance(path, actions, goal):
    return ((path[:, -1] - goal) ** 2).sum(-1)


@pytest.fixture(scope="module")
def scene():
    """Candidates after one past block, and what the plain model predicts of them, in the data's units."""
    checkpoint, (earlier, obs, goal) = tiny_checkpoint(readout=True), images(3)
    every = np.random.default_rng(0).uniform(-1, 1, (8, 20, 2))
    every[:, :5] = every[0, :5]
    with torch.no_grad():
        latents = checkpoint.model.encode(torch.tensor(np.stack([earlier, obs, goal])))
        blocks = torch.tensor(ACTIONS.normalise(every)).reshape(8, 4, 10)
        path = checkpoint.model.path(latents[:2].expand(8, -1, -1), blocks)
        states = checkpoint.readout(torch.cat([latents[1].expand(8, 1, -1), path], 1)).numpy()

    def costs(cost):
        past = {"history": earlier[None], "past_actions": every[0, :5]}
        return planner_with(cost).costs(obs, goal, every[:, 5:], **past)

    return costs, every, (path - latents[2]).square().sum(-1).numpy(), READOUT.denormalise(states)


def test_distances_count_the_last_point_the_mean_or_the_nearest(scene):
    costs, _, to_goal, states = scene
    to_target = ((states[:, 1:, 0] - 90) / 40) ** 2
    for at, reduce in {
        "last": lambda x: x[:, -1],
        "mean": lambda x: x.mean(1),
        "nearest": lambda x: x.min(1),
    }.items():
        assert_allclose(costs(Goal(at)), reduce(to_goal), 1e-3)
        assert_allclose(costs(Target("place", (90, None), at)), reduce(to_target), 1e-3, 1e-5)


def test_effort_and_smoothness_are_of_the_real_actions_in_units_of_their_spread(scene):
    costs, every, _, _ = scene
    assert_allclose(costs(Effort()), ((every[:, 5:] / ACTIONS.std) ** 2).mean((1, 2)), 1e-4)
    assert_allclose(costs(Smooth()), ((np.diff(every[:, 4:], axis=1) / ACTIONS.std) ** 2).mean((1, 2)), 1e-4)


def test_a_keep_out_box_counts_the_depth_at_every_step_between_two_latents(scene):
    costs, _, _, states = scene
    middle, expected = np.median(states[..., 0]), np.zeros(8)
    for row, way in enumerate(states[..., 0]):
        for x in np.interp(np.arange(1, 16), [0, 5, 10, 15], way):
            expected[row] += max(0, min(x - (middle - MARGIN * 2), 1000 - x)) / 40
    assert expected.any()
    assert_allclose(
        costs(KeepOut("place", (middle, None), (1000, None))), STIFFNESS * 16 * expected, 1e-3, 1e-2
    )
    assert not costs(KeepOut("place", (states.max() + 1, None), None, margin=0)).any()


def test_costs_add_with_weights_and_a_function_gets_the_datas_units(scene):
    costs, every, _, _ = scene

    def first_action(path, actions, goal):
        assert (path.shape, actions.shape, goal.shape) == ((8, 3, 16), (8, 15, 2), (8, 16))
        return actions[:, 0, 1]

    total = (
        np.float32(2) * Goal() + 3 * (Effort() + first_action) + sum([Smooth(), -1 * Function(first_action)])
    )
    expected = 2 * costs(Goal()) + 3 * costs(Effort()) + costs(Smooth()) + 2 * every[:, 5, 1]
    assert_allclose(costs(total), expected, 1e-4)


@pytest.mark.parametrize(
    "solver", [CEM, wmrt.MPPI(samples=32, iterations=2, elites=8), wmrt.Adam(samples=4, iterations=5)]
)
def test_every_solver_minimises_the_cost_that_it_is_given(solver):
    obs, goal = images(2, 2)
    for cost in (EVERY, EVERY + last_distance):
        planner = planner_with(cost, solver)
        plan = planner.plan(obs, goal)
        assert_allclose(planner.costs(obs, goal, plan.actions[:, None])[:, 0], plan.cost, 1e-3)
    plain, calm = (planner_with(x, solver).plan(obs, goal).actions for x in (Goal(), Goal() + 1e3 * Effort()))
    assert np.square(calm).mean() < 0.7 * np.square(plain).mean()


def test_a_function_plans_as_the_built_in_cost_that_it_spells_out():
    obs, goal = images(2, 3)

    def careless(path, actions, goal):
        path -= goal[:, None]
        actions[:] = 9
        return np.square(path[:, -1]).sum(-1)

    assert_array_equal(
        planner_with(careless).plan(obs, goal).actions, planner_with(None).plan(obs, goal).actions
    )


def test_a_bundle_and_a_pickle_keep_the_cost(tmp_path):
    assert parse(str(EVERY)) == EVERY
    tiny_bundle(readout=True).with_control(2, 5, EVERY).save(tmp_path / "a.wmrt")
    controller = wmrt.Controller(wmrt.Planner.load(tmp_path / "a.wmrt", backend="cpu"))
    assert (controller.history, controller.schedule.every, controller.planner.cost) == (2, 5, EVERY)
    assert pickle.loads(pickle.dumps(planner_with(EVERY))).cost == EVERY
    with pytest.raises(wmrt.Error, match="only built-in"):
        tiny_bundle().with_control(cost=Goal() + last_distance)


@pytest.mark.parametrize(
    ("cost", "cause"),
    [
        ("Goal() + Smoth()", "smooth"),
        ("Goal() - Smooth()", "Cannot read the cost"),
        ("__import__('os').getcwd()", "cost"),
        ("Goal() * Smooth()", "finite number"),
        ("Goal('first')", "nearest"),
        ("3", "A cost is"),
        ("KeepOut('joints', 0, 1)", "reads out 'place'"),
        ("KeepOut('place', (0, 0, 0), 1)", "2 dimensions"),
        ("KeepOut('place', 2, 1)", "above its high"),
        ("KeepOut('place', None, None)", "at least one side"),
        (Goal, "such as Goal"),
        (lambda path, actions, goal: path.sum(), "a cost for each of 32 rows"),
        (lambda path, actions, goal: np.full(len(path), np.nan), "no plan has a finite cost"),
    ],
)
def test_a_bad_cost_is_refused_with_the_cause(cost, cause):
    with pytest.raises(wmrt.Error, match=cause):
        planner_with(cost).plan(*images(2))


def test_a_state_cost_needs_a_readout_and_adam_a_function_with_a_gradient():
    with pytest.raises(wmrt.Error, match="wmrt train readout"):
        wmrt.Planner(tiny_bundle(), backend="cpu", cost=Target("place", 0))
    with pytest.raises(wmrt.Error, match="torch tensors"):
        planner_with(lambda path, *_: np.asarray(path)[:, 0, 0], wmrt.Adam()).plan(*images(2))


def test_a_cost_added_as_architecture_md_describes_is_stored_and_planned_with(monkeypatch, tmp_path):
    @dataclass(frozen=True)
    class FinalState(Cost):
        uses_readout = True

        scale: float

        def term(self, spec):
            return Term("final_state_cost", self.scale, 0, 0)

    def final_state_cost(xp, rollouts, mode, table):
        return xp.square(rollouts.states[..., -1, :]).sum(-1)

    monkeypatch.setitem(BUILT_IN, "finalstate", FinalState)
    monkeypatch.setitem(TWINS, "final_state_cost", final_state_cost)
    tiny_bundle(readout=True).with_control(cost=parse("FinalState(2.0)")).save(tmp_path / "model.wmrt")
    planner = wmrt.Planner(Bundle.load(tmp_path / "model.wmrt"), CEM, "cpu", 1)
    assert str(planner.cost) == "FinalState(2.0)"

    observation, goal = images(2)
    plan = planner.plan(observation, goal)
    expected = planner_with(2 * Target("place", READOUT.mean)).plan(observation, goal)
    assert plan.cost > 0
    assert_allclose(plan.cost, expected.cost, rtol=1e-5)
    assert_allclose(plan.actions, expected.actions, rtol=1e-5)
