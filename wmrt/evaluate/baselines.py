"""Policies that use no model, which show what a success rate is worth."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import minimum_filter1d

from wmrt.evaluate.data import EvaluationData

BASELINES = ("random", "zero", "replay", "retrieval")
SEARCHED = 200_000  # rows of the dataset, for retrieval


def scripts(
    names: Sequence[str],
    eval_data: EvaluationData,
    rows: np.ndarray,
    goals: np.ndarray,
    seeds: np.ndarray,
    budget: int,
) -> np.ndarray:
    """For each scenario, a record with the actions of each baseline, (budget, A)."""
    task = eval_data.task
    shape = (budget, len(task.action_low))
    found = np.empty(len(rows), [(name, np.float32, shape) for name in names])
    for name in names:
        if name == "random":
            noise = map(np.random.default_rng, zip(seeds, rows, strict=True))
            found[name] = [rng.uniform(task.action_low, task.action_high, shape) for rng in noise]
            continue
        if name == "retrieval":
            stretches = _nearest_stretches(eval_data, rows, goals, budget)
        else:
            stretches = list(zip(rows, goals if name == "replay" else rows, strict=True))
        found[name] = [_replayed(eval_data, first, last, budget) for first, last in stretches]
    return found


def _replayed(eval_data: EvaluationData, first: int, last: int, budget: int) -> np.ndarray:
    """The recorded actions from one row to another, and then rest."""
    task, taken = eval_data.task, np.nan_to_num(eval_data.dataset.actions[first:last][:budget])
    rest = task.clip(task.rest(eval_data.states(np.array([last]))[0]))
    return np.concatenate([taken, np.tile(rest, (budget - len(taken), 1))])


def _nearest_stretches(
    eval_data: EvaluationData, rows: np.ndarray, goals: np.ndarray, budget: int
) -> list[tuple[int, int]]:
    """The first and last row of the stretch, in a third episode, whose ends are most like each scenario's.

    It is told the true poses. With no third episode, the stretch is empty.
    """
    data, task = eval_data.dataset, eval_data.task
    every = np.union1d(eval_data.known(data.starts(0)[:SEARCHED]), rows[:1])  # so that there is one
    poses, episodes = eval_data.poses(every), data.locate(every)[0]
    window = min(budget, int(data.lengths.max())) + 1
    begins = np.diff(episodes, prepend=episodes[0]) != 0
    places = every + window * begins.cumsum()  # with gaps, so that no window spans two episodes
    shuffled = np.random.default_rng(0).permutation(poses)
    usual = {part: each.mean() + 1e-9 for part, each in task.distances(poses, shuffled).items()}

    def gaps(row: int) -> np.ndarray:
        parts = task.distances(poses, eval_data.poses(np.array([row]))[0])
        return sum(each / usual[part] for part, each in parts.items())

    stretches, to_goal = [], np.full(places[-1] + window, np.inf)
    for row, goal in zip(rows, goals, strict=True):
        own = np.isin(episodes, data.locate(np.array([row, goal]))[0])
        to_goal[places] = gaps(goal)
        best_ahead = minimum_filter1d(to_goal, window, origin=-(window // 2))[places]
        first = np.where(own, np.inf, gaps(row) + best_ahead).argmin()
        length = to_goal[places[first] :][:window].argmin()
        stretches.append((row, row) if own.all() else (every[first], every[first] + length))
    return stretches
