"""What `wmrt.Planner` promises its callers."""

import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

import wmrt
from tests.commands import python, succeeds
from tests.docs.pages import ROOT
from tests.models import images, plain_costs, tiny_bundle, tiny_checkpoint
from wmrt.images import resize
from wmrt.runtime.solvers import make_solver
from wmrt.spec import ActionSpace

OBS, GOAL = images(2)
QUICK = {"samples": 24, "iterations": 3, "elites": 6}
SEARCHES = ["cem", "icem", "swm-cem", "swm-icem"]


def planner_for(name="cem", threads=1, bundle=None, **settings):
    solver = make_solver(name, **QUICK | settings)
    return wmrt.Planner(bundle or tiny_bundle(proposal=True), solver, "cpu", threads)


@pytest.fixture(scope="module")
def planner():
    return planner_for()


@pytest.mark.parametrize("name", SEARCHES)
def test_a_plan_has_the_cost_that_pytorch_gives_its_actions(name):
    plan = planner_for(name, horizon=4).plan(OBS, GOAL)
    assert plan.actions.shape == (20, 2) and plan.actions.dtype == np.float32 and plan.solver.name == name
    (expected,) = plain_costs(tiny_checkpoint(), OBS[None], GOAL, plan.actions[None])
    assert isinstance(plan.cost, float) and plan.cost == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", SEARCHES)
def test_actions_stay_within_the_bounds_but_for_swm_cem(name):
    narrow = ActionSpace(mean=(0.1, 300, 2), std=(0.7, 90, 1), low=(0.1, 299.9, 2), high=(0.3, 300.1, 2))
    actions = planner_for(name, bundle=tiny_bundle(actions=narrow), elites=1).plan(OBS, GOAL).actions
    inside = (actions >= np.array(narrow.low)) & (actions <= np.array(narrow.high))
    assert inside.all() == (name != "swm-cem")


@pytest.mark.parametrize(("name", "proposal"), [*((name, False) for name in SEARCHES), ("cem", True)])
def test_a_row_of_a_batch_is_planned_as_it_is_alone_on_any_threads(name, proposal):
    obs, goals = images(2, 5, seed=1)
    seeds = [3, 3, 0, 2**64 - 1, 9]
    together = planner_for(name, threads=3, proposal=proposal).plan(obs, goals, seeds, scenario=range(5))
    assert together.actions.shape == (5, 25, 2) and together.cost.shape == (5,)
    single = planner_for(name, proposal=proposal)
    for row in range(5):
        alone = single.plan(obs[row], goals[row], seeds[row], scenario=row)
        np.testing.assert_array_equal(alone.actions, together.actions[row])
        assert alone.cost == together.cost[row]


def test_a_batch_too_large_for_one_search_is_split_without_a_trace():
    planner = planner_for(samples=2048, iterations=1)
    obs = images(5, seed=2)
    together = planner.plan(obs, GOAL)
    np.testing.assert_array_equal(together.actions[4], planner.plan(obs[4], GOAL).actions)


def test_each_of_seed_scenario_and_replan_changes_the_noise(planner):
    keys = [{}, {"seed": 1}, {"scenario": 1}, {"replan": 1}, {}]
    plans = [planner.plan(OBS, GOAL, **each).actions.tobytes() for each in keys]
    assert len(set(plans)) == 4 and plans[0] == plans[-1]


def test_images_of_any_size_and_layout_in_memory_are_read_alike(planner):
    large = np.random.default_rng(0).integers(0, 256, (37, 90, 3), np.uint8)
    expected = planner.encode(resize(large, 16))
    assert expected.shape == (16,)
    for same in (large, np.asfortranarray(large), large[..., ::-1].copy()[..., ::-1], Image.fromarray(large)):
        np.testing.assert_array_equal(planner.encode(same), expected)
    assert not np.allclose(planner.encode(large[..., ::-1]), expected)


def test_costs_and_predictions_agree_and_forget_what_is_beyond_the_window(planner):
    frames, actions = images(6, seed=3), np.random.default_rng(0).normal(size=(7, 40, 2))
    actions[:, :25] = actions[0, :25]
    past = {"history": frames[:5], "past_actions": actions[0, :25]}
    costs = planner.costs(frames[5], GOAL, actions[:, 25:], **past)
    np.testing.assert_allclose(costs, plain_costs(tiny_checkpoint(), frames[3:], GOAL, actions[:, 15:]), 1e-4)
    gaps = planner.predict(frames[5], actions[:, 25:], **past) - planner.encode(GOAL)
    np.testing.assert_allclose(np.square(gaps).sum(-1), costs, 1e-5)


def test_a_plan_is_not_changed_by_later_ones(planner):
    first = planner.plan(OBS, GOAL)
    kept = first.actions.copy()
    planner.plan(GOAL, OBS, 1)
    np.testing.assert_array_equal(first.actions, kept)


def test_threads_that_share_a_planner_each_get_their_own_plan():
    shared = planner_for(threads=2)
    planners, obs = [shared, shared.with_solver(wmrt.ICEM(**QUICK))], images(48, seed=4)

    def work(index):
        plan = planners[index % 2].plan(obs[index], GOAL, index)
        return plan.actions.tobytes(), shared.encode(obs[index]).tobytes()

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, range(48)))
    assert together == list(map(work, range(48)))


def test_a_pickled_planner_plans_alike(planner):
    copy = pickle.loads(pickle.dumps(planner))
    np.testing.assert_array_equal(copy.plan(OBS, GOAL).actions, planner.plan(OBS, GOAL).actions)


def growth_over_ten_thousand_plans():
    planner = planner_for(samples=8, iterations=1, elites=2, horizon=1)

    def resident_after(plans):
        for seed in range(plans):
            planner.plan(OBS, GOAL, seed)
        gc.collect()
        return psutil.Process().memory_info().rss

    before = resident_after(200)
    return resident_after(10_000) - before


def test_ten_thousand_plans_leave_memory_flat():
    """In a process of its own, where no earlier test's pages come and go."""
    program = "from tests.runtime.test_planner import *; print(growth_over_ten_thousand_plans())"
    assert int(succeeds(python("-c", program, cwd=ROOT))) < 1_000_000  # 100 bytes a plan


def test_ever_new_settings_do_not_pile_up_buffers(planner):
    def held_after(samples):
        for each in samples:
            planner.with_solver(wmrt.CEM(samples=each, iterations=1)).plan(OBS, GOAL)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = held_after(range(500, 520))
        assert held_after(range(520, 560)) < 1.3 * before
    finally:
        tracemalloc.stop()


HUGE = np.broadcast_to(np.uint8(0), (9000, 9000, 3))
PAST = np.zeros((10, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"obs": OBS / 255}, r"obs must be uint8 RGB .* got float64"),
        ({"obs": OBS.astype(int)}, "got int64"),
        ({"goal": GOAL.transpose(2, 0, 1)}, r"goal must be .* got \(3, 16, 16\). Move the channel axis last"),
        ({"obs": images(2).transpose(0, 3, 1, 2)}, "Move the channel axis last"),
        ({"obs": OBS[..., 0]}, r"got \(16, 16\)"),
        ({"obs": np.dstack([OBS, OBS[..., :1]])}, r"got \(16, 16, 4\)"),
        ({"obs": images(0)}, r"got \(0, 16, 16, 3\)"),
        ({"obs": [OBS, OBS[:8]]}, "obs must be uint8 RGB"),
        ({"obs": "obs.png"}, "wmrt.read_image"),
        ({"obs": Image.fromarray(OBS).convert("HSV")}, "mode HSV"),
        ({"obs": None}, "obs must be uint8 RGB"),
        ({"obs": HUGE}, "the limit is 67,108,864 pixels"),
        ({"goal": images(2)}, r"goal must be uint8 RGB with shape \(H, W, 3\);"),
        ({"obs": images(3), "goal": images(2)}, "goal has 2 images, and obs has 3"),
        ({"seed": -1}, "seed must be a whole number"),
        ({"seed": 0.5}, "seed must be a whole number"),
        ({"obs": images(3), "seed": [1, 2]}, "one for each of 3 rows"),
        ({"history": images(2)}, "Pass history and past_actions together"),
        ({"history": images(1), "past_actions": PAST}, "1 history frames need 5 past actions; got 10"),
        ({"history": images(2), "past_actions": PAST + np.nan}, "past_actions holds NaN"),
        ({"history": images(2), "past_actions": PAST + 1e300}, "past_actions holds NaN, infinite or huge"),
        (
            {"history": images(2), "past_actions": PAST.T},
            r"past_actions must be numbers with shape \(steps, 2\)",
        ),
        ({"warm_start": np.zeros((25, 2))}, "warm_start must be numbers"),
        ({"warm_start": [[[0, 0]], [[0]]]}, "warm_start must be numbers"),
        ({"warm_start": [[["a", "b"]]]}, "warm_start must be numbers"),
    ],
)
def test_bad_input_to_plan_is_named(planner, arguments, message):
    with pytest.raises(wmrt.Error, match=message):
        planner.plan(**{"obs": OBS, "goal": GOAL} | arguments)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((25, 2), r"shape \(samples, steps, 2\); got \(25, 2\)"),
        ((0, 25, 2), r"got \(0, 25, 2\)"),
        ((4, 5, 10), r"got \(4, 5, 10\)"),
        ((4, 7, 2), "has 7 steps; the model takes them 5 at a time"),
        ((4, 0, 2), "must have 5 to 640 steps"),
        ((4, 645, 2), "must have 5 to 640 steps"),
    ],
)
def test_bad_candidates_are_named(planner, shape, message):
    with pytest.raises(wmrt.Error, match=message):
        planner.costs(OBS, GOAL, np.zeros(shape))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "cme"}, "Did you mean 'cem'"),
        ({"solver": wmrt.CEM}, "solver must be a name or settings"),
        ({"solver": wmrt.CEM(proposal=True)}, "This bundle has no proposal"),
        ({"backend": "gpu"}, "Unknown backend 'gpu'"),
        ({"threads": 0}, "threads must be a whole number"),
        ({"backend": "cpu", "precision": "fp64"}, "Unknown precision"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(wmrt.Error, match=message):
        wmrt.Planner(tiny_bundle(), **options)


@pytest.mark.parametrize("sizes", [{"envs": 0}, {"frames": 0}, {"frames": 4}])
def test_a_plan_that_cannot_occur_is_not_prepared(planner, sizes):
    with pytest.raises(wmrt.Error, match="frames from 1 to 3"):
        planner.prepare(**sizes)


def test_a_path_in_place_of_a_bundle_points_to_load():
    with pytest.raises(wmrt.Error, match=r"Planner\.load"):
        wmrt.Planner("model.wmrt")
