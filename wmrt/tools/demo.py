"""The whole job on a simulated task: collect, fit and evaluate."""

from dataclasses import replace
from time import perf_counter

import numpy as np

from wmrt.data import Dataset, open_dataset
from wmrt.data.collect import UNSEEN, cached_dataset
from wmrt.evaluate.crew import Crew, Progress
from wmrt.evaluate.episodes import Protocol
from wmrt.evaluate.report import PAGE, Report, Table
from wmrt.evaluate.success import evaluate_success
from wmrt.files import PathLike, expand, owned
from wmrt.runtime.inputs import made_up
from wmrt.runtime.planner import Planner
from wmrt.tasks import get_task
from wmrt.tools.bench import time_plans
from wmrt.tools.fit import Stage, add_output_files, check_output_directory, hide_progress, make_bundle
from wmrt.train.run import RecipeOptions

SIZE, STRIDE = 64, 5  # the compact preset reads no other frames
TEST_EPISODES, TEST_SEED = 100, UNSEEN + 1


def training_set(task: str, episodes: int | None = None, progress: Progress | None = None) -> Dataset:
    chosen = get_task(task)
    stride = 1 if chosen.fps else STRIDE  # a robot has few episodes, so each frame counts
    count = episodes or chosen.demo_episodes
    return open_dataset(cached_dataset(task, size=SIZE, episodes=count, stride=stride, progress=progress))


def test_set(task: str) -> Dataset:
    """Episodes that are in no training set. Their frames are drawn as they are needed."""
    return open_dataset(cached_dataset(task, episodes=TEST_EPISODES, seed=TEST_SEED, pixels=False))


def demo(
    out: PathLike = "demo",
    episodes: int | None = None,
    steps: int | None = None,
    scenarios: int = 200,
    seed: int = 0,
    resume: bool = False,
    threads: int | None = None,
    progress: Stage = hide_progress,
    task: str = "tworoom",
) -> Report:
    began, out, task = perf_counter(), expand(out), get_task(task).name
    check_output_directory(out, resume, "demo")
    with owned(out / PAGE):
        with progress("Collecting") as advance:
            data = training_set(task, episodes, advance)
        with data:
            settings = RecipeOptions(steps=steps, seed=seed).to_settings()
            bundle = make_bundle(data, out, None, settings, threads, progress)
        with test_set(task) as data:
            report = _evaluate(Planner.load(bundle, threads=threads), data, scenarios, threads, progress)
            report.save(out)
    return add_output_files(report, out, began)


def _evaluate(guided: Planner, data: Dataset, scenarios: int, threads: int | None, progress: Stage) -> Report:
    """The bundle's own solver, which starts from its proposal, beside the same search with none."""
    planners = {"proposal": guided, "plain CEM": guided.with_solver(replace(guided.solver, proposal=False))}
    obs, goal = (made_up(guided.spec, np.random.default_rng(seed)) for seed in range(2))
    plan_ms = {
        label: 1000 * float(np.median(time_plans(planner, obs, goal, 0.2)))
        for label, planner in planners.items()
    }
    with progress("Evaluating") as advance:
        report = evaluate_success(
            planners,
            data,
            task=data.task,
            protocol=Protocol(deployed=True),
            scenarios=scenarios,
            crew=Crew(workers=1, threads=threads),
            progress=advance,
        )
    rows = [
        (label, f"{each.solver.rollouts:,}", f"{plan_ms[label]:.1f} ms") for label, each in planners.items()
    ]
    return replace(
        report,
        results=report.results | {"plan_ms": plan_ms},
        tables=[*report.tables, Table("The work of one plan", ("", "Rollouts", "Median time"), rows)],
    )
