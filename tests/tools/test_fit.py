"""`wmrt fit` refuses unusable data before it trains, and loses no setting when it resumes or fine-tunes."""

import shutil

import numpy as np
import pytest

from tests.commands import wmrt, wmrt_json
from tests.runtime.robots import recordings
from wmrt import Error, Writer
from wmrt.export import export
from wmrt.model.checkpoint import Checkpoint
from wmrt.runtime.bundle import Bundle
from wmrt.train.recipe import read_settings

SETTINGS = {"model.image_size": 16, "model.width": 16, "run.calibration_batches": 1, "sigreg.weight": 0.123}
OPTIONS = ["--steps=2", "--input=pixels", "--input=place", *(f"--set={k}={x}" for k, x in SETTINGS.items())]


@pytest.fixture(autouse=True, scope="module")
def shorten_offline_check():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wmrt.evaluate.offline.decoder.STEPS", 2)
        patch.setattr("wmrt.evaluate.offline.STRETCHES", 8)
        yield


@pytest.fixture(scope="module")
def finished_fit(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fit")
    options = ["--action-types=position", "--method=lewm", "--state-column=place", "--seed=3"]
    wmrt("fit", "--data", recordings("targets").path, "--out", directory, *OPTIONS, *options)
    return directory


@pytest.fixture
def directory(finished_fit, tmp_path):
    return shutil.copytree(finished_fit, tmp_path / "run")


def write_episodes(path, lengths, kind="targets"):
    """Write the first rows of some recorded episodes, with other actions, so that they count as new."""
    data = recordings(kind)
    with Writer(path, fps=20) as writer:
        for offset, length in zip(data.offsets, lengths, strict=False):
            rows = offset + np.arange(length)
            episode = {"pixels": data.frames(rows), "place": 0.9 * data.vectors("place")[rows]}
            writer.add(episode | {"action": 0.9 * data.actions[rows[:-1]]})
    return path


def resume(directory, *options):
    return wmrt_json("fit", "--data", recordings("targets").path, "--out", directory, "--resume", *options)


def test_every_export_of_a_fit_has_its_verdict_and_replanning_interval(directory):
    stored = Bundle.load(directory / "model.wmrt").manifest
    assert not stored.verdict.passed and "It predicts" in stored.verdict.failed_checks
    exported = export(directory / "ckpt.pt", directory / "other.wmrt").bundle.manifest
    assert (exported.verdict, exported.control.replan_every) == (stored.verdict, 5)


@pytest.mark.parametrize(
    "option", ["--set=data.frameskip=2", "--steps=3", "--seed=4", "--method=tdv", "--action-types=delta"]
)
def test_a_finished_fit_refuses_another_setting(directory, option):
    with pytest.raises(Error, match="cannot resume with"):
        resume(directory, option)


def test_a_finished_fit_refuses_more_data(directory, tmp_path):
    with pytest.raises(Error, match="other episodes than this run began with"):
        resume(directory, "--data", write_episodes(tmp_path / "more.h5", [40]))


def test_resuming_keeps_the_settings_of_a_later_export(directory):
    export(directory / "ckpt.pt", directory / "model.wmrt", replan_every=10, action_change=0.5)
    expected = Bundle.load(directory / "model.wmrt")
    resume(directory, *OPTIONS)
    resumed = Bundle.load(directory / "model.wmrt")
    assert (resumed.manifest.control, resumed.identity) == (expected.manifest.control, expected.identity)


def test_a_fit_that_was_killed_before_its_first_checkpoint_resumes_with_its_own_recipe(directory):
    expected = Bundle.load(directory / "model.wmrt").identity
    for name in ("ckpt.pt", "model.wmrt", "world-model/ckpt.pt"):
        (directory / name).unlink()
    resume(directory)
    assert read_settings(directory / "world-model/train-log/recipe.toml")["sigreg.weight"] == 0.123
    assert Bundle.load(directory / "model.wmrt").identity == expected


def test_fine_tuning_keeps_the_method_the_action_types_and_the_exported_limits(directory, tmp_path):
    cost = "StepsToGoal() + KeepOut('place', [10, 10, None], [20, 20, None])"
    export(directory / "ckpt.pt", directory / "model.wmrt", action_change=0.5, replan_every=10, cost=cost)
    export(directory / "ckpt.pt", directory / "robot.wmrt", action_low=-30)
    data = write_episodes(tmp_path / "new.h5", [60] * 10)
    wmrt("fit", "--data", data, "--init", directory / "ckpt.pt", "--out", tmp_path / "tuned", "--steps=2")
    manifest = Bundle.load(tmp_path / "tuned/model.wmrt").manifest
    assert (manifest.spec.method, manifest.spec.motion.types) == ("lewm", ("position",) * 3)
    assert max(manifest.spec.motion.max_change) == 0.5 and min(manifest.spec.actions.low) == -30
    assert manifest.control.replan_every == 10 and "KeepOut" in manifest.control.cost
    assert Checkpoint.load(tmp_path / "tuned/ckpt.pt").spec.readout.name == "place"


@pytest.mark.parametrize(
    ("lengths", "kind", "options", "message"),
    [
        ([20] * 20, "targets", ["--action-types=position"], "--set data.frameskip=N"),
        ([80], "targets", ["--action-types=position"], "leaves none of its 1"),
        ([80] * 10, "mixed", [], "--action-types"),
    ],
)
def test_unusable_data_is_refused_before_training(lengths, kind, options, message, tmp_path):
    data = write_episodes(tmp_path / "data.h5", lengths, kind)
    with pytest.raises(Error, match=message):
        wmrt("fit", "--data", data, "--out", tmp_path / "run", *OPTIONS, *options)
    assert not (tmp_path / "run/world-model").exists()
