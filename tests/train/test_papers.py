"""The script that repeats the papers' comparisons, and the page that reports them."""

import json
from dataclasses import replace

import pytest

from bench.papers import METHODS, SCALES, Collected, Run, Study, runs
from bench.papers_tables import PUBLISHED, pooled, tables
from wmrt.model.checkpoint import Checkpoint


def test_a_study_records_what_the_commands_found_and_resumes_without_repeating_any(tmp_path, capsys):
    scale = replace(
        SCALES["small"],
        data={"tworoom": Collected(32, "standard", 12, 6)},
        counts=dict.fromkeys(SCALES["small"].counts, 6),
        settings=("--steps=2",),
        proposal_settings=("--steps=2",),
    )
    chosen = [Run("tworoom", "phylatent", 1), Run("tworoom", "no-svic", 1)]
    study, folder = Study(scale, tmp_path, threads=1), tmp_path / "tworoom/no-svic/1"
    study.complete(chosen)
    data = json.loads((tmp_path / "papers.json").read_text())
    assert list(data) == list(map(str, chosen))
    recipe = Checkpoint.load(folder / "model/ckpt.pt").training["recipe"]
    assert (recipe["seed"], recipe["svic"]["weight"], recipe["casc"]["weight"]) == (1, 0, 0.02)
    full, ablated = (
        json.loads((tmp_path / str(run) / "ranking/results.json").read_text())["ranking"]["agent"]["mean"]
        for run in chosen
    )
    assert data["tworoom/no-svic/1"]["ranking-difference agent"][0] == pytest.approx(ablated - full, abs=1e-3)
    assert f"| PhyLatent without SVIC | {ablated:z.2f} [" in tables(data)["tworoom latents"]

    capsys.readouterr()
    (folder / "collapse.json").unlink()
    study.complete(chosen)
    commands = [line.split()[:3] for line in capsys.readouterr().err.splitlines() if line.startswith("wmrt ")]
    assert commands == [["wmrt", "eval", "collapse"]]
    assert json.loads((tmp_path / "papers.json").read_text()) == data


def test_an_interval_covers_the_seeds_and_the_scenarios():
    assert pooled([[0.5, 0.4, 0.7]]) == pytest.approx((0.5, 0.4, 0.7))
    seeds = 4.3027 * 0.1 / 3**0.5  # Student's quantile for 2 degrees of freedom
    assert pooled([[0.4], [0.5], [0.6]]) == pytest.approx((0.5, 0.5 - seeds, 0.5 + seeds), abs=1e-4)
    both = pooled([[value, value - 0.1, value + 0.2] for value in (0.4, 0.5, 0.6)])
    expected = 0.5, 0.5 - (seeds**2 + 0.01) ** 0.5, 0.5 + (seeds**2 + 0.04) ** 0.5
    assert both == pytest.approx(expected, abs=1e-4)


def test_every_table_is_whole_at_one_seed_before_the_next():
    order = list(runs())
    assert [run.seed for run in order] == sorted(run.seed for run in order)
    assert {(task, method, 0) for task in SCALES["paper"].data for method in METHODS} <= set(order)


def test_the_page_shows_the_saved_data(pytestconfig):
    page = (pytestconfig.rootpath / "docs/papers.md").read_text("utf-8")
    found = tables(json.loads(PUBLISHED.read_text()))
    assert len(found) == 5 and [title for title, table in found.items() if table not in page] == []
