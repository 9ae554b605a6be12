"""Ranking, collapse and geometry give the known answers on made-up models."""

import numpy as np
import pytest

from tests.evaluate.made_up import Constant, IgnoresActions, Oracle, rewritten, tiny_planner
from tests.tasks.support import TASKS, dataset
from wmrt import Error
from wmrt.evaluate.collapse import evaluate_collapse, identifiability
from wmrt.evaluate.data import EvaluationData
from wmrt.evaluate.episodes import simulate
from wmrt.evaluate.geometry import evaluate_geometry, straightness
from wmrt.evaluate.ranking import combined, evaluate_ranking
from wmrt.evaluate.scenarios import choose_scenarios
from wmrt.model.monitors import collapse_monitors

TESTS = ("invariance", "identifiability", "counterfactual")


def states():
    return dataset("tworoom", pixels=False)


def ranking(model):
    return evaluate_ranking(model, states(), scenarios=10, candidates=24).results["ranking"]["agent"]


def collapse(model):
    results = evaluate_collapse(model, states(), scenarios=80).results
    return [results[test] for test in TESTS]


def test_an_oracle_ranks_perfectly_and_its_opposite_backwards():
    class Backwards(Oracle):
        def costs(self, *given):
            return -super().costs(*given)

    best, worst = ranking(Oracle()), ranking(Backwards())
    assert min(best["mean"], best["pooled"], -worst["mean"], -worst["pooled"]) > 0.99
    assert (best["positive"], worst["positive"], best["undefined"]) == (1, 0, 0)


@pytest.mark.parametrize("model", [Constant, IgnoresActions])
def test_a_model_that_tells_no_actions_apart_has_no_ranking(model):
    found = ranking(model())
    assert (found["mean"], found["positive"], found["undefined"]) == (None, None, 10)
    assert (found["pooled"] is None) == (model is Constant)


def test_on_cube_each_part_is_ranked_and_an_untouched_cube_is_left_out():
    data, planner = dataset("cube"), tiny_planner("cube")
    eval_data = EvaluationData(data, None, planner.spec)
    chosen = choose_scenarios(eval_data, 8)
    rows = iter(chosen.rows(eval_data))

    def gripper_cost(obs, goal, actions):
        row = next(rows)
        ends = np.array([simulate(eval_data.simulation, eval_data.states(row), each)[-1] for each in actions])
        return np.square(ends[:, 3:] - data.column("proprio_effector_pos")[row + 25]).sum(-1)

    planner.costs = gripper_cost
    found = evaluate_ranking(planner, data, scenarios=chosen, candidates=4).results["ranking"]
    assert list(found) == ["cube", "gripper", "combined"]
    assert (found["gripper"]["mean"], found["gripper"]["pooled"]) == pytest.approx((1, 1))
    assert 0 < found["cube"]["undefined"] < 8


def test_candidates_are_scored_as_executed_unless_asked_otherwise():
    seen = []

    class Spy(Oracle):
        def costs(self, obs, goal, actions):
            seen.append(actions)
            return actions.sum((1, 2))

    for unclipped in (False, True):
        evaluate_ranking(Spy(), states(), scenarios=1, score_unclipped=unclipped)
    clipped, drawn = seen
    assert drawn.shape == (64, 25, 2) and not drawn[0].any() and 0.9 < drawn[1:].std() < 1.1
    assert np.array_equal(clipped, drawn.clip(-1, 1))
    with pytest.raises(Error, match="multiple of the frameskip"):
        evaluate_ranking(Spy(), states(), goal_offset=7)


def test_the_combined_cost_scales_each_part_by_its_median_displacement():
    typical = {
        "a": np.array([1.0, 2, 30]),
        "b": np.array([0.0, 0, 12]),
    }  # b's median is 0: its mean stands in
    assert combined({"a": np.array([4.0]), "b": np.array([20.0])}, typical) == 4 / 2 + 20 / 4


def test_collapse_rates_of_made_up_models():
    class SeesTheLight(Oracle):
        def encode(self, obs):
            images = obs["pixels"]
            return np.c_[super().encode(obs), 1e4 * (images[:, 10, 100] + 0.0 + images[:, 0, 0])]

        def predict(self, obs, actions):
            return np.zeros((len(actions), 5))

    assert collapse(Oracle()) == [0, 0, 0]
    assert collapse(IgnoresActions()) == [0, 0, 1]
    assert collapse(Constant()) == [1, 1, 1]
    assert collapse(SeesTheLight())[0] > 0.9


def test_a_latent_unrelated_to_the_state_fails_identifiability_at_chance():
    rng = np.random.default_rng(0)
    grid, pairs = identifiability(rng.normal(size=(1000, 3)), rng.normal(size=(1000, 8)), np.arange(1000))
    assert pairs == pytest.approx(50_000, rel=0.01)
    for row in grid.values():
        assert list(row.values()) == pytest.approx([0.05, 0.1, 0.15], abs=0.015)


def test_identifiability_does_not_depend_on_the_states_units():
    rng = np.random.default_rng(0)
    targets, rows = rng.normal(size=(300, 2)), np.arange(300)
    assert identifiability(targets * [1024, 1], targets[:, :1], rows) == identifiability(
        targets, targets[:, :1], rows
    )


def test_straightness_of_known_paths():
    paths = np.array([[[0, 0], [1, 0], end] for end in ([3, 0], [1, 5], [0, 0], [1, 0])], float)
    np.testing.assert_array_equal(straightness(paths), [1, 0, -1, np.nan])


@pytest.mark.parametrize(("options", "offsets"), [({}, [0, 1, 2]), ({"spacing": 5}, [0, 5, 10])])
def test_an_oracles_straightness_is_the_true_paths(options, offsets):
    report = evaluate_geometry(Oracle(), states(), scenarios=60, **options)
    rows = report.scenarios.rows(EvaluationData(states(), None))
    true = straightness(states().column("proprio")[rows[:, None] + offsets])
    assert np.nanmedian(np.abs(report.episodes["straightness"] - true)) < 0.01
    assert sum(report.results["straightness"]["histogram"]["shares"]) == pytest.approx(1)


def test_a_constant_latent_has_no_straightness():
    flat = evaluate_geometry(Constant(), states(), scenarios=10).results
    assert (flat["straightness"]["mean"], flat["variance"], flat["effective_rank"], flat["mean_rms"]) == (
        None,
        0,
        0,
        1,
    )


def test_the_monitors_count_the_directions_in_use():
    latents = np.random.default_rng(0).normal(size=(5000, 8)) * [2, 2, 0, 0, 0, 0, 0, 0] + 3
    assert collapse_monitors(latents) == pytest.approx(
        {"variance": 1, "mean_rms": 3, "effective_rank": 0.25}, rel=0.03
    )


def test_geometry_needs_no_simulator(tmp_path):
    recordings = rewritten(
        dataset("tworoom"), tmp_path / "robot.h5", lambda each: {"proprio": None, "state": None}, task=None
    )
    planner = tiny_planner()
    planner.spec = planner.spec.model_copy(update={"task": None})
    assert evaluate_geometry(planner, recordings, scenarios=20).results["variance"] > 0


@pytest.mark.parametrize("name", TASKS)
def test_every_measure_writes_its_folder_on_every_task(name, tmp_path):
    for measure, more in (
        (evaluate_ranking, {"candidates": 3}),
        (evaluate_collapse, {}),
        (evaluate_geometry, {}),
    ):
        out = tmp_path / measure.__name__
        results = measure(tiny_planner(name), dataset(name), scenarios=4, out=out, **more).results
        assert (results["task"], results["scenarios"]) == (name, 4)
        assert {path.name for path in out.iterdir()} == {
            "results.json",
            "episodes.csv",
            "scenarios.json",
            "report.html",
        }
