"""Plans move as the recordings did, whatever the model says: these models are untrained."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.models import tiny_bundle
from tests.runtime.robots import bundle, checkpoint, largest_jump, observe, recordings
from wmrt import CEM, ICEM, MPPI, Adam, Controller, Error, Planner, SwmCEM
from wmrt.calibrate import calibrated
from wmrt.calibrate.motion import stretch_prior
from wmrt.costs import Goal, KeepIn, KeepOut
from wmrt.data import open_dataset
from wmrt.export import bundle_of, export
from wmrt.kernels.costs import Rollouts, keep_in_cost
from wmrt.kernels.host import limited
from wmrt.model.checkpoint import Checkpoint
from wmrt.runtime.bundle import Bundle

SMALL = {"samples": 12, "iterations": 2, "elites": 4}
SOLVERS = [
    CEM(**SMALL),
    ICEM(**SMALL),
    MPPI(**SMALL),
    CEM(**SMALL, proposal=True),
    Adam(samples=2, iterations=2),
]
START, GOAL = np.array([20.0, -10, 120]), observe([-30, 30, 105])


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
@pytest.mark.parametrize("kind", ["targets", "steps", "mixed"])
def test_no_command_jumps_further_than_the_recordings_did(kind, solver):
    controller, place = Controller(Planner(bundle(kind), solver, "cpu", 1), watch=False), START.copy()
    controller.reset(GOAL)
    actions = np.array([controller.act(observe(place)) for _ in range(32)])
    first = START if kind == "targets" else [0, 0, actions[0, 2]]
    assert (
        abs(np.diff(np.r_[[first], actions], axis=0)) <= largest_jump(kind) + 1e-3 * (kind == "targets")
    ).all()
    assert np.ptp(actions[:, 0]) > 0.1
    if kind == "mixed":
        assert set(actions[:, 2].tolist()) <= {-1, 1}
    else:
        assert np.ptp(actions[:, 2]) == 0  # the idle axis


def test_a_plan_goes_on_from_the_last_action_in_any_batch_and_costs_what_it_says():
    planner, obs = Planner(bundle("targets"), SOLVERS[3], "cpu", 1), observe(START)
    both = {name: np.stack([each, GOAL[name]]) for name, each in obs.items()}
    plan = planner.plan(both, GOAL, last_action=[[0, 0, 110], [5, 5, 130]])
    assert (abs(plan.actions[:, 0] - [[0, 0, 110], [5, 5, 130]]) <= largest_jump("targets")).all()
    alone = pickle.loads(pickle.dumps(planner)).plan(obs, GOAL, last_action=[0, 0, 110])
    assert np.array_equal(alone.actions, plan.actions[0])
    assert alone.cost == pytest.approx(planner.costs(obs, GOAL, alone.actions[None])[0], rel=1e-3)


def test_a_robot_that_starts_out_of_bounds_is_not_flung_in_or_sent_further():
    planner = Planner(bundle("targets"), CEM(horizon=12, **SMALL), "cpu", 1)
    actions = planner.plan(observe([70, 0, 150]), GOAL).actions
    assert len(actions) == 60 and actions[:, 0].max() < 70.5 and abs(actions[:, 2] - 150).max() < 0.1
    assert actions[0, 0] > 70 - 1.1 * largest_jump("targets")[0]


def test_the_published_solver_knows_nothing_of_the_prior():
    own, solver = bundle("targets"), SwmCEM(**SMALL)
    plans = [
        Planner(each, solver, "cpu", 1).plan(observe(START), GOAL).actions
        for each in (own, own.with_spec(motion=None))
    ]
    assert np.array_equal(*plans) and abs(np.diff(plans[0], axis=0)).max() > 20


def test_the_prior_of_a_known_process_is_that_process_at_any_horizon():
    rng, series = np.random.default_rng(0), np.zeros((20_000, 27, 1))
    series[:, 0] = rng.standard_normal((20_000, 1))
    for step in range(1, 27):
        series[:, step] = 0.8 * series[:, step - 1] + 0.6 * rng.standard_normal((20_000, 1))
    arrays = stretch_prior(np.tile(series, 3) * [1, 0, 0], np.zeros(3, bool))
    own = bundle("steps")
    weights = {**own.weights, **{f"prior.{name}": each for name, each in arrays.items()}}
    span, steps = (
        Bundle(own.manifest, weights, {}).prior.span(8, np.eye(8, dtype="f4").tobytes()),
        np.arange(1, 41),
    )
    np.testing.assert_allclose(span.mean(np.ones((1, 2, 3)))[0, ::3], 0.8**steps, atol=0.05)
    covariance = 0.8 ** abs(steps - steps[:, None]) - 0.8 ** (steps + steps[:, None])
    np.testing.assert_allclose((span.basis.T @ span.basis)[::3, ::3], covariance, atol=0.08)


@given(st.integers(0, 1000))
def test_limits_change_only_what_breaks_them(seed):
    rng = np.random.default_rng(seed)
    plans, last = rng.normal(0, rng.choice([0.05, 2]), (2, 4, 9, 2)).astype("f4")[0], rng.normal(0, 1, (4, 2))
    limits = np.float32([[0.5, 1], [-1, -2], [1, 2]])
    found = limited(plans, last.astype("f4"), limits)
    assert (abs(np.diff(np.concatenate([last[:, None], found], 1), axis=1)) <= limits[0] + 1e-5).all()
    assert (abs(found) <= np.maximum(limits[2], abs(last[:, None])) + 1e-5).all()
    np.testing.assert_allclose(limited(found, last.astype("f4"), limits), found, atol=1e-6)


def test_a_keep_in_box_counts_what_goes_beyond_it_or_beyond_the_start():
    states, start = np.array([[[0.5, 3.5], [1.5, 2.0]]]), np.array([[0, 3.0]])
    assert keep_in_cost(np, Rollouts(None, None, None, states, start), 0, np.array([[-1, -1], [1, 1]])) == [1]


def test_a_bundles_boxes_stay_under_another_cost():
    boxes = KeepOut("place", 0, 5) + KeepIn("place", -9, 200)
    own = tiny_bundle(readout=True).with_control(cost=Goal("mean") + boxes)
    assert str(Planner(own, backend="cpu", cost="Smooth()").cost) == f"Smooth() + {boxes}"


def test_a_tighter_change_is_obeyed_and_kept_by_the_next_export(tmp_path):
    checkpoint("targets").save(source := tmp_path / "ckpt.pt")
    export(source, out := tmp_path / "a.wmrt", action_change=[0.25, 99, 99])
    planner = Planner(export(source, out).bundle, SOLVERS[0], "cpu", 1)
    changes = abs(np.diff(planner.plan(observe(START), GOAL).actions, axis=0)).max(0)
    assert 0.2 < changes[0] <= 0.25 and planner.spec.motion.max_change[1] <= largest_jump("targets")[1] + 1e-4
    with pytest.raises(Error, match="each of the 3"):
        export(source, out, action_change=[1, 2])


def test_a_model_with_no_prior_gains_one_from_its_data():
    own = checkpoint("targets")
    plain = Checkpoint(
        own.spec.model_copy(update={"motion": None, "familiar": None}), own.model, proposal=own.proposal
    )
    assert bundle_of(plain).prior is None
    motion = bundle_of(plain, data=recordings("targets")).manifest.spec.motion
    assert (motion.absolute, motion.max_change) == (own.spec.motion.absolute, own.spec.motion.max_change)


def test_a_recipe_may_name_the_targets_and_gaps_in_the_actions_shorten_the_stretch():
    own, data = checkpoint("steps"), open_dataset(recordings("steps").path)
    data.sound_actions = np.where(np.arange(data.rows)[:, None] % 20 == 0, np.nan, data.actions)
    spec = own.spec.model_copy(update={"motion": None, "familiar": None})
    found = calibrated(replace(own, spec=spec, training={"recipe": {"data": {"targets": [1]}}}), data)
    assert found.spec.motion.absolute == (False, True, False) and found.arrays["prior.carry"].shape[1] == 17
