from dataclasses import replace

import numpy as np
import pytest

from tests.evaluate.made_up import rewritten, tiny_planner
from tests.oracles.evaluation import SwmEvaluation, scripted
from tests.tasks.support import TASKS, dataset, longest, simulator
from wmrt import ICEM, Adam, Controller, Error, Planner
from wmrt.evaluate.crew import Crew, WorkerContext
from wmrt.evaluate.data import EvaluationData
from wmrt.evaluate.episodes import Protocol, load_batch, run_batch
from wmrt.evaluate.noops import evaluate_noops
from wmrt.evaluate.scenarios import Scenarios, choose_scenarios
from wmrt.evaluate.simulation import named
from wmrt.evaluate.success import evaluate_success
from wmrt.spec import Architecture, Split

SIZE_32 = Architecture(image_size=32, patch_size=8)
SMALL_ICEM = ICEM(samples=16, iterations=2, elites=4)


def run(planner, data, rows, protocol):
    eval_data, planners, rows = EvaluationData(data, None, planner.spec), {"": planner}, np.array(rows)
    batch = load_batch(
        eval_data, np.arange(len(rows)), rows, rows + 25, np.full(len(rows), 7), protocol, planners
    )
    return run_batch(WorkerContext(eval_data.simulation, planners), batch, protocol)[""]


@pytest.mark.filterwarnings("ignore:.*WARN")  # gymnasium's remarks on SWM's environments
@pytest.mark.parametrize(("name", "count"), [("tworoom", 30), ("pusht", 30), ("reacher", 30), ("cube", 8)])
def test_outcomes_equal_those_of_swms_world_evaluate(name, count):
    data = dataset(name)
    report = evaluate_success(scripted(data, 32), data, scenarios=count, baselines=False)
    ours = report.episodes[f"success:planner:{report.results['metric']}"]
    peer = SwmEvaluation(data, 1)
    peer.world.envs.envs[0].unwrapped.render = lambda **_: np.zeros((32, 32, 3), np.uint8)  # nothing reads it
    theirs = [peer.run(row[None])[0] for row in report.scenarios.rows(EvaluationData(data, name))]
    peer.world.close()
    assert ours.tolist() == theirs
    assert 0 < ours.sum() < count


@pytest.mark.parametrize("name", TASKS)
def test_replay_succeeds_and_doing_nothing_hardly_does(name):
    count = 16 if name == "cube" else 40
    results = evaluate_success(tiny_planner(name), dataset(name), scenarios=count).results
    assert results["scenarios"] == count
    assert results["baselines"]["replay"]["success"] >= (0.9 if name == "pusht" else 1)
    assert results["baselines"]["zero"]["success_ex_noop"] <= 0.1
    assert list(results["metrics"]) == (
        ["cube", "gripper", "both"] if name == "cube" else [results["metric"]]
    )


def test_cubes_both_is_two_arrivals_at_any_times_and_either_no_op_drops_a_scenario():
    data = dataset("cube")
    report = evaluate_success(scripted(data, 32), data, scenarios=30, baselines=False)
    columns, results = report.episodes, report.results
    cube, gripper = columns["success:planner:cube"], columns["success:planner:gripper"]
    hard = ~(columns["noop:cube"] | columns["noop:gripper"])
    assert np.array_equal(columns["success:planner:both"], cube & gripper)
    assert (gripper & ~columns["final:planner:gripper"]).any()
    assert results["scenarios_ex_noop"] == hard.sum() < 30
    assert results["success_ex_noop"] == cube[hard].mean()
    assert results["noop_rate"] == columns["noop:cube"].mean()


def test_noops_count_every_valid_start_as_a_plain_loop_does():
    data = dataset("cube")
    cube, gripper = data.column("privileged_block_0_pos"), data.column("proprio_effector_pos")
    rows = [start + step for start in data.offsets for step in range(201 - 25)]
    near = np.array(
        [[np.linalg.norm(each[row] - each[row + 25]) <= 0.04 for each in (cube, gripper)] for row in rows]
    )
    results = evaluate_noops(data).results
    assert [results[key] for key in ("starts", "cube", "gripper", "both", "any")] == pytest.approx(
        [len(rows), *near.mean(0), near.all(1).mean(), near.any(1).mean()]
    )


@pytest.mark.parametrize(("history", "every"), [(1, None), (3, 5), (3, 7)])
def test_an_episode_is_what_a_controller_does_in_the_simulator(history, every):
    data, planner, sim = dataset("tworoom"), tiny_planner(solver=SMALL_ICEM), simulator("tworoom")
    eval_data, row = EvaluationData(data, None, planner.spec), data.offsets[2]
    controller, taken = Controller(planner, every, history), []
    controller.reset(data.frames(row + 25), seed=7, scenario=row)
    sim.restore(eval_data.states(row))
    for _ in range(50):
        taken.append(controller.act(named(eval_data.simulation.look())))
        sim.step(taken[-1])
    assert np.array_equal(
        run(planner, data, [row], Protocol(history=history, replan_every=every)).actions[0], taken
    )


def test_history_before_the_start_comes_from_the_data_as_far_as_it_goes():
    data, planner = dataset("tworoom"), tiny_planner()
    first = longest(data)
    rows = first + np.array([7, 20])
    found = run(planner, data, rows, Protocol(history=3)).actions
    for actions, row, earlier in zip(found, rows, ([first + 2], [first + 10, first + 15]), strict=True):
        seen = {"history": data.frames(earlier), "past_actions": data.actions[earlier[0] : row]}
        plan = planner.plan(data.frames(row), data.frames(row + 25), 7, scenario=row, **seen)
        assert np.array_equal(actions[:25], plan.actions)


def test_only_the_frames_that_the_planner_reads_are_drawn(monkeypatch):
    data, sim, drawn = dataset("tworoom"), simulator("tworoom"), []
    render = sim.render
    monkeypatch.setattr(sim, "render", lambda: drawn.append(1) or render())
    evaluate_success(tiny_planner(), data, scenarios=9, check_render=False)
    assert len(drawn) == 9


@pytest.mark.parametrize("name", ["pusht", "cube"])
def test_actions_do_not_depend_on_the_batch_or_on_planning_beside_the_simulator(name, monkeypatch):
    data, planner, rows = dataset(name), tiny_planner(name, SMALL_ICEM), [3, 30, 60]
    protocol = Protocol(history=2, replan_every=10, budget=30)
    together = run(planner, data, rows, protocol).actions
    assert np.array_equal(together, [run(planner, data, [row], protocol).actions[0] for row in rows])
    monkeypatch.setattr("wmrt.evaluate.episodes.on_gpu", lambda planners: True)  # plans then overlap
    assert np.array_equal(together, run(planner, data, rows, protocol).actions)


@pytest.mark.parametrize("name", ["tworoom", "cube"])
def test_without_the_final_step_successes_are_the_same_for_fewer_plans(name, monkeypatch):
    data, planned, solve = dataset(name), [], Planner.solve
    monkeypatch.setattr(Planner, "solve", lambda *given: planned.append(len(given[1].keys)) or solve(*given))
    early, whole = (
        evaluate_success(
            tiny_planner(name), data, scenarios=32, protocol=Protocol(final=final), baselines=False
        )
        for final in (False, True)
    )
    assert 32 + 64 <= sum(planned) < 64 + 64
    assert early.episodes.keys() == {key for key in whole.episodes if not key.startswith("final")}
    assert all(np.array_equal(each, whole.episodes[key]) for key, each in early.episodes.items())
    assert early.results["success_final"] is None


def test_data_without_frames_gives_the_same_episodes():
    planner, drawn = tiny_planner(), []
    for data in (dataset("tworoom"), dataset("tworoom", pixels=False)):
        eval_data = EvaluationData(data, None, planner.spec.model_copy(update={"architecture": SIZE_32}))
        drawn.append(eval_data.simulation.observe(eval_data.views(np.arange(0, 90, 9))))
    assert np.array_equal(*drawn)
    assert evaluate_success(planner, data, scenarios=5).results["baselines"]["replay"]["success"] == 1


def test_several_planners_and_seeds_share_one_report():
    planner = tiny_planner()
    planners = {"cem": planner, "adam": planner.with_solver(Adam(samples=4, iterations=2))}
    both = evaluate_success(planners, dataset("tworoom"), scenarios=6, seeds=[7, 101])
    alone = evaluate_success(planner, dataset("tworoom"), scenarios=6, seeds=[101])
    assert both.results["scenarios"] == 12
    assert [each["solver"]["name"] for each in both.results["planners"].values()] == ["cem", "adam"]
    assert both.results["proposal"] is False
    assert both.results["by_seed"]["101"] == alone.results["by_seed"]["101"]
    assert np.array_equal(both.episodes["final:cem:agent"][6:], alone.episodes["final:planner:agent"])


def test_the_draw_is_the_published_one():
    from wmrt.evaluate.scenarios import draw_rows

    starts = (201 * np.arange(10_000)[:, None] + np.arange(176)).ravel()[:-1]
    assert [divmod(row, 201) for row in draw_rows(starts, 100, 42)[:3]] == [(438, 4), (638, 26), (679, 31)]


@pytest.mark.parametrize(("method", "used"), [("lewm", "held-out"), (None, "proposal-held-out")])
def test_a_split_of_format_1_protects_its_own_dataset(method, used):
    data = dataset("tworoom")
    planner = tiny_planner(method=method, split=Split(dataset=data.fingerprint, held_out=(2, 5)))
    report = evaluate_success(planner, data, scenarios=20, baselines=False)
    assert report.results["episodes_used"] == used and set(report.episodes["episode"]) <= {2, 5}
    from_all = choose_scenarios(EvaluationData(data, None), 20)
    assert (
        evaluate_success(planner, data, scenarios=from_all, baselines=False).results["episodes_used"] == "all"
    )


def test_other_pictures_than_the_simulators_stop_the_evaluation(tmp_path):
    darker = rewritten(
        dataset("reacher"), tmp_path / "old.h5", lambda each: {"pixels": each["pixels"] // 4 * 3}
    )
    with pytest.raises(Error, match=r"other pictures.*floor changed in mujoco 3\.12"):
        evaluate_success(tiny_planner("reacher"), darker, scenarios=1)
    results = evaluate_success(tiny_planner("reacher"), darker, scenarios=1, check_render=False).results
    assert results["setup"]["protocol"]["render_checked"] is False


def test_a_model_and_data_that_do_not_fit_are_refused(tmp_path):
    data = dataset("tworoom")
    unnamed = rewritten(data, tmp_path / "unnamed.h5", lambda each: {}, task=None)
    no_state = rewritten(data, tmp_path / "no.h5", lambda each: {"proprio": None, "state": None})
    nan_state = rewritten(data, tmp_path / "nan.h5", lambda each: {"proprio": each["proprio"] * np.nan})

    def anonymous(task):
        return Planner(tiny_planner(task).bundle.with_spec(task=None, render=None), backend="cpu")

    taskless = anonymous("tworoom")
    for planner, given, cause in [
        (tiny_planner("pusht"), data, "the model says pusht, the data says tworoom"),
        (tiny_planner("cube"), unnamed, "have 2 dimensions, and cube's have 5"),
        (anonymous("cube"), data, "takes actions of 5 dimensions"),
        (scripted(dataset("cube"), size=32), data, r"must return actions of shape \(1, 2\)"),
        (tiny_planner("reacher", render=None), dataset("reacher"), "learnt from standard renders"),
        (taskless, unnamed, "--task"),
        (taskless, None, "names no task"),
        (taskless, no_state, "no column 'proprio'"),
        (taskless, nan_state, "NaN"),
    ]:
        with pytest.raises(Error, match=cause):
            evaluate_success(planner, given, scenarios=1)


def test_bad_settings_are_refused():
    data, planner = dataset("tworoom"), tiny_planner()
    saved = choose_scenarios(EvaluationData(data, None), 3)
    past_the_end = Scenarios(**saved.model_dump() | {"starts": [(0, 0, max(0, data.lengths[0].item() - 25))]})
    for settings, cause in [
        ({"scenarios": 0}, "1 to 1,000,000"),
        ({"scenarios": 10**9}, "1 to 1,000,000"),
        ({"seeds": [7, 7]}, "must differ"),
        ({"goal_offset": 0}, "positive"),
        ({"goal_offset": 500}, "over 500 steps"),
        ({"protocol": Protocol(history=4)}, "window, 3"),
        ({"protocol": Protocol(replan_every=26)}, "1 to 25"),
        ({"scenarios": saved, "goal_offset": 10}, "fix their seeds"),
        ({"scenarios": saved.model_copy(update={"dataset": "other"})}, "another dataset"),
        ({"scenarios": past_the_end}, "outside its episode"),
    ]:
        with pytest.raises(Error, match=cause):
            evaluate_success(planner, data, **settings)
    with pytest.raises(Error, match="budget"):
        replace(Protocol(), budget=0)
    with pytest.raises(Error, match="not both"):
        Crew(workers=2, cluster="127.0.0.1:1")
