import numpy as np
import pytest

from tests.evaluate.made_up import rewritten, tiny_planner
from tests.tasks.support import dataset
from wmrt import Error
from wmrt.evaluate.baselines import scripts
from wmrt.evaluate.compare import compare
from wmrt.evaluate.data import EvaluationData
from wmrt.evaluate.episodes import Protocol
from wmrt.evaluate.ranking import evaluate_ranking
from wmrt.evaluate.success import evaluate_success


def evaluate(**options):
    return evaluate_success(tiny_planner(), dataset("tworoom"), protocol=Protocol(budget=30), **options)


def test_goals_come_from_other_episodes_and_a_saved_file_repeats_them(tmp_path):
    report = evaluate(goals="any", scenarios=20, out=tmp_path / "a")
    columns, data = report.episodes, dataset("tworoom")
    assert (columns["episode"] != columns["goal_episode"]).all()
    places = EvaluationData(data, None).poses(data.starts(0))
    start, goal = (places[data.offsets[columns[f"{x}episode"]] + columns[f"{x}step"]] for x in ("", "goal_"))
    np.testing.assert_allclose(columns["distance"], np.linalg.norm(goal - start, axis=1), 1e-5)
    assert np.array_equal(columns["noop:any"], columns["distance"] < 16)
    assert list(report.results["baselines"]) == ["random", "zero", "retrieval"]
    groups = report.results["baselines"]["retrieval"]["by_distance"]
    assert np.all(np.diff([each["distance"] for each in groups]) > 0)
    solved = columns["success:retrieval:agent"][~columns["noop:any"]]
    assert sum(each["success"] * each["scenarios"] for each in groups) == pytest.approx(solved.sum())
    assert "against the goal" in (tmp_path / "a/report.html").read_text("utf-8")

    again = evaluate(scenarios=tmp_path / "a/scenarios.json", out=tmp_path / "b")
    assert all(np.array_equal(again.episodes[name], each) for name, each in columns.items())
    assert compare([tmp_path / "a", tmp_path / "b"]).tables


def test_retrieval_replays_the_best_stretch_of_a_third_episode_as_a_plain_search_finds_it():
    data = dataset("tworoom")
    eval_data, rows, goals = EvaluationData(data, None), data.offsets[:3] + 2, data.offsets[1:4] + 9
    places, found = eval_data.poses(data.starts(0)), scripts(["retrieval"], eval_data, rows, goals, rows, 20)
    for episode, (row, goal) in enumerate(zip(rows, goals, strict=True)):
        _, first, last = min(
            (np.linalg.norm(places[i] - places[row]) + np.linalg.norm(places[j] - places[goal]), i, j)
            for other, (offset, length) in enumerate(zip(data.offsets, data.lengths, strict=True))
            if other not in (episode, episode + 1)
            for i in range(offset, offset + length)
            for j in range(i, min(i + 21, offset + length))
        )
        assert np.array_equal(found["retrieval"][episode, : last - first], data.actions[first:last])
        assert not found["retrieval"][episode, last - first :].any()


def test_what_needs_a_later_goal_refuses_one_from_elsewhere():
    with pytest.raises(Error, match="has no offset"):
        evaluate(goals="any", goal_offset=50)
    with pytest.raises(Error, match="later, any"):
        evaluate(goals="anywhere")
    with pytest.raises(Error, match="follows recorded actions"):
        evaluate_ranking(tiny_planner(), dataset("tworoom"), goals="any", scenarios=2)


def test_retrieval_passes_over_rows_whose_state_is_missing(tmp_path):
    def spoil(episode):
        episode["proprio"] = episode["proprio"].copy()
        episode["proprio"][12:15] = np.nan
        return {name: episode["proprio"] for name in ("proprio", "state", "pos_agent") if name in episode}

    data = rewritten(dataset("tworoom"), tmp_path / "gaps.h5", spoil)
    rows = data.offsets[:3]
    assert scripts(["retrieval"], EvaluationData(data, None), rows, rows + 9, rows, 20)["retrieval"].any()
