"""`wmrt export`, and the commands on either side of it."""

from pathlib import Path

import numpy as np
import pytest

from tests.commands import wmrt, wmrt_json
from tests.models import images, plain_costs, tiny_checkpoint
from wmrt import Error, Planner

OBS, GOAL = images(2)
CANDIDATES = np.random.default_rng(0).uniform(-1, 1, (8, 25, 2))


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_the_checkpoints_costs(path):
    costs = Planner.load(path, backend="cpu").costs(OBS, GOAL, CANDIDATES)
    np.testing.assert_allclose(costs, plain_costs(tiny_checkpoint(), OBS[None], GOAL, CANDIDATES), 1e-4)


def test_a_bundle_has_the_checkpoints_costs_and_starts_from_its_proposal():
    tiny_checkpoint(proposal=True).save("run é/ckpt.pt")
    result = wmrt_json("export", "run é", "-o", "new folder/a.WMRT", "--task", "TwoRoom")
    assert result["solver"]["proposal"] and result["parity"]["fp32"]["error"] < 1e-4
    assert wmrt_json("inspect", "new folder/a.WMRT")["task"] == "tworoom"
    assert_the_checkpoints_costs("new folder/a.WMRT")


def test_a_model_goes_to_swm_and_comes_back():
    tiny_checkpoint().save("ckpt.pt")
    wmrt("export", "ckpt.pt", "--to", "SWM", "-o", "there")
    wmrt("export", "there", "-o", "back.wmrt")
    assert_the_checkpoints_costs("back.wmrt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["none.pt"], "No checkpoint at none.pt"),
        (["~ckpt.pt"], "No checkpoint at ~ckpt.pt"),
        (["cut.pt"], "truncated"),
        (["nan.pt"], "NaN"),
        (["model.wmrt"], "not a PyTorch checkpoint"),
        (["ckpt.pt", "-o", "ckpt.pt"], "ends in .wmrt"),
        (["ckpt.pt", "-o", "ckpt.pt/model.wmrt"], "Cannot write"),
        (["ckpt.pt", "--precision", "int4"], "Unknown precision"),
        (["ckpt.pt", "--precision", "int8", "-o", "model.trt"], "int8 is for the CPU"),
        (["ckpt.pt", "--task", "cube"], "cube's have 5"),
        (["ckpt.pt", "--data", "none.h5"], "none.h5"),
        (["ckpt.pt", "--to", "swm"], "takes a folder"),
        (["ckpt.pt", "--to", "swm", "-o", "."], "already holds"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(tmp_path, arguments, message):
    broken = tiny_checkpoint()
    broken.save("ckpt.pt")
    next(broken.model.parameters()).data.fill_(np.nan)
    broken.save("nan.pt")
    Path("cut.pt").write_bytes(Path("ckpt.pt").read_bytes()[:5000])
    Path("model.wmrt").write_text("earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(Error, match=message):
        wmrt("export", *arguments)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
