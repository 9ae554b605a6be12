import base64
import json
from functools import partial

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.evaluate.made_up import tiny_planner
from tests.tasks.support import dataset
from wmrt import CEM, Error, Planner
from wmrt.cli.app import app
from wmrt.evaluate import tuning
from wmrt.evaluate.tuning import choose, tune

CHEAP, FAIR, REFERENCE = (CEM(samples=samples, iterations=1, elites=2) for samples in (4, 8, 16))


def test_the_choice_is_the_fastest_that_keeps_up_or_the_best_in_time():
    rates = {"reference": 0.8, "poor": 0.5, "equal": 0.8, "better": 0.9, "as good, slower": 0.9}
    times = {"reference": 100, "poor": 1, "equal": 2, "better": 5, "as good, slower": 6}
    assert [choose(rates, times, limit) for limit in (None, 1, 3, 50)] == ["equal", "poor", "equal", "better"]
    assert choose({"reference": 0.8, "poor": 0.5}, times, None) == "reference"


@pytest.fixture
def rigged(monkeypatch, tmp_path):
    """Tuning where a solver replays the data in the episodes that `solves` picks, and else stands still."""
    data, solve = dataset("tworoom"), Planner.solve

    def run(solves, **settings):
        def rigged_solve(planner, problem, last=None):
            found, (_, rows, replans) = solve(planner, problem, last), problem.keys.astype(int).T
            for elites, row, episode, later in zip(
                found.elites, rows, data.locate(rows)[0], replans, strict=True
            ):
                elites[:] = data.actions[row : row + 25] * (solves(planner.solver, episode) and not later)
            return found

        monkeypatch.setattr(Planner, "solve", rigged_solve)
        monkeypatch.setattr(tuning, "_latency_ms", lambda planner, *frames: planner.solver.samples)
        reference, out = tiny_planner(solver=REFERENCE), tmp_path / "tuned.wmrt"
        report = tune(
            reference, data, out, solvers=[CHEAP, FAIR], precisions=["fp32"], scenarios=12, **settings
        )
        return report.results, Planner.load(out, backend="cpu").solver

    return run


def test_the_cheapest_setting_that_keeps_up_is_written(rigged, tmp_path):
    results, written = rigged(lambda solver, episode: solver != CHEAP, tolerance=0.6)
    assert (written, results["confirmed"], results["speedup"]) == (FAIR, True, 2)
    page = (tmp_path / "tuned.wmrt.html").read_text("utf-8")
    plot = base64.b64decode(page.partition("svg+xml;base64,")[2].partition('"')[0]).decode()
    assert "<!-- ms a plan -->" in plot and "<!-- 10 -->" in plot and "mathdefault" not in plot


def test_a_setting_that_only_looks_good_on_the_choosing_episodes_is_dropped(rigged):
    results, written = rigged(lambda solver, episode: solver == REFERENCE or episode % 2 == 0)
    assert (results["choice"], results["confirmed"], written) == ("cem 4 × 1, fp32", False, REFERENCE)
    assert results["confirmation"]["difference"] == -1


def test_a_tie_on_too_few_episodes_confirms_nothing(rigged):
    results, written = rigged(lambda solver, episode: solver != CHEAP)
    assert (results["confirmation"]["difference"], results["confirmed"], written) == (0, False, REFERENCE)


def test_a_latency_limit_holds_even_if_the_reference_is_better(rigged):
    results, written = rigged(lambda solver, episode: solver != CHEAP, latency_ms=5)
    assert (written, results["confirmed"]) == (CHEAP, False)


def test_an_impossible_limit_writes_nothing(rigged, tmp_path):
    with pytest.raises(Error, match="the fastest takes 4"):
        rigged(lambda solver, episode: True, latency_ms=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("mlp", "precisions"), [(4096, ("fp32", "int8")), (32, ("fp32",))])
def test_the_command_sweeps_the_precisions_that_differ_and_keeps_the_model(
    tmp_path, monkeypatch, mlp, precisions
):
    monkeypatch.setattr(tuning, "SIZES", [(8, 1, 4)])
    planner = tiny_planner(mlp=mlp)
    planner.bundle.with_settings(solver=CEM(samples=16, iterations=3, elites=4)).save(tmp_path / "model.wmrt")
    options = ["--engine", tmp_path / "model.wmrt", "--data", dataset("tworoom").path, "--backend", "cpu"]
    command = [
        "tune",
        *map(str, options),
        "--scenarios",
        "4",
        "--threads",
        "1",
        "--latency",
        "60000",
        "--json",
    ]
    invoke = partial(CliRunner().invoke, app, command, catch_exceptions=False)
    results = json.loads(invoke().stdout)
    swept = {(each["solver"]["name"], each["precision"]) for each in results["settings"].values()}
    assert swept == {(name, precision) for name in ("cem", "icem") for precision in precisions}
    tuned = Planner.load(tmp_path / "model-tuned.wmrt", backend="cpu")
    assert (tuned.solver.settings(), tuned.precision) == (
        results["written"]["solver"],
        results["written"]["precision"],
    )
    assert all(
        np.array_equal(tuned.bundle.weights[name], each) for name, each in planner.bundle.weights.items()
    )
    with pytest.raises(Error, match="exists"):
        invoke()
