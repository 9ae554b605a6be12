"""`wmrt demo`, cut short."""

import json

import pytest

from tests.commands import wmrt, wmrt_json
from wmrt import Error, Planner
from wmrt.model.checkpoint import Checkpoint


def test_a_short_demo_learns_reports_both_planners_and_can_be_resumed(tmp_path):
    command = ("demo", "--out", tmp_path, "--episodes=120", "--steps=200")
    result = wmrt_json(*command, "--scenarios=16")
    assert result["episodes_used"] == "held-out" and result["baselines"]["replay"]["success"] == 1
    assert result["success_ex_noop"] > result["baselines"]["random"]["success_ex_noop"] + 0.25
    assert {name: each["proposal"] for name, each in result["planners"].items()} == {
        "proposal": True,
        "plain CEM": False,
    }
    assert json.loads((tmp_path / "results.json").read_text())["planners"] == result["planners"]
    assert "data:image/gif" in (tmp_path / "report.html").read_text("utf-8")
    spec = Checkpoint.load(tmp_path / "ckpt.pt").spec
    assert spec.method == "phylatent" and Planner.load(tmp_path / "model.wmrt").spec == spec

    trained = (tmp_path / "ckpt.pt").read_bytes()
    with pytest.raises(Error, match="continue that demo with --resume"):
        wmrt(*command)
    assert "2 scenarios" in wmrt(*command, "--scenarios=2", "--resume")
    assert (tmp_path / "ckpt.pt").read_bytes() == trained


@pytest.mark.parametrize("name", ["ckpt.pt", "model.wmrt", "report.html"])
def test_the_demo_never_replaces_files_that_are_not_its_own(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(Error, match=f"{name} exists"):
        wmrt("demo", "--out", tmp_path, "--resume")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
