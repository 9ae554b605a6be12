"""Files that earlier versions wrote (see make.py) still open, and mean what they meant."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.commands import wmrt, wmrt_json
from tests.formats.make import COST, VERDICT, far_costs, sensed_costs
from wmrt import Planner
from wmrt.data import open_dataset
from wmrt.runtime.bundle import Bundle
from wmrt.runtime.parity import check

VERSIONS = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
IDENTITIES = {
    "v1/model.wmrt": "0691f20a968e39d8",
    "v2/model.wmrt": "42b8fd887b789328",
    "v2/sensed.wmrt": "ea22c9a3d2762668",
    "v3/far/model.wmrt": "c2ac2bf55df4cc7d",
    "v3/model.wmrt": "137258dcca643bef",
    "v3/sensed.wmrt": "f5c1a177cf8d818a",
}


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    """What was recorded when the files were made. The test runs in a copy of their folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "files"))
    return {name: np.array(each) for name, each in json.loads(Path("expected.json").read_text()).items()}


def test_the_first_versions_files_are_kept():
    assert VERSIONS[0].name == "v1"


def test_the_dataset_opens(expected):
    with open_dataset("data.h5") as data:
        assert (data.task, data.rows) == ("tworoom", expected["rows"])
        np.testing.assert_array_equal(data.frames(np.array([0, 25])), expected["frames"])


@pytest.mark.parametrize("name", ["model.wmrt", "ckpt.pt", "run/ckpt.pt", "swm"])
def test_each_model_has_its_recorded_costs(expected, name):
    bundle = name if name == "model.wmrt" else "again.wmrt"
    if bundle != name:
        wmrt("export", name, "-o", bundle)
    planner, (obs, goal) = Planner.load(bundle, backend="cpu"), expected["frames"].astype(np.uint8)
    np.testing.assert_allclose(planner.costs(obs, goal, expected["actions"]), expected["costs"], 1e-4)
    assert planner.plan(obs, goal).solver.proposal == (name in ("model.wmrt", "ckpt.pt"))
    assert check(planner.executor.backend).error < 1e-3  # the reference results that a GPU is held to


@pytest.mark.parametrize("expected", VERSIONS[1:], indirect=True, ids=lambda path: path.name)
def test_a_model_with_a_sensor_a_readout_and_control_settings_has_its_recorded_costs(expected):
    wmrt("export", "sensed/ckpt.pt", "-o", "again.wmrt", f"--cost={COST}")
    for name in ("sensed.wmrt", "again.wmrt"):
        found = sensed_costs(name, expected["frames"].astype(np.uint8), expected["actions"])
        np.testing.assert_allclose(found, expected["sensed_costs"], 1e-4)
    assert Planner.load("sensed.wmrt", backend="cpu").bundle.manifest.control.replan_every == 2


@pytest.mark.parametrize("expected", VERSIONS[2:], indirect=True, ids=lambda path: path.name)
def test_a_model_with_a_value_head_has_its_recorded_costs(expected):
    wmrt("export", "far/ckpt.pt", "-o", "again.wmrt")
    for name in ("far/model.wmrt", "again.wmrt"):
        np.testing.assert_allclose(far_costs(name), json.loads(Path("far/costs.json").read_text()), 1e-3)


@pytest.mark.parametrize("expected", VERSIONS[3:], indirect=True, ids=lambda path: path.name)
def test_a_bundle_has_its_recorded_verdict_and_action_types(expected):
    manifest = Bundle.load("sensed.wmrt").manifest
    assert (manifest.verdict, manifest.spec.motion.types) == (VERDICT, ("velocity", "velocity"))


@pytest.mark.parametrize(("name", "identity"), IDENTITIES.items())
def test_a_bundle_keeps_the_identity_that_its_results_record(name, identity):
    assert Bundle.load(Path(__file__).parent / name).identity == identity


def test_a_trt_file_opens_whole(expected):
    """Its zip was packed again with LZMA, to keep it small."""
    planner, (obs, goal) = Planner.load("model.trt", backend="cpu"), expected["frames"].astype(np.uint8)
    np.testing.assert_allclose(planner.costs(obs, goal, expected["actions"]), expected["costs"], 1e-4)
    assert {"encoder", "proposal-1-5", "rollout-1-5"} <= planner.bundle.engines.keys()


def test_the_run_resumes_and_its_recipe_starts_another(expected):
    assert (
        wmrt_json("train", "lewm", "--data=data.h5", "--out=run", "--resume", "--steps=202")["steps"] == 202
    )
    wmrt("train", "lewm", "--data=data.h5", "--config=recipe.toml", "--out=again", "--steps=1")
    assert (
        wmrt_json("inspect", "again/ckpt.pt")["architecture"]
        == wmrt_json("inspect", "ckpt.pt")["architecture"]
    )


def test_the_evaluation_pairs_with_a_new_one_on_its_scenarios(expected):
    new = wmrt_json("eval", "success", "--data=data.h5", "--scenarios=eval/scenarios.json", "--out=new")
    old = json.loads(Path("eval/results.json").read_text())
    assert (new["scenarios"], new["noop_rate"], new["episodes_used"]) == (6, old["noop_rate"], "held-out")
    assert wmrt_json("compare", "eval", "new")["scenarios"] == 6
