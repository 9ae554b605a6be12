"""A few closed-loop episodes and their animation, with no dataset: a first look at a planner."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from wmrt.data.collect import UNSEEN, collect
from wmrt.errors import Error
from wmrt.evaluate.crew import WorkerContext
from wmrt.evaluate.data import EvaluationData
from wmrt.evaluate.episodes import Protocol, load_batch, run_batch
from wmrt.evaluate.report.animation import animate, episodes_of
from wmrt.evaluate.scenarios import GOAL_OFFSET, valid_starts
from wmrt.files import PathLike, atomic, expand
from wmrt.runtime.planner import Planner

MAX_EPISODES, SHOWN = 64, 6


def play(
    planner: Planner,
    out: PathLike = "plan.gif",
    episodes: int = 4,
    seed: int = 0,
    *,
    task: str | None = None,
    replan_every: int | None = None,
) -> dict[str, Any]:
    """Plan to the furthest goals that the data policy reached in 25 steps; save a GIF of the first six."""
    task = task or planner.spec.task
    if task is None:
        raise Error("The model names no simulated task. Give --obs and --goal, or export it with --task.")
    if not 1 <= episodes <= MAX_EPISODES:
        raise Error(
            f"episodes must be from 1 to {MAX_EPISODES}; got {episodes}. wmrt eval success runs more."
        )
    protocol, planners = Protocol(replan_every=replan_every, seed=seed, deployed=True), {"planner": planner}
    protocol.controller(planner)
    with TemporaryDirectory() as folder:
        path = collect(
            task,
            episodes + 2,
            Path(folder, "starts.h5"),
            pixels=False,
            render=planner.spec.render,
            seed=seed + UNSEEN,
            workers=1,
        )
        eval_data = EvaluationData(path, task, planner.spec, allow_trained=True)
        with eval_data.dataset:
            starts = valid_starts(eval_data, GOAL_OFFSET)
            starts = starts[~eval_data.noops(starts, starts + GOAL_OFFSET)["any"]]
            if len(starts) < episodes:
                raise Error(f"The {task} episodes of this seed hardly move. Try another --seed.")
            _, far = eval_data.distances(starts, starts + GOAL_OFFSET)
            stretches = np.array_split(np.arange(len(starts)), episodes)
            rows = starts[[stretch[far[stretch].argmax()] for stretch in stretches]]
            goals = rows + GOAL_OFFSET
            batch = load_batch(eval_data, np.arange(episodes), rows, goals, rows, protocol, planners)
            outcome = run_batch(WorkerContext(eval_data.simulation, planners), batch, protocol)["planner"]
            film = animate(eval_data.simulation, episodes_of(eval_data, rows, goals, outcome.actions)[:SHOWN])
    with atomic(out) as temporary:
        temporary.write_bytes(film)
    reached = next(iter(outcome.ever.values()))
    return {
        "task": eval_data.task.name,
        "solver": planner.solver.settings(),
        "episodes": episodes,
        "successes": int(reached.sum()),
        "success": float(reached.mean()),
        "animation": str(expand(out)),
    }
